"""A norm's scale and shift move into the weights of the layers that read it, and a norm stays out of a slow kernel."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import files, nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed import linear
from enginesmith.compiler.speed.linear import Layer

_EVEN = 8  # the largest input over the smallest spread: so the fold costs a narrow type at most three bits


def fold_batch_norms(model: ir.Model, any_spread: bool = False) -> int:
    """And the scale and shift after a group norm, which exporters write as nodes of their own."""
    count = 0
    for node in reversed(list(model.graph)):
        readers = _readers(model, node)
        found = readers and _affine(node, readers[0], any_spread)
        if found and _fits(readers, *found[1:]):
            _fold(model, node, readers, *found)
            count += 1
    return count


def fold_uneven_norms(model: ir.Model) -> int:
    """Those too whose channels differ widely in size. Only FP32 has the digits to do without them."""
    return fold_batch_norms(model, any_spread=True)


def fold_layer_norms(model: ir.Model) -> int:
    count = 0
    for node in [node for node in model.graph if node.op_type == "LayerNormalization" and len(node.outputs) == 1]:
        readers, given = _readers(model, node), [value for value in node.inputs[1:] if value is not None]
        vectors = [linear.by_channel(value, -1, 1) for value in given]
        if not readers or readers[0].kernel or any(vector is None for vector in vectors):
            continue
        scale, shift = vectors[0], vectors[1] if vectors[1:] else None
        if scale is not None and _fits(readers, scale, shift):
            g = Builder(model, node)
            plain = g.LayerNormalization(node.inputs[0], np.ones_like(scale), **nodes.attributes(node))
            model.graph.insert_before(node, g.nodes)
            _fold(model, node, readers, plain, scale, shift)
            count += 1
    return count


def keep_from_sums(model: ir.Model) -> int:
    """ONNX Runtime fuses a sum with the layer norm that alone reads it, and on a CPU that kernel is 4 times slower.

    It does so only for three axes, so the norm gets a fourth.
    """
    count = 0
    for node in [node for node in model.graph if node.op_type == "LayerNormalization" and len(node.outputs) == 1]:
        (x, *affine), settings = node.inputs, nodes.attributes(node)
        if nodes.made_by(x, "Add") and nodes.only_consumer(x) and len(nodes.sizes(x) or ()) == 3:
            g, settings["axis"] = Builder(model, node), settings.get("axis", -1) % 3 - 3
            g.replace(node, g.Squeeze(g.LayerNormalization(g.Unsqueeze(x, axes=[0]), *affine, **settings), axes=[0]))
            count += 1
    return count


def _readers(model: ir.Model, node: ir.Node) -> list[Layer]:
    """The layers that read its result, if nothing else does."""
    if node.op_type not in ("BatchNormalization", "LayerNormalization", "Mul", "Add") or node.graph is None:
        return []
    result = node.outputs[0]
    found = [linear.layer(reader) if reader.graph is model.graph else None for reader in result.consumers()]
    layers = [one for one in found if one and one.source is result and not one.is_shared]
    if len(layers) < len(found) or result.is_graph_output() or len({one.axis for one in layers}) != 1:
        return []
    return layers if files.weight_bytes(model) < files.EXTERNAL_FROM else []  # or they would all come into memory


def _affine(node: ir.Node, reader: Layer, any_spread: bool) -> tuple[ir.Value, np.ndarray, np.ndarray | None] | None:
    """Its input, scale and shift."""
    rank = len(nodes.sizes(node.outputs[0]) or ())
    if (norm := linear.batch_norm(node)) and rank + reader.axis == 1:
        mean, variance = (np.asarray(nodes.constant(value)) for value in node.inputs[3:])
        spread = np.sqrt(variance + nodes.attribute(node, "epsilon", 1e-5))
        return (node.inputs[0], *norm) if any_spread or (abs(mean) + spread).max() <= _EVEN * spread.min() else None
    x, scale, shift = node.outputs[0], None, None
    if add := nodes.made_by(x, "Add"):
        x, shift = add.inputs[0], linear.by_channel(add.inputs[1], reader.axis, rank)
    if product := nodes.made_by(x, "Mul"):
        x, scale = product.inputs[0], linear.by_channel(product.inputs[1], reader.axis, rank)
    regrouped = nodes.made_by(x, "Reshape")
    if scale is None or (add and shift is None) or not nodes.same_shape(x, node.outputs[0]):
        return None
    return (x, scale, shift) if regrouped and nodes.made_by(regrouped.inputs[0], "InstanceNormalization") else None


def _fits(readers: list[Layer], scale: np.ndarray, shift: np.ndarray | None) -> bool:
    """Padding is not shifted, so a bias cannot stand for a shift before it."""
    sized = all(len(vector) == one.inputs for one in readers for vector in (scale, shift) if vector is not None)
    return sized and (shift is None or not any(any(one.pads) for one in readers))


def _fold(
    model: ir.Model, norm: ir.Node, readers: list[Layer], x: ir.Value, scale: np.ndarray, shift: np.ndarray | None
) -> None:
    for one in readers:
        weights = one.weights.reshape(one.groups, one.outputs // one.groups, one.weights.shape[1], -1)
        scaled = weights * scale.astype(np.float32).reshape(one.groups, 1, -1, 1)
        folded = one.changed(weights=scaled.reshape(one.weights.shape))
        if shift is not None:
            moved = weights.sum(-1) @ shift.reshape(one.groups, -1, 1)
            folded = folded.changed(bias=one.bias + moved.reshape(-1), has_bias=True)
        g, gone = Builder(model, one.node), [norm] if norm.op_type != "LayerNormalization" else []
        linear.replace(g, one.result, folded.make(g, x), gone)
