"""Running the command as a user would, and watching what it costs."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ENGINESMITH = str(Path(sys.executable).with_name("enginesmith"))


def with_cache(folder: Path) -> dict[str, str]:
    return os.environ | {"ENGINESMITH_CACHE": str(folder / "cache")}


def watched(folder: Path, *args: str) -> tuple[float, int]:
    """The seconds that a command takes, and the peak proportional set size of all its processes together.

    That size counts mapped files, and counts pages that forks share once.
    """
    start, peak = time.monotonic(), 0
    with subprocess.Popen([ENGINESMITH, *args], cwd=folder, env=with_cache(folder), stdout=sys.stderr) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"enginesmith {' '.join(args)} exited with {process.returncode}")
    return time.monotonic() - start, peak
