"""Operators that ONNX lacks, or that the exporter gets wrong, written as simpler ones in the captured program."""

from __future__ import annotations

from typing import Any

import torch

from enginesmith.core import usercode
from enginesmith.core.records import Repair
from enginesmith.frontend.export.lowerings import (
    complex_numbers,
    division,
    fourier,
    indexing,
    linear_algebra,
    ordering,
    pooling,
    resizing,
    scans,
)
from enginesmith.frontend.export.lowerings.splicing import Pair, operator_name, splice

# By ATen's name. A function takes that operator's arguments, and may return NotImplemented to leave a node alone.
TABLE = {**indexing.TABLE, **linear_algebra.TABLE, **ordering.TABLE, **pooling.TABLE, **scans.TABLE}
TABLE |= division.TABLE | resizing.TABLE


def apply(program: Any, notes: list[Repair]) -> Any:
    is_complex = any(map(_is_complex, program.graph.nodes))
    in_place = {f"{name}_" for name in TABLE} | {"__ilshift__", "__irshift__", "diagonal"}  # which is a view
    nested = len(list(program.graph_module.children())) > 0  # such as the bodies of `with torch.no_grad()`
    if is_complex or any(operator_name(node) in in_place for node in program.graph.nodes) or nested:
        program = program.run_decompositions({})  # writes become values, and nested bodies are inlined
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            _lower(module, program, notes)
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
        elif name in TABLE and (result := splice(node, TABLE[name], parts)) is not NotImplemented:
            notes.append(Repair(name=name.strip("_"), detail="written with operators that ONNX has", source=line))
        else:
            continue
        if isinstance(result, torch.fx.Node):
            node.replace_all_uses_with(result)
        parts[node] = result
    for node in reversed(parts):
        if node.op != "placeholder":
            module.graph.erase_node(node)
    if parts:
        module.recompile()
    if parts and module is program.graph_module:
        for spec, result in zip(program.graph_signature.output_specs, module.graph.output_node().args[0]):
            if isinstance(result, torch.fx.Node):
                spec.arg.name = result.name
