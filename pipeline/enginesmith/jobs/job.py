"""A job: a frozen record of all that a piece of work depends on. Its fields are its cache key."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from pydantic import BaseModel
from typing_extensions import dataclass_transform

from enginesmith.core import host
from enginesmith.core.storage import Files
from enginesmith.jobs.cache import Entry
from enginesmith.jobs.workers import Preloads

R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class Needs:
    workers: tuple[Preloads, ...]
    """The server that runs it, then those that later jobs will want. With none, it runs in the calling process."""
    keeps: type[Any] | None = None
    """The record that it gives. Without one, its result is not cached."""
    libraries: tuple[str, ...] = ()
    """Those whose versions matter, beside NumPy and ONNX's."""
    rank: int = 9
    """Of jobs that wait, the lowest rank goes first."""
    alone: bool = False
    """It looks at the clock, so nothing runs beside it."""
    user_code: bool = False
    """The files and variables that it reads are recorded."""
    processor: bool = False
    """Its result may differ on another kind of processor."""
    proof: bool = False
    """A nightly build does it anew, whatever the cache holds."""


@dataclass_transform(frozen_default=True)
class Job(Generic[R]):
    """`run` sees only the fields, so nothing can be left out of the key. Equal jobs are run once."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        dataclasses.dataclass(frozen=True)(cls)

    def needs(self) -> Needs:
        raise NotImplementedError

    def run(self, folder: Path) -> R:
        """Do the work in a worker process, and leave its files in the folder."""
        raise NotImplementedError

    def base(self) -> Job[None] | None:
        """Work that several jobs start from. It is done once, in a process that they are then forked from."""
        return None

    def reusable(self, result: R) -> bool:
        return True

    def key(self, hash_of: Callable[[Path], str]) -> dict[str, Any]:
        """By field. Files count by their content, wherever they lie."""

        def plain(value: Any) -> Any:
            if isinstance(value, Files):
                return value.hashes, value.main
            if isinstance(value, Path):
                return str(value), hash_of(value) if value.is_file() else None
            if isinstance(value, BaseModel):  # a key that was given can mean more than its default
                return plain(vars(value)), sorted(value.model_fields_set & {"dtype"})
            if dataclasses.is_dataclass(value):
                return plain(vars(value))
            if isinstance(value, Mapping):
                return {str(name): plain(item) for name, item in value.items()}
            return [plain(item) for item in value] if isinstance(value, list | tuple) else value

        needs, parts = self.needs(), {name.replace("_", " "): plain(value) for name, value in vars(self).items()}
        wanted = ("numpy", "onnx", *needs.libraries)
        parts["library versions"] = {
            name: number for name, number in host.versions().items() if name.startswith(wanted)
        }
        return parts | ({"the processor": host.cpu()} if needs.processor else {})


class Place(Protocol):
    """Where jobs run: this host, or a node of a cluster."""

    def do(self, job: Job[R], title: str = "") -> Entry[R]: ...


def with_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a job, in which `change` has seen each of its `Files` and other plain values."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Files | type):
        return dataclasses.replace(value, **{name: with_leaves(item, change) for name, item in vars(value).items()})
    return tuple(with_leaves(item, change) for item in value) if type(value) is tuple else change(value)
