"""Sequences whose members are known when the graph is built. Their readers take the tensors directly."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import rewrite

_UNKNOWN = "the sequence's length or order is only known at run time"


def _position(value: ir.Value | None, default: int) -> int:
    if value is not None and not nodes.is_constant(value):
        raise Decline(_UNKNOWN)
    return (nodes.integers(value) or [default])[0]


def _piece(g: Builder, split: ir.Node, index: int) -> Any:
    x, axis, lengths = split.inputs[0], nodes.attribute(split, "axis", 0), nodes.operand(split, 1)
    if lengths is None:
        return g.Gather(x, [index] if nodes.attribute(split, "keepdims", 1) else index, axis=axis)
    if g.rank(lengths) == 0 and index >= 0:
        width = (nodes.integers(lengths) or [g.Reshape(lengths, [1])])[0]
        return g.slice(x, axis, width * index, width * (index + 1))
    if g.rank(lengths) == 0 or not isinstance(count := g.size(lengths, 0), int):
        raise Decline(_UNKNOWN)
    widths = g.entries(lengths, count)
    return g.slice(x, axis, sum(widths[: index % count]), sum(widths[: index % count + 1]))


def _members(g: Builder, sequence: ir.Value) -> list[Any]:
    node = sequence.producer()
    op = None if node is None else node.op_type
    if op in ("SequenceConstruct", "SequenceEmpty"):
        return list(node.inputs)
    if op in ("SequenceInsert", "SequenceErase", "Identity"):
        members = _members(g, node.inputs[0])
        if op == "SequenceInsert":
            members.insert(_position(nodes.operand(node, 2), len(members)), node.inputs[1])
        elif op == "SequenceErase":
            del members[_position(nodes.operand(node, 1), -1)]
        return members
    if op == "SplitToSequence":
        lengths, total = nodes.operand(node, 1), g.size(node.inputs[0], nodes.attribute(node, "axis", 0))
        if lengths is not None and g.rank(lengths):
            count = g.size(lengths, 0)
        else:
            count = -(total // -_position(lengths, 1)) if isinstance(total, int) else None
        if isinstance(count, int):
            return [_piece(g, node, index) for index in range(count)]
    raise Decline(_UNKNOWN)


@rewrite("SequenceAt")
def member_itself(g: Builder, node: ir.Node) -> Any:
    index, split = _position(node.inputs[1], 0), nodes.made_by(node.inputs[0], "SplitToSequence")
    return _piece(g, split, index) if split is not None and index >= 0 else _members(g, node.inputs[0])[index]


@rewrite("SequenceLength")
def length_itself(g: Builder, node: ir.Node) -> Any:
    return g.constant(len(_members(g, node.inputs[0])))


@rewrite("ConcatFromSequence")
def concatenate_members(g: Builder, node: ir.Node) -> Any:
    axis, members = nodes.attribute(node, "axis"), _members(g, node.inputs[0])
    if nodes.attribute(node, "new_axis"):
        members = [g.Unsqueeze(member, axes=[axis]) for member in members]
    return g.Concat(*members, axis=axis)
