"""The built-in steps after a model, on the host. Each also leaves what a comparison needs to judge a close call."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from enginesmith.config.steps import After, Detections, Embedding
from enginesmith.core.errors import ConfigError
from enginesmith.core.samples import Arrays
from enginesmith.frontend.wrap import candidates
from enginesmith.frontend.wrap.framing import Span
from enginesmith.measure.answers import CANDIDATES
from enginesmith.measure.parity import TIE

_FEWEST_CANDIDATES, _MOST_CANDIDATES = 300, 10_000
_SHAPES = {
    "top_k": (2, "[batch, classes]"),
    "segments": (4, "[batch, classes, height, width]"),
    "embedding": (3, "[batch, tokens, features]"),
}


def reads(step: After, outputs: Arrays) -> list[str]:
    """The model's outputs that the step takes."""
    if step.detections:
        return candidates.reads(step.detections, outputs)
    rank = _SHAPES[step.kind][0]
    names = [name for name, x in outputs.items() if x.ndim == rank and x.dtype.kind == "f"][:1]
    if not names or (step.top_k and step.top_k > outputs[names[0]].shape[1]):
        _misfit(step, outputs)
    return names


def _misfit(step: After, outputs: Arrays) -> NoReturn:
    found = ", ".join(f"{name} {list(x.shape)}" for name, x in list(outputs.items())[:4])
    least = f" with at least {step.top_k} classes" if step.top_k else ""
    raise ConfigError(
        f"wrap.after.{step.kind} takes an output of {_SHAPES[step.kind][1]}{least}, and the model gives {found}; "
        "pick one with `outputs`, or give wrap.after a file.py:function"
    )


def detections(step: Detections, outputs: Arrays, down: Span, across: Span) -> Arrays:
    import torch
    from torchvision.ops import batched_nms

    boxes, by_class = candidates.decoded(step, outputs, down.canvas, across.canvas)
    scores, labels, spans = by_class.max(-1), by_class.argmax(-1), [across, down] * 2
    runner_up = np.partition(by_class, -2, -1)[..., -2] if by_class.shape[-1] > 1 else np.zeros_like(scores)
    placed = (boxes - [span.offset for span in spans]) * [span.original / span.resized for span in spans]
    table = np.concatenate([placed, np.stack([scores, labels, runner_up], -1)], -1).astype(np.float32)
    rows, counts, orders = np.zeros((len(table), step.limit, 7), np.float32), [], []
    for image, own in enumerate(table):
        order = np.argsort(-scores[image], kind="stable")
        kept = order[scores[image, order] > np.float32(step.min_score)]
        if step.iou < 1:
            parts = boxes[image, kept].astype(float), -np.arange(len(kept), dtype=float), labels[image, kept]
            kept = kept[batched_nms(*map(torch.from_numpy, parts), step.iou).numpy()]
        rows[image, : len(kept)] = own[kept := kept[: step.limit]]
        counts.append(len(kept))
        orders.append(np.concatenate([kept, order[~np.isin(order, kept)]]))
    cut = np.maximum(rows[:, -1:, 4], step.min_score) / 4
    near = int(np.clip((scores > cut).sum(1).max(), max(_FEWEST_CANDIDATES, step.limit), _MOST_CANDIDATES))
    return {
        "boxes": rows[..., :4].clip(0, np.array([span.original for span in spans], np.float32)),
        "scores": rows[..., 4].copy(),
        "labels": rows[..., 5].astype(np.int64),
        "count": np.array(counts, np.int64),
        CANDIDATES: np.stack([own[order[:near]] for own, order in zip(table, orders)]),
    }


def top_k(count: int, logits: np.ndarray) -> Arrays:
    labels = np.argsort(-logits, kind="stable")[:, :count]
    scores = np.take_along_axis(candidates.softmax(logits), labels, 1)
    return {"scores": scores, "labels": labels, CANDIDATES: logits.astype(np.float32)}


def segments(logits: np.ndarray, down: Span, across: Span) -> Arrays:
    import torch

    def resized(x: torch.Tensor, height: int, width: int) -> torch.Tensor:
        return torch.nn.functional.interpolate(x, (height, width), mode="bilinear")

    labels, tied = [], []
    for one in torch.from_numpy(logits.astype(np.float32)).split(1):
        one = torch.cat([torch.zeros_like(one), one], 1) if one.shape[1] == 1 else one
        if (down.resized, across.resized) != (down.canvas, across.canvas):
            one = resized(one, down.canvas, across.canvas).narrow(2, down.offset, down.resized)
            one = one.narrow(3, across.offset, across.resized)
        best, label = (one := resized(one, down.original, across.original)).max(1, keepdim=True)
        tie = TIE * float(one.max() - one.min())
        labels.append(label[:, 0])
        tied.append(one.scatter_(1, label, -torch.inf).amax(1) >= best[:, 0] - tie)
    return {"labels": torch.cat(labels).numpy(), CANDIDATES: torch.cat(tied).numpy()}


def embedding(step: Embedding, tokens: np.ndarray, mask: np.ndarray | None) -> Arrays:
    """As sentence-transformers pools, so a text with no token has the mean 0."""
    if mask is not None and mask.shape != tokens.shape[:2]:
        raise ConfigError(
            f"wrap.after.embedding: the mask has the shape {list(mask.shape)}, and the tokens {list(tokens.shape)}"
        )
    kept = (np.ones(tokens.shape[:2], bool) if mask is None else mask != 0)[..., None]
    if step.pooling == "cls":
        pooled = tokens[:, 0]
    elif step.pooling == "mean":
        pooled = (tokens * kept).sum(1, dtype=float) / np.maximum(kept.sum(1), 1)
    elif step.pooling == "max":
        pooled = np.where(kept, tokens, -1e9).max(1) * kept.any(1)
    else:
        pooled = (tokens * kept)[np.arange(len(tokens)), -1 - kept[:, ::-1, 0].argmax(1)]
    if step.normalize:
        pooled = pooled / np.maximum(np.linalg.norm(pooled, axis=-1, keepdims=True), 1e-12)
    return {"embedding": pooled.astype(np.float32)}
