"""A store's folders.

nights/N/CONFIG/        that night's output folder
engines/HASH/           an output folder with one promoted engine
latest/CONFIG/TARGET    a link to the newest of those, which `enginesmith.load` opens
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from enginesmith.core import folders, storage
from enginesmith.core.records import Report, TargetReport
from enginesmith.nightly.history import Result
from enginesmith.report import secrets
from enginesmith.runtime import ranking
from enginesmith.runtime.engine import check_files


def engine_hash(report: Report, target: TargetReport) -> str:
    """Of the bytes, and of all that decides how they run and what they accept."""
    fields = {"name", "backend", "precision", "device", "gpu", "dims", "options", "hardware", "files"}
    settings = target.model_dump(include=fields)
    return storage.value_hash([report.name, report.signature, settings, target.tuning and target.tuning.options])[:24]


def keep(store: Path, out: Path, report: Report, target: TargetReport) -> None:
    """Copy the very bytes that passed to a folder named by their hash, with samples to race them on.

    An engine that is there already gets tonight's record.
    """
    folder = store / "engines" / engine_hash(report, target)
    names = [*target.files, *(name for name in report.files if name.startswith("bundle/samples/"))]
    alone = target.model_copy(update={"graph": None, "graph_files": {}})
    kept = report.model_copy(update={"targets": [alone], "files": names, "reason": None, "photographs": []})
    ranking.conclude(kept)
    folder.mkdir(parents=True, exist_ok=True)
    outdated = {f"bundle/samples/{name}" for name in storage.files_in(folder / "bundle/samples")} - set(names)
    with folders.locked(folder), folders.change(folder, outdated) as staging:
        for name in names:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(out / name, staging / name)
        check_files(staging, target.files)
        secrets.cleaned(kept).write(staging / "report.json")


def link(store: Path, result: Result) -> None:
    latest = store / "latest" / result.config / result.target
    latest.parent.mkdir(parents=True, exist_ok=True)
    (new := latest.with_name(f".{latest.name}")).unlink(missing_ok=True)
    new.symlink_to(f"../../engines/{result.engine}")
    os.replace(new, latest)


def prune(store: Path, results: Iterable[Result], first_kept: int) -> None:
    """Drop older nights' folders, and engines that are neither recent, nor the latest, nor the baseline."""
    needed: dict[object, str | None] = {}
    for result in (result for result in results if result.outcome == "promoted"):
        key = (result.config, result.target, result.hardware)
        needed[key] = result.engine
        if result.baseline:
            needed[key, "baseline"] = result.engine
        if result.night >= first_kept:
            needed[key, result.night] = result.engine
    old = [path for path in store.glob("nights/*") if path.name.isdecimal() and int(path.name) < first_kept]
    engines = (report.parent for report in store.glob("engines/*/report.json"))
    unused = [path for path in engines if path.name not in needed.values()]
    for path in old + unused:
        shutil.rmtree(path, ignore_errors=True)
