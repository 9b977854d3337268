"""Activations in the form that a runtime has the better kernels for."""

from __future__ import annotations

import math

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder


def mish_by_sigmoid(model: ir.Model) -> int:
    """On a GPU, Softplus guards against overflow, and so gets a kernel of its own. A sigmoid needs no guard."""
    count = 0
    for node in list(model.graph):
        x = _argument_of_mish(node)
        if nodes.made_by(x, "Conv") and nodes.is_tensor(x, ir.DataType.FLOAT):
            with Builder(model, node).arithmetic() as g:
                sigmoid = g.Sigmoid(x)
                u = sigmoid * g.Sub(2, sigmoid)  # tanh(softplus(x)) is u / (2 - u), and no digits cancel
                g.replace(node, x * u / g.Sub(2, u))
            count += 1
    return count


def spell_out_softmax(model: ir.Model) -> int:
    """Along a short axis that is not the last, ONNX Runtime transposes twice and runs one kernel for each short row."""
    count = 0
    for node in [node for node in model.graph if node.op_type == "Softmax" and nodes.opset(model) >= 13]:
        x, axis = node.inputs[0], nodes.attribute(node, "axis", -1)
        length, *inner = (nodes.sizes(x) or [None])[axis:] or [None]
        if nodes.is_tensor(x, ir.DataType.FLOAT) and length and length <= 32 and math.prod(filter(None, inner)) >= 256:
            with Builder(model, node).arithmetic() as g:
                powers = g.Exp(x - g.ReduceMax(x, axes=[axis]))
                g.replace(node, powers / g.ReduceSum(powers, axes=[axis]))
            count += 1
    return count


def _argument_of_mish(node: ir.Node) -> ir.Value | None:
    """Of the operator, or of x * tanh(softplus(x))."""
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op_type == "Mul" else ():
        tanh = nodes.made_by(gate, "Tanh")
        if tanh and (softplus := nodes.made_by(tanh.inputs[0], "Softplus")) and softplus.inputs[0] is x:
            return x
    return node.inputs[0] if node.op_type == "Mish" else None
