"""`enginesmith refit`"""

from __future__ import annotations

from pathlib import Path

from enginesmith.cli import console
from enginesmith.stages import refit


def run(folder: Path, checkpoint: Path, out: Path | None, overrides: list[str], verbose: bool) -> int:
    result = refit.refit(folder, checkpoint, out, overrides, console.LiveProgress(verbose))
    console.show_report(result.report, result.folder, out or folder)
    return result.exit_status
