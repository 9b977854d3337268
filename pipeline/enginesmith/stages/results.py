"""What a run has found out about a target, and the record that is stored of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginesmith.config.targets import Target
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Capability, Finding, Measured, Reduced, TargetReport, Tuning, Verdict
from enginesmith.core.storage import Files
from enginesmith.stages.earlier import Earlier


@dataclass
class Results:
    """One thread fills it in, step by step."""

    stand_ins: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    passes: dict[str, int] = field(default_factory=dict)
    reduction: Reduced | None = None
    graph: Files | None = None
    able: Capability = field(default_factory=Capability)
    engine: Files | None = None
    tuning: Tuning | None = None
    verdict: Verdict = field(default_factory=Verdict)
    measured: Measured = field(default_factory=Measured)
    node: dict[str, Any] = field(default_factory=dict)
    status: str = "failed"
    reason: str | None = None
    earlier: Earlier | None = None
    """In a refit, the target's engines for the old weights."""
    refit: str | None = None
    refit_reason: str | None = None
    added_bytes: int = 0
    replaceable: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """A failure stops this target and no other. Nothing of it is left where a user could pick it up."""
        try:
            yield
        except EnginesmithError as error:
            self.status, self.reason, self.graph, self.engine = "failed", str(error), None, None
            self.refit = self.refit_reason = None

    def accept(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if verdict.failure:
            raise EnginesmithError(verdict.failure)

    def files(self, name: str) -> dict[str, Path]:
        return {key: path for one in (self.graph, self.engine) if one for key, path in one.paths(f"{name}/").items()}


def record(target: Target, results: Results, home: str = "") -> TargetReport:
    """`home` is the folder that holds the engine's own, where that is not the report's."""
    graph, engine, measured = results.graph, results.engine, results.measured
    stored = target.model_dump(include=set(TargetReport.model_fields) - {"options"})
    stored["options"] = target.options.model_dump(mode="json", exclude_defaults=True)
    stored |= {key: value for key, value in vars(results).items() if key in TargetReport.model_fields}
    stored |= vars(results.verdict) | vars(measured) | {"benchmarks": measured.timings}
    stored |= {"version": results.able.version, "hardware": results.able.hardware}
    if graph:
        stored["graph"] = f"{target.name}/{graph.main}"
        stored["graph_files"] = {f"{target.name}/{name}": digest for name, digest in graph.hashes.items()}
    if engine:
        stored["artifact"] = f"{home}{target.name}/{engine.main}"
        stored["files"] = {f"{home}{target.name}/{name}": digest for name, digest in engine.hashes.items()}
        stored["size_bytes"] = sum(path.stat().st_size for path in engine.paths().values())
    return TargetReport.model_validate(stored)
