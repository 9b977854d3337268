"""The time to the first token, and for each further one."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.backends.streams import Stream, open_engine
from enginesmith.config.schema import Benchmark
from enginesmith.core import decoding
from enginesmith.core.generation import LOGITS, MASK
from enginesmith.core.records import Measured, Signature, Timing
from enginesmith.core.samples import Arrays, corner, describe, generate
from enginesmith.core.targets import Setup
from enginesmith.jobs import workers
from enginesmith.measure.timing import gpu_conditions, peak_memory, percentiles, repeat

Generate = Callable[[Arrays, int, Callable[..., None]], object]  # makes so many tokens, and calls back after each
_PROMPT, _NEW_TOKENS, _SECONDS = 16, 32, 1.0


def of_engine(runner: Any, signature: Signature) -> Generate:
    """Greedy search in which no row ends early."""
    model = signature.generation
    assert model is not None

    def run(prompt: Arrays, count: int, on_token: Callable[..., None]) -> object:
        stream = Stream(runner, signature)
        rules = decoding.rules_of(model, decoding.greedy(model) | {"max_new_tokens": count, "eos_token_id": None})
        return decoding.generate(
            lambda call: stream(stream.completed(call), [LOGITS])[LOGITS], model, prompt, rules, on_token=on_token
        )

    return run


def timings(run: Generate, signature: Signature, options: Benchmark) -> list[Timing]:
    """At each batch size, after a short prompt or an encoder's input of the `opt` size."""
    model, dim, opt = signature.generation, signature.dims["batch"], corner(signature.dims, "opt")
    assert model is not None
    length, count = min(_PROMPT, model.max_length // 4), min(_NEW_TOKENS, model.max_length // 2)
    found = []
    for batch in sorted({size for size in options.batches if size in dim.sizes} or {dim.min, *dim.opt, dim.max}):
        point = opt | {"batch": batch, "length": length, "past": 0}
        drawn = generate(signature, point, np.random.default_rng(0))
        prompt = {name: drawn[name] for name in model.source or (model.tokens, MASK)}
        prompt |= {MASK: np.ones_like(prompt[MASK])} if MASK in prompt else {}
        sizes = {name: point[name] for spec in signature.inputs if spec.name in prompt for name in _named(spec.shape)}
        workers.progress(describe(sizes))
        firsts, others = _times(run, prompt, count, options)
        found.append(
            Timing(
                dims=sizes | {"new_tokens": count},
                iterations=len(others),
                latency_ms=percentiles(others),
                first_token_ms=percentiles(firsts),
                throughput_per_s=batch * len(others) * 1e3 / sum(others),
            )
        )
    return found


def _named(shape: Sequence[int | str]) -> Iterable[str]:
    return (size for size in shape if isinstance(size, str))


def _times(run: Generate, prompt: Arrays, count: int, options: Benchmark) -> tuple[list[float], list[float]]:
    firsts, others = list[float](), list[float]()

    def once() -> None:
        marks = [time.perf_counter()]
        run(prompt, count, lambda *_: marks.append(time.perf_counter()))
        first, *rest = (np.diff(marks) * 1e3).tolist()
        firsts.append(first)
        others.extend(rest)

    repeat(lambda: run(prompt, count, lambda *_: None), options.warmup_seconds, 1)
    repeat(once, options.seconds or _SECONDS, max(math.ceil(options.iterations / count), 2))
    return firsts, others


def benchmark(artifact: Path, setup: Setup, signature: Signature, options: Benchmark) -> Measured:
    start = time.perf_counter()
    with open_engine(artifact, setup, signature) as runner:
        result = Measured(load_ms=(time.perf_counter() - start) * 1e3)
        result.timings = timings(of_engine(runner, signature), signature, options)
        result.conditions = {"calls": "greedy generation", **runner.details(), **gpu_conditions(setup)}
        result.peak_memory_bytes = peak_memory()
    return result
