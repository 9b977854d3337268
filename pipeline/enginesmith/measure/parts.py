"""The parts of an output that need a scale of their own, such as scores beside boxes or logits beside a fill value."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from enginesmith.core.records import Part

APART = 16  # the ratio at which one part could hide the error of another
ROUNDING = 2e-7  # a few units in the last place of FP32
_RESOLVED = 100  # times its noise; what is smaller is a zero that rounding has moved
_LEAST_FILL = 50
_LEAST_RUN = 16  # values


def find(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Part]:
    """From one output's values on random inputs, each with how far rounding alone moves them.

    The first part is the whole output. The others are positions along an axis whose length is fixed.
    """
    pairs = [(np.where(np.isfinite(x), x, np.nan), np.nan_to_num(moved, posinf=0)) for x, moved in pairs if x.size]
    if not any(np.isfinite(x).any() for x, _ in pairs):
        return []
    found = [_measured(pairs)]
    for axis in range(-pairs[0][0].ndim, 0):
        if len({x.shape[axis] for x, _ in pairs}) == 1 and len(groups := _groups(pairs, axis)) > 1:
            found += [_measured(pairs, axis, sorted(group.tolist())) for group in groups]
    return [part for part in found if part.axis is None or max(-part.low, part.high) > _RESOLVED * part.noise]


def widened(part: Part, array: np.ndarray) -> Part:
    """The part, having also seen this output of the reference."""
    values = array[_selector(part.axis, part.positions, array.shape)]
    values = values[np.isfinite(values)]
    values = values[np.abs(values) < _fills_from(np.abs(values), max(-part.low, part.high))]
    low, high = float(values.min(initial=part.low)), float(values.max(initial=part.high))
    return part.model_copy(update={"low": low, "high": high})


def views(
    parts: Sequence[Part], want: np.ndarray, free_axes: Sequence[int]
) -> Iterator[tuple[str, np.ndarray, float, float, float]]:
    """Each part of one call's output: its description, a mask, its offset, its usual scale and its noise.

    Along `free_axes`, whose lengths vary, parts are found anew in each call.
    """
    sizes = np.nan_to_num(np.abs(want), posinf=0) if parts else want
    for part in parts:
        offset, top = _offset(part), max(-part.low, part.high)
        mask = _selector(part.axis, part.positions, want.shape)
        ceiling = _fills_from(sizes[mask], top)
        if part.axis is not None or offset or ceiling < np.inf:
            where = [] if part.axis is None else [f"at {_spans(part.positions)} of axis {part.axis % want.ndim}"]
            where += [f"less its offset of {offset:.4g}"] if offset else []
            where += ["without its fill values"] if ceiling < np.inf else []
            yield ", ".join(where), mask & (sizes < ceiling), offset, top - abs(offset), part.noise
    for axis in free_axes if parts and not _are_scores(parts[0].low, parts[0].high) else ():
        for positions in _small_runs(sizes, axis):
            mask = _selector(axis, positions, want.shape)
            yield f"in its small values along axis {axis}", mask, 0.0, 0.0, parts[0].noise


def _are_scores(low: float, high: float) -> bool:
    """Values from 0 to 1 count from zero and share one scale, however small some are."""
    return low >= 0 and high <= 1


def _offset(part: Part) -> float:
    varies = part.high - part.low > _RESOLVED * part.noise
    return min(max(0.0, part.low), part.high) if varies and not _are_scores(part.low, part.high) else 0.0


def _selector(axis: int | None, positions: Any, shape: tuple[int, ...]) -> np.ndarray:
    if axis is None:
        return np.ones(shape, bool)
    chosen = np.isin(np.arange(shape[axis]), positions)
    return np.broadcast_to(chosen.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))), shape)


def _measured(pairs: Sequence[tuple[np.ndarray, np.ndarray]], axis: int | None = None, positions: Any = ()) -> Part:
    values, moved = (
        np.concatenate([x.ravel() if axis is None else x.take(positions, axis).ravel() for x in side])
        for side in zip(*pairs)
    )
    sizes = np.abs(values)
    kept = sizes < _fills_from(sizes[~np.isnan(sizes)], 0.0)
    low, high = (float(values[kept].min()), float(values[kept].max())) if kept.any() else (0.0, 0.0)
    noise = max(float(moved[kept].max(initial=0)), ROUNDING * max(-low, high))
    return Part(axis=axis, positions=list(positions), low=low, high=high, noise=noise)


def _fills_from(sizes: np.ndarray, usual: float) -> float:
    """The magnitude at which fill values start: a few large levels, far above everything else."""
    if sizes.max(initial=0) < max(_LEAST_FILL, 8 * usual):
        return np.inf
    above = np.unique(sizes[sizes > usual])
    below = np.concatenate([[usual], above[:-1]])
    for index in np.flatnonzero((above >= _LEAST_FILL) & (above >= 8 * below)):
        if (usual or index >= 8) and len(np.unique(np.round(8 * np.log2(above[index:])))) <= 6:
            return float(above[index])
    return np.inf


def _groups(pairs: Sequence[tuple[np.ndarray, np.ndarray]], axis: int) -> list[np.ndarray]:
    """The positions along an axis, largest first, cut where their magnitudes lie far apart."""
    rows = np.concatenate([np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x, _ in pairs])
    low, high = np.nan_to_num(np.fmin.reduce(rows)), np.nan_to_num(np.fmax.reduce(rows))
    top, spread, firing = np.maximum(-low, high), high - low, np.count_nonzero(rows, axis=0) / len(rows)
    order = np.argsort(-top, kind="stable")[: np.count_nonzero(top)]
    cuts = [0]
    for cut in 1 + np.flatnonzero(top[order[:-1]] >= APART * top[order[1:]]):
        upper, lower = order[cuts[-1] : cut], order[cut:]
        # One position of many can lie near zero by chance. It then still moves as much as the others.
        distinct = len(lower) >= 4 or top[upper[-1]] >= _LEAST_FILL or 4 * spread[lower].max() <= spread[upper].max()
        rest = order[cuts[-1] :]
        if distinct and firing[lower].mean() >= 0.25 and not _are_scores(low[rest].min(), high[rest].max()):
            cuts.append(int(cut))
    return np.split(order, cuts[1:])


def _small_runs(sizes: np.ndarray, axis: int) -> Iterator[range]:
    """Stretches of an axis that are far smaller than their neighbours, and start and end abruptly."""
    rows = np.moveaxis(sizes, axis, 0).reshape(sizes.shape[axis], -1) if sizes.size else np.zeros((0, 1))
    profile = rows.max(1)
    top = profile.max(initial=0)
    edges = np.flatnonzero(np.diff(APART * profile <= top, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in edges[(edges[:, 1] - edges[:, 0]) * rows.shape[1] >= _LEAST_RUN]:
        inner = range(start + (start > 0), stop - (stop < len(rows)))  # a neighbour may be small by chance
        values, sides = rows[inner.start : inner.stop], (profile[max(start - 4, 0) : start], profile[stop : stop + 4])
        abrupt = all(side.max() >= APART * values.max(initial=0) for side in sides if side.size)
        if abrupt and values.max(initial=0) > 1e-5 * top and np.count_nonzero(values) >= values.size / 4:
            yield inner


def _spans(positions: Sequence[int]) -> str:
    runs = [[at for _, at in run] for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(words[:3]) + (" and so on" if len(words) > 3 else "")
