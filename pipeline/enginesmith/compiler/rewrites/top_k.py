"""TopK and ArgMax past TensorRT's limits."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import rewrite
from enginesmith.compiler.support.traits import TOP_K_LIMIT

MOST_ROUNDS = 64


@rewrite("ArgMax", "ArgMin")
def vector_as_column(g: Builder, node: ir.Node) -> Any:
    if g.rank(node.inputs[0]) != 1:
        raise Decline("its input is no vector")
    column = g.Unsqueeze(node.inputs[0], axes=[1])
    return g.Squeeze(g.op(node.op_type, column, **nodes.attributes(node) | {"axis": 0}), axes=[-1])


@rewrite("TopK")
def top_k_in_rounds(g: Builder, node: ir.Node) -> Any:
    """Take as many as are allowed, strike them out, and go again."""
    x, count = node.inputs[0], (nodes.integers(node.inputs[1]) or [0])[0]
    if not 0 < count <= MOST_ROUNDS * TOP_K_LIMIT or not x.dtype.is_floating_point():
        raise Decline(f"only floats with a constant K up to {MOST_ROUNDS * TOP_K_LIMIT} are covered")
    axis, largest = nodes.attribute(node, "axis", -1), nodes.attribute(node, "largest", 1)
    top = float(np.finfo(x.dtype.numpy()).max)
    left, rounds = g.clamp(x, -top, top), []  # so that a real infinity still beats one that was struck out
    for start in range(0, count, TOP_K_LIMIT):
        rounds.append(g.TopK(left, [min(TOP_K_LIMIT, count - start)], axis=axis, largest=largest, outputs=2)[1])
        struck = g.Expand(g.constant(-np.inf if largest else np.inf, x.dtype), g.Shape(rounds[-1]))
        left = g.ScatterElements(left, rounds[-1], struck, axis=axis)
    indices = g.Concat(*rounds, axis=axis)
    return g.GatherElements(x, indices, axis=axis), indices
