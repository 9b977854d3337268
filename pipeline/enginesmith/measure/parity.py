"""What "matches" means."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from enginesmith.core.samples import Arrays, Sample

LIMITS = {"fp32": 1e-3, "fp16": 2e-2, "int8": 0.15}
TIE = 2e-4  # of the top score
SHORTEST_RANKING = 8
NOISE_CAP = 1e-2  # the furthest that a model's own noise widens the FP32 limit
NOISE_MARGIN = 4  # a runtime rounds in other places than the probe that measured the noise


@dataclass(frozen=True)
class Limits:
    """The error allowed to each output."""

    precision: str = "fp32"
    noise: Mapping[str, float] = field(default_factory=dict)
    override: float | Mapping[str, float] | None = None

    def of(self, name: str, floating: bool = True) -> float:
        given = self.override.get(name) if isinstance(self.override, Mapping) else self.override
        if self.precision == "fp32" and not floating:
            return given if given and isinstance(self.override, Mapping) else 0.0
        widened = min(NOISE_MARGIN * self.noise.get(name, 0), NOISE_CAP)
        return given or max(LIMITS[self.precision], widened)

    def excess(self, got: Arrays, want: Arrays) -> float:
        """The worst output's error as a multiple of its limit."""
        got = untied(got, want)
        ratios = (
            largest_error(got[name], array) / max(self.of(name, array.dtype.kind == "f"), 1e-12)
            for name, array in want.items()
        )
        return max(ratios, default=0.0)

    def miss(self, got: Arrays, want: Arrays) -> str | None:
        """Why these outputs do not match, if they don't."""
        got = untied(got, want)
        for name, array in want.items():
            if problem := malformed(name, got, array):
                return problem
            error, limit = largest_error(got[name], array), self.of(name, array.dtype.kind == "f")
            if error > limit:
                return f"output '{name}' is off by {error:.3g} (limit {limit:.3g})"
        return None


def untied(got: Arrays, want: Arrays) -> Arrays:
    """`got`, with tied rows of a ranked list, such as detections, in the reference's order. Rounding decides theirs."""
    for key, scores in want.items():
        if (
            scores.dtype.kind != "f"
            or scores.ndim != 1
            or len(scores) < SHORTEST_RANKING
            or (np.diff(scores) > 0).any()
        ):
            continue
        group = [name for name, array in want.items() if array.shape[:1] == scores.shape]
        if (
            len(group) < 2
            or scores[0] == scores[-1]
            or any(name not in got or got[name].shape != want[name].shape for name in group)
        ):
            continue
        ours, theirs = (
            np.hstack([side[name].reshape(len(scores), -1) / (np.abs(want[name]).max() or 1) for name in group])
            for side in (got, want)
        )
        order, free = [], np.ones(len(scores), bool)
        for row, score in enumerate(scores):
            tied = np.flatnonzero(free & (np.abs(got[key] - score) <= TIE * np.abs(scores).max()))
            order.append(tied[np.abs(ours[tied] - theirs[row]).max(1).argmin()] if tied.size else free.argmax())
            free[order[-1]] = False
        got = got | {name: got[name][order] for name in group}
    return got


def malformed(name: str, got: Arrays, want: np.ndarray) -> str | None:
    if name not in got:
        return f"output '{name}' is missing"
    if got[name].shape != want.shape:
        return f"output '{name}' has shape {list(got[name].shape)}, not {list(want.shape)}"
    if want.dtype.kind == "f" and not np.array_equal(np.isfinite(got[name]), np.isfinite(want)):
        return f"output '{name}' differs from the reference in where it is NaN or infinite"
    return None


def _finite_parts(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The difference and the reference where that is finite; None if the two disagree elsewhere."""
    finite = np.isfinite(want)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return None
    reference = want[finite].astype(np.float64)
    return got[finite] - reference, reference


def largest_error(got: np.ndarray, want: np.ndarray) -> float:
    """The largest difference over the largest reference value; for integers, the share that differs."""
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind != "f":
        return float(np.mean(got != want)) if want.size else 0.0
    if (parts := _finite_parts(got, want)) is None:
        return math.inf
    difference, reference = (float(np.abs(part).max(initial=0)) for part in parts)
    return difference / (reference or 1.0)


class RelativeL2:
    """Each output's relative L2 error over many calls; for integers, the share that differs."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}
        self._integers: set[str] = set()

    def add(self, got: Arrays, want: Arrays) -> None:
        for name, array in want.items():
            sums = self._sums.setdefault(name, np.zeros(2))
            if got[name].shape != array.shape:
                sums += (math.inf, 1)
            elif array.dtype.kind != "f":
                self._integers.add(name)
                sums += (np.count_nonzero(got[name] != array), array.size)
            else:
                parts = _finite_parts(got[name], array)
                sums += [np.square(part).sum() for part in parts] if parts else (math.inf, 1)

    def errors(self) -> dict[str, float]:
        shares = {name: float(wrong / (total or 1)) for name, (wrong, total) in self._sums.items()}
        return {name: share if name in self._integers else math.sqrt(share) for name, share in shares.items()}


def has_non_finite(samples: Iterable[Sample]) -> bool:
    return any(not np.isfinite(array).all() for sample in samples for array in sample.outputs.values())
