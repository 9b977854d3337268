"""The precisions, and all that the rest of the code may know of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Precision:
    name: str
    measure: Literal["largest difference over largest value", "relative L2"]
    limit: float
    exact: bool = False
    """Nothing is rounded on purpose, so integer outputs must be equal."""
    calibrated: bool = False
    """Its ranges come from the user's data, so only inputs like those can judge it."""
    fitted: bool = False
    """It needs no calibration data, but where there is some it is fitted to that, and counts as calibrated."""
    metric_may_decide: bool = False
    """For the outputs that a task metric reads, `max_drop` takes the place of the limit."""
    format: int = 1
    """Of the oldest report that can hold it."""


FP32 = Precision("fp32", "largest difference over largest value", 1e-3, exact=True)
FP16 = Precision("fp16", "largest difference over largest value", 2e-2)
BF16 = Precision("bf16", "relative L2", 0.05, metric_may_decide=True, format=2)
FP8 = Precision("fp8", "relative L2", 0.15, calibrated=True, metric_may_decide=True, format=2)
INT8 = Precision("int8", "relative L2", 0.15, calibrated=True, metric_may_decide=True)
INT4 = Precision("int4", "relative L2", 0.15, fitted=True, metric_may_decide=True, format=2)
PRECISIONS = {one.name: one for one in (FP32, FP16, BF16, FP8, INT8, INT4)}
