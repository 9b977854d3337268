"""Functions that PyTorch writes in C++ with a look at the values, or with a size that only they decide."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from enginesmith.frontend.export.lowerings import spectra
from enginesmith.frontend.export.repairs.session import Session


def cov(input: Any, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    rows = torch.atleast_2d(input if input.is_floating_point() else input.float())
    weights = torch.ones_like(rows[0]) * (1 if fweights is None else fweights) * (1 if aweights is None else aweights)
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centred @ (centred * weights).T / (total - lost).clamp(min=0)).squeeze()


def corrcoef(input: Any) -> Any:
    both = cov(input)
    spread = both.diagonal().sqrt() if both.ndim else None
    return both / both if spread is None else (both / spread[:, None] / spread).clamp(-1, 1)


def masked_select(input: Any, mask: Any) -> Any:
    input, mask = torch.broadcast_tensors(input, mask)
    return input.flatten()[mask.flatten()]


def combinations(input: Any, r: int = 2, with_replacement: bool = False) -> Any:
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return input[torch.tensor(list(choose(range(len(input)), r)), dtype=torch.int64).reshape(-1, r)]


def repair(session: Session) -> None:
    def handler(form: Any) -> Any:
        def handle(_: Any, *args: Any, **kwargs: Any) -> Any:
            session.note(form.__name__, "written with operators that ONNX has")
            return form(*args, **kwargs)

        return handle

    for form in (cov, corrcoef, masked_select):
        session.on_torch([getattr(home, form.__name__) for home in (torch, torch.Tensor)], handler(form))
    session.on_torch([torch.combinations], handler(combinations))
    session.on_torch([torch.linalg.lstsq], handler(spectra.lstsq))
