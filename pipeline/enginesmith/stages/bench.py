"""`bench`: build, verify and time an output folder's targets on this host, with no model code and no torch."""

from __future__ import annotations

import dataclasses
import datetime
import re
import time
from collections.abc import Sequence
from pathlib import Path

from enginesmith.config.reading import Document
from enginesmith.config.schema import Accuracy, Benchmark
from enginesmith.core import folders, host, storage
from enginesmith.core.errors import ConfigError, EnginesmithError, suggest
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import Report, TargetReport
from enginesmith.core.samples import SampleSet
from enginesmith.core.targets import Target
from enginesmith.jobs.run import Run
from enginesmith.measure.bundle import Bundle
from enginesmith.runtime import ranking
from enginesmith.runtime.engine import check_files, read_report
from enginesmith.stages import engines, output
from enginesmith.stages.engines import Outcome

_OF_THE_GRAPH = ("graph", "graph_files", "stand_ins", "passes", "reduction", "parity", "accuracy")


def stored_bundle(folder: Path) -> Bundle:
    stored = output.StoredBundle.read(folder / "bundle/bundle.json")
    accuracy = Accuracy.model_validate(stored.config.get("accuracy", {}), context={"stored": True})
    prepared, data = stored.prepared, folder / "bundle/data"
    if accuracy.metric or not len(SampleSet(data / "evaluation")):  # a metric is the user's code, which is not here
        accuracy.metric, prepared.labelled = None, False
    return Bundle(folder / "bundle", stored.exported, stored.exported.signature, accuracy, data, prepared)


def bench(
    run: Run,
    folder: Path,
    options: Benchmark | None,
    only: Sequence[str] = (),
    require: Sequence[str] = (),
    device: str | None = None,
) -> tuple[Report, Path]:
    """The report, and the folder under hosts/ that holds it."""
    start, deployed = time.monotonic(), read_report(folder)
    usable = {record.name: record for record in deployed.targets if record.graph}
    for name in {*only, *require} - usable.keys():
        raise ConfigError(f"{folder} has no graph for a target '{name}'; {suggest(name, usable)}")
    if not usable:
        raise EnginesmithError(f"{folder} holds no graph, because its deploy failed: {deployed.reason}")
    bundle, outcomes = stored_bundle(folder), []
    digests = {"bundle": storage.value_hash(run.cache.content(folder / "bundle"))}
    for record in (record for name, record in usable.items() if not only or name in (*only, *require)):
        target = record.target(tuned=False).model_copy(update={"optional": record.name not in require})
        if device and device.startswith(target.device_kind):
            target.device = device
        outcomes.append(outcome := Outcome.of(target))
        try:
            _one(run, outcome, record, folder, _held_to_its_record(bundle, record).narrowed(target), digests, options)
        except EnginesmithError as error:
            outcome.fail(str(error))

    shared = deployed.model_dump(
        include={"name", "inputs", "outputs", "dims", "route", "repairs", "findings", "model_hash"}
    )
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    report = Report(**shared, targets=[outcome.report for outcome in outcomes], host=host.describe(), created=created)
    report.seconds, home = round(time.monotonic() - start, 1), f"hosts/{_host_id(report)}"
    files = {"deploy.log": run.log}
    for outcome in (
        one for one in outcomes if one.report.artifact and not one.files[one.report.artifact].is_relative_to(folder)
    ):
        files |= {name: outcome.files[name] for name in outcome.report.files}
        outcome.report.artifact = f"{home}/{outcome.report.artifact}"
        outcome.report.files = {f"{home}/{name}": digest for name, digest in outcome.report.files.items()}
    (folder / home).mkdir(parents=True, exist_ok=True)
    with folders.locked(folder / home):
        old = output.previous(folder / home)
        for kept in (
            t
            for t in (old.targets if old and old.model_hash == report.model_hash else ())
            if only and t.name not in (*only, *require)
        ):
            report.targets.append(kept)
            files |= {name.removeprefix(f"{home}/"): folder / name for name in kept.files if name.startswith(home)}
        ranking.conclude(report)
        output.write(folder / home, report, files, run.cache)
    return report, folder / home


def _one(
    run: Run,
    outcome: Outcome,
    record: TargetReport,
    folder: Path,
    bundle: Bundle,
    digests: dict[str, str],
    options: Benchmark | None,
) -> None:
    target, report = outcome.target, outcome.report
    for key in _OF_THE_GRAPH:
        setattr(report, key, getattr(record, key))
    check_files(folder, record.graph_files | record.files)
    able = engines.capability(run, target)
    if not able.run and not target.optional:
        raise EnginesmithError(f"it cannot run here: {able.reason}")
    if not able.run and (record.artifact or not able.build):
        report.status, report.reason = "built" if record.status == "built" else "skipped", able.reason
        return
    # A plan belongs to one release, and a classic one to one type of card too.
    same = able.version == record.version and (target.backend != "tensorrt" or able.hardware == record.hardware)
    existing = record if record.artifact and ((same and not target.tune) or not target.is_tensorrt) else None
    graph = folders.inside(folder, str(record.graph))
    engines.make(run, outcome, bundle, digests, graph, remeasure=True, existing=existing, graph_is_proven=True)
    if report.status == "verified" and options is not None:
        engines.measure(run, outcome, bundle, options)


def _held_to_its_record(bundle: Bundle, record: TargetReport) -> Bundle:
    """Where a task metric passed an INT8 graph and cannot be measured here, the graph's own error sets the limit."""
    if bundle.scored:
        return bundle
    limits = bundle.limits(PRECISIONS[record.precision]).held_to(record.parity)
    return dataclasses.replace(bundle, accuracy=bundle.accuracy.model_copy(update={"max_error": limits}))


def _host_id(report: Report) -> str:
    cards = sorted({target.hardware for target in report.targets if target.hardware})
    label = re.sub(r"[^a-z0-9]+", "-", (cards[0] if cards else host.cpu()["name"]).lower()).strip("-")[:40]
    return f"{label}-{storage.value_hash([host.cpu(), cards])[:6]}"


def bench_file(
    run: Run, path: Path, options: Benchmark, shapes: Sequence[str], backend: str | None, device: str | None
) -> Report:
    """Time a bare artifact. There is no reference, so it is not verified."""
    backend = backend or {".onnx": "onnxruntime", ".xml": "openvino", ".engine": "tensorrt", ".plan": "tensorrt"}.get(
        path.suffix.lower()
    )
    if backend is None or not path.is_file():
        raise ConfigError(f"{path} is neither an output folder nor an .onnx, .xml or .engine file")
    given = {}
    for text in shapes:
        if not (match := re.fullmatch(r"(.+)=(\d+(?:[x,]\d+)*)", text)):
            raise ConfigError(f"--shape {text}: write it as NAME=1x3x224x224")
        given[match[1]] = [int(size) for size in re.split("[x,]", match[2])]
    target = Document("bench", Path.cwd(), {"backend": backend, "device": device}).validate(Target)
    if not (able := engines.capability(run, target)).run:
        raise EnginesmithError(f"{path} cannot run here: {able.reason}")
    with run.step(f"{path.name}: benchmark"):
        signature, measured = run.call("measure.timing:benchmark_file", path.absolute(), target, given, options)
    record = Outcome.of(target).report
    record.status, record.benchmarks, record.hardware = "built", measured.timings, able.hardware
    return Report(name=path.name, status="passed", inputs=signature.inputs, targets=[record], host=host.describe())
