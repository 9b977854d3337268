"""One error for many calls: for all of the user's data, and again for each size."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from enginesmith.core.records import Point
from enginesmith.core.samples import describe

FEWEST_ROWS = 4  # an average over fewer samples is mostly chance
SLACK = 1.5  # over an error that a task metric has passed, where that metric cannot be taken
UNSEEN = ("held_out", "evaluation")
FROM_DATA = (*UNSEEN, "resized")
_STANDARD_ERRORS = 3
_USUAL = 0.95  # the share of the calls whose scatter counts in full, so that a rare fault cannot excuse its like


class Call(NamedTuple):
    """One part of one output, in one call. Both figures are largest magnitudes, sums of squares, or counts."""

    difference: float
    scale: float
    values: int
    rows: int
    kind: str
    point: Point
    outlier: float = 0.0
    """The part of the difference that one hard sample makes wherever it stands in the batch."""
    noise: float = 0.0


class Size(NamedTuple):
    error: float
    point: Point
    kind: str
    """Of generated inputs. It is empty for the user's data, and for what is made from it."""
    rows: int


class Averages:
    """Relative L2 errors, or with `counted` the shares of values that differ.

    With `are_scores`, a size has at least the data's usual scale: a frame with nothing to find has only low scores.
    """

    def __init__(self, calls: list[Call], counted: bool, are_scores: bool = False) -> None:
        self._calls, self._counted = calls, counted
        self._unseen = [call for call in calls if call.kind in UNSEEN]
        known = self._unseen or calls
        totals = np.sum([call[:2] for call in known], 0)
        self._mean = totals / (sum(call.values for call in known) or 1)
        scales = [call.scale / call.values for call in self._unseen if call.values and are_scores]
        self._least_scale = statistics.median(scales or [0.0])
        self.overall = self._error(*totals) if self._unseen else None

    def _error(self, difference: float, scale: float = 1) -> float:
        share = max(difference, 0) / (scale or 1)
        return float(share if self._counted else math.sqrt(share))

    def sizes(self) -> Iterator[Size]:
        groups = collections.defaultdict(list)
        for call in self._calls:
            groups[describe(call.point), "" if call.kind in FROM_DATA else call.kind].append(call)
        for (_, kind), group in groups.items():
            rows, values = sum(call.rows for call in group), sum(call.values for call in group)
            lacking = max(FEWEST_ROWS - rows, 0) * values / (rows or 1)
            difference, scale = np.sum([call[:2] for call in group], 0) + lacking * self._mean
            # One integer may differ by a tie, unless it is all that an engine has shown.
            spared = float(len(self._calls) > 1) if self._counted else max(call.outlier for call in group)
            scale = max(scale, self._least_scale * (values + lacking))
            yield Size(self._error(difference - spared, scale), group[0].point, kind, rows)

    def allowed(self, size: Size) -> float:
        """How far off a size may be once a metric has passed the data as a whole.

        Some samples are harder than others, so a size with few of them can be far off by the luck of the draw. How far
        is learnt from the samples of the other sizes alone.
        """
        slack = SLACK * (self.overall or 0)
        if size.kind or size.error <= slack:
            return slack
        others = [(*call[:2], call.rows) for call in self._unseen if call.point != size.point and call.scale]
        if not others:
            return slack
        differences, scales, rows = np.array(others, float).T
        scatter = np.abs(differences - scales * differences.sum() / scales.sum()) / np.sqrt(rows)
        scatter = np.minimum(scatter, np.quantile(scatter, _USUAL, method="lower"))
        standard_error = np.sqrt(np.mean(scatter**2) / max(size.rows, FEWEST_ROWS)) * rows.sum() / scales.sum()
        return self._error((slack if self._counted else slack**2) + _STANDARD_ERRORS * standard_error)
