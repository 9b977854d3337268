"""The cache, and what happens to an output folder when things go wrong."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import enginesmith
import numpy as np
import onnx
import psutil
import pytest
import torch
from enginesmith.core import folders, storage
from enginesmith.core.errors import ConfigError, EnginesmithError


def save_scaler(project, factor):
    text = (
        '<ir_version: 10, opset_import: ["" : 20]> g (float[batch,6] x) => '
        f"(float[batch,6] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
    )
    onnx.save(onnx.parser.parse_model(text), project.folder / "net.onnx")
    return {"model": {"source": "net.onnx"}}


def factor_of(folder):
    return float(enginesmith.load(folder)({"x": np.ones((1, 6))})["y"][0, 0])


def snapshot(folder):
    return {name: storage.file_hash(folder / name) for name in storage.files_in(folder)}


def test_a_change_rebuilds_just_what_depends_on_it(project):
    project.write("helper.py", "GAIN = 2.0")
    project.model("""
        import pathlib, helper

        class Model(nn.Linear):
            def __init__(self):
                super().__init__(6, 8)
                self.load_state_dict(torch.load(pathlib.Path(__file__).with_name("w.pt")))
            def forward(self, x):
                return super().forward(x) * helper.GAIN
    """)
    torch.save(torch.nn.Linear(6, 8).state_dict(), project.folder / "w.pt")
    np.savez(project.folder / "c.npz", x=np.random.default_rng(0).uniform(-1, 1, (40, 6)))
    targets = [{"backend": "openvino"}, {"backend": "onnxruntime", "precision": "int8"}]
    keys = {"targets": targets, "data": {"calibration": {"npz": "c.npz"}}}
    assert project.deploy(**keys).status == "passed"
    project.deploy(**keys)
    assert not project.rebuilt()

    targets[0]["options"] = {"threads": 1}
    project.deploy(**keys)
    assert project.rebuilt() == {"openvino-fp32: verify"}

    np.savez(project.folder / "c.npz", x=np.random.default_rng(1).uniform(-1, 1, (40, 6)))
    project.deploy(**keys)
    assert project.steps["calibration data"] == "dataset changed"
    assert project.rebuilt() == {
        "calibration data",
        "onnxruntime-int8: resize data",
        "onnxruntime-int8: calibrate",
        "onnxruntime-int8: int8 graph",
        "onnxruntime-int8: verify",
        "openvino-fp32: verify",  # on the new held-out samples
    }

    project.write("helper.py", "GAIN = 3.25")
    project.deploy(**keys)
    assert project.steps["export"] == "helper.py changed"
    torch.save(torch.nn.Linear(6, 8).state_dict(), project.folder / "w.pt")
    project.deploy(**keys)
    assert project.steps["export"] == "w.pt changed" and "cached" not in project.steps.values()

    twins = [{"backend": "openvino", "name": name, "options": {"threads": 1}} for name in ("first", "second")]
    project.deploy(force=True, **keys | {"targets": twins})
    assert sorted(project.steps[f"{name}: speed passes"] for name in ("first", "second")) == ["forced", "shared"]


def test_a_damaged_entry_is_rebuilt_and_force_rebuilds_all(project):
    keys = save_scaler(project, 2.0)
    project.deploy(**keys)
    next((project.folder.parent / "cache/objects").glob("export-*/model.onnx")).write_bytes(b"junk")
    assert project.deploy(**keys).status == "passed" and "damaged" in project.steps["export"]
    project.deploy(force=True, **keys)
    assert set(project.steps.values()) == {"forced", ""}


def test_a_cache_that_cannot_be_written_only_warns(project, monkeypatch):
    monkeypatch.setenv("ENGINESMITH_CACHE", str(project.write("a file", "") / "cache"))
    report = project.deploy(**save_scaler(project, 2.0))
    assert report.status == "passed" and "cannot be written" in report.warnings[0]


def test_a_failed_run_goes_beside_a_passed_one_and_users_files_stay(project):
    keys = save_scaler(project, 2.0)
    project.deploy(["onnxruntime", "openvino"], **keys)
    project.write("out/notes.txt", "mine")
    project.write("out/openvino-fp32/notes.txt", "mine too")
    before = snapshot(project.out)
    project.deploy(targets=[{"backend": "tensorrt", "gpu": "none-such"}], **keys)
    assert project.result.folder == project.out / "failed" and snapshot(project.out).items() >= before.items()
    assert json.loads((project.out / "failed/report.json").read_text())["status"] == "failed"
    project.deploy(**save_scaler(project, 3.0))
    assert factor_of(project.out) == 3 and not (project.out / "failed").exists()
    assert storage.files_in(project.out / "openvino-fp32") == ["notes.txt"] and (project.out / "notes.txt").exists()


def test_one_target_is_redone_without_losing_the_others(project):
    keys = save_scaler(project, 2.0)
    project.deploy(["onnxruntime", "openvino"], **keys)
    report = project.deploy(["onnxruntime", "openvino"], only=["openvino-fp32"], **keys)
    assert len(report.targets) == 2 and enginesmith.load(project.out, "onnxruntime-fp32")


def test_stand_ins_never_replace_real_engines(project):
    project.model("def Model():\n    return nn.Linear(6, 2)")
    torch.save(torch.nn.Linear(6, 2).state_dict(), project.folder / "w.pt")
    keys = {"model": {"source": "net.py:build", "checkpoint": "w.pt"}, "stand_ins": True}
    project.deploy(**keys)
    before = snapshot(project.out)
    (project.folder / "w.pt").unlink()
    assert project.deploy(**keys).stand_ins == ["weights"]
    assert project.result.folder == project.out / "stand-ins" and snapshot(project.out).items() >= before.items()


@pytest.mark.parametrize("name", ["report.json", "bundle/model.onnx"])
def test_files_that_we_did_not_write_are_never_replaced(project, name):
    theirs = project.write(f"out/{name}", "theirs")
    with pytest.raises(ConfigError, match="another --out"):
        project.deploy(**save_scaler(project, 2.0))
    assert theirs.read_text() == "theirs"


def test_an_edited_report_cannot_make_us_delete_outside_the_folder(project):
    keys, outside = save_scaler(project, 2.0), project.write("precious.txt", "keep")
    report = project.deploy(**keys)
    report.files += ["../precious.txt", str(outside)]
    report.write(project.out / "report.json")
    project.deploy(**keys)
    assert outside.exists()


def test_a_full_disk_leaves_the_last_output_whole(project, monkeypatch):
    project.deploy(**save_scaler(project, 2.0))
    before = snapshot(project.out)
    with monkeypatch.context() as patch, pytest.raises(EnginesmithError, match="No space left"):
        patch.setattr(
            shutil, "copyfile", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        )
        project.deploy(**save_scaler(project, 3.0))
    assert snapshot(project.out) == before


def test_a_change_that_was_cut_short_is_finished_by_the_next_reader(project, monkeypatch):
    project.deploy(**save_scaler(project, 2.0))
    replace, moved = os.replace, []

    def dying(source, destination):
        if folders.READY in str(source):
            moved.append(source)
        if len(moved) > 1:
            raise SystemExit
        replace(source, destination)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "replace", dying)
        project.deploy(**save_scaler(project, 3.0))
    assert factor_of(project.out) == 3


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_changes_nothing_and_leaves_no_process(project, how, status):
    project.deploy(**save_scaler(project, 2.0))
    before = snapshot(project.out)
    project.write(
        "slow.py", "import pathlib, time\npathlib.Path(__file__).with_name('started').touch()\ntime.sleep(600)"
    )
    config = project.config(rewrites=["slow.py:rule"], **save_scaler(project, 3.0))
    command = [Path(sys.executable).with_name("enginesmith"), "deploy", config, "--out", project.out]
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while not (project.folder / "started").exists() and process.poll() is None:
        time.sleep(0.05)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1] and process.returncode == status
    for child in psutil.wait_procs(children, timeout=3)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE
    assert children and snapshot(project.out) == before
    assert project.deploy(**save_scaler(project, 3.0)).status == "passed"


def test_two_deploys_into_one_folder(project):
    command = [
        Path(sys.executable).with_name("enginesmith"),
        "deploy",
        project.config(**save_scaler(project, 2.0)),
        "--out",
        project.out,
    ]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert factor_of(project.out) == 2


def test_secrets_stay_out_of_the_folder(project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "s3cr3t-value-123")
    project.write("net.py", "def build(token):\n    print(token)\n    raise RuntimeError(f'refused {token}')")
    project.deploy(model={"source": "net.py:build", "args": {"token": "${HUB_TOKEN}"}})
    written = b"".join((project.out / name).read_bytes() for name in storage.files_in(project.out))
    assert b"s3cr3t" not in written and b"refused ${HUB_TOKEN}" in written


def test_a_report_of_a_later_format_is_refused(project):
    project.write("out/report.json", '{"format": 99}')
    with pytest.raises(EnginesmithError, match="upgrade"):
        enginesmith.load(project.out)


def test_an_unchanged_deploy_starts_no_worker_and_imports_no_library(project, cli):
    project.model("""
        import os, pathlib

        def Model():  # as a hub's client does on the first run
            if not (path := pathlib.Path(__file__).with_name("width.txt")).exists():
                path.with_suffix(".part").write_text("4")
                os.rename(path.with_suffix(".part"), path)
            return nn.Linear(6, int(path.read_text()))
    """)
    project.deploy(["openvino", "onnxruntime"])
    done = cli("deploy", "config.yaml", "--out", "out", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "pydantic" in imported and not {"torch", "onnx", "openvino"} & imported
    assert not (project.out / "deploy.log").read_text()
