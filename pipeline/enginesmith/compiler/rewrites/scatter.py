"""Scatters that reduce, for backends that can only overwrite."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import loops, nodes
from enginesmith.compiler.graphs.builder import Builder, Decline, Size
from enginesmith.compiler.rewrites.rule import rewrite

_T = ir.DataType
_OPERATORS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _positive(g: Builder, index: Any, size: Size) -> Any:
    index = g.cast(index, _T.INT64)
    return g.Where(g.Less(index, 0), index + size, index)


@rewrite("ScatterND")
def scatter_rows_in_rounds(g: Builder, node: ir.Node) -> Any:
    data, indices, updates = node.inputs
    sizes, depth = g.sizes(data), g.size(indices, -1)
    if not isinstance(depth, int):
        raise Decline("the length of its indices is not fixed")
    cell = g.constant(0)
    for axis in range(depth):
        cell = cell * sizes[axis] + _positive(g, g.Gather(indices, axis, axis=-1), sizes[axis])
    count, width = g.product(g.sizes(indices)[:-1]), g.product(sizes[depth:])
    rows = g.reshape(data, [g.product(sizes[:depth]), width])
    return g.reshape(_in_rounds(g, node, rows, g.reshape(cell, [count]), g.reshape(updates, [count, width])), sizes)


@rewrite("ScatterElements")
def scatter_elements_in_rounds(g: Builder, node: ir.Node) -> Any:
    data, indices, updates = node.inputs
    sizes, rank = g.sizes(data), g.rank(data)
    cell = g.constant(0)
    for axis, extent in enumerate(g.sizes(indices)):
        chosen = axis == nodes.attribute(node, "axis", 0) % rank
        cell = cell * sizes[axis] + (
            _positive(g, indices, sizes[axis]) if chosen else g.along(g.arange(extent), axis, rank)
        )
    count = g.product(g.sizes(indices))
    rows = g.reshape(data, [g.product(sizes), 1])
    return g.reshape(_in_rounds(g, node, rows, g.reshape(cell, [count]), g.reshape(updates, [count, 1])), sizes)


def _in_rounds(g: Builder, node: ir.Node, rows: Any, cells: Any, updates: Any) -> Any:
    """In each round the waiting updates write their own numbers to their cells. Whichever is left there is applied.

    Memory is linear. The rounds are as many as the most updates that share one cell.
    """
    combine = _OPERATORS.get(nodes.attribute(node, "reduction", "none"))
    if combine is None:
        raise Decline("it has no reduction")
    size, count = g.size(rows, 0), g.size(cells, 0)
    spare = g.cast(g.vector([size]), _T.INT32)  # an extra cell, where finished updates go
    # TensorRT wants no more indices than there are elements.
    numbers, vacant = g.arange(count, _T.INT32), g.expand(g.constant(-1, _T.INT32), [size + count + 1])
    cells = g.cast(cells, _T.INT32)

    def step(body: Builder, total: Any, waiting: Any) -> list[Any]:
        winners = body.ScatterElements(vacant, waiting, numbers)
        winner = body.slice(winners, 0, 0, size)
        combined = body.op(combine, total, body.Gather(updates, body.Max(winner, 0)))
        total = body.Where(body.Unsqueeze(body.Less(winner, 0), axes=[1]), total, combined)
        waiting = body.Where(body.Equal(body.Gather(winners, waiting), numbers), spare, waiting)
        return [body.Less(body.ReduceMin(waiting, keepdims=0), body.Squeeze(spare, axes=[0])), total, waiting]

    return loops.repeat(g, count, [rows, cells], step)[0]
