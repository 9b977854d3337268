"""Runs a finished graph on the CPU as a GPU would compute it. ONNX Runtime hides FP16's overflow and lacks BF16."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.backends import Runner
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.core.errors import brief
from enginesmith.core.precisions import Precision
from enginesmith.core.records import Verdict
from enginesmith.measure.bundle import Bundle
from enginesmith.measure.verify import verify

FLOAT = ir.DataType.FLOAT
_STORED = {one.numpy() for one in (ir.DataType.INT8, ir.DataType.INT4, ir.DataType.FLOAT8E4M3FN)}


def with_rounding(model: ir.Model, narrow: ir.DataType) -> bool:
    """Turn each tensor of the narrow type into an FP32 one that is rounded to it. False if there is none."""
    graph = model.graph
    ports = (value for node in graph if nodes.subgraphs(node) for value in (*node.inputs, *node.outputs))
    if any(nodes.is_tensor(value, narrow) for value in ports):
        return False
    halves = [value for node in graph for value in node.outputs if nodes.is_tensor(value, narrow)]
    if not halves:
        return False
    for value in (*graph.inputs, *graph.initializers.values()):
        if nodes.is_tensor(value, narrow):
            value.type = ir.TensorType(FLOAT)  # a new object, since clones share theirs
            if value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
    for value in halves:
        node, value.type = value.producer(), ir.TensorType(FLOAT)
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", int(FLOAT))
        elif "value" in node.attributes:
            node.attributes["value"] = ir.AttrTensor(
                "value", ir.tensor(node.attributes["value"].value.numpy().astype(np.float32))
            )
        if node.op_type in _EXACT:
            continue
        down = ir.node("Cast", [None], {"to": int(narrow)})
        up = ir.node("Cast", down.outputs, {"to": int(FLOAT)})
        rounded = up.outputs[0]
        rounded.name, rounded.type, value.name = value.name, value.type, f"{value.name}~exact"
        value.replace_all_uses_with(rounded, replace_graph_outputs=True)
        down.replace_input_with(0, value)
        graph.insert_after(node, [down, up])
    return True


# These only move values that are rounded already.
_EXACT = {"Reshape", "Transpose", "Gather", "Slice", "Concat", "Split", "Squeeze", "Unsqueeze", "Expand", "Pad"}
_EXACT |= {"Relu", "MaxPool"}


def _dequantise_weights(model: ir.Model) -> None:
    """Once, where a session that may not optimise would do it on every call."""
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear"]:
        levels, scale, zero = (nodes.constant(nodes.operand(node, index)) for index in range(3))
        if levels is None or levels.dtype not in _STORED or scale is None or scale.ndim == 0:
            continue
        if nodes.operand(node, 2) is not None and (zero is None or zero.astype(np.float32).any()):
            continue
        axis, g = nodes.attribute(node, "axis", 1) % levels.ndim, Builder(model, node)
        if size := nodes.attribute(node, "block_size"):
            spread = scale.take(np.arange(levels.shape[axis]) // size, axis)
        else:
            spread = scale.reshape([-1 if one == axis else 1 for one in range(levels.ndim)])
        g.replace(node, g.constant((levels.astype(np.float32) * spread.astype(np.float32)).astype(scale.dtype)))
    tidying.sweep(model)


def open_model(model: ir.Model, source: Collection[str] = ()) -> Runner:
    """The model is changed, so pass a copy of one that is still needed."""
    _dequantise_weights(model)
    tidying.infer_types(model)
    rounds = with_rounding(model, ir.DataType.FLOAT16) | with_rounding(model, ir.DataType.BFLOAT16)
    with files.temporary(model) as path:
        return onnxruntime.open_graph(path, optimise=not rounds, source=source)


def verify_graph(graph: Path, precision: Precision, bundle: Bundle) -> Verdict:
    try:
        source = bundle.signature.source
        run = onnxruntime.open_graph(graph, source=source) if precision.exact else open_model(files.load(graph), source)
    except Exception as error:
        return Verdict(failure=f"ONNX Runtime cannot load the graph: {brief(error, 300)}")
    verdict = verify(run, bundle, precision)
    verdict.parity.ran_on = "the graph, on ONNX Runtime's CPU provider"
    return verdict
