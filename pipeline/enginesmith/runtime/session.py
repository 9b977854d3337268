"""`engine.session()`, and what `engine.generate` checks before its loop."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Self

from enginesmith.backends.streams import Stream
from enginesmith.core.errors import ConfigError, EnginesmithError, listing
from enginesmith.core.generation import MASK, Generation
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, converted

if TYPE_CHECKING:
    from enginesmith.runtime.engine import Engine


class Session:
    """One sequence of calls. No state goes in or comes out, and no other session or call disturbs it."""

    def __init__(self, engine: Engine, signature: Signature) -> None:
        self._engine, self._signature, self._lock = engine, signature, threading.Lock()
        self._stream: Stream | None = None
        self._closed = False
        self._shown = [spec.name for spec in signature.outputs if spec.name not in signature.state.values()]
        self._shown = self._shown or [spec.name for spec in signature.outputs]  # a bare cell has only its state

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        engine, signature = self._engine, self._signature
        with self._lock, engine._working() as runner:
            if self._closed:
                raise EnginesmithError("the session is closed")
            stream = self._stream = self._stream or Stream(runner, signature)
            hidden = {*signature.state, *(signature.source if stream.held else ())}
            taker = "a session, which keeps the state itself,"
            arrays, on_gpu = engine._taken(
                inputs, [one.name for one in signature.inputs if one.name not in hidden], taker
            )
            for name in (name for name, given in arrays.items() if not hasattr(given, "shape")):
                raise ConfigError(f"input '{name}' has no `shape`, from which a session takes the sizes of its state")
            arrays = stream.completed(arrays)
            try:
                engine._check_sizes(arrays)
            except ConfigError as error:
                if not stream.held:
                    raise
                raise ConfigError(f"{error}. The state has its sizes from earlier calls; reset() starts anew") from None
            results = stream(arrays, self._shown, on_gpu)
        types = engine._output_types
        return results if on_gpu else {name: one.astype(types[name], copy=False) for name, one in results.items()}

    def reset(self) -> None:
        """Forget the state, so that the next call is the first of a new sequence."""
        with self._lock:
            self._stream = None

    def close(self) -> None:
        self._closed = True
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prompt_of(inputs: Mapping[str, Any], signature: Signature, model: Generation) -> Arrays:
    """What a tokenizer or a processor has made, checked, and with a mask where it gave none."""
    specs = {spec.name: spec for spec in signature.inputs if spec.name not in signature.state}
    needed = [name for name in model.source or [model.tokens] if name != MASK]
    if not isinstance(inputs, Mapping) or not set(needed) <= inputs.keys() <= {*specs, MASK}:
        given = listing(inputs) if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
        optional = listing(name for name in specs if name not in needed)
        raise ConfigError(
            f"generate takes a dictionary of {listing(needed)}, perhaps with {optional}, and got {given or 'nothing'}"
        )
    arrays = {name: converted(name, inputs[name], np.dtype(one.dtype)) for name, one in specs.items() if name in inputs}
    first = arrays[needed[0]]
    if MASK in specs:
        arrays.setdefault(MASK, np.ones(first.shape[:2], specs[MASK].dtype))
    for name, array in arrays.items():
        if array.ndim != len(specs[name].shape) or not array.size or len(array) != len(first):
            raise ConfigError(f"input '{name}' has shape {list(array.shape)}, and the model takes {specs[name].shape}")
    if MASK in specs and (arrays[MASK].shape != first.shape[:2] or not arrays[MASK].any(1).all()):
        raise ConfigError(f"input '{MASK}' must have the shape {list(first.shape[:2])}, with a 1 in every row")
    for name, array in arrays.items():
        if array.dtype.kind != "f" and (ends := specs[name].range):
            outside = (array < ends[0]) | (array > ends[1])
            if name == needed[0] and MASK in specs:  # a tokenizer's own pad token may be new to the model
                arrays[name], outside = np.where(outside, 0, array), outside & (arrays[MASK] != 0)
            if outside.any():
                raise ConfigError(
                    f"input '{name}' holds {array[outside][0]}, and the model takes {ends[0]} to {ends[1]}"
                )
    for name in model.source:
        for size, length in zip(specs[name].shape[1:], arrays[name].shape[1:]):
            if isinstance(size, str) and length > signature.dims[size].max:
                raise ConfigError(
                    f"input '{name}' has length {length}, and this engine takes up to {signature.dims[size].max}; "
                    f"shorten it, or deploy with a larger generate.max_length or dims.{size}"
                )
    return arrays
