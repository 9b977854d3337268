"""The output folder. A run that is worse than what the folder holds goes beside it, not over it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginesmith.core import folders
from enginesmith.core.errors import ConfigError, EnginesmithError
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import Exported, Prepared, Report, Stored
from enginesmith.jobs.cache import Cache
from enginesmith.report import page, secrets
from enginesmith.runtime import ranking

REPORT, PAGE, BUNDLE = "report.json", "report.html", "bundle/bundle.json"
FAILED, STAND_INS = "failed", "stand-ins"


class StoredBundle(Stored):
    """bundle/bundle.json"""

    NEWEST = 2
    exported: Exported
    prepared: Prepared
    config: dict[str, Any]


def previous(folder: Path) -> Report | None:
    if not (folder / REPORT).exists():
        return None
    with contextlib.suppress(EnginesmithError):
        if {"format", "files"} <= (report := Report.read(folder / REPORT)).model_fields_set:
            return report
    raise ConfigError(f"{folder / REPORT} is not a report that this release can read; move it, or choose another --out")


def check_destination(out: Path, targets: Sequence[str]) -> None:
    """Refuse before the work, not after it."""
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(f"--out {out}: {existing} is not a folder that can be written")
    if existing == out:
        with folders.locked(out):
            kinds = ("onnx", "xml", "bin", "engine")
            likely = [f"{name}/model.{kind}" for name in ("bundle", *targets) for kind in kinds]
            _refuse_foreign(out, [PAGE, "deploy.log", *likely], previous(out))


def _refuse_foreign(folder: Path, names: Sequence[str], old: Report | None) -> None:
    for name in set(names) - set(old.files if old else ()):
        in_the_way = [folder / parent for parent in Path(name).parents if not (folder / parent).is_dir()]
        for path in filter(os.path.lexists, [folders.inside(folder, name), *in_the_way]):
            raise ConfigError(
                f"{path} was not written by Enginesmith and would be lost; move it, or choose another --out"
            )


def publish(
    out: Path, report: Report, files: dict[str, Path], cache: Cache, keep: Sequence[str] = (), clear_hosts: bool = False
) -> Path:
    """Write the run, and give the folder that it went to. Targets named in `keep` stay if the model is the same.

    `clear_hosts` removes what `bench` made for any other model, which nothing would load.
    """
    try:
        out.mkdir(parents=True, exist_ok=True)
        with folders.locked(out):
            old = previous(out)
            aside = None
            if old is not None and old.status == "passed":
                real = {t.name for t in old.targets if t.artifact and not t.stand_ins}
                spoils = any(t.stand_ins and t.name in real for t in report.targets)
                spoils |= bool(real) and all(t.stand_ins for t in report.targets) and not real <= set(keep)
                aside = FAILED if report.status != "passed" else STAND_INS if spoils else None
            if aside is None:
                outdated = _set_aside(out) + (_of_other_models(out, report) if clear_hosts else [])
                write(out, report, _carried(out, old, report, keep) | files, cache, also_remove=outdated)
                return out
            (out / aside).mkdir(exist_ok=True)
            with folders.locked(out / aside):
                write(out / aside, report, files, cache)
            return out / aside
    except OSError as error:
        raise EnginesmithError(f"cannot write {out}: {error.strerror}. What it held is unchanged") from error


def _carried(out: Path, old: Report | None, report: Report, keep: Sequence[str]) -> dict[str, Path]:
    kept = [t for t in (old.targets if old else ()) if t.name in keep and t.status != "failed"]
    if old is None or not kept:
        return {}
    if (old.model_hash, old.signature) != (report.model_hash, report.signature):
        removed = ", ".join(target.name for target in kept)
        report.warnings.append(f"the model has changed, so its earlier targets were removed: {removed}")
        return {}
    report.targets += kept
    report.findings += [f for f in old.findings if f.backend in {t.backend for t in kept} and f not in report.findings]
    ranking.conclude(report)
    names = [name for target in kept for name in target.files | target.graph_files]
    calibrated = any(one and (one.calibrated or one.fitted) for one in (PRECISIONS.get(t.precision) for t in kept))
    own = ("bundle/samples/for-", *["bundle/data/"] * calibrated)
    names += [name for name in old.files if name.startswith(own)]
    return {name: folders.inside(out, name) for name in names if (out / name).exists()}


def _set_aside(out: Path) -> list[str]:
    """The files of earlier runs that went beside the folder, which this one outdates."""
    names = []
    for aside in (FAILED, STAND_INS):
        with contextlib.suppress(EnginesmithError):
            if report := previous(out / aside):
                names += [f"{aside}/{name}" for name in (*report.files, REPORT)]
    return names


def _of_other_models(out: Path, report: Report) -> list[str]:
    names = []
    for home in out.glob("hosts/*"):
        with contextlib.suppress(EnginesmithError):
            if (added := previous(home)) and added.model_hash != report.model_hash:
                names += [f"hosts/{home.name}/{name}" for name in (*added.files, REPORT)]
    return names


def write(folder: Path, report: Report, files: dict[str, Path], cache: Cache, also_remove: Sequence[str] = ()) -> None:
    """Replace the folder's report and files in one step. The caller holds its lock."""
    old, copied = previous(folder), {}
    report.files = sorted({*files, PAGE})
    _refuse_foreign(folder, report.files, old)
    with folders.change(folder, [*(set(old.files if old else ()) - set(report.files)), *also_remove]) as staging:
        for name, source in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            if name == BUNDLE:
                secrets.cleaned(StoredBundle.read(source)).write(staging / name)
            elif source.suffix == ".log":
                (staging / name).write_text(secrets.redact(source.read_text("utf-8", "replace")), encoding="utf-8")
            elif cache.content(folder / name) != (digest := cache.hash(source)):
                shutil.copyfile(source, staging / name)
                copied[name] = digest
        clean = secrets.cleaned(report)
        clean.write(staging / REPORT)
        (staging / PAGE).write_text(page.render(clean, files), encoding="utf-8")
    for name, digest in copied.items():  # so that the next deploy need not read them
        cache.hash(folder / name, digest)
