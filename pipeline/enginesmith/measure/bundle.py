"""The bundle: everything that later stages know of a model. None of them needs its code."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from enginesmith.config.schema import Accuracy
from enginesmith.core.precisions import Precision
from enginesmith.core.records import Exported, Prepared, Signature
from enginesmith.core.samples import Sample, SampleSet, point_of, within
from enginesmith.core.storage import GRAPH
from enginesmith.core.targets import Target
from enginesmith.measure.comparison import Limits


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

    def limits(self, precision: Precision) -> Limits:
        parts = self.exported.parts | self.prepared.parts
        return Limits(precision, self.exported.noise, self.accuracy.max_error, parts)

    @property
    def scored(self) -> bool:
        """Whether there is a task metric to take."""
        return bool(self.prepared.counts.get("evaluation") and (self.prepared.labelled or self.accuracy.metric))

    def samples(self) -> Iterator[Sample]:
        """The generated samples at sizes that the signature covers."""
        saved = itertools.chain(SampleSet(self.folder / "samples"), SampleSet(self.folder / "drawn"))
        return (part for sample in saved for part in self._fitted(sample, whole=sample.kind == "random"))

    def data(self, *roles: str) -> Iterator[Sample]:
        """Sets such as `calibration`, `held_out` and `evaluation`, in batches that the signature covers."""
        saved = (sample for role in roles if self.data_folder for sample in SampleSet(self.data_folder / role))
        return (part for sample in saved for part in self._fitted(sample, whole=sample.kind == "resized"))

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
