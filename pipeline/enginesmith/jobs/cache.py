"""The cache of stages. An entry is keyed by content, written whole or not at all, and checked each time it is used."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock

from enginesmith.core import storage
from enginesmith.core.errors import EnginesmithError, listing
from enginesmith.core.records import Stored
from enginesmith.jobs.reads import Reads

R = TypeVar("R")


class Index(Stored):
    stage: str
    label: str
    folder: str
    result: dict[str, Any]
    files: dict[str, str]
    size: int
    reads: dict[str, str]
    """By what the job read, a fingerprint of it."""


@dataclass(frozen=True)
class Entry(Generic[R]):
    result: R
    files: storage.Files = field(default=storage.Files(Path(), {}))
    note: str = ""


class Cache:
    """Use as a context manager: while any process is inside one, nothing is deleted."""

    def __init__(self, root: Path | None = None, force: bool = False) -> None:
        self.root, self.force = root or storage.cache_root(), force
        self.warning: str | None = None
        self._opened = time.time()  # jobs share a model, so a file may have been read at any time since
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Cache:
        try:
            self._open()
        except (OSError, sqlite3.Error) as error:
            self.warning = (
                f"the cache {self.root} cannot be written ({error}), so nothing is kept; set ENGINESMITH_CACHE"
            )
            self.root = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="enginesmith-")))
            self._open()
        self.scratch = Path(tempfile.mkdtemp(dir=self.root / "objects", prefix="scratch-"))
        return self

    def _open(self) -> None:
        for part in ("index", "objects", "locks", "last"):
            (self.root / part).mkdir(parents=True, exist_ok=True)
        self._in_use = self._cleanup.enter_context((self.root / "locks/all").open("w"))
        fcntl.flock(self._in_use, fcntl.LOCK_SH)
        try:
            self._open_hashes()
        except sqlite3.DatabaseError:  # it only saves time, so a damaged one is dropped
            (self.root / "hashes.sqlite").unlink()
            self._open_hashes()

    def _open_hashes(self) -> None:
        database = sqlite3.connect(
            self.root / "hashes.sqlite", timeout=60, isolation_level=None, check_same_thread=False, cached_statements=0
        )
        self._hashes = self._cleanup.enter_context(contextlib.closing(database))
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS hashes (path BLOB PRIMARY KEY, stamp TEXT, hash TEXT)")

    def __exit__(self, *_: object) -> None:
        with self._cleanup, contextlib.suppress(OSError):
            shutil.rmtree(self.scratch, ignore_errors=True)
            with self.alone() as alone:
                if alone:
                    self.drop_orphans()

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Whether no other run is using the cache. If so, none starts meanwhile."""
        try:
            fcntl.flock(self._in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
        fcntl.flock(self._in_use, fcntl.LOCK_SH)

    def hash(self, path: Path, known: str | None = None) -> str:
        """A large file's hash is remembered until its size, inode or times change. Its writer may know it."""
        status = path.stat()
        if status.st_size < 1 << 18:
            return storage.file_hash(path)
        key = os.fsencode(path.absolute())
        stamp = str((status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
        row = self._hashes.execute("SELECT hash FROM hashes WHERE path = ? AND stamp = ?", (key, stamp)).fetchone()
        if row:
            return str(row[0])
        digest = known or storage.file_hash(path)
        with contextlib.suppress(sqlite3.OperationalError):
            self._hashes.execute("REPLACE INTO hashes VALUES (?, ?, ?)", (key, stamp, digest))
        return digest

    def content(self, path: Path | None) -> Any:
        """A file's hash, those of a folder's files, or None for what is not there."""
        if path is not None and path.is_dir():
            return {name: self.hash(path / name) for name in storage.files_in(path)}
        return self.hash(path) if path is not None and path.is_file() else None

    def files(self, folder: Path) -> storage.Files:
        return storage.Files(folder, self.content(folder) or {})

    def stage(
        self,
        stage: str,
        label: str,
        parts: dict[str, Any],
        kind: type[Any],
        produce: Callable[[Path], tuple[R, Reads | None]],
        reusable: Callable[[R], bool],
    ) -> Entry[R]:
        """The entry for these parts, which `produce` makes in an empty folder unless a sound one exists."""
        hashes = {name: storage.value_hash(part) for name, part in (parts | {"Enginesmith": _own_code()}).items()}
        key = f"{stage}-{storage.value_hash(hashes)[:32]}"
        path, last = self.root / "index" / f"{key}.json", self.root / "last" / storage.value_hash([stage, label])[:32]
        with FileLock(self.root / "locks" / key):
            index, why = self._look_up(path) if not self.force else (None, "forced")
            if index is not None and reusable(kind.model_validate(index.result)):
                path.touch()
            else:
                index = self._produce(stage, label, path, produce)
                why = _changed(last, hashes) if why in ("", "cached") else why
            _write_whole(last, json.dumps(hashes))
        return Entry(
            kind.model_validate(index.result), storage.Files(self.root / "objects" / index.folder, index.files), why
        )

    def _look_up(self, path: Path) -> tuple[Index | None, str]:
        if not path.exists():
            return None, ""
        try:
            index = Index.read(path)
            if self.content(self.root / "objects" / index.folder) != index.files:
                return None, "the cached copy was damaged"
        except (EnginesmithError, OSError):
            return None, "the cached copy was damaged"
        if changed := [name for name, known in index.reads.items() if self._fingerprint(name) != known]:
            return None, f"{listing((Path(name.partition(':')[2]).name for name in changed), 3)} changed"
        return index, "cached"

    def _produce(
        self, stage: str, label: str, path: Path, produce: Callable[[Path], tuple[Any, Reads | None]]
    ) -> Index:
        folder = Path(tempfile.mkdtemp(dir=self.root / "objects", prefix=f"{stage}-"))
        try:
            result, reads = produce(folder)
            reads = reads or Reads()
            groups = {"file": reads.files, "listing": reads.listings, "variable": reads.variables}
            names = [f"{kind}:{name}" for kind, group in groups.items() for name in sorted(group)]
            outside = (name for name in names if not Path(name.partition(":")[2]).is_relative_to(self.root))
            prints = {name: self._fingerprint(name) for name in outside}
            for file in filter(os.path.isfile, reads.files):
                own = os.path.realpath(file) in reads.arrived
                if os.path.getmtime(file) > self._opened and f"file:{file}" in prints and not own:
                    prints[f"file:{file}"] = "edited while it was being read"
            files = self.content(folder)
            size = sum((folder / name).stat().st_size for name in files)
            stored = result.model_dump(mode="json", fallback=str)
            index = Index(
                stage=stage, label=label, folder=folder.name, result=stored, files=files, size=size, reads=prints
            )
            _write_whole(path, index.model_dump_json())
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return index

    def _fingerprint(self, read: str) -> str:
        kind, _, name = read.partition(":")
        try:
            if kind == "variable":
                return storage.value_hash(os.environ.get(name))
            if kind == "listing":
                return storage.value_hash(sorted(set(os.listdir(name)) - {"__pycache__"}))
            return self.hash(Path(name)) if os.path.isfile(name) else str(os.path.exists(name))
        except (OSError, ValueError):
            return "unreadable"

    def entries(self) -> Iterator[tuple[Path, Index]]:
        for path in sorted((self.root / "index").glob("*.json"), key=os.path.getmtime):
            with contextlib.suppress(EnginesmithError):
                yield path, Index.read(path)

    def drop_orphans(self) -> None:
        """Remove what killed runs and replaced entries left. Call it only when `alone`."""
        objects = set((self.root / "objects").iterdir())
        if len(objects) > sum(1 for _ in (self.root / "index").glob("*.json")):
            for folder in objects - {self.root / "objects" / index.folder for _, index in self.entries()}:
                shutil.rmtree(folder, ignore_errors=True)

    def prune(self, older_than_days: float | None, max_bytes: int | None) -> list[Index]:
        """Remove entries by their last use, oldest first."""
        with self.alone() as alone:
            if not alone:
                raise EnginesmithError(f"another run is using {self.root}; prune it when that has ended")
            entries, removed = list(self.entries()), []
            total = sum(index.size for _, index in entries)
            for path, index in entries:
                stale = older_than_days is not None and time.time() - path.stat().st_mtime >= older_than_days * 86400
                if stale or (max_bytes is not None and (total > max_bytes or not max_bytes)):
                    path.unlink()
                    (self.root / "locks" / path.stem).unlink(missing_ok=True)
                    total -= index.size
                    removed.append(index)
            self.drop_orphans()
            self._hashes.execute("DELETE FROM hashes")
        return removed


def _changed(last: Path, hashes: dict[str, str]) -> str:
    try:
        before = json.loads(last.read_bytes())
    except (OSError, ValueError):
        return ""
    changed = [name for name, value in hashes.items() if before.get(name) != value]
    return f"{listing(changed)} changed" if changed else ""


def _write_whole(path: Path, text: str) -> None:
    temporary = path.with_name(f"{path.name}.{threading.get_native_id()}.new")
    temporary.write_text(text, encoding="utf-8")
    os.replace(temporary, path)


@functools.cache
def _own_code() -> list[str]:
    return [storage.file_hash(path) for path in sorted(storage.PACKAGE.rglob("*")) if path.suffix in (".py", ".json")]
