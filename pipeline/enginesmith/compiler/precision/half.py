"""FP16 graphs. Inputs and outputs keep their types, and a cast stands wherever the precision changes."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from enginesmith import backends
from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.support import matrix

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def candidates(model: ir.Model) -> list[str]:
    """The FP32 nodes that could run in FP16, in order. One graph serves every backend that takes this form."""
    rounded = backends.Form("rounded", simulated=True)
    tables, names = [matrix.load(one.name) for one in backends.BUILT_IN.values() if rounded in one.forms.values()], []
    for node in model.graph:
        schema = nodes.schema_of(node.op_type, nodes.opset(model), node.domain)
        values = [
            value for value in (*node.inputs, *node.outputs) if value is not None and (value.name or value.uses())
        ]
        if schema is None or nodes.subgraphs(node) or not all(nodes.is_tensor(value) for value in values):
            continue
        if node.op_type in ("Shape", "Size", "Cast", "CastLike", "EyeLike") or not _free_inputs(node, schema):
            continue
        outputs = [nodes.formal(schema.outputs, i) for i, value in enumerate(node.outputs) if value.dtype == FLOAT]
        if all("tensor(float16)" in nodes.allowed_types(schema, formal) for formal in outputs) and not any(
            (gap := table.gap(node.op_type, frozenset({"input is float16"}))) and gap.when for table in tables
        ):
            names.append(node.name)
    return names


def _free_inputs(node: ir.Node, schema: object) -> list[int]:
    """The FP32 inputs that take the node's type. Resize's scales, for one, do not."""
    formals = [nodes.formal(schema.inputs, index) for index in range(len(node.inputs))]  # type: ignore[attr-defined]
    floats = [index for index, value in enumerate(node.inputs) if nodes.is_tensor(value, FLOAT)]
    return [
        i for i in floats if "tensor(float16)" in nodes.allowed_types(schema, formals[i]) and formals[i].name != "roi"
    ]


def convert(model: ir.Model, chosen: Collection[str]) -> None:
    """Run the chosen nodes in FP16."""
    graph, halves = model.graph, dict[ir.Value, ir.Value]()

    def half_of(value: ir.Value, before: ir.Node) -> ir.Value:
        if value not in halves:
            g = Builder(model, before)
            known = nodes.constant(value)
            with np.errstate(over="ignore"):
                halves[value] = g.cast(value, HALF) if known is None else g.constant(known.astype(np.float16))
            graph.insert_before(before, g.nodes)
        return halves[value]

    for node in list(graph):
        if node.op_type in ("Shape", "Size") and node.inputs[0] in halves:
            node.replace_input_with(0, halves[node.inputs[0]])
        if node.name not in chosen:
            continue
        for index in _free_inputs(node, nodes.schema_of(node.op_type, nodes.opset(model))):
            node.replace_input_with(index, half_of(node.inputs[index], node))
        for value in (value for value in node.outputs if nodes.is_tensor(value, FLOAT)):
            # Every reader gets a cast back for now; those in FP16 step round it, and unused casts are swept away.
            back = ir.node(
                "Cast", [None], {"to": int(FLOAT)}, name=f"{value.name}~Cast", metadata_props=dict(node.metadata_props)
            )
            wide = back.outputs[0]
            wide.name, wide.type, wide.shape = value.name, ir.TensorType(FLOAT), value.shape
            value.name, value.type = f"{value.name}~half", ir.TensorType(HALF)
            value.replace_all_uses_with(wide, replace_graph_outputs=True)
            back.replace_input_with(0, value)
            graph.insert_after(node, back)
            halves[wide] = value
    tidying.sweep(model)
