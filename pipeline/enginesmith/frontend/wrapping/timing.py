"""Eager PyTorch beside an engine that takes frames. Only the model is timed, so our host code flatters no engine."""

from __future__ import annotations

from enginesmith.config.schema import Benchmark, Blueprint
from enginesmith.core.records import Timing
from enginesmith.frontend.baseline import Eager, built_for
from enginesmith.frontend.wrap.subject import Wrapped
from enginesmith.measure import timing
from enginesmith.measure.bundle import Bundle


def benchmark(config: Blueprint, bundle: Bundle, device: str, options: Benchmark) -> list[Timing]:
    subject, signature = built_for(config, device), bundle.signature
    eager, prepared = Eager(subject, device), Wrapped(subject, None).before
    work = timing.workload(signature, bundle.samples(), options.batches)
    return [timing.latency(eager, point, prepared(inputs), signature.count(point), options) for point, inputs in work]
