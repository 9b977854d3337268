"""Non-maximum suppression with a result of a fixed size."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs.builder import Builder

_T = ir.DataType
_FLOAT = np.finfo(np.float32)
_SIDE = 16  # classes in one row of the grid on which they are moved apart


def suppress(
    g: Builder, boxes: Any, scores: Any, labels: Any, min_score: float, iou: float, limit: int
) -> tuple[Any, Any]:
    """The first `limit` results of torchvision's `batched_nms`, among the candidates that score above `min_score`.

    Takes float32 boxes [batch, n, 4] as x1, y1, x2, y2, and scores and labels [batch, n]. Gives positions
    [batch, limit], best first, and which of them were kept. The others are 0.
    """
    batch = g.size(scores, 0)
    passes = g.Greater(scores, min_score)
    if iou >= 1:
        ranked = g.Concat(g.Where(passes, scores, -np.inf), g.expand(g.constant(-np.inf), [batch, limit]), axis=1)
        best, index = g.TopK(ranked, [limit], axis=1, outputs=2)
        kept = g.Greater(best, min_score)
        return g.Where(kept, index, 0), kept
    # OpenVINO also suppresses at an overlap equal to the threshold, and torchvision does not.
    above = max(np.nextafter(np.float32(iou), np.float32(1)), _FLOAT.tiny)
    ranked = g.Unsqueeze(g.Where(passes, scores, -np.inf), axes=[1])
    chosen = g.NonMaxSuppression(_apart(g, boxes, labels, passes), ranked, [limit], [above], [min_score])
    # Its rows are image, class and position, one image after another. The row after them stands for "none".
    chosen = g.Concat(chosen, [[-1, 0, 0]], axis=0)
    owner, image = g.Gather(chosen, 0, axis=1), g.along(g.arange(batch), 0, 2)
    count = g.ReduceSum(g.cast(g.Equal(owner, image), _T.INT64), axes=[1])
    kept = g.Less(g.arange(limit), count)
    rows = g.Where(kept, g.Add(g.CumSum(count, 0, exclusive=1), g.arange(limit)), -1)
    return g.Gather(g.Gather(chosen, 2, axis=1), rows), kept


def _apart(g: Builder, boxes: Any, labels: Any, passes: Any) -> Any:
    """Each class gets a cell of a grid, which costs the coordinates fewer digits than a diagonal would."""
    corners = g.Where(g.Unsqueeze(passes, axes=[1]), g.Transpose(boxes, perm=[0, 2, 1]), 0)
    low, high = g.slice(corners, 1, 0, 2), g.slice(corners, 1, 2, 4)
    span = g.Mul(g.ReduceMax(g.Abs(corners), axes=[1, 2]), 2.5)
    label = g.Unsqueeze(g.cast(labels, _T.FLOAT), axes=[1])
    row = g.Floor(g.Mul(label, 1 / _SIDE))
    shift = g.Mul(g.Concat(g.Sub(label, g.Mul(row, _SIDE)), row, axis=1), span)
    # ONNX would turn an inverted box round. For torchvision it overlaps nothing, like one with no area.
    return g.Transpose(g.Concat(g.Add(low, shift), g.Add(g.Max(low, high), shift), axis=1), perm=[0, 2, 1])
