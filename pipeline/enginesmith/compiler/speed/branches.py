"""Linear branches that start at one tensor and are summed become one layer, as in RepVGG, MobileOne and LoRA."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed import linear
from enginesmith.compiler.speed.linear import Layer


class Branch(NamedTuple):
    layer: Layer
    """All of its steps in one."""
    steps: tuple[ir.Node, ...]
    layers: int = 1
    """How many of the steps are layers. Two thin ones can be far less work than their product."""


def apply(model: ir.Model) -> int:
    """Sums are taken whole, from their last Add."""
    sums = [node for node in model.graph if _is_sum(node)]
    inner = {value.producer() for node in sums for value in node.inputs if _is_private(value)}
    return sum(_merge(model, node) for node in sums if node not in inner and node.graph is not None)


def _is_sum(node: ir.Node | None) -> bool:
    if node is None or node.op_type != "Add" or any(map(nodes.is_constant, node.inputs)):
        return False
    return nodes.is_tensor(node.outputs[0], ir.DataType.FLOAT)


def _is_private(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _terms(total: ir.Node) -> list[ir.Value]:
    terms, pending = [], list(total.inputs[::-1])
    while pending:
        value = pending.pop()
        if _is_private(value) and _is_sum(value.producer()):
            pending += value.producer().inputs[::-1]
        else:
            terms.append(value)
    return terms


def _branches(value: ir.Value, depth: int = 4) -> Iterator[Branch]:
    """The value as a linear function of ever earlier tensors."""
    node = value.producer()
    if node is None or not depth or not _is_private(value):
        return
    if last := linear.layer_making(value):
        yield Branch(last, (last.node,))
        for first, steps, layers in _branches(last.source, depth - 1) if last.is_pointwise else ():
            if first.groups == last.groups == 1 and first.axis == last.axis:
                mix = last.weights.reshape(last.outputs, -1)
                both = first.changed(weights=np.tensordot(mix, first.weights, 1), bias=mix @ first.bias + last.bias)
                yield Branch(both.changed(has_bias=first.has_bias or last.has_bias), (*steps, last.node), layers + 1)
    elif node.op_type == "Mul":
        x, factor = node.inputs[::-1] if nodes.is_constant(node.inputs[0]) else node.inputs
        for inner, steps, layers in _branches(x, depth - 1) if nodes.is_constant(factor) else ():
            scale = linear.by_channel(factor, inner.axis, x.shape and len(x.shape))
            if scale is not None and len(scale) in (1, inner.outputs):
                scaled = inner.changed(weights=(inner.weights.T * scale).T, bias=inner.bias * scale)
                yield Branch(scaled, (*steps, node), layers)


def _skip(term: ir.Value, host: Layer) -> Branch | None:
    """The host's own input, bare or through a batch norm."""
    norm = linear.batch_norm(node := term.producer()) if _is_private(term) else None
    if not host.kernel or host.inputs != host.outputs or (node.inputs[0] if norm else term) is not host.source:
        return None
    scale, shift = norm or (1, np.zeros(host.outputs))
    width, ones = host.weights.shape[1], (1,) * len(host.kernel)
    weights = np.zeros((host.outputs, width), np.float32)
    weights[np.arange(host.outputs), np.arange(host.outputs) % width] = scale
    layer = host.changed(weights=weights.reshape(*weights.shape, *ones), bias=shift, has_bias=bool(norm))
    return Branch(layer.changed(strides=ones, pads=(0,) * len(host.pads)), (node,) if norm else (), 0)


def _taps(layer: Layer, host: Layer) -> tuple[np.ndarray, ...] | None:
    """Where a layer's kernel lies inside the host's, if both give results of one shape from the same windows."""
    if (layer.weights.shape[:2], layer.groups, layer.strides) != (host.weights.shape[:2], host.groups, host.strides):
        return None
    rank, places = len(host.kernel), []
    for axis in range(rank):
        own, hosts = (np.arange(one.kernel[axis]) * one.dilations[axis] - one.pads[axis] for one in (layer, host))
        if not np.isin(own, hosts).all() or own[-1] - layer.pads[rank + axis] != hosts[-1] - host.pads[rank + axis]:
            return None
        places.append(np.searchsorted(hosts, own))
    return np.ix_(*places)


def _merge(model: ir.Model, total: ir.Node) -> int:
    """The largest single layer takes in every branch that fits inside it, so its work does not grow."""
    terms = _terms(total)
    options = [list(_branches(term)) for term in terms]
    hosts = (branch.layer for found in options for branch in found if branch.layers == 1)
    for host in sorted((host for host in hosts if not host.is_shared), key=lambda host: -host.weights.size):
        taken = {}
        for index, (term, found) in enumerate(zip(terms, options)):
            for branch in filter(None, [*found, _skip(term, host)]):
                if branch.layer.source is host.source and _taps(branch.layer, host) is not None:
                    taken[index] = branch
        # A bare skip alone costs runtimes next to nothing, and in the weights it would cost them digits.
        if sum(bool(branch.steps) for branch in taken.values()) > 1:
            weights, parts = np.zeros(host.weights.shape, np.float32), [branch.layer for branch in taken.values()]
            for part in parts:
                place = (..., *(_taps(part, host) or ()))
                weights[place] += part.weights
            bias, has_bias = sum(part.bias for part in parts), any(part.has_bias for part in parts)
            g, rest = Builder(model, host.node), (term for index, term in enumerate(terms) if index not in taken)
            merged = host.changed(weights=weights, bias=bias, has_bias=has_bias).make(g, host.source)
            steps = [step for branch in taken.values() for step in branch.steps]
            linear.replace(g, total.outputs[0], made := functools.reduce(g.Add, rest, merged), steps)
            return 1 + (_merge(model, made.producer()) if made is not merged else 0)
    return 0
