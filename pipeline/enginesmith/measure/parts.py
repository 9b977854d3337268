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
_MOST_OFFSETS = 4  # more are the nearly constant answers of an untrained network
_LONGEST_PERIOD = 128


def find(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Part]:
    """From one output's values on random inputs, each with how far rounding alone moves them.

    The first part is the whole output. The others are positions along an axis whose length is fixed. One with no
    positions stands for small values whose place depends on the axis's length.
    """
    pairs = [(x, np.nan_to_num(moved, posinf=0)) for x, moved in pairs if np.isfinite(x).any()]
    if not pairs:
        return []
    rounding = max(ROUNDING, float(np.finfo(pairs[0][0].dtype).eps) / 8)
    pairs = [(np.where(np.isfinite(x), x, np.float32(np.nan)), moved) for x, moved in pairs]
    found = [_measured(pairs, rounding)]
    sizes = [np.nan_to_num(np.abs(x)) for x, _ in pairs]
    fill = min(_fills_from(one, _top(found[0])) for one in sizes)
    for axis in range(-pairs[0][0].ndim, 0):
        if len({x.shape[axis] for x, _ in pairs}) == 1 and len(groups := _groups(pairs, axis, fill)) > 1:
            for positions in (sorted(group.tolist()) for group in groups):
                own = [(x.take(positions, axis), moved.take(positions, axis)) for x, moved in pairs]
                found.append(_measured(own, rounding, axis, positions))
        small = [
            (x.take(run, axis), moved.take(run, axis))
            for (x, moved), one in zip(pairs, sizes)
            for run in _small_runs(one, axis, _top(found[0]))
        ]
        if small and not _are_scores(found[0].low, found[0].high):
            found.append(_measured(small, rounding, axis))
    return [part for part in found if part.axis is None or _top(part) > _RESOLVED * part.noise]


def widened(part: Part, array: np.ndarray) -> Part:
    """The part, having also seen this output of the reference."""
    values = array[_selector(part.axis, part.positions, array.shape)]
    values = values[np.isfinite(values)]
    values = values[np.abs(values) < _fills_from(np.abs(values), _top(part))]
    low, high = float(values.min(initial=part.low)), float(values.max(initial=part.high))
    return part.model_copy(update={"low": low, "high": high})


def views(
    parts: Sequence[Part], want: np.ndarray, free_axes: Sequence[int]
) -> Iterator[tuple[str, np.ndarray, float, float, float]]:
    """One call's whole output and then each part: its description, a mask, its offset, its usual scale and its noise.

    Along `free_axes`, whose lengths vary, the places of small values are found anew in each call.
    """
    finite = np.isfinite(want)
    sizes = np.abs(want, where=finite, out=np.zeros_like(want)) if parts else want
    fills = sizes >= _fills_from(sizes, _top(parts[0])) if parts else np.zeros(want.shape, bool)
    yield "", finite & ~fills, 0.0, 0.0, 0.0
    if fills.any():
        yield "in its fill values", fills, 0.0, 0.0, 0.0
    for part in parts:
        # Runtimes compute a sigmoid to a few units in the last place of 1, however small its result.
        noise = max(part.noise, ROUNDING * _are_scores(part.low, part.high))
        offset, usual = _offset(part), _top(part) - abs(_offset(part))
        if part.axis is not None and not part.positions:
            axis = part.axis % want.ndim
            for run in _small_runs(sizes, axis, _top(parts[0])) if axis in free_axes else ():
                mask = _selector(axis, run, want.shape) & finite & ~fills
                yield f"in its small values along axis {axis}", mask, 0.0, _top(part), noise
        elif part.axis is not None or offset:
            mask = _selector(part.axis, part.positions, want.shape) & finite
            mask &= sizes < _fills_from(sizes[mask], _top(part))
            where = [] if part.axis is None else [f"at {_spans(part.positions)} of axis {part.axis % want.ndim}"]
            where += [f"less its offset of about {offset:.4g}"] if offset else []
            if abs(offset) > 2 * usual and np.count_nonzero(mask) >= _LEAST_RUN:  # these count from their centre
                offset, usual = sorted([offset, want[mask].mean(dtype=float), (part.low + part.high) / 2])[1], usual / 4
            yield ", ".join(where), mask, offset, usual, noise


def _top(part: Part) -> float:
    return max(-part.low, part.high)


def _are_scores(low: float, high: float) -> bool:
    """Values from 0 to 1 count from zero and share one scale, however small some are."""
    return low >= 0 and high <= 1


def _offset(part: Part) -> float:
    """The end of the range that is nearest to zero. Values within 1 of zero, such as a saturated tanh, have none."""
    varies = part.high - part.low > _RESOLVED * part.noise
    return min(max(0.0, part.low), part.high) if varies and _top(part) > 1 else 0.0


def _selector(axis: int | None, positions: Any, shape: tuple[int, ...]) -> np.ndarray:
    if axis is None:
        return np.broadcast_to(True, shape)
    chosen = np.isin(np.arange(shape[axis]), positions)
    return np.broadcast_to(chosen.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))), shape)


def _measured(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], rounding: float, axis: int | None = None, positions: Any = ()
) -> Part:
    values, moved = (np.concatenate([x.ravel() for x in side]) for side in zip(*pairs))
    sizes = np.abs(values)
    kept = sizes < _fills_from(sizes[~np.isnan(sizes)], 0.0)
    low, high = (float(values[kept].min()), float(values[kept].max())) if kept.any() else (0.0, 0.0)
    noise = max(float(moved[kept].max(initial=0)), rounding * max(-low, high))
    return Part(axis=axis, positions=list(positions), low=low, high=high, noise=noise)


def _fills_from(sizes: np.ndarray, usual: float) -> float:
    """The magnitude at which fill values start: a few large levels, far above everything else."""
    if float(sizes.max(initial=0)) < max(_LEAST_FILL, 8 * usual):
        return np.inf
    above = np.unique(sizes[sizes > usual]).astype(float)
    below = np.concatenate([[usual], above[:-1]])
    for index in np.flatnonzero((above >= _LEAST_FILL) & (above >= 8 * below)):
        if (usual or index >= 8) and len(np.unique(np.round(8 * np.log2(above[index:])))) <= 6:
            return float(above[index])
    return np.inf


def _groups(pairs: Sequence[tuple[np.ndarray, np.ndarray]], axis: int, fill: float) -> list[np.ndarray]:
    """The positions along an axis, cut where their magnitudes or their offsets lie far apart."""
    rows = np.concatenate([np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x, _ in pairs])
    if fill < np.inf:  # where every value is that large, it may be an offset
        rows = np.where((np.abs(rows) >= fill) & (np.abs(rows) < fill).any(0), np.nan, rows)
    low, high = (np.nan_to_num(end.reduce(rows)).astype(float) for end in (np.fmin, np.fmax))
    top, spread, firing = np.maximum(-low, high), high - low, np.count_nonzero(rows, axis=0) / len(rows)
    order, raised = np.argsort(-top, kind="stable")[: np.count_nonzero(top)], _raised(low, high, pairs[0][0].ndim > 2)
    order, cuts = order[~np.isin(order, [at for group in raised for at in group])], [0]
    for cut in 1 + np.flatnonzero(top[order[:-1]] >= 4 * top[order[1:]]):
        upper, lower, rest = order[cuts[-1] : cut], order[cut:], order[cuts[-1] :]
        if top[upper[-1]] >= APART * top[lower[0]]:
            # One position of many can lie near zero by chance. It then still moves as much as the others.
            moves_less = 4 * spread[lower].max() <= spread[upper].max()
            distinct = len(lower) >= 4 or top[upper[-1]] >= _LEAST_FILL or moves_less
        else:  # several smaller steps hide as much as a large one; neighbours do not take them together by chance
            together = 2 * np.count_nonzero(np.diff(np.sort(lower)) == 1) >= len(lower)
            distinct = together and APART * top[lower[0]] <= min(top[upper[0]], spread[upper].max())
        if distinct and firing[lower].mean() >= 0.25 and not _are_scores(low[rest].min(), high[rest].max()):
            cuts.append(int(cut))
    return [group for group in (*raised, *np.split(order, cuts[1:])) if group.size]


def _raised(low: np.ndarray, high: np.ndarray, are_maps: bool) -> list[np.ndarray]:
    """Groups of positions that each stay close to a large offset.

    An untrained network's logits do so too, but have many centres, and one position at each.
    """
    spread, near = high - low, np.maximum(low, -high)
    narrow = (spread > 0) & (near >= np.maximum(APART * spread, _LEAST_FILL))
    if not narrow.any():
        return []
    width = 4 * spread[narrow].max()
    alike = np.flatnonzero((spread > width / APART) & (spread <= width) | narrow)
    alike = alike[np.argsort(low[alike])]
    groups = np.split(alike, 1 + np.flatnonzero(np.diff(low[alike]) > width))
    if len(groups) > _MOST_OFFSETS or any(np.ptp(low[group]) > width for group in groups):
        return []
    sure = narrow & (near >= 8 * APART * spread)
    return [one for one in groups if sure[one].all() or (narrow[one].all() and (are_maps or len(one) > 1))]


def _small_runs(sizes: np.ndarray, axis: int, usual: float) -> Iterator[Sequence[int]]:
    """Positions that are far smaller than their neighbours: at a regular period, or in stretches with abrupt ends."""
    if (fill := _fills_from(sizes, usual)) < np.inf and np.ptp(sizes[sizes >= fill]) == 0:
        sizes = np.where(sizes < fill, sizes, 0)
    rows = np.moveaxis(sizes, axis, 0)
    profile = rows.max(tuple(range(1, rows.ndim)), initial=0).astype(float)
    top = profile.max(initial=0)
    if not top or APART * profile.min() > top:
        return
    for period in range(2, min(len(rows) // 2, sizes.size // _LEAST_RUN, _LONGEST_PERIOD) + 1):
        if len(rows) % period == 0 and (small := APART * (folded := profile.reshape(-1, period).max(0)) <= top).any():
            places = np.flatnonzero(np.resize(small, len(rows)))
            if 4 * folded[small].max() <= folded[~small].min() and _is_alive(rows[places], top):
                yield places.tolist()
                return
    edges = np.flatnonzero(np.diff(APART * profile <= top, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in edges[(edges[:, 1] - edges[:, 0]) * rows[0].size >= _LEAST_RUN]:
        inner = range(start + (start > 0), stop - (stop < len(rows)))  # a neighbour may be small by chance
        values, sides = rows[inner.start : inner.stop], (profile[max(start - 4, 0) : start], profile[stop : stop + 4])
        abrupt = all(side.max() >= APART * float(values.max(initial=0)) for side in sides if side.size)
        if abrupt and _is_alive(values, top):
            yield inner


def _is_alive(sizes: np.ndarray, top: float) -> bool:
    return float(sizes.max(initial=0)) > 1e-5 * top and bool(np.count_nonzero(sizes) >= sizes.size / 4)


def _spans(positions: Sequence[int]) -> str:
    runs = [[at for _, at in run] for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(words[:3]) + (" and so on" if len(words) > 3 else "")
