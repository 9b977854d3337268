"""Adaptive pooling whose output size is `None`, or dynamic, on some axis."""

from __future__ import annotations

from typing import Any

from torch.nn import functional

from enginesmith.frontend.export.lowerings import pooling
from enginesmith.frontend.export.repairs.session import Session, is_symbolic


def repair(session: Session) -> None:
    def handler(rank: int, pool: Any) -> Any:
        def handle(function: Any, input: Any, output_size: Any, return_indices: bool = False) -> Any:
            given = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
            sizes = [have if want is None else want for have, want in zip(input.shape[-rank:], given)]
            if return_indices or not is_symbolic(*sizes):
                return function(input, output_size, *([True] if return_indices else []))
            session.note("adaptive pooling", "the dynamic output size was kept dynamic")
            return pool(input, sizes)

        return handle

    for rank in (1, 2, 3):
        session.on_torch([getattr(functional, f"adaptive_avg_pool{rank}d")], handler(rank, pooling.average))
        maximum = handler(rank, lambda x, sizes: pooling.maximum(x, sizes)[0])
        session.on_torch([getattr(functional, f"adaptive_max_pool{rank}d")], maximum)
