"""Clean-ups that keep a graph's meaning and its nodes' source lines."""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith.compiler.graphs import files, nodes
from enginesmith.compiler.graphs.builder import Builder


def infer_types(model: ir.Model) -> None:
    """Fill in what the graph leaves out, without losing the exporter's symbolic sizes."""
    values = [value for node in nodes.walk(model) for value in node.outputs if value.name]
    if all(value.type is not None and value.shape is not None for value in values):
        return
    known = [(value, value.shape) for value in values if value.shape is not None]
    common.NameFixPass()(model)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for value, shape in known:
        if len(value.shape) == len(shape):
            merged = (
                new if isinstance(new, int) or str(old) == "None" else old for old, new in zip(shape, value.shape)
            )
            value.shape = ir.Shape(merged)


def sweep(model: ir.Model) -> None:
    """Drop what nothing reads. Constants become initializers, which is how TensorRT wants axes."""
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.RemoveUnusedOpsetsPass()(model)


def simplify(model: ir.Model, fuse: bool = False) -> None:
    """Fold constants and shape arithmetic, and merge repeated work. `fuse` adds onnxscript's rules."""
    from onnxscript import optimizer  # slow to import, and `check` does without it

    # Folding holds its results in memory, so the weights of a large model stay in their file.
    large = files.weight_bytes(model) > files.EXTERNAL_FROM

    def should_fold(node: ir.Node) -> bool | None:
        heavy = any(
            value is not None and value.const_value is not None and value.const_value.size > 8192
            for value in node.inputs
        )
        if node.op_type.endswith("QuantizeLinear") or (large and heavy):
            return False
        rounds = node.op_type in _ROUNDING and node.inputs[0] is not None and len(node.inputs[0].uses()) == 1
        rounds = rounds and nodes.sizes(node.inputs[0]) == nodes.sizes(node.outputs[0])
        return True if heavy and (node.op_type in _SHRINKING or rounds) and len(node.outputs) == 1 else None

    _fold_static_sizes(model)
    placed = {value.name: node.metadata_props for node in nodes.walk(model) for value in node.outputs}
    if fuse:
        for node in nodes.walk(model):  # a product with a batch norm folded in is still known as the product
            if node.op_type == "BatchNormalization" and (product := nodes.made_by(node.inputs[0], *_PRODUCTS)):
                node.metadata_props.update(product.metadata_props)
        with _exact_rules():
            optimizer.optimize_ir(model, should_fold=should_fold)
        _adopt_constants(model)
    else:
        optimizer.fold_constants_ir(model, onnx_shape_inference=True, should_fold=should_fold)
        sweep(model)
        common.DeduplicateInitializersPass()(model)
        common.CommonSubexpressionEliminationPass()(model)
        common.IdentityEliminationPass()(model)
        common.OutputFixPass()(model)
    for node in reversed(list(nodes.walk(model))):  # the optimiser's own nodes take the place of what they replaced
        if nodes.SOURCE not in node.metadata_props:
            donors = [placed.get(value.name) for value in node.outputs] + [n.metadata_props for n in node.successors()]
            node.metadata_props.update(next(filter(None, donors), {}))
    infer_types(model)


@contextlib.contextmanager
def _exact_rules() -> Iterator[None]:
    """onnxscript takes a constant under 1e-8 for zero, and so drops an epsilon. It also replaces a ScatterND over all
    rows with its updates, even where it adds them."""
    from onnxscript.rewriter import _matcher
    from onnxscript.rewriter.rules.common import no_op_static_scatter_nd_rule as rule

    def only_writes(context: Any, check: Any = rule._condition_function, **bound: Any) -> Any:
        return nodes.attribute(context.root, "reduction", "none") == "none" and check(context, **bound)

    equal = types.SimpleNamespace(isclose=lambda a, b, rel_tol, abs_tol: math.isclose(a, b, rel_tol=rel_tol))
    with mock.patch.object(rule, "_condition_function", only_writes), mock.patch.object(_matcher, "math", equal):
        yield


def _adopt_constants(model: ir.Model) -> None:
    """onnxscript's rules name a new constant after an input, so a second rule on that input evicts the first's."""
    for index, value in enumerate(value for node in nodes.walk(model) for value in node.inputs if value is not None):
        if value.const_value is not None and value.producer() is None and not value.is_initializer():
            value.name = f"{value.name}~{index}"
            model.graph.register_initializer(value)


def _fold_static_sizes(model: ir.Model) -> None:
    """One size picked from a shape is a constant if that axis is static, however dynamic the others are."""
    for node in list(nodes.walk(model)):
        shape = nodes.made_by(node.inputs[0], "Shape") if node.op_type == "Gather" else None
        known = nodes.sizes(shape.inputs[0]) if shape else None
        if shape and known and (index := nodes.constant(node.inputs[1])) is not None:
            picked = np.array(known[nodes.attribute(shape, "start") : nodes.attribute(shape, "end")], object)[index]
            if None not in np.ravel(picked):
                g = Builder(model, node)
                g.replace(node, g.constant(np.asarray(picked, np.int64)))


_PRODUCTS = ("Conv", "ConvTranspose", "Gemm")
# Operators whose result is no larger than their inputs, so that folding them over weights costs no space.
_SHRINKING = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Concat"}
_SHRINKING |= {"Neg", "Sqrt", "ReduceL2", "ReduceMean"}
_ROUNDING = {"Div", "Round", "Mul", "Clip", "Max", "Min"}  # what a model does to put its weights on a grid


def keep_locations(model: ir.Model, root: str = "") -> None:
    """Reduce the exporter's long notes to each node's module and source line."""
    for node in nodes.walk(model):
        module = f"{nodes.module_of(node) or ''}.".removeprefix(f"{root}." if root else "")[:-1]
        source = nodes.source_of(node) or ""
        node.metadata_props.clear()
        node.metadata_props.update({nodes.SOURCE: source, nodes.MODULE: module})
        node.doc_string = None
    for graph in model.graphs():
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
            value.metadata_props.clear()
