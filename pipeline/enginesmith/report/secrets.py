"""Keeps the values of secret-looking environment variables out of what is written."""

from __future__ import annotations

import json
import os
import re
from typing import Any, TypeVar

from enginesmith.core.records import Record

R = TypeVar("R", bound=Record)

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASS(WORD|WD|PHRASE)?($|_)|CREDENTIAL|(^|_|API)KEY($|_)|AUTH($|_)|DSN|WEBHOOK", re.IGNORECASE
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^\s/:@\"]+:[^\s/@\"]+@")
_SHORTEST = 8  # shorter values, such as `ema` or `true`, turn up by chance
# The fields of records that only people read. The others hold names, paths and sizes that engines are opened by.
_FOR_PEOPLE = {"reason", "warnings", "notes", "advice", "detail", "source", "preprocess", "config"}
_READ_BACK = {("config", "accuracy")}  # `bench` takes its limits from here, by the outputs' names


def redact(text: str) -> str:
    """Works on plain text and on JSON."""
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        could_be_secret = len(value) >= _SHORTEST and not value.isdecimal()
        if could_be_secret and _SECRET_NAME.search(name) and not os.path.exists(value):
            for form in {value, json.dumps(value, ensure_ascii=False)[1:-1]}:
                text = text.replace(form, f"${{{name}}}")
    return _PASSWORD_IN_URL.sub("***@", text)


def cleaned(record: R) -> R:
    """A copy to store, with no secret in its messages or its config."""

    def clean(value: Any, path: tuple[str, ...]) -> Any:
        hide = not _FOR_PEOPLE.isdisjoint(path) and path[:2] not in _READ_BACK
        if isinstance(value, dict):
            keys = redact if hide and path[0] == "config" else str
            return {keys(key): clean(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item, path) for item in value]
        return redact(value) if hide and isinstance(value, str) else value

    return record.model_validate(clean(record.model_dump(mode="json", fallback=str), ()), context={"stored": True})
