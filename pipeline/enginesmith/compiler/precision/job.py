"""The precision stage."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.precision import calibration, fp16, int8, qdq
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Record, Reduced
from enginesmith.core.targets import Target
from enginesmith.measure.bundle import Bundle


def _typed(graph: Path) -> ir.Model:
    tidying.infer_types(model := files.load(graph))
    return model


def calibrate(graph: Path, bundle: Bundle, folder: Path) -> Record:
    """One pass over the samples, for every INT8 target that has this graph."""
    if next(bundle.data("calibration", "stretched"), None) is None:
        raise EnginesmithError("no calibration sample lies within this target's `dims`")
    model = _typed(graph)
    calibration.save(calibration.collect(model, qdq.tensors_to_calibrate(model), bundle), folder)
    return Record()


def reduce(graph: Path, target: Target, bundle: Bundle, folder: Path, calibrated: Path | None = None) -> Reduced:
    """`calibrated` is the folder that `calibrate` wrote, for INT8."""
    model = _typed(graph)
    if calibrated is not None:
        return int8.Search(graph, model, target, bundle, calibrated).run(folder)
    return fp16.reduce(graph, model, target, bundle, folder)


def most_sensitive(graph: Path, target: Target, bundle: Bundle, calibrated: Path) -> list[str]:
    """For an INT8 engine that missed its budget although the search saw no need to rank its layers."""
    return int8.Search(graph, _typed(graph), target, bundle, calibrated).most_sensitive()
