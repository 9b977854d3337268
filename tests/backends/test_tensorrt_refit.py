"""Refitting a plan, which needs a card. Doubles specced from TensorRT-RTX's classes stand in: a plan is an ONNX file
that ONNX Runtime runs. This tests our logic, and is no GPU run."""

import contextlib
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import tensorrt_rtx as real
from enginesmith import backends
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.backends.tensorrt import driver
from enginesmith.config.schema import Accuracy
from enginesmith.config.targets import Target
from enginesmith.core import storage
from enginesmith.core.records import Built, Capability, Signature, TensorSpec
from enginesmith.core.samples import Sample, SampleSet
from enginesmith.jobs.cache import Entry
from enginesmith.measure.bundle import Bundle
from enginesmith.stages import engines
from enginesmith.stages.earlier import Earlier
from enginesmith.stages.results import Results, record

CARD = Capability(version="1.7", build=True, run=True, hardware="A6000")
SIGNATURE = Signature(
    inputs=[TensorSpec(name="x", dtype="float32", shape=[2, 4])],
    outputs=[TensorSpec(name="y", dtype="float32", shape=[2, 4])],
)


def files_of(folder, main=storage.GRAPH):
    return storage.Files(folder, {name: storage.file_hash(folder / name) for name in storage.files_in(folder)}, main)


def graph(folder, seed, last="Abs", **saving):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        g (float[2,4] x) => (float[2,4] y) {{
            p = Gemm(x, w, b)  n = BatchNormalization(p, gain, shift, mean, var)  [last] y = {last}(n) }}""")
    rng, shapes = np.random.default_rng(seed), {"w": (4, 4)} | dict.fromkeys(("b", "gain", "shift", "mean", "var"), 4)
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, np.float32) + 0.5, name))
    folder.mkdir(parents=True)
    onnx.save(model, folder / storage.GRAPH, **saving)
    return files_of(folder)


def tensorrt(listed=("w", "b"), stale=(), refittable=True, parses=True, flags=real.SerializationFlag):
    """Weights that are not `listed` keep their values, as in TensorRT. So do `stale` ones, which is a fault."""
    trt = types.SimpleNamespace(ILogger=real.ILogger, SerializationFlag=flags)
    for name in ("Runtime", "Refitter", "OnnxParserRefitter"):
        setattr(trt, name, mock.Mock(return_value=mock.create_autospec(getattr(real, name), True, True)))
    engine, plan, given = mock.create_autospec(real.ICudaEngine, True, True), onnx.ModelProto(), {}
    engine.refittable = refittable
    engine.create_serialization_config.return_value = mock.create_autospec(real.ISerializationConfig, True, True)
    engine.serialize_with_config.side_effect = lambda _: plan.SerializeToString()
    trt.Runtime().deserialize_cuda_engine.side_effect = lambda data: plan.ParseFromString(data) and engine

    def read(path):
        given.update({weight.name: weight for weight in onnx.load(path).graph.initializer})
        return parses

    def apply():
        for weight in plan.graph.initializer:
            if weight.name in {*listed, "gain", "shift", "mean", "var"} - {*stale}:
                weight.CopyFrom(given[weight.name])
        return True

    trt.OnnxParserRefitter().refit_from_file.side_effect = read
    trt.OnnxParserRefitter().get_error.return_value = error = mock.create_autospec(real.ParserError, True, True)
    error.desc.return_value = "only 1 of 2"
    trt.Refitter().get_all_weights.return_value = list(listed)
    trt.Refitter().refit_cuda_engine.side_effect = apply
    return mock.Mock(spec_set=real, **vars(trt)), engine


class Here:
    """Runs jobs in this process, where the doubles are."""

    def __init__(self, folder):
        self.folder, self.jobs = folder, []

    def do(self, job, title=""):
        self.jobs.append(type(job).__name__)
        return Entry(job.run(folder := Path(tempfile.mkdtemp(dir=self.folder))), files_of(folder))


@pytest.fixture
def refit(tmp_path, monkeypatch):
    def build(graph, folder, *_):
        (folder / driver.ARTIFACT).write_bytes(onnx.load(graph).SerializeToString())
        return Built(file=driver.ARTIFACT)

    monkeypatch.setattr(driver, "build", build)
    monkeypatch.setattr(driver, "_on_card", contextlib.nullcontext)
    monkeypatch.setattr(driver, "why_not_here", lambda *_: None)
    monkeypatch.setattr(driver, "open_artifact", lambda plan, *_, **__: onnxruntime.open_graph(plan))

    def run(trt, options=None, built_on=CARD, new_options=None, **new):
        monkeypatch.setattr(driver, "library", lambda _: trt)
        target = Target(backend="tensorrt", name="t", options={"refittable": True} if options is None else options)
        old, home = graph(tmp_path / "out/t", 0), tmp_path / "out/hosts/card/t"
        home.mkdir(parents=True)
        build(old.path, home)
        made = Results(graph=old, engine=files_of(home, driver.ARTIFACT), able=built_on, status="verified")
        earlier = Earlier(tmp_path / "out", [record(target, made, "hosts/card/")])
        results = Results(graph=graph(tmp_path / "new", 1, **new), able=CARD, earlier=earlier)
        inputs = {"x": np.random.default_rng(2).standard_normal((2, 4), np.float32)}
        SampleSet(tmp_path / "bundle/samples").add(Sample(inputs, onnxruntime.open_graph(results.graph.path)(inputs)))
        bundle = Bundle(SIGNATURE, (files_of(tmp_path / "bundle"),), {}, {}, Accuracy())
        engines.make(place := Here(tmp_path), target.with_options(new_options or {}), bundle, results)
        assert results.status == "verified" and results.verdict.parity.error < 1e-6
        return record(target, results), place.jobs

    return run


def test_a_plan_is_refitted_and_verified_with_no_build(refit):
    trt, engine = tensorrt()
    target, jobs = refit(trt, save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    assert (target.refit, target.refit_reason, jobs) == ("refitted", None, ["Refit", "Verify"])
    engine.create_serialization_config().set_flag.assert_called_once_with(real.SerializationFlag.INCLUDE_REFIT)


def test_a_release_that_has_no_flag_to_stay_refittable(refit):
    flags = types.SimpleNamespace(EXCLUDE_WEIGHTS=real.SerializationFlag.EXCLUDE_WEIGHTS)
    assert refit(tensorrt(flags=flags)[0])[0].refit == "refitted"


def test_a_stale_weight_fails_verification_and_the_plan_is_built(refit):
    target, jobs = refit(tensorrt(stale=["b"])[0])
    assert target.refit == "rebuilt" and target.refit_reason.startswith("the refitted engine failed")
    assert jobs == ["Refit", "Verify", "Build", "Verify"]


@pytest.mark.parametrize(
    ("double", "case", "reason"),
    [
        ({}, {"options": {}}, "without the option `refittable`"),
        ({}, {"last": "Relu"}, "another structure, first at last"),
        ({}, {"built_on": CARD.model_copy(update={"hardware": "H100"})}, "another card or release"),
        ({}, {"new_options": {"optimization_level": 5}}, "other settings"),
        ({"listed": ["w"]}, {}, "fixed weights that are now different: b"),
        ({"refittable": False}, {}, "not refittable"),
        ({"parses": False}, {}, "cannot take the new weights: only 1 of 2"),
    ],
)
def test_otherwise_it_is_built_and_the_report_says_why(refit, double, case, reason):
    target, jobs = refit(tensorrt(**double)[0], **case)
    assert target.refit == "rebuilt" and reason in target.refit_reason and jobs[-2:] == ["Build", "Verify"]


@pytest.mark.parametrize("refittable", [False, True])
def test_the_option_reaches_the_real_builder(refittable):
    config = (builder := real.Builder(driver.logger_for(real))).create_builder_config()
    driver._configure(real, config, backends.named("tensorrt-rtx").setup(refittable=refittable))
    assert config.get_flag(real.BuilderFlag.REFIT) == refittable
    assert not config.get_flag(real.BuilderFlag.REFIT_IDENTICAL)
    del config, builder


def test_a_refittable_plan_is_not_built_ahead_of_time(monkeypatch):
    monkeypatch.setattr(driver.cuda, "find_card", lambda _: "needs an NVIDIA GPU")
    plain, refittable = (driver.probe(backends.named("tensorrt-rtx").setup(refittable=one)) for one in (False, True))
    assert plain.build and not refittable.build and "`refittable`" in refittable.reason
