"""`enginesmith.deploy`"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from enginesmith.config.reading import Document, read_config
from enginesmith.config.schema import Config
from enginesmith.errors import ConfigError, EnginesmithError
from enginesmith.records import Report
from enginesmith.stages import deploy as stages


class DeployFailed(EnginesmithError):
    """A model or a target failed. `report` has the whole run, and `folder` its files."""

    def __init__(self, report: Report, folder: Path) -> None:
        super().__init__(report.reason)
        self.report, self.folder = report, folder


def deploy(
    config: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    only: Sequence[str] = (),
    require: Sequence[str] = (),
    force: bool = False,
) -> Report:
    """What `enginesmith deploy` does, for a config file or a mapping of the same keys."""
    if isinstance(config, Mapping):
        document = Document("config", Path.cwd(), dict(config))
        for assignment in overrides:
            document.override(assignment)
        settings = document.validate(Config)
    else:
        settings = read_config(Path(config), overrides)
    result = stages.deploy(settings, None if out is None else Path(out), only, require, force)
    if result.exit_status == ConfigError.exit_status:
        raise ConfigError(result.report.reason)
    if result.exit_status:
        raise DeployFailed(result.report, result.folder)
    return result.report
