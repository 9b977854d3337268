"""Layers and norms in the settings that the exporter lacks, or writes in a form that only ONNX Runtime takes."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from enginesmith.frontend.export.lowerings.ordering import searchsorted


def batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float, cudnn: bool
) -> Any:
    """By the batch's own statistics, as with `track_running_stats=False`."""
    if not training:
        return NotImplemented
    axes, along = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    x = x - x.mean(axes, keepdim=True)
    x = x / (x.square().mean(axes, keepdim=True) + eps).sqrt()
    x = x if weight is None else x * weight.reshape(along)
    return x if bias is None else x + bias.reshape(along)


def cross_entropy_loss(
    x: Any, target: Any, weight: Any = None, reduction: int = 1, ignore_index: int = -100, label_smoothing: float = 0
) -> Any:
    axis = min(x.ndim - 1, 1)
    weights = torch.ones(x.shape[axis], dtype=x.dtype) if weight is None else weight
    terms = -x.log_softmax(axis) * weights.reshape(-1, *[1] * (x.ndim - 1 - axis))
    if target.is_floating_point():
        losses, counts = (terms * target).sum(axis), torch.ones_like(terms.sum(axis))
    else:
        counted = target != ignore_index
        target = torch.where(counted, target, 0)
        losses = torch.where(counted, terms.gather(axis, target.unsqueeze(axis)).squeeze(axis), 0)
        counts, terms = weights[target] * counted, terms * counted.unsqueeze(axis)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * terms.mean(axis)
    total = losses.flatten().sum() if reduction else losses
    return total / counts.flatten().sum() if reduction == 1 else total


def linalg_vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """With no axis the exporter forgets `keepdim`."""
    if dim or not keepdim:
        return NotImplemented
    return torch.linalg.vector_norm(x, ord, dtype=dtype).reshape([1] * x.ndim)


def repeat_interleave(*args: Any, output_size: Any = None, **named: Any) -> Any:
    """With the result's length given, each of its places counts the runs that have ended before it."""
    if output_size is None:
        return NotImplemented
    given: Any = (None, args[0], None) if len(args) == 1 else (*args, named.get("dim"))
    x, repeats, dim = given[:3]
    if not torch.is_tensor(repeats) or (x is not None and repeats.numel() == 1):
        repeats = torch.ones(x.numel() if dim is None else x.shape[dim], dtype=torch.int64) * repeats
    at = searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True)
    return at if x is None else x.flatten().index_select(0, at) if dim is None else x.index_select(dim, at)


def grid_sampler_3d(x: Any, grid: Any, mode: int, padding: int, aligned: bool) -> Any:
    return functional.grid_sample(x, grid, ("bilinear", "nearest")[mode], _PADDINGS[padding], aligned)


_PADDINGS = ("zeros", "border", "reflection")
_BY_THEIR_NAMES = (batch_norm, cross_entropy_loss, linalg_vector_norm, repeat_interleave, grid_sampler_3d)
TABLE: dict[str, Any] = {function.__name__: function for function in _BY_THEIR_NAMES}
