"""`explain`: where an engine leaves the exported graph, and where its time goes."""

from __future__ import annotations

import collections
import math
from pathlib import Path

import onnx_ir as ir

from enginesmith import backends
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.precision import layers, simulation
from enginesmith.compiler.rewrites.driver import make_runnable
from enginesmith.config.targets import Target
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import Explanation, Layer, TargetReport
from enginesmith.core.samples import Arrays, Sample
from enginesmith.core.storage import GRAPH
from enginesmith.measure.bundle import Bundle
from enginesmith.measure.comparison import compared

_HALF = "~half"


def explain(folder: Path, record: TargetReport, bundle: Bundle) -> Explanation:
    target = Target.of(record)
    driver, precision = backends.driver(target), PRECISIONS[record.precision]
    bundle = bundle.narrowed(target.dims)
    exported, graph = files.load(folder / "bundle" / GRAPH), files.load(folder / str(record.graph))
    make_runnable(exported)
    sample = min([*bundle.data("held_out")] or bundle.samples(), key=bundle.count)
    live = layers.from_data(exported)
    # SmoothQuant scales a norm's result on purpose.
    skipped = ("LayerNormalization",) if precision.calibrated else ()
    watched = (node for node in exported.graph if node.op_type not in skipped)
    makers = {
        value.name: node for node in watched for value in node.outputs if value in live and nodes.is_tensor(value)
    }
    wanted = next(layers.watch(exported, makers, [sample]))
    on_its_runtime = getattr(driver, "inner_tensors", None) if record.artifact else None
    if on_its_runtime:
        got = on_its_runtime(folder / str(record.artifact), target, makers, sample.inputs)
    else:
        got = _inner_tensors(graph, set(makers), sample)

    result = Explanation(ran_on=record.backend if on_its_runtime else "the graph, on ONNX Runtime")
    limits = bundle.limits(precision)
    for name, node in makers.items():
        if name not in got or name not in wanted or got[name].size != wanted[name].size:
            continue
        verdict = compared({name: got[name].reshape(wanted[name].shape)}, {name: wanted[name]}, limits).verdict()
        result.compared += 1
        if verdict.failure and result.first_miss is None:
            result.first_miss = _layer(node, verdict.parity.error or math.inf)
    if record.status == "verified" and (timer := getattr(driver, "layer_times", None)) and driver.probe(target).run:
        result.times = _by_line(graph, timer(folder / str(record.artifact), target, sample.inputs))
    return result


def _inner_tensors(graph: ir.Model, names: set[str], sample: Sample) -> Arrays:
    tidying.infer_types(graph)
    copy = graph.clone()
    watched = [value for node in copy.graph for value in node.outputs if value.name.removesuffix(_HALF) in names]
    copy.graph.outputs.extend(value for value in watched if not value.is_graph_output())
    return {name.removesuffix(_HALF): array for name, array in simulation.open_model(copy)(sample.inputs).items()}


def _layer(node: ir.Node, value: float) -> Layer:
    return Layer(op=node.op_type, module=nodes.module_of(node), source=nodes.source_of(node), value=min(value, 1e30))


def _by_line(graph: ir.Model, times: list[tuple[str, str, float]]) -> list[Layer]:
    """Runtimes name a fused kernel after one of its nodes or tensors, often with a suffix of their own."""
    known = {named.name: node for node in graph.graph for named in (node, *node.outputs) if named.name}
    totals: dict[tuple[str, str | None, str | None], float] = collections.defaultdict(float)
    for name, kernel, milliseconds in times:
        stems = (name[:end] for end in range(len(name), 0, -1) if end == len(name) or name[end] in "/_),")
        node = next((known[stem] for stem in stems if stem in known), None)
        place = (None, None) if node is None else (nodes.module_of(node), nodes.source_of(node))
        key = (kernel, *place)
        totals[key] += milliseconds
    ranked = sorted(totals.items(), key=lambda item: -item[1])
    return [Layer(op=op, module=module, source=source, value=total) for (op, module, source), total in ranked]
