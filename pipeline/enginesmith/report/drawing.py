"""An answer drawn on its photograph."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from enginesmith.measure.readings import Answer

_SHORTEST = 320  # of the long side, so that the names can be read
_MOST_NAMED = 8


def colour(label: int) -> tuple[int, int, int]:
    """Light enough for black text. Steps of the golden ratio keep near numbers far apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((label * 0.618 + 0.3) % 1, 0.55, 1))
    return red, green, blue


def drawn(photograph: Image.Image, answer: Answer, longest: int | None = None) -> Image.Image:
    """At the photograph's own size, unless that is tiny or `longest` gives the long side."""
    scale = (longest or max(*photograph.size, _SHORTEST)) / max(photograph.size)
    image = photograph.resize((max(round(photograph.width * scale), 1), max(round(photograph.height * scale), 1)))
    if answer.mask is not None:
        mask = np.asarray(Image.fromarray(answer.mask.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST))
        labels, at = np.unique(mask, return_inverse=True)
        table = np.array([colour(label) if label >= 0 else (0, 0, 0) for label in labels.tolist()], np.uint8)
        image = Image.blend(image, Image.fromarray(table[at.reshape(mask.shape)]), 0.5)
    pen, size = ImageDraw.Draw(image), max(max(image.size) // 45, 12)
    font, line = ImageFont.load_default(size), round(1.3 * size)

    def tag(text: str, place: Sequence[float], fill: Any) -> None:
        text = " ".join(text.split())
        width = pen.textlength(text, font) + size / 2
        x, y = max(min(place[0], image.width - width), 0), max(min(place[1], image.height - line), 0)
        pen.rectangle((x, y, x + width, y + line), fill)
        pen.text((x + size / 4, y), text, "black", font)

    boxed = [(one, scale * np.sort(np.nan_to_num(one.box).reshape(2, 2), 0)) for one in answer.shown[::-1] if one.box]
    for one, corners in boxed:
        pen.rectangle(corners.ravel().tolist(), outline=colour(one.label), width=max(size // 6, 2))
    for one, corners in boxed:  # the best last, and so on top
        tag(str(one), corners[0] - (0, line), colour(one.label))
    for row, one in enumerate(() if boxed else answer.shown[:_MOST_NAMED]):
        tag(str(one), (0, row * line), "white" if answer.mask is None else colour(one.label))
    return image


def side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    pair = Image.new("RGB", (left.width + 8 + right.width, left.height), "white")
    pair.paste(left)
    pair.paste(right, (left.width + 8, 0))
    return pair


def mask_file(mask: np.ndarray) -> Image.Image:
    """As `labels` reads it: a palette's indices, or 16-bit grey for many classes. The highest value means no class."""
    if mask.max() >= 255:
        return Image.fromarray(mask.astype(np.uint16))
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette([part for label in range(255) for part in colour(label)] + [0, 0, 0])
    return image
