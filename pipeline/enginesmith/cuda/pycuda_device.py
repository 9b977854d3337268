"""A device over pycuda, on the primary context that PyTorch and TensorRT also use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pycuda import driver

from enginesmith.cuda.device import NO_GPU, Card, CudaError


class PyCudaDevice:
    """pycuda frees an object with its last reference, so the integers given out stand for objects kept here."""

    def __init__(self, index: int) -> None:
        try:
            driver.init()
        except driver.Error as error:
            raise CudaError(NO_GPU) from error
        if index >= (count := driver.Device.count()):
            raise CudaError(f"needs the GPU cuda:{index}, and this host has {count}")
        self.index, device = index, driver.Device(index)
        self.card = Card(device.name(), device.compute_capability(), device.pci_bus_id())
        self._context = device.retain_primary_context()
        self._objects: dict[int, Any] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        except driver.Error as error:
            raise CudaError(str(error)) from error
        finally:
            self._context.pop()

    def _keep(self, handle: int, owner: Any) -> int:
        self._objects[handle] = owner
        return handle

    def allocate(self, size: int) -> int:
        allocation = driver.mem_alloc(size)
        return self._keep(int(allocation), allocation)

    def free(self, pointer: int) -> None:
        self._objects.pop(pointer).free()

    def allocate_pinned(self, size: int) -> np.ndarray:
        buffer: np.ndarray = driver.pagelocked_empty(size, np.uint8)
        return buffer

    def free_pinned(self, buffer: Any) -> None:
        buffer.base.free()

    def create_stream(self) -> int:
        stream = driver.Stream(1)  # CU_STREAM_NON_BLOCKING
        return self._keep(stream.handle, stream)

    def destroy_stream(self, stream: int) -> None:
        del self._objects[stream]

    def synchronize(self, stream: int) -> None:
        self._objects[stream].synchronize()

    def synchronize_all(self) -> None:
        driver.Context.synchronize()

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        driver.memcpy_dtod_async(destination, source, size, self._objects[stream])

    def upload(self, pointer: int, source: np.ndarray, stream: int) -> None:
        driver.memcpy_htod_async(pointer, source, self._objects[stream])

    def download(self, destination: np.ndarray, pointer: int, stream: int) -> None:
        driver.memcpy_dtoh_async(destination, pointer, self._objects[stream])

    def create_event(self) -> int:
        event = driver.Event()
        return self._keep(id(event), event)

    def destroy_event(self, event: int) -> None:
        del self._objects[event]

    def record(self, event: int, stream: int) -> None:
        self._objects[event].record(self._objects[stream])

    def wait(self, stream: int, event: int) -> None:
        if stream in self._objects:
            self._objects[stream].wait_for_event(self._objects[event])
        else:  # pycuda cannot name another library's stream, so the host waits in its place
            self.synchronize_event(event)

    def synchronize_event(self, event: int) -> None:
        self._objects[event].synchronize()

    def elapsed_ms(self, start: int, stop: int) -> float:
        return float(self._objects[start].time_till(self._objects[stop]))

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> int | None:
        return None  # pycuda has no stream capture, so every call is a plain enqueue

    def launch(self, graph: int, stream: int) -> None:
        raise CudaError("pycuda has no CUDA graphs")

    def destroy_graph(self, graph: int) -> None:
        raise CudaError("pycuda has no CUDA graphs")

    def close(self) -> None:
        if self._context is not None:
            context, self._context = self._context, None
            context.detach()
