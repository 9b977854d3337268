"""What each operator does to a padded tensor. A node that no rule covers reads the true tensor instead."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.bounded import padded
from enginesmith.compiler.rewrites.bounded.padded import Count, Padded
from enginesmith.compiler.rewrites.rule import Lower

RULES: dict[str, Lower] = {}
_ELEMENTWISE = """Abs Add And Atan Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mod Mul Neg Not Or PRelu
    Pow Reciprocal Relu Round Sigmoid Sign Sin Softplus Sqrt Sub Sum Tan Tanh Where Xor""".split()  # noqa: SIM905
NEUTRAL = {"ReduceSum": 0, "ReduceMean": 0, "ReduceProd": 1, "ReduceL2": 0, "ReduceMax": -np.inf, "ReduceMin": np.inf}
_BY_SAMPLE = """AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool InstanceNormalization
    MaxPool""".split()  # noqa: SIM905


def _reads(*ops: str) -> Callable[[Lower], Lower]:
    def register(rule: Lower) -> Lower:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def require(condition: Any) -> None:
    if not condition:
        raise Decline("this use of a padded tensor is not covered")


def again(g: Builder, node: ir.Node, *inputs: Any) -> list[Any]:
    """The same node, with its first inputs replaced."""
    require(not any(padded.of(value) for value in node.inputs[len(inputs) :]))
    g.op(node.op_type, *inputs, *node.inputs[len(inputs) :], outputs=len(node.outputs), **nodes.attributes(node))
    g.nodes[-1].name = node.name
    return list(g.nodes[-1].outputs)


def first(node: ir.Node) -> Padded:
    require(padded.of(node.inputs[0]))
    return padded.of(node.inputs[0])


def each_row(g: Builder, node: ir.Node, axis: int | None = None) -> list[Any]:
    """For a node that treats each row of its first input by itself. `axis` is where the rows end up."""
    x = first(node)
    return [padded.cut(g, y, x.axis if axis is None else axis, x.count) for y in again(g, node, x.data)]


def axis_of(g: Builder, node: ir.Node, default: int) -> int:
    return nodes.attribute(node, "axis", default) % g.rank(padded.whole(node.inputs[0]))


def _axes(node: ir.Node, rank: int) -> list[int]:
    require(nodes.operand(node, 1) is None or nodes.is_constant(node.inputs[1]))
    return [axis % rank for axis in nodes.attribute(node, "axes") or nodes.integers(nodes.operand(node, 1)) or ()]


def neutral(op: str, dtype: ir.DataType) -> Any:
    """The value that a reduction passes over."""
    if np.isinf(NEUTRAL[op]) and not dtype.is_floating_point():
        return NEUTRAL[op] > 0 if dtype == ir.DataType.BOOL else dtype.max if NEUTRAL[op] > 0 else dtype.min
    return NEUTRAL[op]


def aligned(g: Builder, values: Sequence[Any], extra: Sequence[Count] = ()) -> tuple[list[Any], Count]:
    """The operands with one room, and their common count."""
    known = [padded.of(value) for value in values]
    count = padded.broadcast(g, [*(x.count for x in known if x), *extra])
    return [padded.spread(g, x, count) if x else value for x, value in zip(known, values)], count


def _broadcast_axis(g: Builder, values: Sequence[Any], *extra: int) -> int:
    """The one padded axis, counted from the end. The other operands must be broadcast along it."""
    axes = {*extra, *(x.axis - g.rank(x.data) for x in map(padded.of, values) if x)}
    require(len(axes) == 1)
    axis = axes.pop()
    require(all(x is None or padded.of(x) or g.rank(x) < -axis or x.shape[axis] == 1 for x in values))
    return axis


@_reads(*_ELEMENTWISE)
def _elementwise(g: Builder, node: ir.Node) -> Any:
    axis, (inputs, count) = _broadcast_axis(g, node.inputs), aligned(g, node.inputs)
    if node.op_type in ("Div", "Mod") and padded.of(node.inputs[1]) and inputs[1].dtype.is_integer():
        inputs[1] = Padded(inputs[1], axis, count).filled(g, 1)
    return padded.cut(g, again(g, node, *inputs)[0], axis, count)


@_reads("Expand", "ConstantOfShape")
def _expand(g: Builder, node: ir.Node) -> Any:
    *given, shape = node.inputs
    sizes = padded.entries(g, shape)
    counts = {at - len(sizes): size for at, size in enumerate(sizes) if isinstance(size, Count)}
    axis = _broadcast_axis(g, given, *counts)
    require(counts or len(sizes) < -axis or sizes[axis] == 1)
    given, count = aligned(g, given, list(counts.values()))
    sizes = [count.room if isinstance(size, Count) else size for size in sizes]
    return padded.cut(g, _ranked(again(g, node, *given, g.vector(sizes))[0], node, axis), axis, count)


def _ranked(result: Any, node: ir.Node, axis: int) -> Any:
    """Where a computed shape hides the result's sizes, those of the true tensor tell all but one."""
    if result.shape is None or not result.shape.is_static():
        require(shape := nodes.sizes(node.outputs[0]) or [])
        result.shape = ir.Shape([None if at == axis % len(shape) else size for at, size in enumerate(shape)])
    return result


@_reads("Range")
def _range(g: Builder, node: ir.Node) -> Any:
    start, count, step = (padded.entries(g, value)[0] for value in node.inputs)
    require((start, step) == (0, 1) and isinstance(count, Count))
    return padded.cut(g, padded.rows(g, count.room), 0, count)


@_reads("Transpose")
def _transpose(g: Builder, node: ir.Node) -> Any:
    x = first(node)
    return each_row(g, node, nodes.attribute(node, "perm", [*reversed(range(g.rank(x.data)))]).index(x.axis))


@_reads("Unsqueeze")
def _unsqueeze(g: Builder, node: ir.Node) -> Any:
    x = first(node)
    rank = g.rank(x.data) + len(_axes(node, 1))
    return each_row(g, node, [at for at in range(rank) if at not in _axes(node, rank)][x.axis])


@_reads("Squeeze")
def _squeeze(g: Builder, node: ir.Node) -> Any:
    x = first(node)
    require((axes := _axes(node, g.rank(x.data))) and x.axis not in axes)
    return each_row(g, node, x.axis - sum(at < x.axis for at in axes))


@_reads("Reshape")
def _reshape(g: Builder, node: ir.Node) -> Any:
    """The padding stays at the end of an axis if the axes before it keep their product, and no row is split."""
    x, sizes = first(node), padded.entries(g, node.inputs[1])
    old = padded.sizes(g, node.inputs[0])
    if not nodes.attribute(node, "allowzero"):
        sizes = [old[at] if size == 0 else size for at, size in enumerate(sizes)]
    counted = [at for at, size in enumerate(sizes) if isinstance(size, Count)]
    require(counted or -1 in sizes)
    axis = counted[0] if counted else sizes.index(-1)
    parts = old[: x.axis], old[x.axis + 1 :], sizes[:axis], sizes[axis + 1 :]
    require(all(isinstance(size, int) and size for part in parts for size in part))
    before, after, new_before, new_after = (math.prod(part) for part in parts)
    if new_after < 0:  # the -1 takes what is left of a row
        require(sizes[axis].key == x.count.key)
        sizes[sizes.index(-1)], new_after = after // -new_after, after
    require(before == new_before and after % new_after == 0)
    count = padded.times(g, x.count, after // new_after)
    return padded.cut(g, g.reshape(x.data, [*sizes[:axis], count.room, *sizes[axis + 1 :]]), axis, count)


@_reads("Slice")
def _slice(g: Builder, node: ir.Node) -> Any:
    source, x = node.inputs[0], padded.of(node.inputs[0])
    given = [nodes.operand(node, at) for at in range(1, 5)]
    starts, stops, axes, steps = ([] if value is None else padded.entries(g, value) for value in given)
    require(starts and all(isinstance(at, int) for at in axes))
    axes = [at % g.rank(padded.whole(source)) for at in axes or range(len(starts))]
    if x and x.axis not in axes and not any(isinstance(size, Count) for size in (*starts, *stops, *steps)):
        return each_row(g, node)
    require(starts == [0] and steps in ([], [1]))
    if x:
        require(axes == [x.axis])
        count = padded.smaller(g, x.count, stops[0])
    else:
        require(isinstance(stops[0], Count))
        count = padded.smaller(g, stops[0], g.size(source, axes[0]))
    return padded.cut(g, padded.resized(g, padded.whole(source), axes[0], count.room), axes[0], count)


@_reads("Concat")
def _concat(g: Builder, node: ir.Node) -> Any:
    axis, known = axis_of(g, node, 0), [padded.of(value) for value in node.inputs]
    require(len(axes := {x.axis for x in known if x}) == 1)
    if axis not in axes:
        require(all(known))
        inputs, count = aligned(g, node.inputs)
        return padded.cut(g, again(g, node, *inputs)[0], axes.pop(), count)
    lengths = [padded.sizes(g, value)[axis] for value in node.inputs]
    count = padded.total(g, lengths)
    valid = [padded.valid(g, n) if isinstance(n, Count) else g.expand(g.constant(True), [n]) for n in lengths]
    at, _ = padded.positions(g, g.Concat(*valid, axis=0), None)
    joined = again(g, node, *map(padded.whole, node.inputs))[0]
    return padded.cut(g, g.Gather(joined, padded.resized(g, at, 0, count.room), axis=axis), axis, count)


@_reads("Pad")
def _pad(g: Builder, node: ir.Node) -> Any:
    x, pads = first(node), nodes.integers(nodes.operand(node, 1)) or []
    require(pads and nodes.operand(node, 3) is None)
    before, after = pads[x.axis], pads[x.axis + g.rank(x.data)]
    if not before and not after:
        return each_row(g, node)
    require(min(before, after) >= 0 and nodes.attribute(node, "mode", "constant") == "constant")
    longer = again(g, node, x.filled(g, nodes.operand(node, 2) or 0))[0]
    return padded.cut(g, longer, x.axis, padded.total(g, [x.count, before + after]))


@_reads("Split")
def _split(g: Builder, node: ir.Node) -> Any:
    x = first(node)
    if len(node.outputs) == 1:
        return padded.cut(g, x.data, x.axis, x.count)
    require(axis_of(g, node, 0) != x.axis)
    return each_row(g, node)


@_reads("Softmax", "LogSoftmax", "LayerNormalization")
def _normalise(g: Builder, node: ir.Node) -> Any:
    axis, rows = axis_of(g, node, -1 if g.opset >= 13 else 1), first(node).axis
    to_the_end = node.op_type == "LayerNormalization" or g.opset < 13
    require(rows < axis if to_the_end else rows != axis)
    return each_row(g, node)


@_reads(*_BY_SAMPLE, "Gemm", "MatMul")
def _by_sample(g: Builder, node: ir.Node) -> Any:
    x = first(node)
    require(len(node.outputs) == 1 and not nodes.attribute(node, "transA"))
    require(x.axis < g.rank(x.data) - 1 and g.rank(node.inputs[1]) == 2 if node.op_type == "MatMul" else x.axis == 0)
    if node.op_type == "Gemm":
        _broadcast_axis(g, node.inputs[::2])
    return each_row(g, node)


@_reads("RoiAlign")
def _regions(g: Builder, node: ir.Node) -> Any:
    planes, *regions = node.inputs
    require(not padded.of(planes) and all(x and x.axis == 0 for x in map(padded.of, regions)))
    regions, count = aligned(g, regions)
    return padded.cut(g, again(g, node, planes, *(Padded(x, 0, count).filled(g, 0) for x in regions))[0], 0, count)


@_reads(*NEUTRAL, "ArgMax", "ArgMin")
def _reduce(g: Builder, node: ir.Node) -> Any:
    x, op = first(node), node.op_type.replace("Arg", "Reduce")
    require(not nodes.attribute(node, "noop_with_empty_axes"))
    axes = _axes(node, g.rank(x.data)) if op == node.op_type else [axis_of(g, node, 0)]
    if axes and x.axis not in axes:
        return each_row(
            g, node, x.axis - (0 if nodes.attribute(node, "keepdims", 1) else sum(a < x.axis for a in axes))
        )
    require(not nodes.attribute(node, "select_last_index"))
    result = again(g, node, x.filled(g, neutral(op, x.data.dtype)))[0]
    if op != "ReduceMean":
        return result
    require(x.data.dtype.is_floating_point())
    return result / g.ReduceMean(g.cast(padded.valid(g, x.count), x.data.dtype), keepdims=0)


@_reads("CumSum")
def _running_sum(g: Builder, node: ir.Node) -> Any:
    x = first(node)
    return padded.cut(g, again(g, node, x.filled(g, 0))[0], x.axis, x.count)


@_reads("TopK")
def _top_k(g: Builder, node: ir.Node) -> Any:
    source, x, axis = node.inputs[0], padded.of(node.inputs[0]), axis_of(g, node, -1)
    data, (k,) = padded.whole(source), padded.entries(g, node.inputs[1])
    if x and x.axis != axis:
        require(not isinstance(k, Count))
        return each_row(g, node)
    require(x and data.dtype.is_floating_point() and nodes.attribute(node, "sorted", 1))
    top = float(np.finfo(data.dtype.numpy()).max)  # so that a real infinity still beats the padding
    worst = -np.inf if nodes.attribute(node, "largest", 1) else np.inf
    ranked, space = g.Where(x.valid(g), g.clamp(data, -top, top), worst), padded.room(k)
    if not (isinstance(space, int) and isinstance(x.count.room, int) and space <= x.count.room):
        spare = [space if at == axis else size for at, size in enumerate(g.sizes(data))]
        ranked = g.Concat(ranked, g.expand(g.constant(worst, data.dtype), spare), axis=axis)
    index = again(g, node, ranked, g.vector([space]))[1]
    index = _ranked(g.Min(index, g.vector([x.count.room - 1])), node, axis)
    results = [g.GatherElements(data, index, axis=axis), index]
    return [padded.cut(g, y, axis, k) for y in results] if isinstance(k, Count) else results
