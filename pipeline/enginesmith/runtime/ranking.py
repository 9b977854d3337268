"""A report's verdict, and which engine it recommends."""

from __future__ import annotations

import math
from collections.abc import Iterable

from enginesmith.core.precisions import FP32, PRECISIONS
from enginesmith.core.records import Report, TargetReport, Timing

_NO_GAIN = "gives no speed here"


def first_timing(target: TargetReport) -> Timing | None:
    """Latency at the smallest batch."""
    return next((timing for timing in target.benchmarks if timing.latency_ms), None)


def latency_of(target: TargetReport) -> float:
    timing = first_timing(target)
    return timing.latency_ms.p50 if timing and timing.latency_ms else math.inf


def throughput_of(target: TargetReport) -> float:
    return max((timing.throughput_per_s for timing in target.benchmarks), default=0.0)


def by_latency(targets: Iterable[TargetReport]) -> list[TargetReport]:
    """The verified targets: real before stand-in, the whole range before a narrowed one, then fastest first."""
    verified = (target for target in targets if target.status == "verified")
    return sorted(verified, key=lambda target: (bool(target.stand_ins), bool(target.dims), latency_of(target)))


def baseline_device(target: TargetReport) -> str:
    return target.device if target.device.startswith("cuda") else "cpu"


def speed_up(report: Report, target: TargetReport) -> float | None:
    """Over eager PyTorch on the same device, at the same sizes."""
    own = first_timing(target)
    for timing in report.baselines.get(baseline_device(target), ()):
        if own and timing.dims == own.dims and timing.latency_ms:
            return timing.latency_ms.p50 / latency_of(target)
    return None


def _is(target: TargetReport, quality: str) -> bool:
    return getattr(PRECISIONS.get(target.precision), quality, False)  # a later release may have other precisions


def conclude(report: Report) -> None:
    failed = [target for target in report.targets if target.status == "failed"]
    if failed and not report.reason:
        report.reason = f"{failed[0].name}: {failed[0].reason}"
    report.status = "failed" if report.reason else "passed"
    report.format = max((PRECISIONS.get(target.precision, FP32).format for target in report.targets), default=1)
    if report.state or report.signature.has_formulas or any(dim.min == 0 for dim in report.dims.values()):
        report.format = max(report.format, 2)
    report.stand_ins = list(dict.fromkeys(kind for target in report.targets for kind in target.stand_ins))
    ranked = by_latency(report.targets)
    report.recommended = ranked[0].name if ranked else None
    timed = [t for t in ranked if t.benchmarks and bool(t.stand_ins) == bool(ranked[0].stand_ins)]
    report.recommended_for_throughput = max(timed, key=throughput_of).name if timed else None
    report.warnings = [warning for warning in report.warnings if _NO_GAIN not in warning]
    exact = [target for target in ranked if _is(target, "exact")]
    for target in (target for target in ranked if target.benchmarks and not _is(target, "exact")):
        alike = (t for t in exact if (t.backend, t.device, t.dims) == (target.backend, target.device, target.dims))
        if (plain := next(alike, None)) and latency_of(target) > 0.95 * latency_of(plain):
            features = " ".join(report.host.get("cpu", {}).get("features", ()))
            slow_cpu = _is(target, "calibrated") and target.device == "cpu" and "vnni" not in features
            cause = ": this CPU lacks VNNI" if slow_cpu else ""
            report.warnings.append(f"{target.name} {_NO_GAIN} over {plain.name}{cause}")
