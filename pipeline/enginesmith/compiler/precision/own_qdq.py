"""INT8 and FP8 by our own Q/DQ placement, for any backend."""

from __future__ import annotations

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx_ir as ir

from enginesmith import backends
from enginesmith.backends import Grids, Runner
from enginesmith.backends.openvino import driver as openvino
from enginesmith.compiler.graphs import files, nodes
from enginesmith.compiler.precision import calibration, equalising, half, qdq, simulation
from enginesmith.compiler.precision.search import Task
from enginesmith.compiler.support.quantisation import breach
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.storage import GRAPH


class Qdq:
    recipes: tuple[qdq.Recipe, ...] = (
        qdq.Recipe("min-max"),
        qdq.Recipe("min-max, compensated rounding", correction=True),
        qdq.Recipe("min-max, SmoothQuant, compensated rounding", smoothing=True, correction=True),
        qdq.Recipe("MSE, SmoothQuant, compensated rounding", smoothing=True, clipping=True, correction=True),
    )

    def __init__(self, task: Task, model: ir.Model) -> None:
        self.task, self.model, self.form = task, model, task.form.grids or Grids(symmetric=True, top=0)
        self.statistics = calibration.load(task.statistics) if task.statistics else {}
        self.layers = [node.name for node in qdq.products(model, self.form)]
        if self.form.floating:  # its steps grow with the values, so ranges hardly matter
            self.recipes = self.recipes[:2]
        self.scores = [node.name for node in calibration.score_products(model)] if self.form.integer_scores else []
        self.in_half: Collection[str] = ()
        self._memory: dict[Any, Any] = {}

    @functools.cached_property
    def _equalised(self) -> tuple[ir.Model, dict[str, calibration.Statistics]]:
        return (copy := self.model.clone()), equalising.apply(copy, self.statistics, self.form)

    def _quantise(self, recipe: qdq.Recipe, kept: Collection[str]) -> tuple[ir.Model, dict[str, str]]:
        """A new model, and for each new node the layer whose float type it must share."""
        model, statistics = self._equalised if recipe.smoothing else (self.model, self.statistics)
        quantiser = qdq.Quantiser(copy := model.clone(), statistics, recipe, self.form, self._memory)
        quantiser.apply({*self.layers, *self.scores} - set(kept))
        return copy, quantiser.followers

    def make(self, recipe: qdq.Recipe, kept: Collection[str]) -> ir.Model:
        copy, followers = self._quantise(recipe, kept)
        if self.in_half:
            halves = set(self.in_half) | {new for new, layer in followers.items() if layer in self.in_half}
            half.convert(copy, halves & {node.name for node in copy.graph if node.op_type != "Constant"})
        return copy

    def quantised(self, made: ir.Model, names: Collection[str]) -> set[str]:
        return {
            node.name for node in made.graph if node.name in names and nodes.made_by(node.inputs[1], "DequantizeLinear")
        }

    def open(self, made: ir.Model) -> Runner:
        if (setup := self.task.setup) is None:
            return simulation.open_model(made.clone())
        with files.temporary(made) as path:
            return backends.driver(setup).open_artifact(path, setup.changed(device="cpu"))

    def save(self, made: ir.Model, folder: Path) -> None:
        for node in made.graph if self.form.symmetric else ():
            if broken := breach(node):
                raise EnginesmithError(f"{node.op_type} node '{node.name}' {broken}")
        if self.task.form.in_ir:
            with files.temporary(made) as path:
                openvino.save_beside(self.task.graph, openvino.read_graph(path), folder)
        else:
            files.save(made, folder / GRAPH)
