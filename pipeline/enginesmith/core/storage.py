"""Where the package and the cache live, which files make a graph, and how files are hashed."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

PACKAGE = Path(__file__).parents[1]
GRAPH = "model.onnx"
SKELETON, SKELETON_GRAPH = "skeleton.json", "skeleton.onnx.gz"


@dataclass(frozen=True)
class Files:
    """Some files of a folder, each with its SHA-256."""

    folder: Path
    hashes: Mapping[str, str]
    main: str = GRAPH

    @property
    def path(self) -> Path:
        return self.folder / self.main

    @property
    def digest(self) -> str:
        return value_hash(self.hashes)

    @property
    def largest(self) -> int:
        return max((path.stat().st_size for path in self.paths().values()), default=0)

    def paths(self, prefix: str = "") -> dict[str, Path]:
        return {prefix + name: self.folder / name for name in self.hashes}

    def under(self, *names: str) -> Files:
        return replace(self, hashes={key: one for key, one in self.hashes.items() if key.partition("/")[0] in names})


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
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


def value_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(to_jsonable_python(value, fallback=repr)).encode()).hexdigest()


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
