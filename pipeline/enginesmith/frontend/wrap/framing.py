"""Where a photograph lies in a model's input, once it is resized and then cropped or letterboxed."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from enginesmith.config.steps import Preprocess


class Span(NamedTuple):
    """Along one axis. Position `x` of the photograph becomes `x * resized / original + offset`."""

    original: int
    resized: int
    offset: int
    """Negative for a crop."""
    canvas: int
    """The size of the model's input."""


def settled(recipe: Preprocess, height: int, width: int) -> Preprocess:
    """With the sizes that it leaves to the model's input filled in."""
    if recipe.letterbox:
        return recipe.model_copy(update={"letterbox": [recipe.letterbox[0], recipe.letterbox[-1]]})
    if recipe.max_size:
        return recipe
    resize = recipe.resize or recipe.crop or [height, width]
    crop = recipe.crop or ([height, width] if len(resize) == 1 else resize)
    return recipe.model_copy(update={"resize": resize, "crop": [crop[0], crop[-1]]})


def spans(recipe: Preprocess, height: int, width: int) -> tuple[Span, Span]:
    """Down and across, for a photograph of this size and a settled recipe.

    A letterbox rounds as Ultralytics does, a crop as torchvision does, and `max_size` as transformers' DETR does.
    """
    sides, short, long = (height, width), min(height, width), max(height, width)
    if box := recipe.letterbox:
        ratio = min(Fraction(box[0], height), Fraction(box[1], width))
        resized = [max(round(side * ratio), 1) for side in sides]
        offsets, canvas = [(whole - part) // 2 for whole, part in zip(box, resized)], box
    else:
        resized = list(recipe.resize or sides)
        if recipe.max_size and resized[0] * long > recipe.max_size * short:
            resized = [max(round(Fraction(side * recipe.max_size, long)), 1) for side in sides]
        elif len(resized) == 1:
            resized = [resized[0] * side // short for side in sides]
        canvas = recipe.crop or resized
        offsets = [-round((part - whole) / 2) for whole, part in zip(canvas, resized)]
    down, across = map(Span, sides, resized, offsets, canvas)
    return down, across
