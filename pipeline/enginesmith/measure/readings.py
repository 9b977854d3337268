"""An engine's outputs for one sample as an answer: boxes, a mask or classes, in the photograph's own pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays
from enginesmith.measure.metrics import MeanAveragePrecision

Spans = Sequence[Sequence[int]]
"""Down and across: the photograph's side, that side resized, its offset in the engine's input, and the input's side."""

PLACED = ("detections", "segments")
"""The kinds of answer that lie somewhere in the photograph."""
_TOP = 5
_SURE, _FOR_MAP = 0.25, 0.05


class Found(NamedTuple):
    label: int
    name: str | None
    score: float
    """For a class of a mask, its share of the pixels."""
    box: list[float] | None = None

    def __str__(self) -> str:
        return f"{self.name or f'class {self.label}'} {self.score:.0%}"


@dataclass
class Answer:
    kind: str
    """detections, classes or segments."""
    found: list[Found] = field(default_factory=list)
    mask: np.ndarray | None = None
    """Below 0 where the engine did not look."""

    @property
    def shown(self) -> list[Found]:
        """An engine that is made for mAP keeps a hundred faint boxes, which would hide the photograph."""
        if self.kind != "detections" or not self.found or self.found[-1].score >= _FOR_MAP:
            return self.found
        return [one for one in self.found if one.score >= _SURE] or self.found[:1]

    def plain(self) -> dict[str, Any]:
        measure = "share" if self.kind == "segments" else "score"
        rows = ({"label": one.label, "name": one.name, measure: one.score, "box": one.box} for one in self.found)
        return {self.kind: [{key: x for key, x in row.items() if x or key != "box"} for row in rows]}


def kind_of(signature: Signature, classifies: bool) -> str | None:
    """What the outputs can be read as. `classifies` says that a first output of [samples, n] is known to be classes."""
    names, after = {spec.name for spec in signature.outputs}, signature.steps.after
    if names >= set(MeanAveragePrecision.reads):
        return "detections"
    if after == "segments" and "labels" in names:
        return "segments"
    if after == "top_k" and names >= {"scores", "labels"}:
        return "top_k"
    first = signature.outputs[0] if signature.outputs and classifies and not after else None
    return "logits" if first and len(first.shape) == 2 and "float" in first.dtype else None


def row_of(kind: str, outputs: Arrays, row: int) -> Arrays:
    """What `read` needs of a batch."""
    if kind == "logits":
        return {"logits": next(iter(outputs.values()))[row]}
    return {name: outputs[name][row] for name in MeanAveragePrecision.reads if name in outputs}


def read(kind: str, row: Arrays, names: Sequence[str] = (), spans: Spans = ()) -> Answer:
    """Without `spans`, places stay in the pixels of the engine's input."""

    def found(label: Any, score: Any, box: list[float] | None = None) -> Found:
        return Found(int(label), names[int(label)] if 0 <= label < len(names) else None, float(str(score)), box)

    if kind == "detections":
        boxes = row["boxes"][: max(row["count"].item(), 0)].astype(float)
        for first, (original, resized, offset, _) in zip((1, 0), spans):
            boxes[:, first::2] = ((boxes[:, first::2] - offset) * original / resized).clip(0, original)
        return Answer(kind, list(map(found, row["labels"], row["scores"], boxes.round(2).tolist())))
    if kind == "segments":
        mask = row["labels"]
        for axis, (original, resized, offset, canvas) in enumerate(spans):
            at = np.floor(((np.arange(original) + 0.5) * resized / original + offset) * mask.shape[axis] / canvas)
            seen = np.expand_dims((at >= 0) & (at < mask.shape[axis]), 1 - axis)
            mask = np.where(seen, mask.take(at.astype(int), axis, mode="clip"), -1)
        labels, counts = np.unique(mask[mask >= 0], return_counts=True)
        return Answer(kind, [found(labels[at], counts[at] / counts.sum()) for at in np.argsort(-counts)], mask)
    if kind == "top_k":
        return Answer("classes", list(map(found, row["labels"], row["scores"])))
    scores = row["logits"].astype(np.float32)
    if len(scores) == 1 or scores.min() < 0 or abs(scores.sum() - 1) > 0.01:  # it has no softmax of its own
        scores = np.exp(scores - np.logaddexp.reduce(scores if len(scores) > 1 else [scores[0], np.float32(0)]))
    return Answer("classes", [found(label, scores[label]) for label in np.argsort(-scores, kind="stable")[:_TOP]])


def disagreement(kind: str, got: Arrays, want: Arrays) -> float:
    """From 0 to 1: the share of the pixels, of the probability, or of the boxes weighed by score, that differs."""
    if kind == "segments":
        return float(np.mean(got["labels"] != want["labels"]))
    ours, theirs = read(kind, got).found, read(kind, want).found
    a, b = (np.array([one.score for one in side]) for side in (ours, theirs))
    shared = np.minimum.outer(a, b) * np.equal.outer(*([one.label for one in side] for side in (ours, theirs)))
    if kind == "detections":
        shared = shared * _overlaps(*(np.array([one.box for one in side]).reshape(-1, 4) for side in (ours, theirs)))
    total = a.sum() + b.sum()
    lost = total - shared.max(0, initial=0).sum() - shared.max(1, initial=0).sum()
    return float(np.clip(np.nan_to_num(lost / max(total, 1), nan=1), 0, 1))


def _overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a[:, None], b[None]
    both = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    either = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - both
    return np.where((a == b).all(-1), 1, both / np.maximum(either, 1e-9))
