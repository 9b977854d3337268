"""Latency and throughput, by the conventions of trtexec and benchmark_app."""

from __future__ import annotations

import resource
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith import backends, cuda
from enginesmith.config.schema import Benchmark
from enginesmith.core import host
from enginesmith.core.errors import ConfigError, suggest
from enginesmith.core.records import Measured, Percentiles, Point, Signature, TensorSpec, Timing
from enginesmith.core.samples import Arrays, Sample, corner, describe, generate, point_of
from enginesmith.core.targets import Dim, Setup
from enginesmith.cuda import clocks
from enginesmith.jobs import workers

Clock = Callable[[], float]
Workload = list[tuple[Point, Arrays]]
_BUSY_SHARE = 0.2  # of our cores' time
_WINDOW, _LONGEST = 0.3, 3.0  # seconds
_SHORTEST_WATCH = 0.25  # seconds; the kernel counts in hundredths


def percentiles(milliseconds: Sequence[float]) -> Percentiles:
    """By nearest rank, so that each figure is a time that was measured."""
    p50, p90, p99 = (sorted(milliseconds)[(len(milliseconds) * rank - 1) // 100] for rank in (50, 90, 99))
    times = np.asarray(milliseconds)
    return Percentiles(p50=p50, p90=p90, p99=p99, min=times.min(), max=times.max(), mean=times.mean(), std=times.std())


def workload(signature: Signature, samples: Iterable[Sample], batches: Sequence[int] = ()) -> Workload:
    """Inputs at each batch size and otherwise at `opt`. They come from a saved sample, whose indices are valid."""
    base, batch = corner(signature.dims, "opt"), signature.batch
    saved = next((s.inputs for s in samples if point_of(signature, s.inputs) == base), None)
    saved = saved or generate(signature, base, np.random.default_rng(0))
    if batch is None:
        return [(base, saved)]
    dim, result = signature.dims[batch], []
    smallest = dim.min or dim.multiple_of
    for size in sorted({size for size in batches if size in dim.sizes} or {smallest, *dim.opt, dim.max}):
        inputs = dict(saved)
        for spec in signature.inputs:
            for axis, (now, wanted) in enumerate(zip(spec.at(base), spec.at(base | {batch: size}))):
                if now != wanted:
                    inputs[spec.name] = inputs[spec.name].take(np.arange(wanted) % now, axis)
        result.append((base | {batch: size}, inputs))
    return result


def repeat(
    call: Callable[[], Any], seconds: float | None, iterations: int, clock: Clock = time.perf_counter
) -> list[float]:
    """Each call's milliseconds, for at least this long and this often. With no `seconds`, until they are steady."""
    times: list[float] = []
    if seconds is None:
        times = repeat(call, _WINDOW, iterations, clock)
        while not _is_steady(times) and (left := _LONGEST - sum(times) / 1e3) > _WINDOW / 10:
            times += repeat(call, min(_WINDOW, left), 1, clock)
        return times
    start = now = clock()
    while len(times) < iterations or now - start < seconds:
        before = clock()
        call()
        now = clock()
        times.append((now - before) * 1e3)
    return times


def _is_steady(times: Sequence[float]) -> bool:
    """The 95% interval of the median, which lies between two ranks for any distribution, is within 1% of it."""
    reach = min(0.98 / len(times) ** 0.5, 0.5)
    low, median, high = np.quantile(times, (0.5 - reach, 0.5, 0.5 + reach))
    return bool(max(median - low, high - median) <= 0.01 * median)


def latency(
    runner: Any, point: Point, inputs: Arrays, count: int, options: Benchmark, clock: Clock = time.perf_counter
) -> Timing:
    """One call at a time, back to back. Each shape is warmed up anew."""
    workers.progress(describe(point))
    repeat(lambda: runner(inputs), options.warmup_seconds, 1, clock)
    on_gpu = runner.device_times(inputs) is not None  # a GPU's second call at a shape captures its graph
    others = host.others_seconds()
    times = repeat(lambda: runner(inputs), options.seconds, options.iterations, clock)
    others, seconds = host.others_seconds() - others, sum(times) / 1e3
    timing = Timing(
        dims=point,
        iterations=len(times),
        latency_ms=percentiles(times),
        throughput_per_s=count * len(times) * 1e3 / sum(times),
    )
    if on_gpu:
        parts: list[dict[str, float]] = []
        repeat(lambda: parts.append(runner.device_times(inputs)), options.seconds, options.iterations, clock)
        timing.compute_ms = percentiles([part["compute"] for part in parts])
        timing.notes = _doubts(timing.compute_ms, {key: float(np.median([p[key] for p in parts])) for key in parts[0]})
    elif seconds >= _SHORTEST_WATCH and others > _BUSY_SHARE * seconds * host.cores():
        timing.notes = ["other processes were using the cores, so its times are too long; measure on an idle host"]
    return timing


def _doubts(compute: Percentiles, medians: dict[str, float]) -> list[str]:
    """trtexec's warnings."""
    doubts = []
    if compute.std > 0.025 * compute.mean:
        doubts.append(f"compute time varies by {compute.std / compute.mean:.1%}; lock the GPU's clocks")
    if medians.get("enqueue", 0) > 0.8 * compute.p50:
        doubts.append("enqueueing takes over 80% of compute time, so the host limits this engine")
    doubts += [
        f"the {copy} takes as long as the compute"
        for copy in ("upload", "download")
        if medians.get(copy, -1) >= compute.p50
    ]
    return doubts


def throughput(runner: Any, point: Point, inputs: Arrays, count: int, options: Benchmark) -> Timing:
    """As many calls in flight as the runner takes. They wait for each other, so no latency is quoted."""
    threads = runner.concurrency
    workers.progress(f"{describe(point)}, {threads} at once")

    def together(seconds: float, iterations: int) -> int:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(lambda _: len(repeat(lambda: runner(inputs), seconds, iterations)), range(threads)))

    together(options.warmup_seconds, 2)
    start = time.perf_counter()
    calls = together(options.seconds or _LONGEST, -(-options.iterations // threads))
    rate = count * calls / (time.perf_counter() - start)
    return Timing(dims=point, concurrency=threads, iterations=calls, latency_ms=None, throughput_per_s=rate)


def benchmark(
    artifact: Path, setup: Setup, signature: Signature, samples: Iterable[Sample], options: Benchmark
) -> Measured:
    backend, result = backends.driver(setup), Measured()
    work = workload(signature, samples, options.batches)
    start = time.perf_counter()
    with backend.open_artifact(artifact, setup) as runner:
        result.load_ms = (time.perf_counter() - start) * 1e3
        result.first_call_ms = repeat(lambda: runner(work[0][1]), 0, 1)[0]
        result.timings = [latency(runner, point, inputs, signature.count(point), options) for point, inputs in work]
        result.conditions = {"calls": "back to back", **runner.details(), **gpu_conditions(setup)}
        result.peak_memory_bytes = peak_memory()
    if options.concurrency:
        with backend.open_artifact(artifact, setup, throughput=True) as runner:
            if runner.concurrency > 1:
                at = -1 if setup.device_kind == "cuda" else 0
                (point, inputs), alone = work[at], result.timings[at]
                steady_after = alone.iterations * signature.count(point) / alone.throughput_per_s
                options = options.model_copy(update={"seconds": options.seconds or steady_after})
                result.timings.append(throughput(runner, point, inputs, signature.count(point), options))
    return result


def benchmark_file(
    artifact: Path, setup: Setup, given: dict[str, list[int]], options: Benchmark
) -> tuple[Signature, Measured]:
    """A dynamic first axis is a batch, of 1 unless `batches` says more. Other dynamic sizes must be given."""
    with backends.driver(setup).open_artifact(artifact, setup) as runner:
        declared = runner.input_shapes()
    for name in given.keys() - declared.keys():
        raise ConfigError(f"--shape {name}: the file has no such input; {suggest(name, declared)}")
    specs = []
    for name, (dtype, shape) in declared.items():
        if name not in given and None in shape[1:]:
            raise ConfigError(f"input '{name}' has the dynamic shape {shape}; give it with --shape {name}=1x...")
        sizes: list[int | str] = ["batch" if size is None else size for size in given.get(name, shape)]
        specs.append(TensorSpec(name=name, dtype=dtype, shape=sizes))
    batches = (
        {"batch": Dim(min=1, max=max(options.batches, default=1))} if any("batch" in s.shape for s in specs) else {}
    )
    signature = Signature(inputs=specs, dims=batches)
    return signature, benchmark(artifact, setup, signature, (), options)


def gpu_conditions(setup: Setup) -> dict[str, Any]:
    card = cuda.find_card(setup) if setup.device_kind == "cuda" else ""
    return {} if isinstance(card, str) else {"gpu": card.kind, "transfers": "included", **clocks.readings(card.bus)}


def peak_memory() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count what the parent held when it started this process
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
