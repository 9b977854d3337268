"""The evaluation samples on which an engine is furthest from the reference, kept for the report to draw."""

from __future__ import annotations

import base64
import hashlib
import io
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from enginesmith.core.records import Example, Signature
from enginesmith.core.samples import Arrays, Sample
from enginesmith.measure import readings
from enginesmith.measure.answers import visible
from enginesmith.measure.comparison import Run

MOST = 3
_LONGEST_MASK = 512


def row_digest(parts: Iterable[bytes]) -> str:
    """By which a sample is known again, in whatever batch."""
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


class Worst:
    def __init__(self, signature: Signature, classifies: bool) -> None:
        pictures = any(len(spec.shape) == 4 for spec in signature.inputs)
        self._kind = readings.kind_of(signature, classifies) if pictures else None
        self._kept: dict[str, tuple[float, Arrays, Arrays]] = {}

    def watching(self, run: Run, sample: Sample) -> Run:
        def watched(inputs: Arrays) -> Arrays:
            got = run(inputs)
            if inputs is sample.inputs:  # and not the batch in another order
                self._add(got, sample)
            return got

        return watched if self._kind and sample.kind == "evaluation" else run

    def _add(self, got: Arrays, sample: Sample) -> None:
        wanted = visible(sample.outputs)
        if any(name not in got or got[name].shape != want.shape for name, want in wanted.items()):
            return
        kind, got = str(self._kind), {name: got[name] for name in wanted}
        for row in range(min(len(x) if x.ndim else 0 for x in (*sample.inputs.values(), *got.values()))):
            ours, theirs = (readings.row_of(kind, side, row) for side in (got, wanted))
            gap = readings.disagreement(kind, ours, theirs)
            if len(self._kept) < MOST or gap > min(one[0] for one in self._kept.values()):
                digest = row_digest(x[row].tobytes() for x in sample.inputs.values())
                self._kept[digest] = gap, _small(theirs), _small(ours)
                self._kept = dict(sorted(self._kept.items(), key=lambda item: -item[1][0])[:MOST])

    def examples(self) -> list[Example]:
        return [
            Example(digest=digest, kind=str(self._kind), disagreement=gap, reference=_packed(want), engine=_packed(got))
            for digest, (gap, want, got) in self._kept.items()
        ]


def _small(row: Arrays) -> Arrays:
    """A copy, since a runtime may use its buffers again."""
    step = math.ceil(max(row["labels"].shape) / _LONGEST_MASK) if row.keys() == {"labels"} else 0
    return {name: np.array(x[::step, ::step] if step else x) for name, x in row.items()}


def _packed(row: dict[str, Any]) -> str:
    np.savez_compressed(file := io.BytesIO(), **row)
    return base64.b64encode(file.getvalue()).decode()


def unpacked(text: str) -> Arrays:
    with np.load(io.BytesIO(base64.b64decode(text))) as file:
        return dict(file)
