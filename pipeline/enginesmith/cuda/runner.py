"""Runs a plan of TensorRT 10, 11 or RTX."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.cuda.buffers import TYPES
from enginesmith.cuda.device import CudaError, Device
from enginesmith.cuda.lane import Lane
from enginesmith.cuda.tensors import Check, GpuTensor, Pool

_NOISE = ("cudaError 35", "driver version", "While parsing node", "--- Begin node", "--- End node")


@functools.cache
def logger_for(trt: Any) -> Any:
    """TensorRT tells only its logger why a call failed, and keeps the first logger for the life of the process."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.warnings: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                kept = self.warnings if severity == trt.ILogger.Severity.WARNING else self.errors
                kept[:] = [*kept[-99:], message]

        def why(self) -> str:
            """The errors since the last call. With no driver, each is followed by a CUDA error that hides it."""
            errors, self.errors = self.errors, []
            causes = [text for text in errors if not any(noise in text for noise in _NOISE)] or errors
            return "; ".join(" ".join(text.split()) for text in causes[:2])[:600] or "it gave no reason"

    return Logger()


def load_plugins(trt: Any, libraries: Sequence[Path]) -> None:
    """Register the stock plugins and the user's, which must come before parsing or deserialising."""
    trt.init_libnvinfer_plugins(logger_for(trt), "")
    for library in libraries:
        try:
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)  # enough for plugins that register themselves on load
        except OSError as error:
            raise CudaError(f"cannot load the plugin library {library}: {error}") from error
        trt.get_plugin_registry().load_library(str(library))  # for those that export getCreators
    logger_for(trt).errors.clear()


class PlanRunner:
    """Thread-safe: each call takes one of `streams` lanes, and waits when all are busy. It owns `device`."""

    def __init__(
        self,
        trt: Any,
        plan: bytes,
        device: Device,
        *,
        plugins: Sequence[Path] = (),
        streams: int = 1,
        cuda_graph: bool = True,
        host_code: bool = False,
    ) -> None:
        self._trt, self._device, self._pool = trt, device, Pool(device)
        self._runtime = self._engine = self._config = None
        self._lanes: list[Lane] = []
        self._idle: queue.LifoQueue[Lane] = queue.LifoQueue()
        self._closing = threading.Lock()
        self._closed = False
        self.concurrency = streams
        try:
            with device.current():
                load_plugins(trt, plugins)
                self._open(plan, streams, cuda_graph, host_code)
        except BaseException:
            with contextlib.suppress(CudaError):
                self.close()
            raise

    def _open(self, plan: bytes, streams: int, cuda_graph: bool, host_code: bool) -> None:
        trt, logger = self._trt, logger_for(self._trt)
        self._runtime = trt.Runtime(logger)
        self._runtime.engine_host_code_allowed = host_code
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise CudaError(f"TensorRT cannot load the plan: {logger.why()}. Build it here with `enginesmith bench`")
        # Contexts that run at once may not share a profile, so the builder repeats the profiles for each stream.
        count = self._engine.num_optimization_profiles
        self.concurrency = min(streams, count)
        each = count // self.concurrency
        for index in range(self.concurrency):
            profiles = range(index * each, (index + 1) * each)
            self._lanes.append(Lane(trt, self._engine, self._device, profiles, cuda_graph, logger.why))
            self._idle.put(self._lanes[-1])
            self._lanes[-1].open(self._create_context)
        tensors = self._lanes[0].inputs | self._lanes[0].outputs
        self._plan = {  # a model server must be told these, on a host that may have no card to ask
            "profiles": each,
            "types": {name: TYPES[buffer.kind] for name, buffer in tensors.items()},
            "shape_tensors": [name for name in tensors if self._engine.is_shape_inference_io(name)],
        }

    def _create_context(self) -> Any:
        engine: Any = self._engine
        strategy = getattr(self._trt, "DynamicShapesKernelSpecializationStrategy", None)
        if strategy is None:
            return engine.create_execution_context()
        # RTX compiles kernels for each new shape. Left lazy, it runs slower ones meanwhile and times mean nothing.
        config = self._config = self._config or engine.create_runtime_config()
        config.dynamic_shapes_kernel_specialization_strategy = strategy.EAGER
        return engine.create_execution_context(config)

    @contextlib.contextmanager
    def _lane(self) -> Iterator[Lane]:
        lane = self._idle.get()
        try:
            if self._closed:
                raise CudaError("the engine is closed")
            with self._device.current():
                yield lane
        finally:
            self._idle.put(lane)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        with self._lane() as lane:
            return lane.run(inputs)[0]

    def call_on_gpu(self, inputs: Mapping[str, Any], check: Check) -> dict[str, GpuTensor]:
        with self._lane() as lane:
            return lane.run_on_gpu(inputs, self._pool, check)

    def device_times(self, inputs: Mapping[str, Any]) -> dict[str, float]:
        with self._lane() as lane:
            return lane.run(inputs, timed=True)[1]

    def layer_times(self, inputs: Mapping[str, Any], calls: int = 10) -> dict[str, float]:
        """Each layer's median milliseconds. Close the runner afterwards."""
        with self._lane() as lane:
            return {name: float(np.median(times)) for name, times in lane.layer_times(inputs, calls).items()}

    def input_shapes(self) -> dict[str, tuple[str, list[int | None]]]:
        """At the first profile's `opt`."""
        engine: Any = self._engine
        inputs = self._lanes[0].inputs
        return {
            name: (one.dtype.name, list(engine.get_tensor_profile_shape(name, 0)[1])) for name, one in inputs.items()
        }

    def details(self) -> dict[str, Any]:
        graphs = all(lane.uses_graphs for lane in self._lanes)
        return {"gpu": self._device.card.kind, "streams": self.concurrency, "cuda_graph": graphs, **self._plan}

    def close(self) -> None:
        """Wait for calls in flight, then release contexts, engine, runtime and the CUDA context, in that order."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
            lanes = [self._idle.get() for _ in self._lanes]
            with contextlib.ExitStack() as steps:
                steps.callback(self._pool.close)  # results that are still in use keep the CUDA context
                for lane in lanes:
                    steps.callback(self._idle.put, lane)  # so that a late caller is told, not left waiting
                steps.enter_context(self._device.current())
                for name in ("_runtime", "_engine", "_config"):
                    steps.callback(setattr, self, name, None)
                for lane in lanes:
                    steps.callback(lane.close)

    def __enter__(self) -> PlanRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
