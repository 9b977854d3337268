"""Finds, in a widened model's graph, the scales that it was quantised with.

An activation's grid has left a Clip to its ends. A layer's weights still lie on theirs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.support.quantisation import output_axis
from enginesmith.core.records import Grid

# PyTorch's quantised forms of these give their result the scale of their input.
_KEEPING = ("Relu", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Reshape", "Flatten", "Transpose")
_KEEPING += ("Squeeze", "Unsqueeze", "Slice", "Resize", "Pad", "Clip", "Identity")  # type: ignore[assignment]
_NEAR = 5e-3  # of a step
_OVERSHOOT = 1.25  # a range from training is an average of extremes, which single values pass
_FIRST_LOOK = 64  # weights of each channel


def grid_of(value: ir.Value, grids: Sequence[Grid]) -> Grid | None:
    while node := nodes.made_by(value, *_KEEPING):
        low, high = (nodes.constant(nodes.operand(node, at)) if node.op_type == "Clip" else None for at in (1, 2))
        for grid in grids if low is not None and high is not None else ():
            starts = any(math.isclose(low, end, rel_tol=1e-6) for end in (grid.low, 0))  # type: ignore[arg-type]
            if starts and math.isclose(high, grid.high, rel_tol=1e-6):  # type: ignore[arg-type]
                return grid
        value = node.inputs[0]
    return None


def parameters(grid: Grid, symmetric: bool, largest: float = math.inf) -> tuple[np.ndarray, np.ndarray]:
    """With no zero point there are 128 steps on each side, so a grid that needs more takes every second one.

    A converted layer has 256 steps, although it may have been trained for 128. The `largest` value seen tells which.
    """
    below, above = round(-grid.low / grid.step), round(grid.high / grid.step)
    if symmetric:
        needed = min(max(below, above + 1), max(largest / grid.step / _OVERSHOOT, 1))
        return np.asarray(grid.step * math.ceil(needed / 128), np.float32), np.zeros((), np.int8)
    coarser = math.ceil((below + above) / 255)
    return np.asarray(grid.step * coarser, np.float32), np.asarray(below // coarser, np.uint8)


def weight_scales(layer: ir.Node) -> np.ndarray | None:
    """For each output channel the coarsest step that holds its weights exactly, if every channel has one."""
    weights = np.moveaxis(np.asarray(nodes.constant(layer.inputs[1])), output_axis(layer), 0)
    rows = weights.reshape(len(weights), -1)
    largest = np.abs(rows).max(1)
    scales, open_rows = np.ones_like(largest), np.flatnonzero(largest)
    for levels in range(1, 129):
        fitting = open_rows
        for width in (_FIRST_LOOK, rows.shape[1]):
            steps = rows[fitting, :width] * (levels / largest[fitting, None])
            fitting = fitting[(np.abs(steps - steps.round()) < _NEAR).all(1) & (steps < 127.5).all(1)]
        scales[fitting], open_rows = largest[fitting] / levels, np.setdiff1d(open_rows, fitting)
    return None if len(open_rows) else scales
