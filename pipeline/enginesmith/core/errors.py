"""The errors that reach users, and the helpers that word them."""

from __future__ import annotations

import difflib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterable

from enginesmith.core import storage

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_LITTLE_ROOM = 1 << 20


class EnginesmithError(Exception):
    """A model, target or gate failed. The message gives the cause, the place and what to do."""

    exit_status = 1


class ConfigError(EnginesmithError, ValueError):
    """A wrong config or a wrong call."""

    exit_status = 2


class WorkerLost(EnginesmithError):
    """A worker process crashed, was killed or ran out of time."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Name the nearest right spelling, or else list the choices."""
    known = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean '{known[near[0]]}'?"
    return f"choose from {listing(known.values(), 20)}" if known else "there is nothing to choose from"


def listing(items: Iterable[object], most: int = 5) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def short_source(source: str | None) -> str:
    """A line of an installed package as people know it: timm/models/volo.py:114."""
    return re.sub(r"^[^:]*/(?:site|dist)-packages/", "", source or "")


def location(module: str | None, source: str | None) -> str:
    """To follow an operator's name."""
    return "".join(f" {word} {text}" for word, text in (("in", module), ("at", short_source(source))) if text)


def file_trouble(error: OSError) -> str:
    """The system's error with its place. A write that fails names no file, so this names the disks that are full."""
    if error.errno not in _NO_ROOM:
        return f"{error.filename or 'a file'}: {error.strerror or error}"
    usual = dict.fromkeys(map(str, (storage.cache_root(), tempfile.gettempdir(), os.getcwd())))
    full = [path for path in usual if os.path.exists(path) and shutil.disk_usage(path).free < _LITTLE_ROOM]
    return (
        f"{error.filename2 or error.filename or ' or '.join(full or usual)}: {error.strerror}. Make room there; "
        "`enginesmith cache --prune` shrinks the cache, and ENGINESMITH_CACHE moves it"
    )


def brief(error: BaseException | str, most: int = 400) -> str:
    """A library's error as one short line."""
    if isinstance(error, EnginesmithError):
        return str(error)
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return file_trouble(error)
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())
    if isinstance(error, BaseException):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= most else text[: most - 3] + "..."
