"""Where the package and the cache live, which files make a graph, and how files are hashed."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

PACKAGE = Path(__file__).parents[1]
GRAPH = "model.onnx"


def graph_files(graph: Path) -> list[Path]:
    """A graph, and the side file of weights that a large one has."""
    return sorted(graph.parent.glob(f"{graph.name}*"))


def copy_graph(graph: Path, folder: Path) -> None:
    for path in graph_files(graph):
        shutil.copyfile(path, folder / path.name)


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "enginesmith"
    return Path(os.environ.get("ENGINESMITH_CACHE") or default).expanduser().absolute()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(to_jsonable_python(value, fallback=repr)).encode()).hexdigest()


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
