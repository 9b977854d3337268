"""The samples that every graph and engine is judged on, with the reference's answers and its own noise."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from enginesmith.core import usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Part, Point, Signature, TensorSpec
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
    unique,
)
from enginesmith.core.targets import Dim
from enginesmith.measure import parts
from enginesmith.measure.comparison import (
    NOISE_MARGIN,
    Comparison,
    Limits,
    Miss,
    Run,
    movement,
    noise_notes,
    steadiness,
)
from enginesmith.measure.parity import has_non_finite, untied

_DRAWS = 4
_EDGE_MARGIN = 100  # flat inputs make norms divide rounding errors by each other, which one probe underrates
_FEWEST_VALUES = 8  # at each position of an output, to tell its parts
_MOST_KEPT = 1 << 22  # values of one output, to tell its parts
# Integer arithmetic can be wrong for one value in a thousand, so such inputs get this many values, work allowing.
_INTEGERS, _MOST_CALLS, MOST_WORK = 20_000, 1000, 2e10
_MOST_SIZES, _MOST_SWEPT = 64, 1 << 20  # further points, and their values in and out


class References:
    """`shaken` is the model with rounding-sized noise added inside it, where that can be done."""

    def __init__(self, signature: Signature, folder: Path, run: Run, shaken: Run) -> None:
        self.signature, self.samples, self.drawn = signature, SampleSet(folder / "samples"), SampleSet(folder / "drawn")
        self.noise: dict[str, float] = {}
        self.parts: dict[str, list[Part]] = {}
        self.warnings: list[str] = []
        self.disputed: list[Point] = []
        """Where a graph has had another size inside it than the model."""
        self._run, self._shaken = run, shaken
        self._rng = np.random.default_rng(1)
        self._points: list[Point] = []
        self._ranks: dict[str, int] = {}
        self._seen: dict[str, list[tuple[np.ndarray, np.ndarray]]] = collections.defaultdict(list)

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain(self.samples, self.drawn)

    def gather(self, points: Iterable[Point], weights: int) -> None:
        """Everything that does not depend on how the model is exported. `weights` counts its parameters."""
        self.add(points)
        self._add_edges()
        self._add_drawn(weights)
        self._add_sizes(weights)
        self.parts = {name: parts.find(pairs) for name, pairs in self._seen.items()}
        self._review()

    def limits(self, override: float | dict[str, float] | None) -> Limits:
        return Limits(noise=self.noise, override=override, parts=self.parts)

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
                if steadiness(self._worst(*draws[-1])) >= NOISE_MARGIN:
                    break
            self._keep(*min(draws, key=lambda draw: self._worst(*draw)))

    def unproven(self, doubted: list[Point]) -> list[Miss]:
        """A detector that finds nothing in noise would agree with any graph."""
        points = doubted + self.disputed
        empty = (one for one in self.samples if not any(x.size for x in one.outputs.values())) if points else ()
        blind = (
            point for one in empty if one.kind == "random" and (point := point_of(self.signature, one.inputs)) in points
        )
        return [Miss(point, f"the model returns nothing to compare at {describe(point)}") for point in blind]

    def _add_edges(self) -> None:
        """Edge values, less those where the model itself fails or is at the mercy of rounding."""
        dims, batch = self.signature.dims, self.signature.batch
        finite = not has_non_finite(self.samples)
        for kind in EDGES:
            rows = {batch: dims[batch].sizes[: 2 if kind == "low row" else 1][-1]} if batch else {}
            try:
                sample, shaken = self._draw(corner(dims, "opt") | rows, kind)
            except Exception:
                continue
            needed = min([_EDGE_MARGIN, *map(steadiness, self.noise.values())])
            if steadiness(self._worst(sample, shaken)) >= needed and not (finite and has_non_finite([sample])):
                self._keep(sample, shaken)

    def _add_drawn(self, weights: int) -> None:
        """More random calls, for integer inputs and for outputs that have shown too few values."""
        signature = self.signature
        shown = [[x.size / max(x.shape, default=1) for x, _ in one] for one in self._seen.values()]
        point = corner(signature.dims, "opt")
        calls = max((math.ceil((_FEWEST_VALUES - sum(one)) / one[0]) for one in shown if one), default=0)
        if wide := [spec for spec in signature.inputs if "int" in spec.dtype and bounds(spec)[1] - bounds(spec)[0] > 1]:
            point |= {signature.batch: signature.dims[signature.batch].sizes[:8][-1]} if signature.batch else {}
            fewest = min(math.prod(spec.at(point)) for spec in wide)
            work = sum(math.prod(spec.at(point)) for spec in signature.inputs) * max(weights, 1000)
            calls = max(calls, min(_INTEGERS // max(fewest, 1), _MOST_CALLS, int(MOST_WORK // work)))
        alike, stored = collections.defaultdict(list), 0
        for _ in range(calls):
            if sample := self._steady(point):
                alike[tuple(x.shape for x in sample.outputs.values())].append(sample)
                stored += sum(x.size for x in sample.outputs.values())
            if stored > _MOST_KEPT:
                break
        for group in itertools.islice(alike.values(), _FEWEST_VALUES):
            self.drawn.add(_stacked(group))

    def _add_sizes(self, weights: int) -> None:
        """A call at each further size, for as long as that is cheap: a runtime picks its kernels by size."""
        work = stored = 0
        for point in (point for point in every_size(self.signature.dims) if point not in self._points):
            values = sum(math.prod(spec.at(point)) for spec in self.signature.inputs)
            work, stored = work + values * max(weights, 1000), stored + values
            if work > MOST_WORK or stored > _MOST_SWEPT:
                return
            if sample := self._steady(point):
                if (stored := stored + sum(x.size for x in sample.outputs.values())) > _MOST_SWEPT:
                    return
                self.drawn.add(_stacked([sample]))

    def _steady(self, point: Point) -> Sample | None:
        """A random sample, unless the model itself refuses the input or rounding decides the answer."""
        try:
            sample, shaken = self._draw(point, "random")
        except Exception:
            return None
        if {name: array.ndim for name, array in sample.outputs.items()} != self._ranks:
            return None
        if steadiness(self._worst(sample, shaken)) < min([NOISE_MARGIN, *map(steadiness, self.noise.values())]):
            return None
        self._note(sample, shaken)
        return sample

    def _review(self) -> None:
        """Refuse samples that prove nothing, and warn of those that prove little."""
        randoms = [sample for sample in self.samples if sample.kind == "random"]
        for name in randoms[0].outputs:
            if all(s.outputs[name].size and np.isnan(s.outputs[name]).all() for s in randoms):
                raise EnginesmithError(
                    f"the model's output '{name}' is NaN on generated inputs; give each input's `range`"
                )
        first = randoms[0]
        other = self._generate(point_of(self.signature, first.inputs), "random")
        if not Comparison(Limits(parts=self.parts), self.signature).run(lambda _: self._run(other), [first]).misses():
            self.warnings.append(
                "the outputs hardly depend on the inputs, so parity proves little; check the weights and `range`"
            )
        self.warnings += noise_notes(self.noise)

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

    def _generate(self, point: Point, kind: Kind) -> Arrays:
        return generate(self.signature, point, self._rng, kind)

    def _worst(self, sample: Sample, shaken: Arrays) -> float:
        moved = movement(self.signature, sample, shaken)
        return max(far if sample.outputs[name].dtype.kind == "f" else float(far > 0) for name, far in moved.items())

    def _draw(self, point: Point, kind: Kind) -> tuple[Sample, Arrays]:
        inputs = self._generate(point, kind)
        outputs, jittered = self._run(inputs), dict(inputs)
        for spec in self.signature.inputs:
            if spec.dtype in ("float32", "float64"):
                factor = 1 + parts.ROUNDING * self._rng.standard_normal(inputs[spec.name].shape)
                jittered[spec.name] = np.asarray(np.clip(inputs[spec.name] * factor, *bounds(spec)), spec.dtype)
        return Sample(inputs, outputs, kind=kind), untied(self._shaken(jittered), outputs)

    def _note(self, sample: Sample, shaken: Arrays) -> None:
        for name, array in sample.outputs.items():
            if array.dtype.kind == "f" and array.size and name in shaken and shaken[name].shape == array.shape:
                seen = self._seen[name]
                if len(seen) < 2 or (len(seen) < 64 and array.size + sum(x.size for x, _ in seen) <= _MOST_KEPT):
                    with np.errstate(invalid="ignore"):
                        seen.append((array, np.abs(shaken[name] - array)))

    def _keep(self, sample: Sample, shaken: Arrays) -> None:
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
        self.noise = {
            name: min(max(moved, self.noise.get(name, 0)), 1.0)
            for name, moved in movement(self.signature, sample, shaken).items()
        }
        if sample.kind == "random":
            self._note(sample, shaken)


def every_size(dims: Mapping[str, Dim], combined: bool = True) -> list[Point]:
    """Each value of each size, or a fixed choice where there are many. Then all combinations, where those are few."""
    rng, ranges = np.random.default_rng(0), [dim.sizes for dim in dims.values()]
    count = min(max(map(len, ranges), default=0), _MOST_SIZES)
    chosen = [[one[at] for at in np.resize(rng.choice(len(one), min(len(one), count), False), count)] for one in ranges]
    rest = itertools.product(*ranges) if combined and math.prod(map(len, ranges)) <= _MOST_SIZES else ()
    return unique([dict(zip(dims, sizes)) for sizes in (*zip(*chosen), *rest)])


def _stacked(group: list[Sample]) -> Sample:
    sides = ([one.inputs for one in group], [one.outputs for one in group])
    inputs, outputs = ({name: np.stack([one[name] for one in side]) for name in side[0]} for side in sides)
    return Sample(inputs, outputs, kind="drawn")


def cannot_run(point: Point, error: Exception) -> EnginesmithError:
    return EnginesmithError(
        f"the model itself fails at {describe(point)}: {usercode.blamed(error)}. Check each input's shape, dtype and "
        "range, and `dims` (multiple_of suits heights and widths)"
    )
