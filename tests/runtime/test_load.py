"""What `load` refuses, and what it passes on to a runtime."""

import enginesmith
import numpy as np
import pytest
from enginesmith import EnginesmithError, backends, cuda
from enginesmith.cuda.device import Card

RTX, CARD = "tensorrt-rtx-fp16", Card("NVIDIA RTX A6000", (8, 6))
X = {"x": np.ones((2, 16), np.float32)}


class Reached(Exception):
    """Raised in place of the runtime, by an engine that passed every guard."""


def reach(*args, **options):
    raise Reached(args, options)


@pytest.fixture
def on_card(folder, monkeypatch):
    """The RTX plan was verified on a card that this host seems to have."""
    import tensorrt_rtx

    monkeypatch.setattr(cuda, "find_card", lambda _: CARD)
    monkeypatch.setattr(cuda, "open_device", reach)
    folder.edit(RTX, status="verified", reason=None, hardware=CARD.kind, version=tensorrt_rtx.__version__)
    return folder


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"hardware": "NVIDIA L4 (SM89)"},
            r"verified on NVIDIA L4 \(SM89\), not on NVIDIA RTX A6000.*enginesmith bench",
        ),
        ({"version": "0.9"}, r"built with tensorrt-rtx 0\.9, and this host has \d.*enginesmith bench"),
        ({"status": "built", "reason": "no card"}, r"not been verified on a GPU \(no card\).*enginesmith bench"),
        ({"status": "skipped", "reason": "no card"}, "not been verified on a GPU"),
        ({"status": "failed", "reason": "it is off by 3"}, "it failed: it is off by 3"),
        ({"stand_ins": ["weights", "data"]}, "stand-in weights and data.*allow_stand_ins=True"),
    ],
    ids=["other card", "other release", "built", "skipped", "failed", "stand-ins"],
)
def test_a_plan_is_refused_for_one_flaw(on_card, fields, message):
    with pytest.raises(Reached):
        enginesmith.load(on_card.path, RTX)
    on_card.edit(RTX, **fields)
    with pytest.raises(EnginesmithError, match=message):
        enginesmith.load(on_card.path, RTX)
    assert enginesmith.load(on_card.path).name != RTX


def test_a_refusal_is_lifted_only_by_its_own_switch(on_card):
    on_card.edit(RTX, version="0.9", options={"version_compatible": True}, stand_ins=["weights"])
    with pytest.raises(Reached):
        enginesmith.load(on_card.path, RTX, allow_stand_ins=True)
    on_card.edit(RTX, hardware="NVIDIA L4 (SM89)")
    with pytest.raises(EnginesmithError, match="verified on NVIDIA L4"):
        enginesmith.load(on_card.path, RTX, allow_stand_ins=True)


def test_another_kind_of_device_a_missing_card_and_a_missing_runtime(on_card, monkeypatch):
    with pytest.raises(EnginesmithError, match="it runs on cpu"):
        enginesmith.load(on_card.path, "openvino-fp32", device="cuda")
    monkeypatch.setattr(cuda, "find_card", lambda _: "needs an NVIDIA GPU")
    with pytest.raises(EnginesmithError, match="needs an NVIDIA GPU"):
        enginesmith.load(on_card.path, RTX)
    monkeypatch.setattr(backends.Backend, "version", lambda one: None if one.name == "openvino" else "1")
    with pytest.raises(EnginesmithError, match="needs the openvino package: pip install"):
        enginesmith.load(on_card.path, "openvino-fp32")


def test_a_missing_file_an_unknown_name_and_a_closed_engine(folder):
    (folder.path / "openvino-fp32/model.bin").unlink()
    with pytest.raises(EnginesmithError, match=r"model\.bin is missing"):
        enginesmith.load(folder.path, "openvino-fp32")
    with pytest.raises(enginesmith.ConfigError, match="did you mean 'openvino-int8'"):
        enginesmith.load(folder.path, "openvino-in8")
    with enginesmith.load(folder.path, "onnxruntime-fp32") as engine:
        engine(X)
    with pytest.raises(EnginesmithError, match="closed"):
        engine(X)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"precision": "fp3"}, "precision .*'fp3'"),
        ({"backend": "abacus"}, "backend .*'abacus'"),
        ({"options": {"beads": 1}}, "options.beads"),
    ],
)
def test_a_target_of_a_later_release_is_passed_over(folder, fields, named):
    best = enginesmith.load(folder.path).name
    folder.edit(best, **fields)
    with pytest.raises(EnginesmithError, match=f"{named}.*upgrade Enginesmith"):
        enginesmith.load(folder.path, best)
    other = enginesmith.load(folder.path)
    assert other.name != best and other(X)["y"].shape == (2, 4)


@pytest.mark.parametrize(("options", "flag"), [({}, 0), ({"tf32": False}, 0), ({"tf32": True}, 1)])
def test_tf32_reaches_onnx_runtimes_cuda_provider(on_card, monkeypatch, options, flag):
    import onnxruntime

    monkeypatch.setattr(backends.Backend, "installed", lambda _: {"onnxruntime-gpu": onnxruntime.__version__})
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", reach)
    on_card.edit("onnxruntime-fp32", device="cuda", hardware=CARD.kind, options=options)
    with pytest.raises(Reached) as call:
        enginesmith.load(on_card.path, "onnxruntime-fp32")
    assert call.value.args[1]["providers"] == [("CUDAExecutionProvider", {"device_id": 0, "use_tf32": flag})]


@pytest.mark.parametrize("target", ["openvino-fp32", "openvino-fp16", "openvino-int8"])
@pytest.mark.parametrize("asked", [None, "bf16"])
def test_inference_precision_reaches_openvino(folder, monkeypatch, target, asked):
    import openvino

    monkeypatch.setattr(openvino.Core, "compile_model", reach)
    folder.edit(target, options={"inference_precision": asked})
    with pytest.raises(Reached) as call:
        enginesmith.load(folder.path, target)
    assert call.value.args[0][-1]["INFERENCE_PRECISION_HINT"] == (asked or "f32")
