"""Turns a set's items into checked batches of inputs, and saves them."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.config.schema import DataSet, Preprocess
from enginesmith.core import usercode
from enginesmith.core.errors import ConfigError, EnginesmithError, listing
from enginesmith.core.records import Origin, PreparedSet, Signature
from enginesmith.core.samples import Arrays, Sample, SampleSet, corner, generate, joined, point_of, within
from enginesmith.frontend.data import datasets, images, shaking
from enginesmith.frontend.data.classes import Marking
from enginesmith.frontend.data.datasets import Item
from enginesmith.frontend.data.marks import Marks
from enginesmith.frontend.data.variety import Variety
from enginesmith.frontend.wrap.framing import Span
from enginesmith.jobs import workers
from enginesmith.measure.examples import row_digest
from enginesmith.measure.readings import PLACED

HOLD_OUT_EVERY, MOST_HELD_OUT = 5, 64
SYNTHETIC = {"calibration": 24, "held_out": 8}
_LARGEST_BATCH = 8
_HELD_OUT_PIXELS, _FEWEST_HELD_OUT = 20 << 20, 8  # of frames, since every output folder keeps them


class Writer:
    shakes = False

    def __init__(
        self, subject: Any, signature: Signature, folder: Path, recipe: Preprocess | None, marking: Marking
    ) -> None:
        self.subject, self.signature, self.folder, self.marking = subject, signature, folder, marking
        own, self.frames = subject.source.preprocessor, images.takes_frames(signature, recipe)
        if own and signature.steps.after in PLACED:
            recipe = recipe or own.recipe  # which says where the photograph lies, as the library's own code does not
        self.preprocessor = datasets.preprocessor(recipe, own)
        self.recipe = recipe if recipe and not recipe.factory else None
        self.marks, self.scaled = Marks(marking.metric, signature.steps, self._spans), list[str]()
        self.result, self.variety = PreparedSet(), Variety()
        self.extents: dict[str, tuple[float, float]] = {}
        first = self.signature.inputs[0].shape[:1]
        self.by_row = datasets.splits_by_row(self.signature)
        batch = self.signature.dims[str(first[0])].sizes if self.by_row and self.signature.batch else None
        self.sizes = list(batch or (first if self.by_row else [1]))

    def split(self, dataset: DataSet) -> None:
        """Some samples are kept from calibration, to judge it."""
        held: list[Item] = []

        def rest() -> Iterator[Item]:
            pixels = 0
            for index, item in enumerate(datasets.items(dataset, self.signature, labelled=False)):
                most = MOST_HELD_OUT if pixels < _HELD_OUT_PIXELS else _FEWEST_HELD_OUT
                if index % HOLD_OUT_EVERY == 1 and len(held) < most:
                    held.append(item)
                    if self.frames and isinstance(item.content, Path):
                        pixels += math.prod(self._form(item))
                else:
                    yield item

        self.write("calibration", rest())
        if not held:
            raise ConfigError("data.calibration has fewer than 2 samples; give a hundred or more")
        self.write("held_out", held)
        self.result.warnings += self.variety.warnings() + self._scaling("calibration")

    def evaluate(self, dataset: DataSet) -> None:
        """The evaluation set, whose samples all have a label or all have none."""
        items = datasets.items(dataset, self.signature, self.result.warnings.append, marking=self.marking)
        if (first := next(items, None)) is None:
            raise ConfigError("data.evaluation has no samples")

        def alike() -> Iterator[Item]:
            for item in itertools.chain([first], items):
                if (item.label is None) != (first.label is None):
                    raise ConfigError(
                        f"{(item if item.label is None else first).origin}: some evaluation samples have labels, and "
                        "this has one without; label all of them, or remove those that have none"
                    )
                yield item

        self.write("evaluation", alike())
        self.result.warnings += self._scaling("evaluation") + self.marks.warnings()
        if first.label is None and (first.unread or self.marking.metric):
            result = "max_drop could not be applied" if self.marking.metric else "accuracy.metric gets none"
            advice = datasets.advice(first, self.marking.metric)
            self.result.warnings.append(f"data.evaluation has no labels, so {result}. {advice}")

    def _scaling(self, role: str) -> list[str]:
        if not self.scaled:
            return []
        return [f"data.{role}: the sizes of {listing(self.scaled, 2)} are outside `dims`, so they were scaled to fit"]

    def _form(self, item: Item) -> list[Any]:
        """Only samples of one form share a batch."""
        if isinstance(item.content, dict):
            return [array.shape for array in item.content.values()]
        varies = self.frames or (self.recipe and self.recipe.max_size)
        return [span.canvas for span in self._spans(item)] if varies and isinstance(item.content, Path) else []

    def _spans(self, item: Item) -> tuple[Span, Span]:
        if not self.recipe and not self.frames:
            raise ConfigError(
                "data.preprocess: nothing says where a photograph lies in the model's input, so its boxes or mask "
                "cannot follow it there; give keys such as resize or letterbox, and no factory"
            )
        return images.spans(self.recipe, images.measure(item.content)[0], self.signature)

    def synthesise(self) -> None:
        rng, point = np.random.default_rng(3), corner(self.signature.dims, "opt")
        point |= {self.signature.batch: 1} if self.by_row and self.signature.batch else {}
        for role, count in SYNTHETIC.items():
            calls = (generate(self.signature, point, rng) for _ in range(count))
            firsts = ({name: x[:1] if self.by_row else x for name, x in call.items()} for call in calls)
            self.write(role, (Item(inputs, "generated") for inputs in firsts))
        self.result.stand_ins, self.extents = ["data"], {}

    def write(self, role: str, items: Iterable[Item]) -> None:
        saved, unsteady = SampleSet(self.folder / role), list[str]()
        usable = [size for size in self.sizes if int(size) <= _LARGEST_BATCH] or self.sizes[:1]
        # Judging sets come in several batch sizes, so that an engine which is wrong at one of them shows.
        cycle = [usable[:2][-1]] if role == "calibration" else [usable[-1], usable[0], usable[(len(usable) - 1) // 3]]
        for group in _groups(items, itertools.cycle(map(int, cycle)), self._form):
            sample = Sample(self._inputs(group, role), kind=role)
            if role != "calibration":
                try:
                    sample.outputs = self.subject.run(sample.inputs)
                except Exception as error:
                    raise EnginesmithError(f"the model fails on {group[0].origin}: {usercode.blamed(error)}") from error
                if self.shakes and (noise := shaking.noise_of(self.subject, self.signature, sample)):
                    sample.noise = noise
                    unsteady.append(group[0].origin)
            if group[0].label is not None:
                sample.labels, self.result.labelled = self.marks.of(group, sample.outputs, self.by_row), True
            saved.add(sample)
            self.result.counts[role] = self.result.counts.get(role, 0) + len(group)
            workers.progress(f"{role.replace('_', '-')}: {self.result.counts[role]} samples")

        if unsteady:
            self.result.warnings.append(
                f"rounding alone moves the model's outputs so far on {listing(unsteady, 2)} that the FP32 limit is "
                "wider for the batches that start there"
            )

    def _inputs(self, group: list[Item], role: str) -> Arrays:
        contents, origin = [item.content for item in group], group[0].origin
        blank = [False] * len(group)
        if isinstance(contents[0], dict):
            given = joined(contents) if self.by_row else contents[0]
        elif isinstance(contents[0], Path):
            opened = [images.read(path, self.result.white) for path in contents]
            blank = list(map(images.is_blank, opened))
            given = self._frames(opened, contents) if self.frames else self._preprocessed(opened, "images", origin)
        else:
            given = self._preprocessed(contents, "texts", origin)
        inputs: Arrays = {}
        for spec in self.signature.inputs:
            if spec.noise:  # the same for the same sample, so that repeats are still found
                seed = zlib.crc32(b"".join(x.tobytes() for x in inputs.values()))
                inputs[spec.name] = np.random.default_rng(seed).standard_normal(spec.at({}), np.float32)
                continue
            if spec.name not in given:
                raise ConfigError(
                    f"data: the preprocessing gives nothing for input '{spec.name}'; use data.preprocess.factory"
                )
            array = np.asarray(given[spec.name])
            array = array[0] if array.ndim == len(spec.shape) + 1 and len(array) == 1 else array
            inputs[spec.name] = cast = array.astype(spec.dtype)
            if not np.isfinite(cast).all() or ("float" not in spec.dtype and not np.array_equal(cast, array)):
                raise ConfigError(
                    f"{origin}: input '{spec.name}' holds NaN, infinity or values that are not {spec.dtype}"
                )
            if cast.size:
                low, high = self.extents.get(spec.name, (np.inf, -np.inf))
                self.extents[spec.name] = (min(low, float(cast.min())), max(high, float(cast.max())))
        for row, content in enumerate(contents):
            parts = [array[row] if self.by_row else array for array in inputs.values()]
            if role != "evaluation":
                self.variety.add(parts, blank[row])
            digest = row_digest([content.encode()] if isinstance(content, str) else (x.tobytes() for x in parts))
            self.result.digests.append(digest)
            if role == "evaluation" and isinstance(content, Path):
                spans = self._spans(group[row]) if self.recipe or self.frames else ()
                self.result.origins[digest] = Origin(path=str(content), spans=list(map(list, spans)))
        if self.by_row:
            rows = np.arange(next(int(size) for size in self.sizes if int(size) >= len(group))) % len(group)
            inputs = {name: array[rows] for name, array in inputs.items()}
        try:
            point = point_of(self.signature, inputs)
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}; check data.preprocess") from None
        if not within(point, self.signature.dims):
            raise ConfigError(f"{origin}: its sizes {point} are outside `dims`")
        return inputs

    def _frames(self, opened: list[Any], paths: list[Path]) -> Arrays:
        frames = np.stack([images.frame(image, self.signature) for image in opened])
        self.scaled += [path.name for path, image in zip(paths, opened) if image.size[::-1] != frames.shape[1:3]]
        return {self.signature.inputs[0].name: frames}

    def _preprocessed(self, contents: list[Any], kind: str, origin: str) -> Arrays:
        if self.preprocessor is None or self.preprocessor.takes not in (kind, "either"):
            keys = "its resize, mean and std, or a factory" if kind == "images" else "a factory that tokenises one text"
            raise ConfigError(f"data.preprocess: this model does not say how {kind} become its inputs; give {keys}")
        try:
            inputs = self.preprocessor.convert(contents, self.signature)
        except EnginesmithError:
            raise
        except Exception as error:
            raise EnginesmithError(f"preprocessing fails on {origin}: {usercode.blamed(error)}") from error
        self.result.preprocess = self.preprocessor.description
        return inputs


def _groups(items: Iterable[Item], sizes: Iterator[int], form: Callable[[Item], object]) -> Iterator[list[Item]]:
    for _, alike in itertools.groupby(items, form):
        while group := list(itertools.islice(alike, next(sizes))):
            yield group
