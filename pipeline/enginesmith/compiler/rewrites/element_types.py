"""An operator that lacks a type computes in another: uint8 in int32, wrapping round, and float64 in float32."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import LOSSLESS, Builder, Decline
from enginesmith.compiler.rewrites.rule import Rewrite
from enginesmith.compiler.support import ranges

_T = ir.DataType
_CARRIERS = {
    **dict.fromkeys(("float64", "float16", "bfloat16", "int32", "int64"), _T.FLOAT),  # integers are exact up to 2**24
    **dict.fromkeys(("bool", "uint8", "int8", "int16", "uint16"), _T.INT32),
    **dict.fromkeys(("uint32", "uint64"), _T.INT64),
}
_ACCUMULATING = {"MatMul", "CumSum", "ReduceSum", "ReduceProd"}
_OVERFLOWS = _ACCUMULATING | {"Add", "Sub", "Mul", "Neg", "Abs", "Pow", "BitwiseNot", "Cast"}


def for_gap(when: tuple[str, ...]) -> list[Rewrite]:
    kinds = {trait.rpartition(" is ")[2] for trait in when if " is " in trait} & _CARRIERS.keys()
    return [Rewrite(f"{kind}_as_{_CARRIERS[kind].numpy()}", (), _retyping(kind)) for kind in sorted(kinds)]


def _retyping(kind: str) -> Any:
    carrier = _CARRIERS[kind]

    def is_narrow(value: ir.Value | None) -> bool:
        return nodes.is_tensor(value) and value.dtype.numpy().name == kind  # type: ignore[union-attr]

    def narrowed(g: Builder, node: ir.Node, result: Any, old: ir.Value) -> Any:
        if not is_narrow(old):
            return result
        if carrier == _T.INT32 and kind != "bool" and node.op_type in _OVERFLOWS:
            span = np.iinfo(kind)
            result = g.Mod(result - span.min, 2**span.bits) + span.min if span.min else g.Mod(result, 2**span.bits)
        result.shape = old.shape
        return g.cast(result, old.dtype) if kind == "bool" else g.narrow(result, old.dtype)

    def lower(g: Builder, node: ir.Node) -> Any:
        if node.meta.get(LOSSLESS) or nodes.subgraphs(node):
            raise Decline(f"a {kind} tensor is needed here")
        if carrier == _T.FLOAT and "int" in kind and (reach := ranges.largest(node)) > 2**24:
            raise Decline(f"its integers can reach {reach:,}, and float32 is exact only up to 2^24")
        schema = nodes.schema_of(node.op_type, g.opset)
        allowed = (nodes.allowed_types(schema, nodes.formal(schema.inputs, at)) for at in range(len(node.inputs)))
        free = [f"tensor({carrier.name.lower()})" in types for types in allowed]
        operands = [g.widen(x, carrier) if can and is_narrow(x) else x for x, can in zip(node.inputs, free)]
        attributes = nodes.attributes(node)
        if node.op_type == "Cast" and is_narrow(node.outputs[0]):
            attributes["to"] = int(carrier)
        elif node.op_type == "ConstantOfShape":
            attributes["value"] = attributes["value"].numpy().astype(carrier.numpy())
        elif all(new is old for new, old in zip(operands, node.inputs)) or (
            node.op_type == "Cast" and node.inputs[0].is_graph_input()
        ):
            raise Decline(f"{node.op_type} cannot take {carrier.numpy()} for {kind}")
        results = g.op(node.op_type, *operands, outputs=len(node.outputs), **attributes)
        return [narrowed(g, node, *pair) for pair in zip(results if len(node.outputs) > 1 else [results], node.outputs)]

    return lower
