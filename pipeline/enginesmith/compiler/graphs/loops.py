"""Loops, written with a `Builder`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs.builder import Builder, Size

_T = ir.DataType


def repeat(g: Builder, most: Size, state: Sequence[Any], step: Callable[..., Sequence[Any]]) -> list[Any]:
    """`step(body, *state)` gives whether to go on, and then the next state, in the same shapes."""
    rounds, start = g.Squeeze(g.vector([most]), axes=[0]), g.constant(np.array(True))
    ports = [ir.val(f"{start.name}_round", _T.INT64, []), ir.val(f"{start.name}_go", _T.BOOL, [])]
    ports += [ir.val(f"{start.name}_state_{index}", x.dtype, x.shape) for index, x in enumerate(state)]
    with Builder(g.model, g.at).arithmetic() as body:
        following = step(body, *ports[2:])
    graph = ir.Graph(ports, following, nodes=body.nodes, name=f"{start.name}_rounds")
    g.Loop(rounds, start, *state, body=graph, outputs=len(state))
    for result, first in zip(results := list(g.nodes[-1].outputs), state):
        result.type, result.shape = first.type, first.shape
    return results
