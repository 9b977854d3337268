"""Col2Im, PyTorch's fold."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import rewrite


def window_settings(node: ir.Node, rank: int) -> tuple[list[int], list[int], list[int]]:
    """Strides, dilations and pads, with their defaults."""
    if nodes.attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Decline("it pads by auto_pad")
    ones = [1] * rank
    return (
        nodes.attribute(node, "strides", ones),
        nodes.attribute(node, "dilations", ones),
        nodes.attribute(node, "pads", [0] * 2 * rank),
    )


@rewrite("Col2Im")
def fold_as_transposed_convolution(g: Builder, node: ir.Node) -> Any:
    """A one-hot kernel puts each tap in its place, and overlaps add up."""
    columns, image, block = node.inputs
    if (kernel := nodes.integers(block)) is None:
        raise Decline("its kernel size is not constant")
    rank, taps = len(kernel), math.prod(kernel)
    strides, dilations, pads = window_settings(node, rank)
    sizes = g.entries(image, rank)
    spans = [dilation * (width - 1) + 1 for dilation, width in zip(dilations, kernel)]
    counts = [g.divide(sizes[a] + (pads[a] + pads[rank + a] - spans[a]), strides[a]) + 1 for a in range(rank)]
    batch, channels = g.size(columns, 0), g.divide(g.size(columns, 1), taps)

    one_hot = g.constant(np.eye(taps).reshape(taps, 1, *kernel), columns.dtype)
    planes = g.reshape(columns, [g.product([batch, channels]), taps, *counts])
    canvas = g.ConvTranspose(planes, one_hot, strides=strides, dilations=dilations, kernel_shape=kernel)
    if max(strides) > 1:  # the last window may stop up to a stride short of the edge
        canvas = g.Pad(canvas, [0] * (rank + 4) + [stride - 1 for stride in strides])
    for axis in range(rank):
        canvas = g.slice(canvas, 2 + axis, pads[axis], sizes[axis] + pads[axis])
    return g.reshape(canvas, [batch, channels, *sizes])
