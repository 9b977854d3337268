"""ONNX Runtime, on the CPU or on CUDA. On the CPU it is also the judge of graphs."""

from __future__ import annotations

import collections
import json
import tempfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith import backends
from enginesmith.backends import halving
from enginesmith.backends.mismatches import usable_card
from enginesmith.backends.onnxruntime import ONNXRUNTIME
from enginesmith.backends.stack import install_command
from enginesmith.backends.streams import Halves
from enginesmith.core import host, nvidia
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Capability, Signature
from enginesmith.core.samples import Arrays
from enginesmith.core.storage import graph_files
from enginesmith.core.targets import Setup
from enginesmith.cuda import dlpack, open_device
from enginesmith.cuda.device import ALIGNMENT
from enginesmith.cuda.tensors import Check, GpuTensor, Pool

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_LEVELS = {"disable": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_DTYPES = {"float": "float32", "double": "float64"}
# ONNX Runtime puts shape arithmetic on the CPU on purpose. These operators there mean that the model's work went too.
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "FusedConv", "FusedMatMul", "LSTM", "GRU", "RNN", "Attention"}
_HEAVY |= {"QLinearConv", "QLinearMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QGemm"}


def probe(setup: Setup) -> Capability:
    wheels, version = ONNXRUNTIME.installed(), ONNXRUNTIME.version()
    if setup.device_kind == "cpu":
        return Capability(version=version, build=True, run=True)
    card = usable_card(setup)
    if isinstance(card, str):
        return Capability(version=version, reason=card)
    if list(wheels) != ["onnxruntime-gpu"]:
        fix = install_command("onnxruntime-gpu")
        return Capability(version=version, reason=f"needs onnxruntime-gpu with no onnxruntime wheel beside it: {fix}")
    return Capability(version=version, build=True, run=True, hardware=card.kind)


def open_artifact(
    artifact: Path, setup: Setup, throughput: bool = False, profile: Path | None = None, half: bytes | None = None
) -> Session:
    import onnxruntime as ort

    options = _options(artifact if half else None)
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    level = _LEVELS[setup.options.optimization_level]
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    options.intra_op_num_threads = setup.options.threads or host.cores()
    if setup.device_kind == "cpu":
        if throughput:
            options.intra_op_num_threads = 1  # one call on each core beats all cores on each call
        runner = Session(ort.InferenceSession(half or artifact, options, providers=[CPU]))
        runner.concurrency = (setup.options.threads or host.cores()) if throughput else 1
        return runner
    if host.has_driver() and (built_for := getattr(ort, "cuda_version", "")):
        nvidia.load_libraries(int(built_for.partition(".")[0]))
    ort.preload_dlls()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider = (CUDA, {"device_id": setup.device_index, "use_tf32": int(setup.options.tf32)})
    return CudaSession(ort.InferenceSession(half or artifact, options, providers=[provider]), setup.device_index)


def open_halves(artifact: Path, setup: Setup, signature: Signature) -> list[Session]:
    return [open_artifact(artifact, setup, half=half) for half in halving.of_onnx(artifact, signature.source)]


def layer_times(artifact: Path, setup: Setup, inputs: Arrays, calls: int = 10) -> list[tuple[str, str, float]]:
    """Each kernel's name, type and median milliseconds."""
    with tempfile.TemporaryDirectory() as folder:
        runner = open_artifact(artifact, setup, profile=Path(folder) / "profile")
        for _ in range(calls):
            runner(inputs)
        events = json.loads(Path(runner.session.end_profiling()).read_bytes())
    times = collections.defaultdict(list)
    for event in (event for event in events if event["name"].endswith("_kernel_time")):
        times[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(event["dur"] / 1e3)
    return [(name, kind, float(np.median(values))) for (name, kind), values in times.items()]


def open_graph(graph: Path, optimise: bool = True, source: Collection[str] = ()) -> backends.Runner:
    """Run a graph on the CPU for its numbers. Q/DQ stays in float, where no CPU's integer kernels can saturate.

    With the inputs of an encoder as `source`, it is halved as an engine would be.
    """
    import onnxruntime as ort

    options = _options(graph if source else None)
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if sum(path.stat().st_size for path in graph_files(graph)) > 1 << 30:
        options.add_session_config_entry("session.disable_prepacking", "1")  # packing is a second copy of the weights
    parts: Any = halving.of_onnx(graph, source) if source else [graph]
    sessions = [Session(ort.InferenceSession(part, options, providers=[CPU])) for part in parts]
    return Halves(*sessions) if source else sessions[0]


def _options(halved: Path | None = None) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    if halved:  # a graph in memory has no folder in which to find its side file
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(halved.parent))
    options.log_severity_level = 3
    options.intra_op_num_threads = host.cores()  # its own count ignores a container's or taskset's limit
    return options


def _dtype(declared: str) -> str:
    kind = declared.removeprefix("tensor(")[:-1]
    return _DTYPES.get(kind, kind)


class Session(backends.Runner):
    def __init__(self, session: Any) -> None:
        self.session = session
        self.session.disable_fallback()
        self.input_types = {port.name: _dtype(port.type) for port in session.get_inputs()}
        self.output_names = [port.name for port in session.get_outputs()]

    def __call__(self, inputs: Arrays) -> Arrays:
        return dict(zip(self.output_names, self.session.run(None, self._feed(inputs))))

    def _feed(self, inputs: Arrays) -> Arrays:
        return {name: np.asarray(inputs[name], dtype, order="C") for name, dtype in self.input_types.items()}

    def input_shapes(self) -> dict[str, tuple[str, list[int | None]]]:
        shapes = {
            port.name: [size if isinstance(size, int) else None for size in port.shape]
            for port in self.session.get_inputs()
        }
        return {name: (self.input_types[name], shape) for name, shape in shapes.items()}

    def details(self) -> dict[str, Any]:
        shapes = {
            port.name: [size if isinstance(size, int) else -1 for size in port.shape]
            for port in self.session.get_outputs()
            if port.shape  # which is empty for an unknown rank too
        }
        return {"provider": self.session.get_providers()[0], "types": self.input_types, "output_shapes": shapes}


class CudaSession(Session):
    """Asking for CUDA can yield a CPU session with only a warning, so this checks where the nodes went."""

    concurrency = 2

    def __init__(self, session: Any, index: int) -> None:
        super().__init__(session)
        self._index = index
        if session.get_providers()[0] != CUDA:
            raise EnginesmithError(
                "ONNX Runtime fell back to the CPU because its CUDA provider did not load; it needs an NVIDIA driver, "
                "CUDA and cuDNN 9; `enginesmith doctor` names what is missing"
            )
        placed = getattr(session, "get_provider_graph_assignment_info", None)  # 1.23, the last on Python 3.10, has none
        self._placed = placed is not None
        parts = (part for part in (placed() if placed else ()) if part.ep_name != CUDA)
        self._on_cpu = collections.Counter(node.op_type for part in parts for node in part.get_nodes())
        if heavy := sorted(_HEAVY & self._on_cpu.keys()):
            raise EnginesmithError(f"ONNX Runtime fell back to the CPU for {', '.join(heavy)}; try a TensorRT target")
        self._pool = Pool(open_device(index))

    def call_on_gpu(self, inputs: Mapping[str, Any], check: Check) -> dict[str, GpuTensor]:
        """ONNX Runtime does not tell its streams, so the host waits for the inputs, and again for the results."""
        pool, binding = self._pool, self.session.io_binding()
        with pool.stream() as stream:
            inputs = {
                name: dlpack.borrow(name, given, self._index, stream) if dlpack.on_gpu(given) else given
                for name, given in inputs.items()
            }
            check(inputs)
            held = {name: self._aligned(inputs[name], dtype, stream) for name, dtype in self.input_types.items()}
        for name, one in held.items():
            if isinstance(one, np.ndarray):
                binding.bind_cpu_input(name, one)
            else:
                binding.bind_input(name, "cuda", self._index, np.dtype(one.dtype), list(one.shape), one.pointer)
        for name in self.output_names:
            binding.bind_output(name, "cuda", self._index)
        binding.synchronize_inputs()
        self.session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        # Its own memory would go to the next call while a stream of the caller's may still be reading it.
        outputs = dict(zip(self.output_names, binding.get_outputs()))
        with pool.stream() as stream:
            return {
                name: pool.copy_of(one.data_ptr(), tuple(one.shape()), _dtype(one.data_type()), stream)
                for name, one in outputs.items()
            }

    def _aligned(self, given: Any, dtype: str, stream: int) -> dlpack.Borrowed | np.ndarray:
        if not isinstance(given, dlpack.Borrowed):
            return np.asarray(given, dtype, order="C")
        given.require(dtype)
        if given.pointer and not given.pointer % ALIGNMENT:
            return given
        return dlpack.read(given.name, self._pool.copy_of(given.pointer, given.shape, dtype, stream).__dlpack__())

    def close(self) -> None:
        self._pool.close()

    def details(self) -> dict[str, Any]:
        return super().details() | {"nodes_on_cpu": dict(self._on_cpu) if self._placed else None}

    def device_times(self, inputs: Arrays) -> dict[str, float]:
        """With inputs and outputs bound on the card, the call holds no copies."""
        binding = self.session.io_binding()
        for name, array in self._feed(inputs).items():
            binding.bind_cpu_input(name, array)  # copies it to the device that reads it
        for name in self.output_names:
            binding.bind_output(name, "cuda", self._index)
        binding.synchronize_inputs()
        start = time.perf_counter()
        self.session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return {"compute": (time.perf_counter() - start) * 1e3}
