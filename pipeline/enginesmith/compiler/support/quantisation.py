"""TensorRT's rules for Q/DQ. Its builder accepts some graphs that break them, and then computes something else."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes


def output_axis(node: ir.Node) -> int:
    """The axis of a product's weights that counts output channels."""
    if node.op_type == "MatMul":
        return len(node.inputs[1].shape or (0, 0)) - 1
    return int(node.op_type == "ConvTranspose" or (node.op_type == "Gemm" and not nodes.attribute(node, "transB")))


def breach(node: ir.Node) -> str | None:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    quantised = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    scale, zero = nodes.constant(node.inputs[1]), nodes.constant(nodes.operand(node, 2))
    if quantised.dtype == ir.DataType.UINT8:
        return "is uint8, which TensorRT reads as int8, losing the upper half of the range"
    if quantised.dtype == ir.DataType.INT32:
        return "is a quantised bias, which TensorRT wants in float"
    if nodes.operand(node, 2) is not None and (zero is None or zero.any()):
        return "has a zero point other than 0"
    if scale is None or not (scale > 0).all():
        return "has a scale that is not a positive constant"
    if scale.size == 1 or nodes.attribute(node, "block_size"):
        return None
    if nodes.depends_on_data(node.inputs[0]):
        return "quantises an activation by channel"
    axis = nodes.attribute(node, "axis", 1) % len(node.inputs[0].shape or (0, 0))
    for reader, index in node.outputs[0].uses():
        op = reader.op_type
        if index == 1 and op in ("Conv", "ConvTranspose", "Gemm", "MatMul") and axis != output_axis(reader):
            return f"has its scales on axis {axis}, and {op}'s output channels are on axis {output_axis(reader)}"
    return None
