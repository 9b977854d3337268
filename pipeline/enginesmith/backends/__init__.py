"""The backends. Each describes itself in a `Backend`, and only its driver imports the vendor's library."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata

from enginesmith.backends.onnxruntime import ONNXRUNTIME
from enginesmith.backends.openvino import OPENVINO
from enginesmith.backends.spec import Backend, Driver, Form, Grids, Runner
from enginesmith.backends.tensorrt import TENSORRT, TENSORRT_RTX
from enginesmith.core.errors import ConfigError, brief
from enginesmith.core.fields import Section
from enginesmith.core.records import Built, Capability
from enginesmith.core.storage import copy_graph
from enginesmith.core.targets import Setup

__all__ = ["Backend", "Built", "Capability", "Driver", "Form", "Grids", "Runner", "Section", "Setup", "copy_graph"]

BUILT_IN = {one.name: one for one in (ONNXRUNTIME, OPENVINO, TENSORRT, TENSORRT_RTX)}
ENTRY_POINTS = "enginesmith.backends"
JUDGE = ONNXRUNTIME  # on the CPU, it runs every graph that is compared
DEFAULT_TARGETS = ({"backend": OPENVINO.name}, {"backend": TENSORRT.name, "precision": "fp16", "optional": True})


def names() -> list[str]:
    return [*BUILT_IN, *importlib.metadata.entry_points(group=ENTRY_POINTS).names - BUILT_IN.keys()]


@functools.cache
def named(name: str) -> Backend:
    try:
        found: Backend = BUILT_IN.get(name) or importlib.metadata.entry_points(group=ENTRY_POINTS)[name].load()
    except Exception as error:
        raise ConfigError(f"the backend '{name}' cannot be loaded ({brief(error, 160)}); reinstall it") from error
    return found


def driver(setup: Setup) -> Driver:
    return importlib.import_module(named(setup.backend).driver)


def form(setup: Setup) -> Form:
    found = named(setup.backend).forms[setup.device_kind, setup.precision]
    assert isinstance(found, Form)
    return found
