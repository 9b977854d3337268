"""What "matches" means, for every stage and precision. Nothing else reads a limit."""

from __future__ import annotations

import collections
import math
import statistics
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from enginesmith.core.errors import brief
from enginesmith.core.precisions import FP32, Precision
from enginesmith.core.records import OutputParity, Parity, Part, Point, Signature, Verdict
from enginesmith.core.samples import EDGES, Arrays, Sample, describe, point_of
from enginesmith.measure import answers, parts, sequences
from enginesmith.measure.accuracy import Scores
from enginesmith.measure.averages import FROM_DATA, SLACK, UNSEEN, Averages, Call
from enginesmith.measure.parity import largest_error, malformed, untied

NOISE_CAP = 1e-2  # the furthest that a model's own noise widens the FP32 limit
NOISE_MARGIN = 4  # a runtime rounds in other places than the probe that measured the noise
_TOUCHY = 50  # DETR's noise on one photograph in 128 is 11 times that on generated pictures
_FEW_VALUES = 16  # so few may all lie near zero by chance
_SCORES = ("scores", "labels", "count")  # of a detector; `answers` turns the last two into scores

Run = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Limits:
    """The error allowed to each output."""

    precision: Precision = FP32
    noise: Mapping[str, float] = field(default_factory=dict)
    override: float | Mapping[str, float] | None = None
    parts: Mapping[str, list[Part]] = field(default_factory=dict)

    def given(self, name: str) -> float | None:
        return self.override.get(name) if isinstance(self.override, Mapping) else self.override

    def of(self, name: str, floating: bool = True, noise: float = 0) -> float:
        """`noise` is that of one sample."""
        if self.precision.exact and not floating:
            return self.override.get(name, 0.0) if isinstance(self.override, Mapping) else 0.0
        widened = min(NOISE_MARGIN * max(self.noise.get(name, 0), noise), NOISE_CAP)
        return self.given(name) or max(self.precision.limit, widened)

    def held_to(self, parity: Parity) -> float | Mapping[str, float] | None:
        """An override for where the task metric that passed these errors cannot be taken again."""
        passed = {name: SLACK * (one.error or 0) for name, one in parity.outputs.items() if one.limit is None}
        if not passed:
            return self.override
        return {name: max(self.of(name), passed.get(name, 0)) for name in parity.outputs}


def steadiness(noise: float) -> float:
    """How many times over a model's own noise fits into the FP32 limit."""
    return FP32.limit / noise if noise else math.inf


def is_touchy(noise: Mapping[str, float]) -> bool:
    """Whether the model amplifies rounding so much that a rare real sample may take it past the FP32 limit."""
    return steadiness(max(noise.values(), default=0)) < _TOUCHY


def movement(signature: Signature, sample: Sample, shaken: Arrays) -> dict[str, float]:
    """How far each output of the shaken model is from the sample's."""
    want = sample.outputs
    if answers.CANDIDATES in want:
        shaken, want = answers.aligned(signature, sample.inputs, shaken, want)
    return {name: largest_error(shaken[name], x) if name in shaken else math.inf for name, x in want.items()}


def noise_notes(noise: Mapping[str, float]) -> Iterator[str]:
    for name, moved in noise.items():
        if (limit := Limits(noise=noise).of(name)) > FP32.limit:
            yield f"rounding alone moves output '{name}' by {moved:.1e}, so its FP32 limit is {limit:.1e}"


@dataclass(frozen=True)
class Miss:
    point: Point
    message: str


class _Finding(NamedTuple):
    name: str
    error: float
    limit: float | None
    point: Point | None
    """None for all of the user's data together."""
    where: str


class Comparison:
    """Takes an engine's outputs one sample at a time, in flat memory. With no signature, sizes have no names."""

    def __init__(self, limits: Limits, signature: Signature | None = None, scores: Scores | None = None) -> None:
        self._limits, self._signature, self._scores = limits, signature or Signature(), scores
        self._precision = limits.precision
        self._calls: dict[tuple[str, str], list[Call]] = collections.defaultdict(list)
        self._integers: set[str] = set()
        self._read: set[tuple[str, str]] = set()  # the parts that the task metric depends on
        self._made: dict[str, set[int]] = collections.defaultdict(set)  # by size, the rows made from data
        self._broken: list[Miss] = []
        self._recounted: dict[str, Miss] = {}
        self._parity = Parity(measure=self._precision.measure)

    def run(self, run: Run, samples: Iterable[Sample], whole_texts: bool = False) -> Self:
        for sample in samples:
            try:
                played = list(sequences.play(run, sample, self._signature, whole_texts))
            except Exception as error:  # each runtime has its own kinds
                point = point_of(self._signature, sample.inputs)
                self._broken.append(Miss(point, f"it fails {_where(point, sample.kind)}: {brief(error, 300)}"))
            else:
                for got, call, place in played:
                    self.add(got, call, run if place is None else None, place)
        return self

    def add(self, got: Arrays, sample: Sample, run: Run | None = None, place: Point | None = None) -> None:
        """With `run`, a batch that misses by one sample is tried again in another order. `place` is in a sequence."""
        point = point_of(self._signature, sample.inputs) if place is None else place
        rows, is_answer = self._signature.count(point), answers.CANDIDATES in sample.outputs
        if is_answer and (problem := answers.disorder(self._signature.steps, got, sample.outputs)):
            return self._broken.append(Miss(point, f"{problem} {_where(point, sample.kind)}"))
        if is_answer:
            scoring = got, replace(sample, outputs=answers.visible(sample.outputs))
            got, wanted = answers.aligned(self._signature, sample.inputs, got, sample.outputs)
        else:
            scoring = (got := untied(got, wanted := sample.outputs)), sample
        by_value = sample.kind in FROM_DATA or not self._precision.calibrated
        scored = self._scores is not None and sample.kind == "evaluation"
        fresh = self._fresh_rows(sample.inputs, point, rows) if sample.kind == "resized" else rows
        for name, want in wanted.items():
            problem = malformed(name, got, want)
            if problem and not self._is_recounted(name, got, want):
                return self._broken.append(Miss(point, f"{problem} {_where(point, sample.kind)}"))
            if problem:
                self._recounted.setdefault(name, Miss(point, f"{problem} {_where(point, sample.kind)}"))
            for part, mask, offset, usual, noise in self._views(name, want, sample.kind) if by_value else ():
                asked = np.ones(sample.outputs[name].shape, bool) if is_answer else mask
                if scored and (name, part) not in self._read and self._is_read(scoring[1], name, asked, rows):
                    self._read.add((name, part))
                if not problem:
                    ours, theirs = (x.ravel() if mask.all() else x[mask] for x in (got[name], want))
                    figures = self._figures(name, ours, theirs, offset, usual, noise)
                    call = Call(*figures, theirs.size, fresh, sample.kind, point, noise=sample.noise.get(name, 0))
                    if run and not is_answer and sample.kind in UNSEEN and self._precision.measure == "relative L2":
                        call = call._replace(outlier=self._outlier(run, sample, name, got[name], mask, call))
                    self._calls[name, part].append(call)
        if self._scores and scored:
            self._scores.add(*scoring, rows)
        if by_value:
            self._parity.shapes += [point] if point not in self._parity.shapes else []
            self._parity.samples += rows

    def _fresh_rows(self, inputs: Arrays, point: Point, rows: int) -> int:
        """Copies are one sample. Cropped to one token, every text is the same."""
        by_row = [x for x in inputs.values() if x.shape[:1] == (rows,)]
        if not by_row or len(by_row) < len(inputs):
            return rows
        seen = self._made[describe(point)]
        before = len(seen)
        seen.update(zlib.crc32(b"".join(x[row].tobytes() for x in by_row)) for row in range(rows))
        return len(seen) - before

    def _outlier(self, run: Run, sample: Sample, name: str, got: np.ndarray, mask: np.ndarray, call: Call) -> float:
        """An error that moves with its sample is no fault of this size. It counts in the figure for all the data."""
        want, allowed = sample.outputs[name], self._limits.of(name) ** 2 * call.scale
        by_row = all(x.shape[:1] == (call.rows,) for x in (want, *sample.inputs.values()))
        if call.difference <= allowed or call.rows < 2 or not by_row or want.dtype.kind != "f":
            return 0.0

        def by_sample(values: np.ndarray) -> np.ndarray:
            return np.square(np.subtract(values, want, np.zeros(want.shape), where=mask)).reshape(call.rows, -1).sum(1)

        here = by_sample(got)
        if call.difference - here.max() > allowed:
            return 0.0
        moved = by_sample(np.roll(run({key: np.roll(x, 1, 0) for key, x in sample.inputs.items()})[name], -1, 0))
        return float(np.nan_to_num(np.min([here.max(), moved[here.argmax()], call.scale / call.rows])))

    def _free_axes(self, name: str) -> list[tuple[int, str]]:
        declared = next((spec.shape for spec in self._signature.outputs if spec.name == name), [])
        return [(axis, size) for axis, size in enumerate(declared) if isinstance(size, str)]

    def _is_recounted(self, name: str, got: Arrays, want: np.ndarray) -> bool:
        """A detector may find another number of boxes. Only a task metric can judge that."""
        if not self._precision.metric_may_decide or name not in got or got[name].ndim != want.ndim:
            return False
        differing = {axis for axis, size in enumerate(want.shape) if size != got[name].shape[axis]}
        return bool(differing) and differing <= {a for a, n in self._free_axes(name) if n not in self._signature.dims}

    def _is_read(self, sample: Sample, name: str, mask: np.ndarray, rows: int) -> bool:
        return bool(self._scores and self._precision.metric_may_decide and self._scores.reads(sample, name, mask, rows))

    def _views(self, name: str, want: np.ndarray, kind: str) -> Iterator[tuple[str, np.ndarray, float, float, float]]:
        free = [axis for axis, size in self._free_axes(name) if size != self._signature.batch and kind not in EDGES]
        return parts.views(self._limits.parts.get(name, ()), want, free)

    def _figures(
        self, name: str, got: np.ndarray, want: np.ndarray, offset: float, usual: float, noise: float
    ) -> tuple[float, float]:
        if want.dtype.kind != "f":
            self._integers.add(name)
            return int(np.count_nonzero(got != want)), want.size
        difference, values = np.subtract(got, want, dtype=float), np.subtract(want, offset, dtype=float)
        if self._precision.measure == "relative L2":
            return float(difference @ difference), float(values @ values)
        floor = max(usual, 2 * NOISE_MARGIN * noise / self._limits.of(name))
        return float(np.abs(difference, difference).max(initial=0)), float(np.abs(values, values).max(initial=floor))

    def _judged(self, name: str, calls: list[Call], waived: bool) -> Iterator[_Finding]:
        """Each generated sample stands alone. Averages are taken over the user's data, and again for each size."""
        counted = name in self._integers
        limit = self._limits.of(name, not counted)
        if self._precision.exact or not (counted or self._precision.measure == "relative L2"):
            # Among many calls, one has all its values near zero by chance.
            many = [call for call in calls if call.kind in (*FROM_DATA, "drawn") or 0 < call.values < _FEW_VALUES]
            typical = statistics.median(call.scale for call in many) if many and not counted else 0.0
            for call in calls:
                by_chance = call.kind in (*FROM_DATA, "drawn") or call.values < _FEW_VALUES
                scale = max(call.scale, typical * by_chance)
                own = self._limits.of(name, not counted, call.noise)
                yield _Finding(name, call.difference / (scale or 1), own, call.point, _where(call.point, call.kind))
            return
        averages = Averages(calls, counted, self._signature.steps.after == "detections" and name in _SCORES)
        if averages.overall is not None:
            is_passed = waived and not math.isnan(averages.overall)
            yield _Finding(name, averages.overall, None if is_passed else limit, None, "on unseen data")
        for size in averages.sizes():
            # The metric has judged the data as a whole, and no size may be far worse.
            own = max(limit, averages.allowed(size)) if waived and size.error > limit else limit
            where = _where(size.point, size.kind or "random")
            yield _Finding(name, size.error, None if waived and size.error <= own else own, size.point, where)

    def _findings(self) -> list[_Finding]:
        return [
            one._replace(where=f"{one.where} ({part})") if part else one
            for (name, part), calls in self._calls.items()
            for one in self._judged(name, calls, self._is_waived(name, part))
        ]

    def _is_waived(self, name: str, part: str = "") -> bool:
        read = (name, part) in self._read and not self._limits.given(name)
        return read and self._scores is not None and self._scores.can_decide()

    def misses(self) -> list[Miss]:
        misses = self._broken + [miss for name, miss in self._recounted.items() if not self._is_waived(name)]
        if self._scores and (drop := self._scores.miss()):
            misses.append(Miss({}, drop))
        for name, error, limit, point, where in self._findings():
            if limit is not None and not error <= limit:
                how = "has a relative L2 error of" if self._precision.measure == "relative L2" else "is off by"
                ranked = self._signature.steps.after in ("detections", "top_k") and name in answers.MEANING
                where += f": {answers.MEANING[name]}" if ranked else ""
                misses.append(Miss(point or {}, f"output '{name}' {how} {error:.3g} (limit {limit:.3g}) {where}"))
        if not misses and not self._parity.shapes:
            misses.append(Miss({}, "no saved sample lies within this target's `dims`, so nothing proves it"))
        return misses

    def excess(self, overall: bool = False) -> float:
        """The worst error as a multiple of its limit. `overall` leaves out the single sizes."""
        if self._broken or self._recounted or not self._parity.shapes:
            return math.inf
        judged = (one for one in self._findings() if one.limit is not None and not (overall and one.point is not None))
        return max((one.error / (one.limit or 1e-12) for one in judged), default=0.0)

    def verdict(self) -> Verdict:
        parity, misses = self._parity, self.misses()
        # For each output, what is furthest over its limit; with none over, the largest error.
        for one in sorted(
            self._findings(), key=lambda one: (one.limit is not None and one.error > one.limit, one.error)
        ):
            parity.outputs[one.name] = OutputParity(error=min(one.error, 1e30), limit=one.limit, dims=one.point or {})
        for name in self._recounted:
            parity.outputs.setdefault(name, OutputParity(error=None, limit=None))
        parity.error = max((one.error for one in parity.outputs.values() if one.error is not None), default=None)
        verdict = Verdict(failure=misses[0].message if misses else None, parity=parity)
        if self._scores:
            verdict.accuracy = self._scores.result()
            if verdict.accuracy.drop is not None and not self._scores.can_decide():
                parity.notes = ["the reference scores like chance on these labels, so the limit on error decides"]
        return verdict


def compared(got: Arrays, want: Arrays, limits: Limits | None = None) -> Comparison:
    """One call's outputs."""
    comparison = Comparison(limits or Limits())
    comparison.add(got, Sample({}, want, kind="held_out" if limits and limits.precision.calibrated else "random"))
    return comparison


def _where(point: Point, kind: str) -> str:
    edge = "edge input" if kind in EDGES else "input"
    return f"at {describe(point)}" + ("" if kind == "random" else f" on the {kind.replace('_', '-')} {edge}")
