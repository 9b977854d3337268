"""From a finished graph to a verified, timed engine. This half of the pipeline runs on any host, from files alone."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginesmith import backends
from enginesmith.config.schema import Benchmark
from enginesmith.core import host
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Built, Capability, Measured, TargetReport, Tuning, Verdict
from enginesmith.core.samples import corner, describe
from enginesmith.core.targets import Target
from enginesmith.jobs.run import FOLDER, Run
from enginesmith.measure.bundle import Bundle
from enginesmith.stages import tuning

_RUN_TIME_OPTIONS = {"threads", "cuda_graph", "cuda_binding", "inference_precision"}


@dataclass
class Outcome:
    """A target's record, and where each of its files is now."""

    target: Target
    report: TargetReport
    files: dict[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, target: Target) -> Outcome:
        settings = target.model_dump(
            include={"name", "backend", "precision", "device", "optional", "gpu", "max_latency_ms", "tune", "dims"}
        )
        return cls(
            target,
            TargetReport(
                **settings, status="failed", options=target.options.model_dump(mode="json", exclude_defaults=True)
            ),
        )

    def add(self, folder: Path, hashes: dict[str, str]) -> dict[str, str]:
        self.files |= {f"{self.target.name}/{name}": folder / name for name in hashes}
        return {f"{self.target.name}/{name}": digest for name, digest in hashes.items()}

    def fail(self, reason: str) -> None:
        """Nothing of a failed target is left where a user could pick it up. ONNX Runtime's graph is its artifact."""
        report, self.files = self.report, {}
        report.status, report.reason, report.artifact, report.graph = "failed", reason, None, None
        report.files, report.graph_files, report.size_bytes = {}, {}, None


def probe_job(target: Target) -> Capability:
    return backends.backend(target.backend).probe(target)


def build_job(graph: Path, target: Target, bundle: Bundle, folder: Path) -> Built:
    return backends.backend(target.backend).build(graph, folder, target, bundle.signature)


@functools.cache
def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def capability(run: Run, target: Target) -> Capability:
    def ask() -> Capability:
        try:
            found: Capability = run.call("stages.engines:probe_job", target)
        except EnginesmithError as error:  # a broken install or driver is a reason to skip, like a missing one
            return Capability(reason=f"needs a working {target.backend}: {error}")
        return found

    if backends.version(target.backend) is None:
        return backends.missing(target.backend)
    if target.device_kind == "cpu":
        return probe_job(target)
    if target.device_kind != "cuda" or _has_driver():
        return ask()
    # With no driver the answer depends on the installed wheels alone.
    parts = {
        "target": target.model_dump(include={"backend", "gpu", "options"}),
        "wheels": backends.installed(target.backend),
    }
    return run.cache.stage("probe", target.backend, parts, Capability, lambda _: (ask(), None)).result


def judging_parts(bundle: Bundle, digests: dict[str, str]) -> dict[str, Any]:
    """What a comparison with the reference depends on."""
    digests = {name: digest for name, digest in digests.items() if name not in ("calibration data", "stretched data")}
    return {**digests, "dims": bundle.signature.dims, "accuracy": bundle.accuracy, "processor": host.cpu()}


def make(
    run: Run,
    outcome: Outcome,
    bundle: Bundle,
    digests: dict[str, str],
    graph: Path,
    remeasure: bool = False,
    existing: TargetReport | None = None,
    graph_is_proven: bool = False,
) -> None:
    """Build and verify as far as this host can.

    `digests` stand for the bundle's samples and data. `existing` names an artifact beside the graph, to use as it is.
    """
    target, report = outcome.target, outcome.report
    able = capability(run, target)
    report.version, report.hardware, report.reason = able.version, able.hardware, able.reason
    if not able.build and not target.optional:
        raise EnginesmithError(f"{able.reason}. Mark the target `optional: true` to skip it on such hosts")
    plugins = [run.cache.content(path) for path in getattr(target.options, "plugins", ())]
    settings: dict[str, Any] = {
        "backend": (target.backend, target.precision, able.version),
        "device": able.hardware,
        "plugins": plugins,
    }
    if able.build:
        _build(run, outcome, bundle, graph, settings, existing)
    runs_here = able.run and report.reason is None
    if runs_here and target.tune:
        target = _tune(run, outcome, bundle, graph, settings, existing)
    hides_overflow = (target.backend, target.precision) == ("onnxruntime", "fp16")
    if not graph_is_proven and (not runs_here or hides_overflow):
        prove_graph(run, outcome, bundle, digests, graph, remeasure)
    if runs_here:
        parts = settings | {"engine": list(report.files.values()), "options": target.options}
        job = ("measure.verify:verify_artifact", outcome.files[str(report.artifact)])
        _judge(run, outcome, bundle, "verify", parts | judging_parts(bundle, digests), job, remeasure)
    report.status = "verified" if runs_here else "built" if able.build else "skipped"


def prove_graph(
    run: Run, outcome: Outcome, bundle: Bundle, digests: dict[str, str], graph: Path, remeasure: bool = True
) -> None:
    target = outcome.target
    parts = {
        "graph": list(outcome.report.graph_files.values()),
        "form": (target.precision, target.backend == "openvino"),
    }
    job = ("compiler.precision.simulation:verify_graph", graph)
    _judge(run, outcome, bundle, "compare graph", parts | judging_parts(bundle, digests), job, remeasure)


def _judge(
    run: Run, outcome: Outcome, bundle: Bundle, title: str, parts: dict[str, Any], job: tuple[str, Path], anew: bool
) -> None:
    target, report = outcome.target, outcome.report
    options: dict[str, Any] = {"runs_user_code": bool(bundle.accuracy.metric), "reusable": lambda _: not anew}
    verdict = run.stage(f"{target.name}: {title}", parts, Verdict, *job, target, bundle, **options).result
    report.parity, report.accuracy, report.runtime = verdict.parity, verdict.accuracy, verdict.runtime
    if verdict.failure:
        raise EnginesmithError(verdict.failure)


def _build(
    run: Run, outcome: Outcome, bundle: Bundle, graph: Path, settings: dict[str, Any], existing: TargetReport | None
) -> None:
    target, report = outcome.target, outcome.report
    if existing or target.backend == "onnxruntime":  # its portable graph is its artifact
        artifact = graph.with_name(Path(str(existing.artifact)).name) if existing else graph
        hashes = {
            Path(name).name: digest for name, digest in (existing.files if existing else report.graph_files).items()
        }
        if target.backend == "tensorrt-rtx":
            report.reason = run.call("backends.tensorrt.driver:why_not_here", artifact, target)
    else:
        parts = settings | {"graph": list(report.graph_files.values()), "signature": bundle.signature}
        parts["options"] = target.options.model_dump(exclude=_RUN_TIME_OPTIONS)
        built = run.stage(
            f"{target.name}: build", parts, Built, "stages.engines:build_job", graph, target, bundle, FOLDER
        )
        artifact, hashes = built.folder / built.result.file, built.files
        report.reason = built.result.reason or report.reason
    report.files, report.artifact = outcome.add(artifact.parent, hashes), f"{target.name}/{artifact.name}"
    report.size_bytes = sum((artifact.parent / name).stat().st_size for name in hashes)


def _tune(
    run: Run, outcome: Outcome, bundle: Bundle, graph: Path, settings: dict[str, Any], existing: TargetReport | None
) -> Target:
    """Race runtime options, and leave the outcome with the winners and their artifact."""
    result = outcome.report.tuning = outcome.report.tuning or Tuning()
    result.cpu = host.cpu()
    for goal, share in (("latency", 0.4), ("throughput", 0.2)):
        start, field = outcome.target, []
        changes = [{}, *tuning.challengers(start, goal == "throughput")]
        for change in changes:
            rival = Outcome(tuning.with_options(start, change), outcome.report.model_copy(), dict(outcome.files))
            if start.is_tensorrt and change:  # the others' options act when the file is opened
                _build(run, rival, bundle, graph, settings, existing)
            field.append((describe(change), rival.files[str(rival.report.artifact)], rival.target))
        winner, trials = tuning.race(run, goal, field, bundle, share * start.tune_seconds, goal == "throughput")
        outcome.target, result.options = field[winner][2], result.options | changes[winner]
        result.trials += trials
    if outcome.target.is_tensorrt and result.options:
        _build(run, outcome, bundle, graph, settings, existing)
    return outcome.target


def measure(run: Run, outcome: Outcome, bundle: Bundle, options: Benchmark) -> None:
    """Time a verified engine. Timings are never cached."""
    target, report = outcome.target, outcome.report
    signature = bundle.signature.narrowed(target)
    opt = corner(signature.dims, "opt")
    if options.batches and target.max_latency_ms and signature.batch:
        options = options.model_copy(update={"batches": [*options.batches, opt[signature.batch]]})
    with run.step(f"{target.name}: benchmark"):
        artifact = outcome.files[str(report.artifact)]
        measured: Measured = run.call(
            "measure.timing:benchmark", artifact, target, signature, bundle.folder / "samples", options
        )
    report.benchmarks, report.load_ms, report.first_call_ms = measured.timings, measured.load_ms, measured.first_call_ms
    report.peak_memory_bytes, report.conditions = measured.peak_memory_bytes, measured.conditions
    for timing in measured.timings:
        budget, latency = target.max_latency_ms, timing.latency_ms
        if budget and latency and timing.dims == opt and latency.p50 > budget:
            raise EnginesmithError(
                f"its median latency at {describe(opt)} is {latency.p50:.3g} ms, over max_latency_ms {budget:g}"
            )
