"""`predict`: an engine's answers for photographs and texts, with the preprocessing that its folder knows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from enginesmith.config.steps import Preprocess
from enginesmith.core.errors import ConfigError, listing
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, corner
from enginesmith.frontend.data import datasets, images, kept
from enginesmith.measure import readings
from enginesmith.measure.readings import Answer, Spans
from enginesmith.runtime.engine import Engine, read_report
from enginesmith.stages import output

_OTHERWISE = "or call the engine with enginesmith.load"


@dataclass
class Prediction:
    outputs: Arrays
    """Of the one sample."""
    answer: Answer | None = None
    """Where the outputs are known to be boxes, a mask or classes."""
    notes: list[str] = field(default_factory=list)
    generated: str | None = None
    """The text of its `tokens`."""

    def plain(self) -> dict[str, Any]:
        if self.generated is not None:
            return {"generated": self.generated, "tokens": self.outputs["tokens"].tolist()}
        if self.answer:
            return self.answer.plain()
        values = {name: np.ma.masked_invalid(x).tolist() for name, x in self.outputs.items()}
        return values if values.keys() == {"embedding"} else {"outputs": values}


class Predictor:
    def __init__(self, folder: Path, engine: Engine) -> None:
        report, self.folder, self.engine = read_report(folder), folder, engine
        self.signature: Signature = report.signature.narrowed(engine.dims)
        self.names, self.call = report.classes, cast(Callable[[Arrays], Arrays], engine)
        scored = any(target.accuracy.metric == "top-1" for target in report.targets)
        self.kind = readings.kind_of(self.signature, scored or report.outputs[0].shape[1:] == [len(self.names)])
        known, home = self._known(), folder / "bundle"
        self.recipe, self.preprocessor = known.recipe, datasets.preprocessor(known.recipe, None)
        self.texts = kept.Texts(home, known.texts, self.signature) if known.texts else None
        if known.processor:
            self.preprocessor = kept.processor_in(home)

    def _known(self) -> kept.Kept:
        if self.signature.steps.frames:
            return kept.Kept()
        stored, own = self.folder / output.BUNDLE, self.folder / "bundle" / kept.FILE
        keys = output.StoredBundle.read(stored).config.get("data", {}).get("preprocess") if stored.exists() else None
        if keys and keys.get("factory"):
            raise ConfigError(
                f"{self.folder}: its preprocessing is {keys['factory']}, and a folder keeps no code. Deploy with the "
                f"other keys of data.preprocess, {_OTHERWISE}"
            )
        if keys:
            return kept.Kept(recipe=Preprocess.model_validate(keys))
        if images.takes_frames(self.signature, None):
            return kept.Kept()
        if not own.exists():
            raise ConfigError(
                f"{self.folder} does not say how photographs or texts become its inputs. Deploy again with "
                f"data.preprocess or wrap.before: image, {_OTHERWISE}"
            )
        return kept.Kept.read(own)

    def on_photograph(self, image: Image.Image) -> Prediction:
        size, signature = image.size[::-1], self.signature
        if self.preprocessor is None:
            inputs = {signature.inputs[0].name: images.frame(image, signature)[None]}
        else:
            inputs = self.preprocessor.convert([image], signature)
        placed = self.recipe or self.preprocessor is None
        if not placed and self.kind in readings.PLACED:
            raise ConfigError(
                f"{self.folder} does not say where a photograph lies in its input; deploy again with data.preprocess"
            )
        return self._run(inputs, images.spans(self.recipe, size, signature) if placed else ())

    def on_text(self, text: str) -> Prediction:
        assert self.texts is not None
        inputs, cut = self.texts.inputs(text)
        prediction = self._run(inputs, ())
        prediction.notes += [f"it was cut to the engine's {self.texts.lengths[-1]} tokens"] * cut
        return prediction

    def _run(self, given: Arrays, spans: Spans) -> Prediction:
        signature = self.signature
        if absent := [spec.name for spec in signature.inputs if spec.name not in given]:
            raise ConfigError(
                f"the engine also takes {listing(absent)}, which the preprocessing does not give; call it with "
                "enginesmith.load"
            )
        rows = signature.count(corner(signature.dims, "min")) or 1
        outputs = self.call({spec.name: given[spec.name].repeat(rows, 0) for spec in signature.inputs})
        answer = self.kind and readings.read(self.kind, readings.row_of(self.kind, outputs, 0), self.names, spans)
        return Prediction({name: x[0] if x.shape[:1] == (rows,) else x for name, x in outputs.items()}, answer or None)
