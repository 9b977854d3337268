"""`predict` for a model with state, whose files are one stream, and for one that generates, whose answer is a text."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from enginesmith.core.errors import ConfigError
from enginesmith.core.samples import Arrays
from enginesmith.frontend.data import kept
from enginesmith.measure.readings import Spans
from enginesmith.runtime.engine import Engine, read_report
from enginesmith.stages.predict import Prediction, Predictor


def predictor_for(folder: Path, engine: Engine) -> Predictor:
    report = read_report(folder)
    return (Generating if report.generation else Streaming if report.state else Predictor)(folder, engine)


class Streaming(Predictor):
    def __init__(self, folder: Path, engine: Engine) -> None:
        super().__init__(folder, engine)
        self.call = engine.session()
        self.signature.inputs = [spec for spec in self.signature.inputs if spec.name not in self.signature.state]


class Generating(Predictor):
    def __init__(self, folder: Path, engine: Engine) -> None:
        first = engine.inputs[0]
        if "int" not in first.dtype and len(first.shape) != 4:
            raise ConfigError(
                f"predict reads photographs and texts, and {folder} takes {first.name}; call engine.generate"
            )
        super().__init__(folder, engine)
        self.kind, home = None, folder / "bundle"
        self._tokenizer = kept.tokenizer_in(home) if (home / kept.TOKENIZER).exists() else None

    def _run(self, given: Arrays, spans: Spans) -> Prediction:
        taken = (spec.name for spec in self.signature.inputs if spec.name in given)
        tokens = self.engine.generate(
            {name: np.repeat(given[name], self.signature.dims["batch"].min, 0) for name in taken}
        )[0]
        return Prediction({"tokens": tokens}, generated=self._tokenizer and self._tokenizer.decode(tokens.tolist()))
