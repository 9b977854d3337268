"""Attention with few queries, as for a class token, needs no keys and no values.

The scores q (x W)' equal (q W') x', and the result p (x W) equals (p x) W. So each W acts on the few queries, and not
on all the tokens x.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed import linear
from enginesmith.compiler.speed.linear import Layer

_FEWER = 8  # a head's depth, and the number of tokens, over the number of queries
KEYS, VALUES = [0, 2, 3, 1], [0, 2, 1, 3]  # from [batch, tokens, heads, depth]


def apply(model: ir.Model) -> int:
    count = 0
    for scoring in [node for node in model.graph if node.op_type == "MatMul"]:
        if (keys := _projection(scoring, KEYS)) and _is_asked_once(scoring.inputs[0], keys.source):
            mixing = _mixing(scoring.outputs[0])
            if mixing and (values := _projection(mixing, VALUES)) and values.source is keys.source:
                _replace(model, mixing, values, _mixed)
            _replace(model, scoring, keys, _scored)
            count += 1
    return count


def parting_heads(value: ir.Value, wanted: list[int]) -> list[ir.Node] | None:
    """The Reshape that parts it into heads and the Transposes that give it that order, if nothing else reads them."""
    swaps, order = list[ir.Node](), [0, 1, 2, 3]
    while (swap := nodes.made_by(value, "Transpose")) and nodes.only_consumer(value):
        if len(perm := nodes.attribute(swap, "perm", [])) != 4:
            return None
        value, order, swaps = swap.inputs[0], [perm[axis] for axis in order], [swap, *swaps]
    parting = nodes.made_by(value, "Reshape")
    return [parting, *swaps] if parting and order == wanted and nodes.only_consumer(value) else None


def _projection(product: ir.Node, wanted: list[int]) -> Layer | None:
    """The linear layer whose result, parted into heads and in that order, is the product's second operand."""
    steps = parting_heads(product.inputs[1], wanted)
    if not steps or not nodes.only_consumer(steps[0].inputs[0]):
        return None
    few, value = nodes.sizes(product.inputs[0]) or [], steps[0].outputs[0]
    layer, sizes = linear.layer_making(steps[0].inputs[0]), nodes.sizes(value) or []
    if not layer or layer.kernel or layer.is_shared or len(few) != 4 or len(sizes) != 4:
        return None
    _, tokens, heads, depth = sizes
    if not (heads and depth and few[2]) or few[1] != heads or heads * depth != layer.outputs:
        return None
    same_batch = str(value.shape[0]) == str(product.inputs[0].shape[0]) != "None"
    same_tokens = list(layer.source.shape or ())[:-1] == list(value.shape[:2])
    return layer if same_batch and same_tokens and _FEWER * few[2] <= min(depth, tokens or depth) else None


def _is_asked_once(queries: ir.Value, tokens: ir.Value) -> bool:
    """They come from those tokens alone. A decoder's do not, and its keys are computed once for all of its steps."""
    while queries is not tokens:
        given = (node := queries.producer()) and node.inputs
        data = [one for one in given or () if nodes.is_tensor(one, ir.DataType.FLOAT) and not nodes.is_constant(one)]
        if len(data) != 1:
            return False
        queries = data[0]
    return True


def _mixing(scores: ir.Value) -> ir.Node | None:
    """The product with the values."""
    while (reader := nodes.only_consumer(scores, "Add", "Mul", "Div", "Where", "Softmax", "MatMul")) is not None:
        if reader.op_type == "MatMul":
            return reader if reader.inputs[0] is scores and reader.graph is scores.graph else None
        scores = reader.outputs[0]
    return None


def _replace(model: ir.Model, product: ir.Node, layer: Layer, make: Any) -> None:
    g, heads = Builder(model, product), product.inputs[0].shape[1]
    weights = layer.weights.reshape(heads, -1, layer.inputs)
    bias = layer.bias.reshape(heads, -1) if layer.has_bias else None
    linear.replace(g, product.outputs[0], make(g, product.inputs[0], layer.source, weights, bias), [layer.node])


def _with_tokens(g: Builder, few: Any, tokens: Any, heads: int, count: int) -> Any:
    """All heads share the tokens, so they take one product."""
    return g.Reshape(g.MatMul(g.Reshape(few, [0, heads * count, -1]), tokens), [0, heads, count, -1])


def _scored(g: Builder, queries: Any, x: Any, weights: np.ndarray, bias: np.ndarray | None) -> Any:
    wide = g.MatMul(queries, np.ascontiguousarray(weights))
    scores = _with_tokens(g, wide, g.Transpose(x, perm=[0, 2, 1]), *queries.shape[1:3])
    return scores if bias is None else g.Add(scores, g.MatMul(queries, bias[:, :, None]))


def _mixed(g: Builder, shares: Any, x: Any, weights: np.ndarray, bias: np.ndarray | None) -> Any:
    mixed = g.MatMul(_with_tokens(g, shares, x, *shares.shape[1:3]), np.ascontiguousarray(weights.transpose(0, 2, 1)))
    return mixed if bias is None else g.Add(mixed, g.Mul(g.ReduceSum(shares, axes=[3]), bias[:, None]))
