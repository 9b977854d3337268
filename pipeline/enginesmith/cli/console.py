"""Progress and results on the terminal. Without one, the same comes out as plain lines."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from enginesmith.core.errors import listing
from enginesmith.core.records import Finding, Report
from enginesmith.jobs.run import Progress
from enginesmith.report import rows, secrets

_COLOURS = {"verified": "green", "built": "cyan", "skipped": "yellow", "failed": "red", "unresolved": "red"}


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 400
    return console


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    _console(stderr).print(secrets.redact(text), style=style)


def table(columns: Sequence[str], cells: Iterable[Sequence[str]]) -> None:
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in grid.columns:
        column.overflow = "fold"
    for row in cells:
        grid.add_row(*(Text(cell, _COLOURS.get(cell.rstrip("*"), "")) for cell in row))
    _console().print(grid, soft_wrap=False)


class LiveProgress(Progress):
    def __init__(self, verbose: bool = False) -> None:
        self.console, self.verbose = _console(stderr=True), verbose
        self._live = Live(console=self.console, transient=True)
        self._lines: dict[str, tuple[str, float | None]] = {}
        self._lock = threading.Lock()

    def update(self, step: str, text: str = "", share: float | None = None) -> None:
        if self.console.is_terminal:
            self._show(step, (f"{step}: {text}" if text else step, share))
        elif self.verbose and text:
            self.console.print(f"        {step}: {text}" + ("" if share is None else f" ({share:.0%})"))

    def _show(self, step: str, line: tuple[str, float | None] | None) -> None:
        """One line for each step that is under way."""
        with self._lock:
            self._lines = {key: one for key, one in (self._lines | {step: line}).items() if one}
            grid = Table.grid(padding=(0, 1))
            for text, share in self._lines.values():
                grid.add_row(Spinner("dots", Text(text)), "" if share is None else ProgressBar(1, share, width=24))
            self._live.update(grid)
            (self._live.start if self._lines else self._live.stop)()

    def finish(self, step: str, seconds: float, note: str, failed: bool) -> None:
        if self.console.is_terminal:
            self._show(step, None)
        note = "stopped" if failed else note
        style = "red" if failed else "yellow" if note.startswith("warning:") else "dim"
        self.console.print(f"{seconds:6.1f} s  {step}" + (f" ({secrets.redact(note)})" if note else ""), style=style)


def show_findings(findings: Sequence[Finding]) -> None:
    for finding, count in rows.grouped(findings):
        outcome = f"{finding.resolution} by {finding.rewrite}" if finding.rewrite else finding.resolution
        times = f"{count} x " if count > 1 else ""
        say(f"{finding.backend}: {times}{finding} [{outcome}]", _COLOURS.get(finding.resolution))


def show_report(report: Report, folder: Path, out: Path | None = None) -> None:
    say()
    show_findings([finding for finding in report.findings if finding.resolution != "unresolved"])
    if report.repairs:
        say(f"repaired at export: {listing(dict.fromkeys(repair.name for repair in report.repairs), 12)}")
    if report.inputs:
        say()
        table(rows.COLUMNS, (rows.target_cells(report, target) for target in report.targets))
        say()
        notes: dict[str, list[str]] = {}
        for target in report.targets:
            for note in rows.target_notes(target):
                notes.setdefault(note, []).append(target.name)
        for note, names in notes.items():
            say(f"{', '.join(names)}: {note}")
    for warning in report.warnings:
        say(f"warning: {warning}", "yellow")
    if notice := rows.stand_in_notice(report):
        say(notice, "bold yellow")
    if out is not None and folder != out:
        say(f"{out} keeps the engines that it had; this run's files are in {folder}")
    if report.status == "failed":
        say(f"failed: {report.reason}", "bold red", stderr=True)
    best = f", recommended: {report.recommended}" if report.recommended else ""
    say(f"{report.status} in {report.seconds:.0f} s{best}. Report: {folder / 'report.html'}", "bold")
