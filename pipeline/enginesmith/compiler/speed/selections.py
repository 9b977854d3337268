"""Where only parts of a result are read, compute only those parts.

A slice moves up the graph for as long as each operator's part follows from parts of its inputs. A classifier that reads
one token then runs its last block on that token, and a joint projection of queries, keys and values comes apart.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.speed.rows import ELEMENTWISE

MOST_PARTS = 3  # many small products are slower than one large one


class Part(NamedTuple):
    axis: int
    start: int
    stop: int


def split_projections(model: ir.Model) -> int:
    """Only where every part is read. A joint projection comes apart, however it was cut, and no token is dropped."""
    return apply(model, whole=True)


def apply(model: ir.Model, whole: bool = False) -> int:
    count, named = 0, {size for value in model.graph.inputs for size in value.shape or ()}
    for node in [node for node in model.graph if node.op_type in ("Gather", "Split")]:
        (_pick_as_slice if node.op_type == "Gather" else _split_as_slices)(model, node, named)
    for node in reversed(list(model.graph)):
        result = node.outputs[0]
        if node.graph is None or len(node.outputs) > 1 or result.is_graph_output() or not result.uses():
            continue
        readers = {reader: part for reader in result.consumers() if (part := _part_read(reader, result, named))}
        parts = sorted(set(readers.values()))
        overlap = any(a.axis != b.axis or a.stop > b.start for a, b in itertools.pairwise(parts))
        if overlap or len(readers) < len(result.consumers()):
            continue
        size, widest = result.shape[parts[0].axis], max(part.stop - part.start for part in parts)
        if len(parts) > MOST_PARTS or (isinstance(size, int) and 2 * widest > size):
            continue
        if whole and sum(part.stop - part.start for part in parts) != size:
            continue
        g = Builder(model, node)
        try:
            made = {part: _computed(g, node, part) for part in parts}
        except Decline:
            continue
        model.graph.insert_before(node, g.nodes)
        for reader, part in readers.items():
            made[part].shape = reader.outputs[0].shape
            reader.outputs[0].replace_all_uses_with(made[part])
        model.graph.remove([*readers, node], safe=True)
        count += node.op_type == "MatMul"
    common.RemoveUnusedNodesPass()(model)
    return count


def _split_as_slices(model: ir.Model, node: ir.Node, named: set[Any]) -> None:
    """Only between a linear layer and attention's heads. Elsewhere one Split is quicker than its slices."""
    source, axis = node.inputs[0], nodes.attribute(node, "axis", 0)
    widths = [(nodes.sizes(value) or [None])[axis] if value.shape else None for value in node.outputs]
    heads = all(nodes.only_consumer(value, "Squeeze", "Reshape") for value in node.outputs)
    if heads and len(widths) <= MOST_PARTS and None not in widths and source.shape is not None:
        g, ends = Builder(model, node), [0, *itertools.accumulate(filter(None, widths))]
        g.replace(node, [_cut(g, source, Part(axis % g.rank(source), *two)) for two in itertools.pairwise(ends)])


def _pick_as_slice(model: ir.Model, node: ir.Node, named: set[Any]) -> None:
    index, source = nodes.constant(node.inputs[1]), node.inputs[0]
    is_activation = source.producer() is not None and nodes.is_tensor(source, ir.DataType.FLOAT)
    if index is None or index.ndim or not is_activation or source.shape is None:
        return
    axis = nodes.attribute(node, "axis", 0) % len(source.shape)
    size = source.shape[axis]
    if isinstance(size, int) or (index == 0 and size.value and size in named):
        g, start = Builder(model, node), int(index) % size if isinstance(size, int) else 0
        g.replace(node, g.Squeeze(_cut(g, source, Part(axis, start, start + 1)), axes=[axis]))


def _part_read(reader: ir.Node, value: ir.Value, named: set[Any]) -> Part | None:
    if reader.op_type != "Slice" or reader.inputs[0] is not value or value.shape is None:
        return None
    if reader.graph is not value.graph or reader.outputs[0].is_graph_output():
        return None
    start, stop, axes = (nodes.integers(nodes.operand(reader, index)) or [] for index in (1, 2, 3))
    step = nodes.operand(reader, 4)
    if not len(start) == len(stop) == len(axes) == 1 or (step is not None and nodes.integers(step) != [1]):
        return None
    axis = axes[0] % len(value.shape)
    if isinstance(size := value.shape[axis], int):
        kept = range(size)[start[0] : stop[0]]
        return Part(axis, kept.start, kept.stop) if kept else None
    # An input's size is at least 1, and that is all that is known of it.
    return Part(axis, 0, 1) if (start, stop) == ([0], [1]) and size.value and size in named else None


def _cut(g: Builder, value: ir.Value, part: Part) -> Any:
    if (known := nodes.constant(value)) is not None:
        return g.constant(known.take(np.arange(part.start, part.stop), part.axis))
    result = g.slice(value, *part)
    result.shape = ir.Shape([part.stop - part.start if a == part.axis else s for a, s in enumerate(value.shape)])
    return result


def _broadcast_cut(g: Builder, value: ir.Value, part: Part, rank: int) -> Any:
    axis = part.axis - rank + g.rank(value)
    if axis < 0 or value.shape[axis] == 1:
        return value
    if not isinstance(value.shape[axis], int) and part[1:] != (0, 1):
        raise Decline("the operand may be broadcast")
    return _cut(g, value, part._replace(axis=axis))


def _computed(g: Builder, node: ir.Node, part: Part) -> Any:
    """The part of the node's result, from parts of its inputs."""
    op, inputs, settings = node.op_type, list(node.inputs), nodes.attributes(node)
    rank = g.rank(node.outputs[0])
    if op in ELEMENTWISE:
        inputs = [_broadcast_cut(g, value, part, rank) for value in inputs]
    elif op == "Transpose" and "perm" in settings:
        inputs[0] = _cut(g, inputs[0], part._replace(axis=settings["perm"][part.axis]))
    elif op == "LayerNormalization" and part.axis < settings.get("axis", -1) % rank:
        if any(value is not None and g.rank(value) >= rank - part.axis for value in inputs[1:]):
            raise Decline("its scale varies along the axis")
        inputs[0] = _cut(g, inputs[0], part)
    elif op == "Softmax" and g.opset >= 13 and part.axis != settings.get("axis", -1) % rank:
        inputs[0] = _cut(g, inputs[0], part)
    elif op == "MatMul" and min(map(g.rank, inputs)) >= 2 and part.axis == rank - 2:
        inputs[0] = _broadcast_cut(g, inputs[0], part, rank)
    elif op == "MatMul" and nodes.is_constant(inputs[1]) and g.rank(inputs[1]) == 2 and part.axis == rank - 1:
        inputs[1] = _cut(g, inputs[1], part._replace(axis=1))
    elif op == "Reshape":
        return _reshaped(g, inputs[0], node.outputs[0], part)
    else:
        raise Decline("a part of its result needs all of its input")
    return g.op(op, *inputs, **settings)


def _reshaped(g: Builder, source: ir.Value, result: ir.Value, part: Part) -> Any:
    """The axis must start where one of the source's starts, so that both count the same blocks of elements."""
    size, rest = result.shape[part.axis], (nodes.sizes(result) or [])[part.axis + 1 :]
    for axis in reversed(range(g.rank(source))):
        own, own_rest = source.shape[axis], (nodes.sizes(source) or [])[axis + 1 :]
        if None in rest or None in own_rest:
            break
        step, own_step = math.prod(filter(None, rest)), math.prod(filter(None, own_rest))
        static = isinstance(size, int) and isinstance(own, int)
        if not (size * step == own * own_step if static else size == own and step == own_step):
            continue
        if part.start * step % own_step or part.stop * step % own_step:
            continue
        sizes = [part.stop - part.start if at == part.axis else one for at, one in enumerate(result.shape)]
        copied = [
            at < axis and not isinstance(one, int) and one.value and one == source.shape[at]
            for at, one in enumerate(sizes)
        ]
        target = [one if isinstance(one, int) else 0 if copy else -1 for one, copy in zip(sizes, copied)]
        if target.count(-1) <= 1:
            cut = _cut(g, source, Part(axis, part.start * step // own_step, part.stop * step // own_step))
            return g.Reshape(cut, target)
    raise Decline("the axis is mixed with others")
