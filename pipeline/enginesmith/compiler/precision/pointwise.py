"""Quantised linear layers as 1x1 convolutions.

Without VNNI, OpenVINO runs an INT8 matrix product no faster than an FP32 one, and an INT8 convolution twice as fast.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.support.quantisation import output_axis

_BY_ELEMENT = {"Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Gelu", "Erf", "Sigmoid", "Tanh", "HardSwish"}
_BY_ELEMENT |= {"QuantizeLinear", "DequantizeLinear"}


def suits(node: ir.Node) -> bool:
    plain = nodes.attribute(node, "alpha", 1) == nodes.attribute(node, "beta", 1) == 1
    bias = nodes.operand(node, 2)
    plain &= bias is None or (nodes.is_constant(bias) and len(bias.shape) == 1 and bias.shape[0] > 1)
    return node.op_type in ("MatMul", "Gemm") and plain and 2 <= len(nodes.sizes(node.inputs[0]) or ()) <= 4


def apply(model: ir.Model, layers: dict[ir.Node, int]) -> None:
    """`layers` are quantised already, and come with the rank of their input.

    What follows one element by element stays in the image's layout, where it joins the convolution's kernel.
    """
    images: dict[ir.Value, Any] = {}
    entered: dict[ir.Value, Any] = {}
    ranks: dict[ir.Value, int] = {}
    for node in list(model.graph):
        g, given = Builder(model, node), [value for value in node.inputs if value and not nodes.is_constant(value)]
        if node in layers:
            x, rank = node.inputs[0], layers[node]
            if x not in images and (levels := x.producer().inputs[0]) not in entered:
                wide = g.Unsqueeze(x, axes=[1] if rank == 3 else [0, 1]) if rank < 4 else x
                entered[levels] = g.Transpose(wide, perm=[0, 3, 1, 2])
            image = _convolved(g, node, images.get(x) or entered[levels])
        elif _follows(node, given, images, ranks):
            operands = (images.get(value) or _along_channels(value) for value in node.inputs)
            image, rank = g.op(node.op_type, *operands, **nodes.attributes(node)), ranks[given[0]]
        else:
            continue
        g.replace(node, result := _as_rows(g, image, rank))
        image.producer().name, images[result], ranks[result] = node.name, image, rank


def _as_rows(g: Builder, image: Any, rank: int) -> Any:
    """Of all orders of four axes, OpenVINO has a fast kernel for this one alone."""
    if rank == 4:
        return g.Transpose(image, perm=[0, 2, 3, 1])
    rows = g.Transpose(g.Unsqueeze(g.Squeeze(image, axes=[2]), axes=[1]), perm=[0, 3, 1, 2])
    return g.Squeeze(rows, axes=[2] if rank == 3 else [0, 2])


def _follows(node: ir.Node, given: list[ir.Value], images: dict[ir.Value, Any], ranks: dict[ir.Value, int]) -> bool:
    if node.op_type not in _BY_ELEMENT or not all(value in images for value in given):
        return False
    widest = 0 if node.op_type.endswith("Linear") else 1
    narrow = all(value in given or (value and len(value.shape) <= widest) for value in node.inputs)
    return narrow and len({ranks[value] for value in given}) == 1


def _along_channels(value: ir.Value) -> Any:
    return np.reshape(nodes.constant(value), (-1, 1, 1)) if len(value.shape) else value  # type: ignore[arg-type]


def _convolved(g: Builder, node: ir.Node, image: Any) -> Any:
    levels, *grid = node.inputs[1].producer().inputs
    filters = np.moveaxis(np.asarray(nodes.constant(levels)), output_axis(node), 0)
    weights = g.DequantizeLinear(g.constant(np.ascontiguousarray(filters)[..., None, None]), *grid, axis=0)
    return g.Conv(image, weights, nodes.operand(node, 2), kernel_shape=[1, 1])
