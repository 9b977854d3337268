"""The forms of attention that leave a GPU compiler the fewest kernels around its fused one."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed.scales import weights_of


def scale_queries(model: ir.Model) -> int:
    """A number that scales attention's scores scales its queries instead, and can then move into their weights."""
    count = 0
    for node in [node for node in model.graph if node.op_type in ("Mul", "Div")]:
        swapped = node.op_type == "Mul" and nodes.is_constant(node.inputs[0])
        scores, factor = node.inputs[::-1] if swapped else node.inputs
        product, number = nodes.made_by(scores, "MatMul"), nodes.constant(factor)
        if product is None or number is None or number.shape not in ((), (1,)) or number.dtype != np.float32:
            continue
        if any(map(nodes.is_constant, product.inputs)) or not nodes.only_consumer(scores):
            continue
        if 0 < abs(number.item()) < np.inf and _reaches_softmax(node.outputs[0]):
            g = Builder(model, product)
            queries = g.Mul(product.inputs[0], number if node.op_type == "Mul" else np.asarray(1 / number))
            g.replace(node, g.MatMul(queries, product.inputs[1]))
            model.graph.remove(product, safe=True)
            count += 1
    return count


def _reaches_softmax(scores: ir.Value) -> bool:
    """Through any masks and biases."""
    reader = nodes.only_consumer(scores, "Add", "Where", "Softmax")
    return reader is not None and (reader.op_type == "Softmax" or _reaches_softmax(reader.outputs[0]))


class Projection(NamedTuple):
    """A linear layer whose result is parted into heads."""

    product: ir.Node
    weights: np.ndarray
    bias: np.ndarray
    has_bias: bool
    reshape: ir.Node


def join_projections(model: ir.Model) -> int:
    """Queries, keys and values come from one product, and are cut apart as heads.

    TensorRT joins such products itself, but then adds each bias and moves each result in a kernel of its own. It does
    the same to a joint product that is cut into three before it is parted into heads.
    """
    groups: dict[tuple[object, ...], list[Projection]] = {}
    for one in filter(None, map(_projection, model.graph)):
        *tokens, _, depth = one.reshape.outputs[0].shape
        groups.setdefault((one.product.inputs[0], *map(str, tokens), depth), []).append(one)
    return sum(_join(model, group) for group in groups.values() if len(group) > 1)


def _biased(product: ir.Node, weights: np.ndarray) -> tuple[ir.Value, np.ndarray]:
    """A linear layer's result and its bias, which is zero if it has none."""
    if (add := nodes.only_consumer(result := product.outputs[0], "Add")) and add.graph is product.graph:
        bias = nodes.constant(add.inputs[1 - add.inputs.index(result)])
        if bias is not None and bias.shape == weights.shape[1:]:
            return add.outputs[0], bias
    return result, np.zeros(weights.shape[1], np.float32)


def _projection(product: ir.Node) -> Projection | None:
    if (weights := weights_of(product)) is None or not nodes.only_consumer(product.inputs[1]):
        return None  # joining would copy weights that several layers share
    result, bias = _biased(product, weights)
    has_bias = result.producer() is not product
    while (reshape := nodes.only_consumer(result, "Reshape")) and reshape.graph is product.graph:
        result = reshape.outputs[0]
        heads, depth = [None, None, *(nodes.sizes(result) or [])][-2:]
        if heads and depth and heads * depth == len(bias) and nodes.same_shape(result, result):
            return Projection(product, weights, bias, has_bias, reshape)
    return None


def _join(model: ir.Model, group: list[Projection]) -> bool:
    first, (*tokens, _, depth) = group[0].product, group[0].reshape.outputs[0].shape
    source = first.inputs[0]
    kept = source.shape is not None and list(source.shape[:-1]) == tokens
    target = [0 if kept else size if isinstance(size, int) else -1 for size in tokens]
    has_bias = any(one.has_bias for one in group)
    if not has_bias and all(isinstance(size, int) for size in tokens):  # TensorRT then reads its own product in place
        return False
    if target.count(-1) > 1:
        return False
    g, ends = Builder(model, first), [0, *itertools.accumulate(len(one.bias) // depth for one in group)]
    joint = g.MatMul(source, np.hstack([one.weights for one in group]))
    joint = g.Add(joint, np.hstack([one.bias for one in group])) if has_bias else joint
    for node in g.nodes:
        node.metadata_props[nodes.JOINED] = "\n".join(nodes.module_of(one.product) or "" for one in group)
    joint = g.Reshape(joint, [*target, ends[-1], depth])
    joint.shape = ir.Shape([*tokens, ends[-1], depth])
    model.graph.insert_before(first, g.nodes)
    _cut_by_heads(model, joint, [one.reshape for one in group], ends)
    return True


def _cut_by_heads(model: ir.Model, joint: ir.Value, reshapes: list[ir.Node], ends: list[int]) -> None:
    """Where each part is transposed, that is done once for all of them, so that one kernel moves them all."""
    unmoved = list(range(len(joint.shape)))
    swaps = [nodes.only_consumer(reshape.outputs[0], "Transpose") for reshape in reshapes]
    orders: list[list[int]] = [
        nodes.attribute(swap, "perm", []) if swap and swap.graph is model.graph else [] for swap in swaps
    ]
    if all(orders):
        g = Builder(model, joint.producer())
        joint = g.Transpose(joint, perm=orders[0])
        model.graph.insert_after(g.at, g.nodes)
    else:
        swaps, orders = list(reshapes), [unmoved] * len(reshapes)
    for last, order, (start, stop) in zip(swaps, orders, itertools.pairwise(ends)):
        g, rest = Builder(model, last), [orders[0].index(axis) for axis in order]
        part = g.slice(joint, orders[0].index(unmoved[-2]), start, stop)
        g.replace(last, part if rest == unmoved else g.Transpose(part, perm=rest))


def zero_rows_late(model: ir.Model) -> int:
    """Tokens that attend to nothing get the output projection's bias after it, in place of zeros before it.

    Before that projection the choice is a kernel by itself. After it, it joins the residual sum and the norm.
    """
    count = 0
    for node in [node for node in model.graph if node.op_type == "Where"]:
        blind, filler, heads = node.inputs
        zero, swap = nodes.constant(filler), nodes.only_consumer(node.outputs[0], "Transpose")
        merge = swap and nodes.only_consumer(swap.outputs[0], "Reshape")
        product = merge and nodes.only_consumer(merge.outputs[0], "MatMul")
        weights = weights_of(product)
        if not swap or not merge or not product or product.graph is not node.graph or weights is None:
            continue
        order, flags = nodes.attribute(swap, "perm"), nodes.sizes(blind) or []
        if zero is None or zero.ndim or zero.any() or not nodes.same_shape(heads, node.outputs[0]):
            continue
        if not order or len(flags) != len(order) or [flags[axis] for axis in order[-2:]] != [1, 1]:
            continue
        if list(merge.outputs[0].shape or [None])[:-1] != [heads.shape[axis] for axis in order[:-2]]:
            continue
        swap.replace_input_with(0, heads)
        result, bias = _biased(product, weights)
        g, last = Builder(model, product), result.producer()
        unmasked = g.MatMul(*product.inputs)
        unmasked = unmasked if last is product else g.Add(unmasked, bias)
        g.replace(last, g.Where(g.Squeeze(g.Transpose(blind, perm=order), axes=[len(order) - 1]), bias, unmasked))
        for value in (*swap.outputs, *merge.outputs):  # they no longer hold the zeros
            value.name = f"{value.name}~unmasked"
        count += 1
    return count
