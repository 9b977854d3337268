"""Exact forms of the operators that a runtime computes in floats, although it is given integers."""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import Rewrite, rewrite
from enginesmith.compiler.support.ranges import PAST_24, PAST_53, span_of

_SHORT = 1 - 2**-21  # takes off more than the four roundings of a quotient can add


def for_gap(node: ir.Node, when: tuple[str, ...]) -> list[Rewrite]:
    rules = [sum_exactly, extreme_by_index, power_by_products, relu_by_max] if {PAST_24, PAST_53} & set(when) else []
    return [
        rule for rule in rules + [divide_exactly, select_by_products] * (PAST_24 in when) if node.op_type in rule.ops
    ]


@rewrite("Div", "Mod")
def divide_exactly(g: Builder, node: ir.Node) -> Any:
    """Two estimates in float, each short of the truth, leave less than twice the divisor. Nothing overflows."""
    rest, by = node.inputs
    divisor, quotient = g.cast(by, ir.DataType.FLOAT), None
    if not by.dtype.is_signed() or ((span := span_of(by)) and not -(2**31) <= span.ends[0] <= span.ends[1] < 2**31):
        raise Decline("only signed numbers of 32 bits are covered")
    for _ in range(2):
        part = g.cast(g.cast(rest, ir.DataType.FLOAT) / divisor * _SHORT, by.dtype)
        rest, quotient = rest - part * by, part if quotient is None else quotient + part
    too_large = g.LessOrEqual(g.Min(rest, g.Neg(rest)), g.Min(by, g.Neg(by)))  # the lowest integer has no Abs
    last = g.cast(too_large, by.dtype) * g.Sign(rest) * g.Sign(by)
    if node.op_type == "Div":
        return quotient + last
    rest = rest - last * by
    if nodes.attribute(node, "fmod"):
        return rest
    return g.Where(g.Less(g.Sign(rest) * g.Sign(by), 0), rest + by, rest)


@rewrite("ReduceSum")
def sum_exactly(g: Builder, node: ir.Node) -> Any:
    """The last of the running sums, behind a zero that stands for an empty one."""
    x, axes = node.inputs[0], _axes(g, node)
    for axis in axes:
        zero = g.expand(g.constant(0, x.dtype), [1 if at == axis else size for at, size in enumerate(g.sizes(x))])
        x = g.slice(g.CumSum(g.Concat(zero, x, axis=axis), g.constant(axis)), axis, -1)
    return x if nodes.attribute(node, "keepdims", 1) or not axes else g.Squeeze(x, axes=axes)


@rewrite("ReduceMax", "ReduceMin")
def extreme_by_index(g: Builder, node: ir.Node) -> Any:
    x, axes = node.inputs[0], _axes(g, node)
    for axis in axes:
        x = g.GatherElements(x, g.op(node.op_type.replace("Reduce", "Arg"), x, axis=axis), axis=axis)
    return x if nodes.attribute(node, "keepdims", 1) or not axes else g.Squeeze(x, axes=axes)


@rewrite("Pow")
def power_by_products(g: Builder, node: ir.Node) -> Any:
    x, exponent = node.inputs[0], nodes.constant(node.inputs[1])
    if exponent is None or exponent.size != 1 or exponent.ndim > g.rank(x) or exponent.item() not in range(1, 32):
        raise Decline("the exponent is not one constant whole number")
    return functools.reduce(g.Mul, [x] * int(exponent.item()))


@rewrite("Relu")
def relu_by_max(g: Builder, node: ir.Node) -> Any:
    return g.Max(node.inputs[0], 0)


@rewrite("Where")
def select_by_products(g: Builder, node: ir.Node) -> Any:
    condition, chosen, other = node.inputs
    mask = g.cast(condition, chosen.dtype)
    return chosen * mask + other * (1 - mask)


def _axes(g: Builder, node: ir.Node) -> list[int]:
    given, rank = nodes.operand(node, 1), g.rank(node.inputs[0])
    if given is not None and not nodes.is_constant(given):
        raise Decline("its axes are not constant")
    axes = nodes.attribute(node, "axes") or nodes.integers(given)
    return [axis % rank for axis in axes or (() if nodes.attribute(node, "noop_with_empty_axes") else range(rank))]
