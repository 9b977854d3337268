"""The user's data for a model that generates: each sample is a prompt, and transformers continues it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.config.schema import Preprocess
from enginesmith.core import decoding, usercode
from enginesmith.core.errors import ConfigError, EnginesmithError
from enginesmith.core.generation import MASK
from enginesmith.core.records import Point, Signature
from enginesmith.core.samples import Arrays, Sample, SampleSet
from enginesmith.frontend.data.classes import Marking
from enginesmith.frontend.data.datasets import Item
from enginesmith.frontend.data.sequences import filled, from_one_row, mixed
from enginesmith.frontend.data.writer import Writer
from enginesmith.frontend.export import prompts, streams
from enginesmith.jobs import workers
from enginesmith.measure.sequences import TOKENS

_CONTINUED = 16  # tokens, where no metric reads them


def _prompt(signature: Signature) -> Signature:
    """What `generate` takes."""
    names = signature.source or (prompts.model_of(signature).tokens, MASK)
    inputs = [spec for spec in signature.inputs if spec.name in names]
    dims = {name: dim for name, dim in signature.dims.items() if any(name in spec.shape for spec in inputs)}
    if "length" in dims:  # there must be room for a token
        dims["length"] = dims["length"].model_copy(update={"max": dims["length"].max - 1})
    return Signature(inputs=inputs, dims=dims)


def _calibration(subject: Any, signature: Signature, text: Arrays) -> Iterable[Sample]:
    """Two calls, of which the second has the cache that the first has filled."""
    length = text[prompts.model_of(signature).tokens].shape[1]
    pieces = prompts.calls(signature, text, sorted({(length + 1) // 2, length}))
    first = next(streams.calls(subject.run, signature, pieces))
    cache = {name: first.outputs[output] for name, output in signature.state.items()}
    return (Sample(first.inputs | held | piece, kind="calibration") for held, piece in zip(({}, cache), pieces))


class PromptWriter(Writer):
    def __init__(self, subject: Any, signature: Signature, folder: Path, recipe: Preprocess | None, marking: Marking):
        self.model, self.takes = signature, _prompt(signature)
        super().__init__(
            subject, Signature(inputs=self.takes.inputs, dims=from_one_row(self.takes)), folder, recipe, marking
        )

    def synthesise(self) -> None:
        if "length" in (dims := self.signature.dims):
            dims["length"] = dims["length"].model_copy(update={"opt": [min(_CONTINUED, dims["length"].max)]})
        super().synthesise()

    def write(self, role: str, items: Iterable[Item]) -> None:
        saved = SampleSet(self.folder / role)
        for item in items:
            if item.label is not None and self.marking.metric:
                raise ConfigError(
                    "data.evaluation has labels, and only a function of yours can score tokens; give accuracy.metric"
                )
            prompt = filled(self.takes, self._inputs([item], role))
            try:
                for sample in self._samples(prompt, role):
                    if item.label is not None:
                        sample.labels, self.result.labelled = np.asarray(item.label)[None], True
                    saved.add(sample)
            except Exception as error:
                raise EnginesmithError(f"the model fails on {item.origin}: {usercode.blamed(error)}") from error
            self.result.counts[role] = self.result.counts.get(role, 0) + 1
            workers.progress(f"{role.replace('_', '-')}: {self.result.counts[role]} samples")

    def _samples(self, prompt: Arrays, role: str) -> Iterable[Sample]:
        subject, model = self.subject, prompts.model_of(self.model)
        if not model.source:
            used = prompt[MASK].any(0)
            prompt[model.tokens], prompt[MASK] = decoding.padded_on_the_left(
                prompt[model.tokens][:, used], prompt[MASK][:, used]
            )
            if role == "calibration":
                return _calibration(subject, self.model, prompt)
        rules = decoding.rules_of(model, decoding.greedy(model))
        start = decoding.prompt_length(model, rules, prompt)
        count = (rules.max_new_tokens or decoding.NEW_TOKENS) if role == "evaluation" else _CONTINUED
        tokens = subject.source.entry.continued(prompt, max_new_tokens=min(count, model.max_length - start))
        text = prompts.whole_text(model, prompt, tokens[:, :-1])
        if role == "calibration":
            return _calibration(subject, self.model, text)
        sample = prompts.sequence(subject, self.model, text, range(start, tokens.shape[1]), role)
        if role == "evaluation":
            omitted = decoding.is_speech(model) and np.isin(tokens[:, -1], rules.eos_token_id or []).all()
            sample.outputs[TOKENS] = tokens[:, start : max(tokens.shape[1] - int(omitted), start + 1)]
        return [sample]


def resize(subject: Any, signature: Signature, points: list[Point], data: Path, folder: Path) -> None:
    """Texts up to `max_length`, made by joining the data's: `resized` judges, and `stretched` joins the calibration."""
    model = prompts.model_of(signature)
    resized, stretched = SampleSet(folder / "resized"), SampleSet(folder / "stretched")
    encoder = Signature(inputs=[spec for spec in signature.inputs if spec.name in model.source], dims=signature.dims)

    def text_from(role: str, point: Point, ends: list[int]) -> Arrays:
        firsts = list(itertools.islice(SampleSet(data / role), 32))
        tokens = np.concatenate([call.inputs[model.tokens][0] for one in firsts for call in (one, *one.later)])
        places = np.arange(ends[-1]) + np.arange(point["batch"])[:, None] * (len(tokens) // point["batch"] + 1)
        text = {model.tokens: tokens.take(places, mode="wrap")}
        if not model.source:
            return prompts.padded(signature, text | {MASK: np.ones_like(places)}, ends[0])
        text[model.tokens][:, 0] = tokens[0]
        return text | mixed(encoder, [one.inputs for one in firsts], 0, point)

    few = points[min(1, len(points) - 1)]
    plans = [
        (few, prompts.long_ends(model.max_length)),
        *((one, prompts.ends_at(one, model.max_length)) for one in points),
    ]
    for point, ends in plans:
        resized.add(prompts.sequence(subject, signature, text_from("held_out", point, ends), ends, "resized"))
    longest = max(points, key=lambda point: sum(point.values())) | {"batch": few["batch"]}
    for sample in _calibration(subject, signature, text_from("calibration", longest, [model.max_length])):
        stretched.add(sample)
