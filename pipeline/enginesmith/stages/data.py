"""Gathers the samples that each target is built and judged on."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from enginesmith.config.schema import Config, DataSet
from enginesmith.config.targets import Target
from enginesmith.core.errors import ConfigError
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import Exported, Prepared, PreparedSet
from enginesmith.core.samples import shape_points
from enginesmith.core.storage import Files
from enginesmith.frontend.data.classes import Marking, names_beside, names_in
from enginesmith.jobs.cache import Entry
from enginesmith.jobs.run import Run
from enginesmith.measure import accuracy
from enginesmith.measure.bundle import GENERATED, Bundle
from enginesmith.measure.comparison import is_touchy
from enginesmith.stages.model import Answer, Prepare, Resize

BUNDLED_BYTES = 64 << 20  # of an evaluation set; a larger one stays in the cache
BUNDLED_FRAME_BYTES = 256 << 20  # frames are whole photographs, and mAP needs a hundred or more


@dataclasses.dataclass(frozen=True)
class Data:
    run: Run
    config: Config
    exported: Entry[Exported]

    def generated(self, target: Target) -> Bundle:
        """With the generated samples alone, which are all that rewrites are judged on."""
        model, sets = self.exported.result, [self.exported.files]
        own = shape_points(model.signature.dims | target.dims)
        known = (
            [] if model.signature.state and target.dims else shape_points(model.signature.dims)
        )  # for a long sequence
        if points := [point for point in own if point not in known]:
            job = Answer(self.config.blueprint, model.signature, model.weights_hash, points)
            sets.append(self.run.do(job, f"{target.name}: samples").files)
        return Bundle.of(model, Prepared(), self.config.accuracy, *sets).narrowed(target.dims).only(*GENERATED)

    def sets(self) -> dict[str, Entry[PreparedSet]]:
        config, model, jobs = self.config, self.exported.result, {}
        synthetic = any(PRECISIONS[target.precision].calibrated for target in config.targets)
        for role, given in (("calibration", config.data.calibration), ("evaluation", config.data.evaluation)):
            dataset = given if given and not given.absent else None
            if dataset or (role == "calibration" and synthetic):
                settings = self._content(dataset), config.data.preprocess, model.parts
                marking = self._marking(dataset) if dataset and role == "evaluation" else Marking()
                known = config.blueprint, model.signature, model.weights_hash
                jobs[role] = Prepare(*known, role, dataset, *settings, marking, shakes=is_touchy(model.noise))
        found = self.run.together(lambda role=role: self.run.do(jobs[role], f"{role} data") for role in jobs)
        white, sets = max((entry.result.white for entry in found), default=0), dict(zip(jobs, found))
        for role in (role for role, entry in sets.items() if 0 < entry.result.white < white):  # both share one scale
            sets[role] = self.run.do(dataclasses.replace(jobs[role], least_white=white), f"{role} data, rescaled")
        return sets

    def classes(self) -> list[str]:
        """The names of the model's classes, where they are known."""
        given, model = self.config.data.classes, self.exported.result
        if given is None:
            return model.classes
        names = names_in(given) if isinstance(given, Path) else dict(enumerate(given))
        listed, count = [names.get(n, "N/A") for n in range(max(names, default=-1) + 1)], model.signature.steps.classes
        if not listed or count not in (None, len(listed)):
            raise ConfigError(
                f"data.classes has {len(listed)} names, and the model has {count or 'some'} classes; name each, in "
                "the model's order, with N/A for a number that it does not use"
            )
        return listed

    def _marking(self, dataset: DataSet) -> Marking:
        signature, labels = self.exported.result.signature, dataset.labels
        if labels or self.config.accuracy.metric:
            accuracy.check_outputs(self.config.accuracy, signature)
        beside = names_beside(labels) if labels and labels.is_dir() else {}
        return Marking(accuracy.metric_of(self.config.accuracy, signature.steps), self.classes(), beside)

    def _content(self, dataset: DataSet | None) -> tuple[Files, ...]:
        """Its folders. Its single files count by their content like any path."""
        return tuple(
            self.run.cache.files(path) for path in (dataset.paths.values() if dataset else ()) if path.is_dir()
        )

    def whole(self, target: Target, sets: dict[str, Entry[PreparedSet]], prepared: Prepared) -> Bundle:
        model, files = self.exported.result, [*self.generated(target).sets, *(entry.files for entry in sets.values())]
        if (precision := PRECISIONS[target.precision]).calibrated or (precision.fitted and "calibration" in sets):
            points, source = shape_points(model.signature.dims | target.dims), sets["calibration"].files
            job = Resize(self.config.blueprint, model.signature, model.weights_hash, points, source)
            files.append(self.run.do(job, f"{target.name}: resize data").files)
        return Bundle.of(model, prepared, self.config.accuracy, *files).narrowed(target.dims)

    def summary(self, sets: dict[str, Entry[PreparedSet]]) -> Prepared:
        config, total, found = self.config, Prepared(), [entry.result for entry in sets.values()]
        for one in found:
            total.counts, total.preprocess = total.counts | one.counts, total.preprocess or one.preprocess
            total.labelled, total.parts = total.labelled or one.labelled, total.parts or one.parts
            total.stand_ins, total.warnings = total.stand_ins + one.stand_ins, total.warnings + one.warnings
        calibration, evaluation = config.data.calibration, config.data.evaluation
        if total.stand_ins:
            names = sorted({one.precision.upper() for one in config.targets if PRECISIONS[one.precision].calibrated})
            lack = _lack(calibration, "calibration")
            total.warnings += [f"{lack}, so {name} is calibrated on random numbers" for name in names]
        given = [key for key in ("max_drop", "metric") if key in config.accuracy.model_fields_set]
        if evaluation and evaluation.absent:
            total.warnings.append(f"{_lack(evaluation, 'evaluation')}, so no task accuracy is measured")
        elif given and not evaluation:
            keys = " and ".join(f"accuracy.{key}" for key in given)
            total.warnings.append(
                f"{keys} could not be applied, because there is no data.evaluation; give one with labels"
            )
        if len(found) == 2 and (shared := len(set(found[0].digests) & set(found[1].digests))):
            overlap = f"{shared} evaluation samples are also in the calibration set, which flatters INT8"
            total.warnings.insert(0, overlap)
        total.warnings = list(dict.fromkeys(total.warnings))
        return total


def _lack(dataset: DataSet | None, role: str) -> str:
    return f"{dataset.paths[dataset.absent[0]]} does not exist" if dataset else f"there is no data.{role}"


def bundled(bundle: Bundle) -> dict[str, Path]:
    """The samples that an output folder keeps, by their names there."""
    most = BUNDLED_FRAME_BYTES if bundle.signature.steps.frames else BUNDLED_BYTES
    small = sum(path.stat().st_size for path in bundle.paths("evaluation")) <= most
    files = {
        f"bundle/data/{path.parent.name}/{path.name}": path
        for path in bundle.paths("held_out", *["evaluation"] * small)
    }
    for one in bundle.sets[1:]:  # those of several targets meet in one folder, so they are named by their content
        for name, digest in one.under("samples", "resized").hashes.items():
            home = "bundle/samples" if name.startswith("samples") else "bundle/data/resized"
            files[f"{home}/for-{digest[:16]}.npz"] = one.folder / name
    return files
