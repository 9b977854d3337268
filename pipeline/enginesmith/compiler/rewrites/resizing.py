"""Linear and cubic Resize, antialiased or not, as one matrix product for each axis."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline, Size
from enginesmith.compiler.rewrites.rule import rewrite

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def cubic(g: Builder, distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return g.Where(g.Less(distance, 1), near, g.Where(g.Less(distance, 2), far, 0))


def mix_axis(g: Builder, x: Any, axis: int, weights: Any) -> Any:
    """`weights` is [old size, new size]."""
    order = list(range(g.rank(x)))
    order[axis], order[-1] = order[-1], order[axis]
    if order == sorted(order):
        return g.MatMul(x, weights)
    return g.Transpose(g.MatMul(g.Transpose(x, perm=order), weights), perm=order)


@rewrite("Resize")
def resize_by_matrices(g: Builder, node: ir.Node) -> Any:
    x, _, scales, sizes = (nodes.operand(node, index) for index in range(4))
    if nodes.attribute(node, "mode", "nearest") == "nearest":
        raise Decline("only linear and cubic resizing are covered")
    if nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Decline("it keeps the aspect ratio")
    axes = [axis % g.rank(x) for axis in nodes.attribute(node, "axes", range(g.rank(x)))]
    factors = None if sizes is not None else nodes.constant(scales)
    if sizes is None and factors is None:
        raise Decline("its scales are not constant")
    source, before, after = x, x.shape, node.outputs[0].shape
    for position, axis in enumerate(axes):
        old = g.size(source, axis)
        if factors is None:
            unchanged = after is not None and str(before[axis]) == str(after[axis]) != "None"
            is_static = after is not None and isinstance(after[axis], int)
            new = after[axis] if is_static else g.entries(sizes, len(axes))[position]
            scale = g.cast(new, FLOAT) / g.cast(old, FLOAT)
        else:
            factor = factors[position]
            unchanged, scale = factor == 1, g.constant(factor)
            new = int(old * factor) if isinstance(old, int) else g.cast(g.Floor(g.cast(old, FLOAT) * scale), INT64)
        if not unchanged:
            x = mix_axis(g, x, axis, g.cast(_weights(g, node, old, new, scale), source.dtype))
    return x


def _weights(g: Builder, node: ir.Node, old: Size, new: Size, scale: Any) -> Any:
    length, count, index = g.cast(old, FLOAT), g.cast(new, FLOAT), g.arange(new, FLOAT)
    transform = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    centres = (index + 0.5) / scale - 0.5
    if transform == "pytorch_half_pixel":
        centres = centres * g.Min(count - 1, 1.0)
    elif transform == "half_pixel_symmetric":
        centres = centres + (length - count / scale) / 2
    elif transform == "align_corners":
        centres = index * (length - 1) / g.Max(count - 1, 1.0)
    elif transform == "asymmetric":
        centres = index / scale
    elif transform != "half_pixel":
        raise Decline(f"{transform} is not covered")
    stretch = g.Min(scale, 1.0) if nodes.attribute(node, "antialias") else g.constant(1.0)

    def kernel(positions: Any) -> Any:
        distance = g.Abs(g.along(positions, 0, 2) - centres) * stretch
        if nodes.attribute(node, "mode") == "linear":
            return g.Relu(1 - distance)
        return cubic(g, distance, nodes.attribute(node, "cubic_coeff_a", -0.75))

    positions = g.arange(old, FLOAT)
    weights = kernel(positions)
    if not nodes.attribute(node, "exclude_outside"):  # taps beyond an edge read the edge
        beyond = g.arange(2 * g.divide(old, new) + 4, FLOAT)
        for edge, outside in ((0.0, -1 - beyond), (length - 1, length + beyond)):
            at_edge = g.along(g.cast(g.Equal(positions, edge), FLOAT), 0, 2)
            weights = weights + at_edge * g.ReduceSum(kernel(outside), axes=[0])
    return weights / g.ReduceSum(weights, axes=[0])
