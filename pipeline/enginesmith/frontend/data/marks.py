"""A batch's labels as one array, checked against the metric and the model's answers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from enginesmith.core.errors import ConfigError
from enginesmith.core.records import Steps
from enginesmith.core.samples import Arrays
from enginesmith.frontend.data.datasets import Item
from enginesmith.frontend.data.regions import IGNORED, Boxes, Mask
from enginesmith.frontend.wrap.framing import Span
from enginesmith.measure.metrics import OF_BOXES, TALLIES, MeanAveragePrecision


class Marks:
    def __init__(self, metric: str | None, steps: Steps, spans: Callable[[Item], tuple[Span, Span]]) -> None:
        self._metric, self._steps, self._spans = metric, steps, spans
        self._tally, self._count = TALLIES[metric]() if metric in TALLIES else None, 0

    def of(self, group: list[Item], outputs: Arrays, by_row: bool) -> np.ndarray:
        labels = [self._one(item, outputs) for item in group]
        if isinstance(group[0].label, Boxes) or self._metric in OF_BOXES:
            most = max(map(len, labels))
            labels = [np.pad(rows, ((0, most - len(rows)), (0, 0)), constant_values=IGNORED) for rows in labels]
        stacked = np.stack(labels) if by_row else np.atleast_1d(labels[0])
        if self._tally:
            self._tally.add(outputs, stacked)
            self._count += len(stacked)
        elif self._metric:
            self._check_classes(group, outputs, stacked)
        return stacked

    def warnings(self) -> list[str]:
        """Labels that fit the model give it a score. One near nothing most often shows a wrong config."""
        if not self._tally or not self._count:
            return []
        score = self._tally.value(np.ones(self._count, bool))
        if score > self._tally.floor():
            return []
        cause = "Check the labels, the order of their classes, data.preprocess and wrap.after"
        if isinstance(self._tally, MeanAveragePrecision) and self._tally.of_any_class() > 0.15:
            cause = (
                "Its boxes are in the right places, so the labels number their classes in another way: name the "
                "model's in data.classes, and the labels' in a classes.txt among them"
            )
        return [f"the model's own {self._metric} on data.evaluation is only {score:.3f}, so it gates nothing. {cause}"]

    def _one(self, item: Item, outputs: Arrays) -> np.ndarray:
        if isinstance(item.label, Boxes | Mask):
            label = item.label.placed(*self._spans(item))
        elif self._tally is None:
            return item.label
        else:
            label = self._given_boxes(item) if self._metric in OF_BOXES else self._given_mask(item)
        if self._metric == "miou" and label.shape != outputs["labels"].shape[1:]:
            raise ConfigError(
                f"{item.origin}: its mask is {list(label.shape)}, and the output `labels` is "
                f"{list(outputs['labels'].shape[1:])} for each sample; miou needs them alike"
            )
        return label

    def _given_boxes(self, item: Item) -> np.ndarray:
        rows = np.asarray(item.label, float)
        if rows.ndim != 2 or rows.shape[1] not in (5, 6) or not np.isfinite(rows).all():
            raise ConfigError(
                f"{item.origin}: for {self._metric}, a sample's label is rows of x1, y1, x2, y2, class, and this has "
                f"shape {list(rows.shape)}"
            )
        self._check_range(item, rows[:, 4])
        return np.pad(rows, ((0, 0), (0, 6 - rows.shape[1])))

    def _given_mask(self, item: Item) -> np.ndarray:
        mask = np.asarray(item.label).astype(np.int64)
        mask = np.where((mask == 255) & ((self._steps.classes or 0) <= 255), IGNORED, mask)
        self._check_range(item, mask)
        return mask.astype(np.int16)

    def _check_range(self, item: Item, classes: np.ndarray) -> None:
        if (last := classes.max(initial=0)) >= (count := self._steps.classes or 2**15):
            raise ConfigError(f"{item.origin}: the label '{last:g}' is no class number from 0 to {count - 1}")

    def _check_classes(self, group: list[Item], outputs: Arrays, labels: np.ndarray) -> None:
        scores = next(iter(outputs.values()))
        if scores.ndim != 2 or labels.ndim != 1 or self._steps.after == "embedding":
            raise ConfigError(
                "top-1 needs a first output of [samples, classes] and one label a sample; give accuracy.metric"
            )
        count = self._steps.classes or scores.shape[1]
        if group[0].classes not in (None, count):
            raise ConfigError(
                f"data.evaluation has {group[0].classes} class folders and the model {count} classes, so "
                "their order gives no labels; name the folders by class number, or give `labels`"
            )
        for item in group:
            if isinstance(item.label, str) or item.label % 1 or not 0 <= item.label < count:
                raise ConfigError(f"{item.origin}: the label '{item.label}' is no class number from 0 to {count - 1}")
