"""The precision stage."""

from __future__ import annotations

from pathlib import Path

from enginesmith.bundle import Bundle
from enginesmith.config.targets import Target
from enginesmith.graphs import files, tidying
from enginesmith.precision import fp16, int8, layers
from enginesmith.precision.nncf_int8 import Nncf
from enginesmith.records import Reduced


def reduce(graph: Path, target: Target, bundle: Bundle, folder: Path) -> Reduced:
    model = files.load(graph)
    tidying.infer_types(model)
    if target.precision == "int8":
        return int8.Search(graph, model, target, bundle).run(folder)
    if target.backend != "openvino":
        return fp16.reduce(model, target, bundle, folder)
    Nncf(graph, model, target, bundle).save_half(layers.matching(model, target.keep_fp32), folder)
    return Reduced(recipe="FP16 weights", keep_fp32=target.keep_fp32)


def most_sensitive(graph: Path, target: Target, bundle: Bundle) -> list[str]:
    """For an INT8 engine that missed its budget although the search saw no need to rank its layers."""
    model = files.load(graph)
    tidying.infer_types(model)
    return int8.Search(graph, model, target, bundle).most_sensitive()
