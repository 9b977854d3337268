"""Plants faults in sound engines, and counts those that verification catches.

    python scripts/planted_faults.py [--folder FOLDER]

Three small models are deployed on ONNX Runtime in FP32, FP16 and INT8. Each fault goes into the engine's graph or
around its call. An oracle that shares no code with the comparison, and is told each output's true parts, measures it on
fresh inputs at every size. The exit status is 1 if a sound engine fails, or if a fault over the limit passes where
the proof claims to reach.
"""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import enginesmith
import numpy as np
import onnx
import onnxruntime as ort
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import Verdict
from enginesmith.measure.verify import verify
from enginesmith.stages.bench import stored_bundle
from onnx import numpy_helper

Arrays = dict[str, np.ndarray]
Point = dict[str, int]
Run = Callable[[Arrays], Arrays]

LIMITS, MAX_DROP = {"fp32": 1e-3, "fp16": 2e-2, "int8": 0.15}, 0.01  # as docs/precision.md states them
AIMS = (0.4, 1.5, 5.0)  # times the limit
VOCABULARY, PADDING = 500, 60


@dataclass
class Model:
    name: str
    text: str
    weights: Arrays
    inputs: dict[str, dict[str, Any]]
    dims: dict[str, dict[str, int]]
    draw: Callable[[np.random.Generator, Point], Arrays]
    parts: dict[str, Callable[[np.ndarray], list[tuple[Any, float]]]] = field(default_factory=dict)
    """For an output that is not all one: each part's index and offset."""
    scored: str | None = None

    def onnx(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {self.text}')
        for name, array in self.weights.items():
            typed = array.astype(np.float32) if array.dtype.kind == "f" else array
            model.graph.initializer.append(numpy_helper.from_array(typed, name))
        for node in model.graph.node:
            node.name = f"make_{node.output[0]}"
        return model

    def points(self) -> list[Point]:
        sizes = (range(dim["min"], dim["max"] + 1) for dim in self.dims.values())
        return [dict(zip(self.dims, point)) for point in itertools.product(*sizes)]

    def point(self, inputs: Arrays) -> Point:
        sized = (pair for name, spec in self.inputs.items() for pair in zip(spec["shape"], inputs[name].shape))
        return {name: size for name, size in sized if name in self.dims}


def layer(rng: np.random.Generator, name: str, *shape: int) -> Arrays:
    fan_in = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
    bias = rng.normal(size=shape[0] if len(shape) > 2 else shape[1]) / 2
    return {f"{name}_w": rng.normal(size=shape) * (2 / fan_in) ** 0.5, f"{name}_b": bias}


def classifier() -> Model:
    """Its classes are colours, and its head is fitted to them."""
    rng, colours = np.random.default_rng(0), 0.6 * np.concatenate([np.eye(3), -np.eye(3)])

    def draw(rng: np.random.Generator, point: Point) -> Arrays:
        labels = rng.integers(6, size=point["batch"])
        noise = rng.uniform(-0.4, 0.4, (point["batch"], 3, point["size"], point["size"]))
        return {"x": (colours[labels, :, None, None] + noise).astype(np.float32), "labels": labels}

    model = Model(
        "classifier",
        """classifier (float[batch,3,size,size] x) => (float[batch,6] logits, float[batch,16] features) {
            a = Conv<pads=[1,1,1,1]>(x, stem_w, stem_b)
            hidden = Relu(a)
            b = Conv<pads=[1,1,1,1]>(hidden, body_w, body_b)
            c = Relu(b)
            d = GlobalAveragePool(c)
            features = Flatten(d)
            logits = Gemm(features, head_w, head_b)
        }""",
        layer(rng, "stem", 16, 3, 3, 3) | layer(rng, "body", 16, 16, 3, 3) | layer(rng, "head", 16, 6),
        {"x": {"shape": ["batch", 3, "size", "size"]}},
        {"batch": {"min": 1, "opt": 2, "max": 4}, "size": {"min": 8, "opt": 12, "max": 14}},
        draw,
        scored="logits",
    )
    data = draw(rng, {"batch": 200, "size": 12})
    seen = opened(model.onnx())({"x": data["x"]})["features"]
    centred = seen - seen.mean(0)
    head = np.linalg.solve(centred.T @ centred + 5 * np.eye(16), centred.T @ (8 * np.eye(6)[data["labels"]]))
    model.weights |= {"head_w": head, "head_b": -seen.mean(0) @ head}
    return model


def detector() -> Model:
    rng = np.random.default_rng(1)
    return Model(
        "detector",
        """detector (float[batch,3,8,8] x)
                => (float[batch,7,8,8] found, float[batch,2] drift, float[batch,2,8,8] depth) {
            a = Conv<pads=[1,1,1,1]>(x, stem_w, stem_b)
            hidden = Relu(a)
            b = Conv<pads=[1,1,1,1]>(hidden, body_w, body_b)
            c = Relu(b)
            d = Conv(c, box_w, box_b)
            e = Sigmoid(d)
            boxes = Mul(e, side)
            f = Conv(c, score_w, score_b)
            scores = Sigmoid(f)
            found = Concat<axis=1>(boxes, scores)
            g = GlobalMaxPool(c)
            h = Flatten(g)
            i = Gemm(h, head_w, head_b)
            drift = Mul(i, small)
            j = Conv(c, depth_w, depth_b)
            depth = Add(j, far)
        }""",
        layer(rng, "stem", 16, 3, 3, 3)
        | layer(rng, "body", 16, 16, 3, 3)
        | layer(rng, "box", 4, 16, 1, 1)
        | layer(rng, "score", 3, 16, 1, 1)
        | layer(rng, "depth", 2, 16, 1, 1)
        | layer(rng, "head", 16, 2)
        | {"side": np.array(640.0), "small": np.array(1e-3), "far": np.array([100.0, 300.0]).reshape(2, 1, 1)},
        {"x": {"shape": ["batch", 3, 8, 8]}},
        {"batch": {"min": 1, "opt": 2, "max": 8}},
        lambda rng, point: {"x": rng.uniform(-1, 1, (point["batch"], 3, 8, 8)).astype(np.float32)},
        {
            "found": lambda _: [(np.s_[:, :4], 0), (np.s_[:, 4:], 0)],
            "depth": lambda _: [(np.s_[:, 0], 100), (np.s_[:, 1], 300)],
        },
    )


def tagger() -> Model:
    rng, names = np.random.default_rng(2), ("ids", "context")
    return Model(
        "tagger",
        """tagger (int64[batch,length] ids, int64[batch,length] context)
                => (float[batch,length,8] logits, int64[batch,length] tags) {
            a = Gather(table, ids)
            b = Gather(context_table, context)
            c = Add(a, b)
            hidden = Relu(c)
            d = MatMul(hidden, body_w)
            e = Add(d, body_b)
            f = Relu(e)
            g = MatMul(f, head_w)
            h = Add(g, head_b)
            tags = ArgMax<axis=2, keepdims=0>(h)
            i = Less(ids, padding)
            j = Unsqueeze(i, last)
            logits = Where(j, fill, h)
        }""",
        {name: rng.normal(size=(VOCABULARY, 16)) for name in ("table", "context_table")}
        | layer(rng, "body", 16, 16)
        | layer(rng, "head", 16, 8)
        | {"padding": np.array(PADDING), "last": np.array([2]), "fill": np.array(-1e4)},
        {name: {"shape": ["batch", "length"], "dtype": "int64", "range": [0, VOCABULARY - 1]} for name in names},
        {"batch": {"min": 1, "opt": 2, "max": 4}, "length": {"min": 8, "opt": 20, "max": 20}},
        lambda rng, point: {name: rng.integers(VOCABULARY, size=(point["batch"], point["length"])) for name in names},
        {"logits": lambda y: [(y > -1e3, 0), (y <= -1e3, 0)]},
    )


def opened(model: onnx.ModelProto) -> Run:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs)))


class Engine:
    """One precision of a deployed model, with the product's judgement of it and the oracle's."""

    def __init__(self, model: Model, folder: Path, precision: str, artifact: str) -> None:
        self.model, self.folder, self.precision = model, folder, precision
        self.file = onnx.load(folder / artifact)
        self.run = opened(self.file)
        self.listed = self.verdict(self.run).parity.shapes

    def verdict(self, run: Run) -> Verdict:
        return verify(run, stored_bundle(self.folder), PRECISIONS[self.precision])

    @functools.cached_property
    def fresh(self) -> list[list[tuple[Arrays, Arrays, Any]]]:
        """For each size, calls with the source's answers and the labels."""
        rng, source, points = np.random.default_rng(99), opened(self.model.onnx()), self.model.points()
        groups = [[self.model.draw(rng, point) for _ in range(-(-12 // point["batch"]))] for point in points]
        labels = [[call.pop("labels", None) for call in group] for group in groups]
        return [[(x, source(x), y) for x, y in zip(*pair)] for pair in zip(groups, labels)]

    def excess(self, run: Run) -> float:
        """The oracle: the worst error of any part at any size, as a multiple of its limit. Counts span all sizes."""
        worst, lost, differ, limit = 0.0, [], [], LIMITS[self.precision]
        for group in self.fresh:
            answers = [run(inputs) for inputs, _, _ in group]
            for name in answers[0]:
                got, want = (np.concatenate([y[name] for y in side]) for side in (answers, [y for _, y, _ in group]))
                if name == self.model.scored:
                    labels = np.concatenate([y for _, _, y in group])
                    lost += list((want.argmax(1) == labels) * 1.0 - (got.argmax(1) == labels))
                    if self.precision == "int8":
                        continue
                if want.dtype.kind != "f":
                    differ += list((got != want).ravel())
                    continue
                size: Any = np.linalg.norm if self.precision == "int8" else lambda x: np.abs(x).max(initial=0)
                for index, offset in self.model.parts.get(name, lambda _: [(..., 0)])(want):
                    error = size((got - want)[index]) / (size(want[index] - offset) or 1)
                    worst = max(worst, np.nan_to_num(error, nan=1e9, posinf=1e9) / limit)
        share = np.mean(differ or 0) / (1e-6 if self.precision == "fp32" else limit)
        return float(max(worst, share, np.mean(lost or 0) / MAX_DROP))


Plant = Callable[[Engine, float], Run]


def in_weight(name: str, change: Callable[[np.ndarray, float], np.ndarray]) -> Plant:
    """Rewrites a weight in the engine's file, in whichever type it is stored."""

    def plant(engine: Engine, strength: float) -> Run:
        (model := onnx.ModelProto()).CopyFrom(engine.file)
        user = next(node for node in engine.model.onnx().graph.node if name in node.input)
        stored = next(node for node in model.graph.node if node.name == user.name).input[list(user.input).index(name)]
        stored = next((node.input[0] for node in model.graph.node if stored in node.output), stored)  # its dequantiser
        tensor = next(one for one in model.graph.initializer if one.name == stored)
        old = numpy_helper.to_array(tensor)
        new = change(old.astype(np.float64), strength)
        if old.dtype.kind != "f":
            new = np.clip(np.round(new), np.iinfo(old.dtype).min, np.iinfo(old.dtype).max)
        tensor.CopyFrom(numpy_helper.from_array(new.astype(old.dtype), tensor.name))
        return opened(model)

    return plant


def rewired(change: Callable[[onnx.GraphProto, float], None]) -> Plant:
    def plant(engine: Engine, strength: float) -> Run:
        (model := onnx.ModelProto()).CopyFrom(engine.file)
        change(model.graph, strength)
        return opened(model)

    return plant


def swap_inputs(graph: onnx.GraphProto, _: float) -> None:
    for node in graph.node:
        node.input[:] = [{"ids": "context", "context": "ids"}.get(name, name) for name in node.input]


def saturate(graph: onnx.GraphProto, strength: float) -> None:
    """The input of the first layer overflows a range that is too narrow."""
    for node in graph.node:
        node.input[:] = ["clipped" if name == "x" else name for name in node.input]
    for name, sign in (("floor", -1), ("ceiling", 1)):
        graph.initializer.append(numpy_helper.from_array(np.array(sign / (1 + strength), np.float32), name))
    graph.node.insert(0, onnx.helper.make_node("Clip", ["x", "floor", "ceiling"], ["clipped"]))


def around(name: str, change: Callable[[np.ndarray, float], np.ndarray], at: Any = lambda _: {}) -> Plant:
    """Changes one output of the real call, at the sizes that `at` gives for an engine."""

    def plant(engine: Engine, strength: float) -> Run:
        def run(inputs: Arrays) -> Arrays:
            outputs = engine.run(inputs)
            if at(engine).items() <= engine.model.point(inputs).items():
                outputs[name] = change(outputs[name], strength).astype(outputs[name].dtype)
            return outputs

        return run

    return plant


def shaken(index: Any = ..., unit: float = 1.0) -> Callable[[np.ndarray, float], np.ndarray]:
    def change(y: np.ndarray, strength: float) -> np.ndarray:
        (y := y.copy())[index] += strength * unit * np.random.default_rng(5).choice([-1, 1], y[index].shape)
        return y

    return change


def mixed(other: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray, float], np.ndarray]:
    return lambda y, strength: y + min(strength, 1) * (other(y) - y)


def stale(weight: np.ndarray) -> np.ndarray:
    return np.random.default_rng(6).permutation(weight.ravel()).reshape(weight.shape)


def unlisted(engine: Engine) -> Point:
    """One combination of sizes that the proof does not run, or else the last that it does."""
    return next((point for point in engine.model.points() if point not in engine.listed), engine.listed[-1])


class Fault(NamedTuple):
    kind: str
    models: str
    plant: Plant
    graded: bool = True
    unreached: str = ""
    """The precision in which, as docs/precision.md says, the proof may never meet it."""


FAULTS = [
    Fault("a stale weight", "classifier detector tagger", in_weight("body_w", mixed(stale))),
    Fault("a dropped bias", "classifier detector tagger", in_weight("body_b", mixed(np.zeros_like))),
    Fault("a transposed weight", "classifier tagger", in_weight("body_w", mixed(lambda w: w.swapaxes(-1, -2)))),
    Fault("one filter", "classifier detector", in_weight("body_w", lambda w, s: shaken(3, w.std())(w, s))),
    Fault("a stale score layer", "detector", in_weight("score_w", mixed(stale))),
    Fault("a rare token", "tagger", in_weight("table", shaken(321)), unreached="int8"),
    Fault("a shifted index", "tagger", in_weight("table", mixed(lambda w: np.roll(w, 1, 0)))),
    Fault("swapped inputs", "tagger", rewired(swap_inputs), graded=False),
    Fault("overflow that saturates", "classifier detector", rewired(saturate)),
    Fault("overflow to infinity", "detector", around("found", lambda y, _: np.where(y > 500, np.inf, y)), False),
    Fault("one channel", "classifier", around("features", shaken(np.s_[:, 5]))),
    Fault("one class", "classifier", around("logits", shaken(np.s_[:, 2], 9))),
    Fault("one batch row", "detector", around("found", shaken(np.s_[6:7], 0.5))),
    Fault("one batch size", "detector", around("found", shaken(), lambda _: {"batch": 7})),
    Fault("one image size", "classifier", around("features", shaken(), lambda _: {"size": 9})),
    Fault("one length", "tagger", around("logits", shaken(), lambda _: {"length": 10})),
    Fault("one pair of sizes", "tagger", around("logits", shaken(), unlisted)),
    Fault("a small output", "detector", around("drift", shaken(unit=1e-3))),
    Fault("a small part", "detector", around("found", shaken(np.s_[:, 4:]))),
    Fault("under an offset", "detector", around("depth", shaken(np.s_[:, 1]))),
    Fault("beside a fill", "tagger", around("logits", shaken())),
    Fault("a common offset", "classifier", around("features", lambda y, strength: y + strength)),
    Fault("a transposed axis", "detector", around("depth", mixed(lambda y: y.swapaxes(2, 3)))),
    Fault("a shifted integer", "tagger", around("tags", lambda y, _: np.roll(y, 1, 1)), graded=False),
]


class Result(NamedTuple):
    fault: Fault
    engine: Engine
    excess: float
    caught: bool

    @property
    def missed(self) -> bool:
        return self.excess > 1 and not self.caught and self.engine.precision != self.fault.unreached


def deployed(model: Model, folder: Path) -> list[Engine]:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model.onnx(), folder / "model.onnx")
    rng, data = np.random.default_rng(7), {}
    for role, rows in (("calibration", 320), ("evaluation", 120))[: 2 if model.scored else 1]:
        arrays: Any = model.draw(rng, {name: dim["opt"] for name, dim in model.dims.items()} | {"batch": rows})
        np.savez(folder / f"{role}.npz", **arrays)
        data[role] = {"npz": str(folder / f"{role}.npz")}
    config = {
        "name": model.name,
        "model": {"source": str(folder / "model.onnx")},
        "inputs": model.inputs,
        "dims": model.dims,
        "data": data,
        "targets": [{"backend": "onnxruntime", "precision": precision} for precision in LIMITS],
        "benchmark": False,
    }
    report = enginesmith.deploy(config, folder / "out")
    return [Engine(model, folder / "out", target.precision, str(target.artifact)) for target in report.targets]


def planted(engine: Engine, aims: tuple[float, ...] = AIMS) -> Iterator[Result]:
    """Each fault, with its strength steered to each aim. Some cannot reach one."""
    for fault in (one for one in FAULTS if engine.model.name in one.models):
        strength = LIMITS[engine.precision]
        excess = engine.excess(run := fault.plant(engine, strength))
        for aim in aims if fault.graded else aims[-1:]:
            for _ in range(3 * fault.graded):
                if 0.9 < excess / aim < 1.2:
                    break
                strength *= float(np.clip(aim / max(excess, 1e-9), 0.05, 8))
                excess = engine.excess(run := fault.plant(engine, strength))
            yield Result(fault, engine, excess, engine.verdict(run).failure is not None)


def unnoticed(engine: Engine) -> Iterator[tuple[str, Point]]:
    """Each output and listed size at which wholly wrong values pass."""
    for name, point in itertools.product((output.name for output in engine.file.graph.output), engine.listed):
        plant = around(name, lambda y, _: y.max() + y.min() - y + (y.dtype.kind != "f"), lambda _, at=point: at)
        if not engine.verdict(plant(engine, 1)).failure:
            yield name, point


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="keep the deploys here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, models = arguments.folder or Path(scratch), (classifier(), detector(), tagger())
        engines = [engine for model in models for engine in deployed(model, folder / model.name)]
        alarms = sum(bool(engine.verdict(engine.run).failure) or engine.excess(engine.run) > 1 for engine in engines)
        results = [one for engine in engines for one in planted(engine)]
    over = collections.defaultdict(list)
    for one in (one for one in results if one.excess > 1):
        over[one.fault.kind, one.engine.precision].append(one.caught)
    print(f"| caught, of those over the limit | {' | '.join(LIMITS)} |\n|---|---|---|---|")
    for kind in (fault.kind for fault in FAULTS):
        print(f"| {kind} |", *(f"{sum(over[kind, name])} of {len(over[kind, name])} |" for name in LIMITS))
    for one in (one for one in results if one.caught != (one.excess > 1)):
        what = "refused" if one.caught else "MISSED" if one.missed else "out of reach"
        print(f"{what}: {one.fault.kind}, {one.engine.model.name} {one.engine.precision}, {one.excess:.2f}x the limit")
    for side in ("Over", "Under"):
        group = [one for one in results if (one.excess > 1) == (side == "Over")]
        print(f"{side} the limit: {sum(one.caught for one in group)} of {len(group)} refused.")
    print(f"Alarms on {len(engines)} sound engines: {alarms}.")
    return int(bool(alarms) or any(one.missed for one in results))


if __name__ == "__main__":
    sys.exit(main())
