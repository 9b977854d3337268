"""Records what users' code reads while a job runs, so that the cache notices when any of it changes."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from enginesmith.core import storage, usercode

_VIRTUAL = ("/proc", "/sys", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr")  # they differ for each reader
_BOOKKEEPING = re.compile(
    r"(_frozen_)?importlib(_external|_metadata)?|linecache|tokenize|pkgutil|tempfile|shutil|filelock|inspect|ctypes"
)
_CODE = re.compile(r"\.(pyi?|pyc|so[.\d]*)$")
T = TypeVar("T")


@dataclass
class Reads:
    files: set[str] = field(default_factory=set)
    """Read, or only looked for."""
    listings: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    arrived: set[str] = field(default_factory=set)
    """Moved into place by the job itself, as a download is."""


def tracked(run: Callable[[Path], T], folder: Path, wanted: bool) -> tuple[T, Reads | None]:
    """Run a job in this worker process. What it read includes what the process that it was forked from had read."""
    if not wanted:
        return run(folder), None
    reads, written = _hooks()
    result = run(folder)
    sources = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    code = {file for file in sources if isinstance(file, str) and file.endswith(".py") and usercode.is_user_file(file)}
    return result, Reads(
        (reads.files | code) - written, set(reads.listings), set(reads.variables), reads.arrived | written
    )


@functools.cache
def _hooks() -> tuple[Reads, set[str]]:
    """What is read and what is written from now until the process ends."""
    reads, written = Reads(), set[str]()
    ignored = tuple(f"{folder}/" for folder in (*_VIRTUAL, storage.cache_root(), storage.PACKAGE))
    installed = tuple(f"{sysconfig.get_path(kind)}/" for kind in ("stdlib", "purelib"))

    def note(into: set[str], path: Any) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.path.abspath(os.fsdecode(path))
        if f"{name}/".startswith(ignored):
            return
        if f"{name}/".startswith(installed) and (into is reads.listings or _CODE.search(name)):
            return  # of an installed package, only data files count here
        frame: Any = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "genericpath", "posixpath", "pathlib", "glob"):
            frame = frame.f_back
        if frame.f_code is storage.graph_files.__code__:
            return  # a model depends on the side files that it opens, and not on its other neighbours
        if frame.f_code.co_name == "copyfile" or not _BOOKKEEPING.fullmatch(
            str(frame.f_globals.get("__name__")).partition(".")[0]
        ):
            into.add(name)

    def audit(event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            # A file that is opened for update, as np.memmap does by default, is read.
            note(written if details[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC) else reads.files, details[0])
        elif event == "sqlite3.connect":
            note(reads.files, details[0])
        elif event == "os.rename" and isinstance(details[1], str):
            reads.arrived.add(os.path.realpath(details[1]))
        elif event in ("os.listdir", "os.scandir"):
            note(reads.listings, details[0])

    def noting(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            note(reads.files, next(iter([*args, *kwargs.values()]), None))
            return function(*args, **kwargs)

        return call

    lookup = type(os.environ).__getitem__

    def variable(environment: Any, name: str) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_filename.startswith("<frozen"):  # os.getenv and Mapping.get
            frame = frame.f_back
        if usercode.is_user_file(frame.f_code.co_filename) and "-packages" not in frame.f_code.co_filename:
            reads.variables.add(name)
        return lookup(environment, name)

    sys.addaudithook(audit)
    os.stat = noting(os.stat)
    type(os.environ).__getitem__ = variable  # type: ignore[method-assign]
    if importlib.util.find_spec("safetensors"):  # it opens files outside Python
        import safetensors

        safetensors.safe_open = noting(safetensors.safe_open)
    return reads, written
