"""Nights on tiny ONNX models. Races are scripted, since no test may depend on a clock."""

import csv
import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from enginesmith import backends
from enginesmith.core.errors import EnginesmithError
from enginesmith.jobs.run import Progress, Run
from enginesmith.measure import racing
from enginesmith.nightly import gates, night, summaries
from enginesmith.nightly.history import History, Result

from tests.stages.test_output_folder import factor_of, save_scaler

TOOLS = Path(sys.prefix) / "tools"


@pytest.fixture
def nights(project, monkeypatch):
    """`nights(speed)` runs a night on which the model multiplies by `speed`, and takes that many milliseconds."""
    project.write(
        "plan.yaml", "configs: [config.yaml, 'more/*.yaml']\nstore: store\nkeep_nights: 2\ngates: {race_seconds: 0.01}"
    )
    project.write(
        "more/other.yaml",
        "model: {source: ../net.onnx}\nbenchmark: false\ntargets: [{backend: tensorrt-rtx, device: 'cuda:9'}]",
    )
    call, noise = Run.call, []

    def scripted(run, job, *args, **options):
        if not isinstance(job, gates.Race):
            return call(run, job, *args, **options)
        times = [factor_of(engine.folder.parent) for engine, *_ in job.field]
        return np.array([[times[0] * (noise.pop() if noise else 1), *times[1:], 1.0]] * 12), None

    def run(speed, disturbed=(), **options):
        noise[:] = disturbed
        project.config(**save_scaler(project, speed))
        results, _ = night.run_night(project.folder / "plan.yaml", Progress(), pool=project.pool, **options)
        return {result.config: result for result in results}

    monkeypatch.setattr(Run, "call", scripted)
    return run


def latest(project):
    return factor_of(project.folder / "store/latest/config/onnxruntime-fp32")


def test_gates_promotion_creep_and_acceptance(project, nights, cli):
    first = nights(1.0)
    assert (first["config"].outcome, first["other"].outcome) == ("promoted", "awaiting a GPU")
    assert nights(1.0625, disturbed=[1.5, 1.5])["config"].outcome == "promoted"  # the third race clears it
    crept = nights(1.125)["config"]  # 6% slower than last night, and 12% slower than the baseline
    assert (
        crept.outcome == "failed"
        and "12% slower" in crept.reason
        and "night 1. Changed since: the model" in crept.reason
    )
    assert latest(project) == 1.0625
    suite = ElementTree.parse(project.folder / "store/junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("skipped")) == ("1", "1")
    assert nights(2.0, accept=True)["config"].baseline and latest(project) == 2
    assert sorted(path.name for path in (project.folder / "store/nights").iterdir()) == ["3", "4"]
    assert (
        len(list((project.folder / "store/engines").iterdir())) == 1
        and not (project.folder / "store/latest/other").exists()
    )

    done = cli("history", "plan.yaml", "--compare", 1, 4, "--csv", "h.csv")
    assert done.returncode == 0 and "changed: the model" in done.stdout
    assert {row["night"] for row in csv.DictReader((project.folder / "h.csv").open())} == {"1", "4"}


def test_a_broken_config_does_not_stop_the_rest_and_a_killed_night_resumes(project, nights, monkeypatch):
    project.write("more/broken.yaml", "modle: {}")
    job, ran = night.Night.job, []

    def dying(self, config):
        ran.append(config.name)
        if ran == ["config", "other"]:
            raise KeyboardInterrupt
        return job(self, config)

    monkeypatch.setattr(night.Night, "job", dying)
    with pytest.raises(KeyboardInterrupt):
        nights(1.0)
    results = nights(1.0)
    assert ran == ["config", "other", "other"] and {result.night for result in results.values()} == {1}
    assert "did you mean 'model'" in results["broken"].reason and latest(project) == 1


def test_a_real_night_by_the_command(project, cli):
    project.config(**save_scaler(project, 2.0))
    project.write("plan.yaml", "configs: '*.yaml'\ngates: {race_seconds: 0.01}")
    assert cli("nightly", "plan.yaml").returncode == 0
    assert factor_of(project.folder / "nightly/latest/config/onnxruntime-fp32") == 2
    assert "<svg" in (project.folder / "nightly/trends.html").read_text()


def test_ratios_are_taken_within_a_round():
    drift = np.linspace(1, 3, 16)
    assert racing.ratio(np.stack([1.25 * drift, drift], 1), 0, 1) == pytest.approx((1.25, 1.25))


def test_names_and_messages_stay_text():
    results = [Result(night=1, config="<b>|x", reason="\x1b[31m<script>[a](b)\n# two")]
    assert (
        ElementTree.fromstring(summaries.junit(results)).find(".//failure").get("message").startswith("?[31m<script>")
    )
    assert r"\<script\>\[a\](b) \# two" in summaries.markdown(results) and r"\<b\>\|x" in summaries.markdown(results)
    assert "<script>" not in summaries.trends(results, 1)


def test_a_history_of_a_later_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "history.sqlite").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(EnginesmithError, match="upgrade"):
        History(tmp_path)


def test_packages_for_both_servers(project, cli):
    project.deploy(["onnxruntime", "openvino"], **save_scaler(project, 2.0))
    assert cli("package", "out", "--target", "onnxruntime-fp32", "--out", "triton").returncode == 0
    config = (project.folder / "triton/config/config.pbtxt").read_text()
    assert "max_batch_size: 5" in config and 'input { name: "x" data_type: TYPE_FP32 dims: [6] }' in config
    assert cli("package", "out", "--server", "ovms", "--out", "ovms").returncode == 0
    (entry,) = json.loads((project.folder / "ovms/config.json").read_text())["model_config_list"]
    assert entry["config"]["plugin_config"] == {"INFERENCE_PRECISION_HINT": "f32"}
    manifest = json.loads((project.folder / "ovms/config/manifest.json").read_text())
    assert sorted(manifest["files"]) == ["1/model.bin", "1/model.xml"]
    assert cli("package", "out", "--out", "triton").returncode == 2


def test_the_example_workflow_passes_actionlint():
    if not (program := shutil.which("actionlint") or shutil.which("actionlint", path=TOOLS / "actionlint/bin")):
        pytest.skip("needs actionlint, which `make test` installs where there is micromamba")
    done = subprocess.run(
        [program, Path(__file__).parents[2] / "docs/examples/nightly.yml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_a_runtime_upgrade_that_slows_both_engines_shows(project, nights, monkeypatch):
    nights(1.0)
    monkeypatch.setattr(backends.Backend, "version", lambda _: "99.0")
    monkeypatch.setattr(gates, "race", lambda *_: np.array([[1.5, 1.5, 1.0]] * 12))
    result = nights(1.0)["config"]
    assert "50% slower by the yardstick" in result.reason and "to 99.0" in result.reason
