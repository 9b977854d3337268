"""The errors that reach users, and the helpers that word them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable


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


def location(module: str | None, source: str | None) -> str:
    """To follow an operator's name."""
    return "".join(f" {word} {text}" for word, text in (("in", module), ("at", source)) if text)


def brief(error: BaseException | str, most: int = 400) -> str:
    """A library's error as one short line."""
    if isinstance(error, EnginesmithError):
        return str(error)
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())
    if isinstance(error, BaseException):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= most else text[: most - 3] + "..."
