"""One night: deploy each config, gate its engines, and promote those that pass."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from enginesmith.config.reading import Document, read_config
from enginesmith.config.schema import Config
from enginesmith.config.targets import Target
from enginesmith.core import storage
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import Report, TargetReport
from enginesmith.jobs.job import Place
from enginesmith.jobs.run import Progress, Run, started
from enginesmith.jobs.workers import Pool
from enginesmith.measure.accuracy import is_own
from enginesmith.measure.bundle import Bundle
from enginesmith.nightly import gates, store, summaries
from enginesmith.nightly.cluster import Cluster, connected
from enginesmith.nightly.fleet import Node
from enginesmith.nightly.history import History, Result
from enginesmith.nightly.plan import Plan
from enginesmith.report import secrets
from enginesmith.runtime import ranking
from enginesmith.runtime.engine import settings_of
from enginesmith.stages import output
from enginesmith.stages.deploy import execute


@dataclass
class Night:
    plan: Plan
    history: History
    number: int
    revision: str | None
    pool: Pool
    progress: Progress
    force: bool
    accept: bool
    cluster: Cluster | None = None

    def job(self, config: Config) -> list[Result]:
        out = self.plan.store / "nights" / str(self.number) / config.name
        with started(self.progress, config.name, config.timeout, self.force, self.pool) as run:
            run.deadline, run.proves_anew = time.monotonic() + self.plan.job_timeout, True
            work = execute(run, config, config.targets, functools.partial(self._place, run, config))
            report = work.report
            targets = report.targets if report.inputs else []
            results = [self._recorded(report, target, work.bundles.get(target.name)) for target in targets]
            for target, result in zip(report.targets, results):
                report.warnings += [f"{target.name}: {note}" for note in self._not_applied(target, result)]
            for warning in report.warnings:
                with run.step(config.name) as notes:
                    notes.append(f"warning: {warning}")
            out = output.publish(out, report, work.files, run.cache)
            if not report.inputs:
                return [Result(night=self.number, config=config.name, reason=report.reason)]
            for target, result in zip(report.targets, results):
                if result.outcome != "promoted":
                    continue
                earlier = self._earlier(result)
                result.baseline = not earlier
                try:
                    place = self._place(run, config, settings_of(target))
                    result.reason = gates.judge(place, self.plan.gates, self.plan.store, out, target, result, earlier)
                    if result.reason is None:
                        store.keep(self.plan.store, out, report, target)
                except EnginesmithError as error:
                    result.reason = str(error)
                if result.reason:
                    result.outcome, result.baseline = "failed", False
        return results

    def _place(self, run: Run, config: Config, target: Target) -> Place:
        """A metric is the user's code, and only the real engine shows what a CPU's lower precisions do to it."""
        if self.cluster is None or (is_own(config.accuracy) and target.device_kind == "cpu"):
            return run
        return Node(run, self.cluster, kind) if (kind := self.cluster.kind_for(target)) else run

    def _earlier(self, result: Result) -> list[Result]:
        """What a result is held to."""
        promoted = self.history.promoted(result.config, result.target, result.hardware)
        return [] if self.accept else list(filter(None, promoted))

    def _not_applied(self, target: TargetReport, result: Result) -> list[str]:
        if result.outcome != "promoted" or self.accept:
            return []
        if earlier := self._earlier(result):
            return gates.not_applied(target, result, earlier)
        past = self.history.results(config=result.config)
        elsewhere = [old for old in past if (old.target, old.outcome) == (result.target, "promoted")]
        return [
            f"no gate was applied: night {old.night} ran on other hardware ({old.hardware})" for old in elsewhere[-1:]
        ]

    def _recorded(self, report: Report, target: TargetReport, bundle: Bundle | None) -> Result:
        host = target.node or report.host
        cpu = host["cpu"]
        outcome = {"verified": "promoted", "built": "awaiting a GPU"}.get(target.status, target.status)
        makings = {f"{name} version": version for name, version in (report.host["versions"] | host["versions"]).items()}
        makings |= {f"{target.backend} version": target.version, "commit": self.revision, "model": report.model_hash}
        makings |= {"options": target.options, "precision": target.precision}
        makings["data"] = None
        if bundle and bundle.limits(PRECISIONS[target.precision]).precision.calibrated:
            makings["data"] = next(files.digest for files in bundle.only("calibration").sets)
        figures = {
            "hardware": target.hardware or f"{cpu['name']}, {cpu['cores']} cores, {' '.join(cpu['features'])}",
            "outcome": "stand-in" if target.stand_ins and target.artifact else outcome,
            "engine": store.engine_hash(report, target) if target.artifact else None,
            "latency_ms": ranking.latency_of(target) if target.benchmarks else None,
            "size_bytes": target.size_bytes,
            "error": target.parity.error,
            "accuracy": target.accuracy.engine,
        }
        names = {"night": self.number, "config": report.name, "target": target.name}
        return Result.model_validate(names | figures | {"reason": target.reason, "makings": makings})


def read_plan(path: Path) -> Plan:
    plan = Document.read(path).validate(Plan)
    plan.configs = [config for config in plan.configs if config != path.resolve()]  # a wildcard may take in the plan
    return plan


def _revision(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        asked = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=folder, capture_output=True, text=True)
        return asked.stdout.strip() if asked.returncode == 0 else None
    return None


def run_night(
    path: Path, progress: Progress, force: bool = False, accept: bool = False, pool: Pool | None = None
) -> tuple[list[Result], Path]:
    """The night's results, and the folder with its summaries."""
    plan, revision = read_plan(path), _revision(path.absolute().parent)
    plan.store.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(FileLock(plan.store / ".lock"))  # a second night waits its turn
        history = stack.enter_context(contextlib.closing(History(plan.store, create=True)))
        cluster = stack.enter_context(connected(plan.ray)) if plan.ray else None
        number = history.begin(storage.value_hash([plan, accept, *map(storage.file_hash, plan.configs)]), revision)
        pool = pool or stack.enter_context(Pool())
        night = Night(plan, history, number, revision, pool, progress, force, accept, cluster)
        owners: dict[str, Path] = {}
        for file in plan.configs:
            name = file.stem
            try:
                config = read_config(file)
                if (owner := owners.setdefault(config.name, file)) != file:
                    name = str(file)
                    raise EnginesmithError(f"{owner} is also called '{config.name}'; give each its own `name`")
                name = config.name
                results = history.results(number, name) or night.job(config)
            except EnginesmithError as error:
                results = [Result(night=number, config=name, reason=str(error))]
            for result in results:
                result.reason = result.reason and secrets.redact(result.reason)
            history.add(results)
            for result in (result for result in results if result.outcome == "promoted"):
                store.link(plan.store, result)
        folder = plan.store / "nights" / str(number)
        summaries.write(history, number, folder, plan.store)
        history.finish(number)
        store.prune(plan.store, history.results(), number - plan.keep_nights + 1)
        return history.results(number), folder
