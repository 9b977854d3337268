"""Sizes in steps, required targets, and the options that trade exactness for speed."""

import json

import enginesmith
import numpy as np
import pytest
from enginesmith import backends
from enginesmith.config.reading import read_config
from enginesmith.core import host

from tests.stages.test_output_folder import save_scaler
from tests.test_released import EVERY_KIND, unpack

STEPS = {"batch": {"min": 2, "max": 8, "multiple_of": 2}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dims": {"batch": {"min": 2, "max": 7, "multiple_of": 2}}}, r"config.yaml:\d+.*multiples of 2"),
        ({"dims": {"batch": {"min": 2, "opt": 3, "max": 8, "multiple_of": 2}}}, "multiples of 2"),
        (
            {"dims": STEPS, "targets": [{"backend": "openvino", "dims": {"batch": {"min": 3, "max": 8}}}]},
            "can only narrow 'batch', which runs from 2 to 8 in steps of 2",
        ),
    ],
)
def test_a_config_keeps_to_multiple_of(project, keys, message):
    with pytest.raises(enginesmith.ConfigError, match=message):
        enginesmith.deploy(project.config(**save_scaler(project, 2.0), **keys), project.out)


def test_an_engine_keeps_to_multiple_of(project):
    narrowed = {"name": "narrow", "backend": "onnxruntime", "dims": {"batch": {"min": 4, "max": 8}}}
    report = project.deploy(dims=STEPS, targets=[{"backend": "onnxruntime"}, narrowed], **save_scaler(project, 2.0))
    for target in report.targets:
        assert {point["batch"] % 2 for point in target.parity.shapes} == {0}
        engine = enginesmith.load(project.out, target.name)
        assert (engine({"x": np.ones((6, 6))})["y"] == 2).all()
        with pytest.raises(enginesmith.ConfigError, match=r"batch=5 is outside .* in steps of 2"):
            engine({"x": np.ones((5, 6))})


def test_require_makes_an_optional_target_fail_a_deploy(project, cli):
    absent = {"name": "far", "backend": "onnxruntime", "device": "cuda:9", "optional": True}
    report = project.deploy(targets=[{"backend": "onnxruntime"}, absent], **save_scaler(project, 2.0))
    assert (report.status, report.targets[1].status) == ("passed", "skipped")
    done = cli("deploy", "config.yaml", "--out", "out", "--require", "far")
    assert done.returncode == 1 and "failed: far: " in done.stderr
    with pytest.raises(enginesmith.DeployFailed, match=r"^far: ") as failure:
        enginesmith.deploy(project.folder / "config.yaml", project.out, only=["onnxruntime-fp32"], require=["far"])
    assert [target.status for target in failure.value.report.targets] == ["verified", "failed"]
    assert failure.value.folder == project.out / "failed"
    with pytest.raises(enginesmith.ConfigError, match="did you mean 'far'"):
        enginesmith.deploy(project.folder / "config.yaml", project.out, require=["farr"])


def test_require_makes_a_target_that_cannot_run_fail_a_bench(project, cli):
    unpack(EVERY_KIND, project.folder, "out", without="hosts")
    bench = ("bench", "out", "--device", "cuda:9", "--target", "tensorrt-fp16")
    assert cli(*bench).returncode == 0
    done = cli(*bench, "--require", "tensorrt-rtx-fp16")
    assert done.returncode == 1 and "tensorrt-rtx-fp16: it cannot run here" in done.stderr
    done = cli(*bench, "--require", "tensorrt-fp61")
    assert done.returncode == 2 and "did you mean 'tensorrt-fp16'" in done.stderr


def test_only_a_narrower_type_that_was_asked_for_relaxes_the_limit(project):
    unpack(EVERY_KIND, project.folder, "net.onnx")
    asked = {"plain": None, "f32": "f32", "bf16": "bf16"}
    targets = [{"name": n, "backend": "openvino", "options": {"inference_precision": p}} for n, p in asked.items()]
    targets.append({"backend": "onnxruntime", "options": {"tf32": False}})
    project.deploy(model={"source": "net.onnx"}, inputs=None, targets=targets)
    plain, f32, bf16, exact = json.loads((project.out / "report.json").read_text())["targets"]
    assert [target["parity"]["outputs"]["y"]["limit"] for target in (plain, f32, exact)] == [1e-3] * 3
    assert plain["runtime"]["computes_in"] == f32["runtime"]["computes_in"] == "f32"
    assert bf16["status"] == "verified" and bf16["parity"]["outputs"]["y"]["limit"] >= 2e-2
    if "avx512_bf16" in host.cpu()["features"]:
        assert bf16["runtime"]["computes_in"] == "bf16" and bf16["parity"]["error"] > 1e-3


@pytest.mark.parametrize("options", [{}, {"tf32": True}], ids=["default", "tf32"])
def test_tf32_reaches_tensorrts_builder(project, monkeypatch, options):
    import tensorrt_rtx as trt

    keys, flags, build = save_scaler(project, 2.0), [], trt.Builder.build_serialized_network
    signature = project.deploy(**keys).signature

    def spying(builder, network, config):
        flags.append(config.get_flag(trt.BuilderFlag.TF32))
        return build(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", spying)
    (target,) = read_config(project.config(targets=[{"backend": "tensorrt-rtx", "options": options}], **keys)).targets
    backends.driver(target).build(project.folder / "net.onnx", project.folder, target, signature)
    assert flags == [bool(options)]


@pytest.mark.gpu
def test_only_tf32_relaxes_the_limit_on_a_card(project):
    on_card = {"backend": "onnxruntime", "device": "cuda", "optional": True}
    targets = [on_card, on_card | {"name": "tf32", "options": {"tf32": True}}]
    report = project.deploy(targets=targets, **save_scaler(project, 2.0))
    if report.targets[0].status == "skipped":
        pytest.skip(report.targets[0].reason)
    assert [(t.status, t.parity.outputs["y"].limit) for t in report.targets] == [("verified", 1e-3), ("verified", 2e-2)]
