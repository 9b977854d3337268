"""Gathers and scatters whose data or indices are padded."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.bounded import padded
from enginesmith.compiler.rewrites.bounded.readers import again, aligned, axis_of, each_row, first, require


def _from_start(g: Builder, index: Any, *lengths: Any) -> Any:
    """A negative index counts from the true end."""
    index, ends = g.cast(index, ir.DataType.INT64), g.vector([padded.number(length) for length in lengths])
    return g.Where(g.Less(index, 0), index + (ends if len(lengths) > 1 else g.Squeeze(ends, axes=[0])), index)


def _gather(g: Builder, node: ir.Node) -> Any:
    source, x, picks = node.inputs[0], padded.of(node.inputs[0]), padded.of(node.inputs[1])
    index, nested = padded.filled(g, node.inputs[1], 0), node.op_type == "GatherND"
    start, depth = (0, g.size(index, -1)) if nested else (axis_of(g, node, 0), 1)
    require(isinstance(depth, int) and not nodes.attribute(node, "batch_dims") and (x or picks))
    indexed = range(start, start + depth)
    if x and x.axis not in indexed:
        return each_row(g, node, x.axis if x.axis < start else x.axis - depth + g.rank(index) - nested)
    data, lengths = padded.whole(source), padded.sizes(g, source)[start : start + depth]
    if not all(isinstance(length, int) for length in lengths):
        index = _from_start(g, index, *lengths)
    for axis, length in zip(indexed, lengths):  # the padding of an index reads row 0
        if picks and not isinstance(length, padded.Count) and not (isinstance(length, int) and length):
            data = padded.with_spare_row(g, data, axis)
    result = again(g, node, data, index)[0]
    require(not picks or picks.axis < g.rank(index) - nested)
    return padded.cut(g, result, start + picks.axis, picks.count) if picks else result


def _scatter_rows(g: Builder, node: ir.Node) -> Any:
    """Each padding row of the updates gets a spare row of its own, since a sum takes a round for each collision."""
    x, picks, updates = map(padded.of, node.inputs)
    require(picks and updates and picks.axis == updates.axis == 0 and g.rank(picks.data) == 2)
    (index, values), count = aligned(g, node.inputs[1:])
    data, depth = padded.whole(node.inputs[0]), g.size(index, 1)
    require(isinstance(depth, int) and (not x or x.axis < depth))
    sizes, cell = g.sizes(data), g.constant(0)
    for at, length in enumerate(padded.sizes(g, node.inputs[0])[:depth]):
        cell = cell * sizes[at] + _from_start(g, g.Gather(index, at, axis=1), length)
    cells = g.product(sizes[:depth])
    cell = g.Unsqueeze(g.Where(padded.valid(g, count), cell, padded.rows(g, count.room) + cells), axes=[1])
    longer = g.Concat(g.reshape(data, [cells, *sizes[depth:]]), values, axis=0)
    result = g.reshape(g.slice(again(g, node, longer, cell, values)[0], 0, 0, cells), sizes)
    return padded.cut(g, result, x.axis, x.count) if x else result


def _scatter_elements(g: Builder, node: ir.Node) -> Any:
    x, axis = first(node), axis_of(g, node, 0)
    require(x.axis == axis and not padded.of(node.inputs[1]))
    return padded.cut(g, again(g, node, x.data, _from_start(g, node.inputs[1], x.count))[0], axis, x.count)


RULES = {"Gather": _gather, "GatherND": _gather, "ScatterND": _scatter_rows, "ScatterElements": _scatter_elements}
