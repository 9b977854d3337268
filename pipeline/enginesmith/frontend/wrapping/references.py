"""The generated samples of a model with steps around it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from enginesmith.config.steps import FRAME, side_axes
from enginesmith.core.records import Point, Signature, TensorSpec
from enginesmith.core.samples import Arrays, Kind, Sample, bounds, corner
from enginesmith.frontend.export.references import References
from enginesmith.frontend.wrap.subject import Wrapped
from enginesmith.frontend.wrapping.pictures import picture
from enginesmith.measure import answers
from enginesmith.measure.comparison import movement, noise_notes

_SCENES, _ENOUGH = 24, 3


class WrappedReferences(References):
    def __init__(self, subject: Wrapped, signature: Signature, folder: Path) -> None:
        super().__init__(signature, folder, subject.run, subject.shaken)
        steps, name = self.signature.steps, FRAME if subject.plan.recipe else subject.image
        pictured = steps.frames or steps.after == "detections"
        self._image = next((spec for spec in self.signature.inputs if pictured and spec.name == name), None)
        self._seeds: Iterable[int] = itertools.count()
        if steps.after == "detections":
            point = corner(self.signature.dims, "opt")
            point |= {name: dim.min for name, dim in self.signature.dims.items() if name == self.signature.batch}
            telling = (seed for seed in range(_SCENES) if self._finds_something(seed, point))
            self._seeds = itertools.cycle(list(itertools.islice(telling, _ENOUGH)) or range(_SCENES))

    def _finds_something(self, seed: int, point: Point) -> bool:
        self._seeds = itertools.repeat(seed)
        return bool(self._run(self._generate(point, "random"))["count"].any())

    def _generate(self, point: Point, kind: Kind) -> Arrays:
        inputs = super()._generate(point, kind)
        if self._image and kind == "random":
            inputs[self._image.name] = _pictures(self._image, point, self._seeds)
        return inputs

    def _worst(self, sample: Sample, shaken: Arrays) -> float:
        if answers.CANDIDATES not in sample.outputs:
            return super()._worst(sample, shaken)
        return max(movement(self.signature, sample, shaken).values())

    def _note(self, sample: Sample, shaken: Arrays) -> None:
        if answers.CANDIDATES not in sample.outputs:  # each output of such a step has one scale
            super()._note(sample, shaken)

    def _review(self) -> None:
        """The export has seen whether the model itself responds to its inputs."""
        self.warnings += noise_notes(self.noise)


def _pictures(spec: TensorSpec, point: Point, seeds: Iterable[int]) -> np.ndarray:
    """Stretched over the input's range."""
    shape, axes, (low, high) = spec.at(point), side_axes(spec.shape), bounds(spec)
    rows = np.stack([picture(seed, *(shape[axis] for axis in axes)) for seed in itertools.islice(seeds, shape[0])])
    if axes == (1, 2):
        rows = rows.take(np.arange(shape[3]), 3, mode="wrap")
    else:
        rows = rows.transpose(0, 3, 1, 2).take(np.arange(shape[1]), 1, mode="wrap")
    scaled = rows if (low, high) == (0, 255) else low + rows * np.float32((high - low) / 255)
    return np.ascontiguousarray(scaled, spec.dtype)
