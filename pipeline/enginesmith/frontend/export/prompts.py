"""The samples of a model that generates. Their answers come from its plain pass over the whole text, with no cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from enginesmith.backends.streams import Stream
from enginesmith.core import decoding, usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.generation import LOGITS, MASK, Generation
from enginesmith.core.records import Point, Signature, TensorSpec
from enginesmith.core.samples import Arrays, Sample, corner, generate
from enginesmith.frontend.export.references import References, cannot_run

_COLUMNS, _LIKELIEST = 2048, 16  # of the logits that a later call keeps
_CHECKED_TOKENS = 8


def model_of(signature: Signature) -> Generation:
    assert signature.generation is not None
    return signature.generation


def reference(subject: Any, text: Arrays, ends: Sequence[int]) -> np.ndarray:
    """[batch, ends, vocabulary]: the logits after each of these numbers of tokens."""
    with torch.no_grad():
        tensors = {name: torch.tensor(x) for name, x in text.items()}
        return np.asarray(subject.source.entry.logits(tensors, [end - 1 for end in ends]).numpy())


def calls(signature: Signature, text: Arrays, ends: Sequence[int]) -> list[Arrays]:
    """A text in pieces. The first has the encoder's inputs and the empty cache."""
    source = signature.source
    pieces = [
        {name: np.ascontiguousarray(x[:, start:end]) for name, x in text.items() if name not in source}
        for start, end in itertools.pairwise([0, *ends])
    ]
    return [Stream(None, signature).completed({name: text[name] for name in source} | pieces[0]), *pieces[1:]]


def sequence(subject: Any, signature: Signature, text: Arrays, ends: Sequence[int], kind: str) -> Sample:
    """Of a large vocabulary, a later call keeps the likeliest tokens, and a share of the others that moves on."""
    logits, (first, *later) = reference(subject, text, ends), calls(signature, text, ends)
    sample, stride = Sample(first, {LOGITS: logits[:, 0]}, kind=kind), -(-logits.shape[2] // _COLUMNS)
    for index, inputs in enumerate(later, 1):
        own, columns = logits[:, index], None
        if stride > 1:
            likeliest = np.argpartition(-own, _LIKELIEST)[:, :_LIKELIEST]
            columns = np.union1d(likeliest, np.arange(index % stride, own.shape[1], stride)).astype(np.int32)
        sample.later.append(Sample(inputs, {LOGITS: own if columns is None else own[:, columns]}, columns=columns))
    return sample


def ends_at(point: Point, limit: int) -> list[int]:
    """Calls of which one has these sizes, as far as `limit` allows, and then a single token."""
    past = min(point["past"], limit - 1)
    return sorted({past, min(past + point["length"], limit), min(past + point["length"] + 1, limit)} - {0})


def long_ends(limit: int) -> list[int]:
    """A short prompt, and every further token by itself."""
    return list(range(min(4, limit // 2), limit + 1))


def padded(signature: Signature, text: Arrays, room: int) -> Arrays:
    """With rows of several lengths: an encoder's end early, and a prompt's start up to `room` places late."""
    if MASK not in text:
        return text
    rows, width = text[MASK].shape
    lacking = np.arange(rows)[::-1, None] * ((width if signature.source else room) - 1) // max(rows - 1, 1)
    mask = (np.arange(width) >= lacking * (rows > 1)).astype(np.int64)
    return text | {MASK: mask[:, ::-1].copy() if signature.source else mask}


class PromptReferences(References):
    def __init__(self, signature: Signature, folder: Path, subject: Any) -> None:
        super().__init__(signature, folder, subject.run, subject.run)
        self._subject, self._model = subject, model_of(signature)

    def gather(self, points: Iterable[Point], weights: int) -> None:
        self.add(points)
        if not all(np.isfinite(sample.outputs[LOGITS]).any(1).all() for sample in self.samples):
            raise EnginesmithError("the model's own logits are NaN on generated inputs; give each input's `range`")
        self._check_loop()

    def add(self, points: Iterable[Point]) -> None:
        """The first time, also a padded batch that goes token by token up to `max_length`."""
        limit, points = self._model.max_length, list(points)
        plans = [(point, ends_at(point, limit)) for point in points]
        if points and not self._points:
            least, most = (end(point["batch"] for point in points) for end in (min, max))
            rows = 2 if least == 1 < most else least
            plans.append((points[min(1, len(points) - 1)] | {"batch": rows}, long_ends(limit)))
        for point, ends in plans:
            if (plan := point | {"past": ends[0], "length": ends[-1]}) not in self._points:
                self._points.append(plan)
                try:
                    self.samples.add(sequence(self._subject, self.signature, self._text(point, ends), ends, "random"))
                except Exception as error:
                    raise cannot_run(point, error) from error

    def _text(self, point: Point, ends: Sequence[int]) -> Arrays:
        drawn = generate(self.signature, point | {"length": ends[-1], "past": 0}, self._rng)
        text = {name: x for name, x in drawn.items() if name not in self.signature.state}
        if (pad := self._model.settings.get("pad_token_id")) is not None:  # some models count positions without it
            tokens = text[self._model.tokens]
            tokens[tokens == pad] = (pad + 1) % self._model.vocabulary
        return padded(self.signature, text, ends[0])

    def _check_loop(self) -> None:
        """A model may have a `generate` of its own. On the reference's logits, our loop must choose the same."""
        model, dims = self._model, self.signature.dims
        start = min(4, model.max_length // 2)
        text = self._text(corner(dims, "opt") | {"batch": dims["batch"].min}, [start])
        prompt = {name: text[name] for name in model.source} or text
        count = min(_CHECKED_TOKENS, max(model.max_length - 2 * start, 1))
        rules = decoding.rules_of(model, decoding.greedy(model) | {"max_new_tokens": count})
        try:
            theirs = self._subject.source.entry.continued(prompt, max_new_tokens=count)
        except Exception as error:
            raise EnginesmithError(f"the model's own generate fails: {usercode.blamed(error)}") from error
        logits = reference(self._subject, whole_text(model, prompt, theirs), range(1, theirs.shape[1] + 1))
        seen: list[np.ndarray] = []

        def replay(call: Arrays) -> np.ndarray:
            seen.append(call[model.tokens])
            return logits[:, min(sum(one.shape[1] for one in seen), logits.shape[1]) - 1].copy()

        ours = decoding.generate(replay, model, prompt, rules)
        ours = np.hstack([*seen, theirs[:, -1:] if decoding.is_speech(model) else ours[:, -1:]])  # speech omits its end
        if not np.array_equal(ours, theirs):
            raise EnginesmithError(
                f"the model's own generate gives the tokens {theirs[0].tolist()}, and the usual loop would give "
                f"{ours[0].tolist()}. It has rules of its own, which engines do not follow. Leave model.task out"
            )

    def output_specs(self, data_dependent: Callable[[str, int], bool]) -> list[TensorSpec]:
        specs = {spec.name: spec for spec in self.signature.inputs}
        found = [TensorSpec(name=LOGITS, dtype="float32", shape=["batch", self._model.vocabulary])]
        for name, output in self.signature.state.items():
            shape = ["present" if size == "past" else size for size in specs[name].shape]
            found.append(TensorSpec(name=output, dtype=specs[name].dtype, shape=shape))
        return found


def whole_text(model: Generation, prompt: Arrays, tokens: np.ndarray) -> Arrays:
    """A prompt's inputs, with all of the decoder's tokens in place of its own."""
    if model.source:
        return prompt | {model.tokens: tokens}
    return {
        model.tokens: tokens,
        MASK: np.pad(prompt[MASK], [(0, 0), (0, tokens.shape[1] - prompt[MASK].shape[1])], constant_values=1),
    }
