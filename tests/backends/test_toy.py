"""A backend that another package adds."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.stages.test_output_folder import save_scaler


def test_a_backend_in_one_file_deploys_loads_and_benchmarks(project, cli, monkeypatch):
    project.write("site/toy.py", Path(__file__).with_name("toy.py").read_text())
    project.write("site/toy-1.0.dist-info/METADATA", "Name: toy\nVersion: 1.0\n")
    project.write("site/toy-1.0.dist-info/entry_points.txt", "[enginesmith.backends]\ntoy = toy:BACKEND\n")
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "site"), prepend=os.pathsep * ("PYTHONPATH" in os.environ))
    config = project.config(["Toy"], benchmark={"seconds": 0.01}, **save_scaler(project, 2.0))
    assert (done := cli("deploy", config, "--out", "out")).returncode == 0, done.stderr
    (target,) = json.loads((project.out / "report.json").read_text())["targets"]
    assert (target["status"], target["artifact"], target["version"]) == ("verified", "toy-fp32/model.gz", "1.0")
    assert target["benchmarks"][0]["latency_ms"]["p50"] > 0

    code = "import enginesmith; print(enginesmith.load('out')({'x': [[1.0] * 6]})['y'][0, 0])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=project.folder, text=True) == "2.0\n"
    assert "verified" in cli("bench", "out").stdout and "toy" in cli("doctor").stdout
    assert "is off by 0.09" in cli("deploy", config, "--set", "targets.0.options.gain=1.1").stderr
    assert "toy has no fp16 on cpu" in cli("deploy", config, "--set", "targets.0.precision=fp16").stderr
