"""The TensorRT runner: on the stand-in through both bindings, and, marked `gpu`, on a real card."""

import ctypes.util
import importlib
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx.parser
import pytest
import tensorrt_rtx
from enginesmith import cuda
from enginesmith.backends.tensorrt import driver as tensorrt
from enginesmith.config.schema import Benchmark
from enginesmith.config.targets import Target
from enginesmith.core import host
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.core.samples import Sample
from enginesmith.cuda import CudaError, bindings_device, clocks
from enginesmith.cuda.runner import PlanRunner
from enginesmith.measure import timing

from tests.cuda import stand_in_gpu

TWO_WAYS = "g (float[n,3] a, float[n,3] b) => (float[n,3] total, float[n,3] gap) { total = Add(a, b) gap = Sub(a, b) }"
NEGATE = "g (float[n,3] x) => (float[n,3] y) { y = Neg(x) }"
POSITIONS = "g (float[n] x) => (int64[1,found] y) { y = NonZero(x) }"


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')


def rows(count, start=0):
    return np.arange(start, start + 3 * count, dtype=np.float32).reshape(count, 3)


class StandIn:
    def __init__(self, binding, monkeypatch):
        self.binding, self.gpus = binding, stand_in_gpu.Gpus()
        self.trt = stand_in_gpu.Tensorrt(self.gpus)
        monkeypatch.setattr(bindings_device, "driver", stand_in_gpu.driver_module(self.gpus))
        pycuda = stand_in_gpu.pycuda_module(self.gpus)
        monkeypatch.setitem(sys.modules, "pycuda", types.SimpleNamespace(driver=pycuda))
        monkeypatch.setattr(importlib.import_module("enginesmith.cuda.pycuda_device"), "driver", pycuda)

    def open(self, text, opts=(2,), least=1, streams=1, index=0, plugin=None, shape_tensors=(), **options):
        bf16 = "bfloat16" in text  # ONNX Runtime has no BF16 kernels, so the stand-in converts at its edges
        self.plan = stand_in_gpu.Plan(
            parse(text.replace("bfloat16", "float")), [{"n": (least, opt, 8)} for opt in opts] * streams
        )
        self.plan.kinds = dict.fromkeys(self.plan.kinds, "BF16") if bf16 else self.plan.kinds
        self.plan.plugin, self.plan.shape_tensors = plugin, set(shape_tensors)
        return PlanRunner(self.trt, self.plan, cuda.open_device(index, self.binding), streams=streams, **options)


class RealCard:
    def __init__(self, backend, folder):
        self.target, self.folder = Target(backend=backend), folder
        if not (able := tensorrt.probe(self.target)).run:
            pytest.skip(able.reason)

    def open(self, text, opts=(2,), least=1, streams=1):
        if "NonZero" in text and self.target.backend == "tensorrt-rtx":
            pytest.skip("TensorRT-RTX has no operator whose size depends on the data")
        model, target = parse(text), Target(backend=self.target.backend, options={"streams": streams})
        onnx.save(model, self.folder / "model.onnx")
        shapes = {
            port.name: [d.dim_param or d.dim_value for d in port.type.tensor_type.shape.dim]
            for port in model.graph.input
        }
        signature = Signature(
            inputs=[TensorSpec(name=name, dtype="", shape=shape) for name, shape in shapes.items()],
            dims={"n": {"min": 1, "opt": opts, "max": 8}},
        )
        signature.dims["n"].min = least
        built = tensorrt.build(self.folder / "model.onnx", self.folder, target, signature)
        if built.reason:
            pytest.skip(built.reason)
        return tensorrt.open_artifact(self.folder / built.file, target)


REAL = [pytest.param(backend, marks=pytest.mark.gpu) for backend in ("tensorrt", "tensorrt-rtx")]


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def stand_in(request, monkeypatch):
    return StandIn(request.param, monkeypatch)


@pytest.fixture(params=["cuda-bindings", "pycuda", *REAL])
def card(request, monkeypatch, tmp_path):
    return RealCard(request.param, tmp_path) if "tensorrt" in request.param else StandIn(request.param, monkeypatch)


@pytest.mark.parametrize("name", ["Runtime", "ICudaEngine", "IExecutionContext"])
def test_the_stand_in_has_nothing_that_tensorrt_lacks(name):
    public = {attribute for attribute in vars(getattr(stand_in_gpu, name)) if not attribute.startswith("_")}
    assert public and public <= set(dir(getattr(tensorrt_rtx, name)))


def test_tensors_are_bound_by_name(card):
    with card.open(TWO_WAYS) as runner:
        result = runner({"b": rows(2), "a": rows(2, 10)})
    np.testing.assert_array_equal(result["gap"], np.full((2, 3), 10))
    np.testing.assert_array_equal(result["total"], rows(2) + rows(2, 10))


def test_inputs_are_converted_or_refused(card):
    with card.open("g (float[n,3] x, int64[n] i) => (float[n,3] y, int64[n] j) { y = Neg(x) j = Add(i, i) }") as runner:
        result = runner({"x": rows(2).astype(np.float64), "i": np.array([3, -4], np.int32)})
        np.testing.assert_array_equal(result["y"], -rows(2))
        assert result["j"].tolist() == [6, -8]
        with pytest.raises(CudaError, match="do not fit"):
            runner({"x": rows(2), "i": np.array([0.5, 1])})
        with pytest.raises(CudaError, match="'i' is missing"):
            runner({"x": rows(2)})


def test_bytes_are_sent_in_c_order(card):
    with card.open("g (float[n,3] x, float s) => (float[n,3] y, float t) { y = Mul(x, s) t = Neg(s) }") as runner:
        for x in (rows(3).T, rows(6)[::2], rows(3).T.astype(np.float64)):
            result = runner({"x": x, "s": np.float32(2)})
            np.testing.assert_array_equal(result["y"], 2 * x)
            assert result["t"].shape == () and result["t"] == -2


@pytest.mark.parametrize(
    ("kind", "op", "values", "wanted"),
    [
        ("float16", "Neg", [1.5, -2], [-1.5, 2]),
        ("bfloat16", "Neg", [1.5, 257], [-1.5, -256]),
        ("bool", "Not", [True, False], [False, True]),
    ],
)
def test_types_that_ctypes_and_numpy_lack(card, kind, op, values, wanted):
    with card.open(f"g ({kind}[n] x) => ({kind}[n] y) {{ y = {op}(x) }}") as runner:
        assert runner({"x": np.array(values)})["y"].tolist() == wanted


def test_outputs_take_each_calls_shape_and_belong_to_the_caller(card):
    with card.open(NEGATE) as runner:
        results = [runner({"x": rows(count, start)})["y"] for start, count in enumerate((1, 8, 2, 2, 2))]
    for start, result in enumerate(results):
        np.testing.assert_array_equal(result, -rows((1, 8, 2, 2, 2)[start], start))


def test_an_empty_tensor_gets_an_address(card):
    with card.open(NEGATE, least=0) as runner:
        assert runner({"x": rows(0)})["y"].shape == (0, 3)


def test_a_shape_outside_the_profile_is_refused_and_the_next_call_works(card):
    with card.open(NEGATE) as runner:
        with pytest.raises(CudaError, match=r"take shape \[9, 3\]"):
            runner({"x": rows(9)})
        np.testing.assert_array_equal(runner({"x": rows(2)})["y"], -rows(2))


def test_outputs_whose_size_depends_on_the_data(card):
    with card.open(POSITIONS) as runner:
        for values in ([0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]):
            assert runner({"x": np.array(values)})["y"].tolist() == [np.flatnonzero(values).tolist()]


@pytest.mark.parametrize("streams", [1, 3])
def test_threads_get_their_own_results(card, streams):
    with card.open(NEGATE, opts=(1, 8), streams=streams) as runner, ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(lambda n: runner({"x": rows(1 + n % 8, n)}), range(64))):
            np.testing.assert_array_equal(result["y"], -rows(1 + number % 8, number))


def test_nothing_is_read_before_the_stream_is_synchronised(stand_in, monkeypatch):
    """The stand-in is sharp enough: without the wait, a call meets poison."""
    runner = stand_in.open(NEGATE)
    monkeypatch.setattr(runner._device, "synchronize", lambda stream: None)
    assert np.isnan(runner({"x": rows(2)})["y"]).all()


@pytest.mark.parametrize("streams", [1, 2])
def test_two_threads_meet_inside_enqueue_only_with_a_context_each(stand_in, streams):
    barrier, met = threading.Barrier(2), []

    def wait():
        try:
            met.append(barrier.wait(20 if streams == 2 else 0.2))
        except threading.BrokenBarrierError:
            return

    with stand_in.open(NEGATE, streams=streams, cuda_graph=False) as runner, ThreadPoolExecutor(2) as pool:
        stand_in.plan.inside_enqueue = wait
        results = list(pool.map(lambda start: runner({"x": rows(2, start)})["y"], (0, 50)))
    assert len(met) == (2 if streams == 2 else 0)
    np.testing.assert_array_equal(results, [-rows(2), -rows(2, 50)])


def test_each_engine_uses_its_own_device_from_any_thread(stand_in):
    with (
        stand_in.open(NEGATE, index=0) as first,
        stand_in.open(NEGATE, index=1) as second,
        ThreadPoolExecutor(1) as pool,
    ):
        for runner in (first, second, first):
            np.testing.assert_array_equal(pool.submit(runner, {"x": rows(2)}).result()["y"], -rows(2))
        assert {owner for owner, _ in stand_in.gpus.memory.values()} == {0, 1}
        assert second.details()["gpu"] == "NVIDIA H100 80GB HBM3 (SM90)"
    with pytest.raises(CudaError, match="cuda:2"):
        stand_in.open(NEGATE, index=2)


def test_the_nearest_profile_is_selected(stand_in):
    with stand_in.open(NEGATE, opts=(1, 8)) as runner:
        for count in (1, 7, 8, 2):
            runner({"x": rows(count)})
    assert [line for line in stand_in.gpus.log if "profile" in line] == ["profile 0", "profile 1", "profile 0"]


def test_calls_that_raise_give_tensorrts_reason(stand_in):
    with stand_in.open(NEGATE, opts=(1, 8)) as runner:
        stand_in.plan.shapes_conflict = True
        with pytest.raises(CudaError, match="could not work out the outputs' shapes: reshape would change the volume"):
            runner({"x": rows(1)})
        stand_in.plan.shapes_conflict, runner._engine._users[1] = False, "another"
        with pytest.raises(CudaError, match="could not select a profile: another context has this profile"):
            runner({"x": rows(8)})
        np.testing.assert_array_equal(runner({"x": rows(1)})["y"], -rows(1))


def test_plugins_load_before_the_plan(stand_in):
    library = ctypes.util.find_library("m")
    with pytest.raises(CudaError, match="cannot find a plugin"):
        stand_in.open(NEGATE, plugin=library)
    assert not stand_in.gpus.leaks()
    with stand_in.open(NEGATE, plugin=library, plugins=[library]) as runner:
        assert runner({"x": rows(1)})["y"].shape == (1, 3)


def test_a_failed_allocation_gives_an_error_and_no_stale_result(stand_in):
    with stand_in.open(POSITIONS) as runner:
        runner({"x": np.array([0, 1, 0, 0])})
        stand_in.gpus.out_of_memory = True
        with pytest.raises(CudaError, match="no memory for output 'y'"):
            runner({"x": np.ones(4)})


def test_close_releases_everything_in_order_and_only_once(stand_in):
    runner = stand_in.open(NEGATE)
    for _ in range(3):
        runner({"x": rows(2)})
    runner.close()
    runner.close()
    assert stand_in.gpus.log[-4:] == ["context", "engine", "runtime", "CUDA context"]
    assert not stand_in.gpus.leaks()
    with pytest.raises(CudaError, match="closed"):
        runner({"x": rows(2)})


def test_after_a_sticky_error_every_call_fails_and_a_new_process_passes(stand_in):
    from enginesmith.jobs import workers

    def target(faulty):
        runner, answers = stand_in.open(NEGATE), []
        stand_in.gpus.sticky = faulty
        for _ in range(2):
            try:
                answers.append(runner({"x": rows(1)})["y"].shape)
            except CudaError as error:
                answers.append("ILLEGAL_ADDRESS" in str(error))
        return answers

    assert workers.forked(lambda: target(True)) == [True, True]
    assert workers.forked(lambda: target(False)) == [(1, 3), (1, 3)]


@pytest.mark.parametrize("capturable", [True, False])
def test_cuda_graphs_replay_or_fall_back(monkeypatch, capturable):
    rig = StandIn("cuda-bindings", monkeypatch)
    with rig.open(NEGATE) as runner:
        rig.plan.capturable = capturable
        for start, count in enumerate((2, 2, 2, 8, 8)):
            np.testing.assert_array_equal(runner({"x": rows(count, start)})["y"], -rows(count, start))
        assert runner.details()["cuda_graph"] is capturable
    assert rig.gpus.log.count("graph launch") == (3 if capturable else 0)


def timed(rig, runner, count):
    options = Benchmark(seconds=0.05, warmup_seconds=0)
    return timing.latency(runner, {"n": count}, {"x": rows(count)}, count, options, lambda: rig.gpus.clock / 1e3)


def test_compute_is_timed_by_events_and_each_shape_is_warmed_up(stand_in):
    with stand_in.open(NEGATE) as runner:
        stand_in.plan.cost_ms = lambda first: 500.0 if first else 5.0
        for count in (1, 8):
            result = timed(stand_in, runner, count)
            assert result.compute_ms.max == pytest.approx(5)
            assert result.latency_ms.max == pytest.approx(5.2)
            assert result.throughput_per_s == pytest.approx(count / 0.0052)


def test_doubtful_timings_are_flagged(stand_in):
    costs = iter([1.0, 2.0] * 200)
    with stand_in.open(NEGATE, cuda_graph=False) as runner:
        stand_in.plan.cost_ms, stand_in.gpus.copy_ms = lambda first: next(costs) * 1e-6, 3.0
        options = Benchmark(seconds=1e-9, warmup_seconds=0)
        notes = " ".join(timing.latency(runner, {"n": 1}, {"x": rows(1)}, 1, options).notes)
    assert all(words in notes for words in ("varies by", "enqueueing", "the upload", "the download"))


@pytest.mark.parametrize(("share", "flagged"), [(0.05, False), (0.5, True)])
def test_a_busy_host_is_flagged(monkeypatch, share, flagged):
    class Runner:
        seconds = 0.0

        def __call__(self, inputs):
            self.seconds += 0.1

        def device_times(self, inputs):
            return None

    runner = Runner()
    monkeypatch.setattr(host, "others_seconds", lambda: share * runner.seconds * host.cores())
    result = timing.latency(runner, {}, {}, 1, Benchmark(), lambda: runner.seconds)
    assert ("other processes" in " ".join(result.notes)) == flagged


def test_several_streams_quote_no_latency(stand_in):
    with stand_in.open(NEGATE, streams=2, cuda_graph=False) as runner:
        result = timing.throughput(runner, {"n": 2}, {"x": rows(2)}, 2, Benchmark(seconds=0.01, warmup_seconds=0))
    assert (result.concurrency, result.latency_ms) == (2, None) and result.iterations >= 10


def test_benchmarks_feed_saved_samples():
    signature = Signature(
        inputs=[TensorSpec(name="ids", dtype="int64", shape=["batch"])], dims={"batch": {"min": 1, "opt": 2, "max": 5}}
    )
    work = timing.workload(signature, [Sample({"ids": np.array([700, 900])})])
    assert [inputs["ids"].tolist() for _, inputs in work] == [[700], [700, 900], [700, 900, 700, 900, 700]]


def test_clock_readings_reach_the_conditions(stand_in, monkeypatch):
    import pynvml

    fakes = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetHandleByPciBusId": 1,
        "nvmlSystemGetDriverVersion": "590.1",
    }
    fakes |= {"nvmlDeviceGetClockInfo": 1410, "nvmlDeviceGetMemoryInfo": types.SimpleNamespace(used=5)}
    assert clocks.readings("0000:ff:00.0") == {}
    for name, value in fakes.items():
        monkeypatch.setattr(pynvml, name, lambda *_, value=value: value)
    conditions = timing.gpu_conditions(Target(backend="tensorrt", options={"cuda_binding": stand_in.binding}))
    assert (conditions["sm_clock_mhz"], conditions["driver"], conditions["gpu"]) == (
        1410,
        "590.1",
        "NVIDIA RTX A6000 (SM86)",
    )


def test_a_card_of_another_type_than_the_targets_is_named(monkeypatch):
    StandIn("cuda-bindings", monkeypatch)
    assert "A100" in tensorrt.probe(Target(backend="tensorrt-rtx", gpu="A100")).reason


def test_layers_are_timed_outside_a_cuda_graph(card):
    inputs = {"a": rows(2), "b": rows(2)}
    with card.open(TWO_WAYS) as runner:
        for _ in range(3):  # by now the call is captured
            runner(inputs)
        times = runner.layer_times(inputs, calls=3)
    assert times and all(time > 0 for time in times.values())


@pytest.mark.parametrize(
    ("spread", "seconds", "expected"), [(0.001, None, 0.3), (0.9, None, 3.0), (0.001, 1.0, 1.0), (0.9, 0.1, 0.1)]
)
def test_a_measurement_stops_once_its_median_is_steady(spread, seconds, expected):
    rng, now = np.random.default_rng(0), [0.0]

    def call():
        now[0] += 0.005 * rng.uniform(1 - spread, 1 + spread)

    assert sum(timing.repeat(call, seconds, 10, lambda: now[0])) / 1e3 == pytest.approx(expected, abs=0.04)
