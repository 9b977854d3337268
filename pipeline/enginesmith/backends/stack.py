"""A host's driver, cards and wheels, and the wheels that would suit it.

The installer reads this before anything is installed, so it needs only the standard library.
"""

from __future__ import annotations

import platform
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from enginesmith.core import host, nvidia, packages
from enginesmith.core.nvidia import Release

OLDEST_TORCH, NEWEST_TORCH, OLDEST_TENSORRT = (2, 9), (2, 14), (10, 3)
TURING = (7, 5)  # the oldest card of CUDA 13, and of TensorRT from 10.5 on
# PyPI's torch is built for CUDA 13 from 2.11 on, and its onnxruntime-gpu from 1.27 on.
BUILDS = {
    12: {
        "torch": "torch==2.9.1",
        "torchvision": "torchvision==0.24.1",
        "cuda-bindings": "cuda-bindings>=12.9,<13",
        "onnxruntime-gpu": "onnxruntime-gpu>=1.23.2,<1.27",
        "tensorrt": "tensorrt-cu12>=10.3,<12",
        "tensorrt-rtx": "tensorrt-rtx-cu12>=1.7,<2",
    },
    13: {
        "torch": "torch==2.14.1",
        "torchvision": "torchvision==0.29.1",
        "cuda-bindings": "cuda-bindings>=13,<14",
        "onnxruntime-gpu": "onnxruntime-gpu>=1.28,<2",
        "tensorrt": "tensorrt-cu13>=10.13,<12",
        "tensorrt-rtx": "tensorrt-rtx-cu13>=1.7,<2",
    },
}
# The distributions that write one module's files.
FAMILIES = {
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime"),
    **{
        name: (name, *(f"{name}-cu{major}{part}" for major in BUILDS for part in ("", "-bindings", "-libs")))
        for name in ("tensorrt", "tensorrt-rtx")
    },
}
_OTHERS = ("torch", "torchvision", "numpy", "cuda-bindings")


@dataclass(frozen=True)
class Stack:
    driver: Release | None = None
    """The newest CUDA that the driver runs."""
    cards: Mapping[str, Release] = field(default_factory=dict)
    """Compute capabilities, by name."""
    status: int = 0
    """CUDA's error number, if the driver does not start."""
    versions: Mapping[str, str] = field(default_factory=dict)
    built_for: Mapping[str, Release] = field(default_factory=dict)
    """The CUDA of torch and of onnxruntime-gpu, which their versions do not tell."""
    python: Release = (3, 11)
    machine: str = "x86_64"
    jetson: bool = False
    lacks: Sequence[str] = ()
    """The libraries of CUDA that onnxruntime-gpu needs and cannot load."""

    @classmethod
    def here(cls, cards: Mapping[str, Release] | None = None, libraries: bool = False) -> Stack:
        """Unless it is given the cards, this starts CUDA, which a forked process then cannot use."""
        status, cards = nvidia.cards() if cards is None else (0, cards)
        names = (*_OTHERS, *(name for family in FAMILIES.values() for name in family))
        versions = {name: version for name in names if (version := packages.version(name))}
        builds = {
            "torch": packages.constant("torch", "version.py", "cuda"),
            "onnxruntime-gpu": packages.constant("onnxruntime", "capi/build_and_package_info.py", "cuda_version"),
        }
        built_for = {name: packages.release(cuda) for name, cuda in builds.items() if cuda and name in versions}
        driver, provider = nvidia.driver(), built_for.get("onnxruntime-gpu")
        lacks = nvidia.load_libraries(provider[0]) if libraries and driver and provider else ()
        system = sys.version_info[:2], platform.machine(), nvidia.is_jetson()
        return cls(driver, cards, status, versions, built_for, *system, lacks)

    def release(self, package: str) -> Release:
        """Of whichever distribution provides it; empty if none does."""
        return packages.release(next(map(self.versions.get, self.providers(package)), None))

    def providers(self, package: str) -> list[str]:
        return [name for name in FAMILIES.get(package, (package,)) if name in self.versions]

    @property
    def oldest_card(self) -> Release:
        return min(self.cards.values(), default=TURING)

    @property
    def cuda(self) -> int:
        """The major release of CUDA to install for. A driver also runs what was built for older ones."""
        if self.driver is None:
            return 13
        if self.driver < (13,) or self.oldest_card < TURING:
            return 12
        # onnxruntime-gpu shares torch's CUDA libraries, and has no build for CUDA 13 on Python 3.10.
        shared = self.built_for.get("torch", (12,) if self.python < (3, 11) else (13,))
        return 12 if shared < (13,) and self.machine == "x86_64" else 13

    def requirement(self, package: str) -> str:
        if package == "tensorrt" and self.oldest_card < TURING:
            return "tensorrt-cu12>=10.3,<10.5"
        if package == "tensorrt" and self.cuda == 12 and self.machine == "aarch64":
            return "tensorrt-cu12>=10.5,<10.13.1"  # the only ones with wheels for Arm servers
        if package == "tensorrt" and self.cuda == 12 and max(self.cards.values(), default=TURING) >= (10,):
            return "tensorrt-cu12>=10.8,<12"
        if package == "onnxruntime-gpu" and self.python < (3, 11):
            return BUILDS[12][package]
        return BUILDS[self.cuda][package]

    def install(self, *names: str) -> str:
        """The command that puts the right build of these packages in place of any other."""
        if self.jetson and "tensorrt" in names:
            wheels = [name for name in self.providers("tensorrt") if "-cu" in name]
            return _removal([*wheels, "tensorrt"] if wheels else []) + "sudo apt install python3-libnvinfer"
        old = [one for name in names for one in self.providers(name.removesuffix("-gpu"))]
        return _removal(old) + shlex.join(["pip", "install", *map(self.requirement, names)])


def install_command(package: str) -> str:
    """With the build for this host's driver, where there is one."""
    return (
        Stack.here({}).install(package) if nvidia.driver() and package in BUILDS[12] else host.install_command(package)
    )


def torchvision_for(torch: Release) -> str:
    return f"torchvision==0.{torch[1] + 15}.*"


def _removal(names: list[str]) -> str:
    return f"pip uninstall -y {' '.join(names)} && " if names else ""
