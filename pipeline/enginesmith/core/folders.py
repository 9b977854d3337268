"""Changing several files of a folder as one step.

New files are gathered in STAGING. Renaming that to READY is the moment of change: whoever finds a READY
finishes the move, so a kill at any point leaves the old contents or the new, never a mixture.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path

from enginesmith.core import storage
from enginesmith.core.errors import EnginesmithError

STAGING, READY, _REMOVALS = ".enginesmith-staging", ".enginesmith-ready", ".removals.json"
_FIRST_READY = ".ready"  # release 0.1.0's name. Users have such names too, so only one with a list of removals is ours


def inside(folder: Path, name: str) -> Path:
    """A path that a stored file names, which may not lead out of its folder."""
    path = folder / name
    if not path.parent.resolve().is_relative_to(folder.resolve()) or path.name == "..":
        raise EnginesmithError(f"'{name}' leads out of {folder}; the folder has been edited, so deploy into a new one")
    return path


@contextlib.contextmanager
def locked(folder: Path, writing: bool = True) -> Iterator[None]:
    """Hold the folder, with any change that was cut short finished."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if writing or _pending(folder) else fcntl.LOCK_SH)
        for ready in _pending(folder):
            _finish(folder, ready)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def change(folder: Path, removals: Iterable[str]) -> Iterator[Path]:
    """Gives a folder to write the new files in. The caller holds the lock."""
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
        (staging / _REMOVALS).write_text(json.dumps(list(removals)), encoding="utf-8")
        held = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            staging.rename(folder / READY)
            _finish(folder, folder / READY)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _pending(folder: Path) -> list[Path]:
    marks = {READY: folder / READY, _FIRST_READY: folder / _FIRST_READY / _REMOVALS}
    return [folder / name for name, mark in marks.items() if os.path.exists(mark)]


def _finish(folder: Path, ready: Path) -> None:
    for name in sorted(storage.files_in(ready), key=lambda name: name.endswith("report.json")):
        if name != _REMOVALS:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(ready / name, folder / name)
    for name in json.loads((ready / _REMOVALS).read_bytes()) if (ready / _REMOVALS).exists() else ():
        with contextlib.suppress(EnginesmithError, OSError):
            inside(folder, name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()  # stops at the first one that still holds something
    shutil.rmtree(ready)
