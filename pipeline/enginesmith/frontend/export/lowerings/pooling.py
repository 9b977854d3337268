"""Adaptive pooling with uneven or dynamic windows, one axis at a time, and averages with a divisor of their own."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.nn import functional

from enginesmith.frontend.export.lowerings.splicing import same


def _windows(size: Any, count: Any) -> tuple[Any, Any]:
    """Where each of `count` windows starts and stops, as columns."""
    index = torch.arange(count)[:, None]
    return index * size // count, ((index + 1) * size + count - 1) // count


def average(x: Any, sizes: Any) -> Any:
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        if same(count, 1):
            x = x.mean(axis, keepdim=True)
        elif not same(count, x.shape[axis]):
            start, stop = _windows(x.shape[axis], count)
            at = torch.arange(x.shape[axis])
            weights = ((at >= start) & (at < stop)).to(x.dtype) / (stop - start)
            x = (x.transpose(axis, -1) @ weights.t()).transpose(axis, -1)
    return x


def maximum(x: Any, sizes: Any) -> tuple[Any, Any]:
    """The maxima and their flat positions. The last axis goes first, so that ties go to the earliest position."""
    spatial = x.shape[-len(sizes) :]
    where = torch.arange(math.prod(spatial)).reshape(spatial).expand(x.shape)
    for axis, count in reversed(list(enumerate(sizes, x.ndim - len(sizes)))):
        size = x.shape[axis]
        if same(count, size):
            continue
        start, stop = _windows(size, count)
        width = (size + count - 1) // count + 1
        at = torch.minimum(start + torch.arange(width), stop - 1).flatten()
        x, where = (part.index_select(axis, at).unflatten(axis, (count, width)) for part in (x, where))
        x, best = x.max(axis + 1)
        where = where.gather(axis + 1, best.unsqueeze(axis + 1)).squeeze(axis + 1)
    return x, where


def with_divisor(
    rank: int,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The exporter ignores the divisor. With the padding written out, every window has the kernel's size."""
    if divisor_override is None:
        return NotImplemented
    kernel, stride, padding = (list(one) * (rank // len(one)) for one in (kernel, stride or kernel, padding))
    ends = [(p, min(p + s, k) - 1 if ceil_mode else p) for k, s, p in zip(kernel, stride, padding)]
    padded = functional.pad(x, [pad for pair in reversed(ends) for pad in pair])
    return getattr(functional, f"avg_pool{rank}d")(padded, kernel, stride) * (math.prod(kernel) / divisor_override)


def _is_even(x: Any, sizes: Any) -> bool:
    pairs = zip(x.shape[-len(sizes) :], sizes)
    return all(isinstance(size, int) and isinstance(count, int) and size % count == 0 for size, count in pairs)


def _average(x: Any, sizes: Any) -> Any:
    if all(same(count, 1) for count in sizes) or (len(sizes) < 3 and _is_even(x, sizes)):
        return NotImplemented
    if x.ndim == 5 and _is_even(x, sizes):
        return functional.avg_pool3d(x, [size // count for size, count in zip(x.shape[2:], sizes)])
    return average(x, sizes).clone()


TABLE: dict[str, Any] = {f"{mark}adaptive_avg_pool{rank}d": _average for mark in ("", "_") for rank in (1, 2, 3)}
TABLE |= {f"adaptive_max_pool{rank}d": maximum for rank in (1, 2, 3)}
TABLE |= {f"avg_pool{rank}d": functools.partial(with_divisor, rank) for rank in (2, 3)}
