"""Convolutions and linear layers with constant weights, in one form that passes can do algebra on."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder

Sizes = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    node: ir.Node
    source: ir.Value
    result: ir.Value
    """With the bias, which a MatMul has in a node of its own."""
    weights: np.ndarray
    """[outputs, inputs of one group, *kernel]. A linear layer has no kernel."""
    bias: np.ndarray
    strides: Sizes = ()
    dilations: Sizes = ()
    pads: Sizes = ()
    groups: int = 1
    has_bias: bool = True

    @property
    def kernel(self) -> Sizes:
        return tuple(self.weights.shape[2:])

    @property
    def inputs(self) -> int:
        return int(self.weights.shape[1] * self.groups)

    @property
    def outputs(self) -> int:
        return len(self.weights)

    @property
    def axis(self) -> int:
        """Of the channels, counted from the end."""
        return -1 - len(self.kernel)

    @property
    def is_pointwise(self) -> bool:
        return set(self.kernel + self.strides) <= {1} and not any(self.pads)

    @property
    def is_shared(self) -> bool:
        """Changing weights that another layer reads too would copy them."""
        return len(self.node.inputs[1].uses()) > 1

    def changed(self, **fields: Any) -> Layer:
        return dataclasses.replace(self, **fields)

    def make(self, g: Builder, x: Any) -> Any:
        weights = np.ascontiguousarray(self.weights if self.kernel else self.weights.T, np.float32)
        bias = self.bias.astype(np.float32) if self.has_bias else None
        if self.kernel:
            settings = {name: list(getattr(self, name)) for name in ("strides", "dilations", "pads")}
            return g.Conv(x, weights, bias, kernel_shape=list(self.kernel), group=self.groups, **settings)
        if self.node.op_type == "Gemm":
            return g.Gemm(x, np.ascontiguousarray(weights.T), bias, transB=1)
        return g.MatMul(x, weights) if bias is None else g.Add(g.MatMul(x, weights), bias)


def layer(node: ir.Node | None) -> Layer | None:
    if node is None or node.graph is None or node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
        return None
    source, result, given = node.inputs[0], node.outputs[0], nodes.operand(node, 2)
    weights = nodes.constant(node.inputs[1]) if nodes.is_tensor(source, ir.DataType.FLOAT) else None
    if weights is None or not weights.size or nodes.is_constant(source) or (given and not nodes.is_constant(given)):
        return None
    settings, bias, rank = nodes.attributes(node), nodes.constant(given), weights.ndim - 2
    geometry: dict[str, Any] = {}
    if node.op_type == "Conv":
        if settings.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            return None
        geometry = {name: tuple(settings.get(name, [1] * rank)) for name in ("strides", "dilations")}
        geometry |= {"pads": tuple(settings.get("pads", [0] * 2 * rank)), "groups": settings.get("group", 1)}
    elif rank or settings.get("transA") or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
        return None
    elif not settings.get("transB"):
        weights = weights.T
    if node.op_type == "MatMul" and (add := nodes.only_consumer(result, "Add")) and add.graph is node.graph:
        other = add.inputs[1 - add.inputs.index(result)]
        if nodes.is_constant(other) and nodes.sizes(other) == [len(weights)]:
            result, bias = add.outputs[0], nodes.constant(other)
    if bias is None:
        return Layer(node, source, result, weights, np.zeros(len(weights), np.float32), has_bias=False, **geometry)
    return Layer(node, source, result, weights, bias, **geometry) if bias.shape == weights.shape[:1] else None


def layer_making(value: ir.Value) -> Layer | None:
    add = nodes.made_by(value, "Add")
    found = (layer(one.producer()) for one in (add.inputs if add else [value]))
    return next((one for one in found if one and one.result is value), None)


def by_channel(value: ir.Value | None, axis: int, rank: int | None) -> np.ndarray | None:
    """A constant operand as a vector or one number, if it varies along no other axis and adds none."""
    array = nodes.constant(value)
    if array is None or array.dtype != np.float32 or array.ndim > (rank or -axis):
        return None
    return array.reshape(-1) if array.size == (array.shape[axis] if array.ndim >= -axis else 1) else None


def batch_norm(node: ir.Node | None) -> tuple[np.ndarray, np.ndarray] | None:
    """Its scale and shift."""
    if node is None or node.op_type != "BatchNormalization" or nodes.attribute(node, "training_mode"):
        return None
    if not nodes.is_tensor(node.inputs[0], ir.DataType.FLOAT) or not all(map(nodes.is_constant, node.inputs[1:])):
        return None
    gain, shift, mean, variance = (np.asarray(nodes.constant(value), np.float64) for value in node.inputs[1:])
    scale = gain / np.sqrt(variance + nodes.attribute(node, "epsilon", 1e-5))
    return scale, shift - mean * scale


def note_joined(g: Builder, joined: Iterable[ir.Node]) -> None:
    """So that `keep_fp32` finds the new nodes by any module whose work they do."""
    modules = dict.fromkeys(module for node in joined for module in nodes.modules_of(node))
    for node in g.nodes if len(modules) > 1 else ():
        node.metadata_props[nodes.JOINED] = "\n".join(modules)


def replace(g: Builder, result: ir.Value, made: Any, joined: Iterable[ir.Node] = ()) -> None:
    """Put `made` in the place of `result`, and drop what then goes unread."""
    note_joined(g, [*filter(None, [g.at]), *joined])
    pending = list(result.producer().inputs)
    g.replace(result.producer(), made)
    while pending:
        node = (value := pending.pop()) and value.producer()
        if node is not None and node.graph is g.model.graph and not any(map(nodes.is_used, node.outputs)):
            pending += node.inputs
            node.graph.remove(node, safe=True)
