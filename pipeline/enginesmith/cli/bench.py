"""`enginesmith bench`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from enginesmith.cli import console
from enginesmith.config.reading import Document
from enginesmith.config.schema import Benchmark
from enginesmith.core.records import Report
from enginesmith.jobs.run import started
from enginesmith.report import tables
from enginesmith.runtime.engine import host_reports, read_report
from enginesmith.stages import bench, output


def options_for(path: Path, given: dict[str, Any]) -> Benchmark:
    """The deploy's own, with the command line's on top."""
    stored = path / "bundle/bundle.json"
    settings = output.StoredBundle.read(stored).config.get("benchmark") if stored.exists() else None
    changes = {key: value for key, value in given.items() if value is not None}
    return Document("bench", Path.cwd(), (settings or {}) | changes).validate(Benchmark)


def every_host(folder: Path) -> dict[str, Report]:
    deployed = read_report(folder)
    return {"deploy": deployed} | {home.name: report for home, report in host_reports(folder, deployed)}


def show(reports: dict[str, Report], csv: Path | None) -> None:
    rows = [row for name, report in reports.items() for row in tables.timing_rows(name, report)]
    rows.sort(key=lambda row: row[1])
    console.table(tables.TIMING_COLUMNS, (["" if cell is None else str(cell) for cell in row] for row in rows))
    if csv:
        tables.write_csv(csv, tables.TIMING_COLUMNS, rows)


def of_file(
    path: Path, options: Benchmark, shapes: list[str], backend: str | None, device: str | None, csv: Path | None
) -> None:
    with started(console.LiveProgress(), path.name) as run:
        report = bench.bench_file(run, path, options, shapes, backend, device)
    inputs = ", ".join(f"{spec.name} {spec.shape}" for spec in report.inputs)
    console.say(f"not verified: there is no reference. Inputs: {inputs}")
    show({"this host": report}, csv)


def of_folder(
    folder: Path, options: Benchmark, only: list[str], require: list[str], device: str | None, csv: Path | None
) -> int:
    with started(console.LiveProgress(), folder.name) as run:
        report, home = bench.bench(run, folder.absolute(), options, only, require, device)
    console.show_report(report, home)
    if csv:
        show(every_host(folder), csv)
    return int(report.status != "passed")
