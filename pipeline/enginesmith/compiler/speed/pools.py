"""Pools in the one form for which ONNX Runtime has kernels in its convolutions' memory layout."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed.rows import ELEMENTWISE


def apply(model: ir.Model) -> int:
    count = 0
    for node in list(model.graph):
        x = nodes.operand(node, 0)
        if not nodes.is_tensor(x, ir.DataType.FLOAT) or len(nodes.sizes(x) or ()) != 4 or len(node.outputs) > 1:
            continue
        if node.op_type == "ReduceMean" and _is_global(node) and _follows_convolution(x):
            g = Builder(model, node)
            pooled = g.GlobalAveragePool(x)
            g.replace(node, pooled if nodes.attribute(node, "keepdims", 1) else g.Flatten(pooled))
            count += 1
        elif node.op_type == "AveragePool" and nodes.attribute(node, "ceil_mode") and _ends_evenly(node):
            g = Builder(model, node)
            g.replace(node, g.AveragePool(x, **nodes.attributes(node) | {"ceil_mode": 0}))
            count += 1
    return count


def _is_global(mean: ir.Node) -> bool:
    axes = nodes.integers(nodes.operand(mean, 1)) or nodes.attribute(mean, "axes") or []
    return sorted(axis % 4 for axis in axes) == [2, 3]


def _follows_convolution(value: ir.Value) -> bool:
    while node := nodes.made_by(value, "Clip", "BatchNormalization", *ELEMENTWISE):
        value = node.inputs[0]
    return nodes.made_by(value, "Conv") is not None


def _ends_evenly(pool: ir.Node) -> bool:
    """The last window ends where the image does, so that rounding the result's size up changes nothing."""
    settings, sides = nodes.attributes(pool), (nodes.sizes(pool.inputs[0]) or [])[2:]
    if (
        any(settings.get("pads", ()))
        or "SAME" in settings.get("auto_pad", "")
        or max(settings.get("dilations", [1])) > 1
    ):
        return False
    windows = zip(sides, settings["kernel_shape"], settings.get("strides", [1, 1]))
    return all(side and side >= kernel and (side - kernel) % stride == 0 for side, kernel, stride in windows)
