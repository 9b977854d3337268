"""INT8 and FP8 as QuantizeLinear/DequantizeLinear pairs, in the form that each runtime fuses."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.backends import Grids
from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.precision import channels, equalising, learnt, pointwise, sharing, weights
from enginesmith.compiler.precision.calibration import Statistics, score_products, weighted_layers
from enginesmith.compiler.support.quantisation import output_axis
from enginesmith.core.records import Grid


@dataclass(frozen=True)
class Recipe:
    name: str
    smoothing: bool = False
    """SmoothQuant: move part of each input channel's range into a matrix product's weights."""
    clipping: bool = False
    """Choose ranges by mean squared error."""
    correction: bool = False
    """Round weights so that their errors cancel, and take what is left of their mean out of the bias."""
    scores: bool = False
    """Quantise attention's queries and keys too."""
    sharing: bool = False
    """The tensors that go into a Concat share its grid."""
    learnt: tuple[Grid, ...] = ()
    """The model's own grids. With them, calibration only serves a tensor that has none."""
    block: int = 0
    """The most input channels that share a scale, where only weights are quantised."""
    by_channel: bool = False
    """With `smoothing`, every convolution's input has a step for each channel, and not only a depthwise one's."""


_FP8 = ir.DataType.FLOAT8E4M3FN.numpy()


def products(model: ir.Model, form: Grids) -> list[ir.Node]:
    """TensorRT's FP8 convolutions need one group, channels in sixteens and a kernel of at most 32 values."""

    def has_kernel(node: ir.Node) -> bool:
        if node.op_type in ("MatMul", "Gemm"):
            return True
        shape = tuple(node.inputs[1].shape)
        plain = node.op_type == "Conv" and nodes.attribute(node, "group", 1) == 1 and len(shape) <= 4
        return plain and not shape[0] % 16 and not shape[1] % 16 and math.prod(shape[2:]) <= 32

    return [node for node in weighted_layers(model) if not form.floating or has_kernel(node)]


def _activated(value: ir.Value) -> ir.Value:
    clip = nodes.only_consumer(value, "Relu", "Clip")
    return value if clip is None else clip.outputs[0]


def _residuals(convolutions: list[ir.Node]) -> Iterator[tuple[ir.Node, int]]:
    """Each Add of a convolution's result and another activation, and which operand that other is."""
    seen = set()
    for node in reversed(convolutions):
        add = nodes.only_consumer(node.outputs[0], "Add")
        if add is not None and add not in seen and add.inputs[0].shape == add.inputs[1].shape:
            seen.add(add)
            if not nodes.is_constant(add.inputs[other := 1 - add.inputs.index(node.outputs[0])]):
                yield add, other


def tensors_to_calibrate(model: ir.Model) -> list[ir.Value]:
    """What any form may need, beside the products' inputs."""
    convolutions = [node for node in weighted_layers(model) if node.op_type == "Conv"]
    residuals = list(_residuals(convolutions))
    results = [_activated(node.outputs[0]) for node in (*convolutions, *(add for add, _ in residuals))]
    attention = [value for node in score_products(model) for value in node.inputs]
    return [*(add.inputs[other] for add, other in residuals), *results, *attention]


class Quantiser:
    """Changes `model`. `followers` maps each new node to the layer whose float type it must share."""

    def __init__(
        self, model: ir.Model, statistics: dict[str, Statistics], recipe: Recipe, form: Grids, memory: dict[Any, Any]
    ) -> None:
        """`memory` keeps each layer's numbers between quantisers of one model, since a search asks for them often."""
        self.model, self.statistics, self.recipe, self.form = model, statistics, recipe, form
        self.symmetric, self._memory = form.symmetric, memory
        self.followers: dict[str, str] = {}
        self._factors: dict[ir.Value, np.ndarray] = {}
        self._pairs: dict[ir.Value, tuple[Any, ...]] = {}
        self._origins: dict[ir.Value, str] = {}
        self._owners: dict[ir.Value, ir.Value] = {}
        self._by_channel: set[ir.Value] = set()

    def apply(self, chosen: Collection[str]) -> None:
        products = [n for n in weighted_layers(self.model) if n.name in chosen and n.inputs[0].name in self.statistics]
        convolutions = [node for node in products if node.op_type == "Conv"]
        edges = {node: [0] for node in products} | {add: [other] for add, other in _residuals(convolutions)}
        if self.form.integer_results:
            for node in [node for node in edges if node.op_type in ("Conv", "Add")]:
                result = _activated(node.outputs[0])
                for reader, index in () if result.is_graph_output() else result.uses():
                    if reader.graph is self.model.graph and index not in edges.setdefault(reader, []):
                        edges[reader].append(index)
        if self.recipe.sharing:
            self._owners, movers = sharing.owners(self.model, convolutions)
            edges |= {node: list(range(len(sharing.moved(node)))) for node in movers}
        rows = {node: len(node.inputs[0].shape) for node in products if self.form.as_images and pointwise.suits(node)}
        if self.recipe.scores:
            self._scores(chosen)
        if self.recipe.smoothing:
            self._smooth(products)
        if self.recipe.smoothing and self.form.by_channel:
            self._step_by_channel(convolutions)
        for node in [node for node in self.model.graph if node in edges]:
            g, source = Builder(self.model, node), node.inputs[0]
            for index in edges[node]:
                if self._measured_as(node.inputs[index]) in self.statistics:
                    node.replace_input_with(index, self._activation(g, node.inputs[index], node in products))
            if node in products:
                self._weights(g, node, source)
            self.followers |= {new.name: node.name for new in g.nodes}
            self.model.graph.insert_before(node, g.nodes)
        if self.form.stationary:
            self._before_pickers()
        if self.recipe.sharing:
            sharing.drop_repeats(self.model)
        pointwise.apply(self.model, rows)
        tidying.sweep(self.model)

    def _measured_as(self, value: ir.Value) -> str:
        """The tensor whose range sets its grid."""
        return str(self._origins.get(value, self._owners.get(value, value).name))

    def _scores(self, chosen: Collection[str]) -> None:
        """Keys stand where weights do in the kernel, so their calibrated range maps to the weights' `top`."""
        for node in score_products(self.model):
            if node.name in chosen and all(value.name in self.statistics for value in node.inputs):
                g = Builder(self.model, node)
                for index, (value, top) in enumerate(zip(node.inputs, (127, self.form.top))):
                    seen = self.statistics[value.name]
                    grid = [g.constant(one) for one in self._grid(seen.low.min(), seen.high.max(), True, top)]
                    node.replace_input_with(index, g.DequantizeLinear(g.QuantizeLinear(value, *grid), *grid))
                self.model.graph.insert_before(node, g.nodes)

    def _before_pickers(self) -> None:
        """A pair that follows nodes which only pick elements changes nothing by standing before them too."""
        for value, (_, *parameters) in self._pairs.items():
            if nodes.only_consumer(value, "QuantizeLinear") and (first := sharing.first_picker(value)):
                self._round_input(first, *map(nodes.constant, parameters))

    def _round_input(self, node: ir.Node, *parameters: Any) -> None:
        g = Builder(self.model, node)
        grid = [g.constant(one) for one in parameters]
        node.replace_input_with(0, g.DequantizeLinear(g.QuantizeLinear(node.inputs[0], *grid), *grid))
        self.model.graph.insert_before(node, g.nodes)

    def _smooth(self, products: list[ir.Node]) -> None:
        """Divide each input channel by a factor, inside the normalisation before it where that is possible."""
        readers: dict[ir.Value, list[ir.Node]] = {}
        for node in (node for node in products if node.op_type in ("MatMul", "Gemm")):
            readers.setdefault(node.inputs[0], []).append(node)
        for value, group in readers.items():
            seen, readers_key = self.statistics[value.name], tuple(node.name for node in group)
            if readers_key not in self._memory:
                joined = np.hstack(
                    [np.moveaxis(np.asarray(nodes.constant(n.inputs[1])), output_axis(n), 1) for n in group]
                )
                self._memory[readers_key] = weights.smoothing_factors(joined, [seen], self.form.top, self.symmetric)
            factor = self._memory[readers_key]
            norm, g = nodes.made_by(value, "LayerNormalization"), Builder(self.model, group[0])
            affine = [] if norm is None else [one for one in norm.inputs[1:] if one is not None]
            unshared = len(value.uses()) == len(group) and not value.is_graph_output()
            if affine and unshared and all(map(nodes.is_constant, affine)):
                for index, one in enumerate(affine, 1):
                    norm.replace_input_with(index, g.constant(nodes.constant(one) / factor))  # type: ignore[union-attr]
                smoothed = value
                self.model.graph.insert_before(norm, g.nodes)
            else:
                smoothed = g.Mul(value, 1 / factor)
                self.model.graph.insert_before(group[0], g.nodes)
                self.followers[g.nodes[-1].name] = group[0].name
                for node in group:
                    node.replace_input_with(0, smoothed)
            self._factors[smoothed], self._origins[smoothed] = factor, value.name

    def _step_by_channel(self, convolutions: list[ir.Node]) -> None:
        shared = {*self._owners, *self._owners.values()}
        for value, group in channels.readers(convolutions, self.recipe.by_channel).items():
            seen = self.statistics[value.name]  # by another axis, if a matrix product reads it too
            if value not in shared and len(seen.low) == group[0].inputs[1].shape[equalising.input_axis(group[0])]:
                if (key := ("by channel", *(node.name for node in group))) not in self._memory:
                    self._memory[key] = channels.factors(group, seen, self.form)
                self._factors[value] = self._memory[key]
                self._by_channel.add(value)

    def _scale(self, scale: Any) -> np.ndarray:
        """TensorRT's scales may become FP16, so they are chosen from what that can hold."""
        scale = np.maximum(np.asarray(scale, np.float32), 2.0**-22)
        return np.asarray(
            np.where(scale < 6e4, np.minimum(scale, 6e4).astype(np.float16), scale) if self.symmetric else scale,
            np.float32,
        )

    def _activation(self, g: Builder, value: ir.Value, is_weighted: bool) -> Any:
        if value not in self._pairs:
            seen = self.statistics[self._measured_as(value)]
            factor = self._factors.get(value, np.float32(1))
            low, high, rows = min((seen.low / factor).min(), 0), max((seen.high / factor).max(), 0), seen.rows / factor
            symmetric = self._without_zero_point(value, low, high)
            scale, zero = self._grid(low, high, symmetric)
            if self.recipe.clipping:
                if (key := (id(seen), factor.tobytes(), symmetric)) not in self._memory:
                    options = (self._grid(low * share, high * share, symmetric) for share in np.linspace(1, 0.3, 15))
                    self._memory[key] = min(
                        options, key=lambda option: np.square(_rounding_errors(rows, *option)).sum()
                    )
                scale, zero = self._memory[key]
            if grid := learnt.grid_of(value, self.recipe.learnt):
                scale, zero = learnt.parameters(grid, self.symmetric, max(-low, high))
                self._before_clip(value, scale, zero)
            parameters = g.constant(scale), g.constant(zero)
            steps = (scale * factor, np.full(factor.shape, zero)) if value in self._by_channel else parameters
            self._pairs[value] = (g.QuantizeLinear(value, *steps), *parameters)
        if value in self._by_channel and not is_weighted:  # it has no weights that could make up for the factors
            return g.DequantizeLinear(rounded := self._pairs[value][0], *rounded.producer().inputs[1:])
        return g.DequantizeLinear(*self._pairs[value])  # one for each reader, so that each can be fused

    def _before_clip(self, value: ir.Value, scale: np.ndarray, zero: np.ndarray) -> None:
        """A Clip to fewer steps than 8 bits hold would part a layer from its quantiser, and so leave it in float."""
        clip = nodes.made_by(value, "Clip")
        if self.form.integer_results and clip is not None and nodes.made_by(clip.inputs[0], "Conv", "Add", "Relu"):
            low, high = (float(nodes.constant(end)) for end in clip.inputs[1:])  # type: ignore[arg-type]
            if round((high - low) / float(scale)) < 255:
                self._round_input(clip, scale, zero)

    def _without_zero_point(self, value: ir.Value, low: float, high: float) -> bool:
        lone_skip = low < 0 and nodes.only_consumer(value, "Add") is not None
        return self.symmetric or (self.form.stationary and lone_skip)

    def _grid(self, low: float, high: float, symmetric: bool, top: int = 127) -> tuple[np.ndarray, np.ndarray]:
        if self.form.floating:  # where room for larger values costs no digits
            return self._scale(2 * max(-low, high) / self.form.top), np.zeros((), _FP8)
        if symmetric:
            return self._scale(max(-low, high) / top), np.zeros((), np.int8)
        scale = self._scale((high - low) / 255)
        return scale, np.asarray(np.clip(np.round(-low / scale), 0, 255), np.uint8)

    def _weights(self, g: Builder, node: ir.Node, source: ir.Value) -> None:
        exact, axis, top = np.asarray(nodes.constant(node.inputs[1])), output_axis(node), self.form.top
        factor, seen = self._factors.get(source), self.statistics[self._origins.get(source, source.name)]
        if factor is not None:
            exact = exact * factor.reshape([-1] + [1] * (exact.ndim - equalising.input_axis(node) - 1))
        others = tuple(other for other in range(exact.ndim) if other != axis)
        bias, input_scale = nodes.constant(nodes.operand(node, 2)), np.asarray(nodes.constant(self._pairs[source][1]))
        integer_bias = self.form.integer_results and bias is not None and bias.shape == (exact.shape[axis],)
        scale = np.abs(exact).max(others) / top
        if self.recipe.correction and channels.is_depthwise(node):
            scale = weights.fitted_scales(exact.reshape(len(exact), -1), self._scale(scale * weights.STRETCHES))
        scale = self._scale(np.maximum(scale, np.abs(bias) / input_scale / 2**30) if integer_bias else scale)  # type: ignore[arg-type]
        own = learnt.weight_scales(node) if self.recipe.learnt else None
        spread = np.expand_dims(scale := scale if own is None else own, others)
        levels = weights.nearest(exact / spread, top if own is None else 128, self.form.floating)
        element = _FP8 if self.form.floating else np.int8
        if self.recipe.correction and exact.shape[1 - axis] == seen.rows.shape[1] > 1:  # not for grouped convolutions
            if (key := (node.name, scale.tobytes())) not in self._memory:
                moved = np.moveaxis(exact / spread, 1 - axis, 0)
                rows = seen.rows / (1 if factor is None else factor)
                rounded = weights.compensated(moved.reshape(len(moved), -1), rows, top, self.form.floating)
                self._memory[key] = np.moveaxis(rounded.reshape(moved.shape), 0, 1 - axis).astype(element)
            levels = self._memory[key].astype(np.float32)
        stored = levels.astype(element), scale, np.zeros(scale.shape, element)
        node.replace_input_with(1, g.DequantizeLinear(*map(g.constant, stored), axis=axis))
        if self.recipe.correction and node.op_type != "ConvTranspose":
            divisor, grid = 1 if factor is None else factor, (nodes.constant(x) for x in self._pairs[source][1:])
            # Most of a GELU's results are a little under zero, and all of those round up.
            drift = _rounding_errors(seen.rows / divisor, *grid).mean(0)
            shift = _mean_shift(node, levels * spread - exact, seen.mean / divisor) + _mean_shift(node, exact, drift)
            bias = self._corrected(g, node, bias, shift)
        if integer_bias:
            step = scale * input_scale
            node.replace_input_with(
                2, g.DequantizeLinear(g.constant(np.round(bias / step).astype(np.int32)), g.constant(step), axis=0)
            )

    def _corrected(self, g: Builder, node: ir.Node, bias: np.ndarray | None, shift: np.ndarray) -> np.ndarray | None:
        """Take out of the bias what rounding the weights adds on average."""
        if bias is not None and nodes.attribute(node, "alpha", 1) == nodes.attribute(node, "beta", 1):
            bias = (bias - shift).astype(np.float32)
            node.replace_input_with(2, g.constant(bias))
        elif node.op_type == "MatMul" and (add := nodes.only_consumer(node.outputs[0], "Add")):
            for index, value in enumerate(add.inputs):
                if nodes.is_constant(value) and nodes.sizes(value) == [len(shift)]:
                    add.replace_input_with(index, g.constant((nodes.constant(value) - shift).astype(np.float32)))
        return bias


def _rounding_errors(rows: np.ndarray, scale: Any, zero: Any) -> np.ndarray:
    if zero.dtype == _FP8:
        return np.asarray(weights.nearest(rows / scale, 448, floating=True) * scale - rows)
    span = np.iinfo(zero.dtype)
    return np.asarray(np.clip(np.round(rows / scale), span.min - int(zero), span.max - int(zero)) * scale - rows)


def _mean_shift(node: ir.Node, error: np.ndarray, mean: np.ndarray) -> np.ndarray:
    if node.op_type != "Conv":
        return np.asarray(mean @ error if output_axis(node) else error @ mean)
    groups = nodes.attribute(node, "group", 1)
    by_channel = error.reshape(groups, len(error) // groups, error.shape[1], -1).sum(-1)
    return np.asarray(np.einsum("goi,gi->go", by_channel, mean.reshape(groups, -1))).reshape(-1)
