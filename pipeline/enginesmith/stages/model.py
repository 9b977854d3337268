"""The jobs that need the model itself: its export, and its answers on generated inputs and on the user's data."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enginesmith.config.schema import Benchmark, Blueprint, Config, DataSet, Preprocess
from enginesmith.config.schema import Export as ExportOptions
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Exported, Part, Point, PreparedSet, Record, Repair, Signature, Timing
from enginesmith.core.storage import Files
from enginesmith.frontend.data.classes import Marking
from enginesmith.jobs.cache import Entry
from enginesmith.jobs.job import Job, Needs, R
from enginesmith.jobs.run import Run
from enginesmith.measure.bundle import Bundle
from enginesmith.stages import servers


class OfModel(Job[R]):
    blueprint: Blueprint

    def _needs(self, keeps: type[Any] | None, alone: bool = False) -> Needs:
        workers = servers.GRAPH if self.blueprint.model.kind == "onnx" else servers.TORCH
        libraries = ("torch", "timm", "transformers", "ultralytics", "pillow")
        return Needs(workers, keeps, libraries, rank=0, alone=alone, user_code=keeps is not None)

    def base(self) -> Job[None] | None:
        return None if self.blueprint.model.kind == "onnx" else Load(self.blueprint)

    def key(self, hash_of: Any) -> dict[str, Any]:
        """Native code may open the files that the source and its arguments name, and no hook would see that."""
        named = (self.blueprint.model.source, *self.blueprint.model.args.values())
        paths = (Path(text) for text in named if isinstance(text, str) and len(text) < 255)
        return super().key(hash_of) | {"weights": [hash_of(path) for path in paths if path.is_file()]}

    def subject(self) -> Any:
        """What is exported."""
        if self.blueprint.model.kind == "onnx":
            from enginesmith.frontend.export.from_onnx import OnnxSubject

            return OnnxSubject(self.blueprint)
        from enginesmith.frontend.sources.subject import inherited

        return inherited(self.blueprint)

    def _with_preprocessing(self, exported: Exported, subject: Any, folder: Path) -> Exported:
        from enginesmith.frontend.data import kept

        if not self.blueprint.wrap.before:
            kept.write(subject.source.preprocessor, exported.signature, folder)
        if exported.signature.generation and subject.source.tokenizer and not (folder / kept.TOKENIZER).exists():
            subject.source.tokenizer.save(str(folder / kept.TOKENIZER), pretty=False)
        return exported


class Load(OfModel[None]):
    """Builds the model once, for all the jobs below."""

    def needs(self) -> Needs:
        return self._needs(Record)

    def run(self, folder: Path) -> None:
        from enginesmith.frontend.sources.subject import bequeath

        bequeath(self.blueprint)


class Export(OfModel[Exported]):
    options: ExportOptions
    max_error: float | dict[str, float] | None

    @classmethod
    def of(cls, config: Config) -> Export:
        return cls(config.blueprint, config.export, config.accuracy.max_error)

    def needs(self) -> Needs:
        return self._needs(Exported)

    def reusable(self, result: Exported) -> bool:
        """A hub that was out of reach may answer now."""
        return not result.stand_ins or bool(self.blueprint.model.checkpoint) or time.time() - result.created < 3600

    def run(self, folder: Path) -> Exported:
        if self.blueprint.model.kind == "onnx":
            from enginesmith.frontend.export.from_onnx import export
        else:
            from enginesmith.frontend.export.job import export  # type: ignore[assignment]
        subject = self.subject()
        return self._with_preprocessing(export(subject, self.options, self.max_error, folder), subject, folder)


class Refill(OfModel[Exported]):
    """Stands for `Export` in a refit: the blueprint's weights go into the graph that an earlier export kept."""

    skeleton: Files
    route: str
    repairs: list[Repair]
    external_data: bool
    max_error: float | dict[str, float] | None

    @classmethod
    def of(cls, config: Config, old: Exported, skeleton: Files) -> Refill:
        settings = config.export.external_data, config.accuracy.max_error
        return cls(config.blueprint, skeleton, old.route, old.repairs, *settings)

    def needs(self) -> Needs:
        return self._needs(Exported)

    def run(self, folder: Path) -> Exported:
        from enginesmith.frontend.export.refilling import refill

        settings = self.route, self.repairs, self.external_data, self.max_error
        subject = self.subject()
        return self._with_preprocessing(refill(subject, self.skeleton.folder, *settings, folder), subject, folder)


class Answering(OfModel[R]):
    signature: Signature
    weights_hash: str

    def subject(self) -> Any:
        """What engines are judged against: with the steps of `wrap`."""
        if (subject := super().subject()).weights_hash() != self.weights_hash:
            raise EnginesmithError(
                "the model has other weights each time that it is built; seed its factory, or give model.checkpoint"
            )
        if not self.blueprint.wrap.built_in:
            return subject
        from enginesmith.frontend.wrap.subject import Wrapped

        return Wrapped(subject, self.blueprint.wrap.step)


class Wrap(Answering[Exported]):
    """Puts the steps of `wrap` into an exported graph."""

    bare: Files
    max_error: float | dict[str, float] | None
    external_data: bool
    known: dict[str, Any]
    """The export's record, without its time."""

    def needs(self) -> Needs:
        return self._needs(Exported)

    def run(self, folder: Path) -> Exported:
        from enginesmith.frontend.wrapping import job

        bare, settings = Exported.model_validate(self.known), (self.external_data, self.max_error)
        if not self.blueprint.wrap.built_in:
            return job.mark_functions(bare, self.bare.folder, self.external_data, folder)
        subject = self.subject()
        return self._with_preprocessing(job.wrap(subject, bare, self.bare.folder, *settings, folder), subject, folder)


def exported(run: Run, config: Config, bare: Entry[Exported] | None = None) -> Entry[Exported]:
    """The model as the later stages know it. A refit brings the `bare` one."""
    bare = bare or run.do(Export.of(config), "export")
    if not config.wrap.before and not config.wrap.after:
        return bare
    known, settings = bare.result, (config.accuracy.max_error, config.export.external_data)
    record = known.model_dump(exclude={"created"})
    return run.do(Wrap(config.blueprint, known.signature, known.weights_hash, bare.files, *settings, record), "wrap")


class Answer(Answering[Record]):
    """Generated samples at the sizes that only a target with narrower `dims` has."""

    points: list[Point]

    def needs(self) -> Needs:
        return self._needs(Record)

    def run(self, folder: Path) -> Record:
        from enginesmith.frontend.export.streams import references_for
        from enginesmith.frontend.wrapping.references import WrappedReferences

        subject = self.subject()
        if self.blueprint.wrap.built_in:
            WrappedReferences(subject, self.signature, folder).add(self.points)
        else:
            references_for(subject, self.signature, folder).add(self.points)
        return Record()


class Prepare(Answering[PreparedSet]):
    """One set of the user's data, preprocessed. Calibration with no `dataset` gets random numbers."""

    role: str
    dataset: DataSet | None
    data: tuple[Files, ...]
    preprocess: Preprocess | None
    parts: Mapping[str, list[Part]]
    marking: Marking
    least_white: int = 0
    shakes: bool = False
    """Measure each judging sample's own noise."""

    def needs(self) -> Needs:
        return self._needs(PreparedSet)

    def run(self, folder: Path) -> PreparedSet:
        from enginesmith.frontend.data import job, kinds

        writer = kinds.writer_for(self.signature)
        saving = writer(self.subject(), self.signature, folder, self.preprocess, self.marking)
        saving.shakes = self.shakes
        return job.prepare(saving, self.role, self.dataset, self.parts, self.least_white)


class Resize(Answering[Record]):
    """Samples made from the calibration data, at sizes that it does not reach."""

    points: list[Point]
    calibration: Files

    def needs(self) -> Needs:
        return self._needs(Record)

    def run(self, folder: Path) -> Record:
        from enginesmith.frontend.data import kinds

        kinds.resize(self.subject(), self.signature, self.points, self.calibration.folder, folder)
        return Record()


class TimeEager(OfModel[list[Timing]]):
    bundle: Bundle
    device: str
    options: Benchmark

    def needs(self) -> Needs:
        needs = self._needs(None, alone=True)
        return needs if self.device == "cpu" else dataclasses.replace(needs, workers=servers.TORCH_ON_GPU)

    def base(self) -> None:
        """It builds a model of its own, since OpenMP's threads do not survive a fork."""

    def run(self, folder: Path) -> list[Timing]:
        from enginesmith.frontend import baseline
        from enginesmith.frontend.wrapping import timing

        measure = timing.benchmark if self.bundle.signature.steps.frames else baseline.benchmark
        return measure(self.blueprint, self.bundle, self.device, self.options)


class Describe(OfModel[Any]):
    def needs(self) -> Needs:
        return self._needs(None)

    def base(self) -> None:
        """It builds the model itself, since the inputs may be unknown."""

    def run(self, folder: Path) -> Any:
        from enginesmith.frontend.description import describe

        return describe(self.blueprint)
