"""The bundle: everything that later stages know of a model. None of them needs its code."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from enginesmith.config.schema import Accuracy
from enginesmith.core.records import Exported, Prepared, Signature
from enginesmith.core.samples import Sample, SampleSet, point_of, within
from enginesmith.core.storage import GRAPH
from enginesmith.core.targets import Target
from enginesmith.measure.parity import Limits


@dataclass(frozen=True)
class Bundle:
    folder: Path
    exported: Exported
    signature: Signature
    """The model's, or a target's narrower one."""
    accuracy: Accuracy
    data_folder: Path | None = None
    prepared: Prepared = field(default_factory=Prepared)

    @property
    def graph(self) -> Path:
        return self.folder / GRAPH

    def narrowed(self, target: Target) -> Bundle:
        return dataclasses.replace(self, signature=self.signature.narrowed(target))

    def limits(self, precision: str) -> Limits:
        return Limits(precision, self.exported.noise, self.accuracy.max_error)

    def samples(self) -> Iterator[Sample]:
        """The generated samples at sizes that the signature covers."""
        saved = SampleSet(self.folder / "samples")
        return (part for sample in saved for part in self._fitted(sample, whole=sample.kind == "random"))

    def data(self, role: str) -> Iterator[Sample]:
        """The `calibration`, `held_out` or `evaluation` set, in batches that the signature covers."""
        saved = SampleSet(self.data_folder / role) if self.data_folder else ()
        return (part for sample in saved for part in self._fitted(sample))

    def batches(self, role: str) -> int:
        return len(SampleSet(self.data_folder / role)) if self.data_folder else 0

    def count(self, sample: Sample) -> int:
        return self.signature.count(point_of(self.signature, sample.inputs))

    def _fitted(self, sample: Sample, whole: bool = False) -> Iterator[Sample]:
        signature, batch = self.signature, self.signature.batch
        point = point_of(signature, sample.inputs)
        if within(point, signature.dims):
            yield sample
            return
        by_row = batch and all(spec.shape[:1] == [batch] for spec in (*signature.inputs, *signature.outputs))
        if whole or not batch or not by_row or not within(point | {batch: signature.dims[batch].min}, signature.dims):
            return
        sizes = signature.dims[batch].sizes
        for start in range(0, point[batch], sizes[-1]):
            count = min(point[batch] - start, sizes[-1])
            rows = start + np.arange(next(size for size in sizes if size >= count)) % count
            inputs, outputs = ({name: x[rows] for name, x in side.items()} for side in (sample.inputs, sample.outputs))
            yield Sample(
                inputs, outputs, None if sample.labels is None else sample.labels[start : start + count], sample.kind
            )
