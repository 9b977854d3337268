"""Which tensors can share the grid of one that they go into, so that the nodes between move bytes and not floats."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.steps.placement import is_step


def moved(node: ir.Node) -> list[ir.Value]:
    """The inputs from which alone it picks its results' elements."""
    is_nearest = node.op_type == "Resize" and nodes.attribute(node, "mode", "nearest") == "nearest"
    if is_step(node) or not (is_nearest or node.op_type in ("Concat", "Split", "MaxPool")):
        return []
    given = list(node.inputs if node.op_type == "Concat" else node.inputs[:1])
    return [] if any(map(nodes.is_constant, given)) else given


def first_picker(value: ir.Value) -> ir.Node | None:
    """The MaxPool that makes it, or the first of the nodes that only cut and rearrange it from a convolution."""
    if pool := nodes.made_by(value, "MaxPool"):
        return pool if len(pool.outputs) == 1 else None
    while (node := nodes.made_by(value, "Slice", "DepthToSpace")) and len((value := node.inputs[0]).uses()) == 1:
        if nodes.made_by(value, "Conv"):
            return node
    return None


def owners(model: ir.Model, products: Iterable[ir.Node]) -> tuple[dict[ir.Value, ir.Value], list[ir.Node]]:
    """For each such tensor, the Concat's result whose grid it takes. And the nodes that move them there."""
    read, found, movers = set(products), dict[ir.Value, ir.Value](), list[ir.Node]()
    for node in filter(moved, reversed(list(model.graph))):
        first, readers = node.outputs[0], node.outputs[0].consumers()
        is_last = node.op_type == "Concat" and readers and read.issuperset(readers) and not first.is_graph_output()
        owner = first if is_last else found.get(first)
        if owner is None or any(found.get(other) is not owner for other in node.outputs[1:]):
            continue
        if node.op_type == "MaxPool" and node.inputs[0] not in found:  # its input may lie under its result's range
            continue
        movers.append(node)
        for value in moved(node):
            found.setdefault(value, owner)
    return found, movers


def drop_repeats(model: ir.Model) -> None:
    """A pair changes nothing where all elements are on its grid already, and OpenVINO would run it."""
    grids: dict[ir.Value, tuple[object, ...]] = {}
    for node in list(model.graph):
        if node.op_type == "DequantizeLinear" and (rounding := nodes.made_by(node.inputs[0], "QuantizeLinear")):
            grid = tuple((x.dtype, x.tobytes()) for x in map(np.asarray, map(nodes.constant, node.inputs[1:])))
            if grids.get(source := rounding.inputs[0]) == grid:
                node.outputs[0].replace_all_uses_with(source)
            grids[node.outputs[0]] = grid
        elif len(given := {grids.get(value, ()) for value in moved(node)}) == 1:
            grids |= dict.fromkeys(node.outputs, given.pop())
