"""The arithmetic of quantising a layer's weights, on arrays alone. Weights are [input channel, everything else]."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from enginesmith.compiler.precision.calibration import Statistics

_ALPHAS = (0.5, 0.75, 1.0)
_FLOORS = (0.1, 0.5, 0.9, 0.99)  # channels under this quantile of the ranges are given that range
_BLOCK = 256  # input channels whose errors are traded against each other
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


def compensated(weights: np.ndarray, rows: np.ndarray, top: int) -> np.ndarray:
    """Round weights that are in units of their step, and let later channels make up for each one's error (GPTQ)."""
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
            levels[channel] = np.clip(np.round(wanted), -top, top)
            errors[index] = wanted - levels[channel]
    return levels
