"""Generated pictures. Noise turns grey when it shrinks, and no trained detector finds anything in it."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw

_GRAIN = 6  # grey levels, so that no two places tie


def picture(seed: int, height: int, width: int) -> np.ndarray:
    """A few coloured shapes on a smooth ground, uint8 RGB. One seed gives the same scene at every size."""
    rng = np.random.default_rng(seed)
    ground = Image.fromarray(rng.integers(60, 256, (2, 2, 3), np.uint8))
    pen = ImageDraw.Draw(image := ground.resize((width, height), Image.Resampling.BILINEAR))
    for _ in range(rng.integers(2, 7)):
        centre, radius = rng.uniform(0.1, 0.9, 2) * [width, height], rng.uniform(0.06, 0.25) * min(height, width)
        corners = int(rng.choice([3, 4, 8, 48]))
        angles = (np.arange(corners) + 0.5) * 2 * np.pi / corners
        for ring in (1, rng.uniform(0.7, 0.95)):
            points = centre + ring * radius * np.stack([np.cos(angles), np.sin(angles)], 1)
            pen.polygon(points.ravel().tolist(), fill=tuple(rng.choice([20, 130, 240], 3).tolist()))
    grain = rng.integers(-_GRAIN, _GRAIN, (height, width, 3), np.int16, endpoint=True)
    return np.asarray((np.asarray(image) + grain).clip(0, 255), np.uint8)
