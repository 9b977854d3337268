"""Tests for NaN and infinity as comparisons. OpenVINO gets its own wrong once it fuses them with other operators."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.rule import rewrite


@rewrite("IsNaN")
def unequal_to_itself(g: Builder, node: ir.Node) -> Any:
    return g.Not(g.Equal(node.inputs[0], node.inputs[0]))


@rewrite("IsInf")
def equal_to_infinity(g: Builder, node: ir.Node) -> Any:
    x, (positive, negative) = node.inputs[0], (nodes.attribute(node, f"detect_{one}", 1) for one in _SIGNS)
    if positive and negative:
        return g.Equal(g.Abs(x), math.inf)
    return g.Equal(x, math.inf if positive else -math.inf if negative else math.nan)


_SIGNS = ("positive", "negative")
