"""Distances, and the factorisations of small matrices, unrolled."""

from __future__ import annotations

import math
from typing import Any

import torch

from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.export.lowerings.ordering import searchsorted
from enginesmith.frontend.export.lowerings.splicing import identity

LARGEST_MATRIX = 32
_MOST_HALVINGS = 20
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


def pdist(x: Any, p: float = 2) -> Any:
    """Row by row, the distances above the diagonal."""
    count = x.shape[0]
    at, rows = torch.arange(count * (count - 1) // 2), torch.arange(count)
    row = searchsorted(rows[1:] * (2 * count - rows[1:] - 1) // 2, at, right=True)
    column = at - row * (2 * count - row - 1) // 2 + row + 1
    return cdist(x, x, p, 2).flatten().index_select(0, row * count + column)


def _order(matrix: Any) -> int:
    order = matrix.shape[-1]
    if not isinstance(order, int) or order > LARGEST_MATRIX:
        raise EnginesmithError(f"ONNX lacks it, and it is written out only for fixed sizes of up to {LARGEST_MATRIX}")
    return order


def _pivoted(table: Any, rows: Any, step: int) -> tuple[Any, Any, Any]:
    """The table with this step's row in the pivot row's place, the pivot row, and where that was."""
    best = torch.where(rows >= step, table[..., step : step + 1].abs(), -1).argmax(-2, keepdim=True)
    chosen = rows == best
    pivot = torch.where(chosen, table, 0).sum(-2, keepdim=True)
    return torch.where(chosen, table[..., step : step + 1, :], table), pivot, best


def _eliminate(matrix: Any, right: Any) -> Any:
    """Gauss-Jordan with partial pivoting."""
    order = _order(matrix)
    batch = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    table = torch.cat([matrix.expand(*batch, -1, -1), right.expand(*batch, -1, -1)], -1)
    rows = torch.arange(order)[:, None]
    for step in range(order):
        table, pivot, _ = _pivoted(table, rows, step)
        pivot = pivot / pivot[..., step : step + 1]
        table = torch.where(rows == step, pivot, table - table[..., step : step + 1] * pivot)
    return table[..., order:]


def inverse(matrix: Any) -> Any:
    order = _order(matrix)
    return _eliminate(matrix, identity(order, order, matrix))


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


def cholesky_solve(right: Any, factor: Any, upper: bool = False) -> Any:
    lower = (factor.mT if upper else factor).tril()
    return _eliminate(lower.mT, _eliminate(lower, right))


def cholesky_inverse(factor: Any, upper: bool = False) -> Any:
    half = inverse((factor.mT if upper else factor).tril())
    return half.mT @ half


def triangular_solve(
    right: Any, matrix: Any, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Any, Any]:
    result = solve_triangular(matrix.mT if transpose else matrix, right, upper != transpose, True, unitriangular)
    return result, matrix.expand(*result.shape[:-2], -1, -1).clone()


def slogdet(matrix: Any) -> tuple[Any, Any]:
    """From the pivots one by one, since their product may leave FP32's range."""
    rows = torch.arange(_order(matrix))[:, None]
    sign, size = matrix.new_ones(matrix.shape[:-2]), matrix.new_zeros(matrix.shape[:-2])
    for step in range(len(rows)):
        matrix, row, best = _pivoted(matrix, rows, step)
        pivot = row[..., step : step + 1]
        sign, size = (
            sign * torch.where(best == step, pivot, -pivot).sign()[..., 0, 0],
            size + pivot[..., 0, 0].abs().log(),
        )
        matrix = matrix - matrix[..., step : step + 1] * (row / torch.where(pivot == 0, 1, pivot))
    return sign, size


def logdet(matrix: Any) -> Any:
    sign, size = slogdet(matrix)
    return torch.where(sign < 0, torch.nan, size)


def matrix_exp(matrix: Any) -> Any:
    """Taylor's series for the matrix halved until its norm is under 1, and then as many squarings."""
    norm = matrix.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    halvings = norm.clamp(min=1).log2().ceil().clamp(max=_MOST_HALVINGS)
    small, one = matrix / 2**halvings, identity(matrix.shape[-1], matrix.shape[-1], matrix)
    result = one + small / 11
    for term in range(10, 0, -1):
        result = one + small @ result / term
    for step in range(_MOST_HALVINGS):
        result = torch.where(step < halvings, result @ result, result)
    return torch.where(norm > 2**_MOST_HALVINGS, torch.nan, result)


def matrix_power(matrix: Any, n: int) -> Any:
    return torch.linalg.matrix_power(inverse(matrix), -n) if n < 0 else NotImplemented


def _with_info(function: Any) -> Any:
    def call(matrix: Any, *args: Any, check_errors: bool = False, **kwargs: Any) -> tuple[Any, Any]:
        return function(matrix, *args, **kwargs), matrix.new_zeros(matrix.shape[:-2], dtype=torch.int32)

    return call


TABLE: dict[str, Any] = {
    "cdist": cdist,
    "_cdist_forward": cdist,
    "inverse": inverse,
    "linalg_solve_triangular": solve_triangular,
}
TABLE |= {one.__name__: one for one in (pdist, cholesky, cholesky_solve, cholesky_inverse, triangular_solve, logdet)}
TABLE |= {home + one.__name__: one for one in (slogdet, matrix_exp, matrix_power) for home in ("", "linalg_")}
for _name, _function in (("inv", inverse), ("solve", solve), ("cholesky", cholesky)):
    TABLE |= {f"linalg_{_name}": _function, f"linalg_{_name}_ex": _with_info(_function)}
