"""DLPack capsules: reading another library's, and making our own.

Python cannot write a safe deleter, since one may run while an exception is pending or the interpreter shuts down. So a
borrowed capsule is never consumed, and frees itself; and ours are NumPy's, with the device put right.
"""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from enginesmith.core.errors import ConfigError, brief

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # DLDeviceType
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}  # DLDataTypeCode
_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLTensor, which also begins a DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def described_by(capsule: Any) -> _Tensor:
    """The capsule's own record, which lives only as long as the capsule."""
    if _is_capsule(capsule, _PLAIN):
        return _Tensor.from_address(_address(capsule, _PLAIN))
    if not _is_capsule(capsule, _VERSIONED):
        raise BufferError("its __dlpack__ gave no unused DLPack capsule")
    managed = _Versioned.from_address(_address(capsule, _VERSIONED))
    if managed.major != 1:
        raise BufferError(f"it uses DLPack {managed.major}, and only 1 is known")
    tensor: _Tensor = managed.tensor
    return tensor


def storage(dtype: str) -> np.dtype[Any]:
    """NumPy has no BF16, so its bits travel as uint16."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def on_gpu(given: Any) -> bool:
    """Whether NumPy cannot read it where it is."""
    if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack_device__"):
        return False
    return given.__dlpack_device__()[0] not in (CPU, PINNED)


@dataclass(frozen=True)
class Borrowed:
    """A caller's tensor, whose memory stays valid while this lives."""

    name: str
    pointer: int
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    capsule: Any

    def require(self, dtype: str) -> None:
        if self.dtype != dtype:
            raise ConfigError(
                f"input '{self.name}' is {self.dtype}, and the engine takes {dtype}. "
                "A tensor on the GPU is not converted, so convert it first"
            )


def borrow(name: str, given: Any, index: int, stream: int) -> Borrowed:
    """An input on cuda:`index`. Its library makes `stream` wait for the work that the caller has queued."""
    kind, there = given.__dlpack_device__()
    if kind not in (CUDA, MANAGED) or there != index:
        place = f"cuda:{there}" if kind in (CUDA, MANAGED) else f"a device that is not CUDA's (DLPack type {int(kind)})"
        raise ConfigError(f"input '{name}' is on {place}, and the engine runs on cuda:{index}; move it there")
    try:
        try:
            capsule = given.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a library from before DLPack 1.0
            capsule = given.__dlpack__(stream=stream)
        return read(name, capsule)
    except ConfigError:
        raise
    except Exception as error:  # each library has its own kinds
        raise ConfigError(f"input '{name}' cannot be read by DLPack: {brief(error, 200)}") from error


def read(name: str, capsule: Any) -> Borrowed:
    tensor = described_by(capsule)
    shape = tuple(tensor.shape[: tensor.rank])
    if tensor.strides and math.prod(shape):
        strides = tensor.strides[: tensor.rank]
        if any(size > 1 and strides[axis] != math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)):
            raise ConfigError(
                f"input '{name}' is not contiguous (shape {list(shape)}, strides {strides}). "
                "Make it so first, as with PyTorch's .contiguous()"
            )
    family = next((word for word, code in _CODES.items() if code == tensor.code), None)
    dtype = f"{family}{tensor.bits}" if family else f"of DLPack's type {tensor.code}"
    dtype = ("bool" if dtype == "bool8" else dtype) + (f" x {tensor.lanes}" if tensor.lanes != 1 else "")
    size = math.prod(shape) * tensor.bits // 8
    return Borrowed(name, tensor.data + tensor.byte_offset, shape, dtype, size, capsule)


class _Memory:
    """Shows an address to NumPy, which keeps this object, and so `owner`, for as long as it is in use."""

    def __init__(self, owner: object, pointer: int, shape: tuple[int, ...], dtype: str) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3, "data": (pointer, False), "shape": shape, "typestr": storage(dtype).str
        }  # fmt: skip


def why_not_lend() -> str | None:
    """Before 1.25 NumPy makes no capsule of booleans, and before 1.22, as in JetPack 6, none at all."""
    if np.lib.NumpyVersion(np.__version__) < "1.25.0":
        return f"results by DLPack need NumPy 1.25 or later, not {np.__version__}: pip install 'numpy>=1.26,<2'"
    return None


def lend(
    owner: object, pointer: int, shape: tuple[int, ...], dtype: str, device: tuple[int, int], version: Any = None
) -> Any:
    """A capsule that keeps `owner` alive until its consumer lets go. `version` is the latest that it reads."""
    if reason := why_not_lend():
        raise BufferError(reason)
    # The array is never named or read: its address is not the host's.
    export: Any = np.asarray(_Memory(owner, pointer, shape, dtype)).__dlpack__
    try:
        capsule = export(max_version=version)
    except TypeError:  # NumPy before 2.1
        capsule = export()
    tensor = described_by(capsule)
    tensor.device_type, tensor.device_index = device
    if dtype == "bfloat16":
        tensor.code = _CODES["bfloat"]
    return capsule
