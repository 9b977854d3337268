"""Tensors that enter and leave an engine by DLPack: on the stand-in, and, marked `gpu`, with PyTorch on a real card."""

import ctypes
import gc
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import enginesmith
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from enginesmith import ConfigError, backends
from enginesmith.backends.onnxruntime import driver as ort_driver
from enginesmith.config.targets import Target
from enginesmith.core.records import Signature, TargetReport
from enginesmith.cuda import CudaError, dlpack
from enginesmith.cuda.tensors import GpuTensor

from tests.cuda import stand_in_gpu
from tests.cuda.test_runner import NEGATE, POSITIONS, TWO_WAYS, RealCard, StandIn, parse, rows

CPU = (1, 0)


def engine_of(runner, text, least=1, device="cuda"):
    def specs(ports):
        return [
            {
                "name": port.name,
                "dtype": onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type).name,
                "shape": [size.dim_param or size.dim_value for size in port.type.tensor_type.shape.dim],
            }
            for port in ports
        ]

    graph = parse(text).graph
    signature = Signature(inputs=specs(graph.input), outputs=specs(graph.output), dims={"n": {"min": 1, "max": 6}})
    signature.dims["n"].min = least
    record = TargetReport(name="net", backend="any", precision="fp32", device=device, status="verified")
    return enginesmith.Engine(runner, signature, record)


class Capsule:
    """Hands a capsule to a consumer as one of the host's, which the stand-in's memory really is."""

    def __init__(self, capsule):
        self.capsule = capsule
        dlpack.described_by(capsule).device_type = CPU[0]

    def __dlpack__(self, **_):
        return self.capsule

    def __dlpack_device__(self):
        return CPU


class Caller:
    """A library like PyTorch, whose stream does nothing until something waits. Its capsules are NumPy's."""

    def __init__(self, gpus, index=0):
        self.gpus, self.index = gpus, index
        self.stream = self.on_card(gpus.new, gpus.streams, [])

    def on_card(self, function, *args):
        self.gpus.stack.append(self.index)
        try:
            return function(*args)
        finally:
            self.gpus.stack.pop()

    def tensor(self, values, view=lambda whole: whole):
        pointer = self.on_card(self.gpus.allocate, max(values.nbytes, 1))
        whole = self.gpus.memory[pointer][1][: values.nbytes].view(values.dtype).reshape(values.shape)
        self.on_card(self.gpus.queue, self.stream, lambda: np.copyto(whole, values))
        return Tensor(self, view(whole))

    def start_reading(self, result):
        """The list gets the values when this stream runs. The result may be dropped before that."""
        shared = np.from_dlpack(Capsule(result.__dlpack__(stream=self.stream, max_version=(1, 0))))
        address, size, dtype, shape, read = shared.ctypes.data, shared.nbytes, shared.dtype, shared.shape, []
        self.on_card(
            self.gpus.queue,
            self.stream,
            lambda: read.append(self.gpus.at(address, size).view(dtype).reshape(shape).copy()),
        )
        return read

    def wait(self):
        self.on_card(self.gpus.synchronize, self.stream)

    def read(self, result):
        read = self.start_reading(result)
        self.wait()
        return read[0]


class Tensor:
    def __init__(self, caller, array):
        self.caller, self.array, self.place = caller, array, (2, caller.index)

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, *, stream, **options):
        gpus = self.caller.gpus
        gpus.record(event := gpus.new(gpus.events, None), self.caller.stream)
        gpus.wait(stream, event)
        del gpus.events[event]
        return self.array.__dlpack__(**options)


class OnnxRuntimeOnStandIn:
    """A real CPU session and binding. It reads memory at once, on no stream of ours, and reuses that of its results."""

    def __init__(self, gpus, text):
        self.gpus, self.last = gpus, []
        self.real = onnxruntime.InferenceSession(parse(text).SerializeToString(), providers=[ort_driver.CPU])
        self.get_providers, self.get_provider_graph_assignment_info = lambda: [ort_driver.CUDA], list

    def __getattr__(self, name):
        return getattr(self.real, name)

    def io_binding(self):
        def on_cpu(bind):
            def call(name, device, index, *tensor):
                assert (device, index) == ("cuda", 0) and not (tensor and tensor[-1] % 256)
                bind(name, "cpu", index, *tensor)

            return call

        binding = self.real.io_binding()
        binding.bind_input, binding.bind_output = on_cpu(binding.bind_input), on_cpu(binding.bind_output)
        return binding

    def run_with_iobinding(self, binding):
        self.real.run_with_iobinding(binding)
        for value in self.last:
            self.gpus.memory.pop(value.data_ptr())[1][:] = stand_in_gpu.POISON
        self.last = [value for value in binding.get_outputs() if value.tensor_size_in_bytes()]
        for value in self.last:
            self.gpus.memory[value.data_ptr()] = (
                0,
                stand_in_gpu.host_bytes(value.data_ptr(), value.tensor_size_in_bytes()),
            )


class Rig(StandIn):
    def __init__(self, kind, monkeypatch):
        super().__init__(kind.replace("onnxruntime", "cuda-bindings"), monkeypatch)
        self.kind, self.caller = kind, Caller(self.gpus)

    def engine(self, text, least=1, **options):
        if self.kind == "onnxruntime":
            return engine_of(ort_driver.CudaSession(OnnxRuntimeOnStandIn(self.gpus, text), 0), text, least)
        return engine_of(self.open(text, least=least, **options), text, least)


@pytest.fixture(params=["cuda-bindings", "pycuda", "onnxruntime"])
def rig(request, monkeypatch):
    return Rig(request.param, monkeypatch)


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def plan_rig(request, monkeypatch):
    return Rig(request.param, monkeypatch)


def test_tensors_stay_on_the_card_and_are_ordered_on_the_callers_stream(rig):
    caller, results = rig.caller, []
    with rig.engine(NEGATE, least=0) as engine:
        for start, count in enumerate(counts := (2, 2, 2, 6, 0, 1, 1)):
            x = caller.tensor(rows(count, start))
            results.append(engine({"x": x})["y"])
            caller.wait()
            x.array[:] = np.nan  # the call has returned, so the input is the caller's again
        assert results[0].__dlpack_device__() == (2, 0) and results[3].shape == (6, 3)
        for start, count in reversed(list(enumerate(counts))):
            np.testing.assert_array_equal(caller.read(results[start]), -rows(count, start))
    assert rig.gpus.host_copies == 0
    assert rig.gpus.log.count("graph launch") == (3 if rig.kind == "cuda-bindings" else 0)


def test_a_call_does_not_wait_for_the_engine(monkeypatch):
    """It also shows that the stand-in is sharp: a consumer that asks for no wait meets poison."""
    rig = Rig("cuda-bindings", monkeypatch)
    with rig.engine(NEGATE) as engine:
        y = engine({"x": rig.caller.tensor(rows(2))})["y"]
        early = np.from_dlpack(Capsule(y.__dlpack__(stream=-1)))
        assert y.__dlpack__(stream=rig.caller.stream) and np.isnan(early).all()
        y.__dlpack__()
        np.testing.assert_array_equal(early, -rows(2))


def test_host_and_gpu_inputs_mix_and_results_feed_the_next_call(rig):
    with rig.engine(TWO_WAYS) as engine:
        first = engine({"a": rig.caller.tensor(rows(2, 10)), "b": rows(2).astype(np.float64)})
        second = engine({"a": first["total"], "b": rows(2, 5)})
        on_host = engine({"a": rows(6), "b": rows(6)})
        np.testing.assert_array_equal(second["gap"].numpy(), rows(2, 10) + rows(2) - rows(2, 5))
        assert isinstance(first["gap"], GpuTensor) and on_host["gap"].tolist() == [[0] * 3] * 6


def test_unaligned_views_and_older_libraries_are_taken(rig):
    class Older(Tensor):
        def __dlpack__(self, stream):
            return super().__dlpack__(stream=stream)

    with rig.engine(NEGATE) as engine:
        for view in (lambda x: x[1:4], lambda x: x[1::9]):  # the stride of an axis of one means nothing
            x = rig.caller.tensor(rows(5), view)
            for given in (x, Older(x.caller, x.array)):
                np.testing.assert_array_equal(engine({"x": given})["y"].numpy(), -view(rows(5)))


def test_wrong_tensors_are_refused_and_the_next_call_works(rig):
    tensor, intel, grad = rig.caller.tensor, rig.caller.tensor(rows(2)), rig.caller.tensor(rows(2))
    intel.place, grad.__dlpack__ = (14, 0), lambda **_: np.zeros(1, object).__dlpack__()
    with rig.engine(NEGATE) as engine:
        for x, message in (
            (tensor(rows(7)), "n=7 is outside this engine's dims"),
            (tensor(rows(2)[0]), r"has shape \[3\]"),
            (tensor(rows(2).astype(np.float16)), "'x' is float16, and the engine takes float32"),
            (tensor(rows(2).astype(np.int32)), "'x' is int32"),
            (tensor(rows(3), np.transpose), r"not contiguous \(shape \[3, 3\], strides \[1, 3\]\)"),
            (tensor(rows(4), lambda x: x[::2]), "not contiguous"),
            (Caller(rig.gpus, 1).tensor(rows(2)), "'x' is on cuda:1, and the engine runs on cuda:0"),
            (intel, "not CUDA's"),
            (grad, "'x' cannot be read by DLPack: BufferError"),
        ):
            with pytest.raises(ConfigError, match=message):
                engine({"x": x})
            np.testing.assert_array_equal(engine({"x": tensor(rows(2))})["y"].numpy(), -rows(2))


def test_an_engine_on_the_host_refuses_a_gpu_tensor(monkeypatch):
    x = Rig("pycuda", monkeypatch).caller.tensor(rows(2))
    with pytest.raises(ConfigError, match="'x' is on a GPU, and net on cpu takes only arrays on the host"):
        engine_of(backends.Runner(), NEGATE, device="cpu")({"x": x})


def test_outputs_whose_size_depends_on_the_data(rig):
    with rig.engine(POSITIONS) as engine:
        cases = np.float32([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]])
        results = [engine({"x": rig.caller.tensor(values)})["y"] for values in cases]
    assert [rig.caller.read(y).tolist() for y in results] == [[np.flatnonzero(x).tolist()] for x in cases]


def test_an_input_that_decides_a_size_is_read_on_the_host(plan_rig):
    text = "g (float[n] x, int64[1] k) => (float[some] y) { y = Tile(x, k) }"
    with plan_rig.engine(text, shape_tensors=["k"]) as engine:
        for k in (2, 3):
            inputs = {"x": plan_rig.caller.tensor(rows(1)[0]), "k": plan_rig.caller.tensor(np.array([k]))}
            assert engine(inputs)["y"].numpy().tolist() == [0, 1, 2] * k
        assert engine._runner.details()["shape_tensors"] == ["k"]


def test_dropped_memory_is_reused_but_not_before_any_stream_has_read_it(rig):
    slow, x = Caller(rig.gpus), rig.caller.tensor(rows(2))
    with rig.engine(NEGATE) as engine:
        read = slow.start_reading(engine({"x": rig.caller.tensor(rows(2, 50))})["y"])
        addresses = {engine({"x": x})["y"]._block.pointer for _ in range(200)}
        slow.wait()
    np.testing.assert_array_equal(read[0], -rows(2, 50))
    assert len(addresses) <= 65 and rig.gpus.log.count("wait for the card") <= 4


def test_a_full_card_takes_back_dropped_memory(plan_rig, monkeypatch):
    with plan_rig.engine(NEGATE) as engine:
        x, device = plan_rig.caller.tensor(rows(2)), engine._runner._device
        engine({"x": x})
        allocate, most = device.allocate, len(plan_rig.gpus.memory)

        def scarce(size):
            plan_rig.gpus.out_of_memory = len(plan_rig.gpus.memory) >= most
            return allocate(size)

        monkeypatch.setattr(device, "allocate", scarce)
        kept = engine({"x": x})["y"]
        with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
            engine({"x": x})
        np.testing.assert_array_equal(kept.numpy(), -rows(2))


def test_a_result_outlives_its_engine_and_frees_everything_when_its_consumer_lets_go(plan_rig):
    x = plan_rig.caller.tensor(rows(2))
    x.array = x.array.view()
    before, given = plan_rig.gpus.leaks(), weakref.ref(x.array)
    with plan_rig.engine(NEGATE) as engine:
        y = engine({"x": x})["y"]
        del x
        assert given() is None
    shared, unused = np.from_dlpack(Capsule(y.__dlpack__())), y.__dlpack__()
    del y, unused
    np.testing.assert_array_equal(shared, -rows(2))
    assert plan_rig.gpus.retained == 1
    del shared
    assert plan_rig.gpus.leaks() == before


def test_an_engine_that_is_dropped_unclosed_finishes_its_call_first(plan_rig):
    y = plan_rig.engine(NEGATE)({"x": plan_rig.caller.tensor(rows(2))})["y"]
    gc.collect(0)
    assert "context" in plan_rig.gpus.log and not any(plan_rig.gpus.streams.values())
    np.testing.assert_array_equal(y.numpy(), -rows(2))


@pytest.mark.parametrize("streams", [1, 3])
def test_threads_with_streams_of_their_own(plan_rig, streams):
    def work(number):
        caller = Caller(plan_rig.gpus)
        for start in range(30 * number, 30 * number + 30):
            x = rows(1 + start // 4 % 6, start)
            np.testing.assert_array_equal(caller.read(engine({"x": caller.tensor(x)})["y"]), -x)

    with plan_rig.engine(NEGATE, opts=(1, 6), streams=streams) as engine, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_copies_on_request_and_none_by_accident(plan_rig):
    with plan_rig.engine(NEGATE) as engine:
        y = engine({"x": plan_rig.caller.tensor(rows(2))})["y"]
        twin = np.from_dlpack(Capsule(y.__dlpack__(copy=True, max_version=(1, 0))))
        np.testing.assert_array_equal(twin, -rows(2))
    twin[:] = 0
    np.testing.assert_array_equal(np.from_dlpack(y, device="cpu"), -rows(2))
    with pytest.raises(BufferError, match="only to the CPU"):
        y.__dlpack__(dl_device=(2, 1))
    for accident in (np.asarray, pickle.dumps):
        with pytest.raises(TypeError, match=r"numpy\(\)"):
            accident(y)


@pytest.mark.parametrize("version", [None, (1, 0)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int64", "int8", "uint8", "bool"])
def test_capsules_agree_with_pytorchs(dtype, version):
    import torch

    for shape in ((2, 3, 4), (), (0, 3)):
        theirs = (torch.arange(99) % 3).to(getattr(torch, dtype))[5:][: np.prod(shape, dtype=int)].reshape(shape)
        found = dlpack.read("x", theirs.__dlpack__(max_version=version))
        assert (found.shape, found.dtype, found.nbytes) == (shape, dtype, theirs.nbytes)
        assert found.pointer == theirs.data_ptr() or not found.nbytes
        ours = torch.from_dlpack(dlpack.lend(found, found.pointer or 256, shape, dtype, CPU, version))
        assert ours.dtype == theirs.dtype and ours.data_ptr() == theirs.data_ptr() and torch.equal(ours, theirs)
    assert not dlpack.on_gpu(theirs)


def test_our_capsules_name_the_card_where_numpy_looks():
    values = np.arange(3).astype(ml_dtypes.bfloat16)
    capsule = dlpack.lend(values, values.ctypes.data, (3,), "bfloat16", (2, 5))
    assert (ctypes.c_int32 * 4).from_address(dlpack._address(capsule, b"dltensor"))[2:] == [2, 5]
    with pytest.raises((RuntimeError, BufferError), match="Unsupported device"):
        np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule))


def test_jetpacks_numpy_gets_a_refusal(monkeypatch):
    monkeypatch.setattr(np, "__version__", "1.21.5")
    with pytest.raises(BufferError, match=r"need NumPy 1\.25 or later, not 1\.21\.5: pip install"):
        dlpack.lend(None, 256, (0,), "bool", (2, 0))


@pytest.fixture(params=["tensorrt", "tensorrt-rtx", "onnxruntime"])
def real_engine(request, tmp_path):
    if request.param != "onnxruntime":
        runner = RealCard(request.param, tmp_path).open(TWO_WAYS)
    else:
        if not (able := ort_driver.probe(target := Target(backend=request.param, device="cuda"))).run:
            pytest.skip(able.reason)
        onnx.save(parse(TWO_WAYS), tmp_path / "model.onnx")
        runner = ort_driver.open_artifact(tmp_path / "model.onnx", target)
    with engine_of(runner, TWO_WAYS) as engine:
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("needs a PyTorch with CUDA")
        yield engine


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_pytorch_on_a_card_with_a_busy_stream(real_engine, own_stream):
    import torch

    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        x, ones, sums = torch.zeros(7, 3, device="cuda"), torch.ones(6, 3, device="cuda"), []
        for step in range(150):
            torch.cuda._sleep(1_000_000)  # so that a missing wait reads the step before
            x.fill_(step)
            total = torch.from_dlpack(real_engine({"a": x[1:], "b": ones})["total"])
            x.fill_(-1)
            torch.cuda._sleep(1_000_000)  # and memory that is reused too soon holds the step after
            sums.append(total.sum())
        assert total.is_cuda and [one.item() for one in sums] == [18 * (step + 1) for step in range(150)]
        with pytest.raises(ConfigError, match="not contiguous"):
            real_engine({"a": x[:3].T, "b": ones[:3]})
        real_engine.close()
        assert total.sum().item() == 18 * 150
