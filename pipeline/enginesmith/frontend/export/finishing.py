"""From an exporter's graph to the bundle's, and the comparison that accepts it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.rewrites.driver import make_runnable
from enginesmith.core import formulas
from enginesmith.core.errors import EnginesmithError, brief, location
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.core.samples import Sample
from enginesmith.frontend.export import lengths
from enginesmith.measure.comparison import Comparison, Limits, Miss

DATA_SIZED = {"NonZero", "Unique", "Compress", "NonMaxSuppression"}


def name_ports(model: ir.Model, signature: Signature, output_names: list[str]) -> None:
    """Give inputs and outputs the config's names, and symbolic sizes the names of `dims`."""
    graph = model.graph
    if len(graph.outputs) != len(output_names):
        raise EnginesmithError(f"the exporter made {len(graph.outputs)} outputs of the model's {len(output_names)}")
    common.OutputFixPass()(model)
    specs = {spec.name: spec for spec in signature.inputs}
    by_name = all(value.name in specs for value in graph.inputs)  # the legacy exporter drops unused inputs
    symbols: dict[str, int | str] = {}
    for index, value in enumerate(graph.inputs):
        spec = specs[value.name] if by_name else signature.inputs[index]
        written = map(formulas.in_graph, spec.shape)
        symbols |= {str(old): new for old, new in zip(value.shape or (), written) if not isinstance(old, int)}
        value.name, value.shape = spec.name, shape_of(spec, signature)
    for node in nodes.walk(model):
        for value in node.outputs:
            if value.shape is not None and not value.shape.is_static():
                value.shape = ir.Shape([_renamed(size, symbols) for size in value.shape])
    for index, name in enumerate(output_names):
        if graph.outputs[index].producer() is None:  # a constant, or an input handed back
            graph.append(copy := ir.node("Identity", [graph.outputs[index]]))
            copy.outputs[0].type, copy.outputs[0].shape = copy.inputs[0].type, copy.inputs[0].shape
            graph.outputs[index] = copy.outputs[0]
        graph.outputs[index].name = name
    common.NameFixPass()(model)


def _read_sizes_first(model: ir.Model) -> None:
    """Take each named size from the first input that has it. An encoder that read the batch size off the cache would
    seem to depend on that, and so run again for each token."""
    homes: dict[str, tuple[ir.Value, int]] = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape):
            homes.setdefault(str(size), (value, axis))
    for node in (node for node in model.graph if node.op_type == "Shape" and node.inputs[0].is_graph_input()):
        read = node.inputs[0].shape[nodes.attribute(node, "start") : nodes.attribute(node, "end")]
        if len(read) == 1:
            value, axis = homes[str(read[0])]
            node.replace_input_with(0, value)
            node.attributes.update({"start": ir.AttrInt64("start", axis), "end": ir.AttrInt64("end", axis + 1)})


def _renamed(size: Any, symbols: dict[str, int | str]) -> Any:
    if isinstance(size, int) or size.value is None:
        return size
    return symbols.get(size.value) or re.sub(r"[^\W\d]\w*", lambda word: str(symbols.get(word[0], word[0])), size.value)


def shape_of(spec: TensorSpec, signature: Signature) -> ir.Shape:
    def written(size: Any) -> Any:
        low, high = formulas.ends(size, signature.dims)
        return low if low == high else formulas.in_graph(size)

    return ir.Shape(list(map(written, spec.shape)))


def finish(model: ir.Model, signature: Signature) -> None:
    """Simplify, and drop the inputs that nothing reads."""
    names = [value.name for value in model.graph.outputs]
    if signature.generation:
        _read_sizes_first(model)
    tidying.simplify(model, fuse=True)
    if lengths.fix(model, signature) | lengths.pad_empty_products(model, signature):
        tidying.simplify(model)
    common.RemoveUnusedNodesPass()(model)
    name_ports(model, signature, names)
    for value in [value for value in model.graph.inputs if not nodes.is_used(value)]:
        model.graph.inputs.remove(value)


def save(
    model: ir.Model, signature: Signature, graph: Path, external_data: bool
) -> tuple[set[tuple[str, int]], str | None]:
    """Finish the graph and write it. Gives its data-sized axes and its first quantiser."""
    finish(model, signature)
    for stale in graph.parent.glob(f"{graph.name}*"):
        stale.unlink()
    files.save(model, graph, external_data)
    return data_sized_axes(model), quantiser(model)


def data_sized_axes(model: ir.Model) -> set[tuple[str, int]]:
    """The axes of outputs whose length may depend on the data."""
    if not any(node.op_type in DATA_SIZED for node in nodes.walk(model)):
        return set()
    ports = model.graph.outputs
    return {(v.name, axis) for v in ports for axis, size in enumerate(nodes.sizes(v) or [None] * 8) if size is None}


def quantiser(model: ir.Model) -> str | None:
    """Where a model that came quantised first rounds. An activation is named before a weight."""
    found = [
        node for node in nodes.walk(model) if re.search("uantizeLinear$|^QLinear|^QGemm|Integer|NBits", node.op_type)
    ]
    first = max(found, key=lambda node: nodes.depends_on_data(node.inputs[0]), default=None)
    return None if first is None else first.op_type + location(nodes.module_of(first), nodes.source_of(first))


def misses(graph: Path, signature: Signature, samples: Iterable[Sample], limits: Limits) -> list[Miss]:
    """Run the graph on ONNX Runtime, with whatever rewrites that needs, and compare it on every sample."""
    model = files.load(graph)
    with files.temporary(model) if make_runnable(model) else contextlib.nullcontext(graph) as runnable:
        del model
        try:
            found = compare(runnable, signature, samples, limits)
        except EnginesmithError as error:
            raise EnginesmithError(placed(files.load(runnable), str(error))) from error
        if found:
            found[0] = dataclasses.replace(found[0], message=placed(files.load(runnable), found[0].message))
    return found


def placed(model: ir.Model, message: str) -> str:
    """With the node that the message names, or with the last operators behind the output that it names."""
    if origin := nodes.origin_of_output(model, message):
        return f"{message}. It comes from {origin}"
    node = nodes.named_in(model, message)
    return message if node is None else f"{nodes.described(node)}: {message}"


def compare(graph: Path, signature: Signature, samples: Iterable[Sample], limits: Limits) -> list[Miss]:
    try:
        session = onnxruntime.open_graph(graph, source=signature.source)
    except EnginesmithError:
        raise
    except Exception as error:
        raise EnginesmithError(f"ONNX Runtime cannot load the graph: {brief(error, 300)}") from error
    return Comparison(limits, signature).run(session, samples).misses()
