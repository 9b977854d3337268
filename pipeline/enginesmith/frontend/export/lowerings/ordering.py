"""Order statistics and searches in sorted rows."""

from __future__ import annotations

import functools
from typing import Any

import torch

from enginesmith.frontend.export.guards import largest


def kthvalue(x: Any, k: Any, dim: int = -1, keepdim: bool = False) -> tuple[Any, ...]:
    ranked = x.topk(k, dim, largest=False) if isinstance(k, int) else x.sort(dim)
    picked = [part.index_select(dim, torch.full((1,), k - 1, dtype=torch.int64)) for part in ranked]
    return tuple(part if keepdim else part.squeeze(dim) for part in picked)


def median(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle values, as in PyTorch."""
    if dim is None:
        return median(x.flatten(), 0)[0]
    return kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def nanmedian(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return nanmedian(x.flatten(), 0)[0]
    known = ~x.isnan()
    middle = (known.long().sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    at = torch.where(known, x, torch.inf).sort(dim).indices.gather(dim, middle)
    return tuple(part if keepdim else part.squeeze(dim) for part in (x.gather(dim, at), at))


def mode(x: Any, dim: int = -1, keepdim: bool = False) -> tuple[Any, ...]:
    """The smallest of the most frequent values, and its last place."""
    rows = x.movedim(dim, -1)
    ranked = rows.sort(-1).values
    counts = searchsorted(ranked, ranked, right=True) - searchsorted(ranked, ranked)
    value = ranked.gather(-1, counts.argmax(-1, keepdim=True))
    place = torch.where(rows == value, torch.arange(rows.shape[-1]), 0).amax(-1, keepdim=True)
    return tuple(part.movedim(-1, dim) if keepdim else part.squeeze(-1) for part in (value, place))


def sort(x: Any, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    """ONNX's TopK is stable."""
    return NotImplemented if stable is None else tuple(x.sort(dim, descending))


def argsort(x: Any, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return NotImplemented if stable is None else x.sort(dim, descending).indices


def quantile(
    x: Any, q: Any, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear", skips: bool = False
) -> Any:
    rows, count = x.flatten() if dim is None else x.movedim(dim, -1), None
    if skips:  # NaN, which is put last
        rows, count = torch.where(rows.isnan(), torch.inf, rows), (~rows.isnan()).long().sum(-1, keepdim=True)
    rows = rows.sort(-1).values
    shares = q if torch.is_tensor(q) else torch.full((), q, dtype=x.dtype)
    position = shares.reshape(-1) * ((rows.shape[-1] if count is None else count) - 1)
    pick = rows.index_select if count is None else rows.gather
    low, high = (pick(-1, end.long().clamp(min=0)) for end in (position.floor(), position.ceil()))
    weight = {
        "linear": position.frac(),
        "lower": 0,
        "higher": 1,
        "midpoint": 0.5,
        "nearest": position.round() - position.floor(),
    }
    result = (low + (high - low) * weight[interpolation]).movedim(-1, 0)
    if keepdim:
        result = result.reshape(-1, *[1] * x.ndim) if dim is None else result.unsqueeze(dim % x.ndim + 1)
    return result if shares.ndim else result.squeeze(0)


def searchsorted(
    rows: Any, values: Any, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Any:
    """A binary search, so that memory does not grow with the rows' length."""
    values = values if torch.is_tensor(values) else torch.full((), values)
    rows = rows if sorter is None else rows.gather(-1, sorter)
    sought = values.reshape(-1) if rows.ndim == 1 else values
    size, passed = rows.shape[-1], torch.zeros_like(sought, dtype=torch.int64)
    for bit in reversed(range(largest(size).bit_length())):
        further = passed + 2**bit
        entry = rows.gather(-1, further.clamp(max=size) - 1)
        beyond = entry > sought if right or side == "right" else entry >= sought
        passed = torch.where((further <= size) & ~beyond, further, passed)
    return passed.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


def bucketize(values: Any, boundaries: Any, out_int32: bool = False, right: bool = False) -> Any:
    return searchsorted(boundaries, values, out_int32, right)


TABLE: dict[str, Any] = {one.__name__: one for one in (kthvalue, median, quantile, searchsorted, bucketize)}
TABLE |= {one.__name__: one for one in (nanmedian, mode, sort, argsort)}
TABLE["nanquantile"] = functools.partial(quantile, skips=True)
