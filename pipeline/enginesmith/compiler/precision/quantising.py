"""A quantised graph within the accuracy budget: better calibration first, then the fewest layers back to float."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from enginesmith.backends import Runner
from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.precision import blocks, layers, learnt, qdq, rounding, search, sharing
from enginesmith.compiler.precision.nncf_int8 import Nncf
from enginesmith.compiler.precision.own_qdq import Qdq
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.precisions import INT8
from enginesmith.core.records import Reduced
from enginesmith.jobs import workers
from enginesmith.measure.comparison import Comparison, Limits

LEAST_SHARE = 0.1  # of multiply-adds or weights; with less, the engine does not have the precision
ERROR_PER_DROP = 10  # on ImageNet classifiers, a relative L2 error of 0.1 costs under one point of top-1
_ROOM_TO_SPARE = 0.3  # of the aim
_WORTH_INTEGER_SCORES = 1.05  # times the error without them
_WORTH_SHARING = 1.15  # times the error with a grid for each tensor
_CONVERTING = 0.25  # of an average layer's work, for leaving the narrow type and coming back
_RANKING_SAMPLES = 8
_MARGIN = 0.95  # of the limit
_SCALE = Limits(INT8).of("")


@dataclass
class Attempt:
    recipe: Any
    kept: set[str]
    error: float
    share: float

    @property
    def weighed_error(self) -> float:
        if not isinstance(self.recipe, qdq.Recipe):
            return self.error
        return float(self.error / _WORTH_INTEGER_SCORES**self.recipe.scores / _WORTH_SHARING**self.recipe.sharing)


class Search:
    def __init__(self, task: search.Task, model: ir.Model) -> None:
        self.task, self.model, self.bundle = task, model, (bundle := task.data)
        self.clock, self.limits = search.Clock(task.search_seconds), bundle.limits(task.precision)
        self.name, self.only_weights = task.precision.name.upper(), task.form.graph == "blocks"
        self.work = blocks.weight_counts(model) if self.only_weights else task.work
        self.own = (blocks.Blocks if self.only_weights else Qdq)(task, model)
        self.pinned = layers.matching(model, task.keep_fp32)
        self.layers = [name for name in self.own.layers if name not in self.pinned]
        if not self.layers:
            in_blocks = f"matrix product with a multiple of {blocks.SIZES[-1]} inputs and an even number of outputs"
            wanted = in_blocks if self.only_weights else "convolution or matrix product with weights"
            raise EnginesmithError(f"there is no {wanted} to quantise to {self.name}; use fp16 or fp32")
        self.nncf = Nncf(task, model) if task.form.in_ir else None
        self.attempts: list[Attempt] = []
        self._best: Any = None
        self._size_misses = False
        # Errors are multiples of the limit, scaled to its default. A task's budget has no labels here to be tested on.
        self.aim = min(_MARGIN * _SCALE, 1 if task.max_drop is None else ERROR_PER_DROP * task.max_drop)

    @functools.cached_property
    def ranked(self) -> list[search.Blamed]:
        own, recipe = self.own, self.best_own_recipe

        def error_alone(group: search.Group) -> float:
            return self.error(own.open(own.make(recipe, set(own.layers) - set(group))), quick=True)

        return search.rank(self.layers, error_alone, self.clock)

    def most_sensitive(self) -> list[str]:
        return layers.labels(self.model, [name for one in self.ranked[:5] for name in one.names], ())[:5]

    def _worth(self, group: search.Blamed) -> float:
        """What returning it to float gains, for its price. The errors of layers add up as squares."""
        return group.error**2 / (self.share(group.names) + _CONVERTING * len(group.names) / len(self.layers))

    def error(self, run: Runner, quick: bool = False) -> float:
        """Over the held-out set, unless a single size comes near its limit. A quick one takes a few batches."""
        comparison = Comparison(self.limits, self.bundle.signature)
        if not self.limits.precision.calibrated:
            return _SCALE * comparison.run(run, rounding.steering(self.bundle)).excess()
        held, resized = self.bundle.data("held_out"), self.bundle.data("resized")
        if quick:
            held = itertools.islice(
                held, math.ceil(_RANKING_SAMPLES / self.bundle.count(next(self.bundle.data("held_out", "resized"))))
            )
        judged = itertools.chain(held, resized if not quick or self._size_misses else ())
        comparison.run(run, judged)
        overall, worst = comparison.excess(overall=True), comparison.excess()
        self._size_misses |= not quick and worst > max(_MARGIN, 1.5 * overall)
        return _SCALE * (worst if worst > _MARGIN or not overall or (quick and self._size_misses) else overall)

    def share(self, names: Collection[str]) -> float:
        return sum(self.work[name] for name in names if name in self.work) / (sum(self.work.values()) or 1)

    @property
    def best(self) -> Attempt:
        """Within the aim, the least work left in float and then the least error. Short of it, the least error."""

        def demerits(one: Attempt) -> tuple[float, ...]:
            return one.share < LEAST_SHARE, max(one.error, self.aim), self.share(one.kept), one.weighed_error

        return min(self.attempts, key=demerits)

    @property
    def best_own_recipe(self) -> qdq.Recipe:
        whole = [one for one in self.attempts if isinstance(one.recipe, qdq.Recipe) and not one.kept]
        return min(whole, key=lambda one: one.weighed_error).recipe if whole else self.own.recipes[-2]

    def maker(self, recipe: Any) -> Any:
        return self.own if isinstance(recipe, qdq.Recipe) else self.nncf

    def attempt(self, recipe: Any, kept: Collection[str]) -> float:
        made = (maker := self.maker(recipe)).make(recipe, self.pinned | set(kept))
        share = self.share(maker.quantised(made, self.work))
        self.attempts.append(Attempt(recipe, set(kept), self.error(maker.open(made)), share))
        print(f"{recipe.name}, {len(kept)} layers in float: error {self.attempts[-1].error:.4f}, share {share:.0%}")
        if self.best is self.attempts[-1]:
            self._best = made
        return self.attempts[-1].error

    def _has_own_scales(self) -> bool:
        """Whether a model that was quantised in PyTorch meets the aim as it was quantised there."""
        weighted = [node for node in self.model.graph if node.name in self.layers] if self.task.learnt else []
        in_float = [node.name for node in weighted if learnt.weight_scales(node) is None]
        recipe = qdq.Recipe("the model's own scales", learnt=tuple(self.task.learnt))
        kept = in_float if len(in_float) < len(weighted) else ()
        return bool(weighted) and self.attempt(recipe, kept) <= self.aim and self.best.share >= LEAST_SHARE

    def _try_sharing(self) -> None:
        recipe, tried = self.best_own_recipe, any(self.maker(one.recipe) is self.own for one in self.attempts)
        readers = [node for node in self.model.graph if node.op_type == "Conv" and node.name not in self.pinned]
        possible = self.own.form.stationary and not self.task.learnt and sharing.owners(self.model, readers)[1]
        if tried and possible and not self.clock.spent(0.5):
            self.attempt(replace(recipe, name=f"{recipe.name}, shared grids", sharing=True), ())

    def _try_channels(self) -> None:
        """They cost a little time, and layers in float cost more."""
        recipe, has_images = self.best_own_recipe, any(node.op_type == "Conv" for node in self.model.graph)
        possible = self.own.form.by_channel and has_images and not recipe.learnt
        if possible and self.best.error > self.aim and not self.clock.spent(0.5):
            self.attempt(replace(recipe, name=f"{recipe.name}, by channel", smoothing=True, by_channel=True), ())

    def _try_scores(self) -> None:
        best = self.best
        possible = isinstance(best.recipe, qdq.Recipe) and set(self.own.scores) - self.pinned
        if possible and best.error <= self.aim and not self.clock.spent():
            self.attempt(replace(best.recipe, name=f"{best.recipe.name}, INT8 scores", scores=True), best.kept)

    def run(self, folder: Path) -> Reduced:
        # Better calibration costs no speed, so every recipe gets its turn.
        # Smaller blocks do, so they wait until they are needed.
        # NNCF also quantises attention's own products, which is faster, so it stands where it has room to spare.
        # Where our recipes give linear layers better kernels, it is the last resort of a transformer.
        late = self.nncf and self.nncf.recipe.smoothing and self.own.form.as_images
        turns: list[tuple[Any, float]] = [(self.nncf.recipe, _ROOM_TO_SPARE)] if self.nncf and not late else []
        turns += [(recipe, 1 if self.only_weights else 0.1) for recipe in self.own.recipes]
        for index, (recipe, enough) in enumerate([] if self._has_own_scales() else turns):
            workers.progress(recipe.name, index / len(turns))
            met = self.attempt(recipe, ()) <= self.aim * (enough if self.task.thorough else 1)
            if (met and self.best.share >= LEAST_SHARE) or (index + 1 < len(turns) and self.clock.spent(0.5)):
                break
        if self.nncf and late and self.best.error > self.aim and not self.clock.spent(0.5):
            self.attempt(self.nncf.recipe, ())
        self._try_sharing()
        self._try_channels()
        result, recipe = Reduced(recipe=""), self.best_own_recipe
        if self.best.error > self.aim and not self.clock.spent():
            result.most_sensitive = self.most_sensitive()
            order = [one.names for one in sorted(self.ranked, key=self._worth, reverse=True)]
            prefixes = [list(itertools.chain(*order[:count])) for count in range(len(order) + 1)]
            most = sum(self.share(set(self.layers) - set(kept)) >= LEAST_SHARE for kept in prefixes[1:])
            search.fewest(most, lambda count: self.attempt(recipe, prefixes[count]) <= self.aim, self.clock)
        self._try_scores()
        best, made, result.recipe = self.best, self._best, self.best.recipe.name
        if best.share < LEAST_SHARE:
            what = "weights can be stored" if self.only_weights else "multiply-adds can run"
            raise EnginesmithError(
                f"only {best.share:.0%} of the {what} in {self.name}, so this would not be {self.name}; use fp16"
            )
        if self.task.form.half_around and nodes.opset(self.model) >= 19:  # where Q/DQ takes FP16
            self.own.in_half = rounding.safe_nodes(self.model, self.task)
            mixed = self.own.make(best.recipe, self.pinned | best.kept)
            if self.own.in_half and (error := self.error(self.own.open(mixed))) <= max(self.aim, best.error * 1.02):
                made, result.recipe, best.error = mixed, f"{result.recipe}; FP16 around it", error
        self.maker(best.recipe).save(made, folder)
        in_float = [name for name in self.work if name in best.kept | self.pinned]
        result.keep_fp32 = layers.labels(self.model, in_float, self.layers)
        result.share, result.error = best.share, min(best.error, 1e30)
        result.int8_share = best.share if self.task.precision == INT8 else None
        result.seconds, result.cut_short = round(self.clock.elapsed, 1), self.clock.cut_short
        for one in self.attempts:
            figures = {"layers_in_float": len(one.kept), "error": min(one.error, 1e30)}
            result.tried.append({"recipe": one.recipe.name, **figures, f"{self.name.lower()}_share": one.share})
        return result
