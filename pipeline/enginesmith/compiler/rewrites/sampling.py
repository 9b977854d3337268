"""GridSample, AffineGrid and DeformConv."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline, Size
from enginesmith.compiler.rewrites.folding import window_settings
from enginesmith.compiler.rewrites.resizing import cubic
from enginesmith.compiler.rewrites.rule import Rewrite, rewrite
from enginesmith.compiler.support.traits import NAMED_LINEAR

INT64 = ir.DataType.INT64


def for_gap(node: ir.Node, when: tuple[str, ...]) -> list[Rewrite]:
    return [linear_by_default] if node.op_type == "GridSample" and when == (NAMED_LINEAR,) else []


@rewrite()
def linear_by_default(g: Builder, node: ir.Node) -> Any:
    """Opset 20 renamed the modes. A parser that knows only the old names still knows the default."""
    return g.GridSample(*node.inputs, **nodes.attributes(node) | {"mode": None})


@rewrite("GridSample")
def sample_by_gathering(g: Builder, node: ir.Node) -> Any:
    """One Gather for each corner, summed as it goes, so memory stays near the size of the result."""
    x, grid = node.inputs
    batch, channels, *spatial = g.sizes(x)
    rank, points = len(spatial), g.sizes(grid)[1:-1]
    rows = g.reshape(g.Transpose(x, perm=[0, *range(2, rank + 2), 1]), [-1, channels])
    flat = g.reshape(g.cast(grid, x.dtype), [batch, -1, rank])
    taps = [_taps(g, node, g.Gather(flat, rank - 1 - axis, axis=2), size) for axis, size in enumerate(spatial)]
    first_row = g.along(g.arange(batch), 0, 2)
    total = None
    for corner in itertools.product(*taps):
        row = first_row
        for size, (index, _) in zip(spatial, corner):
            row = row * size + index
        part = g.Gather(rows, row)
        if weights := [weight for _, weight in corner if weight is not None]:
            part = part * g.Unsqueeze(functools.reduce(g.Mul, weights), axes=[2])
        total = part if total is None else total + part
    return g.reshape(g.Transpose(total, perm=[0, 2, 1]), [batch, channels, *points])


def _taps(g: Builder, node: ir.Node, coordinate: Any, size: Size) -> list[tuple[Any, Any]]:
    """The (index, weight) pairs along one axis."""
    mode = nodes.attribute(node, "mode", "linear").removeprefix("bi")
    padding, aligned = nodes.attribute(node, "padding_mode", "zeros"), nodes.attribute(node, "align_corners", 0)
    dtype = coordinate.dtype
    length = g.cast(size, dtype)
    last = length - 1
    at = (coordinate + 1) / 2 * last if aligned else ((coordinate + 1) * length - 1) / 2

    def inside(position: Any) -> Any:
        if padding == "reflection":
            low, span = (0.0, g.Max(last, 1.0)) if aligned else (-0.5, length)
            away = g.Abs(position - low)
            position = span - g.Abs(away - 2 * span * g.Floor(away / (2 * span)) - span) + low
        return g.clamp(position, 0, last)

    if mode != "cubic" and padding != "zeros":  # cubic sampling pads each tap, not the point
        at = inside(at)
    base = g.Round(at) if mode == "nearest" else g.Floor(at)
    taps = []
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        position = base + offset
        distance = g.Abs(at - position)
        weight = None if mode == "nearest" else 1 - distance if mode == "linear" else cubic(g, distance, -0.75)
        index = inside(position) if mode == "cubic" else g.clamp(position, 0, last)
        if padding == "zeros":
            valid = g.cast(g.Equal(index, position), dtype)
            weight = valid if weight is None else weight * valid
        taps.append((g.cast(index, INT64), weight))
    return taps


@rewrite("AffineGrid")
def grid_by_product(g: Builder, node: ir.Node) -> Any:
    theta, size = node.inputs
    rank = g.sizes(theta)[1]
    if not isinstance(rank, int):
        raise Decline("the size of its matrices is not fixed")
    total = None
    for axis, count in enumerate([*g.entries(size, rank + 2)[2:], None]):
        column = g.Reshape(g.Gather(theta, rank if count is None else rank - 1 - axis, axis=2), [-1, *[1] * rank, rank])
        if count is not None:
            length = g.cast(count, theta.dtype)
            centred = 2 * g.arange(count, theta.dtype) + 1 - length
            spread = g.Max(length - 1, 1.0) if nodes.attribute(node, "align_corners") else length
            column = column * g.along(centred / spread, axis + 1, rank + 2)
        total = column if total is None else total + column
    return total


@rewrite("DeformConv")
def deform_by_sampling(g: Builder, node: ir.Node) -> Any:
    """Sample the columns that torchvision also builds, then mix them with a 1x1 convolution."""
    x, weight, offset, bias, mask = (nodes.operand(node, index) for index in range(5))
    shape = nodes.sizes(weight)
    if g.rank(x) != 4 or shape is None or None in shape:
        raise Decline("only 2D with a fixed kernel size is covered")
    filters, _, *kernel = g.sizes(weight)
    strides, dilations, pads = window_settings(node, 2)
    groups, taps = nodes.attribute(node, "offset_group", 1), math.prod(kernel)
    (batch, channels, *spatial), outer = g.sizes(x), g.sizes(offset)[2:]
    shifts, dtype = g.reshape(offset, [-1, taps, 2, *outer]), x.dtype
    coordinates = []
    for axis in (1, 0):
        tap = g.constant((np.indices(kernel)[axis] * dilations[axis] - pads[axis]).reshape(taps, 1, 1), dtype)
        at = g.Gather(shifts, axis, axis=2) + tap + g.along(g.arange(outer[axis], dtype) * strides[axis], axis, 2)
        coordinates.append(g.Unsqueeze((2 * at + 1) / g.cast(spatial[axis], dtype) - 1, axes=[4]))
    grid = g.reshape(g.Concat(*coordinates, axis=4), [-1, taps, g.product(outer), 2])
    columns = g.GridSample(g.reshape(x, [-1, g.divide(channels, groups), *spatial]), grid)
    if mask is not None:
        columns = columns * g.reshape(mask, [-1, 1, taps, g.product(outer)])
    columns = g.reshape(columns, [batch, g.product([channels, taps]), *outer])
    flat = g.Reshape(weight, [filters, -1, 1, 1])
    return g.Conv(columns, flat, bias, group=nodes.attribute(node, "group", 1), kernel_shape=[1, 1])
