"""The record of nights, in SQLite."""

from __future__ import annotations

import datetime
import json
import sqlite3
from pathlib import Path
from typing import Any, Literal

from enginesmith.core.errors import ConfigError, EnginesmithError
from enginesmith.core.records import Record

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE nights (id INTEGER PRIMARY KEY, started TEXT, finished TEXT, plan TEXT, revision TEXT);
CREATE TABLE results (night INTEGER, config TEXT, target TEXT, hardware TEXT, outcome TEXT, record TEXT,
                      PRIMARY KEY (night, config, target));
CREATE INDEX by_target ON results (config, target, hardware, night);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Result(Record):
    """One target on one night. A config that failed as a whole has one result, with no target."""

    night: int
    config: str
    target: str = ""
    hardware: str = ""
    outcome: Literal["promoted", "failed", "awaiting a GPU", "stand-in", "skipped"] = "failed"
    reason: str | None = None
    engine: str | None = None
    """The hash of the artifact's files, and the name of a promoted one's folder."""
    baseline: bool = False
    """Later nights are held to this one too, so that slow creep shows."""
    latency_ms: float | None = None
    slowdown: float | None = None
    """From the race against the engine that was promoted before."""
    relative_latency: float | None = None
    """In units of a fixed NumPy workload timed in turns with it, which no runtime's upgrade changes."""
    size_bytes: int | None = None
    error: float | None = None
    accuracy: float | None = None
    makings: dict[str, Any] = {}
    """What it was made from: the model's hash, options, versions and the commit."""


class History:
    def __init__(self, store: Path, create: bool = False) -> None:
        path = store / "history.sqlite"
        if not create and not path.exists():
            raise ConfigError(
                f"{store} holds no history; give a plan or its store, after a first `enginesmith nightly`"
            )
        try:
            self._db = sqlite3.connect(path, timeout=60)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise EnginesmithError(
                f"{path} cannot be opened ({error}); restore it, or move it away to start anew"
            ) from error
        if version > FORMAT:
            raise EnginesmithError(f"{path} has format {version}, from a later release; upgrade Enginesmith")

    def close(self) -> None:
        self._db.close()

    def begin(self, plan: str, revision: str | None) -> int:
        """A new night, or the last one if it was cut short on the same plan and commit within half a day."""
        now = datetime.datetime.now(datetime.timezone.utc)
        last = self._db.execute("SELECT id, started, finished, plan, revision FROM nights ORDER BY id DESC").fetchone()
        unfinished = last and last[2:] == (None, plan, revision)
        if unfinished and now - datetime.datetime.fromisoformat(last[1]) < datetime.timedelta(hours=12):
            return int(last[0])
        with self._db:
            row = (now.isoformat(timespec="seconds"), plan, revision)
            return self._db.execute("INSERT INTO nights (started, plan, revision) VALUES (?, ?, ?)", row).lastrowid or 0

    def finish(self, night: int) -> None:
        with self._db:
            self._db.execute("UPDATE nights SET finished = datetime('now') WHERE id = ?", (night,))

    def add(self, results: list[Result]) -> None:
        rows = [(r.night, r.config, r.target, r.hardware, r.outcome, r.model_dump_json()) for r in results]
        with self._db:
            self._db.executemany("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", rows)

    def dates(self) -> dict[int, str]:
        return dict(self._db.execute("SELECT id, started FROM nights"))

    def _where(self, clause: str, *values: Any) -> list[Result]:
        rows = self._db.execute(f"SELECT record FROM results WHERE {clause}", values)
        return [Result.model_validate(json.loads(text)) for (text,) in rows]

    def results(self, night: int | None = None, config: str | None = None) -> list[Result]:
        return self._where("night = ifnull(?, night) AND config = ifnull(?, config) ORDER BY rowid", night, config)

    def promoted(self, config: str, target: str, hardware: str) -> tuple[Result | None, Result | None]:
        """The latest promoted result on this hardware, and the baseline."""
        clause = "(config, target, hardware, outcome) = (?, ?, ?, 'promoted') ORDER BY night DESC"
        found = self._where(clause, config, target, hardware)
        return next(iter(found), None), next((result for result in found if result.baseline), None)


def differences(old: Result, new: Result) -> list[str]:
    """What changed in the makings, in words."""
    changes = []
    for key in sorted(old.makings.keys() | new.makings.keys()):
        before, after = old.makings.get(key), new.makings.get(key)
        if before != after:
            changes.append(f"the {key}" if key in ("model", "data") else f"{key} {before} to {after}")
    return changes
