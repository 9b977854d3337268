"""Pad in the modes that copy from the input."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import rewrite


@rewrite("Pad")
def pad_by_gathering(g: Builder, node: ir.Node) -> Any:
    x, mode = node.inputs[0], nodes.attribute(node, "mode", "constant")
    if mode not in ("wrap", "edge"):
        raise Decline("only wrap and edge padding are covered")
    axes = list(range(g.rank(x))) if nodes.operand(node, 3) is None else nodes.integers(node.inputs[3])
    if axes is None:
        raise Decline("its axes are not constant")
    pads = g.entries(node.inputs[1], 2 * len(axes))
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        if not (isinstance(before, int) and before == after == 0):
            size = g.size(node.inputs[0], axis)
            at = g.arange(size + before + after) - before
            # A negative pad crops first, and only what is left wraps round.
            first, cut = (max(-pad, 0) if isinstance(pad, int) else g.Max(0 - pad, 0) for pad in (before, after))
            at = g.Mod(at - first, size - first - cut) + first if mode == "wrap" else g.clamp(at, 0, size - 1)
            x = g.Gather(x, at, axis=axis)
    return x
