"""An INT8 graph within the accuracy budget: better calibration first, then the fewest layers back to float."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from enginesmith import workers
from enginesmith.backends import Runner, onnxruntime
from enginesmith.bundle import GRAPH, Bundle
from enginesmith.config.targets import Target
from enginesmith.errors import EnginesmithError
from enginesmith.graphs import files, nodes
from enginesmith.measure.parity import LIMITS, RelativeL2
from enginesmith.precision import calibration, fp16, half, layers, qdq, search, simulation
from enginesmith.precision.nncf_int8 import Nncf
from enginesmith.records import Reduced
from enginesmith.support.quantisation import breach

LEAST_SHARE = 0.1  # of multiply-adds; with less, the engine is not called INT8
ERROR_PER_DROP = 10  # on ImageNet classifiers, a relative L2 error of 0.1 costs under one point of top-1
_RANKING_SAMPLES = 8


class Qdq:
    """Our own placement, for TensorRT and ONNX Runtime."""

    def __init__(self, model: ir.Model, target: Target, bundle: Bundle) -> None:
        self.model, self.target, self.bundle = model, target, bundle
        self.symmetric = target.is_tensorrt
        self.layers = [node.name for node in calibration.weighted_layers(model)]
        self.statistics = calibration.collect(model, qdq.tensors_to_calibrate(model, self.symmetric), bundle)
        self.in_half: Collection[str] = ()
        self.recipes = [qdq.Recipe("min-max")]
        smoothings = (
            (0.5, 0.75) if any(node.op_type == "MatMul" for node in calibration.weighted_layers(model)) else (None,)
        )
        for alpha, clipping in itertools.product(smoothings, (False, True)):
            words = ["MSE" if clipping else "min-max", *([f"SmoothQuant {alpha}"] if alpha else []), "bias correction"]
            self.recipes.append(qdq.Recipe(", ".join(words), alpha, clipping, bias_correction=True))

    def make(self, recipe: qdq.Recipe, kept: Collection[str]) -> ir.Model:
        quantiser = qdq.Quantiser(copy := self.model.clone(), self.statistics, recipe, self.symmetric)
        quantiser.apply(set(self.layers) - set(kept))
        if self.in_half:
            halves = set(self.in_half) | {new for new, layer in quantiser.followers.items() if layer in self.in_half}
            half.convert(copy, halves & {node.name for node in copy.graph if node.op_type != "Constant"})
        return copy

    def quantised(self, made: ir.Model, names: Collection[str]) -> set[str]:
        return {
            node.name for node in made.graph if node.name in names and nodes.made_by(node.inputs[1], "DequantizeLinear")
        }

    def open(self, made: ir.Model) -> Runner:
        if self.target.backend != "onnxruntime":
            return simulation.open_model(made.clone())
        with files.temporary(made) as path:
            return onnxruntime.open_artifact(path, self.target)

    def save(self, made: ir.Model, folder: Path) -> None:
        for node in made.graph if self.symmetric else ():
            if broken := breach(node):
                raise EnginesmithError(f"{node.op_type} node '{node.name}' {broken}")
        files.save(made, folder / GRAPH)


@dataclass
class Attempt:
    recipe: Any
    kept: set[str]
    error: float
    share: float


class Search:
    def __init__(self, graph: Path, model: ir.Model, target: Target, bundle: Bundle) -> None:
        self.model, self.target, self.bundle = model, target, bundle
        self.clock, self.limits = search.Clock(bundle.accuracy.search_seconds), bundle.limits("int8")
        if next(bundle.data("calibration"), None) is None or next(bundle.data("held_out"), None) is None:
            raise EnginesmithError("no calibration sample lies within this target's `dims`")
        self.work = calibration.multiply_adds(model, bundle)
        self.pinned = layers.matching(model, target.keep_fp32)
        self.layers = [node.name for node in calibration.weighted_layers(model) if node.name not in self.pinned]
        if not self.layers:
            raise EnginesmithError(
                "there is no convolution or matrix product with weights to quantise; use fp16 or fp32"
            )
        self.maker: Any = (
            Nncf(graph, model, target, bundle) if target.backend == "openvino" else Qdq(model, target, bundle)
        )
        self.attempts: list[Attempt] = []
        self._best: Any = None
        # Errors are multiples of the limit, scaled to its default. A task's budget has no labels here to be tested on.
        judged = bundle.prepared.labelled or (bundle.accuracy.metric and bundle.prepared.counts.get("evaluation"))
        self.aim = min(0.95 * LIMITS["int8"], ERROR_PER_DROP * bundle.accuracy.max_drop if judged else 1)

    @functools.cached_property
    def ranked(self) -> list[search.Group]:
        placer = self.maker if isinstance(self.maker, Qdq) else Qdq(self.model, self.target, self.bundle)
        recipe = self.best.recipe if placer is self.maker and self.attempts else placer.recipes[1]

        def error_alone(group: search.Group) -> float:
            return self.error(placer.open(placer.make(recipe, set(placer.layers) - set(group))), _RANKING_SAMPLES)

        return search.rank(self.layers, error_alone, self.clock)

    def most_sensitive(self) -> list[str]:
        return layers.labels(self.model, itertools.chain(*self.ranked[:5]), ())[:5]

    def error(self, run: Runner, most: int | None = None) -> float:
        total, count = RelativeL2(), 0
        for sample in self.bundle.data("held_out"):
            total.add(run(sample.inputs), sample.outputs)
            count += self.bundle.count(sample)
            if most is not None and count >= most:
                break
        return max(error * LIMITS["int8"] / self.limits.of(name) for name, error in total.errors().items())

    def share(self, names: Collection[str]) -> float:
        return sum(self.work[name] for name in names if name in self.work) / (sum(self.work.values()) or 1)

    @property
    def best(self) -> Attempt:
        """Within the aim, the most INT8 and then the least error. Short of it, the least error."""
        return min(
            self.attempts, key=lambda one: (one.share < LEAST_SHARE, max(one.error, self.aim), -one.share, one.error)
        )

    def attempt(self, recipe: Any, kept: Collection[str]) -> float:
        made = self.maker.make(recipe, self.pinned | set(kept))
        share = self.share(self.maker.quantised(made, self.work))
        self.attempts.append(Attempt(recipe, set(kept), self.error(self.maker.open(made)), share))
        print(f"{recipe.name}, {len(kept)} layers in float: error {self.attempts[-1].error:.4f}, {share:.0%} INT8")
        if self.best is self.attempts[-1]:
            self._best = made
        return self.attempts[-1].error

    def run(self, folder: Path) -> Reduced:
        # Better calibration costs no speed, so every recipe gets its turn. Stand-ins are not worth that.
        content = self.aim if self.bundle.exported.stand_ins or self.bundle.prepared.stand_ins else 0.1 * self.aim
        for index, recipe in enumerate(self.maker.recipes):
            workers.progress(recipe.name, index / len(self.maker.recipes))
            if self.attempt(recipe, ()) <= content or self.clock.spent(0.4):
                break
        result, recipe = Reduced(recipe=self.best.recipe.name), self.best.recipe
        if self.best.error > self.aim and not self.clock.spent():
            result.most_sensitive = self.most_sensitive()
            prefixes = [list(itertools.chain(*self.ranked[:count])) for count in range(len(self.ranked) + 1)]
            most = sum(self.share(set(self.layers) - set(kept)) >= LEAST_SHARE for kept in prefixes[1:])
            search.fewest(most, lambda count: self.attempt(recipe, prefixes[count]) <= self.aim, self.clock)
        best, made = self.best, self._best
        if best.share < LEAST_SHARE:
            raise EnginesmithError(
                f"only {best.share:.0%} of the multiply-adds can run in INT8, so this would not be INT8; use fp16"
            )
        if self.target.is_tensorrt and nodes.opset(self.model) >= 19:  # where Q/DQ takes FP16
            self.maker.in_half = fp16.safe_nodes(self.model, self.target, self.bundle)
            mixed = self.maker.make(best.recipe, self.pinned | best.kept)
            if self.maker.in_half and (error := self.error(self.maker.open(mixed))) <= max(self.aim, best.error * 1.02):
                made, result.recipe, best.error = mixed, f"{result.recipe}; FP16 around it", error
        self.maker.save(made, folder)
        in_float = [name for name in self.work if name in best.kept | self.pinned]
        result.keep_fp32 = layers.labels(self.model, in_float, self.layers)
        result.int8_share, result.error, result.seconds = (
            best.share,
            min(best.error, 1e30),
            round(self.clock.elapsed, 1),
        )
        result.tried = [
            {
                "recipe": one.recipe.name,
                "layers_in_float": len(one.kept),
                "error": min(one.error, 1e30),
                "int8_share": one.share,
            }
            for one in self.attempts
        ]
        return result
