"""An encoder runs on a few more tokens, which no query sees, where that shares its products evenly among threads.

oneDNN cuts an INT8 product into blocks of up to 64 rows. If none divides the rows, as with ViT's 197, the threads that
get the short last block stand idle.
"""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed import rows
from enginesmith.compiler.speed.queries import KEYS, VALUES, parting_heads

_BLOCKS = range(24, 65)
_UNEVEN = range(129, 449)  # tokens; with more, one short block matters little


def apply(model: ir.Model) -> int:
    count = 0
    for members in rows.stretches(model, lambda rank: rank == 3):
        stretch, tokens = set(members), members[0].outputs[0].shape[1]
        padded = next(size for size in itertools.count(tokens) if any(not size % block for block in _BLOCKS))
        if tokens in _UNEVEN and padded > tokens:
            found = (_attention(node, stretch) for node in model.graph if node.op_type == "Softmax")
            if between := set(itertools.chain(*filter(None, found))):
                _lengthen(model, between | stretch, tokens, padded)
                count += 1
    return count


def _attention(softmax: ir.Node, stretch: set[ir.Node]) -> list[ir.Node] | None:
    """The nodes of plain attention among the stretch's tokens, from the parting of the heads to their joining."""
    scores, mixing = nodes.made_by(softmax.inputs[0], "MatMul"), nodes.only_consumer(softmax.outputs[0], "MatMul")
    turn = mixing and nodes.only_consumer(mixing.outputs[0], "Transpose")
    joining = turn and nodes.only_consumer(turn.outputs[0], "Reshape")
    if not (scores and mixing and turn and joining) or nodes.attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    found = [scores, softmax, mixing, turn, joining]
    for value, wanted in zip((*scores.inputs, mixing.inputs[1]), (VALUES, KEYS, VALUES)):
        steps = parting_heads(value, wanted)
        if not steps or steps[0].inputs[0].producer() not in stretch or not _keeps_tokens(steps[0]):
            return None
        found += steps
    private = all(len(node.outputs[0].uses()) == 1 and not node.outputs[0].is_graph_output() for node in found)
    return found if private and nodes.attribute(turn, "perm") == VALUES and _keeps_tokens(joining) else None


def _keeps_tokens(reshape: ir.Node) -> bool:
    before, after = (nodes.sizes(value) or [] for value in (reshape.inputs[0], reshape.outputs[0]))
    known = {len(before), len(after)} == {3, 4} and all(before[1:] + after[1:])
    return known and reshape.inputs[0].shape[:2] == reshape.outputs[0].shape[:2]


def _lengthen(model: ir.Model, members: set[ir.Node], tokens: int, padded: int) -> None:
    """With copies of the last token, so that calibration sees no value that the model does not have."""
    picked, entered = np.minimum(np.arange(padded), tokens - 1), dict[ir.Value, ir.Value]()
    mask = np.where(np.arange(padded) < tokens, 0, -np.inf).astype(np.float32).reshape(1, 1, 1, -1)
    axes: dict[ir.Value, list[int]] = {}  # those that count tokens
    for node in [node for node in model.graph if node in members]:
        g, result = Builder(model, node), node.outputs[0]
        if node.op_type == "Reshape":
            node.replace_input_with(1, g.constant([0, 0, *result.shape[2:]]))
            node.attributes.pop("allowzero", None)
        for index, value in enumerate(node.inputs):
            if value is not None and not nodes.is_constant(value) and value.producer() not in members:
                entered[value] = entered.get(value) or g.Gather(value, g.constant(picked), axis=1)
                node.replace_input_with(index, entered[value])
        given = axes.get(node.inputs[0], [1])
        if node.op_type == "Transpose":
            given = [nodes.attribute(node, "perm").index(axis) for axis in given]
        elif node.op_type == "MatMul" and node.inputs[1] in axes:
            given = [2, 3] if axes[node.inputs[1]] == [3] else [2]
        elif node.op_type == "Softmax":
            node.replace_input_with(0, g.Add(node.inputs[0], mask))
        model.graph.insert_before(node, g.nodes)
        axes[result] = given
        result.shape = ir.Shape([padded if axis in given else size for axis, size in enumerate(result.shape)])
        if outside := [(reader, index) for reader, index in result.uses() if reader not in members]:
            g = Builder(model, node)
            cut = g.Slice(result, [0], [tokens], [1])
            model.graph.insert_after(node, g.nodes)
            for reader, index in outside:
                reader.replace_input_with(index, cut)
