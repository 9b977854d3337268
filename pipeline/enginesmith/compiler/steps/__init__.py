"""The built-in steps of `wrap`, written into an exported graph."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.legacy_files import raise_opset
from enginesmith.compiler.steps import answers, frames
from enginesmith.compiler.steps.placement import AFTER, BEFORE, Span
from enginesmith.config.steps import FRAME, After, Preprocess, side_axes
from enginesmith.core.errors import ConfigError
from enginesmith.core.records import TensorSpec

_LEAST_OPSET = 18
_FUNCTIONS = {"subject.wrap_before": BEFORE, "subject.wrap_after": AFTER}  # as the export knows the user's own


def port(spec: TensorSpec, shape: ir.Shape) -> ir.Value:
    return ir.val(spec.name, ir.DataType.from_numpy(np.dtype(spec.dtype)), shape)


def mark_functions(model: ir.Model) -> None:
    for node in nodes.walk(model):
        if name := _FUNCTIONS.get(".".join((nodes.module_of(node) or "").split(".")[:2])):
            node.metadata_props[nodes.MODULE] = name


def attach(
    model: ir.Model,
    inputs: list[ir.Value],
    image: str | None,
    recipe: Preprocess | None,
    step: After | None,
    read: list[str],
    mask: str | None,
) -> None:
    """`inputs` are the engine's. `image` and `mask` name inputs of the model, and `read` its outputs."""
    raise_opset(model, _LEAST_OPSET)
    mark_functions(model)
    graph = model.graph
    own = {value.name: value for value in graph.inputs if not value.is_initializer()}
    ports = {value.name: own.get(value.name, value) for value in inputs}
    spans: tuple[Span, Span] | None = None
    if recipe:
        if image not in own:
            raise ConfigError(f"wrap.before: the model never reads its input '{image}'")
        ports[FRAME], g = next(value for value in inputs if value.name == FRAME), _builder(model, BEFORE)
        own[image].name = f"{BEFORE}~{image}"
        with g.arithmetic():
            prepared, spans = frames.prepare(g, ports[FRAME], recipe, own[image])
        own[image].replace_all_uses_with(prepared)
        graph.insert_before(graph[0], g.nodes)
    if step:
        g, results = _builder(model, AFTER), {value.name: value for value in graph.outputs}
        with g.arithmetic():
            if step.is_spatial and not spans:
                sides = (g.vector([g.size(ports[image], axis)]) for axis in side_axes(ports[image].shape))
                down, across = (Span(side, side, g.constant([0]), side) for side in sides)
                spans = down, across
            made = answers.make(g, step, [results[name] for name in read], spans, ports.get(mask), recipe)
            made = {name: g.Identity(value) for name, value in made.items()}
        graph.extend(g.nodes)
        for value in (value for node in graph for value in node.outputs if value.name in made):
            value.name = f"{AFTER}~{value.name}"
        for name, value in made.items():
            value.name = name
        graph.outputs[:] = made.values()
    common.RemoveUnusedNodesPass()(model)
    graph.inputs[:] = [value for value in ports.values() if nodes.is_used(value)]
    tidying.simplify(model)


def _builder(model: ir.Model, module: str) -> Builder:
    return Builder(model, ir.node("Identity", [], name=module, metadata_props={nodes.MODULE: module}))
