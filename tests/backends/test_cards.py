"""Which cards take which precision, and which an existing TensorRT-RTX plan covers."""

import contextlib
from unittest import mock

import onnx
import pytest
from enginesmith import backends, cuda
from enginesmith.backends.tensorrt import cards, driver
from enginesmith.config.reading import read_config
from enginesmith.core.errors import ConfigError
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.cuda.device import Card

trt = pytest.importorskip("tensorrt_rtx")
FP8 = """<ir_version: 10, opset_import: ["" : 21]> g (float16[16, 16] x) => (float16[16, 16] y)
    <float16 s = {15360}, float8e4m3fn z = {0}>
    { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = MatMul(d, d) }
"""


def setup_of(backend, precision, **options):
    return backends.named(backend).setup(**options).changed(precision=precision)


@pytest.mark.parametrize(
    ("backend", "precision", "capability", "refusal"),
    [
        ("tensorrt", "bf16", (7, 5), "BF16 needs SM80 or later"),
        ("tensorrt", "bf16", (8, 7), None),
        ("tensorrt", "int4", (7, 5), "INT4 needs SM80 or later"),
        ("tensorrt", "int8", (7, 5), None),
        ("tensorrt", "fp8", (8, 6), "FP8 needs SM89 or later"),
        ("tensorrt", "fp8", (10, 0), None),
        ("tensorrt-rtx", "fp8", (8, 0), "SM89 and SM120 alone"),
        ("tensorrt-rtx", "fp8", (12, 0), None),
        ("tensorrt-rtx", "int8", (7, 5), "INT8 needs SM80 or later"),
    ],
)
def test_a_card_that_lacks_the_type_is_refused(monkeypatch, backend, precision, capability, refusal):
    monkeypatch.setattr(cuda, "find_card", lambda _: Card("Some GPU", capability))
    monkeypatch.setattr(driver, "library", lambda _: mock.Mock(spec=["__version__"], __version__="10.3.0"))
    able = driver.probe(setup_of(backend, precision))
    assert (able.build, able.run) == (not refusal, not refusal)
    assert refusal in able.reason if refusal else able.reason is None


def test_such_a_card_still_builds_for_others(monkeypatch):
    monkeypatch.setattr(cuda, "find_card", lambda _: Card("NVIDIA A100", (8, 0)))
    able = driver.probe(setup_of("tensorrt-rtx", "fp8", compute_capabilities=["SM89"]))
    assert (able.build, able.run) == (True, False)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"precision": "bf16", "options": {"compute_capabilities": [8.6, 7.5]}}, "BF16 needs SM80 .* not SM75"),
        ({"precision": "fp8", "options": {"hardware_compatibility": "ampere_plus"}}, "hardware_compatibility: .*FP8"),
        ({"precision": "FP8"}, "FP8 needs samples"),
        ({"backend": "openvino", "precision": "fp8"}, "openvino has no fp8 on cpu"),
    ],
)
def test_a_config_cannot_promise_what_a_card_lacks(project, target, message):
    project.model("")
    with pytest.raises(ConfigError, match=rf"config.yaml:\d+.*{message}"):
        read_config(project.config(targets=[{"backend": "tensorrt-rtx"} | target]))


def test_an_fp8_plan_names_only_the_cards_that_have_fp8(tmp_path):
    onnx.save(onnx.parser.parse_model(FP8), path := tmp_path / "model.onnx")

    def header(precision, **options):
        signature = Signature(inputs=[TensorSpec(name="x", dtype="float16", shape=[16, 16])])
        plan, _ = driver.compile_plan(trt, path, setup_of("tensorrt-rtx", precision, **options), signature)
        return bytes(plan[:48])

    assert header("fp8") == header("fp16", compute_capabilities=["SM89", "SM120"]) != header("fp16")
    with pytest.raises(driver.Refused):
        header("fp16", compute_capabilities=["SM86"])
    assert cards.lacks(setup_of("tensorrt-rtx", "fp8"), "SM86")


@pytest.mark.parametrize("covered", [True, False])
def test_tensorrt_rtx_alone_says_whether_a_plan_covers_the_card(monkeypatch, tmp_path, covered):
    causes = 0 if covered else int(trt.EngineInvalidityDiagnostics.UNSUPPORTED_CC)
    verdict = trt.EngineValidity.VALID if covered else trt.EngineValidity.INVALID
    monkeypatch.setattr(driver, "_on_card", lambda _: contextlib.nullcontext(Card("NVIDIA A100", (8, 0))))
    monkeypatch.setattr(trt.Runtime, "get_engine_validity", lambda *_: (verdict, causes))
    (plan := tmp_path / "model.engine").write_bytes(bytes(64))
    reason = driver.why_not_here(plan, setup_of("tensorrt-rtx", "fp16"))
    assert reason is None if covered else "this card is NVIDIA A100 (SM80)" in reason
