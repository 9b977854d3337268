"""A padded tensor, its count, and arithmetic on counts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline, Size
from enginesmith.compiler.support import ranges

_T = ir.DataType
_PADDED, ENTRIES = "padded", "entries"
_LONGEST_TABLE = 2**18
ANY_LENGTH = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Count:
    """A length that depends on the data."""

    value: Any
    """One int64, in a vector."""
    room: Size
    """The length with padding. It is at least 1, so row 0 can always be read."""
    key: Any
    """Counts with equal keys are equal, and have the same room."""
    least: int = 0


@dataclass(frozen=True, eq=False)
class Padded:
    """The rows past the count may hold anything."""

    data: Any
    axis: int
    count: Count

    def valid(self, g: Builder) -> Any:
        return g.along(valid(g, self.count), self.axis, g.rank(self.data))

    def filled(self, g: Builder, fill: Any) -> Any:
        if self.data.dtype != _T.BOOL:
            return g.Where(self.valid(g), self.data, fill)
        return g.Or(g.And(valid := self.valid(g), self.data), g.And(g.Not(valid), g.cast(fill, _T.BOOL)))


def of(value: ir.Value | None) -> Any:
    """The `Padded` that a value is cut from, or None."""
    if value is None or _PADDED not in value.meta:
        return None
    return Padded(value.producer().inputs[0], *value.meta[_PADDED])


def _count(g: Builder, value: Any, space: Size, *others: Any) -> Count:
    """A later rewrite may replace the nodes that compute it, but not an Identity."""
    return Count(g.Identity(value), space if isinstance(space, int) else g.Identity(space), *others)


def forget(value: ir.Value) -> None:
    value.meta.pop(_PADDED, None)
    value.meta.pop(ENTRIES, None)


def whole(value: Any) -> Any:
    """A value with its padding, if it has any."""
    return padded.data if (padded := of(value)) else value


def filled(g: Builder, value: Any, fill: Any) -> Any:
    return padded.filled(g, fill) if (padded := of(value)) else value


def cut(g: Builder, data: Any, axis: int, count: Count) -> Any:
    """The true tensor, which remembers the padded one."""
    if isinstance(count.room, int) and count.least == count.room:
        return data
    result = g.slice(data, axis, 0, count.value)
    result.meta[_PADDED] = axis % g.rank(data), count
    return result


def sizes(g: Builder, value: Any) -> list[Any]:
    """As `g.sizes`, with a `Count` for the padded axis."""
    padded = of(value)
    return [padded.count if padded and padded.axis == at else size for at, size in enumerate(g.sizes(whole(value)))]


def entries(g: Builder, value: Any) -> list[Any]:
    """The separate sizes in a vector or a scalar."""
    if ENTRIES in value.meta:
        return list(value.meta[ENTRIES])
    if value.shape is None or not value.shape.is_static() or len(value.shape) > 1:
        raise Decline("the number of sizes is not known")
    return nodes.integers(value) or g.entries(g.Reshape(value, [-1]), math.prod(value.shape))


def number(size: Size | Count) -> Size:
    return size.value if isinstance(size, Count) else size


def room(size: Size | Count) -> Size:
    return size.room if isinstance(size, Count) else size


def rows(g: Builder, length: Size) -> Any:
    """0, 1, 2 and so on. A graph stores each short table once, and no long one."""
    if not isinstance(length, int):
        return g.arange(length)
    if length > _LONGEST_TABLE:
        result = g.Range(0, length, 1)
        result.shape = ir.Shape([length])
        return result
    tables, name = g.model.graph.initializers, f"rows~{length}"
    if name not in tables:
        g.model.graph.register_initializer(ir.val(name, const_value=ir.tensor(np.arange(length), name=name)))
    return tables[name]


def valid(g: Builder, count: Count) -> Any:
    return g.Less(rows(g, count.room), count.value)


def positions(g: Builder, mask: Any, key: Any) -> tuple[Any, Count]:
    """Where a vector of truth values is true, in order and followed by zeros."""
    length, ones = g.size(mask, 0), g.cast(mask, _T.INT64)
    space = length if isinstance(length, int) and length else length + 1
    slots = g.CumSum(ones, 0, exclusive=1)
    slots.meta[ranges.SPAN] = ranges.Span(0, length) if isinstance(length, int) else None
    empty = g.expand(g.constant(0), [space + 1])
    found = g.ScatterElements(empty, g.Where(mask, slots, g.vector([space])), rows(g, length))
    return g.slice(found, 0, 0, -1), _count(g, g.ReduceSum(ones), space, key)


def resized(g: Builder, data: Any, axis: int, space: Size) -> Any:
    """With less padding, or more."""
    length = g.size(data, axis)
    if isinstance(length, int) and isinstance(space, int) and space <= length:
        return data if space == length else g.slice(data, axis, 0, space)
    return g.Gather(data, g.Min(rows(g, space), g.vector([length - 1])), axis=axis)


def with_spare_rows(g: Builder, x: Any, axis: int, number: Size = 1) -> Any:
    """With zeros at its end, which lets row 0 be read even from an empty tensor."""
    spare = g.expand(g.constant(0, x.dtype), [number if at == axis else size for at, size in enumerate(g.sizes(x))])
    return g.Concat(x, spare, axis=axis)


def broadcast(g: Builder, counts: Sequence[Count]) -> Count:
    """The count of a result. As in any broadcast, those of the operands are equal or 1."""

    def both(a: Count, b: Count) -> Count:
        if a.key == b.key:
            return a
        space = max(a.room, b.room) if _fixed(a.room, b.room) else g.Max(g.vector([a.room]), g.vector([b.room]))
        value = g.Where(g.Equal(a.value, 1), b.value, a.value)
        return _count(g, value, space, ("broadcast", a.key, b.key))

    return functools.reduce(both, counts)


def spread(g: Builder, padded: Padded, count: Count) -> Any:
    """An operand with the room of the count that it is broadcast to."""
    if padded.count.key == count.key:
        return padded.data
    last = g.Max(padded.count.value - 1, 0)
    return g.Gather(padded.data, g.Min(rows(g, count.room), last), axis=padded.axis)


def smaller(g: Builder, a: Count, b: Size | Count) -> Count:
    if isinstance(b, int) and b > 0:
        return a if b >= _most(a) else _count(g, g.Min(a.value, b), b, ("min", a.key, b), min(a.least, b))
    if not isinstance(b, Count):
        raise Decline("the other length may be negative")
    if b.key == a.key or b.key[:2] == ("min", a.key):
        return b
    return _count(g, g.Min(a.value, b.value), min(a, b, key=_most).room, ("min", a.key, b.key), min(a.least, b.least))


def times(g: Builder, a: Count, factor: int) -> Count:
    if factor < 1:
        raise Decline("the rows are empty")
    if factor == 1:
        return a
    return _count(g, a.value * factor, a.room * factor, ("times", a.key, factor), a.least * factor)


def total(g: Builder, parts: Sequence[Size | Count]) -> Count:
    rooms = [room(part) for part in parts]
    space = sum(rooms) if _fixed(*rooms) else g.ReduceSum(g.vector(rooms))
    key = ("sum", *(part.key if isinstance(part, Count) else part for part in parts))
    least = sum(p.least if isinstance(p, Count) else p if isinstance(p, int) else 0 for p in parts)
    return _count(g, g.ReduceSum(g.vector([number(part) for part in parts])), space, key, least)


def _most(count: Count) -> int:
    return count.room if isinstance(count.room, int) else ANY_LENGTH


def _fixed(*lengths: Size) -> bool:
    return all(isinstance(length, int) for length in lengths)
