"""A deploy. Each target goes its way in a thread of its own, and targets share work by asking for equal jobs."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from enginesmith import backends
from enginesmith.config.schema import Benchmark, Config, dims_misfit
from enginesmith.config.targets import Target
from enginesmith.core import host
from enginesmith.core.errors import ConfigError, EnginesmithError, WorkerLost, suggest
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import Exported, Prepared, PreparedSet, Report
from enginesmith.core.storage import GRAPH
from enginesmith.jobs.cache import Entry
from enginesmith.jobs.job import Place
from enginesmith.jobs.run import Progress, Run, started
from enginesmith.jobs.workers import Pool
from enginesmith.measure.bundle import GENERATED, JUDGING, Bundle
from enginesmith.runtime import ranking
from enginesmith.stages import engines, forms, graphs, model, output, photographs, reduction
from enginesmith.stages.data import Data, bundled
from enginesmith.stages.earlier import Earlier
from enginesmith.stages.results import Results, record


@dataclass
class Deployed:
    report: Report
    exit_status: int = 1
    files: dict[str, Path] = field(default_factory=dict)
    """By their names in the output folder. They last as long as the run."""
    bundles: dict[str, Bundle] = field(default_factory=dict)
    """By target."""
    folder: Path = Path()
    """Where the run's files went: the output folder, or its failed/ or stand-ins/."""


def select(config: Config, only: Sequence[str] = (), require: Sequence[str] = ()) -> list[Target]:
    names = [target.name for target in config.targets]
    for flag, given in (("--target", only), ("--require", require)):
        for name in set(given) - set(names):
            raise ConfigError(f"{flag} {name}: the config has no such target; {suggest(name, names)}")
    chosen = [target for target in config.targets if not only or target.name in (*only, *require)]
    return [target.changed(optional=target.optional and target.name not in require) for target in chosen]


def execute(
    run: Run,
    config: Config,
    targets: list[Target],
    place_of: Callable[[Target], Place] | None = None,
    exported: Entry[Exported] | None = None,
    earlier: Mapping[str, Earlier] | None = None,
) -> Deployed:
    """`place_of` says where a target's engine is built and run. Its graph is always finished here.

    A refit brings the model `exported` already, and each target's `earlier` engines.
    """
    start, done = time.monotonic(), Deployed(report := Report(name=config.name, host=host.describe()))
    found = {target.name: Results(earlier=(earlier or {}).get(target.name)) for target in targets}
    places = dict[str, Place]()
    for target in targets:
        with found[target.name].failing_alone():
            places[target.name] = place_of(target) if place_of else run
    try:
        if not places:
            raise EnginesmithError(found[targets[0].name].reason)
        exported = model.exported(run, config, exported)
        _build(run, config, exported, [target for target in targets if target.name in places], found, places, done)
    except EnginesmithError as error:
        report.reason, done.exit_status, done.bundles = str(error), error.exit_status, {}
        found = {name: Results(reason="the model did not get this far") for name in found}
    for target in (target for target in targets if found[target.name].status == "verified"):
        if config.benchmark:
            with found[target.name].failing_alone():
                engines.measure(
                    places[target.name], target, done.bundles[target.name], found[target.name], config.benchmark
                )
        elif target.max_latency_ms:
            report.warnings.append(f"{target.name}: max_latency_ms could not be applied, since benchmarks are off")
    for name, place in places.items():
        found[name].node = getattr(place, "node", {})
    report.targets = [record(target, found[target.name]) for target in targets]
    report.findings = list(
        {one.model_dump_json(): one for results in found.values() for one in results.findings}.values()
    )
    if config.benchmark and config.benchmark.pytorch and config.model.kind != "onnx":
        _time_eager(run, config, config.benchmark, done)
    ranking.conclude(report)
    report.seconds = round(time.monotonic() - start, 1)
    done.exit_status = 0 if report.status == "passed" else done.exit_status
    done.files |= {key: path for name, results in found.items() for key, path in results.files(name).items()}
    done.files["deploy.log"] = run.log
    return done


def _build(
    run: Run,
    config: Config,
    exported: Entry[Exported],
    targets: list[Target],
    found: dict[str, Results],
    places: dict[str, Place],
    done: Deployed,
) -> None:
    report, known, data = done.report, exported.result, Data(run, config, exported)
    report.inputs, report.outputs, report.dims = known.signature.inputs, known.signature.outputs, known.signature.dims
    report.steps = known.signature.steps
    report.state, report.generation = known.signature.state, known.signature.generation
    report.route, report.repairs = known.route, known.repairs
    report.model_hash = exported.files.under(GRAPH, f"{GRAPH}.data", *GENERATED).digest
    report.warnings += [*filter(None, [run.cache.warning]), *known.warnings]
    _check_against(config, known)
    report.classes = data.classes()
    done.files |= exported.files.paths("bundle/")
    reduced = {repr(form) for target in targets if (form := backends.form(target)).graph != "float"}
    run.scheduler.shares = len(reduced) or 1  # each has a search of its own, and a single one wants every core
    gathered: Future[Prepared] = Future()
    sets: dict[str, Entry[PreparedSet]] = {}

    def gather() -> None:
        """The data, while the graphs are rewritten. After it nothing needs the model, so its memory is freed."""
        try:
            with run.bases:
                sets.update(data.sets())
                summary = data.summary(sets)
                done.bundles = {target.name: data.whole(target, sets, summary) for target in targets}
                summary.warnings += _check_evidence(config, known, done.bundles)
            gathered.set_result(summary)
        except BaseException as error:
            gathered.set_exception(error)

    def build(target: Target, results: Results) -> None:
        with results.failing_alone():
            results.stand_ins, exported_graph = known.stand_ins, exported.files.under(GRAPH, f"{GRAPH}.data")
            settings = data.generated(target), config.rewrites, config.speed_passes
            forms.in_either_form(graphs.Lowering(run, target, exported_graph, *settings), results, attempt)

    def attempt(lowering: graphs.Lowering, results: Results) -> None:
        target, results.graph = lowering.target, lowering.finish(results)
        if PRECISIONS[target.precision].calibrated:
            results.stand_ins = known.stand_ins + gathered.result().stand_ins
        gathered.result()
        place, bundle = places[target.name], done.bundles[target.name]

        def make(one: Target, its: Results) -> None:
            _reduce_and_make(run, place, one, bundle, its, known)

        forms.race_on_device(lowering, place, bundle, results, make)
        forms.make_soundly(lowering, results, make)

    run.together([gather, *(functools.partial(build, target, found[target.name]) for target in targets)])
    prepared = gathered.result()
    if "evaluation" in sets:
        worst = {name: results.verdict.examples for name, results in found.items()}
        done.files |= photographs.add(report, worst, sets["evaluation"].result, run.cache.scratch)
    report.preprocess, report.warnings = prepared.preprocess, report.warnings + prepared.warnings
    for name in (name for name, results in found.items() if results.reduction and results.reduction.cut_short):
        report.warnings.append(f"{name}: accuracy.search_seconds cut the search short, so the engine may vary")
    stored = output.StoredBundle(exported=known, prepared=prepared, config=config.model_dump(mode="json", fallback=str))
    if report.steps.frames or report.steps.after or report.state or report.signature.has_formulas:
        stored.format = 2  # an older `bench` would misread their samples
    stored.write(path := run.cache.scratch / "bundle.json")
    done.files |= {name: one for bundle in done.bundles.values() for name, one in bundled(bundle).items()}
    done.files[output.BUNDLE] = path


def _check_against(config: Config, known: Exported) -> None:
    """What could not be checked until the model had told its outputs and sizes."""
    names = [spec.name for spec in known.signature.outputs]
    for name in set(config.accuracy.max_error if isinstance(config.accuracy.max_error, dict) else ()) - set(names):
        raise ConfigError(f"accuracy.max_error.{name}: the model has no such output; {suggest(name, names)}")
    for target in config.targets:
        if why := dims_misfit(target, known.signature.dims):
            raise ConfigError(f"target {target.name}: dims: {why}")


def _check_evidence(config: Config, known: Exported, bundles: Mapping[str, Bundle]) -> list[str]:
    """Where the reference finds no box, an engine that never finds one would pass. Untrained weights get a warning."""
    for bundle in bundles.values() if known.signature.steps.after == "detections" else ():
        if not any(sample.outputs["count"].any() for sample in bundle.data(*GENERATED, *JUDGING)):
            cause = "the model finds no box in any sample, generated or yours, so no engine can be proved"
            if known.stand_ins or not (config.model.pretrained or config.model.checkpoint):
                return [cause]
            raise EnginesmithError(f"{cause}. Give photographs in data.evaluation, or lower min_score")
    return []


def _reduce_and_make(run: Run, place: Place, target: Target, bundle: Bundle, results: Results, known: Exported) -> None:
    assert results.graph is not None
    if job := reduction.job_for(run, target, results.graph, bundle, known, real=not results.stand_ins):
        reduced = run.do(job, f"{target.name}: {target.precision} graph")
        results.graph, results.reduction = reduced.files, reduced.result.model_copy()
    results.able = engines.capability(place, target.setup)
    compare = functools.cache(lambda: graphs.compare(run, target, bundle, results))
    hides_overflow = backends.named(target.backend).runs_graphs and backends.form(target).graph == "rounded"
    try:
        if hides_overflow or place is not run:
            results.accept(compare())
        there = bundle if place is run else bundle.without_metric(target.precision, results.verdict.parity)
        make = functools.partial(engines.make, place, target, there, results)
        run.together([make, *([compare] if results.able.build and not results.able.run else [])])
        if results.status != "verified":
            results.accept(compare())
    except EnginesmithError as error:
        by_vendor = results.able.build and (not job or not results.verdict.parity.outputs)
        if by_vendor and not isinstance(error, WorkerLost) and place is run and results.graph.main == GRAPH:
            raise EnginesmithError(graphs.blamed(run, target, results, bundle.signature, error)) from error
        if not (job and results.reduction and results.verdict.failure and results.verdict.parity.outputs):
            raise
        raise EnginesmithError(f"{error}{reduction.advice(run, target, job, results.reduction)}") from error


def _time_eager(run: Run, config: Config, options: Benchmark, done: Deployed) -> None:
    report = done.report
    here = {
        ranking.baseline_device(one): one.name for one in report.targets if one.status == "verified" and not one.node
    }
    for device, name in here.items():
        job = model.TimeEager(
            config.blueprint, done.bundles[name].narrowed(report.dims).only("samples"), device, options
        )
        try:
            report.baselines[device] = run.do(job, f"PyTorch on {device}: benchmark").result
        except EnginesmithError as error:
            report.warnings.append(f"PyTorch could not be timed on {device}: {error}")
        notes = (note for timing in report.baselines.get(device, ()) for note in timing.notes)
        report.warnings += [f"PyTorch on {device}: {note}" for note in dict.fromkeys(notes)]


def deploy(
    config: Config,
    out: Path | None = None,
    only: Sequence[str] = (),
    require: Sequence[str] = (),
    force: bool = False,
    progress: Progress | None = None,
    pool: Pool | None = None,
) -> Deployed:
    targets, out = select(config, only, require), out or Path("build") / config.name
    output.check_destination(out, names := [target.name for target in targets])
    with started(progress or Progress(), config.name, config.timeout, force, pool) as run:
        done = execute(run, config, targets)
        with run.step("write"):
            kept = [target.name for target in config.targets if target.name not in names]
            done.folder = output.publish(out, done.report, done.files, run.cache, keep=kept)
    return done
