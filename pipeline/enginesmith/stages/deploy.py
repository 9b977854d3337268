"""A deploy, stage by stage."""

from __future__ import annotations

import dataclasses
import datetime
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith import backends
from enginesmith.config.schema import Config
from enginesmith.core import host, storage
from enginesmith.core.errors import ConfigError, EnginesmithError, listing, suggest
from enginesmith.core.records import Exported, Finding, Lowered, Prepared, Record, Reduced, Report, Tuning
from enginesmith.core.storage import GRAPH
from enginesmith.core.targets import Target
from enginesmith.jobs.cache import Entry
from enginesmith.jobs.run import FOLDER, Progress, Run, started
from enginesmith.jobs.workers import Pool
from enginesmith.measure.bundle import Bundle
from enginesmith.runtime import ranking
from enginesmith.stages import engines, output, tuning
from enginesmith.stages.engines import Outcome

_MODEL_LIBRARIES = ("torch", "timm", "transformers", "pillow")
BUNDLED_BYTES = 64 << 20  # of an evaluation set; a larger one stays in the cache


@dataclass
class Deployed:
    report: Report
    folder: Path
    """Where the run's files went: the output folder, or its failed/ or stand-ins/."""
    exit_status: int


def select(config: Config, only: Sequence[str] = (), require: Sequence[str] = ()) -> list[Target]:
    names = [target.name for target in config.targets]
    for flag, given in (("--target", only), ("--require", require)):
        for name in set(given) - set(names):
            raise ConfigError(f"{flag} {name}: the config has no such target; {suggest(name, names)}")
    chosen = [target for target in config.targets if not only or target.name in (*only, *require)]
    return [target.model_copy(update={"optional": target.optional and target.name not in require}) for target in chosen]


def export(run: Run, config: Config) -> Entry[Exported]:
    model = config.model
    paths = [
        Path(value) for value in (model.source, *model.args.values()) if isinstance(value, str) and len(value) < 255
    ]
    parts = {
        "model": model,
        "weights": [run.cache.content(model.checkpoint), *(run.cache.hash(path) for path in paths if path.is_file())],
        "inputs": (config.inputs, config.outputs, config.dims),
        "targets' dims": [target.dims for target in config.targets if target.dims],
        "export options": (config.export, config.accuracy.max_error, config.stand_ins),
    }
    job = "frontend.export.from_onnx:export" if model.kind == "onnx" else "frontend.export.job:export"

    def reusable(exported: Exported) -> bool:
        """A hub that was out of reach may answer now."""
        return not exported.stand_ins or model.checkpoint is not None or time.time() - exported.created < 3600

    return run.stage(
        "export",
        parts,
        Exported,
        job,
        config,
        FOLDER,
        libraries=_MODEL_LIBRARIES,
        runs_user_code=True,
        reusable=reusable,
    )


class Deploy:
    def __init__(self, run: Run, config: Config, targets: list[Target], remeasure: bool = False) -> None:
        self.run, self.config, self.remeasure = run, config, remeasure
        created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.report = Report(name=config.name, created=created, host=host.describe())
        self.outcomes = [Outcome.of(target) for target in targets]
        self.files: dict[str, Path] = {}
        self.exit_status = 1
        self._unreduced: dict[str, tuple[Path, Path | None]] = {}  # the float graph and its calibration

    def execute(self) -> None:
        report, start = self.report, time.monotonic()
        try:
            self.prepare()
        except EnginesmithError as error:
            report.reason, self.exit_status = str(error), error.exit_status
            for outcome in self.outcomes:
                outcome.fail("the model did not get this far")
        else:
            self.each(self.finish_graph)
            self.make_engines()
        report.targets = [outcome.report for outcome in self.outcomes]
        ranking.conclude(report)
        report.seconds = round(time.monotonic() - start, 1)
        self.exit_status = 0 if report.status == "passed" else self.exit_status
        self.files |= {name: path for outcome in self.outcomes for name, path in outcome.files.items()}

    def with_graphs(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.report.graph]

    def each(self, action: Any, outcomes: Sequence[Outcome] | None = None) -> None:
        """A failure stops its own target, and the others go on."""
        for outcome in self.outcomes if outcomes is None else outcomes:
            try:
                action(outcome)
            except EnginesmithError as error:
                outcome.fail(str(error))

    def prepare(self) -> None:
        run, config, report = self.run, self.config, self.report
        exported = export(run, config)
        model = exported.result
        report.inputs, report.outputs, report.dims = (
            model.signature.inputs,
            model.signature.outputs,
            model.signature.dims,
        )
        report.route, report.repairs, report.model_hash = model.route, model.repairs, exported.digest
        report.warnings += [*filter(None, [run.cache.warning]), *model.warnings]
        names = [spec.name for spec in report.outputs]
        for name in set(config.accuracy.max_error if isinstance(config.accuracy.max_error, dict) else ()) - set(names):
            raise ConfigError(f"accuracy.max_error.{name}: the model has no such output; {suggest(name, names)}")
        self.files = {f"bundle/{name}": exported.folder / name for name in exported.files}
        self.digests = {"model": exported.digest}
        self.bundle = Bundle(exported.folder, model, model.signature, config.accuracy)
        if (
            config.data.calibration
            or config.data.evaluation
            or any(o.target.precision == "int8" for o in self.outcomes)
        ):
            self._prepare_data(exported)
        stored = output.StoredBundle(
            exported=model,
            prepared=self.bundle.prepared,
            config=config.model_dump(mode="json", fallback=str),
        )
        stored.write(path := run.cache.scratch / "bundle.json")
        self.files["bundle/bundle.json"] = path

    def _prepare_data(self, exported: Entry[Exported]) -> None:
        run, config = self.run, self.config
        sets = {role: getattr(config.data, role) for role in ("calibration", "evaluation")}
        parts: dict[str, Any] = {"model": exported.digest, "data options": (config.data, bool(config.accuracy.metric))}
        parts |= {
            f"{role} data": [run.cache.content(path) for path in one.paths.values()]
            for role, one in sets.items()
            if one
        }
        parts["needs"] = any(target.precision == "int8" for target in config.targets)
        job = ("frontend.data.job:prepare", config, exported.result, FOLDER)
        data = run.stage("data", parts, Prepared, *job, libraries=_MODEL_LIBRARIES, runs_user_code=True)
        self.bundle = dataclasses.replace(self.bundle, data_folder=data.folder, prepared=data.result)
        self.report.preprocess = data.result.preprocess
        self.report.warnings += data.result.warnings
        for role in ("calibration", "stretched", "held_out", "resized", "evaluation"):
            files = {name: digest for name, digest in data.files.items() if name.startswith(role)}
            self.digests[f"{role} data"] = storage.value_hash(files)
            if role in ("held_out", "resized") or (
                role == "evaluation" and sum((data.folder / n).stat().st_size for n in files) <= BUNDLED_BYTES
            ):
                self.files |= {f"bundle/data/{name}": data.folder / name for name in files}

    def finish_graph(self, outcome: Outcome) -> None:
        run, target, report = self.run, outcome.target, outcome.report
        bundle = self.bundle.narrowed(target)
        report.stand_ins = bundle.exported.stand_ins + (bundle.prepared.stand_ins if target.precision == "int8" else [])
        lowered = self._lower(target)
        if target.tune and lowered.result.passes and (target.device, target.precision) == ("cpu", "fp32"):
            lowered = self._fastest_form(outcome, lowered)
        self.report.findings += [finding for finding in lowered.result.findings if finding not in self.report.findings]
        report.passes = lowered.result.passes
        if gaps := [finding for finding in lowered.result.findings if finding.resolution == "unresolved"]:
            raise EnginesmithError(_unresolved(gaps))
        folder, hashes = lowered.folder, lowered.files
        if (quantiser := bundle.exported.quantiser) and target.precision != "int8":
            raise EnginesmithError(
                f"the model is quantised already ({quantiser}), so this would not be {target.precision.upper()}. "
                "Use precision: int8, which keeps its scales, or deploy the float model that it was made from"
            )
        as_it_is = target.precision == "fp32" or (quantiser and not quantiser.startswith("Dequantize"))
        calibrated = self._calibrate(target, lowered) if target.precision == "int8" and not as_it_is else None
        self._unreduced[target.name] = (folder / GRAPH, calibrated)
        if not as_it_is:
            shares = target.is_tensorrt or (target.backend, target.precision) == ("onnxruntime", "fp16")
            parts: dict[str, Any] = engines.judging_parts(bundle, self.digests) | {
                "graph": lowered.digest,
                "calibration data": self.digests.get("calibration data"),
                "keep_fp32": target.keep_fp32,
            }
            parts["form"] = (
                target.precision,
                shares or (target.backend, target.device_kind, target.options),
                bundle.prepared.labelled,
            )
            parts.pop("evaluation data", None)
            job = ("compiler.precision.job:reduce", folder / GRAPH, target, bundle, FOLDER, calibrated)
            reduced = run.stage(
                f"{target.name}: {target.precision} graph",
                parts,
                Reduced,
                *job,
                libraries=("openvino", "nncf"),
                reusable=lambda found: not found.cut_short,
            )
            if reduced.result.cut_short:
                self.report.warnings.append(
                    f"{target.name}: accuracy.search_seconds cut the search short, so the engine may vary"
                )
            folder, hashes, report.reduction = reduced.folder, reduced.files, reduced.result
        report.graph_files, report.graph = outcome.add(folder, hashes), f"{target.name}/{GRAPH}"

    def _lower(self, target: Target, without: Sequence[str] = ()) -> Entry[Lowered]:
        run, config, bundle = self.run, self.config, self.bundle.narrowed(target)
        plugins = [run.cache.content(path) for path in getattr(target.options, "plugins", ())]
        parts = {
            "model": self.digests["model"],
            "dims": bundle.signature.dims,
            "limits": config.accuracy.max_error,
            "backend": (target.backend, backends.version(target.backend)),
            "rewrites": (config.rewrites, config.speed_passes, without, plugins),
        }
        job = ("stages.lowering:lower", bundle, target, config.rewrites, config.speed_passes, FOLDER, without)
        title = " without ".join([f"{target.name}: rewrite", *without])
        return run.stage(title, parts, Lowered, *job, runs_user_code=True)

    def _calibrate(self, target: Target, lowered: Entry[Lowered]) -> Path:
        bundle = self.bundle.narrowed(target)
        parts = {
            "graph": lowered.digest,
            "calibration data": self.digests["calibration data"],
            "dims": bundle.signature.dims,
        }
        job = ("compiler.precision.job:calibrate", lowered.folder / GRAPH, bundle, FOLDER)
        return self.run.stage(f"{target.name}: calibrate", parts, Record, *job).folder

    def _fastest_form(self, outcome: Outcome, default: Entry[Lowered]) -> Entry[Lowered]:
        target, forms = outcome.target, {"": default}
        if engines.capability(self.run, target).run:
            optional = (name for name in tuning.OPTIONAL_PASSES if name in default.result.passes)
            forms |= {f"without {name}": self._lower(target, [name]) for name in optional}
        field = [(name, form.folder / GRAPH, target) for name, form in forms.items()]
        winner, trials = tuning.race(self.run, "form", field, self.bundle.narrowed(target), 0.4 * target.tune_seconds)
        outcome.report.tuning = Tuning(trials=trials)
        return forms[field[winner][0]]

    def make_engines(self, outcomes: list[Outcome] | None = None) -> None:
        outcomes = self.with_graphs() if outcomes is None else outcomes

        def make(outcome: Outcome) -> None:
            graph = outcome.files[str(outcome.report.graph)]
            try:
                engines.make(
                    self.run, outcome, self.bundle.narrowed(outcome.target), self.digests, graph, self.remeasure
                )
            except EnginesmithError as error:
                raise EnginesmithError(f"{error}{self._sensitive_layers(outcome)}") from error

        self.each(make, outcomes)
        options = self.config.benchmark
        verified = [outcome for outcome in outcomes if outcome.report.status == "verified"]
        if options is None:
            return
        self.each(lambda outcome: engines.measure(self.run, outcome, self.bundle, options), verified)
        if options.pytorch and self.config.model.kind != "onnx":
            for device in dict.fromkeys(ranking.baseline_device(outcome.report) for outcome in verified):
                try:
                    with self.run.step(f"PyTorch on {device}: benchmark"):
                        job = (
                            "frontend.baseline:benchmark",
                            self.config,
                            self.bundle.signature,
                            self.bundle.folder / "samples",
                        )
                        self.report.baselines[device] = timings = self.run.call(*job, device, options)
                    notes = (f"PyTorch on {device}: {note}" for timing in timings for note in timing.notes)
                    self.report.warnings += dict.fromkeys(notes)
                except EnginesmithError as error:
                    self.report.warnings.append(f"PyTorch could not be timed on {device}: {error}")

    def _sensitive_layers(self, outcome: Outcome) -> str:
        """What to add to the failure of a reduced engine that ran and missed."""
        target, reduction = outcome.target, outcome.report.reduction
        if reduction is None or not outcome.report.parity.outputs:
            return ""
        if target.precision == "int8" and not reduction.most_sensitive:
            with self.run.step(f"{target.name}: rank layers"):
                graph, calibrated = self._unreduced[target.name]
                job = ("compiler.precision.job:most_sensitive", graph, target, self.bundle.narrowed(target), calibrated)
                reduction.most_sensitive = self.run.call(*job)
        best = f". That is the best of {len(reduction.tried)} tried ({reduction.recipe})" if reduction.tried else ""
        worst = (
            f". The most sensitive layers, for keep_fp32: {listing(reduction.most_sensitive)}"
            if reduction.most_sensitive
            else ""
        )
        return best + worst


def _unresolved(gaps: list[Finding]) -> str:
    first = max(gaps, key=lambda gap: gap.op == "NonMaxSuppression")  # where a detector has to be cut anyway
    others = dict.fromkeys(gap.op for gap in gaps if gap.op != first.op)
    return str(first) + (f". Also unresolved: {listing(others)}" if others else "")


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
    output.check_destination(out, [target.name for target in targets])
    with started(progress or Progress(), config.name, config.timeout, force, pool) as run:
        work = Deploy(run, config, targets)
        work.execute()
        with run.step("write"):
            kept = [target.name for target in config.targets if target.name not in {one.name for one in targets}]
            folder = output.publish(out, work.report, work.files | {"deploy.log": run.log}, run.cache, keep=kept)
    return Deployed(work.report, folder, work.exit_status)
