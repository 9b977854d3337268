"""The arithmetic of quantising a layer's weights, on arrays alone. Weights are [input channel, everything else]."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from enginesmith.compiler.precision.calibration import Statistics

_ALPHAS = (0.5, 0.75, 1.0)
_FLOORS = (0.1, 0.5, 0.9, 0.99)  # channels under this quantile of the ranges are given that range
_CLIPPINGS = (1.0, 0.93, 0.86, 0.79, 0.72)  # of a block's range
_BLOCK = 256  # input channels whose errors are traded against each other
STRETCHES = np.linspace(1, 1.3, 48)[:, None]  # of a small filter's least scale
_ALIKE = 0.8  # the correlation of neighbouring pixels
_DAMPING = 0.03  # of the mean variance; it keeps a draw of rows from being fitted too closely


def smoothing_factors(weights: np.ndarray, inputs: Sequence[Statistics], top: int, symmetric: bool) -> np.ndarray:
    """SmoothQuant's divisor for each input channel, at the strength that adds the least error to the layer's result.

    A late channel may fire for one class alone, so a range that is fitted to each channel clips it on other data. That
    cost is estimated by fitting to half of the samples and looking at the extremes of the other half.
    """
    low, high = np.min([one.low for one in inputs], 0), np.max([one.high for one in inputs], 0)
    peaks, rows, sizes = np.max([one.peaks for one in inputs], 0), inputs[0].rows, np.abs(weights)
    largest, gains, spread = np.maximum(sizes.max(1), 1e-5), np.square(weights).sum(1), np.square(rows - rows.mean(0))

    def factors(reach: np.ndarray, alpha: float | None, floor: float) -> np.ndarray:
        if alpha is None:
            return np.ones(len(reach), np.float32)
        factor = np.maximum(reach, max(np.quantile(reach, floor), 1e-5)) ** alpha / largest ** (1 - alpha)
        return np.asarray(np.clip(factor / np.median(factor), 1 / 64, 1024), np.float32)

    def error(strength: tuple[float | None, float]) -> float:
        factor, clipped = factors(peaks.max(0), *strength), 0.0
        span = 2 * (peaks / factor).max() if symmetric else (high / factor).max() - min((low / factor).min(), 0)
        steps = (sizes * factor[:, None]).max(0) / top
        # The median row, because a few tokens can be a hundred times the rest.
        rounded = ((span / 255) ** 2 * (gains @ factor**2) + np.median(spread @ factor**-2) * (steps @ steps)) / 12
        for fitted, unseen in itertools.permutations(peaks):
            limits = (trial := factors(fitted, *strength)) * (fitted / trial).max()
            clipped += gains @ np.square(np.maximum(unseen - limits, 0))
        return float(rounded + clipped / inputs[0].samples)

    return factors(peaks.max(0), *min([(None, 0.0), *itertools.product(_ALPHAS, _FLOORS)], key=error))


def nearest(values: np.ndarray, top: int, floating: bool = False) -> np.ndarray:
    """The closest whole number, or FP8 value, up to `top` in size."""
    if floating:
        return np.clip(values, -top, top).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return np.asarray(np.clip(np.round(values), -top, top))


def fitted_scales(filters: np.ndarray, options: np.ndarray) -> np.ndarray:
    """For each of [filter, tap], the best of [option, filter]. So few weights lie close to some grid by chance."""

    def error(scales: np.ndarray) -> np.ndarray:
        off = np.round(filters / scales[:, None]) * scales[:, None] - filters
        return np.asarray(_ALIKE * np.square(off.sum(1)) + (1 - _ALIKE) * np.square(off).sum(1))

    return np.asarray(options[np.argmin(list(map(error, options)), 0), np.arange(len(filters))])


def _nearest_int4(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(np.round(values), -8, 7))


def in_blocks(weights: np.ndarray, size: int, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Levels from -8 to 7, and for each block the positive FP16 scale that leaves the least error in the result."""
    blocks = weights.reshape(-1, size, weights.shape[1])
    heed = np.ones(len(weights), np.float32) if rows is None else np.square(rows).mean(0)
    heed = (heed + _DAMPING * heed.mean() + 1e-30).reshape(-1, 1, size)
    whole = np.maximum(blocks.max(1, keepdims=True) / 7, blocks.min(1, keepdims=True) / -8)
    options = [np.clip(whole * share, 2.0**-24, 6e4).astype(np.float16).astype(np.float32) for share in _CLIPPINGS]
    errors = [heed @ np.square(_nearest_int4(blocks / one) * one - blocks) for one in options]
    scales = np.choose(np.argmin(errors, 0), options)[:, 0]

    def rounded(values: np.ndarray, channel: int) -> np.ndarray:
        return np.asarray(_nearest_int4(values / scales[channel // size]) * scales[channel // size])

    fitted = weights if rows is None else _compensated(weights, rows, rounded)
    return _nearest_int4(fitted / scales.repeat(size, 0)).astype(np.int8), scales


def compensated(weights: np.ndarray, rows: np.ndarray, top: int, floating: bool = False) -> np.ndarray:
    """For weights that are in units of their step."""
    return _compensated(weights, rows, lambda values, _: nearest(values, top, floating))


def _compensated(weights: np.ndarray, rows: np.ndarray, rounded: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
    """Round one channel after another, and let the later ones make up for each one's error (GPTQ)."""
    levels, centred = np.empty_like(weights), (rows - rows.mean(0)).astype(np.float64)
    order = np.argsort(-np.square(centred).sum(0), kind="stable")  # the channels that matter most get the most help
    count = -(-len(order) // _BLOCK)
    for block in (order[start::count] for start in range(count)):
        covariance = centred[:, block].T @ centred[:, block]
        covariance += np.eye(len(block)) * (_DAMPING * covariance.diagonal().mean() or 1)
        upper = np.linalg.cholesky(np.linalg.inv(covariance)).T
        carry = np.ascontiguousarray((upper / upper.diagonal()[:, None]).T, np.float32)
        errors = np.empty((len(block), weights.shape[1]), np.float32)
        for index, channel in enumerate(block):
            wanted = weights[channel] - carry[index, :index] @ errors[:index]
            levels[channel] = rounded(wanted, channel)
            errors[index] = wanted - levels[channel]
    return levels
