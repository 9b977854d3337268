"""OpenVINO. The artifact is the IR; compiled blobs are tied to one release and one instruction set."""

from __future__ import annotations

import collections
import ctypes
import os
import queue
import re
import shutil
import warnings
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith import backends
from enginesmith.backends import halving
from enginesmith.backends.openvino import OPENVINO
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Built, Capability, Signature
from enginesmith.core.samples import Arrays
from enginesmith.core.storage import copy_graph
from enginesmith.core.targets import Setup

ARTIFACT = "model.xml"
REDUCED = "reduced.xml"  # the graph beside it in a lower precision, where that was chosen on the deploy host
_PRODUCTS = {"Convolution", "GroupConvolution", "Deconvolution", "FullyConnected", "MatMul"}
_SPARE_STREAMS = 4
_OPENED_IN: set[int] = set()  # processes; a forked one inherits its ancestors'


def probe(setup: Setup) -> Capability:
    version = OPENVINO.version()
    if setup.device_kind == "cpu":
        return Capability(version=version, build=True, run=True)
    import openvino as ov

    core, device = ov.Core(), _device(setup)
    if not any(f"{known}.0".startswith(device) for known in core.available_devices):
        return Capability(version=version, reason=f"needs an Intel {device} and its driver")
    return Capability(version=version, build=True, run=True, hardware=core.get_property(device, "FULL_DEVICE_NAME"))


def read_graph(graph: Path) -> Any:
    import openvino as ov

    model = ov.Core().read_model(graph)
    # An input that only passes through to an output takes that output's name, and loses its own.
    if any(
        reader.get_node().get_type_name() == "Result" for port in model.inputs for reader in port.get_target_inputs()
    ):
        import onnx

        for port, declared in zip(model.inputs, onnx.load(graph, load_external_data=False).graph.input):
            port.tensor.add_names({declared.name})
    return model


def store_in_half(model: Any, kept: Collection[Any], tensors: set[str]) -> None:
    """Keep weights in FP16, but for the named tensors, those that kept operations read and those out of its range."""
    import openvino as ov

    pinned = {op.get_name() for op in kept}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # 2026 has no other way from Python, and deprecates this one
        for op in kept:
            op.get_rt_info()["precise_0"] = ""  # saved as DisablePrecisionConversion: it does not compute in f16
    floats = [op for op in model.get_ops() if op.get_type_name() == "Constant" and op.get_element_type() == ov.Type.f32]
    for op in [op for op in floats if op.data.size > 1] or floats:
        readers = [port for port in op.output(0).get_target_inputs() if port.get_node().get_name() not in pinned]
        if readers and not tensors & op.output(0).names and 2**-14 < np.abs(op.data).max(initial=0) < 65504:
            stored = ov.opset13.convert(ov.opset13.constant(op.data.astype(np.float16)), ov.Type.f32)
            for port in readers:
                port.replace_source_output(stored.output(0))


def save_beside(graph: Path, model: Any, folder: Path) -> None:
    import openvino as ov

    copy_graph(graph, folder)
    ov.save_model(model, folder / REDUCED, compress_to_fp16=False)


def build(graph: Path, folder: Path, setup: Setup, signature: Signature) -> Built:
    import openvino as ov

    artifact = folder / ARTIFACT
    if graph.with_name(REDUCED).exists():
        for suffix in (".xml", ".bin"):
            shutil.copyfile(graph.with_name(REDUCED).with_suffix(suffix), artifact.with_suffix(suffix))
    else:
        ov.save_model(read_graph(graph), artifact, compress_to_fp16=setup.precision == "fp16")
    halves = 'element_type="f16"' in artifact.read_text(encoding="utf-8")
    if setup.precision == "fp16" and not halves:
        raise EnginesmithError(
            "the model has no weights that FP16 can hold, so this would be FP32; use precision: fp32"
        )
    return Built(file=ARTIFACT)


def open_artifact(artifact: Any, setup: Setup, throughput: bool = False, counters: bool = False) -> Compiled:
    """`artifact` is a path, or a model in memory."""
    import openvino as ov

    options, on_cpu = setup.options, setup.device_kind == "cpu"
    # Left alone, a CPU with BF16 computes in it without a word.
    asked = options.inference_precision or ("f32" if on_cpu or setup.precision == "fp32" else "f16")
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "THROUGHPUT" if throughput else "LATENCY"}
    if counters:
        settings["PERF_COUNT"] = True
    if setup.device_kind != "npu":
        settings["INFERENCE_PRECISION_HINT"] = asked
    if on_cpu and options.threads:
        settings["INFERENCE_NUM_THREADS"] = options.threads
    if throughput and options.streams:
        settings["NUM_STREAMS"] = str(options.streams)
    runner = Compiled(ov.Core().compile_model(artifact, _device(setup), settings))
    if _OPENED_IN and os.getpid() not in _OPENED_IN:
        # With no model left, oneTBB lets go of its threads at exit, and aborts on those that only the parent has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner))
    _OPENED_IN.add(os.getpid())
    if setup.precision == "fp32" and asked == "f32" and runner.computes_in != "f32":
        raise EnginesmithError(f"this device computes in {runner.computes_in}, not in FP32; use precision: fp16")
    return runner


def open_halves(artifact: Path, setup: Setup, signature: Signature) -> tuple[Compiled, Compiled]:
    """The encoder and the decoder's step, which share the file's weights."""
    import openvino as ov

    def key(port: Any) -> tuple[int, int]:
        return port.get_node().get_instance_id(), port.get_index()

    model = ov.Core().read_model(artifact)
    ops = [op for op in model.get_ordered_ops() if op.get_type_name() != "Parameter"]
    ports = {key(port): port for op in ops for port in op.outputs()}
    nodes = [
        halving.Node([*map(key, op.input_values())], [*map(key, op.outputs())], op.get_type_name() != "ShapeOf")
        for op in ops
    ]
    source = [port for port in model.inputs if port.names & set(signature.source)]
    found = halving.cut(nodes, [*map(key, model.inputs)], [*map(key, source)], map(key, model.outputs))
    between, parameters = [ports[one] for one in found], model.get_parameters()
    for index, port in enumerate(between):
        port.tensor.set_names({f"encoded:{index}"})
    encoder = ov.Model([ov.opset13.result(port) for port in between], [port.get_node() for port in source]).clone()
    for port in between:
        parameters.append(ov.opset13.parameter(port.partial_shape, port.element_type))
        parameters[-1].output(0).tensor.set_names(port.names)
        for reader in port.get_target_inputs():
            reader.replace_source_output(parameters[-1].output(0))
    return open_artifact(encoder, setup), open_artifact(ov.Model(model.get_results(), parameters), setup)


def inner_tensors(artifact: Path, setup: Setup, names: Collection[str], inputs: Arrays) -> Arrays:
    import openvino as ov

    model = ov.Core().read_model(artifact)
    ports = (port for op in model.get_ordered_ops() if op.get_type_name() != "Result" for port in op.outputs())
    model.add_outputs([port for port in ports if port.names & set(names)])
    return open_artifact(model, setup)(inputs)


def layer_times(artifact: Path, setup: Setup, inputs: Arrays, calls: int = 10) -> list[tuple[str, str, float]]:
    """Each kernel's name, type and mean milliseconds."""
    runner = open_artifact(artifact, setup, counters=True)
    for _ in range(calls):
        runner(inputs)
    layers = (layer.get_rt_info() for layer in runner.model.get_runtime_model().get_ops())
    rows = ([info[key].astype(str) for key in ("originalLayersNames", "layerType", "execTimeMcs")] for info in layers)
    return [(names.split(",")[0], kind, float(time) / 1e3) for names, kind, time in rows if time != "not_executed"]


def _device(setup: Setup) -> str:
    return setup.device.upper().replace(":", ".")


@dataclass
class _Turns:
    """Two requests, each of which reads a stream's state in place from the other's results."""

    requests: list[Any]
    rows: int = 0
    """The largest batch for whose cache they have room."""


class Compiled(backends.Runner):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.concurrency = model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self.computes_in = model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self._inputs = [
            (port.names or {f"input_{index}"}, port.element_type.to_dtype()) for index, port in enumerate(model.inputs)
        ]
        self._outputs = [port.names for port in model.outputs]
        self._spare = collections.deque[_Turns](maxlen=_SPARE_STREAMS)
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(self.concurrency):
            self._idle.put(model.create_infer_request())

    def __call__(self, inputs: Arrays) -> Arrays:
        request = self._idle.get()
        try:
            return self._infer(request, inputs)
        finally:
            self._idle.put(request)

    def _infer(self, request: Any, inputs: Arrays, views: bool = False) -> Arrays:
        # A port that merged with its neighbours answers to several names.
        feed = [np.asarray(inputs[min(names & inputs.keys())], dtype, order="C") for names, dtype in self._inputs]
        shared = all(array.flags.writeable for array in feed)
        results = request.infer(feed, share_inputs=shared, share_outputs=views).to_tuple()
        return {name: array for names, array in zip(self._outputs, results) for name in names}

    def carrier(self) -> tuple[Callable[[Arrays], Arrays], Callable[[int, Callable[[], Arrays]], None]]:
        """Its requests serve a later stream too, since their memory has grown to fit already."""
        try:
            turns = self._spare.pop()
        except IndexError:
            turns = _Turns([self.model.create_infer_request() for _ in range(2)])

        def call(inputs: Arrays) -> Arrays:
            # A request keeps the arrays that it was lent, and would copy a read-only input into one of those.
            lendable = {name: x if x.flags.writeable else x.copy() for name, x in inputs.items()}
            results = self._infer(turns.requests[0], lendable, views=True)
            turns.requests.reverse()
            return results

        def make_room(rows: int, large: Callable[[], Arrays]) -> None:
            """A result that outgrows its memory gets new pages, which takes as long as attending to them."""
            if rows > turns.rows:
                turns.rows, inputs = rows, large()
                for _ in range(len(turns.requests)):
                    call(inputs)

        weakref.finalize(call, self._spare.append, turns).atexit = False
        return call, make_room

    def input_shapes(self) -> dict[str, tuple[str, list[int | None]]]:
        shapes = (
            [size.get_length() if size.is_static else None for size in port.partial_shape] for port in self.model.inputs
        )
        return {min(names): (dtype.name, shape) for (names, dtype), shape in zip(self._inputs, shapes)}

    def details(self) -> dict[str, Any]:
        kernels: collections.Counter[str] = collections.Counter()
        for layer in self.model.get_runtime_model().get_ops():
            info = layer.get_rt_info()
            if "layerType" in info and info["layerType"].astype(str) in _PRODUCTS:
                # runtimePrecision can say f16 of an f32 kernel; the kernel's name does not.
                kernels[re.split("_+", info["primitiveType"].astype(str))[-1].lower()] += 1
        types = {name: dtype.name for names, dtype in self._inputs for name in sorted(names)}
        return {"computes_in": self.computes_in, "kernels": dict(kernels), "types": types}
