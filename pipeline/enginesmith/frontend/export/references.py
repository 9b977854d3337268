"""The samples that every graph and engine is judged on, with the reference's answers and its own noise."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from enginesmith.config.schema import Config
from enginesmith.core import usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Point, Signature, TensorSpec
from enginesmith.core.samples import (
    EDGES,
    Arrays,
    Kind,
    Sample,
    SampleSet,
    bounds,
    corner,
    describe,
    generate,
    point_of,
    shape_points,
)
from enginesmith.measure.parity import LIMITS, NOISE_CAP, NOISE_MARGIN, has_non_finite, largest_error, untied

ROUNDING = 2e-7  # a few units in the last place of FP32
_DRAWS = 4
_EDGE_MARGIN = 100  # flat inputs make norms divide rounding errors by each other, which one probe underrates

Run = Callable[[Arrays], Arrays]


class References:
    """`shaken` is the model with rounding-sized noise added inside it, where that can be done."""

    def __init__(self, signature: Signature, folder: Path, run: Run, shaken: Run) -> None:
        self.signature, self.samples = signature, SampleSet(folder)
        self.noise: dict[str, float] = {}
        self.warnings: list[str] = []
        self._run, self._shaken = run, shaken
        self._rng = np.random.default_rng(1)
        self._points: list[Point] = []
        self._ranks: dict[str, int] = {}

    def add(self, points: Iterable[Point]) -> None:
        """A random sample at each new point. One that sits on a tie, where rounding picks the answer, is redrawn."""
        for point in points:
            if point in self._points:
                continue
            self._points.append(point)
            draws = []
            for _ in range(_DRAWS):
                try:
                    draws.append(self._draw(point, "random"))
                except EnginesmithError:
                    raise
                except Exception as error:
                    raise cannot_run(point, error) from error
                if _worst(*draws[-1]) * NOISE_MARGIN <= LIMITS["fp32"]:
                    break
            self._keep(*min(draws, key=lambda draw: _worst(*draw)))

    def add_edges(self) -> None:
        """Edge values, less those where the model itself fails or is at the mercy of rounding."""
        dims, batch = self.signature.dims, self.signature.batch
        finite = not has_non_finite(self.samples)
        for kind in EDGES:
            rows = {batch: dims[batch].sizes[: 2 if kind == "low row" else 1][-1]} if batch else {}
            try:
                sample, noise = self._draw(corner(dims, "opt") | rows, kind)
            except Exception:
                continue
            allowed = max([LIMITS["fp32"] / _EDGE_MARGIN, *self.noise.values()])
            if _worst(sample, noise) <= allowed and not (finite and has_non_finite([sample])):
                self._keep(sample, noise)

    def review(self) -> None:
        """Refuse samples that prove nothing, and warn of those that prove little."""
        randoms = [sample for sample in self.samples if sample.kind == "random"]
        for name in randoms[0].outputs:
            if all(s.outputs[name].size and np.isnan(s.outputs[name]).all() for s in randoms):
                raise EnginesmithError(
                    f"the model's output '{name}' is NaN on generated inputs; give each input's `range`"
                )
        first = randoms[0]
        other = self._run(generate(self.signature, point_of(self.signature, first.inputs), self._rng, "random"))
        if all(largest_error(other[name], array) < LIMITS["fp32"] for name, array in first.outputs.items()):
            self.warnings.append(
                "the outputs hardly depend on the inputs, so parity proves little; check the weights and `range`"
            )
        for name, noise in self.noise.items():
            if noise * NOISE_MARGIN > LIMITS["fp32"]:
                limit = min(noise * NOISE_MARGIN, NOISE_CAP)
                self.warnings.append(
                    f"rounding alone moves output '{name}' by {noise:.1e}, so its FP32 limit is {limit:.1e}"
                )

    def output_specs(self, data_dependent: Callable[[str, int], bool]) -> list[TensorSpec]:
        """Name each axis by what it followed in the samples; an exporter's declared shapes can be stale."""
        seen = [
            (point_of(self.signature, s.inputs), {k: (v.shape, v.dtype) for k, v in s.outputs.items()})
            for s in self.samples
        ]
        specs = []
        for name, (first, dtype) in seen[0][1].items():
            shape: list[int | str] = []
            for axis in range(len(first)):
                sizes = [outputs[name][0][axis] for _, outputs in seen]
                varying = (d for d, dim in self.signature.dims.items() if dim.min < dim.max)
                followed = [dim for dim in varying if sizes == [point[dim] for point, _ in seen]]
                steady = len(set(sizes)) == 1 and not data_dependent(name, axis)
                shape.append(sizes[0] if steady else followed[0] if followed else f"{name}_{axis}")
            specs.append(TensorSpec(name=name, dtype=str(dtype), shape=shape))
        return specs

    def _draw(self, point: Point, kind: Kind) -> tuple[Sample, dict[str, float]]:
        inputs = generate(self.signature, point, self._rng, kind)
        outputs, jittered = self._run(inputs), dict(inputs)
        for spec in self.signature.inputs:
            if spec.dtype in ("float32", "float64"):
                factor = 1 + ROUNDING * self._rng.standard_normal(inputs[spec.name].shape)
                jittered[spec.name] = np.asarray(np.clip(inputs[spec.name] * factor, *bounds(spec)), spec.dtype)
        shaken = untied(self._shaken(jittered), outputs)
        noise = {
            name: largest_error(shaken[name], array) if name in shaken else np.inf for name, array in outputs.items()
        }
        return Sample(inputs, outputs, kind=kind), noise

    def _keep(self, sample: Sample, noise: dict[str, float]) -> None:
        ranks = {name: array.ndim for name, array in sample.outputs.items()}
        self._ranks = self._ranks or ranks
        if ranks != self._ranks:
            point = describe(point_of(self.signature, sample.inputs))
            raise EnginesmithError(
                f"the number or the ranks of the model's outputs change: {self._ranks} at first, {ranks} at {point}. "
                "An engine's are fixed. Look for a squeeze() with no axis or a "
                "list as long as the batch, or narrow `dims`"
            )
        self.samples.add(sample)
        self.noise = {name: min(max(value, self.noise.get(name, 0)), 1.0) for name, value in noise.items()}


def points_to_save(signature: Signature, config: Config) -> list[Point]:
    """The model's own points, and those of each target that narrows them."""
    ranges = [signature.dims, *(signature.dims | target.dims for target in config.targets if target.dims)]
    return [point for dims in ranges for point in shape_points(dims)]


def _worst(sample: Sample, noise: dict[str, float]) -> float:
    return max(value if sample.outputs[name].dtype.kind == "f" else float(value > 0) for name, value in noise.items())


def cannot_run(point: Point, error: Exception) -> EnginesmithError:
    return EnginesmithError(
        f"the model itself fails at {describe(point)}: {usercode.blamed(error)}. Check each input's shape, dtype and "
        "range, and `dims` (multiple_of suits heights and widths)"
    )
