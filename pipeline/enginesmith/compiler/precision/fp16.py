"""An FP16 graph that keeps in FP32 just what would overflow, underflow or miss the limit."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

import onnx_ir as ir

from enginesmith.compiler.graphs import files
from enginesmith.compiler.precision import half, layers, ranges, search, simulation
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Reduced
from enginesmith.core.samples import Sample
from enginesmith.core.storage import GRAPH
from enginesmith.core.targets import Target
from enginesmith.jobs import workers
from enginesmith.measure.bundle import Bundle

AIM = 0.5  # of the limit: the device sums in another order than the simulation, and on other inputs
_SMALL = 1 << 21


def steering(bundle: Bundle) -> Iterator[Sample]:
    """Every kind of sample, but not the large batches of a large model, which only repeat the small ones."""
    fewest = max(2, min(map(bundle.count, bundle.samples()), default=2))
    for sample in itertools.chain(bundle.samples(), itertools.islice(bundle.data("held_out"), 6)):
        small = sum(array.nbytes for array in sample.inputs.values()) <= _SMALL
        if small or bundle.count(sample) <= fewest:
            yield sample


def safe_nodes(model: ir.Model, target: Target, bundle: Bundle) -> list[str]:
    """The nodes whose ranges FP16 can hold, less those that the target pins."""
    workers.progress("measuring ranges")
    samples = itertools.chain(steering(bundle), itertools.islice(bundle.data("calibration"), 4))
    kept = ranges.unsafe_nodes(model, ranges.measure(model, samples)) | layers.matching(model, target.keep_fp32)
    return [name for name in half.candidates(model) if name not in kept]


def reduce(model: ir.Model, target: Target, bundle: Bundle, folder: Path) -> Reduced:
    clock, limits = search.Clock(bundle.accuracy.search_seconds), bundle.limits("fp16")
    safe, result = safe_nodes(model, target, bundle), Reduced(recipe="measured ranges")
    if not safe:
        raise EnginesmithError("no layer of this model can compute in FP16 safely; use precision: fp32")

    def converted(chosen: Collection[str]) -> ir.Model:
        half.convert(copy := model.clone(), set(chosen))
        return copy

    def excess(chosen: Collection[str]) -> float:
        run, worst = simulation.open_model(converted(chosen)), 0.0
        for sample in steering(bundle):
            try:
                worst = max(worst, limits.excess(run(sample.inputs), sample.outputs))
            except Exception:  # such as an index that rounding has put out of range
                return float("inf")
        return worst

    workers.progress("rounding to FP16")
    tried = [(excess(safe), safe)]
    if tried[0][0] > AIM:
        ranked = search.rank(safe, excess, clock)
        result.most_sensitive = layers.labels(model, itertools.chain(*ranked[:5]), ())[:5]

        def good_enough(count: int) -> bool:
            kept = set(itertools.chain(*ranked[:count]))
            chosen = [name for name in safe if name not in kept]
            tried.append((excess(chosen), chosen))
            return tried[-1][0] <= AIM

        search.fewest(len(ranked) - 1, good_enough, clock)
    _, chosen = min(tried, key=lambda one: (max(one[0], AIM), -len(one[1])))
    result.recipe += "" if chosen is safe else ", then a search"
    live = layers.from_data(model)
    possible = set(half.candidates(model)) & {node.name for node in model.graph if node.outputs[0] in live}
    result.keep_fp32 = layers.labels(
        model, (node.name for node in model.graph if node.name in possible - set(chosen)), possible
    )
    result.seconds = round(clock.elapsed, 1)
    files.save(converted(chosen), folder / GRAPH)
    return result
