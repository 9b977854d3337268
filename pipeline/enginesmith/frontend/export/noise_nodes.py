"""The random operators of an ONNX file. With `model.noise` they read an input, as PyTorch's functions do."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import TensorSpec

_COVERED = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"}


def read_input(model: ir.Model, spec: TensorSpec) -> None:
    """Each draw takes the next values of the input, and starts over at its end."""
    tidying.infer_types(model)
    model.graph.inputs.append(pool := ir.val(spec.name, ir.DataType.FLOAT, list(spec.shape)))
    used: Any = 0
    for node in [node for node in model.graph if node.op_type in _COVERED]:
        like = nodes.operand(node, 0)
        with Builder(model, node).arithmetic() as g:
            shape = g.constant(nodes.attribute(node, "shape"), ir.DataType.INT64) if like is None else g.Shape(like)
            stop = g.ReduceProd(shape, keepdims=0) + used
            drawn = g.Reshape(g.Gather(pool, g.Mod(g.Range(used, stop, 1), spec.shape[0])), shape)
            if "Normal" in node.op_type:
                drawn = drawn * nodes.attribute(node, "scale", 1.0) + nodes.attribute(node, "mean", 0.0)
            else:
                low, high = nodes.attribute(node, "low", 0.0), nodes.attribute(node, "high", 1.0)
                drawn = (g.Erf(drawn * 0.5**0.5) * 0.5 + 0.5) * (high - low) + low
            drawn = g.Less(drawn, g.cast(like, ir.DataType.FLOAT)) if node.op_type == "Bernoulli" else drawn
            usual = (like and like.dtype) or ir.DataType.FLOAT
            g.replace(node, g.Cast(drawn, to=int(nodes.attribute(node, "dtype", usual))))
        used = stop
    tidying.sweep(model)


def refuse(model: ir.Model) -> None:
    for node in nodes.walk(model):
        training = node.op_type == "Dropout" and any(nodes.integers(nodes.operand(node, 2)) or ())
        if training or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            covered = node.op_type in _COVERED and node.graph is model.graph
            advice = "set model.noise: true to make" if covered else "make"
            raise EnginesmithError(
                f"{nodes.source_of(node) or f'node {node.name}'}: {node.op_type} is random, and no engine can "
                f"reproduce that. Export in eval mode, or {advice} the random numbers an input"
            )
