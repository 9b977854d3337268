"""The geometry of small charts. The templates draw them as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT, LEFT, BOTTOM, EDGE = 520, 280, 58, 42, 14
COLOURS = ("#1f6feb", "#d1690c", "#1a7f37", "#8250df", "#cf222e", "#0e8a9a", "#9a6700", "#57606a")


@dataclass
class Chart:
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[tuple[str, str, list[tuple[float, float]]]]
    """Name, colour and points, in pixels."""


def _ticks(values: Sequence[float], close: bool = False) -> list[float]:
    """Round numbers that span the values, and either zero or, if `close`, 1% on each side."""
    low, high = min(values), max(values)
    low, high = (low - abs(low) / 100, high + abs(high) / 100) if close else (min(low, 0), max(high, 0))
    high = high if high > low else low + 1
    rough = (high - low) / 4
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def chart(
    series: Mapping[str, Sequence[tuple[float, float]]], x_label: str, y_label: str, close: bool = False
) -> Chart | None:
    """`close` suits scores, of which one point would not show on an axis from zero."""
    series = {name: points for name, points in series.items() if points}
    if not series:
        return None
    every = [point for points in series.values() for point in points]
    xs, ys = _ticks([x for x, _ in every]), _ticks([y for _, y in every], close)

    def across(x: float) -> float:
        return round(LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (WIDTH - LEFT - EDGE), 1)

    def up(y: float) -> float:
        return round(HEIGHT - BOTTOM - (y - ys[0]) / (ys[-1] - ys[0]) * (HEIGHT - BOTTOM - EDGE), 1)

    drawn = [
        (name, COLOURS[index % len(COLOURS)], [(across(x), up(y)) for x, y in points])
        for index, (name, points) in enumerate(series.items())
    ]
    return Chart(x_label, y_label, [(across(x), f"{x:g}") for x in xs], [(up(y), f"{y:g}") for y in ys], drawn)
