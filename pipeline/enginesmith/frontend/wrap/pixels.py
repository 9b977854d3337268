"""Resizing and normalising on the host."""

from __future__ import annotations

import numpy as np
from PIL import Image

from enginesmith.config.steps import LUMA, WHOLE, Preprocess
from enginesmith.frontend.wrap import framing


def resized(pixels: np.ndarray, height: int, width: int, interpolation: str, antialias: bool) -> np.ndarray:
    """[height, width, channels] from 0 to 255, as PIL resizes it, or as OpenCV does without `antialias`."""
    pixels = np.asarray(pixels, np.float32)
    if interpolation == "nearest":  # PIL reads at a pixel's centre, and OpenCV at its corner
        rows, columns = (
            (2 * np.arange(new) + antialias) * old // (2 * new) for old, new in zip(pixels.shape, (height, width))
        )
        return np.asarray(pixels[rows][:, columns])
    if not antialias:
        import torch

        planes = torch.from_numpy(pixels.transpose(2, 0, 1).astype(float))[None]
        planes = torch.nn.functional.interpolate(planes, (height, width), mode=interpolation).clamp(0, 255)
        return np.asarray(planes[0].permute(1, 2, 0).numpy(), np.float32)
    if interpolation == "bilinear":
        across = _in_whole_numbers(pixels.swapaxes(0, 1), width)
        return _in_whole_numbers(across.swapaxes(0, 1), height)
    method = Image.Resampling[interpolation.upper()]
    for size in ((width, len(pixels)), (width, height)):  # in 8 bits, PIL clips after each direction
        channels = (Image.fromarray(channel).resize(size, method) for channel in pixels.transpose(2, 0, 1))
        pixels = np.stack(list(map(np.asarray, channels)), -1).clip(0, 255)
    return pixels


def _in_whole_numbers(pixels: np.ndarray, new: int) -> np.ndarray:
    """Along the first axis. PIL's weights have more digits, which moves a few pixels by one level."""
    old, rows = len(pixels), []
    for centre in (2 * np.arange(new) + 1) * old:
        weights = 2 * max(old, new) - np.abs((2 * np.arange(old) + 1) * new - centre)
        weights = weights[near := np.flatnonzero(weights > 0)]
        rows.append(np.tensordot(np.floor(WHOLE * weights / weights.sum() + 0.5), pixels[near], 1))
    return np.asarray(np.floor(np.stack(rows) / WHOLE + 0.5).clip(0, 255), np.float32)


def prepared(frames: np.ndarray, recipe: Preprocess, dtype: str) -> np.ndarray:
    """The model's input, from a batch of RGB frames and a settled recipe."""
    down, across = spans = framing.spans(recipe, *frames.shape[1:3])
    colours = (frames @ np.array(LUMA)[:, None] + (1 << 15)) >> 16 if recipe.channel_count == 1 else frames
    x = np.stack(
        [resized(one, down.resized, across.resized, recipe.interpolation, recipe.antialias) for one in colours]
    )
    margins = [(max(span.offset, 0), max(span.canvas - span.resized - span.offset, 0)) for span in spans]
    x = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=recipe.fill if recipe.letterbox else 0)
    top, left = max(-down.offset, 0), max(-across.offset, 0)
    x = x[:, top : top + down.canvas, left : left + across.canvas, :: -1 if recipe.channels == "bgr" else 1]
    x = (x * recipe.scale - np.array(recipe.mean)) / np.array(recipe.std) if "float" in dtype else x.round()
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2) if recipe.layout == "nchw" else x, dtype)
