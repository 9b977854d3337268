"""`bench`, `explain`, `doctor`, `cache` and the report page."""

import csv
import json
import os
import shutil

import onnx
from enginesmith.core.records import Finding, Report
from enginesmith.report import page, tables
from enginesmith.runtime.engine import read_report
from onnx import numpy_helper

from tests.conftest import CPU_AND_RTX
from tests.stages.test_output_folder import factor_of, save_scaler


def test_bench_needs_only_the_folder_and_a_runtime(project, cli):
    project.deploy(CPU_AND_RTX, **save_scaler(project, 2.0))
    (project.folder / "net.onnx").unlink()
    report = read_report(project.out)
    skipped = report.targets[1]  # as a host without OpenVINO would have left it
    for name in skipped.files:
        (project.out / name).unlink()
    skipped.status, skipped.artifact, skipped.files = "skipped", None, {}
    report.write(project.out / "report.json")
    for absent in ("torch", "onnx", "onnx_ir", "onnxscript"):
        project.write(f"absent/{absent}.py", "raise ModuleNotFoundError(name=__name__)")
    bare = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(project.folder / "absent"), os.environ.get("PYTHONPATH", "")])
    }
    done = cli("bench", "out", "--seconds", 0.02, "--device", "cuda:9", "--csv", "all.csv", env=bare)
    assert done.returncode == 0, done.stdout + done.stderr
    (home,) = (project.out / "hosts").iterdir()
    targets = json.loads((home / "report.json").read_text())["targets"]
    assert [(target["status"], bool(target["benchmarks"])) for target in targets] == [
        ("verified", True),
        ("verified", True),
        ("built", False),
    ]
    assert targets[1]["artifact"] == f"hosts/{home.name}/openvino-fp32/model.xml" and factor_of(project.out) == 2
    assert {row["target"] for row in csv.DictReader((project.folder / "all.csv").open())} == {
        "onnxruntime-fp32",
        "openvino-fp32",
    }

    shutil.copy(project.out / "onnxruntime-fp32/model.onnx", project.folder)
    for artifact in ("model.onnx", project.out / targets[1]["artifact"]):
        done = cli("bench", artifact, "--seconds", 0.02, "--batch", 3)
        assert done.returncode == 0 and "batch=3" in done.stdout and "not verified" in done.stdout
    (project.out / "onnxruntime-fp32/model.onnx").write_bytes(b"cut")
    assert "hash differs" in cli("bench", "out", "--target", "onnxruntime-fp32").stdout


def test_explain_finds_a_planted_fault_with_its_module(project, cli):
    project.model(
        "def Model():\n    return nn.Sequential(nn.Linear(6, 64), nn.Tanh(), "
        "nn.Linear(64, 50), nn.Tanh(), nn.Linear(50, 3))"
    )
    project.deploy(["onnxruntime", "openvino"], inputs={"input": {"shape": ["batch", 6]}})
    done = cli("explain", "out")
    assert done.returncode == 0 and "stays with" in done.stdout and "Gemm" in done.stdout
    weights = next(
        numpy_helper.to_array(t)
        for t in onnx.load(project.out / "bundle/model.onnx").graph.initializer
        if t.dims == [50, 64]
    )
    for target, file in (("onnxruntime-fp32", "model.onnx"), ("openvino-fp32", "model.bin")):
        path = project.out / target / file
        path.write_bytes(path.read_bytes().replace(weights.tobytes(), (weights * 1.5).tobytes()))
        done = cli("explain", "out", "--target", target)
        assert done.returncode == 1 and "at Gemm in 2 " in done.stdout, done.stdout + done.stderr


def test_doctor_and_cache(project, cli):
    project.deploy(**save_scaler(project, 2.0))
    assert "config export" in cli("cache").stdout
    assert "\n0 entries" in cli("cache", "--max-size", "0").stdout
    rows = [line.split() for line in cli("doctor").stdout.splitlines()]
    assert [row[3:5] for row in rows if row[:2] == ["openvino", "cpu"]] == [["yes", "yes"]]


def test_users_text_stays_text(tmp_path):
    finding = Finding(backend="openvino", op="<img src=x>", node="n", reason="r", resolution="unresolved")
    html = page.render(Report(name="<b>", reason="<script>alert(1)</script>", findings=[finding]))
    assert "<script>" not in html and "<img" not in html and html.index("&lt;script&gt;") < html.index("<table>")
    tables.write_csv(tmp_path / "t.csv", ["a", "b"], [["=1+1", -2.5]])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=1+1,-2.5"
