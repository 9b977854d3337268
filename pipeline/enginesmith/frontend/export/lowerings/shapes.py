"""Operators that only move values, where the exporter fails or leaves the result's rank open."""

from __future__ import annotations

from typing import Any

import torch

from enginesmith.frontend.export.lowerings.splicing import same


def roll(x: Any, shifts: Any, dims: Any = ()) -> Any:
    if not dims:
        return x.flatten().index_select(0, _rolled(x.numel(), shifts[0])).reshape(x.shape)
    if all(isinstance(shift, int) for shift in shifts):
        return NotImplemented
    for shift, axis in zip(shifts, dims):
        x = x.index_select(axis, _rolled(x.shape[axis], shift))
    return x


def _rolled(size: Any, shift: Any) -> Any:
    return (torch.arange(size) - shift) % torch.full((), size)


def squeeze(x: Any, dim: Any = None) -> Any:
    """ONNX's, with no axes, has a rank that OpenVINO cannot tell. With axes, it fails where PyTorch's does nothing."""
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    ones = [axis for axis in axes if x.ndim and same(x.shape[axis], 1)]
    if isinstance(dim, int) and ones:
        return NotImplemented
    for axis in sorted((axis % x.ndim for axis in ones), reverse=True):
        x = x.squeeze(axis)
    return x if ones else x.clone()


TABLE = {one.__name__: one for one in (roll, squeeze)}
