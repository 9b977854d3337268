"""The user's data for a model with `state`: samples in order are the calls of a stream, from a state of zeros."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.backends.streams import without_state
from enginesmith.config.schema import DataSet, Preprocess
from enginesmith.core import usercode
from enginesmith.core.errors import ConfigError, EnginesmithError
from enginesmith.core.records import Point, Signature
from enginesmith.core.samples import Arrays, Sample, SampleSet, corner, generate, point_of
from enginesmith.frontend.data import datasets
from enginesmith.frontend.data.classes import Marking
from enginesmith.frontend.data.datasets import Item
from enginesmith.frontend.data.writer import HOLD_OUT_EVERY, MOST_HELD_OUT, SYNTHETIC, Writer
from enginesmith.frontend.export.streams import LONG, calls, repeated, sequence
from enginesmith.jobs import workers

_RESIZED = 16  # calls at each further size


class _Whole(Signature):
    """Makes readers keep each call's rows together, since those are streams that run side by side."""

    @property
    def batch(self) -> str:
        return "no input's size"


def from_one_row(signature: Signature) -> dict[str, Any]:
    """Its `dims`, with a batch that may be smaller than the model's. `filled` then makes up the rest."""
    batch = signature.batch
    fewest = {batch: signature.dims[batch].model_copy(update={"min": 1, "multiple_of": 1})} if batch else {}
    return signature.dims | fewest


def sized(signature: Signature, inputs: Arrays, point: Point) -> Arrays:
    """Repeated and cropped to these sizes."""
    arrays = {}
    for spec in signature.inputs:
        arrays[spec.name] = inputs[spec.name]
        for axis, size in enumerate(spec.at(point)):
            if size != arrays[spec.name].shape[axis]:
                arrays[spec.name] = arrays[spec.name].take(np.arange(size), axis, mode="wrap")
    return arrays


def filled(signature: Signature, inputs: Arrays) -> Arrays:
    point, batch = point_of(signature, inputs), signature.batch
    rows = {batch: next(size for size in signature.dims[batch].sizes if size >= point[batch])} if batch else {}
    return sized(signature, inputs, point | rows)


def mixed(signature: Signature, frames: Sequence[Arrays], first: int, point: Point) -> Arrays:
    """At these sizes, with each row from another frame."""
    if not (batch := signature.batch):
        return sized(signature, frames[first % len(frames)], point)
    rows = [sized(signature, frames[(first + row) % len(frames)], point | {batch: 1}) for row in range(point[batch])]
    return {
        one.name: np.concatenate([row[one.name] for row in rows], one.shape.index(batch))
        if batch in one.shape
        else rows[0][one.name]
        for one in signature.inputs
    }


def _streams(items: Iterable[Item]) -> Iterator[list[Item]]:
    """An npz file, a folder of photographs and a factory are one stream each."""

    def home(item: Item) -> Any:
        return item.content.parent if isinstance(item.content, Path) else isinstance(item.content, dict) and item.origin

    return (list(stream) for _, stream in itertools.groupby(items, home))


class StreamWriter(Writer):
    def __init__(self, subject: Any, signature: Signature, folder: Path, recipe: Preprocess | None, marking: Marking):
        self.model, self.takes = signature, without_state(signature)
        super().__init__(
            subject, _Whole(inputs=self.takes.inputs, dims=from_one_row(self.takes)), folder, recipe, marking
        )
        self._sets = {role: SampleSet(folder / role) for role in ("calibration", "held_out", "evaluation")}

    def split(self, dataset: DataSet) -> None:
        """The last fifth of each stream is kept from calibration, to judge it."""
        for stream in _streams(datasets.items(dataset, self.signature, labelled=False)):
            room = MOST_HELD_OUT - self.result.counts.get("held_out", 0)
            kept = len(stream) - min(
                max(len(stream) // HOLD_OUT_EVERY, int(bool(len(self._sets["calibration"])))), room
            )
            self.write("calibration", stream[:kept])
            self.write("held_out", stream[kept:])
        if not self.result.counts.get("held_out"):
            raise ConfigError("data.calibration has too few samples; give a hundred or more, in their order in time")
        self.result.warnings += self.variety.warnings()

    def synthesise(self) -> None:
        rng, point = np.random.default_rng(3), corner(self.takes.dims, "opt")
        for role, count in SYNTHETIC.items():
            self.write(role, (Item(generate(self.takes, point, rng), "generated") for _ in range(count)))
        self.result.stand_ins, self.extents = ["data"], {}

    def write(self, role: str, items: Iterable[Item]) -> None:
        saved = self._sets[role]
        for stream in _streams(items):
            frames: Iterable[Arrays] = (filled(self.takes, self._inputs([item], role)) for item in stream)
            count = len(stream)
            if role != "evaluation" and not saved.files and count < LONG:  # a state may go on growing for that long
                frames, count = repeated(list(frames), LONG), LONG
            made = self._made(frames, stream)
            if role == "calibration":
                for call in made:
                    saved.add(Sample(call.inputs, kind=role))
            else:
                saved.add(sequence(made, self.model, count, role)[0])
            self.result.counts[role] = self.result.counts.get(role, 0) + len(stream)
            workers.progress(f"{role.replace('_', '-')}: {self.result.counts[role]} samples")

    def _made(self, frames: Iterable[Arrays], stream: list[Item]) -> Iterator[Sample]:
        """With the state's outputs last, since top-1 reads the first."""
        made, states = calls(self.subject.run, self.model, frames), self.model.state.values()
        for item in itertools.cycle(stream):
            try:
                call = next(made, None)
            except ConfigError as error:
                hint = "" if item.origin in str(error) else f"{item.origin}: a stream keeps its sizes, but "
                raise ConfigError(f"{hint}{error}") from None
            except EnginesmithError:
                raise
            except Exception as error:
                raise EnginesmithError(f"the model fails on {item.origin}: {usercode.blamed(error)}") from error
            if call is None:
                return
            call.outputs = dict(sorted(call.outputs.items(), key=lambda output: output[0] in states))
            if item.label is not None:
                labels = np.atleast_1d(item.label)
                rows = self.model.count(point_of(self.model, call.inputs))
                labels = labels[0] if labels.shape[:2] == (1, rows) else labels
                group = [dataclasses.replace(item, label=label) for label in labels]
                call.labels, self.result.labelled = self.marks.of(group, call.outputs, True), True
            yield call


def resize(subject: Any, signature: Signature, points: list[Point], data: Path, folder: Path) -> None:
    """Streams at sizes that the data may not reach: `resized` judges, and `stretched` joins the calibration set."""
    takes, resized, stretched = without_state(signature), SampleSet(folder / "resized"), SampleSet(folder / "stretched")
    held = next(iter(SampleSet(data / "held_out")))
    judging = [call.inputs for call in (held, *held.later)]
    fitting = [call.inputs for call in itertools.islice(SampleSet(data / "calibration"), _RESIZED)]
    seen, usual = list[Point](), point_of(takes, fitting[0])
    for point in ({name: one[name] for name in takes.dims} for one in points):
        if point in seen:
            continue
        count = _RESIZED if seen else LONG
        frames = [mixed(takes, judging, index, point) for index in range(min(count, MOST_HELD_OUT))]
        resized.add(sequence(calls(subject.run, signature, repeated(frames, count)), signature, count, "resized")[0])
        if any(point[name] != usual[name] for name in point if name != takes.batch):
            frames = [mixed(takes, fitting, index, point) for index in range(_RESIZED)]
            for call in itertools.islice(calls(subject.run, signature, frames), 0, None, 5):
                stretched.add(Sample(call.inputs, kind="calibration"))
        seen.append(point)
