"""NVIDIA's driver, asked directly: a Jetson may lack nvidia-smi, and a binding may be the very thing that is wrong."""

from __future__ import annotations

import ctypes
import functools
import platform
import sys
from pathlib import Path

Release = tuple[int, ...]
_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver() -> Release | None:
    """The newest CUDA that the driver runs. Asking does not start CUDA, so the process may still fork."""
    number, cuda = ctypes.c_int(), library()
    if cuda is None or cuda.cuDriverGetVersion(ctypes.byref(number)) or not number.value:
        return None
    return number.value // 1000, number.value % 1000 // 10


def cards() -> tuple[int, dict[str, Release]]:
    """The status with which CUDA starts, and the compute capability of each type of card."""
    count, device, part, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if (cuda := library()) is None or driver() is None:
        return 0, {}
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return status, {}
    found: dict[str, Release] = {}
    for index in range(count.value):
        if status := cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetName(name, len(name), device):
            return status, found
        capability = []
        for attribute in _CAPABILITY:
            if status := cuda.cuDeviceGetAttribute(ctypes.byref(part), attribute, device):
                return status, found
            capability.append(part.value)
        found[name.value.decode(errors="replace")] = tuple(capability)
    return 0, found


def load_libraries(major: int) -> list[str]:
    """Load what ONNX Runtime's CUDA provider links to, and name the files that are missing.

    It looks only in its own site-packages, and torch's copies may lie in another.
    """
    names = [f"{name}.so.{major}" for name in ("cudart", "cublasLt", "cublas")] + ["curand.so.10", "cudnn.so.9"]
    missing = []
    for file in (f"lib{name}" for name in names + (["cufft.so.11"] if major == 12 else [])):
        in_wheels = (path for folder in filter(None, sys.path) for path in Path(folder).glob(f"nvidia/*/lib/{file}"))
        try:
            ctypes.CDLL(str(next(in_wheels, file)))
        except OSError:
            missing.append(file)
    return missing


def is_jetson() -> bool:
    return "tegra" in platform.release() or Path("/etc/nv_tegra_release").exists()
