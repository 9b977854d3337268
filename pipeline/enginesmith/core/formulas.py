"""An axis of an input: a number, a name from `dims`, or arithmetic on names, such as `height/2`.

Division rounds down.
"""

from __future__ import annotations

import ast
import bisect
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from enginesmith.core.targets import Dim

Size = int | str
LONGEST = 100  # characters
_OPERATORS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_DIVISIONS = (ast.Div, ast.FloorDiv)


@functools.cache
def _tree(formula: str) -> ast.expr:
    return ast.Name(formula) if formula.isidentifier() else ast.parse(formula, mode="eval").body


def is_valid(text: str) -> bool:
    def fits(node: ast.expr) -> bool:
        if not isinstance(node, ast.BinOp):
            return isinstance(node, ast.Name) or (isinstance(node, ast.Constant) and type(node.value) is int)
        if isinstance(node.op, _DIVISIONS):
            return fits(node.left) and fits(node.right) and bool(getattr(node.right, "value", 0))
        return type(node.op) in _OPERATORS and fits(node.left) and fits(node.right)

    try:
        return text.isidentifier() or (len(text) <= LONGEST and fits(_tree(text)))
    except (SyntaxError, ValueError):
        return False


def is_derived(size: Size) -> bool:
    return isinstance(size, str) and not size.isidentifier()


def names(*shape: Size) -> list[str]:
    """The names that these sizes use, each once."""
    parts = (node for size in shape if isinstance(size, str) for node in ast.walk(_tree(size)))
    return list(dict.fromkeys(node.id for node in parts if isinstance(node, ast.Name)))


def value(size: Size, point: Mapping[str, Any], divide: Callable[[Any, Any], Any] = operator.floordiv) -> Any:
    def of(node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return _OPERATORS.get(type(node.op), divide)(of(node.left), of(node.right))
        return point[node.id] if isinstance(node, ast.Name) else node.value

    return of(_tree(size)) if isinstance(size, str) else size


def in_graph(size: Size) -> Size:
    """As ONNX's tools read it. A formula gets brackets, so that it can stand inside another."""
    return f"({str(size).replace('//', '/').replace('/', '//')})" if is_derived(size) else size


def ends(size: Size, dims: Mapping[str, Dim]) -> tuple[int, int]:
    """At the smallest and at the largest of `dims`. No size falls when a name grows."""
    low, high = ({name: getattr(dims[name], end) for name in names(size)} for end in ("min", "max"))
    return value(size, low), value(size, high)


def allowed(size: Size, dims: Mapping[str, Dim]) -> Sequence[int]:
    """The values that it takes, in order. Of several names, the first runs and the others stay at `opt`."""
    if not is_derived(size):
        return dims[size].sizes if isinstance(size, str) else [size]
    first, usual = names(size)[0], {name: dim.opt[0] for name, dim in dims.items()}
    return sorted({value(size, usual | {first: one}) for one in dims[first].sizes})


def solve(name: str, dim: Dim, seen: Iterable[tuple[str, int]]) -> int:
    """The value of a name that no axis has by itself, from the lengths of the axes that follow from it alone."""
    candidates = range(0, 2**40, dim.multiple_of)
    for formula, length in seen:

        def key(one: int, formula: str = formula) -> int:
            return int(value(formula, {name: one}))

        start, stop = (find(candidates, length, key=key) for find in (bisect.bisect_left, bisect.bisect_right))
        candidates = candidates[start:stop] or candidates[min(start, len(candidates) - 1) :][:1]
    return max(candidates[0], min(dim.min, candidates[-1]))


def misfit(shapes: Mapping[str, Sequence[Size]], dims: Mapping[str, Dim]) -> tuple[str, str] | None:
    """The first input with a formula that cannot be used, and why."""
    told = {names(size)[0] for shape in shapes.values() for size in shape if len(names(size)) == 1}
    for owner, size in ((owner, size) for owner, shape in shapes.items() for size in shape if is_derived(size)):
        low, high = ends(size, dims)
        usual = {name: dim.opt[0] for name, dim in dims.items()}
        for name in names(size):
            if name not in told:
                return owner, f"the inputs' shapes do not tell '{name}' from the rest of '{size}'; give that one name"
            if value(size, usual | {name: dims[name].min}) > value(size, usual | {name: dims[name].max}):
                return owner, f"'{size}' falls as '{name}' grows; name this size, and write the other as a sum"
        if low < 0 or high < 1:
            return owner, f"'{size}' is {low} at the smallest of `dims`; raise `min`"
    return None
