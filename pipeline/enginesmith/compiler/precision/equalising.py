"""SmoothQuant for convolutions, at no cost at run time.

A positive factor on each channel passes through ReLU, pooling and residual sums. So the layers that write such a group
of tensors can divide by it and those that read it can multiply, and the channels come to share one range.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from enginesmith.backends import Grids
from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.precision import weights
from enginesmith.compiler.precision.calibration import Statistics, weighted_layers
from enginesmith.compiler.support.quantisation import output_axis

_PASSING = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add"}


@dataclass
class Group:
    values: list[ir.Value] = field(default_factory=list)
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)


def apply(model: ir.Model, statistics: dict[str, Statistics], form: Grids) -> dict[str, Statistics]:
    """Changes `model`, and gives the statistics of its tensors as they now are."""
    layers, seen, statistics = set(weighted_layers(model)), set[ir.Value](), dict(statistics)
    for start in [node.outputs[0] for node in model.graph if node in layers and node.op_type == "Conv"]:
        group = None if start in seen else _group(start, layers, seen)
        known = [statistics.get(node.inputs[0].name) for node in group.readers] if group else []
        if not group or not known or any(one is None or one.low.shape != (start.shape[1],) for one in known):
            continue
        joined = np.hstack([by_input_channel(node) for node in group.readers])
        factor = weights.smoothing_factors(joined, list(filter(None, known)), form.top, form.symmetric)
        for node in group.writers:
            _scale(model, node, 1, 0, 1 / factor)
            _scale(model, node, 2, 0, 1 / factor)
        for node in group.readers:
            _scale(model, node, 1, input_axis(node), factor)
        for value in group.values:
            before, value.name = statistics.get(value.name), f"{value.name}~scaled"
            if before:
                statistics[value.name] = before.divided(factor)
    tidying.sweep(model)
    return statistics


def input_axis(node: ir.Node) -> int:
    """Of the weights. A depthwise convolution has one filter for each input channel."""
    return 0 if nodes.attribute(node, "group", 1) > 1 else 1 - output_axis(node)


def by_input_channel(node: ir.Node) -> np.ndarray:
    moved = np.moveaxis(np.asarray(nodes.constant(node.inputs[1])), input_axis(node), 0)
    return moved.reshape(len(moved), -1)


def _passes(node: ir.Node) -> bool:
    """Whether channels stay on axis 1, and a factor on each comes out as it went in."""
    given, result = (
        (nodes.sizes(value) or [] for value in (node.inputs[0], node.outputs[0])) if node.inputs else ([], [])
    )
    if len(node.outputs) > 1 or min(len(given), len(result)) < 2 or given[1] is None or given[1] != result[1]:
        return False
    if node.op_type == "Add":
        return nodes.sizes(node.inputs[1]) == given
    if node.op_type == "ReduceMean":
        axes = nodes.integers(nodes.operand(node, 1)) or nodes.attribute(node, "axes") or [0]
        return all(axis % len(given) > 1 for axis in axes)
    return node.op_type in _PASSING or (node.op_type in ("Reshape", "Flatten") and set(given[2:] + result[2:]) <= {1})


def _group(start: ir.Value, layers: set[ir.Node], seen: set[ir.Value]) -> Group | None:
    group, pending, sound = Group(), [start], bool(start.shape) and isinstance(start.shape[1], int)
    while pending and sound:
        if (value := pending.pop()) in group.values:
            continue
        group.values.append(value)
        maker = value.producer()
        if maker is None or value.is_graph_output():
            sound = False
        elif maker in layers and maker.op_type == "Conv":
            sound = nodes.operand(maker, 2) is None or nodes.is_constant(maker.inputs[2])
            group.writers.append(maker)
        elif sound := _passes(maker):
            pending += maker.inputs if maker.op_type == "Add" else maker.inputs[:1]
        for reader, index in value.uses():
            if reader in layers and reader.op_type in ("Conv", "Gemm") and index == 0:
                sizes = nodes.sizes(reader.inputs[1]) or []
                sound &= (
                    nodes.attribute(reader, "group", 1) in (1, sizes[0]) and sizes[input_axis(reader)] == start.shape[1]
                )
                group.readers.append(reader)
            elif reader.graph is start.graph and _passes(reader):
                pending.append(reader.outputs[0])
            else:
                sound &= reader.op_type == "Shape"
    seen.update(group.values)
    return group if sound else None


def _scale(model: ir.Model, node: ir.Node, index: int, axis: int, factor: np.ndarray) -> None:
    if (array := nodes.constant(nodes.operand(node, index))) is not None:
        g = Builder(model, node)
        node.replace_input_with(index, g.constant(array * factor.reshape([-1] + [1] * (array.ndim - axis - 1))))
        model.graph.insert_before(node, g.nodes)
