"""Task accuracy: an engine's score beside the reference's, on the same samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from enginesmith.config.schema import Accuracy
from enginesmith.core import usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import TaskAccuracy
from enginesmith.core.samples import Arrays, Sample

_ASKED_BATCHES = 16


def top_1(outputs: Arrays, labels: np.ndarray) -> np.ndarray:
    hits: np.ndarray = next(iter(outputs.values())).argmax(-1) == labels
    return hits


class Scores:
    def __init__(self, settings: Accuracy) -> None:
        self._settings = settings
        self._metric: Callable[..., Any] = usercode.resolve(settings.metric) if settings.metric else top_1
        self._rows: list[tuple[float, float, float]] = []  # reference, engine, samples
        self._chance, self._batches = 0.0, 0

    def _score(self, outputs: Arrays, sample: Sample, count: int) -> np.ndarray:
        if sample.labels is not None and len(sample.labels) < count:  # the batch was filled up with repeats
            outputs = {n: x[: len(sample.labels)] if x.shape[:1] == (count,) else x for n, x in outputs.items()}
        try:
            return np.asarray(self._metric(outputs, sample.labels), float).reshape(-1)
        except Exception as error:
            raise EnginesmithError(f"accuracy.metric failed: {usercode.blamed(error)}") from error

    def reads(self, sample: Sample, name: str, mask: np.ndarray, count: int) -> bool:
        """Whether the score changes when these values of an output are spoilt. The first batches are asked."""
        if self._batches >= _ASKED_BATCHES or (sample.labels is not None and not len(sample.labels)):
            return False
        spoilt, before = sample.outputs[name].copy(), self._score(sample.outputs, sample, count)
        values = spoilt[mask]
        spoilt[mask] = -3 * values - np.abs(values).max(initial=0) if values.dtype.kind == "f" else ~values
        try:
            return not np.array_equal(self._score(sample.outputs | {name: spoilt}, sample, count), before)
        except EnginesmithError:
            return True

    def add(self, got: Arrays, sample: Sample, count: int) -> None:
        if sample.labels is not None and not len(sample.labels):
            return
        reference, engine = (self._score(side, sample, count) for side in (sample.outputs, got))
        if not np.isfinite(reference).all() or not reference.size or engine.shape != reference.shape:
            raise EnginesmithError("accuracy.metric must give one finite number, or one for each sample")
        count, self._batches = count if sample.labels is None else min(count, len(sample.labels)), self._batches + 1
        self._rows += [(a, b, count / len(reference)) for a, b in zip(reference, engine)]
        if self._metric is top_1:
            self._chance = 1 / next(iter(got.values())).shape[-1]

    def result(self) -> TaskAccuracy:
        if not self._rows:
            return TaskAccuracy()
        reference, engine, weights = np.array(self._rows).T
        drops = np.nan_to_num(reference - engine, nan=1e9)
        drop, count = float(np.average(drops, weights=weights)), len(drops)
        spread = 1.96 * math.sqrt(np.average((drops - drop) ** 2, weights=weights) / max(count - 1, 1))
        if self._metric is top_1:
            spread = max(spread, 3 / count)  # the rule of three: no differing sample is no proof of no drop
        mean = float(np.average(reference, weights=weights))
        return TaskAccuracy(
            metric=self._metric.__name__.replace("top_1", "top-1"),
            samples=round(weights.sum()),
            reference=mean,
            engine=mean - drop,
            drop=drop,
            drop_interval=(drop - spread, drop + spread),
            max_drop=self._settings.max_drop,
        )

    def miss(self) -> str | None:
        found = self.result()
        if found.drop is None or not self.can_decide() or found.drop <= self._settings.max_drop + 1e-9:
            return None
        return (
            f"{found.metric} falls from {found.reference:.4g} to {found.engine:.4g} on {found.samples} samples, "
            f"more than max_drop {found.max_drop:g}"
        )

    def can_decide(self) -> bool:
        """A reference that scores like chance has nothing to lose, so any engine would keep its score."""
        reference = self.result().reference
        least = self._chance + max(0.05, self._chance / 4)
        return reference is not None and (self._metric is not top_1 or reference > least)
