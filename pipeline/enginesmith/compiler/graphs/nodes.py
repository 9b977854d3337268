"""Questions about nodes and values."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from enginesmith.core.errors import listing, location
from enginesmith.core.usercode import line_in_trace

SOURCE, MODULE = "enginesmith.source", "enginesmith.module"
JOINED = "enginesmith.joined"  # the modules, one to a line, of a node that does the work of several


def walk(model: ir.Model) -> Iterator[ir.Node]:
    """Every node, those of subgraphs included."""
    return iter(ir.traversal.RecursiveGraphIterator(model.graph))


def opset(model: ir.Model) -> int:
    return int(model.opset_imports.get("", model.opset_imports.get("ai.onnx", 20)))


@functools.cache
def schema_of(op: str, version: int, domain: str = "") -> Any:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except onnx.defs.SchemaError:
        return None


def formal(parameters: Any, index: int) -> Any:
    """A schema's input or output at a position; a variadic last one takes the rest."""
    return parameters[min(index, len(parameters) - 1)]


def allowed_types(schema: Any, parameter: Any) -> list[str]:
    constraints = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    return list(constraints.get(parameter.type_str, [parameter.type_str]))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None or found.value is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute(node, name) for name in node.attributes}


def operand(node: ir.Node, index: int) -> Any:
    """An input, or None for an optional one that is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def is_constant(value: ir.Value | None) -> bool:
    if value is None or value.is_graph_input():
        return False
    return value.const_value is not None or made_by(value, "Constant") is not None


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value) if is_constant(value) else None
    return None if tensor is None else np.asarray(tensor.numpy())


def integers(value: ir.Value | None) -> list[int] | None:
    array = constant(value)
    return None if array is None else [int(number) for number in array.reshape(-1)]


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in ops else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or bool(value.is_graph_output())


def only_consumer(value: ir.Value, *ops: str) -> ir.Node | None:
    consumers = value.consumers()
    alone = len(consumers) == 1 and not value.is_graph_output()
    return consumers[0] if alone and (not ops or consumers[0].op_type in ops) else None


def depends_on_data(value: ir.Value | None) -> bool:
    """Whether a value follows from the inputs' contents, rather than from constants and shapes alone."""
    pending, seen = [value], set()
    while pending:
        if (current := pending.pop()) is None or id(current) in seen:
            continue
        seen.add(id(current))
        producer = current.producer()
        if current.is_graph_input() or (producer is not None and subgraphs(producer)):
            return True
        if producer is not None and producer.op_type not in ("Shape", "Size"):
            pending += producer.inputs
    return False


def sizes(value: ir.Value | None) -> list[int | None] | None:
    """A value's shape, with None for each dynamic size."""
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


def same_shape(a: ir.Value, b: ir.Value) -> bool:
    """Whether both are known to have one shape, whatever their dynamic sizes turn out to be."""
    return a.shape is not None and a.shape == b.shape and all(isinstance(size, int) or size.value for size in a.shape)


def is_tensor(value: ir.Value | None, *dtypes: ir.DataType) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and (not dtypes or value.dtype in dtypes)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attr.value for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]


def source_of(node: ir.Node) -> str | None:
    props = node.metadata_props
    return props.get(SOURCE) or line_in_trace(props.get("pkg.torch.onnx.stack_trace", "") or node.doc_string or "")


def module_of(node: ir.Node) -> str | None:
    """The innermost PyTorch module, from our own note, the dynamo exporter's, or the legacy exporter's node name."""
    props = node.metadata_props
    if MODULE in props:
        return props[MODULE] or None
    if scopes := props.get("pkg.torch.onnx.name_scopes"):
        try:
            return str(ast.literal_eval(scopes)[-2]) or None
        except (ValueError, SyntaxError, IndexError, TypeError, KeyError):
            return None
    if not (node.name or "").startswith("/"):
        return None
    path: list[str] = []
    for scope in node.name.split("/")[1:-1]:  # a container's children repeat its name: /layer1/layer1.0/conv1/Conv
        path = [*path[:-1], scope] if path and scope.startswith(f"{path[-1]}.") else [*path, scope]
    return ".".join(path) or None


def modules_of(node: ir.Node) -> list[str]:
    """Its module, or all of those whose work a speed pass has joined in it."""
    return list(filter(None, node.metadata_props.get(JOINED, "").split("\n"))) or list(filter(None, [module_of(node)]))


def described(node: ir.Node) -> str:
    return node.op_type + (location(module_of(node), source_of(node)) or f" (node {node.name})")


def named_in(model: ir.Model, text: str) -> ir.Node | None:
    """The first node that a vendor's message names, by its own name or that of its result."""
    known = {one.name: node for node in walk(model) for one in (*node.outputs, node) if one.name}
    words = (word.rstrip(".") for word in re.findall(r"[\w.~/]+", text))
    return next((known[word] for word in words if word in known and not word.isalpha()), None)


def origin_of_output(model: ir.Model, text: str) -> str | None:
    """The last operators behind the output that a message starts with, and their line."""
    output = next((value for value in model.graph.outputs if text.startswith(f"output '{value.name}'")), None)
    steps = [node for node in _behind(output) if source_of(node)] if output else []
    last = dict.fromkeys(node.op_type for node in steps if source_of(node) == source_of(steps[0]))
    return listing(last, 4) + location(None, source_of(steps[0])) if steps else None


def _behind(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that a value comes from, nearest first."""
    found = dict.fromkeys(filter(None, [value.producer()]))
    pending = list(found)
    for node in pending:
        yield node
        fresh = [one for one in node.predecessors() if one not in found]
        found |= dict.fromkeys(fresh)
        pending += fresh
