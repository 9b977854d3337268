"""From a detector's outputs to boxes and class scores, on the host. This is where a wrong `decode` is noticed."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from enginesmith.config.steps import Detections
from enginesmith.core.errors import ConfigError
from enginesmith.core.samples import Arrays

_LAYOUTS = {
    "yolo": "a first output of [batch, 4 + classes, n]",
    "yolov5": "a first output of [batch, n, 5 + classes]",
    "detr": "`logits` of [batch, n, classes + 1] and `pred_boxes` of [batch, n, 4]",
    "detr_sigmoid": "`logits` of [batch, n, classes] and `pred_boxes` of [batch, n, 4]",
    "torchvision": "`0.boxes`, `0.scores` and `0.labels`, for a batch of 1",
}


def reads(step: Detections, outputs: Arrays) -> list[str]:
    """The model's outputs that the decoder takes."""
    if step.is_users:
        return ["boxes", "scores"]
    names = list(outputs)[:1]
    if step.decode == "torchvision":
        names = ["0.boxes", "0.scores", "0.labels"]
        fits = set(names) <= outputs.keys() and "1.boxes" not in outputs
    elif step.decode.startswith("detr"):
        names = ["logits", "pred_boxes"] if {"logits", "pred_boxes"} <= outputs.keys() else list(outputs)[:2]
        fits = len(names) == 2 and outputs[names[1]].shape == (*outputs[names[0]].shape[:2], 4)
        fits = fits and outputs[names[0]].ndim == 3
    else:
        shape = outputs[names[0]].shape
        fits = len(shape) == 3 and (shape[1] > 4 if step.decode == "yolo" else shape[2] > 5)
    if not fits:
        _misfit(step, outputs, "")
    return names


def decoded(step: Detections, outputs: Arrays, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Corners in the pixels of the model's input, [batch, n, 4], and scores, [batch, n, classes]."""
    first, *rest = (outputs[name] for name in reads(step, outputs))
    if step.is_users:
        boxes, scores = first, rest[0]
        _check_corners(boxes, min(height, width))
    elif step.decode == "torchvision":
        boxes, scores = (
            first[None],
            (rest[0][:, None] * (rest[1][:, None] == np.arange(rest[1].max(initial=0) + 1)))[None],
        )
    elif step.decode == "yolo":
        boxes, scores = _corners(first[:, :4].swapaxes(1, 2)), first[:, 4:].swapaxes(1, 2)
    elif step.decode == "yolov5":
        boxes, scores = _corners(first[..., :4]), first[..., 5:] * first[..., 4:5]
    else:
        boxes = _corners(rest[0]) * np.array([width, height] * 2, np.float32)
        scores = softmax(first)[..., :-1] if step.decode == "detr" else (1 + np.tanh(first / 2)) / 2
    if (low := scores.min(initial=0)) < -1e-4 or scores.max(initial=1) > 1 + 1e-4:
        cause = f"scores that run from {low:.3g} to {scores.max():.3g}, not from 0 to 1"
        if step.is_users:
            raise ConfigError(f"wrap.after.detections.decode returns {cause}; apply the sigmoid or softmax in it")
        _misfit(step, outputs, f", which it reads as {cause}")
    return boxes.astype(np.float32), scores.astype(np.float32)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=float)
    return np.asarray(powers / powers.sum(-1, keepdims=True), np.float32)


def _corners(centred: np.ndarray) -> np.ndarray:
    centre, half = centred[..., :2], centred[..., 2:] / 2
    return np.concatenate([centre - half, centre + half], -1)


def _check_corners(boxes: np.ndarray, side: int) -> None:
    wanted = "wrap.after.detections.decode must return x1, y1, x2, y2 in the pixels of the model's input"
    if len(flat := boxes.reshape(-1, 4)) >= 8 and (flat[:, 2:] < flat[:, :2]).any(1).mean() > 0.5:
        raise ConfigError(f"{wanted}. Most of its boxes end before they start; are they centres and sizes?")
    if len(flat) >= 8 and side >= 32 and 0 < np.abs(flat).max() <= 2:
        raise ConfigError(f"{wanted}. Its boxes lie within 2 pixels; multiply them by the input's width and height")


def _misfit(step: Detections, outputs: Arrays, cause: str) -> NoReturn:
    found = ", ".join(f"{name} {list(x.shape)}" for name, x in list(outputs.items())[:4])
    raise ConfigError(
        f"wrap.after.detections.decode: {step.decode} takes {_LAYOUTS[step.decode]}. The model gives {found}{cause}. "
        "Choose another decoder, pick the outputs with `outputs`, or write a file.py:function"
    )
