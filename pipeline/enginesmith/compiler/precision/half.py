"""FP16 and BF16 graphs. Inputs and outputs keep their types, and a cast stands wherever the precision changes."""

from __future__ import annotations

from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx_ir as ir

from enginesmith import backends
from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.support import matrix

HALF, BRAIN, FLOAT = ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT
_ROUNDED = backends.Form("rounded", simulated=True)


def element(form: backends.Form) -> ir.DataType:
    return ir.DataType[form.element]


def candidates(model: ir.Model, form: backends.Form = _ROUNDED) -> list[str]:
    """The FP32 nodes that could run in the narrow type, in order. One graph serves every backend that takes it."""
    tables = [matrix.load(one.name) for one in backends.BUILT_IN.values() if _ROUNDED in one.forms.values()]
    narrow, names = element(form), []
    for node in model.graph:
        schema = nodes.schema_of(node.op_type, nodes.opset(model), node.domain)
        values = [
            value for value in (*node.inputs, *node.outputs) if value is not None and (value.name or value.uses())
        ]
        if schema is None or nodes.subgraphs(node) or not all(nodes.is_tensor(value) for value in values):
            continue
        if node.op_type in ("Shape", "Size", "Cast", "CastLike", "EyeLike", *form.wide):
            continue
        if not _free_inputs(node, schema, narrow):
            continue
        outputs = [nodes.formal(schema.outputs, i) for i, value in enumerate(node.outputs) if value.dtype == FLOAT]
        if all(_takes(schema, formal, narrow) for formal in outputs) and not any(
            (gap := table.gap(node.op_type, frozenset({"input is float16"}))) and gap.when for table in tables
        ):
            names.append(node.name)
    return names


def _takes(schema: object, formal: object, narrow: ir.DataType) -> bool:
    return f"tensor({narrow.name.lower()})" in nodes.allowed_types(schema, formal)


def _free_inputs(node: ir.Node, schema: object, narrow: ir.DataType) -> list[int]:
    """The FP32 inputs that take the node's type. Resize's scales, for one, do not."""
    formals = [nodes.formal(schema.inputs, index) for index in range(len(node.inputs))]  # type: ignore[attr-defined]
    floats = [index for index, value in enumerate(node.inputs) if nodes.is_tensor(value, FLOAT)]
    return [i for i in floats if _takes(schema, formals[i], narrow) and formals[i].name != "roi"]


def _rounded(array: np.ndarray, narrow: ir.DataType) -> np.ndarray:
    if narrow == BRAIN:  # masks hold FP32's lowest value, which would round to infinity
        top = float(ml_dtypes.finfo(narrow.numpy()).max)
        array = np.where(np.isfinite(array), np.clip(array, -top, top), array)
    with np.errstate(over="ignore"):
        return array.astype(narrow.numpy())


def convert(model: ir.Model, chosen: Collection[str], narrow: ir.DataType = HALF) -> None:
    """Run the chosen nodes in the narrow type."""
    graph, halves = model.graph, dict[ir.Value, ir.Value]()

    def half_of(value: ir.Value, before: ir.Node) -> ir.Value:
        if value not in halves:
            g = Builder(model, before)
            known = nodes.constant(value)
            halves[value] = g.cast(value, narrow) if known is None else g.constant(_rounded(known, narrow))
            graph.insert_before(before, g.nodes)
        return halves[value]

    for node in list(graph):
        if node.op_type in ("Shape", "Size") and node.inputs[0] in halves:
            node.replace_input_with(0, halves[node.inputs[0]])
        if node.name not in chosen:
            continue
        for index in _free_inputs(node, nodes.schema_of(node.op_type, nodes.opset(model)), narrow):
            node.replace_input_with(index, half_of(node.inputs[index], node))
        for value in (value for value in node.outputs if nodes.is_tensor(value, FLOAT)):
            # Every reader gets a cast back for now; the narrow ones step round it, and unused casts are swept away.
            back = ir.node(
                "Cast", [None], {"to": int(FLOAT)}, name=f"{value.name}~Cast", metadata_props=dict(node.metadata_props)
            )
            wide = back.outputs[0]
            wide.name, wide.type, wide.shape = value.name, ir.TensorType(FLOAT), value.shape
            value.name, value.type = f"{value.name}~half", ir.TensorType(narrow)
            value.replace_all_uses_with(wide, replace_graph_outputs=True)
            back.replace_input_with(0, value)
            graph.insert_after(node, back)
            halves[wide] = value
    tidying.sweep(model)
