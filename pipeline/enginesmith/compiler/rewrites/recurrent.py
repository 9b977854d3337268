"""Recurrent layers that are batch-first, or that take each sequence's length."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import rewrite

_SHUT = 1e4  # far enough for a sigmoid to give exactly 0 or 1


@rewrite("LSTM", "GRU", "RNN")
def recur_time_first(g: Builder, node: ir.Node) -> Any:
    settings, operands = nodes.attributes(node), [nodes.operand(node, index) for index in range(8)]
    count = 3 if node.op_type == "LSTM" else 2
    if not settings.pop("layout", 0):
        raise Decline("it is not batch-first")
    for index in (0, 5, 6):
        operands[index] = None if operands[index] is None else g.Transpose(operands[index], perm=[1, 0, 2])
    steps, *states = g.op(node.op_type, *operands[: 5 + count], outputs=count, **settings)
    return g.Transpose(steps, perm=[2, 0, 1, 3]), *(g.Transpose(state, perm=[1, 0, 2]) for state in states)


@rewrite("LSTM", "GRU", "RNN")
def recur_without_lengths(g: Builder, node: ir.Node) -> Any:
    """Run forwards over the padding too, on reversed sequences for a reverse direction, and pick the results out."""
    x, weights, recurrence, bias, lengths, *initial = (nodes.operand(node, index) for index in range(8))
    settings, is_lstm = nodes.attributes(node), node.op_type == "LSTM"
    if lengths is None or settings.keys() & {"clip", "activation_alpha"} or (is_lstm and "activations" in settings):
        raise Decline("only plain layers with sequence lengths are covered")
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[settings.pop("direction", "forward")]
    activations, hidden = settings.pop("activations", None), settings["hidden_size"]
    times, last = g.along(g.arange(g.size(x, 0)), 0, 3), g.along(g.cast(lengths, ir.DataType.INT64), 1, 3) - 1
    past = g.Greater(times, last)

    def at(sequence: Any, index: Any) -> Any:
        return g.GatherElements(sequence, g.Expand(index, g.vector([1, 1, g.size(sequence, 2)])), axis=0)

    results = []
    for way, backwards in enumerate(ways):
        own = [None if one is None else g.slice(one, 0, way, way + 1) for one in (weights, recurrence, bias, *initial)]
        order = g.Where(past, times, last - times)
        steps = at(x, order) if backwards else x
        if is_lstm:  # one more feature marks the padding, where it shuts the input gate and holds the cell
            holding = np.repeat([-_SHUT, 0, _SHUT, 0], hidden).reshape(1, -1, 1)
            steps = g.Concat(steps, g.cast(past, x.dtype), axis=2)
            own[0] = g.Concat(own[0], g.constant(holding, x.dtype), axis=2)
        chosen = activations and activations[way * len(activations) // len(ways) :][: len(activations) // len(ways)]
        steps, _, *cell = g.op(
            node.op_type, steps, *own[:3], None, *own[3:], outputs=2 + is_lstm, activations=chosen, **settings
        )
        steps = g.Squeeze(steps, axes=[1])
        masked = g.Where(past, 0, at(steps, order) if backwards else steps)
        results.append([g.Unsqueeze(masked, axes=[1]), at(steps, g.Max(last, 0)), *cell])
    return [g.Concat(*parts, axis=0 if index else 1) for index, parts in enumerate(zip(*results))]
