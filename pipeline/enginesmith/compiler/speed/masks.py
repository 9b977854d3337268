"""Attention masks that hide nothing, and guards against what cannot happen. Both stop attention from fusing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes

Values = frozenset[Any]
_LARGEST_CONSTANT = 1 << 16
_KEEPING = {"Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Transpose", "Identity", "ReduceMax", "ReduceMin"}
_LOGIC: dict[str, Callable[..., Any]] = {
    "Not": lambda a: not a,
    "And": lambda a, b: a and b,
    "Or": lambda a, b: a or b,
    "Where": lambda condition, a, b: a if condition else b,
}


def apply(model: ir.Model) -> int:
    count, known = 0, dict[ir.Value, Values | None]()

    def possible(value: ir.Value) -> Values | None:
        """The values that a tensor's elements can take, if they are one or two."""
        if value not in known:
            small = nodes.is_constant(value) and ir.convenience.get_const_tensor(value).size <= _LARGEST_CONSTANT
            distinct = np.unique(np.asarray(nodes.constant(value))).tolist() if small else []
            known[value] = frozenset(distinct) if 0 < len(distinct) <= 2 else None
        return known[value] or (frozenset({False, True}) if nodes.is_tensor(value, ir.DataType.BOOL) else None)

    for node in list(model.graph):
        result = node.outputs[0]
        if node.op_type in _KEEPING or node.op_type in _LOGIC or node.op_type == "Cast":
            known[result] = _derived(node, possible)
        same = _passed_through(node, possible)
        if same is not None and not result.is_graph_output():
            result.replace_all_uses_with(same)
            count += 1
    return count


def _derived(node: ir.Node, possible: Callable[[ir.Value], Values | None]) -> Values | None:
    operands = [possible(value) or () for value in (node.inputs if node.op_type in _LOGIC else node.inputs[:1])]
    if node.op_type in _LOGIC:
        found = frozenset(itertools.starmap(_LOGIC[node.op_type], itertools.product(*operands)))
        return found if len(found) <= 2 else None
    return frozenset(operands[0]) if node.op_type != "Cast" or set(operands[0]) <= {0, 1} else None


def _passed_through(node: ir.Node, possible: Callable[[ir.Value], Values | None]) -> ir.Value | None:
    """The input that the node's result always equals."""
    candidates = []
    if node.op_type == "Add":
        candidates = [x for x, other in itertools.permutations(node.inputs) if possible(other) == {0}]
    elif node.op_type == "Where":
        condition, chosen, other = node.inputs
        guard, softmax = nodes.made_by(condition, "IsNaN"), nodes.made_by(other, "Softmax")
        if guard and softmax and guard.inputs[0] is other and _is_finite(softmax.inputs[0], possible):
            return other
        candidates = [x for x, truth in ((chosen, True), (other, False)) if possible(condition) == {truth}]
    return next((value for value in candidates if nodes.same_shape(value, node.outputs[0])), None)


def _is_finite(scores: ir.Value, possible: Callable[[ir.Value], Values | None]) -> bool:
    """The exporter's guard is for a row that a mask has filled with -inf."""
    if add := nodes.made_by(scores, "Add"):
        return all(_is_finite(value, possible) for value in add.inputs)
    if nodes.is_constant(scores):
        return bool(np.isfinite(np.asarray(nodes.constant(scores))).all())
    values = possible(scores)
    return bool(np.isfinite(list(values)).all()) if values else nodes.made_by(scores, "MatMul") is not None
