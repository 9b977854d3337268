"""Layers that read one tensor in the same way are joined in one, or one whose result is only cut up is parted."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed import linear
from enginesmith.compiler.speed.linear import Layer

_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "Gelu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Mish", "Elu")


def _activation(one: Layer) -> list[ir.Node]:
    """The nodes of the activation that alone reads a layer's result: one, or two for x * sigmoid(x)."""
    steps = list(one.result.consumers())
    if one.result.is_graph_output() or not steps or any(step.graph is not one.node.graph for step in steps):
        return []
    gate, *product = sorted(steps, key=lambda step: step.op_type == "Mul")
    if gate.op_type not in _ACTIVATIONS or not all(map(nodes.is_constant, filter(None, gate.inputs[1:]))):
        return []
    return [gate, *product] if not product or product == [nodes.only_consumer(gate.outputs[0], "Mul")] else []


def _activated(g: Builder, x: Any, steps: list[ir.Node]) -> Any:
    if not steps:
        return x
    gate = g.op(steps[0].op_type, x, *map(nodes.constant, steps[0].inputs[1:]), **nodes.attributes(steps[0]))
    return g.Mul(x, gate) if steps[1:] else gate


def join(model: ir.Model) -> int:
    """Their activations must agree too, since a runtime takes only one into a layer's kernel."""
    groups: dict[tuple[object, ...], list[Layer]] = {}
    for one in filter(None, map(linear.layer, model.graph)):
        if one.groups == 1 and not one.is_shared and nodes.opset(model) >= 13:
            steps = _activation(one)
            after = [(s.op_type, nodes.attributes(s), list(map(nodes.constant, s.inputs[1:]))) for s in steps]
            key = one.source, one.node.op_type, one.kernel, one.strides, one.dilations, one.pads, repr(after)
            groups.setdefault(key, []).append(one)
    joined = [group for group in groups.values() if len(group) > 1]
    for group in joined:
        first, g = group[0], Builder(model, group[0].node)
        weights, bias = (np.concatenate([getattr(one, name) for one in group]) for name in ("weights", "bias"))
        whole = first.changed(weights=weights, bias=bias, has_bias=any(one.has_bias for one in group))
        result = _activated(g, whole.make(g, first.node.inputs[0]), _activation(first))
        axis = 1 if first.kernel else -1
        parts = g.Split(result, [one.outputs for one in group], axis=axis, outputs=len(group))
        linear.note_joined(g, [one.node for one in group])
        model.graph.insert_before(first.node, g.nodes)
        for one, part in zip(group, parts):
            old = steps[-1].outputs[0] if (steps := _activation(one)) else one.result
            part.name, part.shape, old.name = old.name, old.shape, f"{old.name}~joined"
            old.replace_all_uses_with(part, replace_graph_outputs=True)
    return len(joined)


def part(model: ir.Model) -> int:
    """A convolution whose channels are split writes each part by itself, where a Split would copy them."""
    count = 0
    for one in filter(None, map(linear.layer, list(model.graph))):
        steps = _activation(one)
        split = nodes.only_consumer(steps[-1].outputs[0] if steps else one.result, "Split")
        if not one.kernel or one.groups > 1 or one.is_shared or not split or split.graph is not model.graph:
            continue
        widths = [(nodes.sizes(value) or [0, 0])[1] or 0 for value in split.outputs]
        if nodes.attribute(split, "axis", 0) in (1, one.axis) and all(width and not width % 16 for width in widths):
            g, ends = Builder(model, one.node), np.cumsum(widths)[:-1]
            pieces = zip(np.split(one.weights, ends), np.split(one.bias, ends))
            layers = (one.changed(weights=weights, bias=bias) for weights, bias in pieces)
            g.replace(split, [_activated(g, own.make(g, one.source), steps) for own in layers])
            count += 1
    return count
