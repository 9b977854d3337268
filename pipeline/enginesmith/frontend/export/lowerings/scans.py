"""Cumulative operators, as a scan of log2(length) steps. Zeros and negative values stay exact."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from enginesmith.frontend.export.guards import largest


def _steps(x: Any, dim: int) -> Iterator[tuple[Any, Any]]:
    """For each doubling distance: the position that far back, and whether there is one."""
    at, distance = torch.arange(x.shape[dim]), 1
    while distance < largest(x.shape[dim]):
        yield (at - distance).clamp(min=0), (at >= distance).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
        distance *= 2


def _scan(x: Any, dim: int, combine: Any) -> Any:
    for back, exists in _steps(x, dim):
        x = torch.where(exists, combine(x.index_select(dim, back), x), x)
    return x


def cumprod(x: Any, dim: int, dtype: Any = None) -> Any:
    return _scan(x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), dim, torch.mul)


def logcumsumexp(x: Any, dim: int) -> Any:
    def add(a: Any, b: Any) -> Any:
        return torch.maximum(a, b) + (1 + torch.where(a == b, 0, -(a - b).abs()).exp()).log()

    return _scan(x, dim, add)


def _extreme(beats: Any) -> Any:
    def scan(x: Any, dim: int) -> tuple[Any, Any]:
        where = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).expand(x.shape)
        for back, _ in _steps(x, dim):
            earlier = x.index_select(dim, back)
            wins = beats(earlier, x)  # strictly, since a tie goes to the later position
            x, where = torch.where(wins, earlier, x), torch.where(wins, where.index_select(dim, back), where)
        return x, where

    return scan


TABLE = {"cumprod": cumprod, "logcumsumexp": logcumsumexp, "cummax": _extreme(torch.gt), "cummin": _extreme(torch.lt)}
