"""`enginesmith doctor --self-test`"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import re
from pathlib import Path
from typing import Any, Literal

from enginesmith import backends
from enginesmith.cli import console
from enginesmith.core import host
from enginesmith.core.errors import ConfigError, EnginesmithError
from enginesmith.core.records import Stored
from enginesmith.jobs.run import Progress, started
from enginesmith.report import secrets
from enginesmith.stages.self_test import Line, SelfTest

FILE = Path("enginesmith-self-test.json")
_GPU_WHEELS = re.compile(r"cuda|nvidia|tensorrt", re.IGNORECASE)
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/etc/nv_tegra_release")


class Result(Stored):
    status: Literal["passed", "failed", "unfinished"]
    host: dict[str, Any]
    paths: list[Line]


def run(out: Path | None = None, verbose: bool = False) -> int:
    out, result = out or FILE, Result(status="unfinished", host=_host(), paths=[])
    if out.exists() and not _is_result(out):
        raise ConfigError(f"{out} exists, and is no result of a self-test; choose another --out")
    _write(result, out)
    with started(console.LiveProgress(True) if verbose else Progress(), "self-test", timeout=600, force=True) as work:
        for backend in backends.names():
            for line in SelfTest(work, work.log).lines(backend):
                console.say(f"{line.name}: {line.status}", "dim", stderr=True)
                result.paths.append(line)
                _write(result, out)  # so that a hang, or a driver that takes the host down, leaves what is known
    failed = sum(line.status == "failed" for line in result.paths)
    result.status = "failed" if failed else "passed"
    _write(result, out)

    console.say()
    console.table(("path", "status", "error", "call, ms", "GPU, ms", "why not, or on what"), map(_cells, result.paths))
    ran = {line.target.hardware for line in result.paths if line.status == "verified" and line.target}
    console.say("\nIt ran on " + ", ".join(sorted(filter(None, ran))) if any(ran) else "\nNothing ran on a GPU.")
    outcome = f"{failed} of {len(result.paths)} paths failed" if failed else "No path failed"
    console.say(f"{outcome}. Attach {out} to a bug report.", "bold")
    return int(bool(failed))


def _is_result(path: Path) -> bool:
    try:
        return path.is_file() and bool(Result.read(path))
    except EnginesmithError:
        return False


def _cells(line: Line) -> list[str]:
    figures = ("" if one is None else f"{one:.3g}" for one in (line.error, line.latency_ms, line.compute_ms))
    where = line.target.hardware if line.target else None
    return [line.name, line.status, *figures, secrets.redact(line.reason or where or "")]


def _host() -> dict[str, Any]:
    """Neither its name nor its environment."""
    found: dict[str, Any] = host.describe()
    wheels = ((str(one.metadata["Name"]), one) for one in importlib.metadata.distributions())
    found["versions"] = found["versions"] | {name: one.version for name, one in wheels if _GPU_WHEELS.search(name)}
    for path in _DRIVER_FILES:
        with contextlib.suppress(OSError):  # after the date, the first has the name of the machine that built it
            found.setdefault("driver", Path(path).read_text().partition("\n")[0].partition("Release Build")[0].strip())
    return found


def _write(result: Result, out: Path) -> None:
    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return re.sub(home, "~", secrets.redact(value)) if isinstance(value, str) else value

    home = re.escape(os.path.expanduser("~").rstrip("/") or "~") + r"(?![\w.-])"
    out.write_text(json.dumps(clean(result.model_dump(mode="json")), indent=1) + "\n", encoding="utf-8")
