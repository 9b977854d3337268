"""A night for CI and for people: JUnit XML, Markdown, and a page of trends."""

from __future__ import annotations

import collections
import re
from pathlib import Path
from xml.etree import ElementTree

from enginesmith.nightly.history import History, Result
from enginesmith.report import page, plots, rows

COLUMNS = ("night", "config", "target", "outcome", "p50 latency", "against promoted", "size", "error", "accuracy")
TREND_NIGHTS = 90


def cells(result: Result) -> list[str]:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    figures = [shown(result.latency_ms, "{:.4g} ms"), shown(result.slowdown, "{:+.1%}"), rows.size(result.size_bytes)]
    figures += [shown(result.error, "{:.1e}"), shown(result.accuracy, "{:.4g}")]
    return [str(result.night), result.config, result.target, result.outcome, *figures]


def junit(results: list[Result]) -> bytes:
    def legal(text: str | None) -> str:
        return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "?", text or "")

    kinds = [{"promoted": None, "failed": "failure"}.get(result.outcome, "skipped") for result in results]
    counts = {"tests": len(kinds), "failures": kinds.count("failure"), "skipped": kinds.count("skipped"), "errors": 0}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="enginesmith")
    suite.attrib |= {key: str(count) for key, count in counts.items()}
    for result, kind in zip(results, kinds):
        names = {"classname": legal(result.config), "name": legal(result.target or "export")}
        case = ElementTree.SubElement(suite, "testcase", names)
        if kind:
            ElementTree.SubElement(case, kind, message=legal(result.reason or result.outcome))
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def markdown(results: list[Result]) -> str:
    def text(value: str | None) -> str:
        return re.sub(r"([\\`*_\[\]<>|!&~@#$])", r"\\\1", " ".join((value or "").split()))

    failed = [result for result in results if result.outcome == "failed"]
    outcome = f"{len(failed)} failed" if failed else "passed"
    lines = [f"## Night {results[0].night}: {outcome}" if results else "## Nothing ran", ""]
    lines += [f"- **{text(f'{result.config} {result.target}')}**: {text(result.reason)}" for result in failed]
    table = [COLUMNS[1:], ["---"] * (len(COLUMNS) - 1)]
    table += [[text(cell) for cell in cells(result)[1:]] for result in results]
    return "\n".join([*lines, "", *(f"| {' | '.join(row)} |" for row in table), ""])


def _trend(targets: dict[str, list[Result]], figure: str) -> dict[str, list[tuple[float, float]]]:
    return {
        name: [(result.night, value) for result in series if (value := getattr(result, figure)) is not None]
        for name, series in targets.items()
    }


def trends(results: list[Result], night: int) -> str:
    groups: dict[tuple[str, str], dict[str, list[Result]]] = collections.defaultdict(dict)
    for result in (result for result in results if result.night > night - TREND_NIGHTS and result.size_bytes):
        groups[result.config, result.hardware].setdefault(result.target, []).append(result)
    figures = {"latency_ms": "median latency (ms)", "error": "error against PyTorch", "accuracy": "accuracy"}
    sections = []
    for (config, hardware), targets in groups.items():
        charts = (plots.chart(_trend(targets, figure), "night", label) for figure, label in figures.items())
        sections.append((config, hardware, list(filter(None, charts))))
    last = [(result, cells(result)) for result in results if result.night == night]
    return page.fill("trends.html", night=night, columns=COLUMNS, last=last, sections=sections)


def write(history: History, night: int, folder: Path, store: Path) -> None:
    results = history.results(night)
    folder.mkdir(parents=True, exist_ok=True)
    for home in (folder, store):
        (home / "junit.xml").write_bytes(junit(results))
        (home / "summary.md").write_text(markdown(results), encoding="utf-8")
    (store / "trends.html").write_text(trends(history.results(), night), encoding="utf-8")
