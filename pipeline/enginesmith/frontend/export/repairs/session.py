"""What a repair can do to one traced call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from enginesmith.core import usercode
from enginesmith.core.records import Repair
from enginesmith.frontend.export.probe import Observed
from enginesmith.frontend.export.repairs import call_sites

Handler = Callable[..., Any]
"""Takes the original function and its arguments."""
OPERATOR = "enginesmith_operator"  # the attribute of an error that names the torch function which raised it
_WRITING = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor"))}


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, torch.SymInt | torch.SymFloat) for value in values)


class Session:
    def __init__(self, subject: Any, seen: Observed, repairs: Sequence[Callable[[Session], None]]) -> None:
        self.model, self.seen = subject.model, seen
        self.signature = subject.signature
        self.notes: list[Repair] = []
        self.guards: Any = None
        self._repairs = repairs
        self._torch = _Interceptor()
        self._calls: list[tuple[Callable[[Any], bool], Handler]] = []
        self._around: list[Handler] = []
        self._edits: list[Callable[[Any], Any]] = []
        self.choices = WeakIdKeyDictionary()
        self.cleanup = contextlib.ExitStack()

    def note(self, name: str, detail: str, source: str | None = None) -> None:
        self.notes.append(Repair(name=name, detail=detail, source=source or usercode.current_line()))

    def on_torch(self, functions: Iterable[Any] | Callable[[Any], bool], handler: Handler) -> None:
        """Handle torch functions and tensor methods, whoever calls them. A later handler wraps an earlier one."""
        if callable(functions):
            self._torch.tests.append((functions, handler))
        else:
            for function in functions:
                self._torch.handlers.setdefault(function, []).append(handler)

    def intercepting(self) -> contextlib.AbstractContextManager[Any]:
        """For a handler that runs the user's code, since torch turns a mode off while it handles a call."""
        return self._torch

    @property
    def is_conditional(self) -> bool:
        return bool(self._torch.conditions)

    @contextlib.contextmanager
    def writes_only_if(self, condition: Any) -> Iterator[None]:
        """Meanwhile, a write to a tensor takes effect only where this one-element tensor is true."""
        self._torch.conditions.append(condition)
        try:
            yield
        finally:
            self._torch.conditions.pop()

    def on_call(self, functions: Sequence[Any] | Callable[[Any], bool], handler: Handler) -> None:
        """Handle anything that the user's own code calls, builtins included, under whatever name."""
        test = functions if callable(functions) else lambda callee: any(callee is one for one in functions)
        self._calls.append((test, handler))

    def on_source(self, edit: Callable[[Any], Any]) -> None:
        """Change the syntax tree of each of the user's files, in memory."""
        self._edits.append(edit)

    def choices_of(self, tensor: Any) -> int | None:
        """A number that all of its values are under, where `choices` has followed them from 0 on."""
        version, count = self.choices.get(tensor, (None, None))
        return count if count and version == tensor._version else None

    def around(self, handler: Handler) -> None:
        """Handle the call of the whole model."""
        self._around.append(handler)

    def patch(self, owner: Any, name: str, value: Any) -> None:
        self.cleanup.enter_context(mock.patch.object(owner, name, value))

    def call(self, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        self._torch, self._calls, self._around, self._edits = _Interceptor(), [], [], []
        with self.cleanup:
            for repair in self._repairs:
                repair(self)
            if self._calls:
                self.cleanup.enter_context(call_sites.redirected(self.seen.files, self._callee, self._edits))
            for handler in self._around:
                function = functools.partial(handler, function)
            with self._torch:
                return function(*tensors)

    def _callee(self, function: Any) -> Any:
        for test, handler in self._calls:
            if test(function):
                return functools.partial(handler, function)
        return function


class _Interceptor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.handlers: dict[Any, list[Handler]] = {}
        self.tests: list[tuple[Callable[[Any], bool], Handler]] = []
        self.conditions: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, kwargs = func, kwargs or {}
        for handler in self.handlers.get(func) or [handler for test, handler in self.tests if test(func)]:
            call = functools.wraps(func, ("__name__",), ())(functools.partial(handler, call))
        written = _written(func, args, kwargs) if self.conditions else None
        old = None if written is None else written.clone()
        try:
            result = call(*args, **kwargs)
        except Exception as error:
            vars(error).setdefault(OPERATOR, getattr(func, "__name__", None))
            raise
        if written is not None:
            written.copy_(torch.where(functools.reduce(torch.logical_and, self.conditions), written, old))
        return result


def _written(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    writes = name in _WRITING or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
    target = args[0] if writes and args else kwargs.get("out")
    return target if torch.is_tensor(target) else None
