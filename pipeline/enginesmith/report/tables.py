"""CSV that a spreadsheet opens as it was written."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from enginesmith.core.records import Report
from enginesmith.core.samples import describe

_FIGURES = ("p50_ms", "p90_ms", "p99_ms", "compute_p50_ms", "samples_per_s")
TIMING_COLUMNS = ("host", "target", "hardware", "dims", "concurrency", *_FIGURES)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *([inert(cell) for cell in row] for row in rows)])


def timing_rows(host: str, report: Report) -> Iterator[list[Any]]:
    for target in report.targets:
        hardware = target.hardware or report.host.get("cpu", {}).get("name")
        for timing in target.benchmarks:
            times = [timing.latency_ms and getattr(timing.latency_ms, key) for key in ("p50", "p90", "p99")]
            figures = [*times, timing.compute_ms and timing.compute_ms.p50, timing.throughput_per_s]
            rounded = (figure and round(figure, 4) for figure in figures)
            yield [host, target.name, hardware, describe(timing.dims), timing.concurrency, *rounded]
