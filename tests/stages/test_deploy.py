"""The pipeline from end to end, on small models."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import enginesmith
import numpy as np
import onnx
import pytest
from enginesmith.core.errors import EnginesmithError

from tests.conftest import CPU_AND_RTX

FOLDING = """
    class Mixer(nn.Module):
        def forward(self, x):
            return F.fold(F.unfold(x, 3, padding=1, stride=2).tanh(), (8, 8), 3, padding=1, stride=2)  # fold

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.mixer = nn.Conv2d(3, 8, 1), Mixer()
        def forward(self, x):
            return self.mixer(self.stem(x))
"""
IMAGES = {"inputs": {"x": {"shape": ["batch", 3, 8, 8]}}}
LINEAR = "def Model():\n    return nn.Sequential(nn.Linear(6, 400), nn.ReLU(), nn.Linear(400, 3))"
PLAIN = {"inputs": {"input": {"shape": ["batch", 6]}}}


def statuses(report):
    return {target.name: target.status for target in report.targets}


def test_the_command_takes_a_folding_model_to_every_backend(project, cli):
    project.model(FOLDING)
    targets = [{"backend": backend} for backend in CPU_AND_RTX]
    targets += [{"backend": "tensorrt", "precision": "fp16", "optional": True, "gpu": "none-such"}]
    targets += [{"backend": "onnxruntime", "device": "cuda:9", "optional": True}]
    done = cli("deploy", project.config(targets=targets, benchmark={"seconds": 0.05}, **IMAGES), "--out", "out")
    assert done.returncode == 0, done.stderr
    report = json.loads((project.out / "report.json").read_text())
    by_name = {target["name"]: target for target in report["targets"]}
    assert [target["status"] for target in by_name.values()][:2] == ["verified", "verified"]
    assert [target["status"] for target in by_name.values()][3:] == ["skipped", "skipped"]
    assert (report["format"], report["status"]) == (1, "passed") and report["recommended"] in by_name
    for finding in report["findings"]:
        assert (finding["op"], finding["module"], finding["resolution"]) == ("Col2Im", "mixer", "rewritten")
        assert finding["source"].endswith(project.line("# fold"))
    assert {finding["backend"] for finding in report["findings"]} == {"tensorrt", "tensorrt-rtx"}
    for target in by_name.values():
        assert (project.out / target["graph"]).is_file() and (target["status"] == "skipped") == (
            target["artifact"] is None
        )
        assert bool(target["benchmarks"]) == (target["status"] == "verified") and target["name"] in done.stdout
    timings = [timing for timing in by_name["openvino-fp32"]["benchmarks"] if timing["concurrency"] == 1]
    assert (
        [timing["dims"]["batch"] for timing in timings]
        == [timing["dims"]["batch"] for timing in report["baselines"]["cpu"]]
        == [1, 2, 5]
    )
    assert all(0 < t["latency_ms"]["p50"] <= t["latency_ms"]["p90"] <= t["latency_ms"]["p99"] for t in timings)
    assert "needs" in by_name["tensorrt-fp16"]["reason"]


def test_load_runs_a_moved_folder_and_guards_its_inputs(project):
    project.model(LINEAR)
    project.assert_faithful(project.deploy(CPU_AND_RTX, export={"external_data": True}, **PLAIN))
    assert (project.out / "onnxruntime-fp32/model.onnx.data").is_file()
    moved = project.out.rename(project.folder / "elsewhere")
    shutil.rmtree(project.folder.parent / "cache")
    batches = [np.full((1 + n % 5, 6), n / 40, np.float64) for n in range(40)]
    for name in ("onnxruntime-fp32", "openvino-fp32"):
        with enginesmith.load(moved, name) as engine, ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda x: engine({"input": x})["output_0"], batches))
            for bad, message in (
                ({"input": np.ones((6, 6))}, "batch=6 is outside"),
                ({"input": np.ones((1, 7))}, "has shape"),
                ({"x": 1}, "takes a dictionary of input"),
            ):
                with pytest.raises(ValueError, match=message):
                    engine(bad)
        np.testing.assert_allclose(
            np.concatenate(results), project.eager({"input": np.concatenate(batches, dtype=np.float32)})[0], atol=1e-5
        )
    with (moved / "onnxruntime-fp32/model.onnx.data").open("r+b") as file:
        file.write(b"edited")
    with pytest.raises(EnginesmithError, match="hash differs"):
        enginesmith.load(moved, "onnxruntime-fp32")
    with pytest.raises(EnginesmithError, match="enginesmith bench"):
        enginesmith.load(moved, "tensorrt-rtx-fp32", device="cuda:9")


@pytest.mark.parametrize(
    ("last_step", "cause"),
    [
        ("return RULE.lower(g, node) * 1.01", "the rewrite faulty of Col2Im"),
        ("os.abort()", "crashed (SIGABRT)"),
        ("os.kill(os.getpid(), 9)", "want of memory"),
        ("time.sleep(600)", "no answer in"),
    ],
    ids=["wrong rewrite", "abort", "out of memory", "hang"],
)
def test_a_fault_fails_one_target_with_its_cause(project, last_step, cause):
    project.model(FOLDING)
    project.write("mine.py", f"""
        import os, time
        from enginesmith.rewrites import rewrite
        from enginesmith.compiler.rewrites.folding import fold_as_transposed_convolution as RULE

        @rewrite("Col2Im")
        def faulty(g, node):
            {last_step}
    """)  # fmt: skip
    if "sleep" in last_step:
        project.deploy(
            ["openvino"], rewrites=["mine.py:faulty"], **IMAGES
        )  # so that the short limit meets only cached stages
        shutil.rmtree(project.out)
    report = project.deploy(
        ["tensorrt-rtx", "openvino"], rewrites=["mine.py:faulty"], timeout=8 if "sleep" in last_step else 600, **IMAGES
    )
    assert (
        statuses(report) == {"tensorrt-rtx-fp32": "failed", "openvino-fp32": "verified"}
        and project.result.exit_status == 1
    )
    assert cause in report.targets[0].reason and not (project.out / "tensorrt-rtx-fp32").exists()


def test_an_engine_that_misses_is_failed_and_leaves_no_artifact(project):
    """OpenVINO computes int64 in 32 bits. With no `range`, the checker cannot see the overflow coming."""
    project.model("class Model(nn.Module):\n    def forward(self, x):\n        return x * 1000003 * 1000003")
    report = project.deploy(["openvino", "onnxruntime"], inputs={"x": {"shape": ["batch", 6], "dtype": "int64"}})
    assert statuses(report) == {"openvino-fp32": "failed", "onnxruntime-fp32": "verified"}
    assert "is off by" in report.targets[0].reason and not list(project.out.rglob("*.xml"))


def test_a_gap_without_a_rewrite_stops_only_its_target(project):
    project.model("class Model(nn.Module):\n    def forward(self, x):\n        return x[x > 0]  # select")
    report = project.deploy(["tensorrt-rtx", "onnxruntime"])
    assert statuses(report) == {"tensorrt-rtx-fp32": "failed", "onnxruntime-fp32": "verified"}
    assert project.line("# select") in report.targets[0].reason and report.findings[0].resolution == "unresolved"
    assert "tensorrt-rtx-fp32: build" not in project.steps


def test_switches_for_rewrites_required_targets_and_narrower_dims(project):
    project.model(FOLDING)
    report = project.deploy(["tensorrt-rtx"], rewrites=False, **IMAGES)
    assert "switched off" in report.reason and not any("build" in step for step in project.steps)
    assert "optional: true" in project.deploy(targets=[{"backend": "tensorrt", "gpu": "none-such"}], **IMAGES).reason
    options = {"workspace": "1GiB", "optimization_level": 1, "compute_capabilities": [8.6], "streams": 2}
    fixed = {"batch": {"min": 4, "max": 4}}
    report = project.deploy(
        targets=[{"backend": "openvino", "dims": fixed}, {"backend": "tensorrt-rtx", "options": options}], **IMAGES
    )
    assert report.status == "passed" and report.targets[0].parity.shapes == [{"batch": 4}]
    assert onnx.load(project.out / report.targets[0].graph).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4
    with pytest.raises(ValueError, match="outside"):
        enginesmith.load(project.out, "openvino-fp32")({"x": np.ones((3, 3, 8, 8))})


def test_cuda_never_falls_back_to_the_cpu_in_silence(tmp_path):
    from enginesmith.backends.onnxruntime import driver as onnxruntime
    from enginesmith.config.targets import Target

    onnx.save(
        onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["" : 20]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
        ),
        path := tmp_path / "m.onnx",
    )
    with pytest.raises(EnginesmithError, match="fell back to the CPU"):
        onnxruntime.open_artifact(path, Target(backend="onnxruntime", device="cuda:9"))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx", "onnxruntime"])
def test_gpu_targets_are_verified_and_timed_on_a_real_card(project, backend):
    from enginesmith import backends
    from enginesmith.config.targets import Target

    if not (able := backends.driver(target := Target(backend=backend, device="cuda")).probe(target)).run:
        pytest.skip(able.reason)
    project.model(FOLDING)
    options = {"compute_capabilities": ["current"]} if backend == "tensorrt-rtx" else {}
    targets = [{"backend": backend, "device": "cuda", "precision": "fp16", "options": options}]
    report = project.deploy(targets=targets, benchmark={"seconds": 0.2}, **IMAGES)
    (target,) = report.targets
    assert (target.status, target.hardware) == ("verified", able.hardware), target.reason
    assert "cuda" in target.parity.ran_on and target.benchmarks[0].compute_ms.p50 > 0
    project.assert_faithful(report, 2e-2)


def test_a_latency_budget_fails_the_target(project):
    project.model(LINEAR)
    report = project.deploy(
        targets=[{"backend": "onnxruntime", "max_latency_ms": 1e-6}],
        benchmark={"seconds": 0.01, "pytorch": False},
        **PLAIN,
    )
    assert "over max_latency_ms" in report.reason and report.targets[0].artifact is None
