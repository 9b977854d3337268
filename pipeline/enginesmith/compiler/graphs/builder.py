"""A short way to write the nodes that replace another."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes

Size = Any  # an int where the size is static, else a one-element int64 value
END = 2**63 - 1
LOSSLESS = "lossless"


class Decline(Exception):
    """A rewrite does not cover this node. The message says why."""


class Builder:
    """`g.Relu(x)` makes an ONNX node, with its type and shape inferred and the source line of `at`.

    Numbers and lists become constants of the type that the operator needs there. `axes` is passed as the opset wants
    it. Inside `with g.arithmetic()`, values also take + - * and /.
    """

    def __init__(self, model: ir.Model, at: ir.Node | None = None) -> None:
        self.model, self.at = model, at
        self.opset = nodes.opset(model)
        self.nodes: list[ir.Node] = []
        self.touched: list[ir.Node] = []  # made elsewhere in the graph by the same rewrite

    def __getattr__(self, op: str) -> Any:
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.op, op)

    def op(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        schema = nodes.schema_of(op, self.opset)
        if schema is None:
            raise Decline(f"it needs {op}, which opset {self.opset} lacks; raise export.opset")
        attributes = {name: value for name, value in attributes.items() if value is not None}
        if "axes" in attributes and "axes" not in schema.attributes:
            inputs = (*inputs, attributes.pop("axes"))
        values = self._values(schema, inputs)
        while values and values[-1] is None:
            values.pop()
        typed = [_attribute(schema, name, value) for name, value in attributes.items()]
        node = self._add(ir.Node("", op, values, typed, num_outputs=outputs))
        if not nodes.subgraphs(node):
            infer(schema, node)
        return node.outputs[0] if outputs == 1 else tuple(node.outputs)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> Any:
        array = np.asarray(data, dtype=dtype and dtype.numpy())
        if dtype is None and not isinstance(data, np.ndarray | np.generic) and array.dtype == np.float64:
            array = array.astype(np.float32 if array.size else np.int64)
        tensor = ir.tensor(array)
        value = self._add(ir.node("Constant", [], {"value": tensor})).outputs[0]
        value.const_value, value.dtype, value.shape = tensor, tensor.dtype, ir.Shape(array.shape)
        return value

    def replace(self, node: ir.Node, results: Any) -> None:
        """Put the new nodes in place of `node`. `results` has None for outputs that nothing reads."""
        results = list(results) if isinstance(results, list | tuple) else [results]
        pairs = [(old, new) for old, new in zip(node.outputs, results) if new is not None and nodes.is_used(old)]
        made = {id(value) for new in self.nodes for value in new.outputs}
        pairs = [(old, new if id(new) in made else self.Identity(new)) for old, new in pairs]
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self.nodes, *zip(*pairs) if pairs else ([], [])
        )

    def discard(self) -> None:
        """Let go of the graph's values, when the new nodes will not be used."""
        for new in self.nodes:
            for inner in (
                (new, *(node for graph in nodes.subgraphs(new) for node in graph)) if new.graph is None else ()
            ):
                for index in range(len(inner.inputs)):
                    inner.replace_input_with(index, None)

    @contextlib.contextmanager
    def arithmetic(self) -> Iterator[Builder]:
        previous = ir.set_value_magic_handler(self)
        try:
            yield self
        finally:
            ir.set_value_magic_handler(previous)

    def rank(self, x: ir.Value) -> int:
        if x.shape is None:
            raise Decline("the rank of its input is not known")
        return len(x.shape)

    def size(self, x: ir.Value, axis: int) -> Size:
        axis %= self.rank(x)
        return x.shape[axis] if isinstance(x.shape[axis], int) else self.Shape(x, start=axis, end=axis + 1)

    def sizes(self, x: ir.Value) -> list[Size]:
        return [self.size(x, axis) for axis in range(self.rank(x))]

    def entries(self, vector: ir.Value, count: int) -> list[Size]:
        """A vector of sizes as separate ones."""
        return nodes.integers(vector) or [self.Gather(vector, [index]) for index in range(count)]

    def product(self, sizes: Sequence[Size]) -> Size:
        dynamic = [size for size in sizes if not isinstance(size, int)]
        static = math.prod(size for size in sizes if isinstance(size, int))
        return functools.reduce(self.Mul, dynamic if static == 1 else [*dynamic, static]) if dynamic else static

    def divide(self, size: Size, by: Size) -> Size:
        return size // by if isinstance(size, int) and isinstance(by, int) else self.Div(size, by)

    def vector(self, sizes: Sequence[Size]) -> Any:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(list(sizes), ir.DataType.INT64)
        return self.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def reshape(self, x: Any, sizes: Sequence[Size]) -> Any:
        result = self.Reshape(x, self.vector(sizes))
        if not all(isinstance(size, int) for size in sizes):
            result.shape = ir.Shape([size if isinstance(size, int) and size > 0 else None for size in sizes])
        return result

    def expand(self, x: Any, sizes: Sequence[Size]) -> Any:
        result = self.Expand(x, self.vector(sizes))
        result.shape = ir.Shape([size if isinstance(size, int) else None for size in sizes])
        return result

    def slice(self, x: Any, axis: int, start: Size, stop: Size = END, step: int = 1) -> Any:
        result = self.Slice(x, self.vector([start]), self.vector([stop]), [axis], [step])
        if x.shape is not None and not (isinstance(start, int) and isinstance(stop, int)):
            result.shape = ir.Shape([None if at == axis % len(x.shape) else size for at, size in enumerate(x.shape)])
        return result

    def arange(self, count: Size, dtype: ir.DataType = ir.DataType.INT64) -> Any:
        if isinstance(count, int):
            return self.constant(np.arange(count), dtype)
        return self.cast(self.Range(0, self.Squeeze(count, axes=[0]), 1), dtype)

    def along(self, vector: Any, axis: int, rank: int) -> Any:
        """A vector laid along one axis, ready to broadcast."""
        return self.Reshape(vector, [-1 if at == axis % rank else 1 for at in range(rank)])

    def cast(self, x: Any, dtype: ir.DataType) -> Any:
        if not isinstance(x, ir.Value):
            return self.constant(x, dtype)
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def narrow(self, x: Any, dtype: ir.DataType) -> Any:
        """Cast values that are known to fit a narrower type. `widen` reads through this cast, so it may never run."""
        result = self.Cast(x, to=int(dtype))
        result.producer().meta[LOSSLESS] = True
        return result

    def widen(self, x: Any, dtype: ir.DataType) -> Any:
        if (known := nodes.constant(x)) is not None:
            return self.constant(known.astype(dtype.numpy()))
        cast = nodes.made_by(x, "Cast")
        return self.cast(cast.inputs[0] if cast is not None and cast.meta.get(LOSSLESS) else x, dtype)

    def clamp(self, x: Any, low: Any, high: Any) -> Any:
        return self.Min(self.Max(x, low), high)

    def _add(self, node: ir.Node) -> ir.Node:
        if "made" not in self.model.meta:  # go on from the numbers that earlier stages used
            names = (*(old.name or "" for old in nodes.walk(self.model)), *self.model.graph.initializers)
            numbers = (re.search(r"~\w+?_(\d+)", name) for name in names)
            self.model.meta["made"] = max((int(number[1]) for number in numbers if number), default=0)
        counter = self.model.meta["made"] = self.model.meta["made"] + 1
        origin = (self.at.name or self.at.op_type).partition("~")[0] if self.at is not None else "node"
        node.name = f"{origin}~{node.op_type}_{counter}"
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}_{index}"
        if self.at is not None:
            node.metadata_props[nodes.SOURCE] = nodes.source_of(self.at) or ""
            node.metadata_props[nodes.MODULE] = nodes.module_of(self.at) or ""
        self.nodes.append(node)
        return node

    def _values(self, schema: Any, inputs: Sequence[Any]) -> list[ir.Value | None]:
        kinds = [nodes.formal(schema.inputs, index).type_str for index in range(len(inputs))]
        bound = {kind: given.dtype for kind, given in zip(kinds, inputs) if isinstance(given, ir.Value)}
        return [
            given if isinstance(given, ir.Value | None) else self.constant(given, bound.get(kind))
            for kind, given in zip(kinds, inputs)
        ]


def infer(schema: Any, node: ir.Node) -> None:
    """Set the types and shapes of one node's results from those of its inputs."""
    present = [value for value in node.inputs if value is not None]
    if any(value.type is None for value in present):
        return
    types, data = {}, {}
    for value in present:
        types[value.name] = ir.serde.serialize_value(value).type
        tensor = ir.convenience.get_const_tensor(value) if nodes.is_constant(value) else None
        if tensor is not None and tensor.size <= 64:
            data[value.name] = ir.serde.serialize_tensor(tensor)
    inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    for value in node.outputs:
        if value.name in inferred:
            value.type = ir.serde.deserialize_type_proto_for_type(inferred[value.name])
            value.shape = ir.serde.deserialize_type_proto_for_shape(inferred[value.name])


def _attribute(schema: Any, name: str, value: Any) -> ir.Attr:
    kind = ir.AttributeType(int(schema.attributes[name].type))
    if kind == ir.AttributeType.TENSOR and isinstance(value, np.ndarray):
        value = ir.tensor(value)
    return ir.Attr(name, kind, value)
