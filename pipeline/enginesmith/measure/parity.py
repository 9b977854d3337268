"""The arithmetic of comparing arrays. `comparison` decides what passes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from enginesmith.core.samples import Arrays, Sample

TIE = 2e-4  # of the top score
SHORTEST_RANKING = 8


def untied(got: Arrays, want: Arrays) -> Arrays:
    """`got`, with tied rows of a ranked list, such as detections, in the reference's order. Rounding decides theirs."""
    for key, scores in want.items():
        is_list = scores.dtype.kind == "f" and scores.ndim == 1 and len(scores) >= SHORTEST_RANKING
        if not is_list or (np.diff(scores) > 0).any() or scores[0] == scores[-1]:
            continue
        group = [name for name, array in want.items() if array.shape[:1] == scores.shape]
        if len(group) < 2 or any(name not in got or got[name].shape != want[name].shape for name in group):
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
    if want.dtype.kind == "f" and not _agree_where_not_finite(got[name], want):
        return f"output '{name}' differs from the reference in where it is NaN or infinite"
    return None


def _agree_where_not_finite(got: np.ndarray, want: np.ndarray) -> bool:
    odd = ~(np.isfinite(want) & np.isfinite(got))
    return np.array_equal(got[odd], want[odd], equal_nan=True)


def largest_error(got: np.ndarray, want: np.ndarray) -> float:
    """The largest difference over the largest reference value; for integers, the share that differs."""
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind != "f":
        return float(np.mean(got != want)) if want.size else 0.0
    if not _agree_where_not_finite(got, want):
        return math.inf
    values = want[finite := np.isfinite(want)].astype(np.float64)
    difference, reference = (float(np.abs(part).max(initial=0)) for part in (got[finite] - values, values))
    return difference / (reference or 1.0)


def has_non_finite(samples: Iterable[Sample]) -> bool:
    return any(not np.isfinite(array).all() for sample in samples for array in sample.outputs.values())
