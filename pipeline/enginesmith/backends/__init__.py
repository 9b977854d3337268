"""One module for each runtime. Only that module imports the vendor's library, and only when it is called."""

from __future__ import annotations

import importlib
import importlib.metadata
from pathlib import Path
from typing import Any, Protocol, Self, cast

from enginesmith.core import host
from enginesmith.core.records import Built, Capability, Signature
from enginesmith.core.samples import Arrays
from enginesmith.core.targets import Target

MODULES = {"onnxruntime": "onnxruntime", "openvino": "openvino", "tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt"}
DISTRIBUTIONS = {
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime"),
    "openvino": ("openvino",),
    "tensorrt": ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
    "tensorrt-rtx": ("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"),
}


class Runner:
    """An open engine: named arrays in, named arrays that the caller owns out. Calls are thread-safe."""

    concurrency = 1
    """How many calls can usefully run at once."""

    def __call__(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def details(self) -> dict[str, Any]:
        """What the runtime says that it really uses."""
        return {}

    def input_shapes(self) -> dict[str, tuple[str, list[int | None]]]:
        """Each input's type and shape as the file declares it, with None for a dynamic size."""
        raise NotImplementedError

    def device_times(self, inputs: Arrays) -> dict[str, float] | None:
        """Make one call and give the milliseconds of its parts on the GPU; None on a CPU."""
        return None

    def close(self) -> None:
        """Most runtimes free an engine with its last reference, which a call in another thread may still hold."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Backend(Protocol):
    def probe(self, target: Target) -> Capability: ...

    def build(self, graph: Path, folder: Path, target: Target, signature: Signature) -> Built: ...

    def open_artifact(self, artifact: Path, target: Target, throughput: bool = False) -> Runner: ...

    def layer_times(self, artifact: Path, target: Target, inputs: Arrays) -> list[tuple[str, str, float]]: ...


def backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"enginesmith.backends.{MODULES[name]}.driver"))


def installed(name: str) -> dict[str, str]:
    """The versions of a backend's wheels, found without importing them."""
    found = {}
    for distribution in DISTRIBUTIONS[name]:
        try:
            found[distribution] = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def version(name: str) -> str | None:
    return next(iter(installed(name).values()), None)


def missing(name: str) -> Capability:
    wheel = DISTRIBUTIONS[name][0]
    driver = "an NVIDIA GPU and " if name == "tensorrt" else ""
    return Capability(reason=f"needs {driver}the {wheel} package: {host.install_command(wheel)}")
