"""How far rounding alone moves the model's answers on one sample of the user's data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from enginesmith.core.records import Signature
from enginesmith.core.samples import Sample
from enginesmith.measure.answers import CANDIDATES
from enginesmith.measure.comparison import NOISE_MARGIN, movement, steadiness
from enginesmith.measure.parity import untied
from enginesmith.measure.parts import ROUNDING


def noise_of(subject: Any, signature: Signature, sample: Sample) -> dict[str, float]:
    """For the outputs whose limit it widens."""
    rng, inputs = np.random.default_rng(0), dict(sample.inputs)
    for name, x in sample.inputs.items():
        if x.dtype in (np.float32, np.float64):
            inputs[name] = np.asarray(x * (1 + ROUNDING * rng.standard_normal(x.shape)), x.dtype)
    moved = movement(signature, sample, untied(subject.shaken(inputs), sample.outputs))
    floats = (name for name in moved if CANDIDATES in sample.outputs or sample.outputs[name].dtype.kind == "f")
    return {name: moved[name] for name in floats if moved[name] < math.inf and steadiness(moved[name]) < NOISE_MARGIN}
