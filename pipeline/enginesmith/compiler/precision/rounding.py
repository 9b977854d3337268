"""An FP16 or BF16 graph that keeps in FP32 just what would overflow, underflow or miss the limit."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import onnx_ir as ir

from enginesmith.backends.openvino import driver as openvino
from enginesmith.compiler.graphs import files, nodes
from enginesmith.compiler.precision import half, layers, ranges, search, simulation
from enginesmith.compiler.precision.nncf_int8 import Nncf
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Reduced
from enginesmith.core.samples import Sample
from enginesmith.core.storage import GRAPH, copy_graph
from enginesmith.jobs import workers
from enginesmith.measure.bundle import Bundle
from enginesmith.measure.comparison import Comparison

AIM = 0.5  # of the limit: the device sums in another order than the simulation, and on other inputs
_SMALL = 1 << 21


def steering(bundle: Bundle, batches: int | None = 6) -> Iterator[Sample]:
    """Every kind of sample, but not the large batches of a large model, which only repeat the small ones."""
    fewest = max(2, min(map(bundle.count, bundle.samples()), default=2))
    for sample in itertools.chain(bundle.samples(), itertools.islice(bundle.data("held_out"), batches)):
        small = sum(array.nbytes for array in sample.inputs.values()) <= _SMALL
        if small or bundle.count(sample) <= fewest:
            yield sample


def unsafe_nodes(model: ir.Model, bundle: Bundle) -> list[str]:
    samples = itertools.chain(steering(bundle), itertools.islice(bundle.data("calibration"), 4))
    return sorted(ranges.unsafe_nodes(model, ranges.measure(model, samples)))


def safe_nodes(model: ir.Model, task: search.Task) -> list[str]:
    """Less those that the target pins. BF16 has FP32's range, so only what needs its digits is unsafe there."""
    unsafe = ranges.unsafe_nodes(model, {}) if half.element(task.form) == half.BRAIN else task.unsafe
    kept = {*unsafe, *layers.matching(model, task.keep_fp32)}
    return [name for name in half.candidates(model, task.form) if name not in kept]


def _is_weight(value: ir.Value | None) -> bool:
    return nodes.is_constant(value) and nodes.is_tensor(value, half.FLOAT)


def reduce(task: search.Task, model: ir.Model, folder: Path) -> Reduced:
    graph, setup, bundle = task.graph, task.setup, task.data
    clock, limits = search.Clock(task.search_seconds), bundle.limits(task.precision)
    name = task.precision.name.upper()
    stored = Nncf(task, model) if task.form.in_ir else None
    runs_here = stored is not None and setup is not None
    if runs_here and setup and not layers.matching(model, task.keep_fp32):
        # OpenVINO's own compression stands where it is good enough.
        with tempfile.TemporaryDirectory() as scratch:
            plain = Path(scratch) / openvino.build(graph, Path(scratch), setup, bundle.signature).file
            comparison = Comparison(limits, bundle.signature).run(
                openvino.open_artifact(plain, setup), steering(bundle)
            )
        if comparison.excess() <= AIM:
            copy_graph(graph, folder)
            return Reduced(recipe="FP16 weights")
    if runs_here:  # where FP16 is only storage, no range is unsafe
        pinned = layers.matching(model, task.keep_fp32)
        possible = [node.name for node in model.graph if any(map(_is_weight, node.inputs)) or node.name in pinned]
        safe = [name for name in possible if name not in pinned]
    else:
        possible, safe = half.candidates(model, task.form), safe_nodes(model, task)
    method = "measured ranges" if half.element(task.form) == half.HALF else "rounding"
    result = Reduced(recipe="FP16 weights" if runs_here else method)
    if not safe:
        what = "has weights that FP16 can hold" if runs_here else f"can compute in {name} safely"
        raise EnginesmithError(f"no layer of this model {what}, so this would be FP32; use precision: fp32")

    deciding = None if bundle.signature.steps.after == "detections" else 6  # a few boxes are far worse than most

    def converted(chosen: Collection[str]) -> ir.Model:
        half.convert(copy := model.clone(), set(chosen), half.element(task.form))
        return copy

    def excess(chosen: Collection[str], batches: int | None = deciding) -> float:
        if stored and runs_here:
            run = stored.open(stored.in_half(set(possible) - set(chosen)))
        else:
            run = simulation.open_model(converted(chosen))
        return Comparison(limits, bundle.signature).run(run, steering(bundle, batches)).excess()

    workers.progress(f"rounding to {name}")
    tried = [(excess(safe), safe)]
    if tried[0][0] > AIM:
        ranked = [one.names for one in search.rank(safe, lambda group: excess(group, 6), clock)]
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
    among = set(possible) & {node.name for node in model.graph if runs_here or node.outputs[0] in live}
    in_float = among - set(chosen)
    result.keep_fp32 = layers.labels(model, (node.name for node in model.graph if node.name in in_float), among)
    result.seconds, result.cut_short = round(clock.elapsed, 1), clock.cut_short
    if stored:
        stored.save(stored.in_half(set(possible) - set(chosen)), folder)
    else:
        files.save(converted(chosen), folder / GRAPH)
    return result
