"""Lines up an engine's boxes, classes or masks with the reference's, so that a close call is a small error.

Beside its answers, the reference keeps `CANDIDATES`: what they were chosen from. That tells a neighbour which rounding
has preferred from a box that is simply wrong.
"""

from __future__ import annotations

import numpy as np

from enginesmith.config.steps import FRAME, side_axes
from enginesmith.core.records import Signature, Steps
from enginesmith.core.samples import Arrays
from enginesmith.measure.parity import malformed

CANDIDATES = "wrap.candidates"
MEANING = {"count": "a box is missing, or is one too many", "labels": "a label is not among the best"}
_NEAR = 0.2  # of IoU; further from the threshold, an overlap is no close call


def visible(outputs: Arrays) -> Arrays:
    return {name: x for name, x in outputs.items() if name != CANDIDATES}


def disorder(steps: Steps, got: Arrays, want: Arrays) -> str | None:
    """What no rounding explains."""
    for name, x in visible(want).items():
        if problem := malformed(name, got, x):
            return problem
    if steps.after == "segments":
        return None
    labels, scores = got["labels"], got["scores"]
    if labels.min() < 0 or labels.max() >= (steps.classes or np.inf):
        return "output 'labels' names a class that the model does not have"
    if (np.diff(scores) > 1e-6).any():
        return "output 'scores' is not best first"
    if steps.after == "top_k":
        return None if np.diff(np.sort(labels)).all() else "output 'labels' names a class twice"
    after = np.arange(scores.shape[1]) >= got["count"][:, None]
    if not np.array_equal((~after).sum(1), got["count"]) or (scores[~after] < (steps.min_score or 0) - 1e-6).any():
        return "output 'count' is not the number of rows that score above min_score"
    return next(
        (f"output '{n}' is not zero after `count`" for n in ("boxes", "scores", "labels") if got[n][after].any()), None
    )


def aligned(signature: Signature, inputs: Arrays, got: Arrays, want: Arrays) -> tuple[Arrays, Arrays]:
    """The engine's and the reference's side, value for value. Labels and counts become the scores that decide them."""
    steps, known = signature.steps, want[CANDIDATES]
    if steps.after == "segments":
        return {"labels": np.where(known, want["labels"], got["labels"])}, visible(want)
    if steps.after == "top_k":
        logits = known - np.median(known, axis=1, keepdims=True)
        ours, theirs = (
            side | {"labels": np.take_along_axis(logits, side["labels"], 1)} for side in (got, visible(want))
        )
        return ours, theirs
    image = next(spec for spec in signature.inputs if spec.name == FRAME or len(spec.shape) == 4)
    height, width = (inputs[image.name].shape[axis] for axis in side_axes(image.shape))
    pairs = []
    for row, count in enumerate(got["count"]):
        found = np.column_stack([got[name][row, :count] for name in ("boxes", "scores", "labels")]).astype(float)
        full = count == got["scores"].shape[1]
        pairs.append(_image(steps, found, known[row].astype(float), want["count"][row], full, [width, height] * 2))
    joined = {name: np.concatenate([one[name] for one in pairs], 1) for name in pairs[0]}
    return {name: x[0] for name, x in joined.items()}, {name: x[1] for name, x in joined.items()}


def _image(steps: Steps, found: np.ndarray, known: np.ndarray, count: int, full: bool, ends: list[int]) -> Arrays:
    """For each output, the engine's values over the reference's.

    Rows hold a box, its score and its label. `known` adds the runner-up's score, and starts with the `count` answers.
    """
    least, top = steps.min_score or 0, known[:, 4].max(initial=1e-9)
    known = np.concatenate([known, np.zeros((max(len(found) - len(known), 0), 7))])
    clipped, lead = known[:, :4].clip(0, ends), known[:, 4] - known[:, 6]
    free, match = np.ones(len(known), bool), np.zeros(len(found), int)
    for index, row in enumerate(found):
        apart = np.abs(clipped - row[:4]).max(1) * top / max(ends) + np.abs(known[:, 4] - row[4])
        apart += lead / 10 * (known[:, 5] != row[5])  # so that a wrong label is not taken for a wrong place
        match[index] = np.where(free, apart, np.inf).argmin()
        free[match[index]] = False
    twins, lost = known[match], np.flatnonzero(free[:count])
    # How far a score would have had to move, for each answer to go and for each box of the engine's to stay.
    to_go = known[lost, 4] - (found[-1, 4] if full else least)
    to_stay = np.zeros(len(found))
    if (iou := steps.iou or 0) < 1 and len(found):

        def shift(gap: np.ndarray, boxes: np.ndarray) -> np.ndarray:
            """A change of IoU, as the least move of these boxes' sides that makes it, on the scale of scores."""
            side = np.maximum(boxes[:, 2:4] - boxes[:, :2], 1).min(1, keepdims=True)
            return np.where(gap < min(_NEAR, iou / 2), np.maximum(gap, 0) * side / 4 * top / max(ends), np.inf)

        gone = known[lost]
        overlap = np.maximum(_iou(gone, twins), _iou(clipped[lost], found))
        relabelled = lead[lost, None] * (gone[:, 5:6] != found[:, 5])
        beaten = np.maximum.reduce([gone[:, 4:5] - twins[:, 4], shift(iou - overlap, gone), relabelled])
        to_go = np.minimum(to_go, beaten.min(1))
        overlap = np.minimum(_iou(twins, twins), _iou(found, found))
        rivals = np.tri(len(found), k=-1, dtype=bool) & (found[:, 5:6] == found[:, 5]) & (overlap > iou)
        to_stay = np.minimum(found[:, 4] - least, (np.where(rivals, shift(overlap - iou, twins), 0)).max(1))
    scores = np.concatenate([twins[:, 4], known[lost, 4]])
    return {
        "boxes": np.stack([found[:, :4].ravel(), clipped[match].ravel()]),
        "scores": np.stack([found[:, 4], twins[:, 4]]),
        "labels": np.stack([twins[:, 4] - lead[match] * (twins[:, 5] != found[:, 5]), twins[:, 4]]),
        "count": np.stack([scores - np.maximum(np.concatenate([to_stay, to_go]), 0), scores]),
    }


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.asarray(np.maximum(high - low, 0).prod(-1))

    shared = area(np.maximum(a[:, None, :2], b[:, :2]), np.minimum(a[:, None, 2:4], b[:, 2:4]))
    return np.asarray(
        shared / np.maximum(area(a[:, None, :2], a[:, None, 2:4]) + area(b[:, :2], b[:, 2:4]) - shared, 1e-12)
    )
