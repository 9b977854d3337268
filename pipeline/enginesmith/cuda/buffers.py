"""A tensor's memory on the card, and its page-locked twin on the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from enginesmith.cuda import dlpack
from enginesmith.cuda.device import CudaError, Device
from enginesmith.cuda.tensors import widened

TYPES = {
    "FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "INT64": "int64", "INT32": "int32", "INT8": "int8", "UINT8": "uint8",
}  # fmt: skip


class Buffer:
    """Grows to the largest size asked for. Nothing here may be called while its stream has work queued."""

    def __init__(self, device: Device, name: str, kind: str) -> None:
        if kind not in TYPES:
            raise CudaError(f"tensor '{name}' has type {kind}, which NumPy cannot hold")
        self.device, self.name, self.kind = device, name, kind
        self.dtype = dlpack.storage(TYPES[kind])
        self.shape: tuple[int, ...] = ()
        self.pointer = self._capacity = 0
        self._host: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reserve(self, size: int) -> int:
        """Room on the card. An empty tensor gets a byte too, since TensorRT refuses a null address."""
        if max(size, 1) > self._capacity:
            self._free_device()
            self.pointer, self._capacity = self.device.allocate(max(size, 1)), max(size, 1)
        return self.pointer

    @property
    def host(self) -> np.ndarray:
        """The pinned bytes of the current shape."""
        if self._host is None or self._host.size < self.nbytes:
            self._free_host()
            self._host = self.device.allocate_pinned(max(self.nbytes, 1))
        return self._host[: self.nbytes]

    def write(self, given: Any) -> None:
        """Copy an array of any layout into pinned memory, in C order and in the engine's type."""
        array = np.asarray(given)
        wanted = np.dtype(np.float32) if self.kind == "BF16" else self.dtype
        if array.dtype != wanted:
            with np.errstate(all="ignore"):
                converted = array.astype(wanted) if array.dtype.kind in "biuf" else None
            if converted is None or (wanted.kind != "f" and not np.array_equal(converted, array)):
                raise CudaError(f"input '{self.name}' holds {array.dtype} values that do not fit the engine's {wanted}")
            array = converted
        if self.kind == "BF16":
            bits = array.view(np.uint32)
            array = np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
        self.shape = array.shape
        np.copyto(self.host.view(self.dtype).reshape(self.shape), array)

    def read(self) -> np.ndarray:
        """A copy that the caller owns."""
        array = self.host.view(self.dtype).reshape(self.shape)
        return widened(array) if self.kind == "BF16" else array.copy()

    def close(self) -> None:
        try:
            self._free_device()
        finally:
            self._free_host()

    def _free_device(self) -> None:
        pointer, self.pointer, self._capacity = self.pointer, 0, 0
        if pointer:
            self.device.free(pointer)

    def _free_host(self) -> None:
        host, self._host = self._host, None
        if host is not None:
            self.device.free_pinned(host)
