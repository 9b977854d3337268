"""INT8 by our own Q/DQ placement, for any backend."""

from __future__ import annotations

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx_ir as ir

from enginesmith import backends
from enginesmith.backends import Runner
from enginesmith.backends.openvino import driver as openvino
from enginesmith.compiler.graphs import files, nodes
from enginesmith.compiler.precision import calibration, equalising, half, qdq, simulation
from enginesmith.compiler.precision.search import Task
from enginesmith.compiler.support.quantisation import breach
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.storage import GRAPH


class Qdq:
    recipes = (
        qdq.Recipe("min-max"),
        qdq.Recipe("min-max, compensated rounding", correction=True),
        qdq.Recipe("min-max, SmoothQuant, compensated rounding", smoothing=True, correction=True),
        qdq.Recipe("MSE, SmoothQuant, compensated rounding", smoothing=True, clipping=True, correction=True),
    )

    def __init__(self, task: Task, model: ir.Model) -> None:
        assert task.form.grids is not None and task.statistics is not None
        self.task, self.model, self.form = task, model, task.form.grids
        self.statistics = calibration.load(task.statistics)
        self.layers = [node.name for node in calibration.weighted_layers(model)]
        self.scores = [node.name for node in calibration.score_products(model)] if self.form.integer_scores else []
        self.in_half: Collection[str] = ()
        self._memory: dict[Any, Any] = {}

    @functools.cached_property
    def _equalised(self) -> tuple[ir.Model, dict[str, calibration.Statistics]]:
        return (copy := self.model.clone()), equalising.apply(copy, self.statistics, self.form)

    def make(self, recipe: qdq.Recipe, kept: Collection[str]) -> ir.Model:
        model, statistics = self._equalised if recipe.smoothing else (self.model, self.statistics)
        quantiser = qdq.Quantiser(copy := model.clone(), statistics, recipe, self.form, self._memory)
        quantiser.apply({*self.layers, *self.scores} - set(kept))
        if self.in_half:
            halves = set(self.in_half) | {new for new, layer in quantiser.followers.items() if layer in self.in_half}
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
