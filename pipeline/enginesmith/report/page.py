"""report.html: one file, with no scripts and nothing to fetch."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enginesmith.core.errors import short_source
from enginesmith.core.records import Report, Timing
from enginesmith.report import plots, rows
from enginesmith.runtime import ranking


def fill(template: str, **values: Any) -> str:
    import jinja2

    loader = jinja2.PackageLoader("enginesmith.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(plots=plots, rows=rows, short_source=short_source, **values)


def render(report: Report, files: Mapping[str, Path] | None = None) -> str:
    """`files` holds the photographs that the report names."""
    timed = [target for target in report.targets if target.benchmarks]
    scored = bool(timed) and all(target.accuracy.engine is not None for target in timed)
    scores = {t.name: t.accuracy.engine if scored else t.parity.error for t in timed}
    quality = {t.name: [(ranking.latency_of(t), scores[t.name] or 0.0)] for t in timed}

    def rates(timings: list[Timing]) -> list[tuple[float, float]]:
        return [(report.signature.count(one.dims), one.throughput_per_s) for one in timings if one.concurrency == 1]

    by_batch = {target.name: rates(target.benchmarks) for target in timed}
    by_batch |= {f"PyTorch on {device}": rates(timings) for device, timings in report.baselines.items()}
    measure = timed[0].accuracy.metric if scored else "error against PyTorch"
    charts = [
        plots.chart(quality, "median latency (ms)", measure, close=scored),
        plots.chart(by_batch, "batch", "tokens a second" if report.generation else "samples a second"),
    ]
    photographs: dict[str, list[Any]] = {}
    for one in report.photographs:
        if path := (files or {}).get(one.file):
            photographs.setdefault(one.target, []).append((one, base64.b64encode(path.read_bytes()).decode()))
    return fill("report.html", report=report, charts=list(filter(None, charts)), photographs=photographs)
