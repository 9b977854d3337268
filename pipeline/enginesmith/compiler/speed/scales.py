"""A constant factor moves into the weights of the linear layer before it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder

_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def weights_of(node: ir.Node | None) -> np.ndarray | None:
    """Of a linear layer."""
    linear = node is not None and node.op_type == "MatMul" and nodes.is_tensor(node.inputs[1], ir.DataType.FLOAT)
    weights = nodes.constant(node.inputs[1]) if node and linear else None
    return weights if weights is not None and weights.ndim == 2 else None


def _with_constant(node: ir.Node | None, op: str) -> int | None:
    """Which operand of an Add or Mul is a number or a vector."""
    if node is None or node.op_type != op:
        return None
    return next((at for at, x in enumerate(node.inputs) if nodes.is_constant(x) and len(x.shape) <= 1), None)


def _set(model: ir.Model, node: ir.Node, index: int, array: np.ndarray) -> None:
    g = Builder(model, node)
    node.replace_input_with(index, g.constant(array.astype(np.float32)))
    model.graph.insert_before(node, g.nodes)


def apply(model: ir.Model) -> int:
    """A number that multiplies a linear layer's result, as attention's scale does, or a layer scale."""
    count = 0
    for node in list(model.graph):
        if (at := _with_constant(node, "Mul")) is None or node.outputs[0].is_graph_output():
            continue
        factor, chain = np.asarray(nodes.constant(node.inputs[at])), [node.inputs[1 - at]]
        while factor.shape in ((), (1,)) and (move := nodes.made_by(chain[-1], *_MOVES)):
            chain.append(move.inputs[0])
        add = chain[-1].producer()
        if (bias := _with_constant(add, "Add")) is not None:
            chain.append(add.inputs[1 - bias])
        weights = weights_of(product := chain[-1].producer())
        if weights is None or factor.size not in (1, weights.shape[1]) or not all(map(nodes.only_consumer, chain)):
            continue
        _set(model, product, 1, weights * factor)
        if bias is not None:
            _set(model, add, bias, nodes.constant(add.inputs[bias]) * factor)
        for value in chain:  # they no longer hold what the exported tensors of those names hold
            value.name = f"{value.name}~scaled"
        node.outputs[0].replace_all_uses_with(chain[0])
        model.graph.remove(node, safe=True)
        count += 1
    return count
