"""Operators that ONNX lacks, or that the exporter gets wrong, written as simpler ones in the captured program."""

from __future__ import annotations

from typing import Any

import torch

from enginesmith.core import usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Repair
from enginesmith.frontend.export.lowerings import (
    complex_numbers,
    division,
    fourier,
    high_ranks,
    indexing,
    layers,
    linear_algebra,
    ordering,
    pooling,
    resizing,
    scans,
    shapes,
    special,
    spectra,
)
from enginesmith.frontend.export.lowerings.splicing import Pair, operator_name, splice

# By ATen's name. A function takes that operator's arguments, and may return NotImplemented to leave a node alone.
TABLE = {**indexing.TABLE, **linear_algebra.TABLE, **ordering.TABLE, **pooling.TABLE, **scans.TABLE}
TABLE |= division.TABLE | layers.TABLE | resizing.TABLE | shapes.TABLE | special.TABLE | spectra.TABLE


def apply(program: Any, notes: list[Repair]) -> Any:
    is_complex = any(map(_is_complex, program.graph.nodes))
    in_place = {f"{name}_" for name in TABLE} | {"__ilshift__", "__irshift__", "diagonal"}  # which is a view
    nested = len(list(program.graph_module.children())) > 0  # such as the bodies of `with torch.no_grad()`
    is_high = any(map(high_ranks.is_high, program.graph.nodes))
    if is_complex or is_high or any(operator_name(node) in in_place for node in program.graph.nodes) or nested:
        program = program.run_decompositions({})  # writes become values, and nested bodies are inlined
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            _lower(module, program, notes)
    if is_high:
        _merge_axes(program, notes)
    return program


def _is_complex(node: Any) -> bool:
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return any(torch.is_tensor(value) and value.is_complex() for value in values)


def _lower(module: Any, program: Any, notes: list[Repair]) -> None:
    parts: dict[Any, Any] = {}  # for a node that was replaced by several: its pair, or its tuple of results
    for node in list(module.graph.nodes):
        name = operator_name(node)
        line = usercode.line_in_trace(node.meta.get("stack_trace") or "")
        if node.op == "placeholder":
            if _is_complex(node):
                parts[node] = complex_numbers.split_constant(node, program)
            continue
        if name == "getitem" and node.args[0] in parts:
            result = parts[node.args[0]][node.args[1]]
        elif _is_complex(node) or any(isinstance(parts.get(one), Pair) for one in node.all_input_nodes):
            if name.startswith("_assert"):
                module.graph.erase_node(node)
                continue
            function = fourier.TABLE.get(name) or complex_numbers.handler(node, line)
            result = splice(node, function, parts)
            notes.append(Repair(name="complex numbers", detail="computed as real and imaginary parts", source=line))
        elif name in TABLE and (result := _replacement(node, line, parts)) is not NotImplemented:
            notes.append(Repair(name=name.strip("_"), detail="written with operators that ONNX has", source=line))
        else:
            continue
        if isinstance(result, torch.fx.Node):
            node.replace_all_uses_with(result)
        parts[node] = result
    _erase(parts, module, program)


def _replacement(node: Any, line: str | None, parts: dict[Any, Any]) -> Any:
    try:
        return splice(node, TABLE[operator_name(node)], parts)
    except EnginesmithError as error:
        raise EnginesmithError(f"{line or 'forward'}: {operator_name(node)} cannot be exported: {error}") from None


def _merge_axes(program: Any, notes: list[Repair]) -> None:
    parts: dict[Any, Any] = {}
    for node in list(program.graph.nodes):
        flat = [one for one in node.all_input_nodes if isinstance(parts.get(one), high_ranks.Flat)]
        if node.op == "output":
            for one in flat:
                node.replace_input_with(one, splice(node, high_ranks.whole, parts, [one]))
        elif operator_name(node).startswith("_assert") and flat:
            program.graph.erase_node(node)
        elif operator_name(node) == "getitem" and node.args[0] in parts:
            node.replace_all_uses_with(parts[node.args[0]][node.args[1]])
            parts[node] = None
        elif node.op == "call_function" and (flat or high_ranks.is_high(node)):
            parts[node] = result = splice(node, high_ranks.handler(node), parts)
            if isinstance(result, torch.fx.Node):
                node.replace_all_uses_with(result)
            line = usercode.line_in_trace(node.meta.get("stack_trace") or "")
            notes.append(Repair(name="more than 8 axes", detail="neighbouring axes were merged", source=line))
    _erase(parts, program.graph_module, program)


def _erase(parts: dict[Any, Any], module: Any, program: Any) -> None:
    for node in reversed(parts):
        if node.op != "placeholder":
            module.graph.erase_node(node)
    if parts:
        module.recompile()
    if parts and module is program.graph_module:
        for spec, result in zip(program.graph_signature.output_specs, module.graph.output_node().args[0]):
            if isinstance(result, torch.fx.Node):
                spec.arg.name = result.name
