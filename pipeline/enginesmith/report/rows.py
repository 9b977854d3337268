"""The report's tables as plain text cells, for the terminal, the page and the summaries alike."""

from __future__ import annotations

from collections.abc import Iterable

from enginesmith.core.precisions import INT8, PRECISIONS
from enginesmith.core.records import Finding, Report, TargetReport
from enginesmith.runtime import ranking

COLUMNS = ("target", "status", "error", "size", "p50 latency", "speed-up", "best rate")
NOT_FIT = "not fit to ship"


def size(count: float | None) -> str:
    if count is None:
        return ""
    for name, unit in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= unit:
            return f"{count / unit:.3g} {name}"
    return f"{count:.3g} B"


def target_cells(report: Report, target: TargetReport) -> list[str]:
    error, gain, timed = target.parity.error, ranking.speed_up(report, target), bool(target.benchmarks)
    return [
        target.name,
        target.status + ("*" if target.stand_ins and target.status != "failed" else ""),
        "" if error is None else f"{error:.1e}",
        size(target.size_bytes),
        f"{ranking.latency_of(target):.3g} ms".replace("e+03", "e3") if timed else "",
        f"{gain:.2f}x" if gain else "",
        f"{ranking.throughput_of(target):,.1f}/s" if timed else "",
    ]


def target_notes(target: TargetReport) -> list[str]:
    accuracy, reduction = target.accuracy, target.reduction
    notes = [*filter(None, [target.reason]), *target.parity.notes]
    if target.refit:
        notes.append(": ".join(filter(None, [target.refit, target.refit_reason])))
    if accuracy.drop_interval:
        notes.append(
            f"{accuracy.metric} {accuracy.engine:.4g} against {accuracy.reference:.4g} on {accuracy.samples} samples "
            f"(drop {accuracy.drop:.3g}, 95% interval "
            f"{accuracy.drop_interval[0]:.3g} to {accuracy.drop_interval[1]:.3g})"
        )
    if reduction and (share := reduction.share or reduction.int8_share):
        what = "weights" if PRECISIONS.get(target.precision, INT8).fitted else "multiply-adds"
        notes.append(f"{share:.0%} of {what} in {target.precision.upper()} ({reduction.recipe})")
    if (timing := ranking.first_timing(target)) and timing.first_token_ms:
        notes.append(
            f"the first token takes {timing.first_token_ms.p50:.4g} ms; latency and rate are of further tokens"
        )
    if layers := target.passes.get("winograd"):
        notes.append(f"Winograd convolution in {layers} layers; the speed passes add {size(target.added_bytes)}")
    trials = target.tuning.trials if target.tuning else []
    notes += [f"tuned: {trial.change} is {trial.gain:.2f}x as fast" for trial in trials if trial.won]
    return notes + list(dict.fromkeys(note for timing in target.benchmarks for note in timing.notes))


def stand_in_notice(report: Report) -> str | None:
    words = {"weights": "random weights", "data": "synthetic calibration data"}
    kinds = " and ".join(words[kind] for kind in report.stand_ins)
    return f"* Built on stand-ins ({kinds}): these engines are {NOT_FIT}." if kinds else None


def grouped(findings: Iterable[Finding]) -> list[tuple[Finding, int]]:
    """One finding for each line and cause, with the number of nodes."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        cause = finding.backend, finding.op, finding.source, finding.reason, finding.resolution
        groups.setdefault(cause, []).append(finding)
    return [(group[0], len(group)) for group in groups.values()]
