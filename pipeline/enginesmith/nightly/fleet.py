"""A node of the cluster as a place to run jobs. It shares no disk and has no model code, so files travel as bytes."""

from __future__ import annotations

import dataclasses
import socket
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import enginesmith
from enginesmith import cuda
from enginesmith.core import folders, host
from enginesmith.core.errors import EnginesmithError, brief
from enginesmith.core.storage import Files
from enginesmith.core.targets import Setup
from enginesmith.jobs.cache import Entry
from enginesmith.jobs.job import Job, R, with_leaves
from enginesmith.jobs.run import Progress, Run, started
from enginesmith.nightly.cluster import Cluster, Kind
from enginesmith.runtime.engine import check_files


@dataclass
class Parcel:
    """`Files` on their way."""

    files: Files
    contents: dict[str, bytes]

    @classmethod
    def of(cls, files: Files) -> Parcel:
        return cls(files, {name: path.read_bytes() for name, path in files.paths().items()})

    def opened(self, scratch: Path) -> Files:
        home = Path(tempfile.mkdtemp(dir=scratch))
        for name, content in self.contents.items():
            (path := folders.inside(home, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        check_files(home, dict(self.files.hashes))
        return dataclasses.replace(self.files, folder=home)


@dataclass
class Node:
    run: Run
    cluster: Cluster
    kind: Kind
    node: dict[str, Any] = field(default_factory=dict)
    """The one that ran the last job."""

    def do(self, job: Job[R], title: str = "") -> Entry[R]:
        run, parcels = self.run, dict[str, Parcel]()

        def pack(leaf: Any) -> Any:
            for path in getattr(leaf.options, "plugins", ()) if isinstance(leaf, Setup) else ():
                parcels[str(path)] = Parcel.of(Files(path.parent, {path.name: run.cache.hash(path)}, path.name))
            if isinstance(leaf, Files):
                parcels[leaf.digest] = Parcel.of(leaf)

        with_leaves(job, pack)
        with run.step(f"{title or type(job).__name__.lower()} on {self.kind.resource}"):
            settings = enginesmith.__version__, run.timeout, run.cache.force
            answer, node = self.cluster.call(self.kind, run.deadline, _on_the_node, job, title, parcels, *settings)
        result, parcel, there, log = answer
        self.node = there | {"id": node, "resource": self.kind.resource}
        run.note(f"\n==== {title} on the node {there['name']}\n{log}")
        if isinstance(result, EnginesmithError):
            raise EnginesmithError(f"on the node {there['name']}: {result}")
        return Entry(result, parcel.opened(run.cache.scratch))


def _on_the_node(
    job: Job[Any], title: str, parcels: dict[str, Parcel], release: str, timeout: float, force: bool
) -> tuple[Any, Parcel, dict[str, Any], str]:
    if release != enginesmith.__version__:
        raise EnginesmithError(f"the node has Enginesmith {enginesmith.__version__}; install {release} there")
    try:
        with started(Progress(), "fleet", timeout, force) as run:
            run.proves_anew, here = True, {key: parcel.opened(run.cache.scratch) for key, parcel in parcels.items()}
            try:
                entry = run.do(with_leaves(job, lambda leaf: _settled(leaf, here)), title)
            except EnginesmithError as error:
                entry = Entry(error)
            there = host.describe() | {"name": socket.gethostname()}
            return entry.result, Parcel.of(entry.files), there, run.log.read_text("utf-8", "replace")
    except OSError as error:
        raise EnginesmithError(f"the node {socket.gethostname()} failed: {brief(error)}") from error


def _settled(leaf: Any, here: dict[str, Files]) -> Any:
    """Ray shows a job only the GPU that it was given, and has chosen its type already."""
    if isinstance(leaf, Files):
        return dataclasses.replace(leaf, folder=here[leaf.digest].folder)
    if not isinstance(leaf, Setup) or leaf.device_kind != "cuda":
        return leaf
    if plugins := getattr(leaf.options, "plugins", None):
        leaf = leaf.with_options({"plugins": [here[str(path)].path for path in plugins]})
    any_card = leaf.changed(device="cuda", gpu=None)  # with no working card, a backend may still build ahead of time
    return any_card if isinstance(cuda.find_card(any_card), str) else leaf.changed(device="cuda")
