"""A stand-in for a GPU and for TensorRT's runtime. It tests our logic; nothing that passes on it counts as a GPU run.

Device memory is bounds-checked host memory, poisoned when new and when freed. Copies and enqueues wait in their stream
until something waits for them, and advance a fake clock. The engine is ONNX Runtime reading the bound addresses. Our
own device classes run unchanged on top, through fakes of cuda-bindings' driver module and of pycuda.
"""

import ctypes
import itertools
import math
import threading
import types
import weakref

import ml_dtypes
import numpy as np
import onnxruntime
import tensorrt_rtx
from cuda.bindings import driver as real_driver

POISON = 0xFF  # NaN as a float, -1 as an integer
TYPES = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "BOOL": np.bool_,
    "INT64": np.int64,
    "INT32": np.int32,
}


class Fault(Exception):
    """A CUDA error, by the name of its status."""


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Gpus:
    def __init__(self, cards=(("NVIDIA RTX A6000", (8, 6)), ("NVIDIA H100 80GB HBM3", (9, 0)))):
        self.cards, self.log = cards, []
        self.memory, self.pinned, self.streams, self.events, self.graphs = {}, {}, {}, {}, {}
        self.retained, self.clock = 0, 0.0
        self.sticky = self.out_of_memory = False
        self.copy_ms, self.capturing, self.host_copies = 0.1, None, 0
        self._working = threading.RLock()
        self._handles, self._local, self._freed = itertools.count(1), threading.local(), []

    @property
    def stack(self):
        return vars(self._local).setdefault("stack", [])

    def current(self):
        if self.sticky:
            raise Fault("CUDA_ERROR_ILLEGAL_ADDRESS")
        if not self.stack:
            raise Fault("CUDA_ERROR_INVALID_CONTEXT")
        return self.stack[-1]

    def new(self, table, value):
        self.current()
        table[handle := next(self._handles) << 32] = value
        return handle

    def allocate(self, size):
        if size <= 0 or self.out_of_memory:
            raise Fault("CUDA_ERROR_OUT_OF_MEMORY" if size else "CUDA_ERROR_INVALID_VALUE")
        room = np.full(size + 256, POISON, np.uint8)
        block = room[-room.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = self.current(), block
        return block.ctypes.data

    def at(self, pointer, size):
        for start, (owner, block) in self.memory.copy().items():
            if owner == self.current() and start <= pointer <= pointer + size <= start + block.size:
                return block[pointer - start :][:size]
        self.sticky = True
        raise Fault("CUDA_ERROR_ILLEGAL_ADDRESS")

    def free(self, pointer):
        self.at(pointer, 0)
        self._freed.append(self.memory.pop(pointer)[1])
        self._freed[-1][:] = POISON

    def pin(self, size):
        self.current()
        block = np.full(size, POISON, np.uint8)
        self.pinned[block.ctypes.data] = block
        return block

    def unpin(self, address):
        self._freed.append(self.pinned.pop(address))
        self._freed[-1][:] = POISON

    def queue(self, stream, action, milliseconds=0.0):
        self.current()
        self.streams[stream].append((action, milliseconds))

    def synchronize(self, stream):
        self._work(self.streams[stream], lambda: False)

    def _work(self, queued, enough):
        self.current()
        with self._working:
            while queued and not enough():
                action, milliseconds = queued.pop(0)
                self.clock += milliseconds
                action()

    def synchronize_all(self):
        if self.capturing is not None:
            raise Fault("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        self.log.append("wait for the card")
        for queued in list(self.streams.values()):
            self._work(queued, lambda: False)

    def copy_within(self, destination, source, size, stream):
        self.queue(stream, lambda: np.copyto(self.at(destination, size), self.at(source, size)))

    def copy(self, stream, pointer, address, size, up):
        assert address in self.pinned, "an asynchronous copy needs pinned memory"
        self.host_copies += 1

        def action():
            device, host = self.at(pointer, size), host_bytes(address, size)
            np.copyto(*((device, host) if up else (host, device)))

        self.queue(stream, action, self.copy_ms)

    def record(self, event, stream):
        mark = self.events[event] = types.SimpleNamespace(queued=self.streams[stream], time=None)
        self.queue(stream, lambda: setattr(mark, "time", self.clock))

    def reach(self, mark):
        """Do the work before an event, and none after it."""
        self._work(mark.queued, lambda: mark.time is not None)

    def wait(self, stream, event):
        mark = self.events[event]
        self.queue(stream, lambda: self.reach(mark))

    def elapsed(self, start, stop):
        if None in (self.events[start].time, self.events[stop].time):
            raise Fault("CUDA_ERROR_NOT_READY")
        return self.events[stop].time - self.events[start].time

    def retain(self, change):
        self.retained += change
        self.log += ["CUDA context"] if change < 0 else []

    def leaks(self):
        return [
            *self.memory,
            *self.pinned,
            *self.streams,
            *self.events,
            *self.graphs,
            *[0] * self.retained,
            *self.stack,
        ]


def driver_module(gpus):
    """cuda.bindings.driver: each call gives a tuple with its status first."""
    major = real_driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR

    def drop(table):
        return lambda handle: [table.pop(handle)].clear()

    def begin_capture(stream, mode):
        gpus.capturing, gpus.streams[stream] = gpus.streams[stream], []

    def end_capture(stream):
        work, gpus.streams[stream] = gpus.streams[stream], gpus.capturing
        gpus.capturing = None
        if any(action is None for action, _ in work):
            raise Fault("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
        return gpus.new(gpus.graphs, work)

    calls = {
        "cuInit": lambda flags: None,
        "cuDriverGetVersion": lambda: 13000,
        "cuDeviceGetCount": lambda: len(gpus.cards),
        "cuDeviceGet": lambda index: index,
        "cuDeviceGetAttribute": lambda which, index: gpus.cards[index][1][which != major],
        "cuDeviceGetName": lambda size, index: gpus.cards[index][0].encode().ljust(size, b"\0"),
        "cuDeviceGetPCIBusId": lambda size, index: f"0000:0{index}:00.0".encode().ljust(size, b"\0"),
        "cuDevicePrimaryCtxRetain": lambda index: gpus.retain(1) or index,
        "cuDevicePrimaryCtxRelease": lambda index: gpus.retain(-1),
        "cuCtxPushCurrent": lambda context: gpus.stack.append(context),
        "cuCtxPopCurrent": lambda: gpus.stack.pop(),
        "cuMemAlloc": gpus.allocate,
        "cuMemFree": gpus.free,
        "cuMemHostAlloc": lambda size, flags: gpus.pin(size).ctypes.data,
        "cuMemFreeHost": gpus.unpin,
        "cuStreamCreate": lambda flags: gpus.new(gpus.streams, []),
        "cuStreamDestroy": drop(gpus.streams),
        "cuStreamSynchronize": gpus.synchronize,
        "cuMemcpyHtoDAsync": lambda pointer, address, size, stream: gpus.copy(stream, pointer, address, size, True),
        "cuMemcpyDtoHAsync": lambda address, pointer, size, stream: gpus.copy(stream, pointer, address, size, False),
        "cuMemcpyDtoDAsync": gpus.copy_within,
        "cuCtxSynchronize": gpus.synchronize_all,
        "cuStreamWaitEvent": lambda stream, event, flags: gpus.wait(stream, event),
        "cuEventSynchronize": lambda event: gpus.reach(gpus.events[event]),
        "cuEventCreate": lambda flags: gpus.new(gpus.events, None),
        "cuEventDestroy": drop(gpus.events),
        "cuEventRecord": gpus.record,
        "cuEventElapsedTime": gpus.elapsed,
        "cuStreamBeginCapture": begin_capture,
        "cuStreamEndCapture": end_capture,
        "cuGraphInstantiate": lambda graph, flags: gpus.new(gpus.graphs, gpus.graphs[graph]),
        "cuGraphLaunch": lambda graph, stream: (
            gpus.log.append("graph launch") or gpus.streams[stream].extend(gpus.graphs[graph])
        ),
        "cuGraphDestroy": drop(gpus.graphs),
        "cuGraphExecDestroy": drop(gpus.graphs),
    }

    def with_status(name, function):
        signature = getattr(real_driver, name).__doc__.splitlines()[
            0
        ]  # the real function exists, with as many arguments

        def call(*args):
            assert len(args) == (0 if "()" in signature else signature.count(",") + 1), signature
            try:
                result = function(*args)
            except Fault as fault:
                return getattr(real_driver.CUresult, str(fault)), None
            return (real_driver.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return call

    enums = {
        name: getattr(real_driver, name)
        for name in ("CUresult", "CUdevice_attribute", "CUstream_flags", "CUstreamCaptureMode")
    }
    return types.SimpleNamespace(**enums, **{name: with_status(name, function) for name, function in calls.items()})


def pycuda_module(gpus):
    """pycuda.driver, which has no wheel to take a spec from. Objects are freed with their last reference."""

    class Owned:
        def __init__(self, table, value):
            self.handle = gpus.new(table, value)
            weakref.finalize(self, table.pop, self.handle)

    class Stream(Owned):
        def __init__(self, flags):
            super().__init__(gpus.streams, [])

        def synchronize(self):
            gpus.synchronize(self.handle)

        def wait_for_event(self, event):
            gpus.wait(self.handle, event.handle)

    class Event(Owned):
        def __init__(self):
            super().__init__(gpus.events, None)

        def record(self, stream):
            gpus.record(self.handle, stream.handle)

        def synchronize(self):
            gpus.reach(gpus.events[self.handle])

        def time_till(self, other):
            return gpus.elapsed(self.handle, other.handle)

    class Allocation(int):
        def free(self):
            gpus.free(int(self))

    class Pinned:
        def __init__(self, size):
            self.__array_interface__ = gpus.pin(size).__array_interface__

        def free(self):
            gpus.unpin(self.__array_interface__["data"][0])

    class Device:
        count = staticmethod(lambda: len(gpus.cards))

        def __init__(self, index):
            self.name, self.compute_capability = lambda: gpus.cards[index][0], lambda: gpus.cards[index][1]
            self.pci_bus_id = lambda: f"0000:0{index}:00.0"
            context = types.SimpleNamespace(
                push=lambda: gpus.stack.append(index), pop=lambda: gpus.stack.pop(), detach=lambda: gpus.retain(-1)
            )
            self.retain_primary_context = lambda: gpus.retain(1) or context

    return types.SimpleNamespace(
        Error=Fault,
        init=lambda: None,
        Device=Device,
        Context=types.SimpleNamespace(synchronize=gpus.synchronize_all),
        memcpy_dtod_async=lambda to, source, size, stream: gpus.copy_within(to, source, size, stream.handle),
        Stream=Stream,
        Event=Event,
        mem_alloc=lambda size: Allocation(gpus.allocate(size)),
        pagelocked_empty=lambda size, dtype: np.asarray(Pinned(size)),
        memcpy_htod_async=lambda pointer, array, stream: gpus.copy(
            stream.handle, pointer, array.ctypes.data, array.nbytes, True
        ),
        memcpy_dtoh_async=lambda array, pointer, stream: gpus.copy(
            stream.handle, pointer, array.ctypes.data, array.nbytes, False
        ),
    )


class Plan:
    """What a builder would have put in a plan, and the knobs that tests turn."""

    def __init__(self, model, profiles):
        self.layers = [node.op_type for node in model.graph.node]
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        self.profiles = profiles
        kinds = {1: "FLOAT", 10: "HALF", 16: "BF16", 9: "BOOL", 7: "INT64", 6: "INT32"}
        ports = [*model.graph.input, *model.graph.output]
        self.kinds = {port.name: kinds[port.type.tensor_type.elem_type] for port in ports}
        self.shapes = {
            port.name: [d.dim_param or d.dim_value for d in port.type.tensor_type.shape.dim] for port in ports
        }
        self.inputs = [port.name for port in model.graph.input]
        self.order = sorted(self.kinds, reverse=True)
        self.order = self.order[1::2] + self.order[::2]
        self.plugin, self.capturable, self.inside_enqueue = None, True, lambda: None
        self.cost_ms = lambda first: 5.0
        self.shape_tensors, self.shapes_conflict = set(), False


class Runtime:
    engine_host_code_allowed = False

    def __init__(self, trt, logger):
        self._trt, self._logger = trt, logger
        weakref.finalize(self, trt.gpus.log.append, "runtime")

    def deserialize_cuda_engine(self, plan):
        if not isinstance(plan, Plan) or not {"stock", plan.plugin or "stock"} <= self._trt.plugins:
            self._logger.log(tensorrt_rtx.ILogger.Severity.ERROR, "cannot find a plugin, or this is no plan")
            return None
        return ICudaEngine(self._trt.gpus, self._logger, plan)


class ICudaEngine:
    def __init__(self, gpus, logger, plan):
        self._gpus, self._logger, self._plan, self._device, self._users = gpus, logger, plan, gpus.current(), {}
        self.num_io_tensors, self.num_optimization_profiles = len(plan.order), len(plan.profiles)
        weakref.finalize(self, gpus.log.append, "engine")

    def get_tensor_name(self, index):
        return self._plan.order[index]

    def get_tensor_mode(self, name):
        return tensorrt_rtx.TensorIOMode.INPUT if name in self._plan.inputs else tensorrt_rtx.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(tensorrt_rtx.DataType, self._plan.kinds[name])

    def get_tensor_location(self, name):
        return getattr(tensorrt_rtx.TensorLocation, "HOST" if self.is_shape_inference_io(name) else "DEVICE")

    def is_shape_inference_io(self, name):
        return name in self._plan.shape_tensors

    def get_tensor_profile_shape(self, name, profile):
        dims = self._plan.profiles[profile]
        return [
            tuple(dims[size][end] if size in dims else size for size in self._plan.shapes[name]) for end in range(3)
        ]

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext:
    profiler = None

    def __init__(self, engine):
        self._engine, self._gpus, self._plan = engine, engine._gpus, engine._plan
        self._profile, self._shapes, self._addresses, self._allocators, self._seen = None, {}, {}, {}, set()
        self._busy = threading.Lock()
        weakref.finalize(self, self._gpus.log.append, "context")

    def _refuse(self, why):
        self._engine._logger.log(tensorrt_rtx.ILogger.Severity.ERROR, why)
        return False

    def set_optimization_profile_async(self, profile, stream):
        if self._engine._users.setdefault(profile, id(self)) != id(self):
            self._refuse("another context has this profile")
            raise RuntimeError("Error in set optimization profile async.")
        self._profile, self._shapes = None, {}
        self._gpus.log.append(f"profile {profile}")
        self._gpus.queue(stream, lambda: setattr(self, "_profile", profile))
        return True

    def set_input_shape(self, name, shape):
        if self._profile is None:
            return self._refuse("no profile is active yet")
        low, _, high = self._engine.get_tensor_profile_shape(name, self._profile)
        if len(shape) != len(low) or not all(a <= size <= b for a, size, b in zip(low, shape, high)):
            return self._refuse("the shape is outside the profile")
        self._shapes[name] = tuple(shape)
        return True

    def infer_shapes(self):
        if self._plan.shapes_conflict:
            self._refuse("reshape would change the volume")
            raise RuntimeError("infer_shapes error code: -1")
        return [name for name in self._plan.inputs if name not in self._shapes]

    def get_tensor_shape(self, name):
        sizes = {
            key: size for given, shape in self._shapes.items() for key, size in zip(self._plan.shapes[given], shape)
        }
        return tuple(sizes.get(size, -1) if isinstance(size, str) else size for size in self._plan.shapes[name])

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        aligned = name in self._plan.shape_tensors or not address % 256
        return bool(address and aligned) or self._refuse("null or unaligned address")

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def execute_async_v3(self, stream):
        if self._gpus.current() != self._engine._device or not self._busy.acquire(blocking=False):
            return self._refuse("wrong device, or two threads are in one context")
        try:
            self._plan.inside_enqueue()
            return self._enqueue(stream)
        finally:
            self._busy.release()

    def _enqueue(self, stream):
        gpus, plan, shapes, addresses = self._gpus, self._plan, dict(self._shapes), dict(self._addresses)
        if gpus.capturing is not None and not plan.capturable:
            gpus.queue(stream, None)
            return self._refuse("this engine cannot be captured")

        def compute():
            feed = {}
            for name, shape in shapes.items():
                dtype = np.dtype(TYPES[plan.kinds[name]])
                at = host_bytes if name in plan.shape_tensors else gpus.at
                array = at(addresses[name], math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
                feed[name] = array.astype(np.float32) if plan.kinds[name] == "BF16" else array
            results = zip(plan.session.get_outputs(), plan.session.run(None, feed))
            return {port.name: np.asarray(array, TYPES[plan.kinds[port.name]]) for port, array in results}

        def store(results):
            for name, array in results.items():
                gpus.at(addresses[name], array.nbytes)[:] = np.frombuffer(array.tobytes(), np.uint8)

        first = str(shapes) not in self._seen
        self._seen.add(str(shapes))
        for index, name in enumerate(plan.layers if self.profiler else ()):
            self.profiler.report_layer_time(name, plan.cost_ms(first) * (index + 1))
        if not self._allocators:
            gpus.queue(stream, lambda: store(compute()), plan.cost_ms(first))
            return True
        gpus.synchronize(stream)  # TensorRT waits too, to learn the sizes
        results = compute()
        for name, allocator in self._allocators.items():
            addresses[name] = allocator.reallocate_output_async(name, 0, results[name].nbytes, 256, stream)
            if not addresses[name]:
                return True  # the worst case: the failure is not reported
            allocator.notify_shape(name, results[name].shape)
        gpus.queue(stream, lambda: store(results), plan.cost_ms(first))
        return True


class Tensorrt:
    """The module, with the real enums and base classes."""

    ILogger, IOutputAllocator = tensorrt_rtx.ILogger, tensorrt_rtx.IOutputAllocator
    IProfiler = tensorrt_rtx.IProfiler
    TensorIOMode, TensorLocation = tensorrt_rtx.TensorIOMode, tensorrt_rtx.TensorLocation

    def __init__(self, gpus):
        self.gpus, self.plugins = gpus, set()

    def Runtime(self, logger):
        return Runtime(self, logger)

    def init_libnvinfer_plugins(self, logger, namespace):
        self.plugins.add("stock")

    def get_plugin_registry(self):
        return types.SimpleNamespace(load_library=self.plugins.add)
