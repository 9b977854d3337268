"""`enginesmith cache`"""

from __future__ import annotations

import datetime

from pydantic import ByteSize, TypeAdapter, ValidationError

from enginesmith.cli import console
from enginesmith.core.errors import ConfigError
from enginesmith.jobs.cache import Cache
from enginesmith.report.rows import size

DEFAULT_DAYS = 14


def run(prune: bool, days: float | None, max_size: str | None) -> None:
    try:
        limit = None if max_size is None else int(TypeAdapter(ByteSize).validate_python(max_size))
    except ValidationError:
        raise ConfigError(f"--max-size {max_size}: write it like 20GB") from None
    with Cache() as cache:
        if prune or days is not None or limit is not None:
            removed = cache.prune(DEFAULT_DAYS if days is None and limit is None else days, limit)
            console.say(f"removed {len(removed)} entries, {size(sum(index.size for index in removed))}")
        entries = [(datetime.datetime.fromtimestamp(path.stat().st_mtime), index) for path, index in cache.entries()]
        rows = ([f"{when:%F %R}", size(index.size), index.label] for when, index in entries)
        console.table(("last used", "size", "stage"), rows)
        console.say(f"{len(entries)} entries, {size(sum(index.size for _, index in entries))}, in {cache.root}")
