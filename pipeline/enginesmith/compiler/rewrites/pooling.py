"""Pooling with indices, dilation or a dropped last window, and MaxUnpool.

Scratch memory is one side of the kernel times the result.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.folding import window_settings
from enginesmith.compiler.rewrites.rule import rewrite


def _windows(g: Builder, node: ir.Node) -> Iterator[tuple[Any, ...]]:
    """For each axis, last first: the [window, tap] positions, and which lie in the input and in its padding too."""
    kernel = nodes.attribute(node, "kernel_shape")
    rank = len(kernel)
    strides, dilations, pads = window_settings(node, rank)
    for axis in reversed(range(rank)):
        size, stride, before, after = g.size(node.inputs[0], 2 + axis), strides[axis], pads[axis], pads[rank + axis]
        room = size + (before + after - dilations[axis] * (kernel[axis] - 1) - 1)
        count = g.divide(room, stride) + 1
        if nodes.attribute(node, "ceil_mode"):
            count, most = g.divide(room + (stride - 1), stride) + 1, g.divide(size + (before - 1), stride) + 1
            count = min(count, most) if isinstance(count, int) else g.Min(count, most)
        at = g.along(g.arange(count) * stride, 0, 2) + g.constant(np.arange(kernel[axis]) * dilations[axis] - before)
        index = g.clamp(at, 0, size - 1)
        masks = [g.Equal(index, at), g.Less(at, size + after)]
        trailing = list(range(2, rank + 1 - axis))
        yield 2 + axis, index, *(g.Unsqueeze(mask, axes=trailing) if trailing else mask for mask in masks)


@rewrite("MaxPool")
def max_pool_by_gathering(g: Builder, node: ir.Node) -> Any:
    x, where = node.inputs[0], None
    if len(node.outputs) > 1 and nodes.is_used(node.outputs[1]):
        if nodes.attribute(node, "storage_order"):
            raise Decline("its indices are column-major")
        where = g.reshape(g.arange(g.product(g.sizes(x))), g.sizes(x))
    lowest = -np.inf if x.dtype.is_floating_point() else np.iinfo(x.dtype.numpy()).min
    for axis, index, valid, _ in _windows(g, node):
        taps = g.Where(valid, g.Gather(x, index, axis=axis), lowest)
        x = g.ReduceMax(taps, axes=[axis + 1], keepdims=0)
        if where is not None:
            best = g.GatherElements(g.Gather(where, index, axis=axis), g.ArgMax(taps, axis=axis + 1), axis=axis + 1)
            where = g.Squeeze(best, axes=[axis + 1])
    return x, where


@rewrite("AveragePool", "LpPool")
def pool_by_gathering(g: Builder, node: ir.Node) -> Any:
    x, power = node.inputs[0], nodes.attribute(node, "p", 2) if node.op_type == "LpPool" else None
    x = g.Pow(g.Abs(x), float(power)) if power else x
    for axis, index, valid, padded in _windows(g, node):
        x = g.ReduceSum(g.Where(valid, g.Gather(x, index, axis=axis), 0), axes=[axis + 1], keepdims=0)
        if not power:
            counted = padded if nodes.attribute(node, "count_include_pad") else valid
            x = x / g.ReduceSum(g.cast(counted, x.dtype), axes=[1], keepdims=0)
    return g.Pow(x, 1 / power) if power else x


@rewrite("MaxUnpool")
def unpool_by_scattering(g: Builder, node: ir.Node) -> Any:
    x, indices, shape = (nodes.operand(node, index) for index in range(3))
    kernel = nodes.attribute(node, "kernel_shape")
    rank = len(kernel)
    strides, _, pads = window_settings(node, rank)
    sizes = g.sizes(x)
    sizes[2:] = [(sizes[2 + a] - 1) * strides[a] + (kernel[a] - pads[a] - pads[rank + a]) for a in range(rank)]
    if shape is not None:
        sizes = g.entries(shape, rank + 2)
    zeros = g.expand(g.constant(0, x.dtype), [g.product(sizes)])
    return g.reshape(g.ScatterElements(zeros, g.Reshape(indices, [-1]), g.Reshape(x, [-1])), sizes)
