"""Determinants of small matrices, and products that a backend takes only in another form."""

from __future__ import annotations

import string
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import rewrite

LARGEST = 32


@rewrite("Det")
def determinant_by_elimination(g: Builder, node: ir.Node) -> Any:
    """Gaussian elimination with partial pivoting, unrolled."""
    table = node.inputs[0]
    order = g.size(table, -1)
    if not isinstance(order, int) or order > LARGEST:
        raise Decline(f"only fixed sizes up to {LARGEST} are covered")
    rows, result = g.constant(np.arange(order)[:, None]), g.constant(1, table.dtype)
    for step in range(order):
        size = g.Where(g.Less(rows, step), -1, g.Abs(g.slice(table, -1, step, step + 1)))
        best = g.ArgMax(size, axis=-2)
        chosen = g.Equal(rows, best)
        pivot_row = g.ReduceSum(g.Where(chosen, table, 0), axes=[-2])
        table = g.Where(chosen, g.slice(table, -2, step, step + 1), table)
        pivot = g.slice(pivot_row, -1, step, step + 1)
        result = result * g.Where(g.Equal(best, step), pivot, -pivot)
        table = table - g.slice(table, -1, step, step + 1) * (pivot_row / g.Where(g.Equal(pivot, 0), 1, pivot))
    return g.Squeeze(result, axes=[-2, -1])


@rewrite("Einsum")
def einsum_in_lower_case(g: Builder, node: ir.Node) -> Any:
    """The letters keep their order, which decides the result's axes when the equation has no arrow."""
    equation = nodes.attribute(node, "equation")
    letters = sorted(set(filter(str.isalpha, equation)))
    if equation == equation.lower() or len(letters) > len(string.ascii_lowercase):
        raise Decline("only equations with upper-case letters, and up to 26 in all, are covered")
    return g.Einsum(*node.inputs, equation=equation.translate(dict(zip(map(ord, letters), string.ascii_lowercase))))


@rewrite("MatMul")
def vector_as_row(g: Builder, node: ir.Node) -> Any:
    if g.rank(node.inputs[0]) != 1 or g.rank(node.inputs[1]) < 2:
        raise Decline("its first operand is no vector")
    return g.Squeeze(g.MatMul(g.Unsqueeze(node.inputs[0], axes=[0]), node.inputs[1]), axes=[-2])
