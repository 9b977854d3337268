"""`enginesmith.deploy` and `enginesmith.refit`"""

from __future__ import annotations

import copy
import importlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginesmith.config.reading import Document, read_config
from enginesmith.config.schema import Config
from enginesmith.core.errors import ConfigError, EnginesmithError, file_trouble
from enginesmith.core.records import Report
from enginesmith.stages import deploy as stages
from enginesmith.stages import refit as refitting

if TYPE_CHECKING:
    import torch


class DeployFailed(EnginesmithError):
    """A model or a target failed. `report` has the whole run, and `folder` its files."""

    def __init__(self, report: Report, folder: Path) -> None:
        super().__init__(report.reason)
        self.report, self.folder = report, folder


def deploy(
    config: str | os.PathLike[str] | Mapping[str, Any] | torch.nn.Module,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    only: Sequence[str] = (),
    require: Sequence[str] = (),
    force: bool = False,
    example_inputs: Any = None,
    **keys: Any,
) -> Report:
    """What `enginesmith deploy` does, for a config file, a mapping of the same keys, or a live module.

    A module comes with `example_inputs` (a tensor, a tuple or a dictionary), and any `keys` of a config.
    """
    if not isinstance(out, str | os.PathLike | None):
        raise ConfigError("deploy: the second argument is the output folder; pass examples as example_inputs=")
    with tempfile.TemporaryDirectory(prefix="enginesmith-") as scratch:
        if hasattr(config, "state_dict"):
            config = importlib.import_module("enginesmith.frontend.sources.live").settings(
                config, example_inputs, keys, Path(scratch)
            )
        elif keys or example_inputs is not None:
            raise ConfigError(
                f"deploy: {next(iter(keys), 'example_inputs')}= goes with a live module; put it in the config"
            )
        if isinstance(config, Mapping):
            document = Document("config", Path.cwd(), copy.deepcopy(dict(config)))
            for assignment in overrides:
                document.override(assignment)
            settings = document.validate(Config)
        else:
            settings = read_config(Path(config), overrides)
        try:
            result = stages.deploy(settings, None if out is None else Path(out), only, require, force)
        except OSError as error:
            raise EnginesmithError(file_trouble(error)) from error
    return _passed(result)


def refit(
    folder: str | os.PathLike[str],
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
) -> Report:
    """What `enginesmith refit` does: put a checkpoint's weights into a folder's engines, and verify them anew."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise ConfigError("refit: the second argument is a checkpoint's path; write the weights with torch.save")
    try:
        return _passed(refitting.refit(Path(folder), Path(checkpoint), None if out is None else Path(out), overrides))
    except OSError as error:
        raise EnginesmithError(file_trouble(error)) from error


def _passed(result: stages.Deployed) -> Report:
    if result.exit_status == ConfigError.exit_status:
        raise ConfigError(result.report.reason)
    if result.exit_status:
        raise DeployFailed(result.report, result.folder)
    return result.report
