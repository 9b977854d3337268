"""The operator matrix: one data file for each backend and version, in that backend's matrices/."""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from enginesmith import backends
from enginesmith.core.errors import ConfigError

ANY_OP = "*"
Status = Literal["supported", "unsupported", "wrong results"]


@dataclass(frozen=True)
class Entry:
    """A gap holds for nodes with every trait in `when`. A `supported` entry lists the traits that were seen to work."""

    op: str
    status: Status
    when: tuple[str, ...]
    evidence: Literal["measured", "documented"]
    opsets: tuple[int, int]
    """The operator's versions that the evidence covers."""
    cases: int = 0
    unexplained: int = 0
    """Cases that failed although others with the same traits passed."""

    @property
    def reason(self) -> str:
        what = "is not supported" if self.status == "unsupported" else "gives wrong results"
        return f"{what}{' when: ' + ', '.join(self.when) if self.when else ''}"


class Matrix:
    def __init__(self, backend: str, version: str, entries: list[Entry]) -> None:
        self.backend, self.version, self.entries = backend, version, entries
        self._by_op: dict[str, list[Entry]] = {}
        for entry in entries:
            self._by_op.setdefault(entry.op, []).append(entry)

    def gap(self, op: str, traits: frozenset[str]) -> Entry | None:
        own = self._by_op.get(op, [])
        works = {trait for entry in own if entry.status == "supported" for trait in entry.when}
        general = [entry for entry in self._by_op.get(ANY_OP, []) if not works.issuperset(entry.when)]
        return next((e for e in own + general if e.status != "supported" and traits.issuperset(e.when)), None)

    def knows(self, op: str) -> bool:
        return any(entry.status == "supported" for entry in self._by_op.get(op, []))

    def vouches_for(self, op: str, traits: frozenset[str]) -> bool:
        entries = (entry for entry in self._by_op.get(op, []) if entry.status == "supported")
        return any(traits.issubset(entry.when) and not entry.unexplained for entry in entries)

    def write(self) -> None:
        rows = ",\n".join(json.dumps({k: v for k, v in vars(e).items() if v != 0}) for e in self.entries)
        text = f'{{"format": 1, "entries": [\n{rows}\n]}}\n'
        (_folder(self.backend) / f"{self.backend}@{self.version}.json").write_text(text, encoding="utf-8")


def _folder(backend: str) -> Path:
    return Path(backends.__file__).parent / backends.MODULES[backend] / "matrices"


def _number(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def versions(backend: str) -> list[str]:
    return sorted((path.stem.partition("@")[2] for path in _folder(backend).glob(f"{backend}@*.json")), key=_number)


@functools.cache
def load(backend: str, version: str | None = None) -> Matrix:
    """The newest matrix that is no newer than `version`; for an older release, the oldest there is."""
    known = versions(backend)
    if version is not None and not _number(version):
        raise ConfigError(f"'{version}' is no version; {backend} has matrices for {', '.join(known)}")
    wanted = _number(version) if version else None
    older = [one for one in known if wanted is None or _number(one)[: len(wanted)] <= wanted]
    chosen = older[-1] if older else known[0]
    rows = json.loads((_folder(backend) / f"{backend}@{chosen}.json").read_bytes())["entries"]
    entries = [Entry(**row | {"when": tuple(row["when"]), "opsets": tuple(row["opsets"])}) for row in rows]
    return Matrix(backend, chosen, entries)
