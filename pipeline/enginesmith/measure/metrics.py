"""Metrics that are no mean over samples: they gather a whole set, and are taken once."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from enginesmith.core import host
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.samples import Arrays

EVALUATOR = "pycocotools"


class Tally(Protocol):
    reads: tuple[str, ...]
    """The outputs."""

    def add(self, outputs: Arrays, labels: np.ndarray) -> None:
        """A batch, which may have more rows than labels."""

    def value(self, kept: np.ndarray) -> float:
        """Over the samples that this mask keeps. NaN where they have no label."""

    def floor(self) -> float:
        """A score up to this shows no skill."""


class MeanAveragePrecision:
    """COCO's, for boxes. A label is a row of x1, y1, x2, y2, class and crowd, and a class below 0 is padding."""

    reads: tuple[str, ...] = ("boxes", "scores", "labels", "count")

    def __init__(self, only_iou: float | None = None) -> None:
        self._only_iou = only_iou
        self._truth: list[np.ndarray] = []
        self._found: list[np.ndarray] = []  # the same rows, with the score in the last column
        self._matched: Any = None

    def add(self, outputs: Arrays, labels: np.ndarray) -> None:
        for truth, boxes, scores, classes, count in zip(labels, *(outputs[name] for name in self.reads)):
            rows = np.column_stack([boxes.astype(float), classes, scores])[: max(count.item(), 0)]
            self._truth.append(truth[truth[:, 4] >= 0])
            self._found.append(rows[np.isfinite(rows).all(1)])
        self._matched = None

    def value(self, kept: np.ndarray) -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation, matches = self._matched = self._matched or self._match()
            evaluation.evalImgs = [one if one and kept[one["image_id"]] else None for one in matches]
            evaluation.accumulate()
        precision = evaluation.eval["precision"]
        return float(precision[precision > -1].mean()) if (precision > -1).any() else np.nan

    def floor(self) -> float:
        return 0.03

    def of_any_class(self) -> float:
        """At an IoU of 0.5, if all classes were one: whether the boxes at least are in the right places."""
        merged = MeanAveragePrecision(0.5)
        merged._truth, merged._found = ([x * (1, 1, 1, 1, 0, 1) for x in side] for side in (self._truth, self._found))
        return merged.value(np.ones(len(self._truth), bool))

    def _match(self) -> tuple[Any, list[Any]]:
        if not has_evaluator():
            raise EnginesmithError(f"mAP needs {EVALUATOR}: {host.install_command(EVALUATOR)}")
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        def indexed(side: list[np.ndarray], last: str) -> Any:
            rows = ((image, row) for image, found in enumerate(side) for row in found.tolist())
            coco = COCO()
            coco.dataset["images"] = [{"id": image} for image in range(len(side))]
            coco.dataset["categories"] = [{"id": int(one)} for one in np.unique(np.concatenate(self._truth)[:, 4])]
            coco.dataset["annotations"] = [
                {"id": number, "image_id": image, "category_id": int(kind), last: value}
                | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
                for number, (image, (x1, y1, x2, y2, kind, value)) in enumerate(rows, 1)  # it takes 0 for no match
            ]
            coco.createIndex()
            return coco

        evaluation = COCOeval(indexed(self._truth, "iscrowd"), indexed(self._found, "score"), "bbox")
        settings = evaluation.params
        settings.areaRng, settings.maxDets = settings.areaRng[:1], settings.maxDets[-1:]  # any size, and 100 boxes
        if self._only_iou:
            settings.iouThrs = np.array([self._only_iou])
        evaluation.evaluate()
        return evaluation, evaluation.evalImgs


class MeanIoU:
    """Over the classes that the labels or the answers have. A label is a mask, and a pixel below 0 is ignored."""

    reads: tuple[str, ...] = ("labels",)

    def __init__(self) -> None:
        self._counts: list[np.ndarray] = []  # for each sample and class: pixels labelled, found, and both

    def add(self, outputs: Arrays, labels: np.ndarray) -> None:
        for truth, found in zip(labels, outputs["labels"]):
            truth, found = truth[truth >= 0], found[truth >= 0]
            sets = truth, found[(found >= 0) & (found < 2**15)], truth[truth == found]
            classes = 1 + max(int(pixels.max(initial=0)) for pixels in sets)
            self._counts.append(np.stack([np.bincount(pixels, minlength=classes) for pixels in sets]))

    def _total(self, kept: np.ndarray) -> np.ndarray:
        total = np.zeros((3, max(counts.shape[1] for counts in self._counts)), np.int64)
        for index in np.flatnonzero(kept):
            total[:, : self._counts[index].shape[1]] += self._counts[index]
        return total

    def value(self, kept: np.ndarray) -> float:
        labelled, found, both = self._total(kept)
        union = labelled + found - both
        return float(np.mean(both[union > 0] / union[union > 0])) if union.any() else np.nan

    def floor(self) -> float:
        """A little over what it scores to give every pixel the commonest class."""
        labelled = self._total(np.ones(len(self._counts), bool))[0]
        return float(labelled.max() / max(labelled.sum() * np.count_nonzero(labelled), 1)) + 0.05


TALLIES: dict[str | None, Callable[[], Tally]] = {
    "map": MeanAveragePrecision,
    "map50": functools.partial(MeanAveragePrecision, 0.5),
    "miou": MeanIoU,
}
OF_BOXES = ("map", "map50")


def has_evaluator() -> bool:
    return importlib.util.find_spec(EVALUATOR) is not None
