"""Keeps the steps of `wrap` and the model apart, so that no pass merges a node of one with a node of the other."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.steps.placement import is_step

_BORDER = "Border"


def _is_step(node: ir.Node | None) -> bool:
    return node is not None and is_step(node)


def raise_borders(model: ir.Model) -> None:
    """A float tensor that crosses goes through an operator that no pass knows."""
    for node in list(model.graph):
        for index, value in enumerate(node.inputs):
            if not nodes.is_tensor(value, ir.DataType.FLOAT) or nodes.is_constant(value):
                continue
            if _is_step(node) != _is_step(value.producer()):
                if (border := next((one for one in value.consumers() if one.op_type == _BORDER), None)) is None:
                    border = ir.node(_BORDER, [value], domain="enginesmith", name=f"{value.name}~border")
                    (beyond,) = border.outputs
                    beyond.name, beyond.type, beyond.shape = f"{value.name}~beyond", value.type, value.shape
                    model.graph.insert_before(node, border)
                node.replace_input_with(index, border.outputs[0])


def remove_borders(model: ir.Model) -> None:
    for border in [node for node in model.graph if (node.domain, node.op_type) == ("enginesmith", _BORDER)]:
        border.outputs[0].replace_all_uses_with(border.inputs[0])
        model.graph.remove(border, safe=True)
