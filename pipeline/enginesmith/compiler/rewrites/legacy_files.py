"""Files from old exporters: invalid nodes, old opsets and local functions."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import rewrite
from enginesmith.compiler.support.traits import fault
from enginesmith.core.errors import EnginesmithError, brief

OLDEST_OPSET = 17  # that rewrites and INT8 graphs are written for


@rewrite()
def mend(g: Builder, node: ir.Node) -> Any:
    """Move an attribute to the input that replaced it, and cast operands to the first one's type."""
    schema, attributes, operands = nodes.schema_of(node.op_type, g.opset), nodes.attributes(node), list(node.inputs)
    positions = {parameter.name.lower(): index for index, parameter in enumerate(schema.inputs)}
    for name in attributes.keys() - schema.attributes.keys():
        if name not in positions:
            raise Decline(f"opset {g.opset} has no input in place of '{name}'")
        operands += [None] * (positions[name] + 1 - len(operands))
        value = attributes.pop(name)
        operands[positions[name]] = [value] if name == "k" else value
    bound: dict[str, ir.DataType] = {}
    for index, value in enumerate(operands):
        if isinstance(value, ir.Value) and nodes.is_tensor(value):
            operands[index] = g.cast(value, bound.setdefault(nodes.formal(schema.inputs, index).type_str, value.dtype))
    return g.op(node.op_type, *operands, outputs=len(node.outputs), **attributes)


def flatten(model: ir.Model) -> None:
    """Inline functions and give every value a type, so that each node can be judged by itself."""
    if model.functions:
        common.InlinePass()(model)
    if any(value.is_initializer() for value in model.graph.inputs):
        common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 8)
    common.TopologicalSortPass()(model)
    tidying.infer_types(model)


def modernise(model: ir.Model) -> list[str]:
    """Make the model valid and recent enough to rewrite. Gives what was invalid."""
    flatten(model)
    mended = []
    for node in list(nodes.walk(model)):
        if broken := fault(node, nodes.opset(model)):
            mended.append(f"{node.op_type} node '{node.name}' {broken}")
            try:
                g = Builder(model, node)
                g.replace(node, mend.lower(g, node))
            except Decline as error:
                raise EnginesmithError(f"{mended[-1]}, and {error}; export the model again") from error
    raise_opset(model)
    return mended


def raise_opset(model: ir.Model, least: int = OLDEST_OPSET) -> None:
    if nodes.opset(model) >= least:
        return
    from onnxscript import version_converter

    old, new = nodes.opset(model), max(least, 20)
    try:
        version_converter.convert_version(model, new, fallback=True)
    except Exception as error:
        raise EnginesmithError(
            f"opset {old} cannot be converted to {new} ({brief(error)}); export the model again"
        ) from error
    model.ir_version = max(model.ir_version, 10 if new > 20 else 9)  # where INT4 and FP8 came in
    tidying.infer_types(model)
