"""Enginesmith: from an unedited PyTorch model to verified engines."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["ConfigError", "DeployFailed", "Engine", "EnginesmithError", "deploy", "load", "refit"]

# These libraries report usage from the moment they are imported, so the switches come before everything else.
os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",
    NNCF_CI="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)

if TYPE_CHECKING:
    from enginesmith.api import DeployFailed, deploy, refit
    from enginesmith.core.errors import ConfigError, EnginesmithError
    from enginesmith.runtime.engine import Engine, load

_HOMES = dict.fromkeys(("deploy", "refit", "DeployFailed"), "api")
_HOMES |= dict.fromkeys(("load", "Engine"), "runtime.engine")
_HOMES |= dict.fromkeys(("ConfigError", "EnginesmithError"), "core.errors")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'enginesmith' has no attribute {name!r}")
    return getattr(importlib.import_module(f"enginesmith.{_HOMES[name]}"), name)
