"""`torch.LongTensor(batch)` and its kin take only plain integers, and make tensors that the tracer does not see."""

from __future__ import annotations

from typing import Any

import torch

from enginesmith.frontend.export.repairs.session import Session

_KINDS = ("Float", "Double", "Half", "Long", "Int", "Short", "Byte", "Char", "Bool")


def _construct(args: Any, dtype: Any) -> Any:
    def is_size(value: Any) -> bool:
        traced = torch.jit.is_tracing() and torch.is_tensor(value) and value.ndim == 0 and value.dtype == torch.int64
        return traced or isinstance(value, int | torch.SymInt)

    if len(args) == 1 and isinstance(args[0], torch.Size):
        return torch.zeros(args[0], dtype=dtype)
    if all(map(is_size, args)):
        return torch.zeros(args or (0,), dtype=dtype)
    return args[0].to(dtype) if torch.is_tensor(args[0]) else torch.tensor(args[0], dtype=dtype)


def repair(session: Session) -> None:
    classes = [getattr(module, f"{kind}Tensor") for kind in _KINDS for module in (torch, torch.cuda)]

    def construct(kind: Any, *args: Any, **_: Any) -> Any:
        session.note("legacy constructor", f"{kind.__name__}(...) was traced as torch.zeros or torch.tensor")
        return _construct(args, torch.float32 if kind is torch.Tensor else kind.dtype)

    def new(_: Any, tensor: Any, *args: Any, **__: Any) -> Any:
        session.note("legacy constructor", "new(...) was traced as torch.zeros or torch.tensor")
        return _construct(args, tensor.dtype)

    session.on_call([torch.Tensor, *classes], construct)
    session.on_call([torch.autograd.Variable], lambda _, tensor, *args, **kwargs: tensor)
    session.on_torch([torch.Tensor.new], new)
