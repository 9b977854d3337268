"""`refit`: a deploy of new weights that starts from what an output folder holds, and exports nothing."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginesmith.config.reading import Document
from enginesmith.config.schema import Accuracy, Config, source_kind
from enginesmith.config.targets import Target
from enginesmith.core import folders
from enginesmith.core.errors import ConfigError, EnginesmithError
from enginesmith.core.records import Report, Skeleton
from enginesmith.core.storage import SKELETON, SKELETON_GRAPH
from enginesmith.jobs.run import Progress, started
from enginesmith.jobs.workers import Pool
from enginesmith.report import secrets
from enginesmith.runtime.engine import host_reports, read_report
from enginesmith.stages import deploy, model, output
from enginesmith.stages.earlier import Earlier

_OF_THE_GRAPH = ("inputs", "outputs", "dims", "export", "wrap")
_IN_MEMORY = "enginesmith.frontend.sources.live:load"


def refit(
    folder: Path,
    checkpoint: Path,
    out: Path | None = None,
    overrides: Sequence[str] = (),
    progress: Progress | None = None,
    pool: Pool | None = None,
) -> deploy.Deployed:
    """A checkpoint that the graph cannot take raises an error, and nothing is written."""
    start, out = time.monotonic(), out or folder
    read_report(folder)
    if not checkpoint.is_file():
        raise ConfigError(f"{checkpoint} is not a file; give a checkpoint with the new weights")
    with started(progress or Progress(), folder.name, pool=pool) as run:
        with folders.locked(folder, writing=False):
            old = read_report(folder)
            stored, kept = _bundle(folder, old), run.cache.scratch / "skeleton"
            kept.mkdir()
            for name in (SKELETON, SKELETON_GRAPH):
                shutil.copyfile(folder / "bundle" / name, kept / name)
            records = [one for _, report in host_reports(folder, old) for one in report.targets] + old.targets
        config = _config(folder, stored, old, checkpoint, overrides)
        run.name, run.timeout = config.name, config.timeout
        output.check_destination(out, names := [target.name for target in config.targets])
        refilled = run.do(model.Refill.of(config, stored.exported, run.cache.files(kept)), "new weights")
        earlier = {name: Earlier(folder.absolute(), [one for one in records if one.name == name]) for name in names}
        done = deploy.execute(run, config, config.targets, exported=refilled, earlier=earlier)
        done.report.seconds = round(time.monotonic() - start, 1)
        with run.step("write"):
            done.folder = output.publish(out, done.report, done.files, run.cache, clear_hosts=True)
    return done


def _bundle(folder: Path, report: Report) -> output.StoredBundle:
    """The folder's bundle, if it has what a refit needs."""
    if output.BUNDLE not in report.files:
        cause = f"its deploy failed ({report.reason})" if report.reason else "it is not the whole output of a deploy"
        raise EnginesmithError(f"{folder} holds no model to refit, because {cause}")
    stored = output.StoredBundle.read(folder / output.BUNDLE)
    advice = "Deploy with the new checkpoint as model.checkpoint"
    if source_kind(stored.config["model"]["source"]) == "onnx":
        raise ConfigError(
            f"{folder} was deployed from an ONNX file, so there is no PyTorch model to load a checkpoint into. Deploy "
            "an ONNX file that has the new weights"
        )
    if f"bundle/{SKELETON}" not in report.files:
        raise EnginesmithError(
            f"{folder} comes from an earlier release, which did not keep what refit needs. {advice}; the folder that "
            "this writes can be refitted"
        )
    if unfit := Skeleton.read(folder / "bundle" / SKELETON).unfit:
        raise EnginesmithError(f"{folder} cannot be refitted: its graph could not be kept ({unfit}). {advice}")
    return stored


def _config(
    folder: Path, stored: output.StoredBundle, report: Report, checkpoint: Path, overrides: Sequence[str]
) -> Config:
    """The deploy's config, with the inputs and the targets that the folder really has."""
    keys, signature = _with_secrets(stored.config), stored.exported.signature
    keys["model"]["python_path"] = list(filter(os.path.exists, keys["model"]["python_path"]))
    if not keys.get("wrap", {}).get("before"):  # or the engine's inputs are not the model's
        keys["inputs"] = {spec.name: spec.model_dump(exclude={"name"}) for spec in signature.inputs}
        keys["dims"] = {name: dim.model_dump() for name, dim in signature.dims.items()}
    keys["benchmark"] = keys["benchmark"] or False
    defaults = Accuracy().model_dump()  # a limit that is given and cannot be applied brings a warning
    keys["accuracy"] = {key: value for key, value in keys["accuracy"].items() if value != defaults.get(key)}
    floats = {target["name"]: target["keep_fp32"] for target in keys["targets"]}
    keys["targets"] = [
        one.model_dump(include=set(Target.model_fields)) | {"keep_fp32": floats.get(one.name)} for one in report.targets
    ]
    document = Document(str(folder / output.BUNDLE), Path.cwd(), keys)
    for assignment in overrides:
        if (key := re.split(r"[.\[=]", assignment.strip())[0].lower()) in _OF_THE_GRAPH:
            raise ConfigError(f"--set {key}: a refit keeps the graph that was exported; deploy to change this")
        document.override(assignment)
    if isinstance(keys["model"], dict):
        keys["model"]["checkpoint"] = str(checkpoint)
    try:
        config = document.validate(Config)
    except ConfigError as error:
        causes = str(error).replace("; paths are relative to the config file", "")
        causes = causes.replace(f"{document.label}:1: ", f"the config of {folder}: ")
        raise ConfigError(f"{causes}\nChange a key of that config with --set KEY=VALUE") from None
    if config.model.source == _IN_MEMORY:
        raise ConfigError(
            f"{folder} was deployed from a module in memory, which it does not hold. Name a function that builds the "
            "module, with --set model.source=file.py:factory --set model.args={}, or deploy again"
        )
    return config


def _with_secrets(value: Any) -> Any:
    """A copy of a stored config, with the values that were kept out of it taken from the environment again."""
    if isinstance(value, dict):
        return {key: _with_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_secrets(item) for item in value]
    for name in re.findall(r"\$\{(\w+)\}", value) if isinstance(value, str) else ():
        if secrets.redact(secret := os.environ.get(name, "")) != secret:
            value = value.replace(f"${{{name}}}", secret)
    return value
