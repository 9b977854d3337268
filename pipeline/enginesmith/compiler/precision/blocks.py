"""INT4 weights for matrix products, with a scale for each block of input channels. Activations stay in float."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.precision import calibration, weights
from enginesmith.compiler.precision.own_qdq import Qdq
from enginesmith.compiler.precision.qdq import Recipe
from enginesmith.compiler.precision.search import Task
from enginesmith.compiler.support.quantisation import output_axis

SIZES = (64, 32)  # of blocks; TensorRT fuses these, and 128


def products(model: ir.Model) -> list[ir.Node]:
    """The matrix products whose input channels fill whole blocks. Two output channels share each byte."""
    matrices = (node for node in calibration.weighted_layers(model) if node.op_type in ("MatMul", "Gemm"))
    return [node for node in matrices if not (len(found := _matrix(node)) % SIZES[-1] or found.shape[1] % 2)]


def weight_counts(model: ir.Model) -> dict[str, int]:
    return {node.name: np.size(nodes.constant(node.inputs[1])) for node in calibration.weighted_layers(model)}  # type: ignore[arg-type]


def _matrix(node: ir.Node) -> np.ndarray:
    return np.moveaxis(np.asarray(nodes.constant(node.inputs[1])), output_axis(node), 1)


class Blocks(Qdq):
    def __init__(self, task: Task, model: ir.Model) -> None:
        super().__init__(task, model)
        self.layers = [node.name for node in products(model)]
        how = ", compensated rounding" if self.statistics else ""
        self.recipes: tuple[Recipe, ...] = tuple(Recipe(f"blocks of {size}{how}", block=size) for size in SIZES)

    def _quantise(self, recipe: Recipe, kept: Collection[str]) -> tuple[ir.Model, dict[str, str]]:
        model, followers = self.model.clone(), dict[str, str]()
        for node in (node for node in products(model) if node.name not in kept):
            exact, g = _matrix(node), Builder(model, node)
            size = next(size for size in SIZES if size <= recipe.block and len(exact) % size == 0)
            if (key := (node.name, size)) not in self._memory:
                seen = self.statistics.get(node.inputs[0].name)
                self._memory[key] = weights.in_blocks(exact, size, None if seen is None else seen.rows)
            levels, scales = self._memory[key]
            stored = levels.astype(ir.DataType.INT4.numpy()), scales
            node.replace_input_with(1, g.DequantizeLinear(*map(g.constant, stored), axis=0, block_size=size))
            node.attributes.pop("transB", None)
            followers |= {new.name: node.name for new in g.nodes}
            model.graph.insert_before(node, g.nodes)
        tidying.sweep(model)
        return model, followers
