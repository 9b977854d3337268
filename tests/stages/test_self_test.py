"""`doctor --self-test`: its model on the real runtimes, its GPU paths on the stand-in, and its file."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import self_test_model
from enginesmith import ConfigError, backends, cuda
from enginesmith.backends.tensorrt import driver as tensorrt
from enginesmith.backends.tensorrt import trtexec
from enginesmith.cli import self_test as command
from enginesmith.config.schema import Benchmark
from enginesmith.config.targets import Target
from enginesmith.core import storage
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import Built, Capability
from enginesmith.cuda.runner import PlanRunner
from enginesmith.jobs.cache import Entry
from enginesmith.stages import self_test
from enginesmith.stages.self_test import MODEL, SIGNATURE, SelfTest
from onnx.reference import ReferenceEvaluator

from tests.cuda import stand_in_gpu
from tests.cuda.test_runner import StandIn

# It follows the flags and the two files of trtexec's source, and answers from the saved samples.
TRTEXEC = """
import json, os, sys
import numpy as np
flags = dict(flag.partition("=")[::2] for flag in sys.argv[1:])
if "--help" in flags:
    sys.exit(print("--includeDataTransfers"))
if os.environ["TRTEXEC"] == "other release":
    sys.exit(print("[01/01/2026] [E] Error[6]: The engine plan file is not compatible with this version") or 1)
assert "--includeDataTransfers" in flags and flags["--shapes"] == "image:8x16x4x4,label:8"
files, sample = dict(one.split(":") for one in flags["--loadInputs"].split(",")), np.load(os.environ["SAMPLE"])
assert all(open(file, "rb").read() == sample[f"i:{name}"].tobytes() for name, file in files.items()) and len(files) == 2
values = ", ".join(f"{value:g}" for value in sample["o:features"].ravel() * float(os.environ["TRTEXEC"]))
open(flags["--exportOutput"], "w").write('[{ "name" : "features", "dimensions" : "8x32", "values" : [ %s ] }]' % values)
json.dump([{"computeMs": time} for time in (9, 4, 1)], open(flags["--exportTimes"], "w"))
"""


class Here:
    """Runs jobs in this process, where the stand-in is."""

    def __init__(self, folder):
        self.folder = folder

    def do(self, job, title=""):
        result = job.run(folder := Path(tempfile.mkdtemp(dir=self.folder)))
        return Entry(
            result, storage.Files(folder, {n: storage.file_hash(folder / n) for n in storage.files_in(folder)})
        )


@pytest.fixture
def tester(tmp_path, monkeypatch):
    monkeypatch.setattr(self_test, "TIMING", Benchmark(seconds=1e-6, warmup_seconds=0, iterations=2))
    (tmp_path / "log").touch()
    return SelfTest(Here(tmp_path), tmp_path / "log")


@pytest.fixture
def on_stand_in(monkeypatch):
    """TensorRT in FP32 alone, on two cards of one type and one of another."""
    rig = StandIn("cuda-bindings", monkeypatch)
    rig.gpus.cards = (rig.gpus.cards[0], *rig.gpus.cards)

    def probe(setup):
        card = cuda.find_card(setup)
        return (
            Capability(reason=card) if isinstance(card, str) else Capability(build=True, run=True, hardware=card.kind)
        )

    def open_artifact(artifact, setup, throughput=False):
        options, profiles = setup.options, [{"batch": (1, opt, 8), "rows": (2, 4, 6)} for opt in (1, 8)]
        plan = stand_in_gpu.Plan(onnx.load(artifact), profiles * options.streams)
        device = cuda.open_device(setup.device_index, options.cuda_binding)
        return PlanRunner(rig.trt, plan, device, streams=options.streams, cuda_graph=options.cuda_graph)

    monkeypatch.setattr(tensorrt, "probe", probe)
    monkeypatch.setattr(
        tensorrt, "build", lambda graph, to, *_: storage.copy_graph(graph, to) or Built(file=graph.name)
    )
    monkeypatch.setattr(tensorrt, "open_artifact", open_artifact)
    monkeypatch.setattr(backends.Backend, "version", lambda _: "11")
    monkeypatch.setattr(SelfTest, "_precisions", lambda *_: ["fp32"])
    monkeypatch.setattr(trtexec, "find", lambda: None)
    return rig


@pytest.mark.parametrize("precision", self_test_model.FORMS)
def test_each_graph_gives_the_saved_answers_and_tensorrt_builds_it(precision):
    graph = MODEL / precision / storage.GRAPH
    evaluator, limit = ReferenceEvaluator(str(graph)), {"fp32": 1e-5, "fp16": 5e-3, "int4": 5e-3}.get(precision, 0.04)
    for sample in list(self_test.built_in_bundle().data("held_out"))[:2]:
        (got,), want = evaluator.run(None, sample.inputs), sample.outputs["features"]
        assert np.abs(got - want).max() < limit * np.abs(want).max()
    shapes = tensorrt.output_shapes(
        graph, Target(backend="tensorrt-rtx"), SIGNATURE.narrowed({"batch": self_test.Dim(min=1, max=8)})
    )
    assert shapes == {"features": (-1, 32)}


def test_every_precision_has_a_graph():
    assert PRECISIONS.keys() <= {path.parent.name for path in MODEL.glob("*/*.onnx")}


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_the_cpu_backends_pass(tester, backend):
    lines = [line for line in tester.lines(backend) if " on cpu" in line.name]
    assert len(lines) >= 3 and all(line.status == "verified" and line.latency_ms for line in lines), lines


def test_every_variant_runs_on_one_card_of_each_type(tester, on_stand_in):
    lines = {line.name: line for line in tester.lines("tensorrt")}
    paths = [f"{one}{more}" for one in ("fp32", "no CUDA graph", "2 streams", "pycuda") for more in ("", ", DLPack")]
    verified = [f"tensorrt on {device}, {path}" for device in ("cuda", "cuda:2") for path in paths]
    assert [name for name, line in lines.items() if line.status == "verified"] == verified
    ran = [lines[name].target.runtime for name in verified[:8:2]]
    assert [(one["cuda_graph"], one["streams"]) for one in ran] == [(True, 1), (False, 1), (True, 2), (False, 1)]
    assert lines["tensorrt on cuda, fp32, trtexec"].reason == "needs trtexec on the PATH"
    assert lines[verified[0]].compute_ms == pytest.approx(5) and not on_stand_in.gpus.leaks()


@pytest.mark.parametrize(
    ("lost", "failed"),
    [
        ("launch", ["fp32", "2 streams"]),
        ("wait", ["fp32, DLPack", "no CUDA graph, DLPack", "2 streams, DLPack"]),
    ],
)
def test_a_planted_fault_fails_the_paths_that_have_it(tester, on_stand_in, monkeypatch, lost, failed):
    on_stand_in.gpus.cards = on_stand_in.gpus.cards[:1]
    monkeypatch.setattr(cuda.bindings_device.BindingsDevice, lost, lambda *_: None)
    lines = [line for line in tester.lines("tensorrt") if line.status == "failed"]
    assert [line.name.partition(", ")[2] for line in lines] == failed
    assert all("output 'features'" in line.reason for line in lines)


@pytest.mark.parametrize(
    ("behaviour", "status", "words"),
    [
        ("1", "verified", "compute time is 1.25 times this"),
        ("1.01", "failed", "is off by 0.01"),
        ("nan", "failed", "NaN"),
        ("other release", "skipped", "could not run the plan: Error[6]"),
    ],
)
def test_trtexec_gives_a_second_opinion(tester, on_stand_in, monkeypatch, tmp_path, behaviour, status, words):
    (program := tmp_path / "trtexec").write_text(f"#!{sys.executable}{TRTEXEC}")
    program.chmod(0o755)
    monkeypatch.setattr(trtexec, "find", lambda: str(program))
    monkeypatch.setenv("TRTEXEC", behaviour)
    monkeypatch.setenv("SAMPLE", str(MODEL / "held_out/000004.npz"))
    line = next(line for line in tester.lines("tensorrt") if "trtexec" in line.name)
    assert line.status == status and words in line.reason


def test_a_crash_is_a_line_of_the_file_and_no_secret_is(tmp_path, monkeypatch, capsys):
    (tmp_path / "onnxruntime.py").write_text("import os\nprint(os.environ['MY_TOKEN'], __file__)\nos.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("MY_TOKEN", "open-sesame")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(backends, "names", lambda: ["onnxruntime"])
    monkeypatch.setattr(SelfTest, "_precisions", lambda *_: ["fp32"])
    out = tmp_path / "result.json"
    assert command.run(out) == 1
    result = json.loads(out.read_text())
    crashed, on_cuda, *_ = result["paths"]
    assert (result["format"], result["status"], crashed["status"]) == (1, "failed", "failed")
    assert "crashed (SIGABRT)" in crashed["reason"] and "${MY_TOKEN} ~/onnxruntime.py" in crashed["log"]
    assert on_cuda["name"] == "onnxruntime on cuda, fp32" and "Nothing ran on a GPU" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="is no result of a self-test"):
        command.run(tmp_path / "onnxruntime.py")


def test_it_needs_neither_torch_nor_onnx():
    code = "import sys, enginesmith.cli.self_test; print({'onnx', 'onnx_ir', 'torch', 'ml_dtypes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
