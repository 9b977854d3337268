"""QR, eigenvalues and singular values of small matrices, unrolled, and what follows from them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.export.lowerings.splicing import identity

LARGEST = 16
_TINY = 1e-30


def _order(size: Any) -> int:
    if not isinstance(size, int) or size > LARGEST:
        raise EnginesmithError(f"ONNX lacks it, and it is written out only for a fixed shorter side of up to {LARGEST}")
    return size


def _pairings(order: int) -> Iterator[tuple[Any, Any]]:
    """For each round of Jacobi's method, every index's partner, and +1 or -1 for the first or second of a pair."""
    at = torch.arange(order)
    rounds = [(partner := (turn + order - at) % order, (partner - at).sign()) for turn in range(order == 2, order)]
    for _ in range(0 if order == 1 else 2 if order == 2 else 3 + math.ceil(1.4 * math.log2(order))):
        yield from rounds


def _rotation(symmetric: Any, partner: Any, side: Any) -> Any:
    """Which makes zero the entries between partners. An index that is its own partner stays."""
    order = symmetric.shape[-1]
    same = identity(order, order, symmetric)
    paired = same.index_select(0, partner) * (1 - same)
    diagonal, between = (symmetric * same).sum(-1), ((symmetric + symmetric.mT) * paired).sum(-1)
    gap = diagonal.index_select(-1, partner) - diagonal
    sign = torch.where(gap == 0, side.to(gap.dtype), gap.sign())
    tangent = sign * between / (gap.abs() + (gap * gap + between * between).sqrt()).clamp(min=_TINY**0.5)
    tangent = tangent.clamp(-1, 1).unsqueeze(-1)
    return (same + paired * tangent) / (1 + tangent * tangent).sqrt()


def _scale(matrix: Any) -> Any:
    return matrix.abs().amax((-2, -1), keepdim=True).clamp(min=_TINY)


def _columns(matrix: Any, order: Any) -> Any:
    return matrix.gather(-1, order.unsqueeze(-2).expand(matrix.shape))


def eigh(matrix: Any, UPLO: str = "L", compute_v: bool = True) -> tuple[Any, Any]:
    order, matrix = _order(matrix.shape[-1]), matrix if UPLO.upper() == "L" else matrix.mT
    matrix = _whole(matrix, hermitian=True)
    matrix, vectors = matrix / (scale := _scale(matrix)), identity(order, order, matrix).expand(matrix.shape)
    for pairs in _pairings(order):
        turn = _rotation(matrix, *pairs)
        matrix, vectors = turn.mT @ matrix @ turn, vectors @ turn
    values, ranks = (matrix * identity(order, order, matrix)).sum(-1).topk(order, largest=False)
    return values * scale[..., 0], _columns(vectors, ranks)


def qr(matrix: Any, mode: str = "reduced") -> tuple[Any, Any]:
    """Householder's reflections, with LAPACK's signs."""
    rows, columns = matrix.shape[-2:]
    steps, at, mirrors = _order(rows if rows < columns else columns), torch.arange(rows)[:, None], []
    for step in range(steps):
        column = matrix[..., step : step + 1]
        head, below = column[..., step : step + 1, :], torch.where(at > step, column, 0)
        rest = below.square().sum(-2, keepdim=True)
        length = (head * head + rest).sqrt()
        normal = torch.where(at == step, head + torch.where(head < 0, -length, length), below)
        weight = torch.where(rest > _TINY, 1 / (length * (length + head.abs())).clamp(min=_TINY), 0)
        mirrors.append((normal * weight, normal.mT))
        matrix = matrix - mirrors[-1][0] @ (mirrors[-1][1] @ matrix)
    kept = rows if mode == "complete" else steps
    basis = identity(rows, kept, matrix).expand(*matrix.shape[:-2], -1, -1)
    for left, right in reversed(mirrors):
        basis = basis - left @ (right @ basis)
    return matrix.new_zeros(0) if mode == "r" else basis, matrix[..., :kept, :].triu()


def svd(matrix: Any, full_matrices: bool = True, compute_uv: bool = True, driver: str | None = None) -> Any:
    """One-sided Jacobi. The left vectors come from a QR, so they are a basis also where a singular value is zero."""
    if matrix.shape[-2] < matrix.shape[-1]:
        left, values, right = svd(matrix.mT, full_matrices)
        return right.mT, values, left.mT
    order, scale = _order(matrix.shape[-1]), _scale(matrix)
    matrix, right = matrix / scale, identity(order, order, matrix).expand(*matrix.shape[:-2], -1, -1)
    for pairs in _pairings(order):
        turn = _rotation(matrix.mT @ matrix, *pairs)
        matrix, right = matrix @ turn, right @ turn
    values, ranks = matrix.square().sum(-2).sqrt().topk(order)
    left, triangle = qr(_columns(matrix, ranks), "complete" if full_matrices else "reduced")
    flipped = (triangle[..., :order, :] * identity(order, order, matrix)).sum(-1, keepdim=True) < 0
    right = _columns(right, ranks).mT
    return left, values * scale[..., 0], torch.where(flipped, -right, right)


def _old_svd(matrix: Any, some: bool = True, compute_uv: bool = True) -> Any:
    left, values, right = svd(matrix, not (some and compute_uv))
    return (left, values, right.mT) if compute_uv else (torch.zeros_like(left), values, torch.zeros_like(right))


def _values(matrix: Any, driver: str | None = None) -> Any:
    return svd(matrix, False)[1]


def _counted(matrix: Any, values: Any, atol: Any, rtol: Any) -> Any:
    """Which singular values count, as PyTorch documents for `matrix_rank` and `pinv`."""
    usual = torch.finfo(matrix.dtype).eps * torch.sym_max(*matrix.shape[-2:])
    atol, rtol = (one.to(values.dtype).unsqueeze(-1) if torch.is_tensor(one) else one for one in (atol, rtol))
    atol = 0.0 if atol is None else atol
    if rtol is None:
        rtol = torch.where(atol > 0, 0.0, usual) if torch.is_tensor(atol) else 0.0 if atol > 0 else usual
    return (values > atol) & (values > rtol * values[..., :1])


def _whole(matrix: Any, hermitian: bool) -> Any:
    return matrix.tril() + matrix.tril(-1).mT if hermitian else matrix


def pinv(matrix: Any, rcond: Any = None, hermitian: bool = False, atol: Any = None, rtol: Any = None) -> Any:
    left, values, right = svd(_whole(matrix, hermitian), False)
    counted = _counted(matrix, values, atol, rtol if rcond is None else rcond)
    return (right.mT * torch.where(counted, 1 / values.clamp(min=_TINY), 0).unsqueeze(-2)) @ left.mT


def lstsq(matrix: Any, right: Any, rcond: float | None = None, driver: str | None = None) -> Any:
    """With the default driver on a CPU, which gives neither residuals nor singular values."""
    if driver not in (None, "gelsy"):
        raise EnginesmithError("lstsq cannot be exported with this `driver`; leave it out")
    is_vector = right.ndim == 1 or (right.ndim == matrix.ndim - 1 and right.shape == matrix.shape[:-1])
    solution = pinv(matrix, rtol=rcond) @ (right.unsqueeze(-1) if is_vector else right)
    nothing = matrix.new_zeros(0)
    parts = solution.squeeze(-1) if is_vector else solution, nothing, rank(matrix, rtol=rcond), nothing.clone()
    return torch.return_types.linalg_lstsq(parts)


def rank(matrix: Any, tol: Any = None, hermitian: bool = False, atol: Any = None, rtol: Any = None) -> Any:
    atol, rtol = (atol, rtol) if tol is None else (tol, 0.0)
    return _counted(matrix, _values(_whole(matrix, hermitian)), atol, rtol).long().sum(-1)


def norm(matrix: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, dtype: Any = None) -> Any:
    axes = list(dim or range(matrix.ndim))
    if dim is None and keepdim and (ord is None or len(axes) == 1):  # where the exporter forgets `keepdim`
        return torch.linalg.norm(matrix, ord, dtype=dtype).reshape([1] * matrix.ndim)
    if ord not in (2, -2, "nuc") or len(axes) != 2:
        return NotImplemented
    values = _values(matrix.to(dtype or matrix.dtype).movedim(axes, (-2, -1)))
    result = values.sum(-1) if ord == "nuc" else values[..., 0 if ord == 2 else -1]
    for axis in sorted(axis % matrix.ndim for axis in axes) if keepdim else ():
        result = result.unsqueeze(axis)
    return result


def _nuclear(matrix: Any, dim: Any = (-2, -1), keepdim: bool = False) -> Any:
    return norm(matrix, "nuc", (-2, -1), dim) if isinstance(dim, bool) else norm(matrix, "nuc", dim, keepdim)


def _condition(matrix: Any, p: Any = None) -> Any:
    if p not in (None, 2, -2):
        return NotImplemented
    values = _values(matrix)
    return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]


TABLE: dict[str, Any] = {
    "linalg_eigh": eigh,
    "_linalg_eigh": eigh,
    "linalg_eigvalsh": lambda *args, **named: eigh(*args, **named)[0],
    "linalg_qr": qr,
    "qr": lambda matrix, some=True: qr(matrix, "reduced" if some else "complete"),
    "linalg_svd": svd,
    "_linalg_svd": lambda matrix, full_matrices=False, *_, **__: svd(matrix, full_matrices),
    "svd": _old_svd,
    "linalg_svdvals": _values,
    "linalg_pinv": pinv,
    "pinverse": lambda matrix, rcond=1e-15: pinv(matrix, rcond),
    "linalg_matrix_rank": rank,
    "linalg_matrix_norm": norm,
    "linalg_norm": lambda matrix, ord=None, dim=None, *rest, **named: norm(matrix, ord, dim, *rest, **named),
    "nuclear_norm": _nuclear,
    "linalg_cond": _condition,
}
