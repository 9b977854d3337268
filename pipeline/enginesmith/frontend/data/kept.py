"""A hub model's own preprocessing, kept in the output folder for `predict`, which has no model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from enginesmith.config.steps import Preprocess
from enginesmith.core import formulas, host
from enginesmith.core.errors import ConfigError, EnginesmithError, brief
from enginesmith.core.records import Record, Signature, Stored
from enginesmith.core.samples import Arrays
from enginesmith.frontend.data import images
from enginesmith.frontend.sources.base import Preprocessor
from enginesmith.measure.readings import PLACED

FILE, TOKENIZER, PROCESSOR = "preprocess.json", "tokenizer.json", "preprocessor_config.json"
_PROBES = ("Hi", " Ünïcode, CAPITALS and 12.5% of  a naïve café's 東京 menu! ", "a long text " * 400)


class Tokenising(Record):
    pad_id: int
    pad_type_id: int
    padding_side: str
    truncation_side: str
    prompt: str = ""
    lower_case: bool = False


class Kept(Stored):
    """bundle/preprocess.json"""

    recipe: Preprocess | None = None
    texts: Tokenising | None = None
    """It goes with tokenizer.json."""
    processor: bool = False
    """No recipe says what transformers' image processor does, so its settings lie beside this file."""


def tokenizer_in(folder: Path) -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise EnginesmithError(f"texts need a tokenizer: {host.install_command('tokenizers')}") from error
    try:
        return tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # it raises no narrower kind
        raise EnginesmithError(f"{folder / TOKENIZER} cannot be read ({brief(error, 120)}); deploy again") from None


class Texts:
    def __init__(self, folder: Path, settings: Tokenising, signature: Signature) -> None:
        self.tokenizer = tokenizer_in(folder)
        size = next(spec for spec in signature.inputs if spec.name == "input_ids").shape[1]
        self._settings, self.lengths = settings, formulas.allowed(size, signature.dims)
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.lengths[-1], direction=settings.truncation_side)

    def inputs(self, text: str) -> tuple[Arrays, bool]:
        """A batch of one, at the least length that the engine takes, and whether the text was cut to fit."""
        settings, text = self._settings, self._settings.prompt + text
        tokens = self.tokenizer.encode(text.lower() if settings.lower_case else text)
        length = next((length for length in self.lengths if length >= len(tokens)), len(tokens))
        tokens.pad(length, direction=settings.padding_side, pad_id=settings.pad_id, pad_type_id=settings.pad_type_id)
        rows = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        return {name: np.array([row], np.int64) for name, row in rows.items()}, bool(tokens.overflowing)


def processor_in(folder: Path) -> Preprocessor:
    try:
        import transformers

        from enginesmith.frontend.sources import hf
    except ImportError as error:
        raise EnginesmithError(f"this folder's preprocessing needs {host.install_command('transformers')}") from error
    try:
        return hf.image_preprocessor(transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{folder / PROCESSOR} cannot be used ({brief(error, 120)}); deploy again") from None


def write(own: Preprocessor | None, signature: Signature, folder: Path) -> None:
    """Only what is seen to give the inputs that the model's own library gives."""
    if own is None:
        return
    try:
        kept = _texts(own, signature, folder) if own.takes == "texts" else _photographs(own, signature, folder)
    except Exception as error:  # such as for inputs of the user's own choice; a deploy does not need any of this
        print(f"the preprocessing is not kept: {brief(error)}")
        (folder / TOKENIZER).unlink(missing_ok=True)
    else:
        kept.write(folder / FILE)


def _texts(own: Preprocessor, signature: Signature, folder: Path) -> Kept:
    wanted, tokenizer = [own.convert([text], signature) for text in _PROBES], own.companion
    settings = Tokenising(
        pad_id=tokenizer.pad_token_id,
        pad_type_id=tokenizer.pad_token_type_id,
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        prompt=own.prompt,
        lower_case=own.lower_case,
    )
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER), pretty=False)
    texts = Texts(folder, settings, signature)
    for text, want in zip(_PROBES, wanted):
        if not all(np.array_equal(x, want[name]) for name, x in texts.inputs(text)[0].items() if name in want):
            raise EnginesmithError(f"{TOKENIZER} alone gives other tokens for '{text[:20]}'")
    return Kept(texts=settings)


def _photographs(own: Preprocessor, signature: Signature, folder: Path) -> Kept:
    if own.recipe and (signature.steps.after in PLACED or _follows(own.recipe, own, signature)):
        return Kept(recipe=own.recipe)
    if own.companion is None:
        raise EnginesmithError("the keys of data.preprocess cannot say it")
    own.companion.to_json_file(folder / PROCESSOR)
    return Kept(processor=True)


def _follows(recipe: Preprocess, own: Preprocessor, signature: Signature) -> bool:
    """The library may adapt to other sizes in `inputs`, which its recipe does not."""
    spots: Any = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    probe = [Image.fromarray(spots).resize((400, 300), Image.Resampling.BILINEAR)]
    (got,), (want,) = images.convert(recipe, probe, signature).values(), own.convert(probe, signature).values()
    return got.shape == want.shape and bool(np.abs(got - want).mean() <= np.ptp(want) / 255)
