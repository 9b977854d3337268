"""Operators registered through torch.library whose body is Python. The body is traced in the operator's place."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch._library import custom_ops

from enginesmith.frontend.export.repairs.session import Session

_TORCHS = ("aten", "prims", "onnx", "onnx_symbolic")  # the last stands for an ONNX node, and its body gives zeros
_KEYS = ("CPU", "CompositeExplicitAutograd")


def _body(operator: Any) -> Any:
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, operator.overloads()[0]) if len(operator.overloads()) == 1 else None
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace in _TORCHS:
        return None
    if (known := custom_ops.OPDEFS.get(operator.name())) is not None:
        return known._backend_fns.get("cpu") or known._backend_fns.get(None) or known._init_fn
    kernels = dict(re.findall(r"^(\w+)\S*: registered at (.+?):\d+ ", torch._C._dispatch_dump(operator.name()), re.M))
    key = next((key for key in _KEYS if key in kernels), None)
    if key is None or not (kernels[key].endswith(".py") or kernels[key] == "/dev/null"):
        return None  # compiled code would read the memory of tensors that have none
    kernel, keys = torch.library.get_kernel(operator, key), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return lambda *args, **kwargs: kernel.call_boxed(keys, *args, **kwargs)


def repair(session: Session) -> None:
    def inline(operator: Any, *args: Any, **kwargs: Any) -> Any:
        session.note("custom operator", f"the body of {operator} was traced inline")
        with session.intercepting():
            return _body(operator)(*args, **kwargs)

    session.on_torch(lambda function: _body(function) is not None, inline)
