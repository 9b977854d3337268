"""A run of calls through which a model's state stays where the runtime left it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith import backends
from enginesmith.backends.spec import Runner
from enginesmith.core import formulas
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, corner, point_of
from enginesmith.core.targets import Setup
from enginesmith.cuda import dlpack
from enginesmith.cuda.tensors import GpuTensor

Carrier = Callable[[Mapping[str, Any]], Mapping[str, Any]]
_ROOM = 512  # tokens; a longer text's cache grows step by step


class Halves(Runner):
    """An encoder-decoder graph in two engines, of which a stream runs the first only once."""

    def __init__(self, encoder: Runner, step: Runner) -> None:
        self.encoder, self.step = encoder, step

    def __call__(self, inputs: Arrays) -> Arrays:
        return self.step(inputs | self.encoder(inputs))

    def details(self) -> dict[str, Any]:
        return self.step.details() | {"encoder": self.encoder.details()}

    def close(self) -> None:
        with contextlib.closing(self.encoder):
            self.step.close()


def open_engine(artifact: Path, setup: Setup, signature: Signature) -> Runner:
    """As callers get it. A driver that cannot halve a graph runs the encoder for each token."""
    driver = backends.driver(setup)
    if signature.source and (open_halves := getattr(driver, "open_halves", None)):
        return Halves(*open_halves(artifact, setup, signature))
    return driver.open_artifact(artifact, setup)


def without_state(signature: Signature) -> Signature:
    """What a session takes."""
    inputs = [spec for spec in signature.inputs if spec.name not in signature.state]
    used = formulas.names(*(size for spec in inputs for size in spec.shape))
    dims = {name: dim for name, dim in signature.dims.items() if name in used}
    return Signature(inputs=inputs, dims=dims)


def _carrier(runner: Any) -> tuple[Carrier, Callable[..., None] | None]:
    """Calls whose results stay in the runtime's memory, and are good until the call after the next.

    A runtime may also want to see a large call first, to make room for a cache that will grow.
    """
    if hasattr(runner, "call_on_gpu") and not dlpack.why_not_lend():
        return lambda inputs: runner.call_on_gpu(inputs, lambda _: None), None
    return runner.carrier() if hasattr(runner, "carrier") else (runner, None)


class Stream:
    """For one thread at a time. A call that fails leaves the state as it was."""

    def __init__(self, runner: Any, signature: Signature) -> None:
        self._signature, halved = signature, isinstance(runner, Halves)
        self._encode = _carrier(runner.encoder)[0] if halved else None
        self._step, self._make_room = _carrier(runner.step if halved else runner)
        self.held: dict[str, Any] = {}
        """The state, and an encoder's inputs and results."""

    def completed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """With the state. It starts as zeros, and a size that no other input has starts at its smallest."""
        if self.held:
            return {**self.held, **inputs}
        signature = self._signature
        given = signature.model_copy(update={"inputs": [spec for spec in signature.inputs if spec.name in inputs]})
        point = corner(signature.dims, "min") | point_of(given, inputs)
        zeros = {
            one.name: np.zeros(one.at(point), one.dtype) for one in signature.inputs if one.name in signature.state
        }
        return {**zeros, **inputs}

    def __call__(
        self, inputs: Mapping[str, Any], wanted: Collection[str] | None = None, on_gpu: bool = False
    ) -> dict[str, Any]:
        """`inputs` are `completed` ones. The caller owns the results."""
        once = {} if self.held else {name: _own(inputs[name]) for name in self._signature.source}
        if self._encode and not self.held:
            once |= self._encode(once)
        if self._make_room and (model := self._signature.generation) and not self.held:
            self._make_room(len(inputs[model.tokens]), lambda: self._late_step({**inputs, **once}))
        results = self._step({**inputs, **once})
        self.held |= once | {name: results[output] for name, output in self._signature.state.items()}
        names = results.keys() if wanted is None else (name for name in wanted if name in results)
        return {name: results[name] if on_gpu else _own(results[name]) for name in names}

    def _late_step(self, first: Arrays) -> Arrays:
        """Inputs of the sizes that a step far into this text will have."""
        signature = self._signature
        point = point_of(signature, first) | {"length": 1, "past": min(signature.dims["past"].max, _ROOM)}
        own = (spec for spec in signature.inputs if spec.name not in signature.source)
        return first | {spec.name: np.ones(spec.at(point), spec.dtype) for spec in own}


def _own(tensor: Any) -> Any:
    return tensor.numpy() if isinstance(tensor, GpuTensor) else tensor if dlpack.on_gpu(tensor) else np.array(tensor)
