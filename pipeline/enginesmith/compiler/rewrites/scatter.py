"""Scatters that reduce, for backends that can only overwrite."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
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
    numbers, vacant = g.arange(count, _T.INT32), g.expand(g.constant(-1, _T.INT32), [size + 1])
    cells = g.cast(cells, _T.INT32)

    name = g.nodes[-1].name
    ports = [ir.val(f"{name}_round", _T.INT64, []), ir.val(f"{name}_go", _T.BOOL, [])]
    ports += [ir.val(f"{name}_rows", rows.dtype, rows.shape), ir.val(f"{name}_cells", cells.dtype, cells.shape)]
    with Builder(g.model, node).arithmetic() as body:
        total, waiting = ports[2:]
        winners = body.ScatterElements(vacant, waiting, numbers)
        winner = body.slice(winners, 0, 0, -1)
        combined = body.op(combine, total, body.Gather(updates, body.Max(winner, 0)))
        total = body.Where(body.Unsqueeze(body.Less(winner, 0), axes=[1]), total, combined)
        waiting = body.Where(body.Equal(body.Gather(winners, waiting), numbers), spare, waiting)
        again = body.Less(body.ReduceMin(waiting, keepdims=0), body.Squeeze(spare, axes=[0]))
    graph = ir.Graph(ports, [again, total, waiting], nodes=body.nodes, name=f"{name}_rounds")
    limit = g.Squeeze(g.vector([count]), axes=[0])
    result, _ = g.Loop(limit, g.constant(np.array(True)), rows, cells, body=graph, outputs=2)
    result.type, result.shape = rows.type, rows.shape
    return result
