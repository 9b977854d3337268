"""Finding the fewest layers to leave in float. Held-out samples steer it; the evaluation set never does."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from enginesmith.backends import Form, Setup
from enginesmith.core.precisions import Precision
from enginesmith.core.records import Grid
from enginesmith.jobs import workers
from enginesmith.measure.bundle import Bundle

MOST_GROUPS = 48
Group = list[str]


class Blamed(NamedTuple):
    names: Group
    error: float


class Task(NamedTuple):
    """The fields of the job `Reduce`, where they are explained."""

    graph: Path
    precision: Precision
    form: Form
    setup: Setup | None
    keep_fp32: list[str]
    data: Bundle
    statistics: Path | None
    work: dict[str, int]
    unsafe: list[str]
    search_seconds: float
    max_drop: float | None
    thorough: bool
    learnt: Sequence[Grid] = ()


class Clock:
    """Every search is bounded by its steps. The time limit only cuts one short, and that is remembered."""

    def __init__(self, seconds: float) -> None:
        self._start, self._seconds = time.monotonic(), seconds
        self.cut_short = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def steps_left(self, seconds_each: float, share: float) -> int:
        return int(min((share * self._seconds - self.elapsed) / max(seconds_each, 1e-9), 1e9))

    def spent(self, share: float = 1.0) -> bool:
        """Ask only where there is a step left to take."""
        over = self.elapsed >= share * self._seconds
        self.cut_short |= over
        return over


def _runs(names: Sequence[str], most: int) -> list[Group]:
    width = math.ceil(len(names) / most) or 1
    return [list(names[start : start + width]) for start in range(0, len(names), width)]


def rank(names: Sequence[str], error_alone: Callable[[Group], float], clock: Clock) -> list[Blamed]:
    """Runs of neighbouring layers, with the error that each causes when it alone is reduced. The worst comes first."""
    groups, start = _runs(names, MOST_GROUPS), clock.elapsed
    errors = {0: error_alone(groups[0])} if groups else {}
    if (affordable := clock.steps_left(clock.elapsed - start, 0.7)) < len(groups) - 1:
        # Longer runs of all the layers tell more than short runs of a few.
        clock.cut_short, groups = True, groups[:1] + _runs(names[len(groups[0]) :], max(affordable, 1))
    # The ends of a network are the usual suspects, so they go first in case time runs out.
    for index in sorted(range(1, len(groups)), key=lambda index: min(index, len(groups) - 1 - index)):
        if clock.spent(0.7):
            break
        workers.progress("ranking layers by sensitivity", len(errors) / len(groups))
        errors[index] = error_alone(groups[index])
    return sorted((Blamed(groups[index], errors[index]) for index in errors), key=lambda one: -one.error)


def fewest(most: int, good_enough: Callable[[int], bool], clock: Clock) -> None:
    """Try counts up to `most`, doubling and then halving the gap, to find the least that is good enough."""
    low, high = 0, None
    while (low < most if high is None else high - low > 1) and not clock.spent():
        count = min(max(2 * low, 1), most) if high is None else (low + high) // 2
        workers.progress(f"trying {count} of {most} in float", low / (high or most))
        low, high = (low, count) if good_enough(count) else (count, high)
