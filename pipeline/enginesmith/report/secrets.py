"""Keeps the values of secret-looking environment variables out of what is written."""

from __future__ import annotations

import json
import os
import re

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASS(WORD|WD|PHRASE)?($|_)|CREDENTIAL|(^|_|API)KEY($|_)|AUTH($|_)|DSN|WEBHOOK", re.IGNORECASE
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^\s/:@\"]+:[^\s/@\"]+@")
_SHORTEST = 8  # shorter values, such as `ema` or `true`, turn up by chance


def redact(text: str) -> str:
    """Works on plain text and on JSON."""
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        if (
            len(value) >= _SHORTEST
            and _SECRET_NAME.search(name)
            and not value.isdecimal()
            and not os.path.exists(value)
        ):
            for form in {value, json.dumps(value, ensure_ascii=False)[1:-1]}:
                text = text.replace(form, f"${{{name}}}")
    return _PASSWORD_IN_URL.sub("***@", text)
