"""The base class and the field types that configs share."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from enginesmith.core.errors import suggest


def misfit(message: str, *keys: str | int) -> PydanticCustomError:
    """A validation error about `keys`, below the section that raises it."""
    return PydanticCustomError("misfit", "{message}", {"message": message, "keys": keys})


class Section(BaseModel):
    """A mapping of a config file. Keys match in any letter case, and unknown ones are errors."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        folded: dict[str, Any] = {}
        for key, value in data.items():
            name = str(key).lower()
            if name not in cls.model_fields:
                raise misfit(f"unknown key; {suggest(name, cls.model_fields)}", key)
            if name in folded:
                raise misfit("this key is given twice; keep one", key)
            folded[name] = value
        return {key: value for key, value in folded.items() if value is not None}


def choose(value: Any, words: Collection[str]) -> str:
    word = str(value).strip().lower()
    if word not in words:
        raise misfit(f"'{value}' is not known; {suggest(word, words)}")
    return word


def one_of(choices: Any) -> BeforeValidator:
    """Accept the words of a Literal, or a table's keys, in any letter case."""
    return BeforeValidator(lambda value: choose(value, get_args(choices) or choices))


def _absolute(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.abspath((info.context or {}).get("folder", Path()) / path.expanduser()))


def is_stored(info: ValidationInfo) -> bool:
    """A config read back from an output folder names files of the machine that deployed it."""
    return bool((info.context or {}).get("stored"))


def existing(path: Path, info: ValidationInfo) -> Path:
    path = _absolute(path, info)
    if not is_stored(info) and not path.exists():
        raise misfit(f"{path} does not exist; paths are relative to the config file")
    return path


def code_reference(text: str, info: ValidationInfo) -> str:
    where, _, name = text.rpartition(":")
    if not where or not re.fullmatch(r"[^\W\d][\w.]*", name):
        raise misfit(f"'{text}' must be written file.py:name or package.module:name")
    return f"{existing(Path(where), info)}:{name}" if where.endswith(".py") else text


def _plain_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w[\w .+@=,()-]{0,99}", name):
        raise misfit(f"'{name[:60]}' becomes a folder's name: use up to 100 letters, digits, '.', '_' and '-', no path")
    return name


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


DType = Literal["float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]

OrOne = BeforeValidator(_as_list)
Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[Text, AfterValidator(_plain_name)]
Location = Annotated[Path, AfterValidator(_absolute)]
Existing = Annotated[Path, AfterValidator(existing)]
Code = Annotated[str, AfterValidator(code_reference)]
