"""The embedding tables that an ONNX file's inputs index."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes

_COPIES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather"}


def rows_indexed(model: ir.Model) -> dict[str, int]:
    """For each integer input that the graph looks up unchanged: the rows of its smallest table."""
    origins = {value: value.name for value in model.graph.inputs if nodes.is_tensor(value) and value.dtype.is_integer()}
    rows: dict[str, int] = {}
    for node in nodes.walk(model):
        first, indices = nodes.operand(node, 0), nodes.operand(node, 1)
        if node.op_type == "Gather" and indices in origins:
            converter = nodes.made_by(first, "DequantizeLinear", "Cast", "Identity")
            table = first if converter is None else converter.inputs[0]
            if (tensor := ir.convenience.get_const_tensor(table)) is not None:
                name, count = origins[indices], tensor.shape[nodes.attribute(node, "axis", 0)]
                rows[name] = min(count, rows.get(name, count))
        elif node.op_type in _COPIES and first in origins:
            origins |= dict.fromkeys(node.outputs, origins[first])
    return rows
