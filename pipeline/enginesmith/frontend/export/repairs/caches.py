"""Tables that `forward` builds and keeps. The graph builds them on each call, from that call's sizes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from enginesmith.core import usercode
from enginesmith.frontend.export.repairs.session import Session
from enginesmith.frontend.export.state import Snapshot


def repair(session: Session) -> None:
    def uncached(function: Any, *args: Any, **kwargs: Any) -> Any:
        session.note("cache", f"{function.__name__} was computed, not looked up")
        return function.__wrapped__(*args, **kwargs)

    def is_memoised(callee: Any) -> bool:
        wrapped = callee.__wrapped__ if isinstance(callee, functools._lru_cache_wrapper) else None
        file = getattr(getattr(wrapped, "__code__", None), "co_filename", "<none>")
        return usercode.is_user_file(file) and "-packages" not in file

    lines: dict[str, str | None] = {}

    def noting(original: Any) -> Any:
        def setter(module: Any, name: str, *args: Any, **kwargs: Any) -> None:
            lines.setdefault(name, usercode.current_line())
            original(module, name, *args, **kwargs)

        return setter

    def forgetting(model: Any, *tensors: Any) -> Any:
        before = Snapshot(session.model, values=False)
        try:
            return model(*tensors)
        finally:
            for name in before.changed():
                line = lines.get(name.rpartition(".")[2]) or lines.get("")
                session.note("cache", f"what forward stores in {name} is computed on each call", line)
            before.restore()

    def hashed(size: Any) -> int:
        lines.setdefault("", usercode.current_line())
        return hash(str(size.node.expr))  # unlike any number's, so an entry for one fixed size is never found

    session.patch(torch.SymInt, "__hash__", hashed)
    session.patch(torch.nn.Module, "__setattr__", noting(torch.nn.Module.__setattr__))
    session.patch(torch.nn.Module, "register_buffer", noting(torch.nn.Module.register_buffer))
    session.on_call(is_memoised, uncached)
    session.around(forgetting)
