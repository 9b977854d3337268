"""`wrap.after`: from the model's outputs to boxes, classes, masks or embeddings."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.suppression import suppress
from enginesmith.compiler.steps.placement import Span
from enginesmith.config.steps import After, Detections, Embedding, Preprocess

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def make(g: Builder, step: After, read: list[Any], spans: Any, mask: Any, recipe: Preprocess | None) -> dict[str, Any]:
    if step.detections:
        return _detections(g, step.detections, read, *spans)
    x = g.cast(read[0], FLOAT)
    if step.embedding:
        return {"embedding": _embedding(g, step.embedding, x, mask)}
    if step.segments:
        return {"labels": _segments(g, x, bool(recipe and recipe.letterbox), *spans)}
    _, labels = g.TopK(x, [step.top_k], axis=1, outputs=2)
    return {"scores": g.GatherElements(g.Softmax(x, axis=1), labels, axis=1), "labels": labels}


def _detections(g: Builder, step: Detections, read: list[Any], down: Span, across: Span) -> dict[str, Any]:
    original, resized, offset, canvas = (g.cast(g.vector([x, y] * 2), FLOAT) for x, y in zip(across, down))
    boxes, scores, labels = _candidates(g, step, read, canvas)
    if step.decode != "torchvision":  # it changes no answer, and lets a speed pass leave those boxes uncomputed
        boxes = g.Where(g.Unsqueeze(g.Greater(scores, step.min_score), axes=[2]), boxes, 0)
    index, kept = suppress(g, boxes, scores, labels, step.min_score, step.iou, step.limit)
    boxes = (g.GatherND(boxes, g.Unsqueeze(index, axes=[2]), batch_dims=1) - offset) * (original / resized)
    return {
        "boxes": g.Where(g.Unsqueeze(kept, axes=[2]), g.clamp(boxes, 0, original), 0),
        "scores": g.Where(kept, g.GatherElements(scores, index, axis=1), 0),
        "labels": g.Where(kept, g.GatherElements(labels, index, axis=1), 0),
        "count": g.ReduceSum(g.cast(kept, INT64), axes=[1], keepdims=0),
    }


def _candidates(g: Builder, step: Detections, read: list[Any], canvas: Any) -> tuple[Any, Any, Any]:
    """Each one's corners, and the score and the number of its best class."""
    first, axis, factor = g.cast(read[0], FLOAT), 2, None
    if step.decode == "torchvision":  # it may have found nothing, so one candidate that scores 0 is added
        boxes, scores, labels = (g.Unsqueeze(x, axes=[0]) for x in read)
        return g.Pad(boxes, [0, 0, 0, 0, 1, 0]), g.Pad(scores, [0, 0, 0, 1]), g.Pad(labels, [0, 0, 0, 1])
    if step.is_users:
        boxes, by_class = read
    elif step.decode == "yolo":
        boxes, by_class, axis = (
            _corners(g, g.Transpose(g.slice(first, 1, 0, 4), perm=[0, 2, 1])),
            g.slice(first, 1, 4),
            1,
        )
    elif step.decode == "yolov5":
        boxes, by_class, factor = _corners(g, g.slice(first, 2, 0, 4)), g.slice(first, 2, 5), g.Gather(first, 4, axis=2)
    else:
        boxes = _corners(g, g.cast(read[1], FLOAT)) * canvas
        by_class = g.slice(g.Softmax(first, axis=2), 2, 0, -1) if step.decode == "detr" else first
    # What keeps the order of a candidate's classes waits until the best is chosen.
    scores, labels = (g.Squeeze(x, axes=[axis]) for x in g.TopK(by_class, [1], axis=axis, outputs=2))
    scores = g.Sigmoid(scores) if step.decode == "detr_sigmoid" else scores if factor is None else scores * factor
    return boxes, scores, labels


def _corners(g: Builder, centred: Any) -> Any:
    centre, half = g.slice(centred, 2, 0, 2), g.slice(centred, 2, 2, 4) * 0.5
    return g.Concat(centre - half, centre + half, axis=2)


def _segments(g: Builder, logits: Any, letterboxed: bool, down: Span, across: Span) -> Any:
    leading = g.sizes(logits)[:2]

    def resized(x: Any, *sides: Any) -> Any:
        return g.Resize(x, None, None, g.vector([*leading, *sides]), mode="linear")

    x = logits
    if letterboxed:
        starts, ends = [down.offset, across.offset], [span.offset + span.resized for span in (down, across)]
        x = g.Slice(resized(x, down.canvas, across.canvas), g.vector(starts), g.vector(ends), [2, 3])
    x = resized(x, down.original, across.original)
    if leading[1] == 1:
        return g.cast(g.Greater(g.Squeeze(x, axes=[1]), 0), INT64)
    return g.ArgMax(x, axis=1, keepdims=0)


def _embedding(g: Builder, step: Embedding, tokens: Any, mask: Any) -> Any:
    if step.pooling == "cls" or (mask is None and step.pooling == "last"):
        pooled = g.Gather(tokens, 0 if step.pooling == "cls" else -1, axis=1)
    elif mask is None:
        pooled = (g.ReduceMean if step.pooling == "mean" else g.ReduceMax)(tokens, axes=[1], keepdims=0)
    else:
        kept = g.Unsqueeze(g.cast(g.cast(mask, ir.DataType.BOOL), FLOAT), axes=[2])
        if step.pooling == "last":
            kept = kept * g.cast(g.Equal(g.CumSum(kept, 1, reverse=1), 1), FLOAT)
        count = g.ReduceSum(kept, axes=[1], keepdims=0)
        if step.pooling == "max":
            pooled = g.ReduceMax(g.Where(g.Greater(kept, 0), tokens, -1e9), axes=[1], keepdims=0) * g.Min(count, 1)
        else:
            pooled = g.ReduceSum(tokens * kept, axes=[1], keepdims=0) / g.Max(count, 1)
    return pooled / g.Max(g.ReduceL2(pooled, axes=[1]), 1e-12) if step.normalize else pooled
