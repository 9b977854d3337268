"""What this machine is."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import re
import shlex
import time
from pathlib import Path
from typing import Any

from enginesmith.core import nvidia, packages

LIBRARIES = (
    "enginesmith", "torch", "torchvision", "timm", "transformers", "numpy", "pillow", "onnx", "onnx-ir", "onnxscript",
    "onnxruntime", "onnxruntime-gpu", "openvino", "nncf", "tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx",
    "tensorrt-rtx-cu12", "tensorrt-rtx-cu13",
)  # fmt: skip
_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "avx512_fp16", "amx_int8", "asimddp")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_counts() -> list[int]:
    return sorted({1, max(cores() // 4, 1), max(cores() // 2, 1), cores()})


def free_memory() -> int:
    """In bytes, within a container's limit."""
    free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    limits = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    texts = (path.read_text().strip() for path in limits if path.exists())
    return min([free, *(int(text) for text in texts if text.isdecimal())])


def has_driver() -> bool:
    return nvidia.library() is not None


@functools.cache
def _cpu_fields() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    return dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}


def splits_avx512() -> bool:
    """AMD's Zen 4 runs each such instruction in two halves, so it multiplies no faster than with AVX2."""
    fields = _cpu_fields()
    return (fields.get("vendor_id"), fields.get("cpu family")) == ("AuthenticAMD", "25")


def shares_cache(system: Path = Path("/sys/devices/system/cpu")) -> bool:
    """Whether this process's cores have one level 3 cache. A virtual machine may say so where they do not."""
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    lists = (system / f"cpu{core}/cache/index3/shared_cpu_list" for core in mine)
    return len({path.read_text() for path in lists if path.exists()}) <= 1


@functools.cache
def cpu() -> dict[str, Any]:
    fields = _cpu_fields()
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() == "AVX2":  # caps OpenVINO's products and convolutions
        flags = [flag for flag in flags if flag == "avx2"]
    name = fields.get("model name") or platform.machine()
    return {"name": name, "cores": cores(), "features": [flag for flag in _FEATURES if flag in flags]}


def others_seconds() -> float:
    """Processor time, from some fixed moment, that our cores gave to other processes or that a hypervisor took."""
    if not (status := Path("/proc/stat")).exists():
        return 0.0
    ours, ticks = {f"cpu{index}" for index in os.sched_getaffinity(0)}, 0
    for name, *counts in map(str.split, status.read_text().splitlines()):
        if name in ours:
            user, nice, system, _, _, interrupts, soft_interrupts, stolen = map(int, counts[:8])
            ticks += user + nice + system + interrupts + soft_interrupts + stolen
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def has_int8_instructions() -> bool:
    return any("vnni" in flag or flag in ("amx_int8", "asimddp") for flag in cpu()["features"])


@functools.cache
def versions() -> dict[str, str]:
    return {name: version for name in LIBRARIES if (version := packages.version(name))}


def install_command(*names: str) -> str:
    """With the versions that this release asks for. It works however Enginesmith itself was installed."""
    try:
        wanted = [line.partition(";")[0].strip() for line in importlib.metadata.requires("enginesmith") or ()]
    except importlib.metadata.PackageNotFoundError:
        wanted = []
    known = {packages.name_in(line): line for line in reversed(wanted)}  # a dependency's range, before an extra's
    return shlex.join(["pip", "install", *(known.get(name.replace("_", "-"), name) for name in names)])


def describe() -> dict[str, Any]:
    system = f"{platform.system()} {platform.machine()}"
    return {"cpu": cpu(), "system": system, "python": platform.python_version(), "versions": versions()}
