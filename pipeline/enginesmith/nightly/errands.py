"""What a node of the fleet does. It shares no disk and has no model code, so files come and go as bytes."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import enginesmith
from enginesmith import cuda
from enginesmith.config.schema import Benchmark
from enginesmith.core import folders
from enginesmith.core.errors import EnginesmithError, brief
from enginesmith.core.records import Report, TargetReport
from enginesmith.core.targets import Target
from enginesmith.jobs.run import Progress, Run, started
from enginesmith.nightly import gates
from enginesmith.runtime.engine import read_report
from enginesmith.stages import bench

PLUGINS = "plugins"


@dataclass
class Errand:
    files: dict[str, bytes]
    """Output folders, each with the one target, and its plugin libraries in `PLUGINS`."""
    target: str
    timeout: float
    force: bool = False
    release: str = field(default_factory=lambda: enginesmith.__version__)


@dataclass
class Made:
    record: TargetReport
    host: dict[str, Any]
    files: dict[str, bytes]
    log: str


def make(errand: Errand, options: Benchmark | None) -> Made:
    """Build, verify and time."""
    with _unpacked(errand) as (run, root):
        report, home = bench.bench(run, root, options)
        (record,), prefix = report.targets, f"{home.relative_to(root).as_posix()}/"
        files = {
            name.removeprefix(prefix): (root / name).read_bytes() for name in record.files if name.startswith(prefix)
        }
        record.artifact = record.artifact and record.artifact.removeprefix(prefix)
        record.files = {name.removeprefix(prefix): digest for name, digest in record.files.items()}
        return Made(record, report.host | {"name": socket.gethostname()}, files, run.log.read_text("utf-8", "replace"))


def race(errand: Errand, contestants: list[str], seconds: float) -> Any:
    with _unpacked(errand) as (run, root):
        return gates.race_here(run, [root / name for name in contestants], errand.target, seconds)


@contextlib.contextmanager
def _unpacked(errand: Errand) -> Iterator[tuple[Run, Path]]:
    if errand.release != enginesmith.__version__:
        raise EnginesmithError(f"the node has Enginesmith {enginesmith.__version__}; install {errand.release} there")
    try:
        with started(Progress(), errand.target, errand.timeout, errand.force) as run:
            root = Path(tempfile.mkdtemp(dir=run.cache.scratch))
            for name, content in errand.files.items():
                (path := folders.inside(root, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            for path in (root / name for name in errand.files if os.path.basename(name) == "report.json"):
                _settle(read_report(path.parent), root / PLUGINS).write(path)
            yield run, root
    except OSError as error:
        raise EnginesmithError(f"the node {socket.gethostname()} failed: {brief(error)}") from error


def _settle(report: Report, plugins: Path) -> Report:
    """Ray shows a job only the GPU that it was given, and has chosen its type already."""
    for record in report.targets:
        if "plugins" in record.options:
            record.options["plugins"] = [str(plugins / Path(path).name) for path in record.options["plugins"]]
        if record.device.startswith("cuda"):
            record.device = "cuda"
            if isinstance(cuda.find_card(Target(backend="tensorrt", options=_binding(record))), str):
                record.gpu = None  # with no working card, TensorRT-RTX can still build ahead of time
    return report


def _binding(record: TargetReport) -> dict[str, Any]:
    return {key: value for key, value in record.options.items() if key == "cuda_binding"}
