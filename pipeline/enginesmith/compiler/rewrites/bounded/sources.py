"""NonZero, Compress and Unique, each as a padded tensor and a count."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import loops, nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.bounded import padded
from enginesmith.compiler.rewrites.rule import rewrite

_T = ir.DataType
_SORTING_STEPS = 31 * 32 // 2  # for 2^31 rows


def _true_positions(g: Builder, x: Any) -> tuple[Any, padded.Count]:
    mask = g.cast(padded.filled(g, x, 0), _T.BOOL)
    return padded.positions(g, g.reshape(mask, [-1]), ("true", x))


@rewrite("NonZero")
def positions_with_a_count(g: Builder, node: ir.Node) -> Any:
    if not (sizes := g.sizes(padded.whole(node.inputs[0]))):
        raise Decline("its input is a scalar")
    (at, count), coordinates = _true_positions(g, node.inputs[0]), []
    for size in reversed(sizes[1:]):
        size = g.Max(g.vector([size]), 1)
        coordinates.append(at - (at := at / size) * size)
    return padded.cut(g, g.Concat(*(g.Unsqueeze(x, axes=[0]) for x in [at, *coordinates[::-1]]), axis=0), 1, count)


@rewrite("Compress")
def compress_with_a_count(g: Builder, node: ir.Node) -> Any:
    x, axis = _along(g, node)
    at, count = _true_positions(g, node.inputs[1])
    return padded.cut(g, g.Gather(padded.with_spare_rows(g, x, axis), at, axis=axis), axis, count)


@rewrite("Unique")
def unique_by_sorting(g: Builder, node: ir.Node) -> Any:
    if not nodes.attribute(node, "sorted", 1) or node.inputs[0].dtype in (_T.BOOL, _T.STRING):
        raise Decline("only sorted numbers are covered")
    source, (x, axis) = node.inputs[0], _along(g, node)
    given = padded.of(source).count if x is not source and x is padded.whole(source) else None
    length = g.vector([given.value if given else g.size(x, axis)])
    x = padded.with_spare_rows(g, x, axis)
    others = [at for at in range(g.rank(x)) if at != axis]
    width = g.product([g.size(x, at) for at in others])
    table = g.reshape(g.Transpose(x, perm=[axis, *others]), [g.size(x, axis), width])
    rows = padded.rows(g, g.size(x, axis))
    order = _sorted_order(g, table, rows, length)
    ranked = g.Gather(table, order)
    same = g.ReduceMin(g.cast(g.Equal(ranked, g.Gather(ranked, g.Max(rows - 1, 0))), _T.INT32), axes=[1], keepdims=0)
    opens = g.And(g.Or(g.Equal(same, 0), g.Equal(rows, 0)), g.Less(rows, length))
    starts, count = padded.positions(g, opens, ("unique", node))
    following = padded.rows(g, count.room) + 1
    stops = g.Where(g.Less(following, count.value), g.Concat(g.slice(starts, 0, 1), [0], axis=0), length)
    first = g.Gather(order, starts)
    inverse = g.slice(g.ScatterElements(rows, order, g.CumSum(g.cast(opens, _T.INT64), 0) - 1), 0, 0, -1)
    return [
        padded.cut(g, g.Gather(x, first, axis=axis), axis, count),
        padded.cut(g, first, 0, count),
        padded.cut(g, inverse, 0, given) if given else inverse,
        padded.cut(g, stops - starts, 0, count),
    ]


def _along(g: Builder, node: ir.Node) -> tuple[Any, int]:
    """The first input and the axis that it is read along. It keeps padding that lies on that axis."""
    x, axis = node.inputs[0], nodes.attribute(node, "axis")
    if axis is None and g.rank(x) != 1:
        return g.reshape(x, [-1]), 0
    axis, known = (axis or 0) % g.rank(x), padded.of(x)
    return known.data if known and known.axis == axis else x, axis


def _sorted_order(g: Builder, table: Any, rows: Any, length: Any) -> Any:
    """A stable bitonic sort of the first `length` rows. TensorRT's TopK is too short for it, and knows no rows."""
    columns = g.arange(g.size(table, 1))

    def step(body: Builder, order: Any, merged: Any, block: Any) -> list[Any]:
        # Every pair puts its smaller row first, so the rows past the end, which count as the largest, never move.
        within = body.Mod(rows, block)
        opposite = body.Where(body.Equal(block, merged), block - 1 - within, body.Mod(within + block / 2, block))
        partner = rows - within + opposite
        partner = body.Where(body.Less(body.Max(rows, partner), length), partner, rows)
        other = body.Gather(order, partner)
        a, b = body.Gather(table, order), body.Gather(table, other)
        below, above = (
            body.ReduceMin(body.Where(differs, columns, padded.ANY_LENGTH), axes=[1], keepdims=0)
            for differs in (body.Less(a, b), body.Less(b, a))
        )
        earlier = body.Or(body.Less(below, above), body.And(body.Equal(below, above), body.Less(order, other)))
        order = body.Where(body.Xor(earlier, body.Less(rows, partner)), other, order)
        merged = body.Where(done := body.Equal(block, 2), merged * 2, merged)
        more = body.Squeeze(body.Less(merged / 2, length), axes=[0])
        return [more, order, merged, body.Where(done, merged, block / 2)]

    return loops.repeat(g, _SORTING_STEPS, [rows, g.constant([2]), g.constant([2])], step)[0]
