"""The gates on recorded figures, and what a store keeps. Every race is a tie."""

import json
import sqlite3

import enginesmith
import numpy as np
import onnx
import pytest
from enginesmith.cli.console import LiveProgress
from enginesmith.nightly import gates, night

from tests.stages.test_output_folder import factor_of, save_scaler

CPU = {"name": "cpu", "backend": "onnxruntime"}


@pytest.fixture
def tonight(project, monkeypatch):
    monkeypatch.setattr(gates, "race", lambda _, folders, *__: np.ones((12, len(folders) + 1)))
    save_scaler(project, 2.0)

    def run(limits=(), target=(), **keys):
        project.write("plan.yaml", json.dumps({"configs": ["config.yaml"], "store": "store", "gates": dict(limits)}))
        project.config(model={"source": "net.onnx"}, targets=[CPU | dict(target)], **keys)
        return night.run_night(project.folder / "plan.yaml", LiveProgress(), pool=project.pool)[0][0]

    return run


def latest(project):
    return project.folder / "store/latest/config/cpu"


def labelled(project, wrong):
    """100 samples, of which the scaler gets `wrong` wrong."""
    labels = np.arange(100) % 6
    np.savez(project.folder / "e.npz", x=np.eye(6)[labels], labels=(labels + (np.arange(100) < wrong)) % 6)
    return {"data": {"evaluation": {"npz": "e.npz"}}}


def test_the_size_gate(project, tonight):
    assert tonight().outcome == "promoted"
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> g (float[batch,6] x) => (float[batch,900] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((6, 900), np.float32), "w"))
    onnx.save(model, project.folder / "net.onnx")
    result = tonight()
    assert result.outcome == "failed" and "larger, over max_size_growth 10%, against night 1" in result.reason
    assert factor_of(latest(project)) == 2
    assert tonight({"max_size_growth": 1000}).outcome == "promoted"


def test_the_accuracy_gate_and_its_warning(project, tonight, capsys):
    assert tonight(**labelled(project, 0)).accuracy == 1
    assert tonight(**labelled(project, 1)).outcome == "promoted"
    result = tonight(**labelled(project, 2))  # one point below last night, and two below the baseline
    assert result.outcome == "failed" and "fell from 1 to 0.98, against night 1" in result.reason
    assert "not applied" not in capsys.readouterr().err

    assert tonight().outcome == "promoted"
    warning = "cpu: max_accuracy_drop was not applied: night 2 measured its accuracy"
    assert f"warning: {warning}" in capsys.readouterr().err
    assert warning in (project.folder / "store/nights/4/config/report.json").read_text()


def test_the_error_gate_spares_an_error_far_below_its_limit(project, tonight):
    save_scaler(project, 1.0004)  # which FP16 rounds to 1
    assert tonight().error == 0
    result = tonight(target={"precision": "fp16"}, accuracy={"max_error": 1.5e-3})
    assert result.outcome == "failed" and "its error grew from 0 to" in result.reason
    assert tonight(target={"precision": "fp16"}).outcome == "promoted"


def test_new_hardware_starts_a_baseline_with_a_warning(project, tonight, capsys):
    tonight()
    with sqlite3.connect(project.folder / "store/history.sqlite") as history:
        history.execute("UPDATE results SET hardware = 'Z80', record = json_set(record, '$.hardware', 'Z80')")
    assert tonight().baseline and "no gate was applied: night 1 ran on other hardware (Z80)" in capsys.readouterr().err


def test_the_latest_engine_has_tonights_record_though_its_bytes_are_the_same(project, tonight):
    def stored():
        return json.loads((latest(project) / "report.json").read_text())["targets"][0]

    tonight(target={"dims": {"batch": {"min": 1, "max": 3}}})
    first, wider = stored(), {"dims": {"batch": {"min": 1, "max": 4}}}
    tonight(target=wider)
    assert enginesmith.load(latest(project))({"x": np.ones((4, 6))})["y"].shape == (4, 6)
    tonight(target=wider | {"optional": True}, **labelled(project, 5))
    assert stored()["files"] == first["files"] and stored()["optional"] and stored()["accuracy"]["engine"] == 0.95
    baseline, _ = sorted(enginesmith.load(path).dims["batch"].max for path in project.folder.glob("store/engines/*"))
    assert baseline == 3
