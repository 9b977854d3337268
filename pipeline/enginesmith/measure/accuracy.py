"""Task accuracy: an engine's score beside the reference's, on the same samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from enginesmith.config.schema import METRICS, Accuracy
from enginesmith.core import usercode
from enginesmith.core.errors import ConfigError, EnginesmithError, listing
from enginesmith.core.records import Signature, Steps, TaskAccuracy
from enginesmith.core.samples import Arrays, Sample
from enginesmith.measure.metrics import OF_BOXES, TALLIES

_ASKED_BATCHES = 16
_BY_STEP: dict[str | None, str] = {"detections": "map", "segments": "miou"}
_STUDENT_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36)  # at 95%, for 2 to 8 groups


def is_own(settings: Accuracy) -> bool:
    """Whether the metric is the user's code."""
    return settings.metric not in (None, *METRICS)


def metric_of(settings: Accuracy, steps: Steps) -> str | None:
    """One of METRICS, or None for the user's function."""
    return None if is_own(settings) else settings.metric or _BY_STEP.get(steps.after, "top1")


def check_outputs(settings: Accuracy, signature: Signature) -> None:
    """Refuse a metric that these outputs cannot give."""
    metric, after = metric_of(settings, signature.steps), signature.steps.after
    if settings.metric and metric and after and metric.removesuffix("50") != _BY_STEP.get(after, "top1"):
        raise ConfigError(f"accuracy.metric: {metric} does not measure the {after} of wrap.after; leave it out")
    needed = TALLIES[metric]().reads if metric in TALLIES else ("labels",) if metric and after == "top_k" else ()
    if not set(needed) <= set(names := [spec.name for spec in signature.outputs]):
        step = "detections" if metric in OF_BOXES else "segments"
        raise ConfigError(
            f"accuracy.metric: {metric} reads the outputs {listing(needed)}, and the model gives {listing(names)}; "
            + ("keep those in `outputs`, under their own names" if after else f"add {step} to wrap.after")
        )


def top_1(outputs: Arrays, labels: np.ndarray) -> np.ndarray:
    hits: np.ndarray = next(iter(outputs.values())).argmax(-1) == labels
    return hits


class Scores:
    """Of a metric that is a mean over samples: top-1, or the user's function."""

    def __init__(self, settings: Accuracy, steps: Steps | None = None) -> None:
        self._settings, self._steps = settings, steps or Steps()
        self._metric: Callable[..., Any] = usercode.resolve(str(settings.metric)) if is_own(settings) else top_1
        self._rows: list[tuple[float, float, float]] = []  # reference, engine, samples
        self._chance, self._batches = 0.0, 0

    def _score(self, outputs: Arrays, sample: Sample, count: int) -> np.ndarray:
        if sample.labels is not None and len(sample.labels) < count:  # the batch was filled up with repeats
            outputs = {n: x[: len(sample.labels)] if x.shape[:1] == (count,) else x for n, x in outputs.items()}
        if self._metric is top_1 and self._steps.after == "top_k":
            return np.asarray(outputs["labels"][:, 0] == sample.labels, float)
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
            self._chance = 1 / (self._steps.classes or next(iter(got.values())).shape[-1])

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


class SetScores(Scores):
    """Of a metric that is taken over the whole set."""

    def __init__(self, settings: Accuracy, steps: Steps) -> None:
        super().__init__(settings, steps)
        self._name = str(metric_of(settings, steps))
        self._reference, self._engine = TALLIES[self._name](), TALLIES[self._name]()
        self._count, self._result = 0, TaskAccuracy()

    def reads(self, sample: Sample, name: str, mask: np.ndarray, count: int) -> bool:
        return name in self._reference.reads

    def add(self, got: Arrays, sample: Sample, count: int) -> None:
        if sample.labels is not None:
            self._reference.add(sample.outputs, sample.labels)
            self._engine.add(got, sample.labels)
            self._count += len(sample.labels)

    def result(self) -> TaskAccuracy:
        if self._result.samples != self._count:
            self._result = self._taken()
        return self._result

    def _taken(self) -> TaskAccuracy:
        """The interval is a jackknife's: the drop is taken again without each of a few groups of the samples."""
        every = np.ones(self._count, bool)
        reference, engine = self._reference.value(every), self._engine.value(every)
        if math.isnan(reference):
            return TaskAccuracy(metric=self._name, samples=self._count)
        group = np.arange(self._count) % (len(_STUDENT_T) + 1)
        drops = [self._reference.value(group != one) - self._engine.value(group != one) for one in np.unique(group)]
        drop, drops = reference - engine, [one for one in drops if not math.isnan(one)]
        spread = _STUDENT_T[len(drops) - 2] * math.sqrt((len(drops) - 1) * np.var(drops)) if len(drops) > 1 else 1.0
        return TaskAccuracy(
            metric=self._name,
            samples=self._count,
            reference=reference,
            engine=engine,
            drop=drop,
            drop_interval=(drop - spread, drop + spread),
            max_drop=self._settings.max_drop,
        )

    def can_decide(self) -> bool:
        reference = self.result().reference
        return reference is not None and reference > self._reference.floor()


def scores_for(settings: Accuracy, steps: Steps) -> Scores:
    return (SetScores if metric_of(settings, steps) in TALLIES else Scores)(settings, steps)
