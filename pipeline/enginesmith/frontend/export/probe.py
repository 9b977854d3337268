"""Watches an eager call, to learn what a tracer would miss."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from enginesmith.core import usercode
from enginesmith.core.samples import Arrays
from enginesmith.frontend.sources.subject import Subject

TO_PYTHON = {"__bool__", "item", "__int__", "__float__", "__index__", "tolist", "equal", "allclose", "is_nonzero"}
TO_NUMPY = {"numpy", "__array__"}


@dataclass(frozen=True)
class Escape:
    """A value that depends on the input leaves PyTorch."""

    how: str
    line: str
    module: str


@dataclass
class Observed:
    escapes: list[Escape] = field(default_factory=list)
    constants: dict[str, list[Any]] = field(default_factory=dict)
    """By line, the Python values read from tensors that do not depend on the input, such as a flag in a buffer."""
    files: set[str] = field(default_factory=set)
    functions: set[Any] = field(default_factory=set)
    """Those of torch that were called."""
    steps: list[tuple[str | None, float]] = field(default_factory=list)
    """Each operation's line and the sum of its result."""


class _Watcher(TorchFunctionMode):
    def __init__(self, subject: Subject, sums: bool) -> None:
        super().__init__()
        self.seen, self.sums = Observed(), sums
        self.tainted = WeakIdKeyDictionary()
        self.names = {id(module): name for name, module in subject.model.named_modules()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.seen.functions.add(func)
        tainted = any(x in self.tainted or x._base in self.tainted for x in _tensors((args, kwargs)))
        if (name in TO_PYTHON or name in TO_NUMPY) and (line := usercode.current_line()):
            if tainted and (escape := Escape(name, line, self._module())) not in self.seen.escapes:
                self.seen.escapes.append(escape)
            elif not tainted and name in TO_PYTHON:
                self.seen.constants.setdefault(line, []).append(result)
        for tensor in _tensors(args[0] if name == "__setitem__" else result):
            if tainted:
                self.tainted[tensor] = True
                if tensor._base is not None and name.endswith("_"):
                    self.tainted[tensor._base] = True
            if self.sums and "empty" not in name and tensor.layout == torch.strided and not tensor.is_nested:
                weights = torch.arange(1, tensor.numel() + 1).sqrt()  # so that a shuffle shows too
                total = (tensor.detach().reshape(-1) * weights).sum().abs().nan_to_num()
                self.seen.steps.append((usercode.current_line(), float(total)))
        return result

    def _module(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame and not (frame.f_code.co_name == "forward" and id(frame.f_locals.get("self")) in self.names):
            frame = frame.f_back
        return self.names[id(frame.f_locals["self"])] if frame else ""


def _tensors(nested: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """`torch.cond` would compile the watcher. Its choice stays in the graph, so it is no escape."""
    with torch._C.DisableTorchFunction():
        chosen = true_fn if pred else false_fn
    return chosen(*operands)


def observe(subject: Subject, inputs: Arrays, sums: bool = False) -> Observed:
    watcher, tensors = _Watcher(subject, sums), subject.tensors(inputs)
    watcher.tainted.update(dict.fromkeys(tensors, True))
    files: set[str] = set()
    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        with torch.no_grad(), mock.patch.object(torch, "cond", _cond), watcher:
            subject(*tensors)
    finally:
        sys.settrace(previous)
    watcher.seen.files = set(filter(usercode.is_user_file, files))
    return watcher.seen


def combine(first: Observed, second: Observed) -> Observed:
    """Two calls at different sizes. A constant counts only where both saw the same."""
    escapes = list(dict.fromkeys(first.escapes + second.escapes))
    varying = {escape.line for escape in escapes}
    constants = {k: v for k, v in first.constants.items() if v == second.constants.get(k) and k not in varying}
    return Observed(escapes, constants, first.files | second.files, first.functions | second.functions)
