"""Plays a stored sequence on an engine, which carries its own state, so that its errors build up as they would."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from enginesmith.backends.streams import Stream
from enginesmith.core import decoding
from enginesmith.core.generation import LOGITS
from enginesmith.core.records import Point, Signature, TensorSpec
from enginesmith.core.samples import Arrays, Sample, point_of, within

CALLS = "calls"  # in a point: the call is among the first so many of its sequence
TOKENS = "tokens"  # the output that a metric of generation reads
_FIRST_CALLS = 3


def play(run: Any, sample: Sample, signature: Signature, whole: bool) -> Iterator[tuple[Arrays, Sample, Point | None]]:
    """Each call that has answers, with the engine's. Without `whole`, only the first tokens of a text are played."""
    if not sample.later and not signature.generation:
        yield run(sample.inputs), sample, None
        return
    stream, start = Stream(run, signature), point_of(signature, sample.inputs)
    calls = [sample, *sample.later][: None if whole or not signature.generation else _FIRST_CALLS]
    for index, call in enumerate(calls):
        inputs = stream.completed(call.inputs)
        if not within(point_of(signature, inputs), signature.dims):  # a state that grows has filled narrower dims
            return
        got, want = stream(inputs, call.outputs), call.outputs
        if signature.generation:
            columns = slice(None) if call.columns is None else call.columns
            got, want = {LOGITS: _centred(got[LOGITS][:, columns])}, {LOGITS: _centred(want[LOGITS])}
        # A metric of generation reads the tokens, so there these calls are only more data that calibration never saw.
        kind = "held_out" if signature.generation and sample.kind == "evaluation" else sample.kind
        kind = "drawn" if kind == "random" and not signature.generation else kind
        if want:
            yield (
                got,
                Sample(call.inputs, want, call.labels, kind),
                start | ({CALLS: _band(index, len(calls))} if index else {}),
            )


def _band(index: int, count: int) -> int:
    """Errors are averaged over ever longer stretches, so that the early calls cannot hide the late ones."""
    return min(1 << 2 * -(-index.bit_length() // 2), count)


def note(points: list[Point], signature: Signature) -> str:
    what = "each token's logits were" if signature.generation else "the state was"
    return f"{what} compared over a sequence of {max((one.get(CALLS, 1) for one in points), default=0)} calls"


def _centred(logits: np.ndarray) -> np.ndarray:
    """No choice of a token depends on what a row's logits have in common, and that can dwarf their spread."""
    finite = np.isfinite(logits)
    centred: np.ndarray = logits - logits.sum(1, float, keepdims=True, where=finite) / finite.sum(1, keepdims=True)
    return centred


def answered(run: Any, sample: Sample, signature: Signature) -> tuple[Arrays, Sample]:
    """The tokens that the engine makes by itself from an evaluation sample's prompt, and the sample with PyTorch's."""
    model, stream = signature.generation, Stream(run, signature)
    assert model is not None
    inputs = {name: sample.inputs[name] for name in model.source} or sample.inputs
    rules = decoding.rules_of(model, decoding.greedy(model))
    tokens = decoding.generate(lambda call: stream(stream.completed(call), [LOGITS])[LOGITS], model, inputs, rules)
    return {TOKENS: tokens}, Sample(inputs, {TOKENS: sample.outputs[TOKENS]}, sample.labels, sample.kind)


def rebatched(sample: Sample, signature: Signature) -> Iterator[Sample]:
    """A sequence of the user's data, in batches that a target with narrower `dims` takes."""
    batch, point = signature.batch, point_of(signature, sample.inputs)
    if not batch or not within(point | {batch: signature.dims[batch].min}, signature.dims):
        return
    sizes = signature.dims[batch].sizes
    specs = {spec.name: spec for spec in (*signature.inputs, *signature.outputs)}
    specs.setdefault(TOKENS, TensorSpec(name=TOKENS, dtype="int64", shape=[batch]))

    def cut(call: Sample, rows: np.ndarray, count: int) -> Sample:
        inputs, outputs = (
            {n: x.take(rows, specs[n].shape.index(batch)) if batch in specs[n].shape else x for n, x in side.items()}
            for side in (call.inputs, call.outputs)
        )
        labels = None if call.labels is None else call.labels[rows[0] : rows[0] + count]
        later = [cut(one, rows, count) for one in call.later]
        return dataclasses.replace(call, inputs=inputs, outputs=outputs, labels=labels, later=later)

    for start in range(0, point[batch], sizes[-1]):
        count = min(point[batch] - start, sizes[-1])
        yield cut(sample, start + np.arange(next(size for size in sizes if size >= count)) % count, count)
