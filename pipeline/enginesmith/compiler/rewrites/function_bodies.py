"""The ONNX standard defines many operators by a body of simpler ones, which serves where one is lacking."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import Rewrite


def for_node(node: ir.Node, model: ir.Model) -> list[Rewrite]:
    schema = nodes.schema_of(node.op_type, nodes.opset(model), node.domain)
    has_body = schema is not None and (schema.has_function or schema.has_context_dependent_function)
    return [Rewrite("standard_definition", (), _expand)] if has_body else []


def _body(node: ir.Node, schema: Any, opset: int) -> ir.Function:
    dependent = schema.has_context_dependent_function
    known = schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    version = max((one for one in known if one <= opset), default=None)
    if version is None:
        raise Decline(f"the standard has no body for it at opset {opset}")
    if dependent:
        protos = (onnx.TypeProto() if x is None else ir.serde.serialize_value(x).type for x in node.inputs)
        types = [proto.SerializeToString() for proto in protos]
        proto = ir.serde.serialize_node(node).SerializeToString()
        content = schema.get_context_dependent_function_with_opset_version(version, proto, types)
    else:
        content = schema.get_function_with_opset_version(version)
    return ir.serde.deserialize_function(onnx.FunctionProto.FromString(content))


def _expand(g: Builder, node: ir.Node) -> Any:
    schema = nodes.schema_of(node.op_type, g.opset)
    body = _body(node, schema, g.opset)
    defaults = {name: one.default_value for name, one in schema.attributes.items() if one.default_value.type}
    given = {name: onnx.helper.get_attribute_value(value) for name, value in defaults.items()} | nodes.attributes(node)
    values: dict[Any, Any] = dict(zip(body.inputs, node.inputs))
    for step in body:
        if nodes.subgraphs(step):
            raise Decline("its definition in the standard has branches")
        raw = {name: given.get(a.ref_attr_name) if a.is_ref() else a.value for name, a in step.attributes.items()}
        settings: dict[str, Any] = {name: x.decode() if isinstance(x, bytes) else x for name, x in raw.items()}
        operands: list[Any] = [values.get(value) for value in step.inputs]
        if step.op_type == "Constant":
            (value,) = settings.values()
            results = g.constant(value.numpy() if hasattr(value, "numpy") else value)
        elif step.op_type == "CastLike" and operands[1].dtype is not None:
            results = g.cast(operands[0], operands[1].dtype)
        else:
            results = g.op(step.op_type, *operands, outputs=len(step.outputs), **settings)
        values.update(zip(step.outputs, results if len(step.outputs) > 1 else [results]))
    return [values.get(value) for value in body.outputs]
