"""Where a frame lies in the model's input, worked out in the graph with whole numbers."""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.config.steps import Preprocess

BEFORE, AFTER = "wrap.before", "wrap.after"  # the modules of the steps' nodes


class Span(NamedTuple):
    """Along one axis, each a one-element value. Position `x` of the frame becomes `x * resized / original + offset`."""

    original: Any
    resized: Any
    offset: Any
    canvas: Any


def is_step(node: ir.Node) -> bool:
    return nodes.module_of(node) in (BEFORE, AFTER)


def spans(g: Builder, recipe: Preprocess, height: Any, width: Any) -> tuple[Span, Span]:
    sides, short, long = (height, width), g.Min(height, width), g.Max(height, width)
    if box := recipe.letterbox:
        fitted = _rounded(g, height * box[1], width), _rounded(g, width * box[0], height)
        resized = [g.clamp(side, 1, whole) for side, whole in zip(fitted, box)]
        offsets, canvas = [(whole - part) / 2 for whole, part in zip(box, resized)], box
    else:
        resized = [g.constant([size]) for size in recipe.resize] if recipe.resize else list(sides)
        if len(resized) == 1:
            wanted, resized = resized[0], [side * resized[0] / short for side in sides]
            if recipe.max_size:
                too_long = g.Greater(wanted * long, short * recipe.max_size)
                capped = (g.Max(_rounded(g, side * recipe.max_size, long), 1) for side in sides)
                resized = [g.Where(too_long, *choices) for choices in zip(capped, resized)]
        canvas = recipe.crop or resized
        # An even number keeps what is rounded positive, and leaves its ties as they are.
        offsets = [2 * whole - _rounded(g, part + 3 * whole, 2) for whole, part in zip(canvas, resized)]
    down, across = map(Span, sides, resized, offsets, (g.vector([size]) for size in canvas))
    return down, across


def _rounded(g: Builder, above: Any, below: Any) -> Any:
    """The nearest whole number to a positive fraction, or the even one of two, as Python's `round` has it."""
    whole = above / below
    return whole + g.cast(g.Greater(2 * (above - whole * below) + whole - whole / 2 * 2, below), ir.DataType.INT64)
