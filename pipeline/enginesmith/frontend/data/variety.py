"""Whether calibration samples differ enough to show the ranges that real ones will have."""

from __future__ import annotations

import numpy as np

_ALIKE, _FLAT = 0.05, 0.01
_ENOUGH_KINDS = 4


class Variety:
    def __init__(self) -> None:
        self.count = self.flat = 0
        self.kinds: list[list[np.ndarray]] = []

    def add(self, sample: list[np.ndarray], blank: bool) -> None:
        self.count += 1
        self.flat += blank or all(map(_is_flat, sample))
        if len(self.kinds) < _ENOUGH_KINDS and not any(all(map(_alike, sample, kind)) for kind in self.kinds):
            self.kinds.append(sample)

    def warnings(self) -> list[str]:
        kinds = len(self.kinds)
        if 2 * self.flat > self.count:
            fault = f"{self.flat} of its {self.count} samples are flat or blank"
        elif kinds == 1 or (kinds < _ENOUGH_KINDS and 10 * kinds <= self.count):
            fault = f"its {self.count} samples are copies or near copies of {kinds}"
        else:
            return []
        return [f"the calibration data hardly varies: {fault}. Check the files and data.preprocess, or give real ones"]


def _is_flat(array: np.ndarray) -> bool:
    values = array.astype(np.float64)
    return values.size >= 16 and bool(np.ptp(values) <= _FLAT * np.abs(values).max())


def _alike(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or (one.dtype.kind != "f" and one.dtype != np.uint8):
        return np.array_equal(one, other)  # ids that are close in number are not close in meaning
    values = one.astype(np.float64)
    return bool(np.linalg.norm(values - other) <= _ALIKE * np.linalg.norm(values))
