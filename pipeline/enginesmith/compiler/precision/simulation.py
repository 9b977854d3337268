"""Runs a finished graph on the CPU as the device would compute it. ONNX Runtime by itself hides FP16's overflow."""

from __future__ import annotations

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

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def with_rounding(model: ir.Model) -> bool:
    """Turn each FP16 tensor into an FP32 one that is rounded to FP16. False if there is none."""
    tidying.infer_types(model)
    graph = model.graph
    ports = (value for node in graph if nodes.subgraphs(node) for value in (*node.inputs, *node.outputs))
    if any(nodes.is_tensor(value, HALF) for value in ports):
        return False
    halves = [value for node in graph for value in node.outputs if nodes.is_tensor(value, HALF)]
    if not halves:
        return False
    for value in (*graph.inputs, *graph.initializers.values()):
        if nodes.is_tensor(value, HALF):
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
        down = ir.node("Cast", [None], {"to": int(HALF)})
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
        if levels is None or levels.dtype != np.int8 or scale is None or scale.ndim != 1 or zero is None or zero.any():
            continue
        shape = [-1 if axis == nodes.attribute(node, "axis", 1) % levels.ndim else 1 for axis in range(levels.ndim)]
        g = Builder(model, node)
        g.replace(node, g.constant((levels * scale.reshape(shape).astype(np.float32)).astype(scale.dtype)))
    tidying.sweep(model)


def open_model(model: ir.Model) -> Runner:
    """The model is changed, so pass a copy of one that is still needed."""
    _dequantise_weights(model)
    rounds = with_rounding(model)
    with files.temporary(model) as path:
        return onnxruntime.open_graph(path, optimise=not rounds)


def verify_graph(graph: Path, precision: Precision, bundle: Bundle) -> Verdict:
    try:
        run = onnxruntime.open_graph(graph) if precision.exact else open_model(files.load(graph))
    except Exception as error:
        return Verdict(failure=f"ONNX Runtime cannot load the graph: {brief(error, 300)}")
    verdict = verify(run, bundle, precision)
    verdict.parity.ran_on = "the graph, on ONNX Runtime's CPU provider"
    return verdict
