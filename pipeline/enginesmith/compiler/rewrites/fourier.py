"""DFT as a product with the Fourier matrix."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.resizing import mix_axis
from enginesmith.compiler.rewrites.rule import rewrite

LONGEST = 4096  # the matrix holds the square of this


@rewrite("DFT")
def dft_by_matrices(g: Builder, node: ir.Node) -> Any:
    x, length, axis_input = (nodes.operand(node, index) for index in range(3))
    default = nodes.attribute(node, "axis", 1 if g.opset < 20 else -2)
    axes = [default] if axis_input is None else nodes.integers(axis_input)
    if axes is None or not isinstance(parts := g.size(x, -1), int):
        raise Decline("its axis, or whether its input is real, is not fixed")
    axis, dtype = axes[0] % g.rank(x), x.dtype
    inverse, onesided = nodes.attribute(node, "inverse"), nodes.attribute(node, "onesided")
    given, to_real = g.size(x, axis), inverse and onesided
    size = (2 * (given - 1) if to_real else given) if length is None else g.entries(g.Reshape(length, [1]), 1)[0]
    size = (nodes.integers(length) or [size])[0]
    if isinstance(size, int) and size > LONGEST:
        raise Decline(f"its length is over the limit of {LONGEST}")
    sources = g.along(g.arange(given), 0, 2)
    turns = g.Mod(sources * g.arange(g.divide(size, 2) + 1 if onesided and not inverse else size), size)
    angles = g.cast(turns, dtype) * (2 * math.pi if inverse else -2 * math.pi) / g.cast(size, dtype)
    weight = g.cast(g.Less(sources, size), dtype)  # a longer input is cut
    if to_real:  # every bin but the first and the middle one stands for its mirror image too
        weight = g.cast(g.LessOrEqual(2 * sources, size), dtype)
        weight = weight + g.cast(g.And(g.Greater(sources, 0), g.Less(2 * sources, size)), dtype)
    weight = weight / g.cast(size, dtype) if inverse else weight
    cosines, sines = g.Cos(angles) * weight, g.Sin(angles) * weight

    def times(part: int, matrix: Any) -> Any:
        return mix_axis(g, g.Gather(x, np.int64(part), axis=-1), axis, matrix)

    real = times(0, cosines) - times(1, sines) if parts == 2 else times(0, cosines)
    results = [real] if to_real else [real, times(0, sines) + times(1, cosines) if parts == 2 else times(0, sines)]
    return g.Concat(*(g.Unsqueeze(result, axes=[-1]) for result in results), axis=-1)
