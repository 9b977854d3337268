"""A device over NVIDIA's cuda-bindings, whose calls return their status first."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver

from enginesmith.cuda.device import NO_GPU, Card, CudaError

_CAPTURING = threading.RLock()  # a wait for the whole context spoils a capture in any thread
_FIRST_ELAPSED = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)


def _call(name: str, *args: Any) -> Any:
    try:
        status, *results = getattr(driver, name)(*args)
    except RuntimeError as error:  # there is no driver library, or it has no such function
        raise CudaError(f"the NVIDIA driver lacks {name}; update it, or install 'cuda-bindings<13'") from error
    _check(name, status)
    return results[0] if results else None


def _check(name: str, status: Any) -> None:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{name} failed with {status.name}")


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode()


class BindingsDevice:
    def __init__(self, index: int) -> None:
        try:
            _call("cuInit", 0)
        except CudaError as error:
            raise CudaError(NO_GPU) from error
        if index >= (count := _call("cuDeviceGetCount")):
            raise CudaError(f"needs the GPU cuda:{index}, and this host has {count}")
        self.index, self._device = index, _call("cuDeviceGet", index)
        # cuda-bindings 13 knows only the cuEventElapsedTime of CUDA 12.8, so an older driver is asked for its own.
        old = _call("cuDriverGetVersion") < 12080
        self._elapsed = _FIRST_ELAPSED(int(_call("cuGetProcAddress", b"cuEventElapsedTime", 2000, 0))) if old else None
        major, minor = (
            _call("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, name), self._device)
            for name in (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
        )
        name, bus = _call("cuDeviceGetName", 256, self._device), _call("cuDeviceGetPCIBusId", 32, self._device)
        self.card = Card(_text(name), (major, minor), _text(bus))
        self._context = _call("cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return int(_call("cuMemAlloc", size))

    def free(self, pointer: int) -> None:
        _call("cuMemFree", pointer)

    def allocate_pinned(self, size: int) -> np.ndarray:
        address = int(_call("cuMemHostAlloc", size, 0))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def free_pinned(self, buffer: np.ndarray) -> None:
        _call("cuMemFreeHost", buffer.ctypes.data)

    def create_stream(self) -> int:
        return int(_call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def destroy_stream(self, stream: int) -> None:
        _call("cuStreamDestroy", stream)

    def synchronize(self, stream: int) -> None:
        _call("cuStreamSynchronize", stream)

    def synchronize_all(self) -> None:
        with _CAPTURING:
            _call("cuCtxSynchronize")

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        _call("cuMemcpyDtoDAsync", destination, source, size, stream)

    def upload(self, pointer: int, source: np.ndarray, stream: int) -> None:
        _call("cuMemcpyHtoDAsync", pointer, source.ctypes.data, source.nbytes, stream)

    def download(self, destination: np.ndarray, pointer: int, stream: int) -> None:
        _call("cuMemcpyDtoHAsync", destination.ctypes.data, pointer, destination.nbytes, stream)

    def create_event(self) -> int:
        return int(_call("cuEventCreate", 0))

    def destroy_event(self, event: int) -> None:
        _call("cuEventDestroy", event)

    def record(self, event: int, stream: int) -> None:
        _call("cuEventRecord", event, stream)

    def wait(self, stream: int, event: int) -> None:
        _call("cuStreamWaitEvent", stream, event, 0)

    def synchronize_event(self, event: int) -> None:
        _call("cuEventSynchronize", event)

    def elapsed_ms(self, start: int, stop: int) -> float:
        if self._elapsed is None:
            return float(_call("cuEventElapsedTime", start, stop))
        milliseconds = ctypes.c_float()
        _check("cuEventElapsedTime", driver.CUresult(self._elapsed(milliseconds, start, stop)))
        return milliseconds.value

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> int | None:
        with _CAPTURING:
            _call("cuStreamBeginCapture", stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                enqueued = enqueue()
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
        if status != driver.CUresult.CUDA_SUCCESS:
            return None
        try:
            return int(_call("cuGraphInstantiate", graph, 0)) if enqueued else None
        except CudaError:
            return None
        finally:
            _call("cuGraphDestroy", graph)

    def launch(self, graph: int, stream: int) -> None:
        _call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: int) -> None:
        _call("cuGraphExecDestroy", graph)

    def close(self) -> None:
        if self._context is not None:
            self._context = None
            _call("cuDevicePrimaryCtxRelease", self._device)
