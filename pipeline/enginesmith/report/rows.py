"""The report's tables as plain text cells, for the terminal, the page and the summaries alike."""

from __future__ import annotations

from collections.abc import Iterable

from enginesmith.core.records import Finding, Report, TargetReport
from enginesmith.runtime import ranking

COLUMNS = ("target", "status", "error", "size", "p50 latency", "speed-up", "best rate")
NOT_FIT = "not fit to ship"


def size(count: float | None) -> str:
    if count is None:
        return ""
    return next(
        f"{count / unit:.3g} {name}"
        for name, unit in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1))
        if count >= unit or unit == 1
    )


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
    notes, accuracy, reduction = (
        [*filter(None, [target.reason]), *target.parity.notes],
        target.accuracy,
        target.reduction,
    )
    if accuracy.drop_interval:
        notes.append(
            f"{accuracy.metric} {accuracy.engine:.4g} against {accuracy.reference:.4g} on {accuracy.samples} samples "
            f"(drop {accuracy.drop:.3g}, 95% interval "
            f"{accuracy.drop_interval[0]:.3g} to {accuracy.drop_interval[1]:.3g})"
        )
    if reduction and reduction.int8_share is not None:
        notes.append(f"{reduction.int8_share:.0%} of multiply-adds in INT8 ({reduction.recipe})")
    notes += [
        f"tuned: {t.change} is {t.gain:.2f}x as fast" for t in (target.tuning.trials if target.tuning else ()) if t.won
    ]
    return notes + list(dict.fromkeys(note for timing in target.benchmarks for note in timing.notes))


def stand_in_notice(report: Report) -> str | None:
    kinds = " and ".join(
        {"weights": "random weights", "data": "synthetic calibration data"}[kind] for kind in report.stand_ins
    )
    return f"* Built on stand-ins ({kinds}): these engines are {NOT_FIT}." if kinds else None


def grouped(findings: Iterable[Finding]) -> list[tuple[Finding, int]]:
    """One finding for each line and cause, with the number of nodes."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.backend, finding.op, finding.source, finding.reason, finding.resolution), []).append(
            finding
        )
    return [(group[0], len(group)) for group in groups.values()]
