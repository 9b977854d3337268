"""A model that computes in half, in bfloat16 or with quantised layers becomes the same model in FP32."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from enginesmith.core import usercode
from enginesmith.core.records import Grid
from enginesmith.frontend.sources import quantised

_NARROW = {torch.float16: "half precision", torch.bfloat16: "bfloat16"}
_CASTS = {torch.Tensor.half: torch.float16, torch.Tensor.bfloat16: torch.bfloat16}
_LEGACY = {"HalfTensor": torch.float16, "BFloat16Tensor": torch.bfloat16}
QUANTISED = "quantised layers"


class Widening(TorchFunctionMode):
    """Replaces the model's narrow tensors and layers at once, and its narrow calls while it is `active`.

    A mode turns off PyTorch's fused paths, so it stays on after a first call only if that call needed it.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.found: dict[str, str | None] = {}
        """What the model computes in, with the first line that asked for it."""
        self.grids: list[Grid] = []
        self.tried, self._on_calls, self._undone = False, False, False
        self._swaps: list[tuple[Any, Any, Any, Any]] = []
        self._made: dict[int, Any] = {}
        self._widen(model)

    def _widen(self, module: Any) -> None:
        for name, child in list(module._modules.items()):
            if child is not None and (new := self._made.get(id(child)) or quantised.widened(child, self.grids)):
                self._swap(module._modules, name, child, new.eval(), QUANTISED)
            elif child is not None:
                self._widen(child)
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, old in list(holder.items()):
                if torch.is_tensor(old) and old.dtype in _NARROW:
                    new = old.detach().float()
                    new = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
                    self._swap(holder, name, old, self._made.get(id(old), new), _NARROW[old.dtype])

    def _swap(self, holder: Any, key: str, old: Any, new: Any, kind: str) -> None:
        self._swaps.append((holder, key, old, new))
        holder[key] = self._made[id(old)] = new
        self.found.setdefault(kind, None)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """The model as it came."""
        self._undone = True
        for holder, key, old, _ in self._swaps:
            holder[key] = old
        try:
            yield
        finally:
            self._undone = False
            for holder, key, _, new in self._swaps:
                holder[key] = new

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self._undone or (self.tried and not self._on_calls and not self._swaps):
            yield
            return

        def enter(autocast: Any) -> Any:
            if autocast._enabled and autocast.fast_dtype in _NARROW:
                self._saw(_NARROW[autocast.fast_dtype])
            return autocast

        with mock.patch.multiple(torch.autocast, __enter__=enter, __exit__=lambda *_: False), self:
            yield
        self.tried = True

    def _saw(self, kind: str) -> None:
        self._on_calls, self.found[kind] = True, self.found.get(kind) or usercode.current_line()

    def _wide(self, value: Any) -> Any:
        is_tensor = torch.is_tensor(value)
        dtype = value.dtype if is_tensor else value if isinstance(value, torch.dtype) else None
        if isinstance(value, type | str):
            dtype = _LEGACY.get(getattr(value, "__name__", str(value)).rpartition(".")[2])
        if dtype not in _NARROW:
            return value
        self._saw(_NARROW[dtype])
        return value.float() if is_tensor else torch.float32

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if func in _CASTS:
            self._saw(_NARROW[_CASTS[func]])
            func = torch.Tensor.float
        elif call := quantised.in_float(func):
            self._saw(QUANTISED)
            func = functools.partial(call, self.grids)
        reads_bits = func is torch.Tensor.view and isinstance(args[-1], torch.dtype)
        if not reads_bits and any(self._wide(leaf) is not leaf for leaf in tree_leaves(given)):
            given = tree_map(self._wide, given)
        return func(*given[0], **given[1])
