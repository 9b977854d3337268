"""`bench`: build, verify and time an output folder's targets on this host, with no model code and no torch."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from enginesmith import backends
from enginesmith.config.reading import Document
from enginesmith.config.schema import Accuracy, Benchmark
from enginesmith.config.targets import Target
from enginesmith.core import folders, host, storage
from enginesmith.core.errors import ConfigError, EnginesmithError, suggest
from enginesmith.core.records import Measured, Report, Signature, TargetReport, Verdict
from enginesmith.core.storage import Files
from enginesmith.core.targets import Setup
from enginesmith.jobs.job import Job, Needs
from enginesmith.jobs.run import Run
from enginesmith.measure import timing
from enginesmith.measure.bundle import Bundle
from enginesmith.runtime import ranking
from enginesmith.runtime.engine import read_report, settings_of, stored_files
from enginesmith.stages import engines, output, servers
from enginesmith.stages.results import Results, record


class TimeFile(Job[tuple[Signature, Measured]]):
    path: Path
    setup: Setup
    shapes: dict[str, list[int]]
    options: Benchmark

    def needs(self) -> Needs:
        return Needs(servers.RUNTIME, alone=True)

    def run(self, folder: Path) -> tuple[Signature, Measured]:
        return timing.benchmark_file(self.path, self.setup, self.shapes, self.options)


def stored_bundle(folder: Path) -> Bundle:
    stored, home = output.StoredBundle.read(folder / output.BUNDLE), folder / "bundle"
    accuracy = Accuracy.model_validate(stored.config.get("accuracy", {}), context={"stored": True})
    if not (home / "data/evaluation").is_dir():
        stored.prepared.counts = {}
    return Bundle.of(stored.exported, stored.prepared, accuracy, *map(samples_in, (home, home / "data")))


def samples_in(folder: Path) -> Files:
    paths = sorted(folder.glob("*/*.npz"))
    return Files(folder, {path.relative_to(folder).as_posix(): storage.file_hash(path) for path in paths})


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
    bundle, found = stored_bundle(folder), list[tuple[Target, Bundle, Results]]()
    chosen = {*only, *require} if only else None
    for stored in (stored for name, stored in usable.items() if chosen is None or name in chosen):
        target = settings_of(stored, tuned=False).changed(optional=stored.name not in require)
        target = target.changed(device=device) if device and device.startswith(target.device_kind) else target
        verdict = Verdict(parity=stored.parity, accuracy=stored.accuracy)
        results = Results(stored.stand_ins, [], stored.passes, stored.reduction, verdict=verdict)
        results.added_bytes = stored.added_bytes
        found.append((target, bundle.narrowed(target.dims).without_metric(target.precision, stored.parity), results))
    run.proves_anew = True
    run.together(functools.partial(_make, run, *one, usable[one[0].name], folder) for one in found)
    for target, narrowed, results in found:
        with results.failing_alone():
            if results.status == "verified" and options is not None:
                engines.measure(run, target, narrowed, results, options)

    of_the_model = {"name", *Signature.model_fields, "classes", "route", "repairs", "findings", "model_hash"}
    shared = deployed.model_dump(include=of_the_model)
    report = Report(**shared, host=host.describe(), seconds=round(time.monotonic() - start, 1))
    home, files = f"hosts/{_host_id(results.able.hardware for *_, results in found)}", {"deploy.log": run.log}
    for target, _, results in found:
        new = results.engine if results.engine and not results.engine.folder.is_relative_to(folder) else None
        report.targets.append(record(target, results, f"{home}/" if new else ""))
        files |= new.paths(f"{target.name}/") if new else {}
    (folder / home).mkdir(parents=True, exist_ok=True)
    with folders.locked(folder / home):
        old = output.previous(folder / home)
        earlier = old.targets if old and old.model_hash == report.model_hash else []
        for kept in (target for target in earlier if chosen and target.name not in chosen):
            report.targets.append(kept)
            files |= {name.removeprefix(f"{home}/"): folder / name for name in kept.files if name.startswith(home)}
        ranking.conclude(report)
        output.write(folder / home, report, files, run.cache)
    return report, folder / home


def _make(run: Run, target: Target, bundle: Bundle, results: Results, stored: TargetReport, folder: Path) -> None:
    with results.failing_alone():
        results.graph = stored_files(folder, stored.graph_files, stored.graph)
        engine = stored_files(folder, stored.files, stored.artifact) if stored.artifact else None
        results.able = able = engines.capability(run, target.setup)
        if not able.run and not target.optional:
            raise EnginesmithError(f"it cannot run here: {able.reason}")
        if not able.run and (engine or not able.build):
            results.status, results.reason = "built" if stored.status == "built" else "skipped", able.reason
            return
        ties = backends.named(target.backend).tied_to(target.options)
        same = {"version": able.version == stored.version, "card": able.hardware == stored.hardware}
        results.engine = engine if all(same[tie] for tie in ties) and not (ties and target.tune) else None
        engines.make(run, target, bundle, results)


def _host_id(hardware: Iterable[str | None]) -> str:
    cards = sorted(set(filter(None, hardware)))
    label = re.sub(r"[^a-z0-9]+", "-", (cards[0] if cards else host.cpu()["name"]).lower()).strip("-")[:40]
    return f"{label}-{storage.value_hash([host.cpu(), cards])[:6]}"


def bench_file(
    run: Run, path: Path, options: Benchmark, shapes: Sequence[str], backend: str | None, device: str | None
) -> Report:
    """Time a bare artifact. There is no reference, so it is not verified."""
    by_suffix = {suffix: name for name in backends.names() for suffix in backends.named(name).suffixes}
    backend = backend or by_suffix.get(path.suffix.lower())
    if backend is None or not path.is_file():
        raise ConfigError(f"{path} is neither an output folder nor an .onnx, .xml or .engine file")
    given = {}
    for text in shapes:
        if not (match := re.fullmatch(r"(.+)=(\d+(?:[x,]\d+)*)", text)):
            raise ConfigError(f"--shape {text}: write it as NAME=1x3x224x224")
        given[match[1]] = [int(size) for size in re.split("[x,]", match[2])]
    target = Document("bench", Path.cwd(), {"backend": backend, "device": device}).validate(Target)
    if not (able := engines.capability(run, target.setup)).run:
        raise EnginesmithError(f"{path} cannot run here: {able.reason}")
    job = TimeFile(path.absolute(), target.setup, given, options)
    signature, measured = run.do(job, f"{path.name}: benchmark").result
    timed = record(target, Results(able=able, measured=measured, status="built"))
    return Report(name=path.name, status="passed", inputs=signature.inputs, targets=[timed], host=host.describe())
