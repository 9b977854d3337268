"""How large integers can get, by interval arithmetic from the inputs' ranges, the constants and the sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.core.records import Signature
from enginesmith.core.samples import corner

SPAN = "span"
PAST_24, PAST_31, PAST_53 = (f"integers past 2^{bits}" for bits in (24, 31, 53))
LIMITS = {PAST_24: 2**24, PAST_31: 2**31 - 1, PAST_53: 2**53}  # what float32, int32 and float64 hold exactly
_ENDLESS = 2**62  # a constant from here on stands for infinity

# These give some of the values of the operands at these positions (None: of all).
_PICKS: dict[str, Sequence[int] | None] = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"), (0,)),
    **dict.fromkeys(("Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress", "ReverseSequence"), (0,)),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceMean", "TopK", "Unique", "MaxPool", "Trilu"), (0,)),
    **dict.fromkeys(("ScatterND", "ScatterElements", "Pad"), (0, 2)),
    "Where": (1, 2),
    "Concat": None,
}
_ACCUMULATES = {"ReduceSum", "ReduceL1", "ReduceProd", "CumSum", "MatMul"}
_COMPARES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Clip", "ArgMax", "ArgMin"}
# The low 32 bits of their results follow from the low 32 bits of their operands.
_WRAPS = {"Add", "Sub", "Mul", "Neg", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}


@dataclass(frozen=True)
class Span:
    low: Any = math.inf
    high: Any = -math.inf
    marks: frozenset[Any] = frozenset()
    """Lone constants among the values, such as a mask's fill. They count only where they are computed with."""
    of_sizes: bool = False
    """Whether it follows from sizes and constants alone."""

    @property
    def ends(self) -> tuple[Any, Any]:
        return min([self.low, *self.marks]), max([self.high, *self.marks])


def note_ranges(model: ir.Model, signature: Signature) -> None:
    """Give each value its span, or None where nothing is known."""
    given = {spec.name: spec.range for spec in signature.inputs}
    for value in model.graph.inputs:
        bounds = given.get(value.name) or ((0, 255) if nodes.is_tensor(value, ir.DataType.UINT8) else None)
        value.meta[SPAN] = _fitted(Span(*bounds), value) if bounds and nodes.is_tensor(value) else None

    points = [corner(signature.dims, "min"), corner(signature.dims, "max")]

    @functools.cache
    def extent(size: Any) -> tuple[int, int] | None:
        if isinstance(size, int):
            return size, size
        if not signature.dims or not size.value:
            return None
        try:
            ends = [point.get(size.value) or size.evaluate(point) for point in points]
        except ValueError:  # a name that is no formula
            return None
        return (min(ends), max(ends)) if all(isinstance(end, int) for end in ends) else None

    for node in nodes.walk(model):
        if node.op_type != "Constant":
            for index, value in enumerate(node.outputs):
                value.meta[SPAN] = _fitted(_result(node, index, extent), value) if nodes.is_tensor(value) else None


def span_of(value: ir.Value | None) -> Span | None:
    if value is None:
        return None
    if SPAN not in value.meta and nodes.is_constant(value):
        tensor = ir.convenience.get_const_tensor(value)
        small = tensor.dtype.is_floating_point() and tensor.size <= 64
        array = tensor.numpy() if tensor.size and (small or tensor.dtype.is_integer()) else np.array(np.nan)
        value.meta[SPAN] = _of_constant(array) if np.isfinite(array).all() else None
    return value.meta.get(SPAN)


def largest(node: ir.Node) -> int:
    """The furthest from zero that an integer of this node is known to get. Sizes and sentinels are left out."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.meta.get(SPAN)]
    if not values or node.op_type in ("Shape", "Size"):
        return 0
    picks = node.op_type in _PICKS or node.op_type in _COMPARES or node.op_type == "Cast"
    wraps = node.op_type in _WRAPS and all(_fits_32_bits(span_of(x)) for x in node.inputs if nodes.is_constant(x))
    found = [0]
    for value in values:
        if not _is_wide(value) or nodes.is_constant(value) or not (span := span_of(value)) or span.of_sizes:
            continue
        low, high = (span.low, span.high) if picks else span.ends
        if low <= high:
            reach = max(high, -low - 1)
            cut = wraps or (node.op_type == "Cast" and value is node.inputs[0])
            read_low = cut and reach >= 2**31 and _low_bits_suffice(value)
            found.append(2**31 - 1 if read_low else reach)
    return int(max(found))


def conditions(node: ir.Node) -> frozenset[str]:
    reach = largest(node)
    found = frozenset(name for name, limit in LIMITS.items() if reach > limit)
    # A Where only picks, unless a runtime joins it to the logical operator before it and computes both in floats.
    picks = node.op_type == "Where" and not nodes.made_by(node.inputs[0], "And", "Or", "Xor", "Not")
    return found - {PAST_24} if picks else found


def _is_wide(value: Any) -> bool:
    return nodes.is_tensor(value) and value.dtype.is_integer() and value.dtype.bitwidth >= 32


def _fits_32_bits(span: Span | None) -> bool:
    return span is None or (span.ends[0] >= -(2**31) and span.ends[1] < 2**31)


def _low_bits_suffice(value: ir.Value) -> bool:
    """Whether a mask or a cast cuts every use down to 32 bits, as in a hash, so that wrapping round does no harm."""
    pending, seen = [value], set[ir.Node]()
    while pending:
        if (current := pending.pop()).is_graph_output():
            return False
        for reader in set(current.consumers()) - seen:
            seen.add(reader)
            if reader.op_type in _WRAPS:
                pending += [] if _fits_32_bits(span_of(reader.outputs[0])) else reader.outputs
            elif reader.op_type != "Cast" or not nodes.is_tensor(reader.outputs[0], ir.DataType.INT32):
                return False
    return True


def _of_constant(array: np.ndarray) -> Span:
    low, high = array.min().item(), array.max().item()
    rest = array[(array != low) & (array != high)]
    marks = frozenset(end for end in (low, high) if not rest.size or abs(end) >= _ENDLESS)
    if not rest.size and (low == high or 0 in marks):
        return Span(marks=marks, of_sizes=True)
    kept = [end for end in (low, high) if abs(end) < _ENDLESS]
    kept += [rest.min().item(), rest.max().item()] if rest.size else []
    return Span(min(kept, default=math.inf), max(kept, default=-math.inf), marks - set(kept), True)


def _fitted(span: Span | None, value: ir.Value) -> Span | None:
    if value.dtype == ir.DataType.BOOL:
        return Span(0, 1)
    if span is None or not value.dtype.is_integer():
        return span if span and max(map(abs, span.ends)) < 1e30 else None
    least, most = value.dtype.min, value.dtype.max
    if span.low < least or span.high > most:  # it wraps round
        return Span(least, most, of_sizes=span.of_sizes)
    low, high = (int(end) if math.isfinite(end) else end for end in (span.low, span.high))
    return Span(low, high, frozenset(map(int, span.marks)), span.of_sizes)


def _joined(spans: Sequence[Span]) -> Span:
    marks = frozenset().union(*(span.marks for span in spans))
    return Span(min(span.low for span in spans), max(span.high for span in spans), marks)


def _result(node: ir.Node, index: int, extent: Callable[[Any], tuple[int, int] | None]) -> Span | None:
    op, first = node.op_type, nodes.operand(node, 0)
    axes: Any

    def count(axes: Any = None, of: Any = first) -> tuple[int, int] | None:
        """How many elements lie along these axes."""
        if of.shape is None or any(not -len(of.shape) <= axis < len(of.shape) for axis in axes or ()):
            return None
        sizes: list[Any] = [extent(size) for size in (of.shape if axes is None else [of.shape[at] for at in axes])]
        return None if None in sizes else (math.prod(n for n, _ in sizes), math.prod(n for _, n in sizes))

    if node.domain or first is None:
        return None
    if op in ("Shape", "Size") or (op == "Gather" and nodes.made_by(first, "Shape")):
        shape = first.producer() if op == "Gather" else node
        every = list(range(len(shape.inputs[0].shape or ())))
        axes = every[nodes.attribute(shape, "start") : nodes.attribute(shape, "end")]
        if op == "Gather":
            axes = [axes[at] for at in nodes.integers(node.inputs[1]) or () if -len(axes) <= at < len(axes)]
        sizes = count(axes, shape.inputs[0]) if op == "Size" or len(axes) == 1 else None
        return sizes and Span(*sizes, of_sizes=True)
    if op in ("ArgMax", "ArgMin") or (op == "TopK" and index):
        sizes = count([nodes.attribute(node, "axis", -1 if op == "TopK" else 0)])
        return sizes and Span(0, sizes[1] - 1)
    if op == "ConstantOfShape":
        fill = nodes.attribute(node, "value")
        array = np.zeros(1) if fill is None else fill.numpy()
        return replace(_of_constant(array), of_sizes=False) if array.dtype.kind in "iu" else None
    if index and op != "Split":
        return None
    if op in _PICKS:
        operands = [nodes.operand(node, at) for at in _PICKS[op] or range(len(node.inputs))]
    elif op in _RULES or op in _ACCUMULATES or op in ("Cast", "Min", "Max", "Clip"):
        operands = list(node.inputs[:1] if op.startswith(("Reduce", "Cum")) else node.inputs)
    else:
        return None
    if any(span_of(value) is None for value in sorted(filter(None, operands), key=nodes.is_constant)):
        return None  # constants came last, so weights are seldom read
    spans: list[Any] = [span_of(value) for value in operands if value is not None]
    of_sizes = all(span.of_sizes for span in spans) and op != "Range"
    if op in _PICKS:
        if nodes.attribute(node, "reduction", "none") in ("add", "mul") or (of_sizes and op == "Concat"):
            return None
        zero = [Span(marks=frozenset([0]))] if op in ("Pad", "Trilu") else []
        by_data = op.startswith("Gather") and not nodes.is_constant(node.inputs[1])
        alone = all(nodes.sizes(value) in ([], [1]) for value in node.outputs) and op != "Where"
        return replace(_joined(spans + zero), of_sizes=of_sizes and alone and not by_data)
    if op == "Cast":
        return spans[0]
    ends = [span.ends for span in spans]
    if op in ("Min", "Max", "Clip"):
        choices = [max, min] if op == "Clip" else [min if op == "Min" else max] * len(operands)
        low, high = ends[0]
        for choose, value in zip(choices, operands[1:]):
            if bound := span_of(value):
                low, high = choose(low, bound.ends[0]), choose(high, bound.ends[1])
        rest = _joined(spans)
        return Span(max(low, rest.low), min(high, rest.high), frozenset((low, high)), of_sizes)
    if any(abs(mark) >= _ENDLESS for span in spans for mark in span.marks) and op not in ("Mul", "Mod", *_BITS):
        return None
    bounds: Any
    if op in _RULES:
        bounds = _RULES[op](node, *ends)
    elif not _is_wide(node.outputs[0]):
        return None
    else:
        axes = [-1] if op == "MatMul" else nodes.attribute(node, "axes") or nodes.integers(nodes.operand(node, 1))
        if (axes is None and nodes.operand(node, 1) is not None) or (terms := count(axes or None)) is None:
            return None
        each = _corners(operator.mul, *ends) if op == "MatMul" else _absolute(ends[0]) if op == "ReduceL1" else ends[0]
        if op == "ReduceProd":
            bounds = None if of_sizes else _power(node, each, terms)
        else:
            bounds = _corners(operator.mul, each, (0, terms[1]) if op == "CumSum" else terms)
    return bounds and Span(bounds[0], bounds[1], of_sizes=of_sizes)


Ends = tuple[Any, Any]


def _corners(function: Callable[[Any, Any], Any], a: Ends, b: Ends) -> Ends:
    results = [function(x, y) for x in a for y in b]
    return min(results), max(results)


def _absolute(a: Ends) -> Ends:
    return max(a[0], -a[1], 0), max(a[1], -a[0])


def _quotient(node: ir.Node, a: Ends, b: Ends) -> Ends | None:
    if not node.outputs[0].dtype.is_integer():
        return _corners(operator.truediv, a, b) if b[0] == b[1] != 0 else None
    divisors = [by for by in (*b, -1, 1) if by and b[0] <= by <= b[1]]
    results = [abs(x) // abs(by) * (1 if (x < 0) == (by < 0) else -1) for x in a for by in divisors]
    return (min(results), max(results)) if results else None


def _remainder(node: ir.Node, a: Ends, b: Ends) -> Ends:
    top = _absolute(b)[1] - node.outputs[0].dtype.is_integer()
    if nodes.attribute(node, "fmod") or min(a[0], b[0]) >= 0:
        return max(min(a[0], 0), -top), min(max(a[1], 0), top)
    return -top * (b[0] < 0), top * (b[1] > 0)


def _power(node: ir.Node, a: Ends, b: Ends) -> Ends | None:
    if not node.outputs[0].dtype.is_integer() and (b[0] < 0 or b[1] > 8):
        return None
    top = max(math.ceil(_absolute(a)[1]), 1) ** min(max(math.ceil(b[1]), 0), 64)
    return -top * (a[0] < 0 and not (b[0] == b[1] and b[0] % 2 == 0)), top


def _bits(node: ir.Node, a: Ends, b: Ends) -> Ends:
    if node.op_type == "BitwiseAnd" and (masks := [high for low, high in (a, b) if low >= 0]):
        return 0, min(masks)
    top = 1 << max(a[1], b[1], ~a[0], ~b[0]).bit_length()
    return -top * (min(a[0], b[0]) < 0), top - 1


def _shifted(node: ir.Node, a: Ends, b: Ends) -> Ends:
    shift = operator.lshift if nodes.attribute(node, "direction") == "LEFT" else operator.rshift
    return _corners(shift, a, (min(max(b[0], 0), 64), min(max(b[1], 0), 64)))


_BITS = ("BitwiseAnd", "BitwiseOr", "BitwiseXor")
_RULES: dict[str, Callable[..., Ends | None]] = {
    "Add": lambda _, a, b: _corners(operator.add, a, b),
    "Sub": lambda _, a, b: _corners(operator.sub, a, b),
    "Mul": lambda _, a, b: _corners(operator.mul, a, b),
    "Div": _quotient,
    "Mod": _remainder,
    "Pow": _power,
    "Neg": lambda _, a: (-a[1], -a[0]),
    "Abs": lambda _, a: _absolute(a),
    "Sign": lambda _, a: (-(a[0] < 0), int(a[1] > 0)),
    "Relu": lambda _, a: (max(a[0], 0), max(a[1], 0)),
    "Range": lambda _, start, limit, step: (min(start[0], limit[0] + 1), max(start[1], limit[1] - 1)),
    "BitwiseNot": lambda _, a: (~a[1], ~a[0]),
    "BitShift": _shifted,
    **dict.fromkeys(_BITS, _bits),
    **dict.fromkeys(("Floor", "Ceil", "Round"), lambda _, a: (math.floor(a[0]), math.ceil(a[1]))),
}
