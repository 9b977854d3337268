"""Activations in a form that a GPU compiler takes into the convolution before them."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder


def mish_by_sigmoid(model: ir.Model) -> int:
    """Softplus guards against overflow, and so gets a kernel of its own. A sigmoid needs no guard."""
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


def _argument_of_mish(node: ir.Node) -> ir.Value | None:
    """Of the operator, or of x * tanh(softplus(x))."""
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op_type == "Mul" else ():
        tanh = nodes.made_by(gate, "Tanh")
        if tanh and (softplus := nodes.made_by(tanh.inputs[0], "Softplus")) and softplus.inputs[0] is x:
            return x
    return node.inputs[0] if node.op_type == "Mish" else None
