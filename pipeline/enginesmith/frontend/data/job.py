"""The data stage: preprocess a set once, and save it with the reference's answers."""

from __future__ import annotations

from collections.abc import Mapping

from enginesmith.config.schema import DataSet
from enginesmith.core.records import Part, PreparedSet
from enginesmith.core.samples import SampleSet
from enginesmith.frontend.data import datasets, images
from enginesmith.frontend.data.writer import Writer
from enginesmith.measure import parts


def prepare(
    writer: Writer, role: str, dataset: DataSet | None, known: Mapping[str, list[Part]], white: int
) -> PreparedSet:
    result = writer.result
    if dataset and dataset.images:
        paths = (item.content for item in datasets.items(dataset, writer.signature, labelled=False))
        result.white = max(white, images.white_level(paths, result.warnings.append))
    if dataset is None:
        writer.synthesise()
    else:
        (writer.evaluate if role == "evaluation" else writer.split)(dataset)
    result.parts = dict(known)
    for sample in SampleSet(writer.folder / "held_out") or SampleSet(writer.folder / "evaluation"):
        for name, found in result.parts.items():
            result.parts[name] = [parts.widened(part, sample.outputs[name]) for part in found]
    for spec in writer.signature.inputs:
        low, high = writer.extents.get(spec.name, (0, 0))
        if spec.range and spec.name in writer.extents and (low < spec.range[0] - 1e-3 or high > spec.range[1] + 1e-3):
            result.warnings.append(
                f"samples of '{spec.name}' run from {low:.4g} to {high:.4g}, outside its range {list(spec.range)}; "
                "check the preprocessing, or widen `range`"
            )
    return result
