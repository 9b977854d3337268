"""Cuts a graph between what follows from an encoder's inputs alone, and what each new token needs.

The first half ends in the cross-attention's keys and values, whatever the architecture calls them.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from enginesmith.core import host
from enginesmith.core.errors import EnginesmithError


class Node(NamedTuple):
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    reads_values: bool
    """False for one that reads only a shape."""


def cut(nodes: Sequence[Node], inputs: Collection[Any], source: Collection[Any], results: Iterable[Any]) -> list[Any]:
    """The values that the second half takes from the first. Nodes are in order. Each half works out its own sizes."""
    late, early = set(inputs) - set(source), set(source)
    for node in nodes:
        if not late.isdisjoint(node.inputs):
            late.update(node.outputs)
        elif node.reads_values and not early.isdisjoint(node.inputs):
            early.update(node.outputs)
    read = _needed(nodes, results, early)[1]
    found = [value for node in nodes for value in node.outputs if value in read and value in early]
    if not found:
        raise EnginesmithError("no part of this model follows from its encoder's inputs alone, so none can run once")
    return found


def _needed(nodes: Sequence[Node], results: Iterable[Any], given: Collection[Any]) -> tuple[list[int], set[Any]]:
    """The places of the nodes that make the results from what is given, and the values that are read."""
    read, places = set(results), []
    for place in reversed(range(len(nodes))):
        if any(value in read and value not in given for value in nodes[place].outputs):
            places.append(place)
            read.update(nodes[place].inputs)
    return places[::-1], read


def of_onnx(graph: Path, source: Collection[str]) -> Iterator[bytes]:
    """The two halves of an ONNX file. Weights in a side file stay there."""
    try:
        import onnx
    except ImportError as error:
        raise EnginesmithError(
            f"an encoder-decoder model on this backend needs the onnx package: {host.install_command('onnx')}"
        ) from error

    whole = onnx.load(graph, load_external_data=False)
    nodes = [Node(list(_reads(one)), one.output, one.op_type not in ("Shape", "Size")) for one in whole.graph.node]
    results = [port.name for port in whole.graph.output]
    between = cut(nodes, [port.name for port in whole.graph.input], source, results)
    if not set(between) <= {one.name for one in whole.graph.value_info if one.type.tensor_type.HasField("shape")}:
        whole = onnx.shape_inference.infer_shapes(whole)
    ports = {one.name: one for one in (*whole.graph.value_info, *whole.graph.input, *whole.graph.output)}
    for made, given in ((between, []), (results, between)):
        places, read = _needed(nodes, made, given)
        half = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions)
        half.graph.name = whole.graph.name
        half.graph.node.extend(whole.graph.node[place] for place in places)
        half.graph.initializer.extend(one for one in whole.graph.initializer if one.name in read)
        half.graph.input.extend([*(one for one in whole.graph.input if one.name in read), *map(ports.get, given)])
        half.graph.output.extend(map(ports.get, made))
        inner = {name for place in places for name in nodes[place].outputs} - {*between}
        half.graph.value_info.extend(one for one in whole.graph.value_info if one.name in inner)
        yield half.SerializeToString()


def _reads(node: Any) -> Iterator[str]:
    yield from filter(None, node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (name for inner in body.node for name in _reads(inner))
