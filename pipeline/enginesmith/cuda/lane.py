"""One execution context with its own stream and buffers. It serves one call at a time."""

from __future__ import annotations

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from enginesmith.cuda import dlpack
from enginesmith.cuda.buffers import TYPES, Buffer
from enginesmith.cuda.device import CudaError, Device
from enginesmith.cuda.tensors import Check, GpuTensor, Pool


def _output_allocator(trt: Any, buffer: Buffer) -> Any:
    """For an output whose size depends on the data, which TensorRT learns during the call."""

    class Allocator(trt.IOutputAllocator):
        error: Exception | None = None
        shape: tuple[int, ...] | None = None

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            try:
                return buffer.reserve(size)
            except Exception as error:  # the binding would only print it
                self.error = error
                return 0

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


class Lane:
    def __init__(
        self, trt: Any, engine: Any, device: Device, profiles: range, graphs: bool, why: Callable[[], str]
    ) -> None:
        self._trt, self._engine, self._device, self._why = trt, engine, device, why
        self._profiles, self._profile = profiles, -1
        self.uses_graphs = graphs
        self._graph: int | None = None
        self._bound: Any = None  # the shapes and addresses that the context holds
        self._allocators: dict[str, Any] = {}
        self._cleanup = contextlib.ExitStack()
        self.inputs: dict[str, Buffer] = {}
        self.outputs: dict[str, Buffer] = {}
        self._context: Any = None
        self._running = False  # the last call returned before its work had ended

    def open(self, create_context: Callable[[], Any]) -> None:
        device, engine = self._device, self._engine
        self._stream = device.create_stream()
        self._cleanup.callback(device.destroy_stream, self._stream)
        self._events = []
        for _ in range(4):
            self._events.append(device.create_event())
            self._cleanup.callback(device.destroy_event, self._events[-1])
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            side = self.inputs if engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT else self.outputs
            side[name] = Buffer(device, name, engine.get_tensor_dtype(name).name)
            self._cleanup.callback(side[name].close)
        location, on_host = engine.get_tensor_location, self._trt.TensorLocation.HOST
        self._on_host = {name for name in self.inputs | self.outputs if location(name) == on_host}
        self._context = create_context()
        self._require(self._context is not None, "create an execution context")
        self._select(self._profiles[0])  # a new context may start on a profile that belongs to another lane

    def run(self, inputs: Mapping[str, Any], timed: bool = False) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """The outputs and, if `timed`, the milliseconds of each part of the call."""
        device, stream = self._device, self._stream
        self._settle()
        self._take(inputs)
        repeated = self._bind()
        marks = iter(self._events)

        def mark() -> None:
            if timed:
                device.record(next(marks), stream)

        try:
            mark()
            self._send(inputs)
            mark()
            started = time.perf_counter()
            self._enqueue(repeated)
            enqueue_ms = (time.perf_counter() - started) * 1e3
            mark()
            self._learn_sizes()
            for name, buffer in self.outputs.items():
                if buffer.nbytes and name not in self._on_host:
                    device.download(buffer.host, buffer.pointer, stream)
            mark()
        finally:
            device.synchronize(stream)
        times = {}
        if timed:
            spans = map(device.elapsed_ms, self._events, self._events[1:])
            times = dict(zip(("upload", "compute", "download"), spans), enqueue=enqueue_ms)
        return {name: buffer.read() for name, buffer in self.outputs.items()}, times

    def run_on_gpu(self, inputs: Mapping[str, Any], pool: Pool, check: Check) -> dict[str, GpuTensor]:
        """Returns once the inputs have been read, so the caller may change them. The engine may still be at work.

        Tensors are copied within the card, to and from the lane's buffers. Those are aligned as TensorRT demands, and
        they stay where a CUDA graph has seen them.
        """
        device, stream, inputs_read = self._device, self._stream, self._events[0]
        self._settle()
        inputs = {
            name: dlpack.borrow(name, given, device.index, stream) if dlpack.on_gpu(given) else given
            for name, given in inputs.items()
        }
        check(inputs)
        self._running = True
        try:
            self._take(inputs)
            repeated = self._bind()
            self._send(inputs)
            device.record(inputs_read, stream)
            self._enqueue(repeated)
            self._learn_sizes()
            results = {
                name: pool.copy_of(
                    one.host if name in self._on_host else one.pointer, one.shape, TYPES[one.kind], stream
                )
                for name, one in self.outputs.items()
            }
            device.synchronize_event(inputs_read)
        except BaseException:
            self._settle()
            raise
        return results

    def _settle(self) -> None:
        if self._running:
            self._running = False
            self._device.synchronize(self._stream)

    def _take(self, inputs: Mapping[str, Any]) -> None:
        """Give each input's buffer its shape, and the values that are or must be on the host."""
        for name, buffer in self.inputs.items():
            if name not in inputs:
                raise CudaError(f"input '{name}' is missing")
            if not isinstance(given := inputs[name], dlpack.Borrowed):
                buffer.write(given)
                continue
            given.require(TYPES[buffer.kind])
            buffer.shape = given.shape
            if buffer.nbytes and name in self._on_host:  # its values decide sizes
                self._device.download(buffer.host, given.pointer, self._stream)
                self._device.synchronize(self._stream)

    def _send(self, inputs: Mapping[str, Any]) -> None:
        for name, buffer in self.inputs.items():
            if not buffer.nbytes or name in self._on_host:
                continue
            if isinstance(given := inputs[name], dlpack.Borrowed):
                self._device.copy(buffer.pointer, given.pointer, buffer.nbytes, self._stream)
            else:
                self._device.upload(buffer.pointer, buffer.host, self._stream)

    def _learn_sizes(self) -> None:
        if self._allocators:
            self._device.synchronize(self._stream)
        for name, allocator in self._allocators.items():
            self._require(allocator.shape is not None, f"give the shape of '{name}'")
            self.outputs[name].shape = allocator.shape

    def layer_times(self, inputs: Mapping[str, Any], calls: int) -> dict[str, list[float]]:
        """The profiler stays on the context and makes it wait for each layer, so the lane is of no use afterwards."""
        trt, times = self._trt, collections.defaultdict[str, list[float]](list)

        class Profiler(trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times[layer_name].append(ms)

        self.uses_graphs = False  # a replayed graph reports nothing
        self.run(inputs)
        self._context.profiler = self._profiler = Profiler()
        for _ in range(calls):
            self.run(inputs)
        return times

    def _bind(self) -> bool:
        """Give the context this call's shapes and addresses. True if it already had them."""
        call = [(b.shape, b.host.tobytes() if n in self._on_host else None) for n, b in self.inputs.items()]
        if call == self._bound:
            return True
        self._bound = None
        self._drop_graph()
        self._select(min(self._profiles, key=self._distance) if len(self._profiles) > 1 else self._profiles[0])
        context = self._context
        for name, buffer in self.inputs.items():
            self._require(context.set_input_shape(name, buffer.shape), f"take shape {list(buffer.shape)} for '{name}'")
            self._address(buffer)
        with self._raising("work out the outputs' shapes"):
            if unset := context.infer_shapes():
                raise CudaError(f"TensorRT has no shape or value for {', '.join(unset)}")
        for name, buffer in self.outputs.items():
            shape = tuple(context.get_tensor_shape(name))
            if name not in self._allocators and min(shape, default=0) < 0:
                self._allocators[name] = _output_allocator(self._trt, buffer)
                self._require(context.set_output_allocator(name, self._allocators[name]), f"allocate '{name}'")
            if name not in self._allocators:
                buffer.shape = shape
                self._address(buffer)
        self._bound = call
        return False

    def _address(self, buffer: Buffer) -> None:
        address = buffer.host.ctypes.data if buffer.name in self._on_host else buffer.reserve(buffer.nbytes)
        self._require(self._context.set_tensor_address(buffer.name, address), f"take the address of '{buffer.name}'")

    def _distance(self, profile: int) -> tuple[bool, float]:
        """Whether this call falls outside a profile, and how far it is from the profile's `opt`."""
        outside, distance = False, 0.0
        for name, buffer in self.inputs.items():
            if name not in self._on_host:
                for size, low, opt, high in zip(buffer.shape, *self._engine.get_tensor_profile_shape(name, profile)):
                    outside |= not low <= size <= high
                    distance += abs(math.log(max(size, 1) / max(opt, 1)))
        return outside, distance

    def _select(self, profile: int) -> None:
        if profile != self._profile:
            with self._raising("select a profile"):
                self._context.set_optimization_profile_async(profile, self._stream)
            self._device.synchronize(self._stream)
            self._profile = profile

    def _enqueue(self, repeated: bool) -> None:
        # The first call at a shape does one-off work that cannot be captured.
        if self.uses_graphs and repeated and not self._allocators:
            if self._graph is None:
                self._graph = self._device.capture(self._stream, lambda: self._context.execute_async_v3(self._stream))
                self.uses_graphs = self._graph is not None
            if self._graph is not None:
                self._device.launch(self._graph, self._stream)
                return
        for allocator in self._allocators.values():
            allocator.error = allocator.shape = None
        enqueued = self._context.execute_async_v3(self._stream)
        for name, allocator in self._allocators.items():
            if allocator.error is not None:
                raise CudaError(f"no memory for output '{name}': {allocator.error}") from allocator.error
        self._require(enqueued, "run the engine")

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise CudaError(f"TensorRT could not {action}: {self._why()}")

    @contextlib.contextmanager
    def _raising(self, action: str) -> Iterator[None]:
        """For the few calls that raise where the others return False."""
        try:
            yield
        except RuntimeError as error:
            raise CudaError(f"TensorRT could not {action}: {self._why()}") from error

    def _drop_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            self._device.destroy_graph(graph)

    def close(self) -> None:
        with self._cleanup:
            try:
                self._settle()
                self._drop_graph()
            finally:
                self._context = self._engine = None
                self._allocators.clear()

    def __del__(self) -> None:
        """An engine that was never closed must not take its context away from under a call's kernels."""
        if self._running:
            with contextlib.suppress(Exception), self._device.current():  # the interpreter may be shutting down
                self._settle()
