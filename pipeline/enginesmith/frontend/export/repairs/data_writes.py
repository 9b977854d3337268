"""`.data` hides a write from the tracer. `detach()` shares the same memory, and is traced."""

from __future__ import annotations

from typing import Any

import torch

from enginesmith.frontend.export.repairs.session import Session


def repair(session: Session) -> None:
    def read(_: Any, tensor: Any) -> Any:
        session.note(".data", "read as detach(), so that writes through it are traced")
        return tensor.detach()

    def assign(_: Any, tensor: Any, value: Any) -> None:
        session.note(".data", "the assignment was traced as a copy")
        tensor.detach().copy_(value)

    session.on_torch([torch.Tensor.data.__get__], read)
    session.on_torch([torch.Tensor.data.__set__], assign)
