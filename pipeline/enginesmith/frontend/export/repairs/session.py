"""What a repair can do to one traced call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from enginesmith.core import usercode
from enginesmith.core.records import Repair
from enginesmith.frontend.export.probe import Observed
from enginesmith.frontend.export.repairs import call_sites

Handler = Callable[..., Any]
"""Takes the original function and its arguments."""


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, torch.SymInt | torch.SymFloat) for value in values)


class Session:
    def __init__(self, subject: Any, seen: Observed, repairs: Sequence[Callable[[Session], None]]) -> None:
        self.model, self.seen = subject.model, seen
        self.signature = subject.signature
        self.notes: list[Repair] = []
        self.guards: Any = None
        self._repairs = repairs
        self._torch: dict[Any, Handler] = {}
        self._calls: list[tuple[Callable[[Any], bool], Handler]] = []
        self._around: list[Handler] = []
        self.cleanup = contextlib.ExitStack()

    def note(self, name: str, detail: str, source: str | None = None) -> None:
        self.notes.append(Repair(name=name, detail=detail, source=source or usercode.current_line()))

    def on_torch(self, functions: Iterable[Any], handler: Handler) -> None:
        """Handle torch functions and tensor methods, whoever calls them."""
        self._torch |= dict.fromkeys(functions, handler)

    def on_call(self, functions: Sequence[Any] | Callable[[Any], bool], handler: Handler) -> None:
        """Handle anything that the user's own code calls, builtins included, under whatever name."""
        test = functions if callable(functions) else lambda callee: any(callee is one for one in functions)
        self._calls.append((test, handler))

    def around(self, handler: Handler) -> None:
        """Handle the call of the whole model."""
        self._around.append(handler)

    def patch(self, owner: Any, name: str, value: Any) -> None:
        self.cleanup.enter_context(mock.patch.object(owner, name, value))

    def call(self, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        self._torch, self._calls, self._around = {}, [], []
        with self.cleanup:
            for repair in self._repairs:
                repair(self)
            if self._calls:
                self.cleanup.enter_context(call_sites.redirected(self.seen.files, self._callee))
            for handler in self._around:
                function = functools.partial(handler, function)
            with _Interceptor(self._torch):
                return function(*tensors)

    def _callee(self, function: Any) -> Any:
        for test, handler in self._calls:
            if test(function):
                return functools.partial(handler, function)
        return function


class _Interceptor(TorchFunctionMode):
    def __init__(self, handlers: dict[Any, Handler]) -> None:
        super().__init__()
        self._handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func)
        return handler(func, *args, **(kwargs or {})) if handler else func(*args, **(kwargs or {}))
