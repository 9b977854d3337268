"""Lengths that depend on the data: following the arithmetic on them, and finding what still needs them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.bounded import padded
from enginesmith.compiler.rewrites.bounded.padded import Count
from enginesmith.core.errors import location

_UNCHANGED = {"Identity", "Squeeze", "Unsqueeze", "Reshape", "Cast"}
# The first operand that says how large the result is.
_SIZED_FROM = dict.fromkeys(("Reshape", "Expand", "Slice", "TopK", "Tile", "Pad", "Split", "Resize", "OneHot"), 1)
_SIZED_FROM |= {"ConstantOfShape": 0, "Range": 0, "AffineGrid": 1, "Col2Im": 1, "CenterCropPad": 1}


def entries_of(g: Builder, node: ir.Node) -> list[Any]:
    """The separate sizes in the result of a Shape node, or of arithmetic on one."""
    op, first = node.op_type, node.inputs[0]
    if op == "Shape":
        return padded.sizes(g, first)[nodes.attribute(node, "start") : nodes.attribute(node, "end")]
    if not nodes.is_tensor(node.outputs[0], ir.DataType.INT64) or g.rank(node.outputs[0]) > 1:
        raise Decline("it gives no sizes")
    found, settings = padded.entries(g, first), [nodes.integers(value) or [] for value in node.inputs[1:]]
    if op in _UNCHANGED:
        return found
    if op == "Concat":
        return [entry for value in node.inputs for entry in padded.entries(g, value)]
    if op == "Gather" and settings[0]:
        return [found[index] for index in settings[0]]
    if op == "Slice" and len(settings) > 1 and all(settings) and settings[3:] in ([], [[1]]):
        return found[settings[0][0] : settings[1][0]]
    if op in ("Min", "Add", "Mul") and len(node.inputs) == 2:
        pair = sorted([*found, *padded.entries(g, node.inputs[1])], key=lambda size: not isinstance(size, Count))
        if len(pair) == 2 and isinstance(a := pair[0], Count):
            b = pair[1]
            if op == "Min":
                return [padded.smaller(g, a, b)]
            if op == "Mul" and isinstance(b, int):
                return [padded.times(g, a, b)]
            if op == "Add" and (isinstance(b, Count) or (isinstance(b, int) and b >= 0)):
                return [padded.total(g, pair)]
    raise Decline("its arithmetic is not followed")


def settle(model: ir.Model) -> list[tuple[ir.Node, ir.Node, str]]:
    """Drop the cuts that nothing needs. The others get their length from a NonZero, the one way that TensorRT has.

    Gives each of those cuts, its NonZero, and what needs it.
    """
    common.RemoveUnusedNodesPass()(model)
    for node in list(nodes.walk(model)):
        if node.op_type == "Shape" and padded.of(node.inputs[0]) and not _sized_by(node.outputs[0]):
            g = Builder(model, node)
            g.replace(node, g.vector([padded.number(size) for size in entries_of(g, node)]))
    common.RemoveUnusedNodesPass()(model)
    left = []
    for node in list(nodes.walk(model)):
        if known := padded.of(node.outputs[0]):
            g = Builder(model, node)
            found = g.NonZero(padded.valid(g, known.count))
            left.append((node, found.producer(), _need(node.outputs[0])))
            node.replace_input_with(2, g.size(found, 1))
            node.graph.insert_before(node, g.nodes)
    for node in nodes.walk(model):
        for value in node.outputs:
            padded.forget(value)
    return left


def _need(value: ir.Value) -> str:
    if value.is_graph_output():
        return f"the output '{value.name}' would have a length that depends on the data"
    reader = value.consumers()[0]
    reader = (reader.op_type == "Shape" and _sized_by(reader.outputs[0])) or reader
    place = location(nodes.module_of(reader), nodes.source_of(reader))
    return f"{reader.op_type}{place} needs a length that depends on the data"


def _sized_by(value: ir.Value) -> ir.Node | None:
    """A node whose result has a size that follows from this value."""
    pending, seen = [value], {value}
    while pending:
        for reader, index in pending.pop().uses():
            if reader.op_type == "Shape" or (index and padded.of(reader.outputs[0])):
                continue
            if index >= _SIZED_FROM.get(reader.op_type, len(reader.inputs)) or reader.graph is not value.graph:
                return reader
            pending += [result for result in reader.outputs if result not in seen]
            seen.update(reader.outputs)
    return None
