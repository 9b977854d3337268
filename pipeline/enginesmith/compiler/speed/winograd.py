"""Chooses the 3x3 convolutions that are faster by Winograd's method, and the nodes that stay in its layout."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from enginesmith.backends.passes import Costs
from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed import linear, resampling, tiles
from enginesmith.compiler.speed.linear import Layer

MARGIN = 0.95  # the estimate must be under this share of the direct convolution's time
_SMALL_KERNELS = 0.4  # the share of the time that that pass would save on upsampled channels
_WIDEST = 512  # inputs of a layer with few tiles; at 768, ONNX Runtime's product took five times its estimate
_LARGEST = 1 << 25  # elements of one layer's tiles, for one sample
_KEEPING_ZERO = {"Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Tanh", "HardSwish", "Mish"}
_BY_ELEMENT = _KEEPING_ZERO | {"Sigmoid", "HardSigmoid", "Clip", "Add", "Sub", "Mul", "BatchNormalization"}
_WIDENING = ("Concat", "Resize")


def apply(model: ir.Model, costs: Costs | None = None) -> int:
    if costs is None or nodes.opset(model) < 13:
        return 0
    layers = {one.node: one for one in map(linear.layer, model.graph) if one and _suits(one)}
    tiled = {node: (one, step) for node, one in layers.items() if (step := step_of(one, costs))}
    gains = {node: gain for node in tiled if (gain := _gain(*tiled[node], costs)) > 0}
    companions = {node for node in model.graph if gains and _can_follow(node)}
    order, members = [node for node in model.graph if node in gains or node in companions], set[ir.Node]()
    for stretch in _stretches(_members(order, gains)):
        members.update(_best(stretch, gains, costs))
    _rewrite(model, [node for node in order if node in members], tiled, costs)
    return len(members & gains.keys())


def _image(value: ir.Value) -> list[int] | None:
    """Its channels, height and width, if they are fixed."""
    sizes = (nodes.sizes(value) or [])[1:]
    fixed = len(sizes) == 3 and all(sizes) and nodes.is_tensor(value, ir.DataType.FLOAT)
    return list(filter(None, sizes)) if fixed else None


def _suits(one: Layer) -> bool:
    plain = (one.kernel, one.strides, one.groups) == ((3, 3), (1, 1), 1) and not one.is_shared
    return plain and bool(_image(one.source) and _image(one.result))


def step_of(one: Layer, costs: Costs) -> int | None:
    """The side of its tiles of results, if any suits it."""
    for step in costs.steps:
        count = _tile_count(one, step)
        if count * _samples(one.result) < costs.least_tiles or (count <= costs.few_tiles and one.inputs > _WIDEST):
            continue
        if (step + 2) ** 2 * count * max(one.inputs, one.outputs) <= _LARGEST:
            return step
    return None


def _tile_count(one: Layer, step: int) -> int:
    return math.prod(len(tiles.starts(size, gap, step)) for size, gap in zip(one.result.shape[2:], one.dilations))


def _samples(value: ir.Value) -> int:
    """A dynamic batch counts as one sample, which has the fewest tiles to share the larger weights."""
    return (nodes.sizes(value) or [1])[0] or 1


def amounts(one: Layer, step: int | None, costs: Costs) -> dict[str, int]:
    """How much of each cost the layer has, with tiles of that side or else the direct way."""
    pairs, samples = one.inputs * one.outputs, _samples(one.result)
    if step is None:
        return {"direct": 9 * pairs * math.prod(one.result.shape[2:]) * samples, "direct_weight": 9 * pairs}
    positions, count = (step + 2) ** 2, _tile_count(one, step)
    points, kind = positions * count * samples, "first_weight" if count <= costs.few_tiles else "weight"
    moved = {"spread": points * one.inputs, "collect": points * one.outputs, "layer": 1}
    return {"product": points * pairs, kind: positions * pairs, **moved}


def _gain(one: Layer, step: int, costs: Costs) -> float:
    """The time that it saves."""

    def time(step: int | None) -> float:
        return float(sum(getattr(costs, name) * count for name, count in amounts(one, step, costs).items()))

    joint = nodes.made_by(one.source, "Concat")
    parts = joint.inputs if joint and _can_follow(joint) else [one.source]
    repeated = sum(part.shape[1] for part in parts if resampling.repeats(part.producer()) == [2, 2])
    return float(MARGIN * time(None) * (1 - _SMALL_KERNELS * repeated / one.inputs) - time(step))


def _images(node: ir.Node) -> list[ir.Value]:
    data = node.inputs[:1] if node.op_type == "Resize" else node.inputs
    return [value for value in data if value is not None and not nodes.is_constant(value)]


def _can_follow(node: ir.Node) -> bool:
    """Whether it can work on rows about as quickly as on an image."""
    if node.domain or len(node.outputs) > 1 or not (result := _image(node.outputs[0])) or not _images(node):
        return False
    given, settings = list(map(_image, _images(node))), nodes.attributes(node)
    if None in given:
        return False
    if node.op_type == "Resize":
        return resampling.repeats(node) is not None
    if node.op_type == "Concat":
        return settings["axis"] in (1, -3) and len(given) == len(node.inputs)
    if node.op_type == "MaxPool":
        plain = settings.get("auto_pad", "NOTSET") == "NOTSET" and set(settings.get("dilations", [1])) == {1}
        window = settings["kernel_shape"] == settings.get("strides") == [2, 2] and not any(settings.get("pads", ()))
        return plain and window and result[1:] == [size // 2 for size in node.inputs[0].shape[2:]]
    if node.op_type not in _BY_ELEMENT or any(one != result for one in given):
        return False
    if node.op_type == "BatchNormalization":
        return linear.batch_norm(node) is not None
    return all(linear.by_channel(value, -3, 4) is not None for value in node.inputs if nodes.is_constant(value))


def _members(order: list[ir.Node], chosen: Collection[ir.Node]) -> list[ir.Node]:
    """The chosen layers, what lies between them, and what follows from their results without growing."""
    leading, members, held = set[ir.Node](), [], set[ir.Value]()
    for node in reversed(order):
        if node in chosen or (node.op_type != "Conv" and leading.intersection(node.outputs[0].consumers())):
            leading.add(node)
    for node in order:
        inside = [value in held for value in _images(node)]
        if node in leading:
            taken = node in chosen or node.op_type == "Resize" or any(inside)
        else:
            taken = all(inside) and node.op_type not in ("Conv", *_WIDENING)
        if taken:
            members.append(node)
            held.update([node.outputs[0], *(_images(node) if node in leading else ())])
    return members


def _stretches(members: list[ir.Node]) -> list[list[ir.Node]]:
    """The groups that share no tensor."""
    groups: list[tuple[set[ir.Value], set[ir.Node]]] = []
    for node in members:
        values, found = {*_images(node), node.outputs[0]}, {node}
        for group in [group for group in groups if group[0] & values]:
            groups.remove(group)
            values, found = values | group[0], found | group[1]
        groups.append((values, found))
    return [[node for node in members if node in found] for _, found in groups]


def _leaves(node: ir.Node, members: Collection[ir.Node]) -> bool:
    result = node.outputs[0]
    return result.is_graph_output() or any(reader not in members for reader in result.consumers())


def _best(stretch: list[ir.Node], gains: dict[ir.Node, float], costs: Costs) -> list[ir.Node]:
    """Layers drop out, the worst first, while that saves more in changes of layout than it loses."""

    def worth(chosen: list[ir.Node]) -> float:
        members = set(_members(stretch, set(chosen)))
        crossing = {value for node in members for value in _images(node) if value.producer() not in members}
        crossing |= {node.outputs[0] for node in members if _leaves(node, members)}
        elements = sum(_samples(value) * math.prod(value.shape[1:]) for value in crossing)
        return sum(gains[node] for node in chosen) - costs.crossing * elements - costs.border * len(crossing)

    chosen = [node for node in stretch if node in gains]
    while chosen:
        weakest = sorted(chosen, key=gains.__getitem__)[:8]
        trial = max(([node for node in chosen if node is not dropped] for dropped in weakest), key=worth)
        if worth(trial) <= worth(chosen):
            break
        chosen = trial
    return _members(stretch, set(chosen)) if worth(chosen) > 0 else []


def _rewrite(model: ir.Model, members: list[ir.Node], layers: dict[ir.Node, tuple[Layer, int]], costs: Costs) -> None:
    held, inside = dict[ir.Value, tiles.Rows](), set(members)
    for node in members:
        g = Builder(model, node)
        for value in _images(node):
            held[value] = held.get(value) or tiles.enter(g, value, costs)
        given, result = [held[value] for value in _images(node)], node.outputs[0]
        rows = tiles.convolved(g, given[0], *layers[node], costs) if node in layers else _followed(g, node, given)
        if _leaves(node, inside):
            g.replace(node, result := tiles.leave(g, rows, result.shape[1], costs))
        else:
            model.graph.insert_before(node, g.nodes)
        held[result] = rows


def _followed(g: Builder, node: ir.Node, given: list[tiles.Rows]) -> tiles.Rows:
    op, x = node.op_type, given[0]
    if op == "MaxPool":
        return tiles.halved(g, x)
    if op == "Resize":
        down, across = resampling.repeats(node) or (1, 1)
        return tiles.Rows(x.value, x.places.repeat(down, 0).repeat(across, 1), x.count, x.zeros)
    if norm := linear.batch_norm(node):
        scale, shift = (vector.astype(np.float32) for vector in norm)
        return x.holding(g.Add(g.Mul(x.value, scale), shift), False)
    if op in _KEEPING_ZERO and len(node.inputs) == 1 and len(node.inputs[0].uses()) == 1:
        shaping = nodes.made_by(x.value, "Reshape")
        if shaping and nodes.made_by(shaping.inputs[0], "MatMul"):  # next to the product, the two can be fused
            activated = g.op(op, shaping.inputs[0], **nodes.attributes(node))
            return x.holding(g.Reshape(activated, shaping.inputs[1]), x.zeros)
    given = tiles.aligned(g, given)
    zeros, values = [one.zeros for one in given], (one.value for one in given)
    if op == "Concat":
        return given[0].holding(g.Concat(*values, axis=2), all(zeros))
    constants = [None if known is None else known.squeeze() for known in map(nodes.constant, node.inputs)]
    operands = [next(values) if value and known is None else known for value, known in zip(node.inputs, constants)]
    if op == "Clip":
        low, high = (*constants[1:], None, None)[:2]
        keeps = len(constants) > 1 and (low is None or bool(low <= 0)) and (high is None or bool(high >= 0))
    else:
        keeps = op in _KEEPING_ZERO or (op in ("Add", "Sub") and len(given) == 2)
    stays_zero = any(zeros) if op == "Mul" else keeps and all(zeros)
    return given[0].holding(g.op(op, *operands, **nodes.attributes(node)), stays_zero)
