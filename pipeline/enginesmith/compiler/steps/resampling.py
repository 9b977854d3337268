"""PIL's and OpenCV's filters from plain operators. Each new pixel gathers the few that it is made of."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.resizing import cubic
from enginesmith.config.steps import Preprocess

FLOAT = ir.DataType.FLOAT
_REACH = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


def rows(g: Builder, x: Any, old: Any, new: Any, recipe: Preprocess, clips: bool) -> Any:
    """[batch, old, values] to [batch, new, values]. Positions are whole numbers, in units of 1 / (2 * new) pixels."""
    centres = (2 * g.arange(new) + int(recipe.antialias or recipe.interpolation != "nearest")) * old
    if recipe.interpolation == "nearest":
        return g.Gather(x, centres / (2 * new), axis=1)
    reach, unit = _REACH[recipe.interpolation], g.Max(old, new) if recipe.antialias else new
    half = (reach * unit + new - 1) / new
    middle = g.Min((centres + new) / (2 * new), old)  # it is no more anyway, which the check for 32 bits cannot see
    taps = g.Unsqueeze(middle - half, axes=[1]) + g.arange(2 * half)
    distance = g.cast((2 * taps + 1) * new - g.Unsqueeze(centres, axes=[1]), FLOAT) / g.cast(2 * unit, FLOAT)
    weights, inside = _kernel(g, g.Abs(distance), recipe), g.clamp(taps, 0, old - 1)
    if recipe.antialias:  # PIL leaves out what lies beyond an edge, where OpenCV repeats the edge
        weights = weights * g.cast(g.Equal(taps, inside), FLOAT)
    weights = g.Unsqueeze(weights / g.ReduceSum(weights, axes=[1]), axes=[1])
    mixed = g.Squeeze(g.MatMul(weights, g.Gather(x, inside, axis=1)), axes=[2])
    return g.Clip(mixed, 0, 255) if clips and reach > 1 else mixed


def _kernel(g: Builder, distance: Any, recipe: Preprocess) -> Any:
    if recipe.interpolation == "bilinear":
        return g.Relu(1 - distance)
    if recipe.interpolation == "bicubic":
        return cubic(g, distance, -0.5 if recipe.antialias else -0.75)
    angle = g.Max(distance, 1e-4) * math.pi
    return g.Where(g.Less(distance, 3), 3 * g.Sin(angle) * g.Sin(angle / 3) / (angle * angle), 0)
