"""`enginesmith predict`"""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from enginesmith.cli import console
from enginesmith.core import host
from enginesmith.core.errors import ConfigError, EnginesmithError, listing
from enginesmith.runtime.engine import load

if TYPE_CHECKING:
    from enginesmith.stages.predict import Prediction, Predictor

Outcome = tuple[dict[str, Any], "Prediction"]
_ENDING = "-predicted"


def run(
    folder: Path, given: Sequence[str], out: Path | None, as_json: bool, target: str | None, stand_ins: bool
) -> None:
    if not importlib.util.find_spec("PIL"):
        raise EnginesmithError(f"predict needs Pillow: {host.install_command('pillow')}")
    from enginesmith.stages.remembering import predictor_for

    try:
        engine = load(folder, target, allow_stand_ins=stand_ins)
    except EnginesmithError as error:
        raise type(error)(str(error).replace("allow_stand_ins=True", "--allow-stand-ins")) from error
    with engine:
        predictor, results = predictor_for(folder, engine), []
        out = out or (None if as_json else Path("predictions"))
        for about, prediction in _texts(predictor, given) if predictor.texts else _photographs(predictor, given, out):
            title = about.get("file") or repr(about["text"][:60])
            for note in prediction.notes:
                console.say(f"warning: {title}: {note}", "yellow", stderr=True)
            if as_json:
                results.append(about | prediction.plain())
            else:
                console.say(f"{title}: {_summary(prediction)}" + (f" -> {about['drawn']}" if "drawn" in about else ""))
    if as_json:
        print(json.dumps(results))


def _texts(predictor: Predictor, given: Sequence[str]) -> Iterator[Outcome]:
    from enginesmith.frontend.data import labels

    texts = []
    for one in given:
        if labels.is_image(one) or os.path.isdir(one):
            raise ConfigError(f"{one}: this engine takes texts; give a file with one on each line, or a text in quotes")
        is_file = os.path.exists(one) or re.fullmatch(r"\S+\.(txt|csv|tsv)", one, re.IGNORECASE)
        texts += labels.read_lines(Path(one)) if is_file else [one]
    if not texts:
        raise ConfigError(f"{listing(given)} holds no text")
    return (({"text": text}, predictor.on_text(text)) for text in texts)


def _photographs(predictor: Predictor, given: Sequence[str], out: Path | None) -> Iterator[Outcome]:
    from enginesmith.frontend.data import images
    from enginesmith.report import drawing

    paths = []
    for one in given:
        if not os.path.exists(one):
            raise ConfigError(f"{one} does not exist; this engine takes photographs, or folders of them")
        inside = (path for path in images.find(Path(one)) if not re.search(rf"{_ENDING}(-mask)?$", path.stem))
        paths += list(inside) if Path(one).is_dir() else [Path(one)]
    if not paths:
        raise ConfigError(f"{listing(given)} holds no photographs")
    white = images.white_level(paths, lambda text: console.say(f"warning: {text}", "yellow", stderr=True))
    taken = {path.resolve() for path in paths}
    for path in paths:
        prediction, about = predictor.on_photograph(image := images.read(path, white)), {"file": str(path)}
        if out and (answer := prediction.answer):
            out.mkdir(parents=True, exist_ok=True)
            files = (out / f"{path.stem}{f'-{n}' * (n > 1)}{_ENDING}.jpg" for n in itertools.count(1))
            taken.add((file := next(file for file in files if file.resolve() not in taken)).resolve())
            drawing.drawn(image, answer).save(file, quality=90)
            about["drawn"] = str(file)
            if answer.mask is not None:
                about["mask"] = str(file.with_name(f"{file.stem}-mask.png"))
                drawing.mask_file(answer.mask).save(about["mask"])
        yield about, prediction


def _summary(prediction: Prediction) -> str:
    if prediction.generated is not None:
        return repr(prediction.generated)
    if answer := prediction.answer:
        faint = len(answer.found) - len(answer.shown)
        return (listing(answer.shown, 10) or "nothing found") + (f" ({faint} fainter, in --json)" if faint else "")

    def described(name: str, x: np.ndarray) -> str:
        first = [f"{value:.3g}" for value in x.ravel()[:3]] + ["..."] * (x.size > 3)
        peak = [f"largest at {x.argmax()}"] if x.ndim == 1 and len(x) > 1 and name != "embedding" else []
        return f"{name} {list(x.shape)} ({', '.join(first + peak)})"

    return "; ".join(itertools.starmap(described, prediction.outputs.items()))
