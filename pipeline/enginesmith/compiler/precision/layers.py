"""Naming layers as users do, and watching the tensors between them."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.compiler.graphs import files, nodes
from enginesmith.compiler.steps.placement import is_step
from enginesmith.core.errors import EnginesmithError, suggest
from enginesmith.core.samples import Arrays, Sample


def matching(model: ir.Model, patterns: Sequence[str]) -> set[str]:
    """The nodes that `keep_fp32` names: by operator type, by module or any module around it, or by node name.

    The steps of `wrap` are always among them.
    """
    chosen = {node.name for node in model.graph if is_step(node)}
    for pattern in patterns:
        found = {node.name for node in model.graph if _matches(node, pattern)}
        if not found:
            known = {name for node in model.graph for name in (node.op_type, *nodes.modules_of(node))}
            raise EnginesmithError(
                f"keep_fp32: '{pattern}' matches no module and no operator; {suggest(pattern, sorted(known))}"
            )
        chosen |= found
    return chosen


def _matches(node: ir.Node, pattern: str) -> bool:
    by_module = any(
        fnmatch.fnmatchcase(one, form) for one in nodes.modules_of(node) for form in (pattern, f"{pattern}.*")
    )
    return by_module or pattern.lower() == node.op_type.lower() or pattern == node.name


def labels(model: ir.Model, names: Iterable[str], among: Collection[str]) -> list[str]:
    """`keep_fp32` patterns for just these nodes: a module where that takes in no other of `among`, else the node."""
    by_name, names = {node.name: node for node in model.graph}, list(names)
    others = {nodes.module_of(by_name[name]) or "" for name in set(among) - set(names)}
    around = {".".join(module.split(".")[:depth]) for module in others for depth in range(1, module.count(".") + 2)}
    modules = ((name, nodes.module_of(by_name[name])) for name in names)
    return list(dict.fromkeys(module if module and module not in around else name for name, module in modules))


def watch(model: ir.Model, names: Collection[str], samples: Iterable[Sample]) -> Iterator[Arrays]:
    """The named tensors for one sample after another."""
    copy = model.clone()
    made = [value for node in copy.graph for value in node.outputs if value.name in names]
    copy.graph.outputs.extend(value for value in made if not value.is_graph_output())
    with files.temporary(copy) as path:
        session = onnxruntime.open_graph(path)
        for sample in samples:
            yield (seen := {name: x for name, x in (sample.inputs | session(sample.inputs)).items() if name in names})
            seen.clear()  # so that the next call has their memory


def from_data(model: ir.Model) -> set[ir.Value]:
    """The values that follow from the inputs' contents, rather than from constants and shapes alone."""
    live = set(model.graph.inputs)
    for node in model.graph:
        if node.op_type not in ("Shape", "Size") and (
            nodes.subgraphs(node) or any(value in live for value in node.inputs)
        ):
            live.update(node.outputs)
    return live
