"""Col2Im, PyTorch's fold, and the transposed convolutions that it becomes."""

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
    strides, dilations = (nodes.attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    return strides, dilations, nodes.attribute(node, "pads", [0] * 2 * rank)


def _spread(weights: np.ndarray, dilations: list[int]) -> np.ndarray:
    """A kernel with its dilation written out as zeros. TensorRT-RTX has no ConvTranspose with strides and dilations."""
    spans = [dilation * (width - 1) + 1 for dilation, width in zip(dilations, weights.shape[2:])]
    spread = np.zeros((*weights.shape[:2], *spans), weights.dtype)
    spread[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = weights
    return spread


@rewrite("ConvTranspose")
def spread_the_kernel(g: Builder, node: ir.Node) -> Any:
    settings, weights = nodes.attributes(node), nodes.constant(node.inputs[1])
    if weights is None or max(dilations := settings.pop("dilations", [1])) == 1:
        raise Decline("only constant, dilated kernels are covered")
    spread = _spread(weights, dilations)
    settings["kernel_shape"] = list(spread.shape[2:])
    return g.ConvTranspose(node.inputs[0], g.constant(spread), *node.inputs[2:], **settings)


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

    one_hot = g.constant(_spread(np.eye(taps).reshape(taps, 1, *kernel), dilations), columns.dtype)
    planes = g.reshape(columns, [g.product([batch, channels]), taps, *counts])
    canvas = g.ConvTranspose(planes, one_hot, strides=strides, kernel_shape=spans)
    if max(strides) > 1:  # the last window may stop up to a stride short of the edge
        canvas = g.Pad(canvas, [0] * (rank + 4) + [stride - 1 for stride in strides])
    for axis in range(rank):
        canvas = g.slice(canvas, 2 + axis, pads[axis], sizes[axis] + pads[axis])
    return g.reshape(canvas, [batch, channels, *sizes])


@rewrite("ConvTranspose")
def spread_the_input(g: Builder, node: ir.Node) -> Any:
    """The stride written out as zeros between the input's values, which suits a kernel that is not constant too."""
    x, settings = node.inputs[0], nodes.attributes(node)
    rank = g.rank(x) - 2
    strides = window_settings(node, rank)[0]
    if max(strides) == 1 or "output_shape" in settings:
        raise Decline("only strided layers without output_shape are covered")
    for axis, (stride, extra) in enumerate(zip(strides, settings.pop("output_padding", [0] * rank)), 2):
        at = g.arange((g.size(x, axis) - 1) * stride + (1 + extra))
        real = g.And(g.Equal(g.Mod(at, stride), 0), g.Less(at, g.size(x, axis) * stride))
        picked = g.Gather(x, g.Min(g.Div(at, stride), g.size(x, axis) - 1), axis=axis)
        x = g.Where(g.along(real, axis, rank + 2), picked, 0)
    return g.ConvTranspose(x, *node.inputs[1:], **settings | {"strides": [1] * rank})


@rewrite("Col2Im")
def fold_by_scattering(g: Builder, node: ir.Node) -> Any:
    """Each tap of each window is added at its place on a padded canvas."""
    columns, image, block = node.inputs
    if (kernel := nodes.integers(block)) is None:
        raise Decline("its kernel size is not constant")
    rank = len(kernel)
    strides, dilations, pads = window_settings(node, rank)
    sizes = g.entries(image, rank)
    padded = [sizes[axis] + (pads[axis] + pads[rank + axis]) for axis in range(rank)]
    places = g.constant(0)
    for axis, (width, stride, dilation) in enumerate(zip(kernel, strides, dilations)):
        starts = g.arange(g.divide(padded[axis] - (dilation * (width - 1) + 1), stride) + 1) * stride
        taps = g.along(g.arange(width) * dilation, axis, 2 * rank)
        places = places * padded[axis] + taps + g.along(starts, rank + axis, 2 * rank)
    batch, channels = g.size(columns, 0), g.divide(g.size(columns, 1), math.prod(kernel))
    rows = g.reshape(columns, [count := g.product([batch, channels]), -1])
    zeros = g.expand(g.constant(0, columns.dtype), [count, g.product(padded)])
    canvas = g.ScatterElements(
        zeros, g.expand(g.Reshape(places, [1, -1]), g.sizes(rows)), rows, axis=1, reduction="add"
    )
    canvas = g.reshape(canvas, [batch, channels, *padded])
    for axis in range(rank):
        canvas = g.slice(canvas, 2 + axis, pads[axis], sizes[axis] + pads[axis])
    return canvas
