"""Average RoiAlign. Bilinear samples on a grid are separable, so each box is two small matrices."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline, Size
from enginesmith.compiler.rewrites.rule import rewrite

# Adaptive samples lie more than half a pixel apart, so no more than this many can touch one pixel.
_NEAR = 5


@rewrite("RoiAlign")
def roi_align_by_matrices(g: Builder, node: ir.Node) -> Any:
    """Scratch memory is the result times (input width / output width)."""
    x, boxes, owners = node.inputs
    if nodes.attribute(node, "mode", "avg") != "avg":
        raise Decline("only mode=avg is covered")
    batch, channels, height, width = g.sizes(x)
    rows, columns = nodes.attribute(node, "output_height", 1), nodes.attribute(node, "output_width", 1)
    down, across = _weights(g, node, 1, height, rows), _weights(g, node, 0, width, columns)
    owned = g.cast(g.Equal(g.along(owners, 0, 4), g.along(g.arange(batch), 2, 4)), x.dtype)
    down = g.reshape(g.Unsqueeze(down, axes=[2]) * owned, [-1, g.product([batch, height])])
    planes = g.reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [g.product([batch, height]), -1])
    count = g.size(boxes, 0)
    strips = g.reshape(g.MatMul(down, planes), [count, g.product([rows, channels]), width])
    cells = g.reshape(g.MatMul(strips, g.Transpose(across, perm=[0, 2, 1])), [count, rows, channels, columns])
    return g.Transpose(cells, perm=[0, 2, 1, 3])


def _weights(g: Builder, node: ir.Node, coordinate: int, size: Size, bins: int) -> Any:
    """[box, bin, pixel] along one axis."""
    boxes, dtype = node.inputs[1], node.inputs[0].dtype
    aligned = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
    scale = nodes.attribute(node, "spatial_scale", 1.0)
    start, stop = (g.along(g.Gather(boxes, coordinate + end, axis=1), 0, 3) * scale - 0.5 * aligned for end in (0, 2))
    step = (stop - start if aligned else g.Max(stop - start, 1.0)) / bins
    ratio = nodes.attribute(node, "sampling_ratio", 0)
    samples = g.constant(ratio, dtype) if ratio > 0 else g.Ceil(step)
    gap = step / g.Max(samples, 1.0)
    first = start + g.along(g.arange(bins, dtype), 1, 3) * step + gap / 2
    pixel, length = g.arange(size, dtype), g.cast(size, dtype)
    nearest = g.constant(0, dtype) if ratio > 0 else g.Max(g.Floor((pixel - 1 - first) / g.Max(gap, 1e-6)), 0.0)
    total = g.constant(0, dtype)
    for offset in range(ratio if ratio > 0 else _NEAR + 1):
        at = first + (nearest + offset) * gap
        counts = g.And(g.Less(nearest + offset, samples), g.Equal(g.clamp(at, -1, length), at))
        total = total + g.Relu(1 - g.Abs(g.clamp(at, 0, length - 1) - pixel)) * g.cast(counts, dtype)
    return total / g.Max(samples, 1.0)
