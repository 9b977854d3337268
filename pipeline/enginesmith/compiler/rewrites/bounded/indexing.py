"""Gathers and scatters whose data or indices are padded."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.bounded import padded
from enginesmith.compiler.rewrites.bounded.padded import Padded
from enginesmith.compiler.rewrites.bounded.readers import again, aligned, axis_of, each_row, first, require


def _from_start(g: Builder, index: Any, *lengths: Any) -> Any:
    """A negative index counts from the true end."""
    index, ends = g.cast(index, ir.DataType.INT64), g.vector([padded.number(length) for length in lengths])
    return g.Where(g.Less(index, 0), index + (ends if len(lengths) > 1 else g.Squeeze(ends, axes=[0])), index)


def _gather(g: Builder, node: ir.Node) -> Any:
    source, x, picks = node.inputs[0], padded.of(node.inputs[0]), padded.of(node.inputs[1])
    index, nested = padded.filled(g, node.inputs[1], 0), node.op_type == "GatherND"
    shared = nodes.attribute(node, "batch_dims", 0)
    start, depth = (shared, g.size(index, -1)) if nested else (axis_of(g, node, 0), 1)
    require(isinstance(depth, int) and (x or picks) and all(one.axis >= shared for one in (x, picks) if one))
    indexed = range(start, start + depth)
    if x and x.axis not in indexed:
        return each_row(g, node, x.axis if x.axis < start else x.axis - depth + g.rank(index) - nested - shared)
    data, lengths = padded.whole(source), padded.sizes(g, source)[start : start + depth]
    if not all(isinstance(length, int) for length in lengths):
        index = _from_start(g, index, *lengths)
    for axis, length in zip(indexed, lengths):  # the padding of an index reads row 0
        if picks and not isinstance(length, padded.Count) and not (isinstance(length, int) and length):
            data = padded.with_spare_rows(g, data, axis)
    result = again(g, node, data, index)[0]
    require(not picks or picks.axis < g.rank(index) - nested)
    return padded.cut(g, result, start + picks.axis - shared, picks.count) if picks else result


def _gather_elements(g: Builder, node: ir.Node) -> Any:
    x, picks, axis = first(node), padded.of(node.inputs[1]), axis_of(g, node, 0)
    require(x.axis == axis and (not picks or picks.axis == axis))
    result = again(g, node, x.data, _from_start(g, padded.filled(g, node.inputs[1], 0), x.count))[0]
    return padded.cut(g, result, axis, picks.count) if picks else result


def _scatter_rows(g: Builder, node: ir.Node) -> Any:
    """Each padding row of the updates gets a spare row of its own, since a sum takes a round for each collision."""
    x, picks, updates = map(padded.of, node.inputs)
    data, depth = padded.whole(node.inputs[0]), g.size(padded.whole(node.inputs[1]), -1)
    require(isinstance(depth, int) and (not x or x.axis < depth))
    lengths = padded.sizes(g, node.inputs[0])[:depth]
    if x and not picks:
        return padded.cut(g, again(g, node, data, _from_start(g, node.inputs[1], *lengths))[0], x.axis, x.count)
    require(picks and updates and picks.axis == updates.axis == 0 and g.rank(picks.data) == 2)
    (index, values), count = aligned(g, node.inputs[1:])
    sizes, cell, index = g.sizes(data), g.constant(0), _from_start(g, index, *lengths)
    for at in range(depth):
        cell = cell * sizes[at] + g.Gather(index, at, axis=1)
    cells = g.product(sizes[:depth])
    cell = g.Unsqueeze(g.Where(padded.valid(g, count), cell, padded.rows(g, count.room) + cells), axes=[1])
    longer = g.Concat(g.reshape(data, [cells, *sizes[depth:]]), values, axis=0)
    result = g.reshape(g.slice(again(g, node, longer, cell, values)[0], 0, 0, cells), sizes)
    return padded.cut(g, result, x.axis, x.count) if x else result


def _scatter_elements(g: Builder, node: ir.Node) -> Any:
    (x, picks, updates), axis = map(padded.of, node.inputs), axis_of(g, node, 0)
    require(all(one.axis == axis for one in (x, picks, updates) if one) and bool(picks) == bool(updates))
    data, length = padded.whole(node.inputs[0]), padded.sizes(g, node.inputs[0])[axis]
    if not picks:
        result = again(g, node, data, _from_start(g, node.inputs[1], length))[0]
    else:
        (index, values), count = aligned(g, node.inputs[1:])
        end, longer = g.size(data, axis), padded.with_spare_rows(g, data, axis, count.room)
        spare = g.along(padded.rows(g, count.room) + end, axis, g.rank(data))
        index = g.Where(Padded(index, axis, count).valid(g), _from_start(g, index, length), spare)
        result = g.slice(again(g, node, longer, index, values)[0], axis, 0, end)
    return padded.cut(g, result, axis, x.count) if x else result


RULES = {
    "Gather": _gather,
    "GatherND": _gather,
    "GatherElements": _gather_elements,
    "ScatterND": _scatter_rows,
    "ScatterElements": _scatter_elements,
}
