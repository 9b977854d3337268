"""The precision stage."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.precision import calibration, qdq, quantising, rounding, search
from enginesmith.compiler.rewrites.legacy_files import raise_opset
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Reduced, Survey
from enginesmith.measure.bundle import Bundle


def _typed(graph: Path) -> ir.Model:
    tidying.infer_types(model := files.load(graph))
    return model


def calibrate(graph: Path, bundle: Bundle, folder: Path) -> Survey:
    """One pass over the samples, for every quantised target that has this graph."""
    if next(bundle.data("calibration", "stretched"), None) is None:
        raise EnginesmithError("no calibration sample lies within this target's `dims`")
    model = _typed(graph)
    calibration.save(calibration.collect(model, qdq.tensors_to_calibrate(model), bundle), folder)
    return Survey(work=calibration.multiply_adds(model, bundle))


def measure_ranges(graph: Path, bundle: Bundle) -> Survey:
    return Survey(unsafe=rounding.unsafe_nodes(_typed(graph), bundle))


def reduce(task: search.Task, folder: Path, only_ranks: bool = False) -> Reduced:
    raise_opset(model := _typed(task.graph), task.form.opset)
    if task.form.graph == "rounded":
        return rounding.reduce(task, model, folder)
    found = quantising.Search(task, model)
    return Reduced(recipe="", most_sensitive=found.most_sensitive()) if only_ranks else found.run(folder)
