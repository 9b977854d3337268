"""Comparing speeds on a machine whose own speed drifts: take turns, and look only at ratios within a turn."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith import backends
from enginesmith.core import host
from enginesmith.core.records import Signature, Trial, Tuning
from enginesmith.core.samples import Sample, corner
from enginesmith.core.targets import Setup
from enginesmith.measure import timing

LEAST_ROUNDS = 12
_TURN_SECONDS = 0.04
_NAP_SECONDS, _MOST_NAPS = 0.012, 15  # a nap spans a clock tick, at which other threads' time is counted
_LONG_MS = 250  # beside a call this long, waking the threads is too short to matter
_WORTH_A_CHANGE = 1.02


def race(calls: Sequence[Callable[[], Any]], seconds: float, rounds: int = LEAST_ROUNDS) -> np.ndarray:
    """[round, contestant] milliseconds.

    A turn is several calls, of which the quickest counts. It starts when the threads of the contestant before have
    stopped spinning. The order is shuffled, so that nobody always follows the same neighbour.
    """
    counts = [1 if timing.repeat(call, 0, 2)[-1] > _LONG_MS else 2 for call in calls]
    rng, times, start = np.random.default_rng(0), list[np.ndarray](), time.monotonic()
    while len(times) < rounds or time.monotonic() - start < seconds:
        times.append(np.empty(len(calls)))
        for index in rng.permutation(len(calls)):
            _wait_for_rest()
            times[-1][index] = min(timing.repeat(calls[index], _TURN_SECONDS, counts[index]))
    return np.array(times)


def _wait_for_rest() -> None:
    """ONNX Runtime's threads can spin for longer than a turn lasts, which would take a core from the next one."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return


def ratio(times: np.ndarray, first: int, second: int) -> tuple[float, float]:
    """The median of first's time over second's, and a value that it exceeds with about 97% confidence."""
    ratios = np.sort(times[:, first] / times[:, second])
    return float(np.median(ratios)), float(ratios[max(int(len(ratios) / 2 - np.sqrt(len(ratios))), 0)])


def race_engines(engines: Sequence[tuple[Path, Setup, Signature, Iterable[Sample]]], seconds: float) -> np.ndarray:
    """Each (artifact, setup, signature, samples) at its smallest batch, and last a yardstick that uses no runtime."""
    with contextlib.ExitStack() as stack:
        calls: list[Callable[[], Any]] = []
        for artifact, setup, signature, samples in engines:
            runner = stack.enter_context(backends.driver(setup).open_artifact(artifact, setup))
            calls.append(functools.partial(runner, timing.workload(signature, samples)[0][1]))
        values = np.random.default_rng(0).random(1 << 16, np.float32)
        return race([*calls, lambda: np.sort(values)], seconds)


def challenge(
    field: Sequence[tuple[str, Path, Setup]],
    signature: Signature,
    samples: Iterable[Sample],
    seconds: float,
    throughput: bool,
) -> Tuning:
    """Each (name, file, setup) against the first, at the `opt` sizes. At most one wins."""
    opt = corner(signature.dims, "opt")
    inputs = timing.workload(signature, samples, [opt[signature.batch]] if signature.batch else ())[0][1]
    with contextlib.ExitStack() as stack:
        calls: list[Callable[[], Any]] = []
        for _, path, setup in field:
            runner = stack.enter_context(backends.driver(setup).open_artifact(path, setup, throughput))
            if throughput:
                pool = stack.enter_context(ThreadPoolExecutor(runner.concurrency))
                calls.append(lambda r=runner, p=pool: list(p.map(r, [inputs] * 2 * host.cores())))  # type: ignore[misc]
            else:
                calls.append(functools.partial(runner, inputs))
        times = race(calls, seconds, rounds=5)
    gains = [ratio(times, 0, index) for index in range(1, len(field))]
    best = max((median for median, least in gains if least > _WORTH_A_CHANGE), default=None)
    trials = [Trial(change=name, gain=gain, won=gain == best) for (name, *_), (gain, _) in zip(field[1:], gains)]
    return Tuning(trials=trials)
