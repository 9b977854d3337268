"""Samples at the sizes that the user's data does not reach, made from that data by repeating and cropping it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from enginesmith.config.steps import FRAME
from enginesmith.core.records import Point, Signature
from enginesmith.core.samples import Arrays, Sample, SampleSet, generate, joined, point_of
from enginesmith.frontend.data.datasets import splits_by_row
from enginesmith.frontend.export.references import MOST_WORK, every_size
from enginesmith.measure.averages import FEWEST_ROWS
from enginesmith.measure.comparison import Run

_FEWEST_VALUES, _MOST_ROWS = 32, 16  # a small output needs more samples for a steady average
_MOST_SWEPT = 1 << 18  # values in and out, over all the further sizes


def write(run: Run, weights: int, signature: Signature, points: list[Point], data: Path, folder: Path) -> None:
    """`resized` comes from the held-out set and judges. `stretched` comes from the calibration set and joins it."""
    held, calibration = (SampleSet(data / role) for role in ("held_out", "calibration"))
    resized, stretched = (SampleSet(folder / role) for role in ("resized", "stretched"))
    judged, calibrated = ([point_of(signature, one.inputs) for one in saved] for saved in (held, calibration))
    batch = signature.batch if splits_by_row(signature) else None

    def judge(point: Point) -> None:
        rows, values, calls = signature.count(point) * judged.count(point), 0, _calls(signature, held, point)
        while rows < FEWEST_ROWS or (0 < values < _FEWEST_VALUES and rows < _MOST_ROWS):
            resized.add(sample := _answered(run, signature, next(calls), point))
            rows, values = rows + signature.count(point), values + min(x.size for x in sample.outputs.values())

    for point in points:
        judge(point)
        spans = {name: [seen[name] for seen in calibrated] for name in point if name != batch}
        if any(not min(seen) <= point[name] <= max(seen) for name, seen in spans.items()):
            few = point | ({batch: signature.dims[batch].sizes[:2][-1]} if batch else {})
            for inputs in itertools.islice(_calls(signature, calibration, few), FEWEST_ROWS):
                stretched.add(Sample(_answered(run, signature, inputs, few).inputs, kind="calibration"))
    for point in _further(signature, points, held, weights):
        with contextlib.suppress(Exception):  # the model itself refuses this size
            judge(point)


def _further(signature: Signature, points: list[Point], held: SampleSet, weights: int) -> list[Point]:
    """Each combination of sizes, or else each value of each size, if they are small and cost little to run."""
    inputs, outputs = np.sum([[sum(x.size for x in side.values()) for side in (s.inputs, s.outputs)] for s in held], 0)
    for combined in (True, False):
        further = [point for point in every_size(signature.dims, combined) if point not in points]
        calls = [point for point in further for _ in range(0, FEWEST_ROWS, signature.count(point))]
        values = sum(math.prod(spec.at(point)) for point in calls for spec in signature.inputs)
        if values <= max(2 * inputs, MOST_WORK / max(weights, 1)) and values * (1 + outputs / inputs) <= _MOST_SWEPT:
            return further
    return []


def _answered(run: Run, signature: Signature, inputs: Arrays, point: Point) -> Sample:
    try:
        return Sample(inputs, run(inputs), kind="resized")
    except Exception:  # such as a length or an index that no longer fits; the export has run generated inputs here
        inputs = generate(signature, point, np.random.default_rng(4))
        return Sample(inputs, run(inputs), kind="resized")


def _scaled(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """A camera with fewer pixels sees the same scene. A corner cut from it would mostly show nothing to find."""
    scaled = (Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR) for frame in frames)
    return np.stack([np.asarray(one) for one in scaled])


def _calls(signature: Signature, saved: SampleSet, point: Point) -> Iterator[Arrays]:
    """Inputs at `point` without end, each from other samples than the one before."""
    by_row = splits_by_row(signature)

    def pieces() -> Iterator[Arrays]:
        for sample in itertools.chain.from_iterable(itertools.repeat(saved)):
            sized = {}
            for spec in signature.inputs:
                sized[spec.name] = sample.inputs[spec.name]
                if signature.steps.frames and spec.name == FRAME:
                    sized[FRAME] = _scaled(sized[FRAME], *spec.at(point)[1:3])
                for axis, size in list(enumerate(spec.at(point)))[by_row:]:
                    sized[spec.name] = sized[spec.name].take(np.arange(size), axis, mode="wrap")
            count = len(sized[signature.inputs[0].name]) if by_row else 0
            yield from [{name: x[row : row + 1] for name, x in sized.items()} for row in range(count)] or [sized]

    stream = pieces()
    while True:
        group = list(itertools.islice(stream, signature.count(point) if by_row else 1))
        yield joined(group) if by_row else group[0]
