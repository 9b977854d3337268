"""Distances, and the factorisations of small matrices, unrolled."""

from __future__ import annotations

import math
from typing import Any

import torch

from enginesmith.core.errors import EnginesmithError

LARGEST_MATRIX = 32
FEATURES_AT_ONCE = 16  # so a distance's scratch memory is at most this many times its result


def cdist(a: Any, b: Any, p: float = 2, compute_mode: int | None = None) -> Any:
    features = a.shape[-1]
    wide = not isinstance(features, int) or features > FEATURES_AT_ONCE
    many = any(not isinstance(rows, int) or rows > 25 for rows in (a.shape[-2], b.shape[-2]))
    if p == 2 and wide and (compute_mode == 1 or (many and compute_mode != 2)):  # where PyTorch takes this form too
        squares = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
        return (squares - 2 * a @ b.mT).clamp(min=0).sqrt()
    pieces = zip(*(x.split(FEATURES_AT_ONCE, -1) for x in (a, b))) if isinstance(features, int) else [(a, b)]
    total = None
    for left, right in pieces:
        gaps = (left.unsqueeze(-2) - right.unsqueeze(-3)).abs()
        part = gaps.amax(-1) if math.isinf(p) else (gaps.sign() if p == 0 else gaps if p == 1 else gaps**p).sum(-1)
        total = part if total is None else torch.maximum(total, part) if math.isinf(p) else total + part
    return total if p in (0, 1, math.inf) else total.sqrt() if p == 2 else total ** (1 / p)  # type: ignore[union-attr,operator]


def _order(matrix: Any) -> int:
    order = matrix.shape[-1]
    if not isinstance(order, int) or order > LARGEST_MATRIX:
        raise EnginesmithError(f"ONNX lacks it, and it is written out only for fixed sizes of up to {LARGEST_MATRIX}")
    return order


def _eliminate(matrix: Any, right: Any) -> Any:
    """Gauss-Jordan with partial pivoting."""
    order = _order(matrix)
    batch = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    table = torch.cat([matrix.expand(*batch, -1, -1), right.expand(*batch, -1, -1)], -1)
    rows = torch.arange(order)[:, None]
    for step in range(order):
        best = torch.where(rows >= step, table[..., step : step + 1].abs(), -1).argmax(-2, keepdim=True)
        chosen = rows == best
        pivot = torch.where(chosen, table, 0).sum(-2, keepdim=True)
        table = torch.where(chosen, table[..., step : step + 1, :], table)
        pivot = pivot / pivot[..., step : step + 1]
        table = torch.where(rows == step, pivot, table - table[..., step : step + 1] * pivot)
    return table[..., order:]


def inverse(matrix: Any) -> Any:
    at = torch.arange(_order(matrix))
    return _eliminate(matrix, (at[:, None] == at).to(matrix.dtype))


def solve(matrix: Any, right: Any, left: bool = True) -> Any:
    if not left:
        return _eliminate(matrix.mT, right.mT).mT
    if right.ndim == 1 or (right.ndim == matrix.ndim - 1 and right.shape == matrix.shape[:-1]):
        return _eliminate(matrix, right.unsqueeze(-1)).squeeze(-1)
    return _eliminate(matrix, right)


def solve_triangular(matrix: Any, right: Any, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    at = torch.arange(_order(matrix))
    matrix = matrix.triu() if upper else matrix.tril()
    matrix = torch.where(at[:, None] == at, 1, matrix) if unitriangular else matrix
    return _eliminate(matrix, right) if left else _eliminate(matrix.mT, right.mT).mT


def cholesky(matrix: Any, upper: bool = False) -> Any:
    rows, columns = torch.arange(_order(matrix))[:, None], []
    matrix = matrix.mT if upper else matrix
    for step in range(len(rows)):
        column = matrix[..., step : step + 1]
        columns.append(torch.where(rows >= step, column / column[..., step : step + 1, :].sqrt(), 0))
        matrix = matrix - columns[-1] * columns[-1].mT
    lower = torch.cat(columns, -1)
    return lower.mT if upper else lower


def _with_info(function: Any) -> Any:
    def call(matrix: Any, *args: Any, check_errors: bool = False, **kwargs: Any) -> tuple[Any, Any]:
        return function(matrix, *args, **kwargs), matrix.new_zeros(matrix.shape[:-2], dtype=torch.int32)

    return call


TABLE = {"cdist": cdist, "_cdist_forward": cdist, "inverse": inverse, "linalg_solve_triangular": solve_triangular}
for _name, _function in (("inv", inverse), ("solve", solve), ("cholesky", cholesky)):
    TABLE |= {f"linalg_{_name}": _function, f"linalg_{_name}_ex": _with_info(_function)}
