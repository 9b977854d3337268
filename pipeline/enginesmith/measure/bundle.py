"""The bundle: what later stages know of a model, apart from its graph. None of them needs its code."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginesmith.config.schema import Accuracy
from enginesmith.core import samples
from enginesmith.core.precisions import PRECISIONS, Precision
from enginesmith.core.records import Exported, Parity, Part, Prepared, Signature
from enginesmith.core.samples import Sample, point_of, within
from enginesmith.core.storage import Files
from enginesmith.measure import metrics, sequences
from enginesmith.measure.accuracy import Scores, is_own, metric_of, scores_for
from enginesmith.measure.comparison import Limits
from enginesmith.measure.examples import Worst

GENERATED = ("samples", "drawn")
CALIBRATING = ("calibration", "stretched")
JUDGING = ("held_out", "resized", "evaluation")


@dataclass(frozen=True)
class Bundle:
    signature: Signature
    """The model's, or a target's narrower one."""
    sets: tuple[Files, ...]
    """Samples, each in a folder named after its role."""
    noise: Mapping[str, float]
    parts: Mapping[str, list[Part]]
    accuracy: Accuracy
    scored: bool = False
    """There is a task metric to take."""
    unscored: Accuracy | None = None
    """What holds in its place on a host that lacks the metric's library."""

    @classmethod
    def of(cls, model: Exported, data: Prepared, accuracy: Accuracy, *sets: Files) -> Bundle:
        scored = bool(data.counts.get("evaluation") and (data.labelled or is_own(accuracy)))
        return cls(model.signature, sets, model.noise, model.parts | data.parts, accuracy, scored)

    def narrowed(self, dims: Mapping[str, samples.Dim]) -> Bundle:
        return dataclasses.replace(self, signature=self.signature.narrowed(dims))

    def only(self, *roles: str) -> Bundle:
        """For a job that needs no more, so that other data and other budgets do not change its key."""
        sets = tuple(kept for files in self.sets if (kept := files.under(*roles)).hashes)
        scored, accuracy = self.scored and "evaluation" in roles, self.accuracy
        budget = {"max_drop": accuracy.max_drop, "metric": accuracy.metric} if scored else {}
        accuracy = Accuracy.model_construct(max_error=accuracy.max_error, **budget)  # type: ignore[arg-type]
        return dataclasses.replace(self, sets=sets, accuracy=accuracy, scored=scored)

    def without_metric(self, precision: str, passed: Parity) -> Bundle:
        """For a host without the user's code or data. What a metric has passed is held to the error that it had."""
        accuracy = Accuracy.model_construct(max_error=self.limits(PRECISIONS[precision]).held_to(passed))
        if not self.scored or is_own(self.accuracy):
            return dataclasses.replace(self, accuracy=accuracy, scored=False)
        needs_library = metric_of(self.accuracy, self.signature.steps) in metrics.OF_BOXES
        return dataclasses.replace(self, unscored=accuracy) if needs_library else self

    def on_this_host(self) -> tuple[Bundle, list[str]]:
        """As far as it can be judged here, with a note if that is less."""
        if not self.scored or self.unscored is None or metrics.has_evaluator():
            return self, []
        note = f"this host has no {metrics.EVALUATOR}, so mAP was not taken; the errors of the deploy set the limits"
        return dataclasses.replace(self, accuracy=self.unscored, scored=False), [note]

    def scores(self) -> Scores | None:
        return scores_for(self.accuracy, self.signature.steps) if self.scored else None

    def worst(self) -> Worst:
        return Worst(self.signature, self.scored and metric_of(self.accuracy, self.signature.steps) == "top1")

    def limits(self, precision: Precision) -> Limits:
        if precision.fitted and self.paths("held_out"):
            precision = dataclasses.replace(precision, calibrated=True)
        return Limits(precision, self.noise, self.accuracy.max_error, self.parts)

    def paths(self, *roles: str) -> list[Path]:
        return [path for role in roles for files in self.sets for path in files.under(role).paths().values()]

    def data(self, *roles: str) -> Iterator[Sample]:
        """The samples of these roles, in batches that the signature covers."""
        return (part for sample in samples.read(self.paths(*roles)) for part in self._fitted(sample))

    def samples(self) -> Iterator[Sample]:
        return self.data(*GENERATED)

    def count(self, sample: Sample) -> int:
        return self.signature.count(point_of(self.signature, sample.inputs))

    def _fitted(self, sample: Sample) -> Iterator[Sample]:
        signature, batch, whole = self.signature, self.signature.batch, sample.kind in ("random", "resized")
        point = point_of(signature, sample.inputs)
        if within(point, signature.dims):
            yield sample
            return
        if signature.state and not whole:
            yield from sequences.rebatched(sample, signature)
            return
        by_row = batch and all(spec.shape[:1] == [batch] for spec in (*signature.inputs, *signature.outputs))
        if whole or not batch or not by_row or not within(point | {batch: signature.dims[batch].min}, signature.dims):
            return
        sizes = signature.dims[batch].sizes
        for start in range(0, point[batch], sizes[-1]):
            count = min(point[batch] - start, sizes[-1])
            rows = start + np.arange(next(size for size in sizes if size >= count)) % count
            inputs, outputs = ({name: x[rows] for name, x in side.items()} for side in (sample.inputs, sample.outputs))
            labels = None if sample.labels is None else sample.labels[start : start + count]
            yield Sample(inputs, outputs, labels, sample.kind, noise=sample.noise)
