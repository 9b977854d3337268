"""Activations in the form that a runtime has the better kernels for."""

from __future__ import annotations

import math

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed.tiles import FAST_ORDER

SHORT, MANY_ROWS = 16, 4096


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


def turn_short_softmax(model: ir.Model) -> int:
    """Along a last axis that cannot fill a vector, each row costs a call. Turned, the rows lie side by side."""
    count = 0
    for node in [node for node in model.graph if node.op_type == "Softmax" and nodes.opset(model) >= 13]:
        x, sizes = node.inputs[0], nodes.sizes(node.inputs[0]) or []
        is_last = len(sizes) > 2 and nodes.attribute(node, "axis", -1) % len(sizes) == len(sizes) - 1
        if not is_last or not all(sizes[1:]) or not nodes.is_tensor(x, ir.DataType.FLOAT) or _is_score(x):
            continue
        *rows, length = filter(None, sizes[1:])
        if length <= SHORT and math.prod(rows) >= MANY_ROWS:
            g = Builder(model, node)
            columns = g.Transpose(g.Reshape(x, [-1, math.prod(rows), 1, length]), perm=FAST_ORDER)
            shares = g.Reshape(g.Softmax(columns, axis=1), [-1, length, 1, math.prod(rows)])
            g.replace(node, g.Reshape(g.Transpose(shares, perm=FAST_ORDER), [-1, *rows, length]))
            count += 1
    return count


def _is_score(x: ir.Value) -> bool:
    """Of attention, whose softmax a runtime may fuse with the products around it."""
    while step := nodes.made_by(x, "Add", "Mul", "Div"):
        x = step.inputs[0]
    product = nodes.made_by(x, "MatMul")
    return product is not None and not any(map(nodes.is_constant, product.inputs))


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
