"""PIL's and OpenCV's filters from plain operators. Each new pixel gathers the few that it is made of."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.resizing import cubic
from enginesmith.config.steps import WHOLE, Preprocess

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
    distance = g.Abs(g.cast((2 * taps + 1) * new - g.Unsqueeze(centres, axes=[1]), FLOAT))
    inside, width = g.clamp(taps, 0, old - 1), g.cast(2 * unit, FLOAT)
    weights = g.Relu(width - distance) if reach == 1 else _kernel(g, distance / width, recipe)
    if recipe.antialias:  # PIL leaves out what lies beyond an edge, where OpenCV repeats the edge
        weights = weights * g.cast(g.Equal(taps, inside), FLOAT)
    total = g.ReduceSum(weights, axes=[1])
    weights = _in_fixed_point(g, weights, total) if recipe.rounds else weights / total
    mixed = g.Squeeze(g.MatMul(g.Unsqueeze(weights, axes=[1]), g.Gather(x, inside, axis=1)), axes=[2])
    if recipe.rounds:
        return g.Min(g.Floor(mixed + 0.5), 255)
    return g.Clip(mixed, 0, 255) if clips and reach > 1 else mixed


def between_neighbours(g: Builder, x: Any, axis: int, old: Any, new: Any, channels: int = 1) -> Any:
    """OpenCV's bilinear filter, along the middle or the last axis of three. It needs no product and no transposing.

    Along the last, the pixels' `channels` are interleaved in the input, and follow each other in the result.
    """
    position = g.Max((2 * g.arange(new) + 1) * old - new, 0)
    low = position / (2 * new)
    share = g.cast(position - low * (2 * new), FLOAT) / g.cast(2 * new, FLOAT)
    taps = [g.Min(low, old - 1), g.Min(low + 1, old - 1)]
    shares = [1 - share, share]  # before their last move, or OpenVINO would work them out again for each pixel
    if axis == 1:
        shares = [g.Unsqueeze(one, axes=[1]) for one in shares]
    else:
        taps = [g.Reshape(tap * channels + g.along(g.arange(channels), 0, 2), [-1]) for tap in taps]
        shares = [g.Concat(*[one] * channels, axis=0) for one in shares]
    return g.Gather(x, taps[0], axis=axis) * shares[0] + g.Gather(x, taps[1], axis=axis) * shares[1]


def _in_fixed_point(g: Builder, weights: Any, total: Any) -> Any:
    """The nearest multiple of 1 / WHOLE to a ratio of whole numbers. A runtime's division only makes a first guess."""
    guess, high = g.Floor(weights * WHOLE / total), g.Floor(total / 1024)
    rest = (weights * (WHOLE // 1024) - guess * high) * 1024 - guess * (total - high * 1024)  # each product is exact
    return (guess + g.cast(g.GreaterOrEqual(2 * rest, total), FLOAT)) / WHOLE


def _kernel(g: Builder, distance: Any, recipe: Preprocess) -> Any:
    if recipe.interpolation == "bicubic":
        return cubic(g, distance, -0.5 if recipe.antialias else -0.75)
    angle = g.Max(distance, 1e-4) * math.pi
    return g.Where(g.Less(distance, 3), 3 * g.Sin(angle) * g.Sin(angle / 3) / (angle * angle), 0)
