"""`state` and sessions: one deploy of a recurrent model, and what the proof says of faults planted in it."""

from concurrent.futures import ThreadPoolExecutor

import enginesmith
import numpy as np
import pytest
from enginesmith import ConfigError, EnginesmithError
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.config.reading import read_config
from enginesmith.core import samples
from enginesmith.core.precisions import FP32
from enginesmith.core.records import Signature
from enginesmith.frontend.export.streams import StreamReferences
from enginesmith.measure.comparison import Comparison
from enginesmith.measure.verify import verify
from enginesmith.stages.bench import stored_bundle

from tests.conftest import CPU_AND_RTX, Project

MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(6, 16), nn.Linear(16, 3)

    def forward(self, x, h, total):
        h = self.cell(x, h)
        return {"h_next": h, "total_next": total + h.abs(), "y": self.head(h)}
"""
INPUTS = {"x": {"shape": ["batch", 6]}, "h": {"shape": ["batch", 16]}, "total": {"shape": ["batch", 16]}}
STATE = {"h": {"from": "h_next"}, "total": {"from": "total_next"}}
FRAMES = np.random.default_rng(5).uniform(-1, 1, (200, 3, 6)).astype(np.float32)
on_both = pytest.mark.parametrize("target", ["onnxruntime-fp32", "openvino-fp32"])


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, pool):
    project = Project(tmp_path_factory.mktemp("state"), pool)
    project.model(MODEL)
    np.savez(project.folder / "stream.npz", x=FRAMES[:100, 0])
    targets = [{"backend": backend} for backend in CPU_AND_RTX]
    targets.append({"backend": "onnxruntime", "precision": "int8", "dims": {"batch": {"min": 5, "max": 5}}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINESMITH_CACHE", str(project.folder / "cache"))
        project.deploy(inputs=INPUTS, state=STATE, targets=targets, data={"calibration": {"npz": "stream.npz"}})
    h = total = np.zeros((3, 16), np.float32)
    project.wanted = []
    for x in FRAMES:
        h, total, y = project.eager({"x": x, "h": h, "total": total})
        project.wanted.append(y)
    return project


def test_every_target_is_proved_over_a_long_sequence(deployed):
    report = deployed.result.report
    assert [target.status for target in report.targets] == ["verified", "verified", "built", "verified"], report.reason
    assert report.format == 2 and report.state == {"h": "h_next", "total": "total_next"}
    assert all("over a sequence of 200 calls" in target.parity.notes[0] for target in report.targets)


def test_calibration_sees_the_states_that_the_stream_reaches(deployed):
    (folder,) = (deployed.folder / "cache").rglob("calibration")
    totals = [sample.inputs["total"].max() for sample in samples.SampleSet(folder)]
    assert len(totals) == 200 and totals[0] == 0 and totals == sorted(totals) and totals[-1] > 20


@on_both
def test_interleaved_sessions_and_plain_calls_do_not_disturb_each_other(deployed, target):
    with enginesmith.load(deployed.out, target) as engine, engine.session() as one, engine.session() as other:
        got, frame = [], np.empty_like(FRAMES[0])
        for x in FRAMES:
            frame[:] = x  # as a camera's driver reuses its buffer
            got.append(one({"x": frame}))
            other({"x": -x[:2]})
            plain = engine({"x": x, "h": np.ones((3, 16)), "total": np.ones((3, 16))})
        assert set(got[0]) == {"y"} and set(plain) == {"h_next", "total_next", "y"}
        np.testing.assert_allclose([outputs["y"] for outputs in got], deployed.wanted, atol=1e-5)
        one.reset()
        np.testing.assert_allclose(one({"x": FRAMES[0, :1]})["y"], deployed.wanted[0][:1], atol=1e-5)


@on_both
def test_sessions_run_in_threads(deployed, target):
    def stream(row):
        with engine.session() as session:
            return [session({"x": x[row : row + 1]})["y"][0] for x in FRAMES]

    with enginesmith.load(deployed.out, target) as engine, ThreadPoolExecutor(3) as threads:
        np.testing.assert_allclose(np.stack(list(threads.map(stream, range(3))), 1), deployed.wanted, atol=1e-5)


def test_a_refused_call_leaves_the_state_as_it_was(deployed):
    with enginesmith.load(deployed.out, "openvino-fp32") as engine:
        session = engine.session()
        session({"x": FRAMES[0]})
        with pytest.raises(ConfigError, match=r"from earlier calls; reset\(\) starts anew"):
            session({"x": FRAMES[1, :2]})
        with pytest.raises(ConfigError, match="keeps the state itself, takes a dictionary of x, and got x, h"):
            session({"x": FRAMES[1], "h": np.zeros((3, 16))})
        with pytest.raises(ConfigError, match="is one forward pass"):
            engine.generate({"x": FRAMES[0]})
        np.testing.assert_allclose(session({"x": FRAMES[1]})["y"], deployed.wanted[1], atol=1e-5)
    with pytest.raises(EnginesmithError, match="the engine is closed"):
        session({"x": FRAMES[2]})


def test_a_leak_that_no_single_call_shows_fails_the_proof(deployed):
    bundle, sound = stored_bundle(deployed.out), onnxruntime.open_graph(deployed.out / "bundle/model.onnx")

    def leaky(inputs):
        outputs = sound(inputs)
        return outputs | {"total_next": outputs["total_next"] * np.float32(1 - 1e-4)}

    singly = [samples.Sample(one.inputs, one.outputs, kind=one.kind) for one in bundle.samples()]
    assert not Comparison(bundle.limits(FP32), bundle.signature).run(leaky, singly).misses()
    assert verify(sound, bundle, FP32).failure is None
    assert "output 'total_next' is off by" in (failure := verify(leaky, bundle, FP32).failure) and "calls=64" in failure


def references(tmp_path, model, h, **dims):
    inputs = [{"name": "x", "dtype": "float32", "shape": [2]}, {"name": "h", "dtype": "float32", "shape": h}]
    found = StreamReferences(Signature(inputs=inputs, dims=dims, state={"h": "next"}), tmp_path, model, model)
    found.gather(samples.shape_points(found.signature.dims), 0)
    return found


def test_a_state_may_grow_from_nothing_until_it_fills_its_dims(tmp_path):
    found = references(tmp_path, lambda i: {"next": np.vstack([i["h"], i["x"]])}, ["n", 2], n={"min": 0, "max": 9})
    (stream,) = (sample for sample in found.samples if sample.later)
    assert [len(call.outputs["next"]) for call in (stream, *stream.later)] == list(range(1, 11))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda i: {"nxt": i["h"]}, "state.h.from: the model has no output 'next'; did you mean 'nxt'"),
        (lambda i: {"next": i["h"][:1]}, r"the output 'next' is float32 \[1\], which the input cannot take"),
        (lambda i: {"next": np.float32(1e10) * (i["h"] + i["x"])}, r"state is NaN or infinite after \d calls"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_state_that_cannot_be_carried_is_refused(tmp_path, model, message):
    with pytest.raises(EnginesmithError, match=message):
        references(tmp_path, model, [2])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"state": {"hh": {"from": "y"}}}, "state.hh: the model has no such input; did you mean 'h'"),
        ({"state": STATE, "wrap": {"after": {"top_k": 1}}}, "wrap: does not go with `state`"),
        ({"generate": {"max_length": 8}}, "generate: needs model.task: generate"),
        ({"model": {"source": "net.py:build", "task": "generate"}}, "model.task: needs a model of the transformers"),
    ],
)
def test_keys_that_do_not_go_together_are_config_errors(project, keys, message):
    project.model(MODEL)
    with pytest.raises(ConfigError, match=message):
        read_config(project.config(inputs=INPUTS, **keys))
