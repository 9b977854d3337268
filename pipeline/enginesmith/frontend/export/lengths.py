"""What follows for a graph from the lengths that its tensors can take."""

from __future__ import annotations

import re
from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.support import ranges
from enginesmith.core.records import Signature
from enginesmith.core.samples import corner


def fix(model: ir.Model, signature: Signature) -> bool:
    """A length that the data cannot raise above its least, as `bincount`'s where the labels' `range` is known."""
    raised = [
        node
        for node in model.graph
        if node.op_type == "Max" and nodes.sizes(node.outputs[0]) == [] and any(map(nodes.is_constant, node.inputs))
        if nodes.is_tensor(node.outputs[0], ir.DataType.INT64) and _is_only_a_length(node.outputs[0])
    ]
    if raised:
        ranges.note_ranges(model, signature)
    ends = {node: span.ends for node in raised if (span := ranges.span_of(node.outputs[0]))}
    fixed = {node: low for node, (low, high) in ends.items() if low == high}
    for node, length in fixed.items():
        g = Builder(model, node)
        g.replace(node, g.constant(int(length)))
    return bool(fixed)


def _is_only_a_length(value: ir.Value) -> bool:
    """So that a value outside `range` ends in a runtime's error, and never in another answer."""

    def reads_as_length(node: ir.Node, index: int) -> bool:
        if (node.op_type, index) in (("Expand", 1), ("ConstantOfShape", 0), ("Reshape", 1)):
            return True
        carries = node.op_type in ("Reshape", "Gather", "Cast", "Unsqueeze", "Concat")
        return carries and _is_only_a_length(node.outputs[0])

    return not value.is_graph_output() and all(reads_as_length(*use) for use in value.uses())


def pad_empty_products(model: ir.Model, signature: Signature) -> bool:
    """A sum of no terms is zero, but OpenVINO leaves such a product's memory as it was. So it gets one term of zero."""
    smallest, acted = corner(signature.dims, "min"), False

    def may_be_zero(size: Any) -> bool:
        if isinstance(size, int) or not size.value:
            return False
        if re.fullmatch(r"u\d+", size.value):  # the exporter's name for a size that the data decides
            return True
        try:
            return 0 in smallest.values() and size.evaluate(smallest) == 0
        except ValueError:  # a name that is no formula
            return False

    for node in [node for node in model.graph if node.op_type in ("MatMul", "Gemm")]:
        if any(value.shape is None for value in node.inputs[:2]):
            continue
        turned = nodes.attribute(node, "transA"), nodes.attribute(node, "transB") or len(node.inputs[1].shape) == 1
        axes = -2 if turned[0] else -1, -1 if turned[1] else -2
        if any(may_be_zero(value.shape[axis]) for value, axis in zip(node.inputs, axes)):
            g = Builder(model, node)
            for index, (value, axis) in enumerate(zip(node.inputs, axes)):
                sizes = g.sizes(value)
                sizes[axis] = 1
                node.replace_input_with(index, g.Concat(value, g.expand(g.constant(0, value.dtype), sizes), axis=axis))
            model.graph.insert_before(node, g.nodes)
            acted = True
    return acted
