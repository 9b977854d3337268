"""Stretches of a graph that treat each token by itself run on [batch, tokens, channels].

OpenVINO takes a tensor with four axes for an image. It then splits a layer norm into four kernels, and reorders the
tensor around each product.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder

ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Exp", "Erf", "Where", "IsNaN", "Not", "And", "Or", "Cast"}
ELEMENTWISE |= {"Relu", "LeakyRelu", "Gelu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Mish", "Softplus"}


def apply(model: ir.Model) -> int:
    for members in (found := stretches(model, lambda rank: rank > 3)):
        _flatten(model, members)
    return len(found)


def stretches(model: ir.Model, has_rank: Callable[[int], bool]) -> list[list[ir.Node]]:
    """Those with a layer norm, each in the graph's order."""
    found, seen = [], set[ir.Node]()
    for node in (node for node in model.graph if node.op_type == "LayerNormalization"):
        if node not in seen and _by_row(node) and has_rank(len(node.outputs[0].shape)):
            seen |= (stretch := _stretch(node))
            found.append([member for member in model.graph if member in stretch])
    return found


def _activations(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and not nodes.is_constant(value)]


def _by_row(node: ir.Node | None) -> bool:
    if node is None or len(node.outputs) > 1 or node.outputs[0].is_graph_output():
        return False
    sizes, given = nodes.sizes(node.outputs[0]) or [], _activations(node)
    if len(sizes) < 3 or None in sizes[1:] or not given:
        return False
    if any(value.shape is None or value.shape[:-1] != node.outputs[0].shape[:-1] for value in given):
        return False
    if any(not isinstance(value.shape[-1], int) for value in given):
        return False
    widest = max((len(value.shape) for value in node.inputs if nodes.is_constant(value)), default=0)
    if node.op_type == "MatMul":
        return given == [node.inputs[0]] and widest == 2
    if node.op_type == "LayerNormalization":
        return nodes.attribute(node, "axis", -1) == -1 and widest == 1 and len(given) == 1
    return node.op_type in ELEMENTWISE and widest <= 1


def _stretch(start: ir.Node) -> set[ir.Node]:
    found, pending = {start}, [start]
    while pending:
        node = pending.pop()
        values = [*_activations(node), node.outputs[0]]
        near = {other for value in values for other in (value.producer(), *value.consumers())}
        pending += (new := [other for other in near - found if _by_row(other) and other.graph is start.graph])
        found.update(new)
    return found


def _flatten(model: ir.Model, members: list[ir.Node]) -> None:
    inside, flat = set(members), dict[ir.Value, ir.Value]()
    batch, *middle, _ = members[0].outputs[0].shape
    tokens = math.prod(middle)
    for node in members:
        g, result = Builder(model, node), node.outputs[0]
        for index, value in enumerate(node.inputs):
            if value in _activations(node) and value.producer() not in inside:
                if value not in flat:
                    flat[value] = g.Reshape(value, [0, tokens, value.shape[-1]])
                node.replace_input_with(index, flat[value])
        model.graph.insert_before(node, g.nodes)
        g, width = Builder(model, node), result.shape[-1]
        result.shape = ir.Shape([batch, tokens, width])
        if outside := [(reader, index) for reader, index in result.uses() if reader not in inside]:
            restored = g.Reshape(result, [0, *middle, width])
            model.graph.insert_after(node, g.nodes)
            for reader, index in outside:
                reader.replace_input_with(index, restored)
