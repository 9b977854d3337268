"""The layers that INT8 covers, and what calibration learns of their inputs, in flat memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.precision import layers
from enginesmith.jobs import workers
from enginesmith.measure.bundle import Bundle

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
KEPT_ROWS = 1024
_FILE = "statistics.npz"


def weighted_layers(model: ir.Model) -> list[ir.Node]:
    """Products of an activation with constant weights. Tables that a rewrite multiplies by are not weights."""
    live = layers.from_data(model)
    return [
        node
        for node in model.graph
        if node.op_type in PRODUCTS
        and node.inputs[0] in live
        and nodes.is_tensor(node.inputs[0], ir.DataType.FLOAT)
        and nodes.is_constant(node.inputs[1])
        and (node.op_type != "MatMul" or len(node.inputs[1].shape) == 2)
        and not nodes.attribute(node, "transA")
        and not (node.op_type == "ConvTranspose" and (nodes.attribute(node, "group", 1) > 1 or "~" in node.name))
    ]


def score_products(model: ir.Model) -> list[ir.Node]:
    """Attention's products of queries and keys: two activations, with at most scales and masks before a softmax."""
    live, found = layers.from_data(model), []
    for node in model.graph:
        if node.op_type == "MatMul" and all(v in live and nodes.is_tensor(v, ir.DataType.FLOAT) for v in node.inputs):
            scores = node.outputs[0]
            while step := nodes.only_consumer(scores, "Add", "Mul", "Div", "Where"):
                scores = step.outputs[0]
            if nodes.only_consumer(scores, "Softmax"):
                found.append(node)
    return found


def multiply_adds(model: ir.Model, bundle: Bundle) -> dict[str, int]:
    """For each product in the graph, attention's included, on one batch."""
    products = [node for node in model.graph if node.op_type in (*PRODUCTS, "LSTM", "GRU", "RNN")]
    ports = {node: (*node.inputs[:2], node.outputs[0]) for node in products}
    names = {value.name for values in ports.values() for value in values if not nodes.is_constant(value)}
    seen, counts = next(layers.watch(model, names, bundle.data("calibration", "stretched"))), {}
    for node, values in ports.items():
        a, b, result = (seen[v.name].shape if v.name in seen else tuple(nodes.sizes(v) or ()) for v in values)
        if node.op_type in ("Conv", "ConvTranspose"):
            counts[node.name] = math.prod(result if node.op_type == "Conv" else a) * math.prod(b[1:])  # type: ignore[arg-type]
        elif node.op_type in PRODUCTS:
            counts[node.name] = math.prod(result) * a[0 if nodes.attribute(node, "transA") else -1]  # type: ignore[arg-type,operator]
        else:
            counts[node.name] = math.prod((*a[:2], *b[:2])) * (b[2] + nodes.attribute(node, "hidden_size"))
    return counts


class Statistics:
    """One tensor, by channel: its extremes, its mean, and an even draw of its rows."""

    ARRAYS = ("low", "high", "total", "rows", "peaks")

    def __init__(self, axis: int, most_rows: int = KEPT_ROWS) -> None:
        self.most_rows = most_rows
        self.axis, self.count, self.samples, self._batches = axis, 0, 0, 0
        self._rng = np.random.default_rng(0)
        self.low: np.ndarray
        self.high: np.ndarray
        self.total: np.ndarray
        self.rows: np.ndarray
        self.peaks: np.ndarray  # the largest magnitudes in the even batches, and in the odd ones

    def add(self, array: np.ndarray, samples: int = 1) -> None:
        array = np.moveaxis(array, min(self.axis, array.ndim - 1), -1) if array.ndim else array[None]
        rows = array.reshape(-1, array.shape[-1]) if array.size else None
        if rows is None:
            return
        if self.count and rows.shape[1] != len(self.low):  # a dynamic axis: treat it as one channel
            self.low, self.high = self.low.min(keepdims=True), self.high.max(keepdims=True)
            self.total = self.total.mean(keepdims=True)
            self.rows, rows = self.rows[:, :1].copy(), rows.reshape(-1, 1)
            self.peaks = self.peaks.max(1, keepdims=True)
        if not self.count:
            self.low, self.high, self.total = rows[0], rows[0], np.zeros(rows.shape[1])
            self.rows, self._keys = rows[:0], np.zeros(0)
            self.peaks = np.zeros((2, rows.shape[1]), np.float32)
        low, high, half = rows.min(0), rows.max(0), self._batches % 2
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.peaks[half] = np.maximum(self.peaks[half], np.maximum(-low, high))
        self.samples, self._batches = self.samples + samples, self._batches + 1
        self.total, self.count = self.total + rows.sum(0, dtype=np.float64), self.count + len(rows)
        keys = self._rng.random(len(rows))  # the rows with the lowest keys so far are a uniform sample
        entering = np.flatnonzero(keys < (self._keys.max() if len(self._keys) == self.most_rows else 1))
        entering = entering[np.argsort(keys[entering])[: self.most_rows]]
        room = self.most_rows - len(self._keys)
        if room:
            self.rows = np.concatenate([self.rows, rows[entering[:room]]])
            self._keys, entering = np.concatenate([self._keys, keys[entering[:room]]]), entering[room:]
        leaving = np.argsort(-self._keys)[: len(entering)]
        better = keys[entering] < self._keys[leaving]
        self.rows[leaving[better]], self._keys[leaving[better]] = rows[entering[better]], keys[entering[better]]

    def divided(self, factor: np.ndarray) -> Statistics:
        other = copy.copy(self)
        for name in self.ARRAYS:
            setattr(other, name, getattr(self, name) / factor)
        return other

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count


def collect(model: ir.Model, extra: Iterable[ir.Value], bundle: Bundle) -> dict[str, Statistics]:
    found = {value.name: Statistics(1, KEPT_ROWS // 4) for value in extra}
    found |= {node.inputs[0].name: Statistics(-1 if node.op_type == "MatMul" else 1) for node in weighted_layers(model)}
    size = bundle.count(next(bundle.data("calibration", "stretched")))
    for done, tensors in enumerate(layers.watch(model, found, bundle.data("calibration", "stretched")), 1):
        for name, array in tensors.items():
            found[name].add(array, size)
        workers.progress("calibrating", min(done / len(bundle.paths("calibration")), 1))
    return {name: one for name, one in found.items() if one.count and np.isfinite([one.low, one.high]).all()}


def save(statistics: dict[str, Statistics], folder: Path) -> None:
    arrays: dict[str, Any] = {"names": np.array(list(statistics), str)}
    for index, one in enumerate(statistics.values()):
        arrays |= {f"{index} {key}": getattr(one, key) for key in (*one.ARRAYS, "count", "samples")}
    np.savez(folder / _FILE, **arrays)


def load(folder: Path) -> dict[str, Statistics]:
    with np.load(folder / _FILE) as arrays:
        found = {str(name): Statistics(0) for name in arrays["names"]}
        for index, one in enumerate(found.values()):
            vars(one).update({key: arrays[f"{index} {key}"] for key in (*one.ARRAYS, "count", "samples")})
    return found
