"""Samples: inputs with the reference's answers, made up from a signature or kept in a folder."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from enginesmith.core import formulas
from enginesmith.core.errors import ConfigError
from enginesmith.core.records import Point, Signature, TensorSpec
from enginesmith.core.targets import Dim

Arrays = dict[str, np.ndarray]
Kind = Literal["random", "low", "high", "extremes", "low row"]
EDGES: tuple[Kind, ...] = ("low", "high", "extremes", "low row")


@dataclass
class Sample:
    """One call of the model."""

    inputs: Arrays
    outputs: Arrays = field(default_factory=dict)
    labels: np.ndarray | None = None
    kind: str = "random"
    later: list[Sample] = field(default_factory=list)
    """The calls that follow it in a sequence. They have no state among their inputs, and some have no answers."""
    columns: np.ndarray | None = None
    """The tokens whose logits it holds, if not all."""
    noise: dict[str, float] = field(default_factory=dict)
    """How far rounding alone moves each output of this call, where that was measured."""


def read(paths: Iterable[Path]) -> Iterator[Sample]:
    for path in paths:
        with np.load(path) as file:
            inputs, outputs = ({k[2:]: file[k] for k in file if k.startswith(side)} for side in ("i:", "o:"))
            sample = Sample(inputs, outputs, file.get("labels"), str(file["kind"]))
            sample.noise = {key[2:]: float(file[key]) for key in file if key.startswith("n:")}
            if "later" in file:
                arrays = {key: file[key] for key in file if key.startswith("t:")}
                sample.later = [_call(keys, arrays) for keys in json.loads(file["later"].tobytes())]
        if sample.kind != "drawn":
            yield sample
            continue
        for call in range(len(next(iter(inputs.values())))):  # many small calls share a file
            own = ({name: x[call, ...] for name, x in side.items()} for side in (inputs, outputs))
            yield Sample(next(own), next(own), kind="drawn")


def _call(keys: dict[str, str], arrays: Arrays) -> Sample:
    named = {name: arrays[key] for name, key in keys.items()}
    inputs, outputs = ({k[2:]: x for k, x in named.items() if k.startswith(side)} for side in ("i:", "o:"))
    return Sample(inputs, outputs, named.get("labels"), columns=named.get("columns"))


def _arrays(sample: Sample) -> dict[str, Any]:
    arrays: dict[str, Any] = {f"i:{name}": array for name, array in sample.inputs.items()}
    arrays |= {f"o:{name}": array for name, array in sample.outputs.items()}
    arrays |= {f"n:{name}": moved for name, moved in sample.noise.items()}
    return arrays | {key: one for key in ("labels", "columns") if (one := getattr(sample, key)) is not None}


class SampleSet:
    """A folder of samples, read one at a time so that memory does not grow with their number."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = sorted(folder.glob("*.npz"))

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Sample]:
        return read(self.files)

    def add(self, sample: Sample) -> None:
        arrays, keys = _arrays(sample), dict[int, str]()
        if later := [_arrays(call) for call in sample.later]:  # an array that several calls share is stored once
            arrays |= {keys.setdefault(id(x), f"t:{len(keys)}"): x for call in later for x in call.values()}
            table = json.dumps([{name: keys[id(x)] for name, x in call.items()} for call in later])
            arrays["later"] = np.frombuffer(table.encode(), np.uint8)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.files.append(self.folder / f"{len(self.files):06}.npz")
        has_mask = any(x.ndim == 3 and x.dtype.kind == "i" for x in sample.outputs.values())  # large, and mostly flat
        (np.savez_compressed if has_mask else np.savez)(self.files[-1], kind=sample.kind, **arrays)


def bounds(spec: TensorSpec) -> tuple[float, float]:
    return spec.range or ((-1, 1) if "float" in spec.dtype else (0, 255) if spec.dtype == "uint8" else (0, 1))


def generate(signature: Signature, point: Point, rng: np.random.Generator, kind: Kind = "random") -> Arrays:
    """Inputs within each range: random ones, or an edge that chance seldom gives."""
    inputs = {}
    for spec in signature.inputs:
        shape, (low, high) = spec.at(point), bounds(spec)
        values: Any
        if spec.noise:
            values = rng.standard_normal(shape)
        elif kind in ("low", "high"):
            values = np.full(shape, low if kind == "low" else high)
        elif kind == "extremes":
            values = rng.choice([low, min(max(low, 0), high), high], shape)
        elif "float" in spec.dtype:
            values = rng.uniform(low, high, shape)
        else:
            values = rng.integers(int(low), int(high), shape, endpoint=True)
        inputs[spec.name] = array = np.asarray(values).astype(spec.dtype)
        if kind == "low row" and array.ndim and not spec.noise:
            array[:1] = low
    return inputs


def corner(dims: Mapping[str, Dim], which: Literal["min", "opt", "max"], profile: int = 0) -> Point:
    if which == "opt":
        return {name: dim.opt[min(profile, len(dim.opt) - 1)] for name, dim in dims.items()}
    return {name: getattr(dim, which) for name, dim in dims.items()}


def shape_points(dims: Mapping[str, Dim]) -> list[Point]:
    """min, opt, max, an in-between point that is odd where it can be, and one that mixes the ends."""
    between, mixed = {}, {}
    for index, (name, dim) in enumerate(dims.items()):
        middle = dim.sizes[(len(dim.sizes) - 1) // 2 :][:4]
        inner = [size for size in middle if size not in (dim.min, *dim.opt, dim.max)]
        between[name] = min(inner, key=lambda size: (size // dim.multiple_of + index + 1) % 2, default=dim.max)
        mixed[name] = dim.max if index % 2 else dim.min
    return unique([corner(dims, "min"), corner(dims, "opt"), corner(dims, "max"), between, mixed])


def joined(batches: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def unique(points: list[Point]) -> list[Point]:
    return [point for index, point in enumerate(points) if point not in points[:index]]


def describe(point: Point) -> str:
    return ", ".join(f"{name}={size}" for name, size in point.items()) or "the fixed shape"


def point_of(signature: Signature, inputs: Mapping[str, np.ndarray]) -> Point:
    """The named sizes of these inputs, which must have the signature's shapes."""
    point: Point = {}
    derived: list[tuple[str, str, int]] = []
    for spec in signature.inputs:
        shape = inputs[spec.name].shape
        if len(shape) != len(spec.shape) or any(a != b for a, b in zip(spec.shape, shape) if isinstance(a, int)):
            raise ConfigError(f"input '{spec.name}' has shape {list(shape)}, and the model takes {spec.shape}")
        for name, size in zip(spec.shape, shape):
            if formulas.is_derived(name):
                derived.append((spec.name, str(name), size))
            elif isinstance(name, str) and point.setdefault(name, size) != size:
                raise ConfigError(f"'{name}' is {size} in input '{spec.name}' but {point[name]} elsewhere")
    for owner, formula, size in derived:
        for name in (name for name in formulas.names(formula) if name not in point):
            seen = [(one, length) for _, one, length in derived if formulas.names(one) == [name]]
            point[name] = formulas.solve(name, signature.dims[name], seen)
        if (wanted := formulas.value(formula, point)) != size:
            known = describe({name: point[name] for name in formulas.names(formula)})
            raise ConfigError(f"'{formula}' is {size} in input '{owner}', and {known} makes it {wanted}")
    return point


def converted(name: str, given: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """A caller's input, in the type that the engine takes."""
    try:
        array = np.asarray(given)
    except ValueError:
        raise ConfigError(f"input '{name}' has rows of several lengths; pad them to one") from None
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype) if array.dtype.kind in "biuf" else None
    if cast is None or (dtype.kind != "f" and not np.array_equal(cast, array)):
        raise ConfigError(f"input '{name}' must be {dtype}, and its {array.dtype} values do not fit that")
    return cast


def within(point: Point, dims: Mapping[str, Dim]) -> bool:
    return all(size in dims[name].sizes for name, size in point.items())
