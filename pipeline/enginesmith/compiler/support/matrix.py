"""The operator matrix: one data file for each backend and version, in that backend's matrices/."""

from __future__ import annotations

import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from enginesmith import backends
from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.support.ranges import PAST_31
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
    fixed_in: str = ""
    """For a form that the parser misreads: the first release that reads it rightly."""

    def covers(self, op: str, opset: int | None) -> bool:
        """An operator's version lasts from its opset until the next that changes it."""
        if opset is None:
            return True
        schema = nodes.schema_of(op, opset)
        return schema is not None and self.opsets[0] <= opset and schema.since_version <= self.opsets[1]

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

    def gap(self, op: str, traits: frozenset[str], opset: int | None = None) -> Entry | None:
        """Here and below, only evidence on the operator's version in `opset` counts; with None, that on any."""
        works = {trait for entry in self.working(op, opset) for trait in entry.when}
        general = [entry for entry in self._by_op.get(ANY_OP, []) if not works.issuperset(entry.when)]
        gaps = (e for e in self._by_op.get(op, []) + general if e.status != "supported" and traits.issuperset(e.when))
        # Past 2^31, a rewrite for 2^24 is of no use.
        return min((e for e in gaps if e.covers(op, opset)), key=lambda e: PAST_31 not in e.when, default=None)

    def working(self, op: str, opset: int | None = None) -> list[Entry]:
        return [entry for entry in self._by_op.get(op, []) if entry.status == "supported" and entry.covers(op, opset)]

    def knows(self, op: str, opset: int | None = None) -> bool:
        return bool(self.working(op, opset))

    def vouches_for(self, op: str, traits: frozenset[str], opset: int | None = None) -> bool:
        return any(traits.issubset(entry.when) and not entry.unexplained for entry in self.working(op, opset))

    def write(self) -> None:
        rows = ",\n".join(json.dumps({k: v for k, v in vars(e).items() if v not in (0, "")}) for e in self.entries)
        text = f'{{"format": 1, "entries": [\n{rows}\n]}}\n'
        (_folder(self.backend) / f"{self.backend}@{self.version}.json").write_text(text, encoding="utf-8")


def _folder(backend: str) -> Path:
    return backends.named(backend).matrices or Path(os.devnull)


def _number(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def versions(backend: str) -> list[str]:
    return sorted((path.stem.partition("@")[2] for path in _folder(backend).glob(f"{backend}@*.json")), key=_number)


@functools.cache
def load(backend: str, version: str | None = None) -> Matrix:
    """The newest matrix that is no newer than `version`; for an older release, the oldest there is."""
    if not (known := versions(backend)):
        return Matrix(backend, "", [])
    if version is not None and not _number(version):
        raise ConfigError(f"'{version}' is no version; {backend} has matrices for {', '.join(known)}")
    wanted = _number(version) if version else None
    older = [one for one in known if wanted is None or _number(one)[: len(wanted)] <= wanted]
    chosen = older[-1] if older else known[0]
    rows = json.loads((_folder(backend) / f"{backend}@{chosen}.json").read_bytes())["entries"]
    entries = [Entry(**row | {"when": tuple(row["when"]), "opsets": tuple(row["opsets"])}) for row in rows]
    mended = [entry for entry in entries if entry.fixed_in and wanted and _number(entry.fixed_in) <= wanted]
    return Matrix(backend, chosen, [entry for entry in entries if entry not in mended])


@functools.cache
def misreadings(backend: str) -> Matrix:
    """The forms that some release's parser misreads."""
    entries = [entry for version in versions(backend) for entry in load(backend, version).entries if entry.fixed_in]
    return Matrix(backend, "", entries)
