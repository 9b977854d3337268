"""From a finished graph to a verified, timed engine. This half of the pipeline runs on any host, from files alone."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginesmith import backends, host, storage
from enginesmith.bundle import Bundle
from enginesmith.config.schema import Benchmark
from enginesmith.config.targets import Target
from enginesmith.data.samples import corner, describe
from enginesmith.errors import EnginesmithError
from enginesmith.records import Built, Capability, Measured, TargetReport, Verdict
from enginesmith.stages.run import FOLDER, Run

_LIBRARIES = {"onnxruntime": (), "openvino": ("openvino",), "tensorrt": ("tensorrt",), "tensorrt-rtx": ("tensorrt",)}
_RUN_TIME_OPTIONS = {"threads", "cuda_graph", "cuda_binding", "inference_precision"}


@dataclass
class Outcome:
    """A target's record, and where each of its files is now."""

    target: Target
    report: TargetReport
    files: dict[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, target: Target) -> Outcome:
        settings = target.model_dump(include={"name", "backend", "precision", "device", "optional", "dims"})
        return cls(target, TargetReport(**settings, status="failed", options=target.options.model_dump(mode="json", exclude_defaults=True)))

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
    if backends.version(target.backend) is None:
        return backends.missing(target.backend)
    if target.device_kind == "cpu":
        return probe_job(target)
    if target.device_kind != "cuda" or _has_driver():
        found: Capability = run.call("stages.engines:probe_job", target)
        return found
    # With no driver the answer depends on the installed wheels alone.
    parts = {"target": target.model_dump(include={"backend", "gpu", "options"}), "wheels": backends.installed(target.backend)}
    return run.cache.stage("probe", target.backend, parts, Capability, lambda _: (run.call("stages.engines:probe_job", target), None)).result


def judging_parts(bundle: Bundle, digests: dict[str, str]) -> dict[str, Any]:
    """What a comparison with the reference depends on."""
    return {**digests, "dims": bundle.signature.dims, "accuracy": bundle.accuracy, "processor": host.cpu()}


def make(run: Run, outcome: Outcome, bundle: Bundle, digests: dict[str, str], graph: Path, remeasure: bool = False) -> None:
    """Build and verify as far as this host can. `digests` stand for the bundle's samples and data."""
    target, report = outcome.target, outcome.report
    able = capability(run, target)
    report.version, report.hardware = able.version, able.hardware
    if not able.build and not target.optional:
        raise EnginesmithError(f"{able.reason}. Mark the target `optional: true` to skip it on such hosts")
    plugins = [run.cache.content(path) for path in getattr(target.options, "plugins", ())]
    settings = {"backend": (target.backend, target.precision, able.version), "device": able.hardware, "plugins": plugins}
    judging = judging_parts(bundle, digests)
    options: dict[str, Any] = {"runs_user_code": bool(bundle.accuracy.metric), "reusable": lambda _: not remeasure}
    runs_here, report.reason = able.run, able.reason
    if able.build:
        artifact, hashes = graph, {Path(name).name: digest for name, digest in report.graph_files.items()}
        if target.backend != "onnxruntime":
            parts = settings | {"graph": list(hashes.values()), "options": target.options.model_dump(exclude=_RUN_TIME_OPTIONS)}
            parts["signature"] = bundle.signature
            job = ("stages.engines:build_job", graph, target, bundle, FOLDER)
            built = run.stage(f"{target.name}: build", parts, Built, *job, libraries=_LIBRARIES[target.backend])
            artifact, hashes = built.folder / built.result.file, built.files
            runs_here, report.reason = runs_here and built.result.runs_here, built.result.reason or able.reason
        report.files, report.artifact = outcome.add(artifact.parent, hashes), f"{target.name}/{artifact.name}"
        report.size_bytes = sum((artifact.parent / name).stat().st_size for name in hashes)
    verdict = None
    if not runs_here or (target.precision == "fp16" and target.backend == "onnxruntime"):
        parts = judging | {"graph": storage.value_hash(list(report.graph_files.values())), "precision": target.precision}
        job = ("precision.simulation:verify_graph", graph, target, bundle)  # type: ignore[assignment]
        verdict = run.stage(f"{target.name}: compare graph", parts, Verdict, *job, **options).result
    if runs_here and not (verdict and verdict.failure):
        parts = judging | settings | {"engine": list(hashes.values()), "options": target.options}
        job = ("measure.verify:verify_artifact", artifact, target, bundle)  # type: ignore[assignment]
        verdict = run.stage(f"{target.name}: verify", parts, Verdict, *job, libraries=_LIBRARIES[target.backend], **options).result
    assert verdict is not None
    report.parity, report.accuracy, report.runtime = verdict.parity, verdict.accuracy, verdict.runtime
    if verdict.failure:
        raise EnginesmithError(verdict.failure)
    report.status = "verified" if runs_here else "built" if able.build else "skipped"


def measure(run: Run, outcome: Outcome, bundle: Bundle, options: Benchmark) -> None:
    """Time a verified engine. Timings are never cached."""
    target, report = outcome.target, outcome.report
    signature = bundle.signature.narrowed(target)
    opt = corner(signature.dims, "opt")
    if options.batches and target.max_latency_ms and signature.batch:
        options = options.model_copy(update={"batches": [*options.batches, opt[signature.batch]]})
    with run.step(f"{target.name}: benchmark"):
        artifact = outcome.files[str(report.artifact)]
        measured: Measured = run.call("measure.timing:benchmark", artifact, target, signature, bundle.folder / "samples", options)
    report.benchmarks, report.load_ms, report.first_call_ms = measured.timings, measured.load_ms, measured.first_call_ms
    report.peak_memory_bytes, report.conditions = measured.peak_memory_bytes, measured.conditions
    for timing in measured.timings:
        budget, latency = target.max_latency_ms, timing.latency_ms
        if budget and latency and timing.dims == opt and latency.p50 > budget:
            raise EnginesmithError(f"its median latency at {describe(opt)} is {latency.p50:.3g} ms, over max_latency_ms {budget:g}")


