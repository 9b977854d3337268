"""A step of its own for each channel of a convolution's input, where the runtime rounds that way about as quickly.

The convolution reads the integers as if they had one step, and its weights make up for each channel's factor.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from enginesmith.backends import Grids
from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.precision import equalising, sharing, weights
from enginesmith.compiler.precision.calibration import Statistics

_BELOW_ZERO = (0.004, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)  # shares of the levels
_FINEST = 1 / 64  # of the largest step, since a channel that was silent in calibration may yet fire
_MOST_ROOM = 4


def is_depthwise(node: ir.Node) -> bool:
    """With one filter for each channel."""
    filters, depth, *_ = node.inputs[1].shape
    return bool(node.op_type == "Conv" and nodes.attribute(node, "group", 1) == filters > 1 and depth == 1)


def readers(convolutions: Collection[ir.Node], every: bool) -> dict[ir.Value, list[ir.Node]]:
    """The images that get such steps: those that only depthwise layers read, or `every` one that can."""
    found: dict[ir.Value, list[ir.Node]] = {}
    for node in convolutions:
        found.setdefault(node.inputs[0], []).append(node)

    def suits(value: ir.Value, group: list[ir.Node]) -> bool:
        # OpenVINO gets an image of one pixel wrong, and a pair that is repeated before a picker has a single step.
        plain = set((nodes.sizes(value) or [])[2:]) != {1} and not sharing.first_picker(value)
        return plain and all(is_depthwise(one) or (every and nodes.attribute(one, "group", 1) == 1) for one in group)

    return {value: group for value, group in found.items() if suits(value, group)}


def factors(group: list[ir.Node], seen: Statistics, form: Grids) -> np.ndarray:
    """Each filter of a depthwise layer has a scale of its own, so there every channel can fill the levels for free."""
    joined = np.hstack([equalising.by_input_channel(node) for node in group])
    if not all(map(is_depthwise, group)):
        return weights.smoothing_factors(joined, [seen], form.top, form.symmetric)
    # A channel whose peak differs between the halves of the samples will grow again on others.
    high = seen.high * np.clip(seen.peaks.max(0) / np.maximum(seen.peaks.min(0), 1e-9), 1, _MOST_ROOM)
    spans = (np.maximum(high / (1 - share), -seen.low / share) for share in _BELOW_ZERO)
    floored, gains = (np.maximum(span, max(span.max() * _FINEST, 1e-5)) for span in spans), np.square(joined).sum(1)
    best = min(floored, key=lambda span: gains @ span**2)
    return np.asarray(best / best.max(), np.float32)
