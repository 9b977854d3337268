"""Results that stay on the card and belong to the caller, and the memory that they come from."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from enginesmith.cuda import dlpack
from enginesmith.cuda.device import ALIGNMENT, CudaError, Device

Check = Callable[[Mapping[str, Any]], None]  # is shown a call's inputs, each with a `shape`, before any is read
_MOST_DROPPED, _MOST_DROPPED_BYTES = 64, 64 << 20


class _Block(NamedTuple):
    pointer: int
    size: int
    written: int
    """An event."""


class Pool:
    """It owns `device`, and closes it once it is closed itself and its last tensor is gone.

    A caller may drop a tensor while a kernel on any stream has yet to read it, and DLPack does not say which. So
    dropped memory is used again only after a wait for the whole card, which is made once for many tensors.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._lock = threading.RLock()  # the collector may drop a tensor in a thread that holds it
        self._free = collections.defaultdict[int, list[_Block]](list)
        self._dropped = collections.deque[_Block]()
        self._uses = 0  # blocks, and threads within `stream`
        self._closed = self._released = False
        self._stream: int | None = None

    @contextlib.contextmanager
    def stream(self) -> Iterator[int]:
        """For copies outside an engine's own streams. Leaving it waits for them."""
        with self._lock:
            if self._released:
                raise CudaError("the engine is closed")
            with self.device.current():
                stream = self._stream = self._stream or self.device.create_stream()
            self._uses += 1
        try:
            with self.device.current():
                try:
                    yield stream
                finally:
                    self.device.synchronize(stream)
        finally:
            with self._lock:
                self._uses -= 1
            if self._closed:
                self.close()

    def copy_of(self, source: int | np.ndarray, shape: tuple[int, ...], dtype: str, stream: int) -> GpuTensor:
        """Queue a copy of an address on the card, or of pinned bytes."""
        size = math.prod(shape) * dlpack.storage(dtype).itemsize
        tensor = GpuTensor(self, block := self._take(size), shape, dtype)
        weakref.finalize(tensor, self._drop, block).atexit = False
        if size and isinstance(source, np.ndarray):
            self.device.upload(block.pointer, source, stream)
        elif size:
            self.device.copy(block.pointer, int(source), size, stream)
        self.device.record(block.written, stream)
        return tensor

    def upload(self, array: np.ndarray) -> GpuTensor:
        with self.pinned(array.nbytes) as host, self.stream() as stream:
            host.view(array.dtype).reshape(array.shape)[...] = array
            return self.copy_of(host, array.shape, array.dtype.name, stream)

    @contextlib.contextmanager
    def pinned(self, size: int) -> Iterator[np.ndarray]:
        with self.device.current():
            host = self.device.allocate_pinned(max(size, 1))
            try:
                yield host[:size]
            finally:
                self.device.free_pinned(host)

    def _take(self, wanted: int) -> _Block:
        size = 1 << (max(wanted, ALIGNMENT) - 1).bit_length()
        with self._lock:
            dropped = [block.size for block in self._dropped.copy()] if not self._free[size] else []
            if len(dropped) >= _MOST_DROPPED or sum(dropped) >= _MOST_DROPPED_BYTES:
                self._reclaim()
            if self._free[size]:
                return self._free[size].pop()
            try:
                pointer = self.device.allocate(size)
            except Exception:  # each binding has its own kind for a full card
                self._empty()
                pointer = self.device.allocate(size)
            block = _Block(pointer, size, self.device.create_event())
            self._uses += 1
            return block

    def _reclaim(self) -> None:
        if blocks := [self._dropped.popleft() for _ in range(len(self._dropped))]:  # not those dropped meanwhile
            self.device.synchronize_all()
        for block in blocks:
            self._free[block.size].append(block)

    def _empty(self) -> None:
        self._reclaim()
        for blocks in list(self._free.values()):
            while blocks:
                block = blocks.pop()
                self.device.free(block.pointer)
                self.device.destroy_event(block.written)
                self._uses -= 1

    def _drop(self, block: _Block) -> None:
        """Called in any thread at any moment, so it leaves CUDA alone while the engine is open."""
        self._dropped.append(block)
        if self._closed:
            with contextlib.suppress(CudaError):  # nobody could be told
                self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._released:
                return
            try:
                with self.device.current():
                    self._empty()
                    if not self._uses and self._stream:
                        stream, self._stream = self._stream, None
                        self.device.destroy_stream(stream)
            finally:
                if not self._uses and not self._released:
                    self._released = True
                    self.device.close()


class GpuTensor:
    """A result on the GPU. `from_dlpack` of PyTorch, CuPy or JAX takes it without a copy, and so does an engine."""

    def __init__(self, pool: Pool, block: _Block, shape: tuple[int, ...], dtype: str) -> None:
        self._pool, self._block = pool, block
        self.shape, self.dtype, self.device = shape, dtype, f"cuda:{pool.device.index}"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._pool.device.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """`stream` is made to wait for the engine; 1 and 2 are CUDA's default streams, and -1 asks for no wait."""
        pool, block, here = self._pool, self._block, self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != here:
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"the tensor is on {self.device}, and can be copied only to the CPU")
            array = self._download()
            return dlpack.lend(array, array.ctypes.data, self.shape, self.dtype, (dlpack.CPU, 0), max_version)
        if copy:
            with pool.stream() as ours:
                pool.device.wait(ours, block.written)
                twin = pool.copy_of(block.pointer, self.shape, self.dtype, ours)
            return twin.__dlpack__(stream=-1, max_version=max_version)
        with pool.device.current():
            if stream is None:  # which stream will read it is not known
                pool.device.synchronize_event(block.written)
            elif stream != -1:
                pool.device.wait(stream, block.written)
        return dlpack.lend(self, block.pointer, self.shape, self.dtype, here, max_version)

    def numpy(self) -> np.ndarray:
        """A copy on the host, once the engine has written it. BF16 is widened to FP32."""
        array = self._download()
        return widened(array) if self.dtype == "bfloat16" else array

    def _download(self) -> np.ndarray:
        pool, array = self._pool, np.empty(self.shape, dlpack.storage(self.dtype))
        if array.size:
            with pool.pinned(array.nbytes) as host:
                with pool.stream() as stream:
                    pool.device.wait(stream, self._block.written)
                    pool.device.download(host, self._block.pointer, stream)
                array[...] = host.view(array.dtype).reshape(self.shape)
        return array

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError(f"this tensor is on {self.device}; its numpy() makes a copy on the host")

    def __reduce__(self) -> Any:
        raise TypeError(f"a tensor on {self.device} cannot be pickled or copied; its numpy() can")

    def __repr__(self) -> str:
        return f"GpuTensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def widened(bits: np.ndarray) -> np.ndarray:
    """BF16 as FP32."""
    return (bits.reshape(-1).astype(np.uint32) << 16).view(np.float32).reshape(bits.shape)
