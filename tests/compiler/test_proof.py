"""Low-precision engines that the proof once let through, and the searches that mend them."""

import enginesmith
import numpy as np
import onnx
import pytest
from enginesmith.compiler.graphs import files
from enginesmith.compiler.precision import simulation
from onnx import numpy_helper

from tests.compiler.test_precision import OUTLIER, calibration


def save(project, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    onnx.save(model, project.folder / "net.onnx")
    return {"model": {"source": "net.onnx"}, "inputs": None}


@pytest.mark.parametrize("backend", ["openvino", "tensorrt-rtx"])
def test_fp16_finds_the_layer_that_spoils_scores_beside_boxes(project, backend):
    rng = np.random.default_rng(0)
    weights = {"b": rng.normal(size=(6, 4)), "s": rng.normal(size=(6, 3)), "lift": np.full(6, 900), "side": [640] * 4}
    text = """g (float[batch,6] x) => (float[batch,7] y) {
        [boxes] p = MatMul(x, b) q = Sigmoid(p) pixels = Mul(q, side)
        up = Add(x, lift) [scores] r = Gemm(up, s, down) t = Sigmoid(r) y = Concat<axis=1>(pixels, t) }"""
    report = project.deploy([backend], "fp16", **save(project, text, **weights, down=-900 * weights["s"].sum(0)))
    (target,) = report.targets
    assert "scores" in target.reduction.keep_fp32 and "boxes" not in target.reduction.keep_fp32, report.reason
    run = enginesmith.load(project.out) if backend == "openvino" else None
    x = rng.uniform(-1, 1, (5, 6)).astype(np.float32)
    got = (run or simulation.open_model(files.load(project.out / target.graph)))({"x": x})["y"]
    np.testing.assert_allclose(got[:, 4:], 1 / (1 + np.exp(-x @ weights["s"])), atol=0.02)
    if backend == "openvino":  # a GPU reads this mark
        assert "DisablePrecisionConversion" in (project.out / target.artifact).read_text()


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_int8_is_right_at_a_length_that_the_data_never_had(project, backend):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(6, 32)), rng.normal(size=(32, 8))
    text = """g (float[batch,length,6] x) => (float[batch,8] y) <int64[1] axes = {1}> {
        p = MatMul(x, a) q = Relu(p) r = ReduceSum<keepdims=0>(q, axes) y = MatMul(r, b) }"""
    dims = {"batch": {"min": 1, "max": 4}, "length": {"min": 4, "opt": 8, "max": 64}}
    report = project.deploy(
        [backend], "int8", dims=dims, data=calibration(project, 8, 6), **save(project, text, a=a, b=b)
    )
    assert {"batch": 4, "length": 64} in report.targets[0].parity.shapes, report.reason
    for length in (4, 37, 64):
        x = rng.uniform(-1, 1, (4, length, 6))
        want = np.maximum(x @ a, 0).sum(1) @ b
        assert np.linalg.norm(enginesmith.load(project.out)({"x": x})["y"] - want) < 0.15 * np.linalg.norm(want)


def test_a_graph_with_onnx_runtimes_own_operators_is_compared(project):
    text = "g (float[batch,6] x) => (float[batch,6] y) { p = MatMul(x, w) y = com.microsoft.Gelu(p) }"
    target = {"backend": "onnxruntime", "precision": "fp16", "device": "cuda:9", "optional": True}
    report = project.deploy(targets=[target], **save(project, text, w=np.random.default_rng(0).normal(size=(6, 6))))
    assert report.targets[0].status == "skipped" and 0 < report.targets[0].parity.error < 2e-2


def test_a_model_that_came_quantised_is_int8_and_nothing_else(project):
    text = """g (float[batch,6] x) => (float[batch,6] y) <float k = {0.01}, int8 z = {0}> {
        q = QuantizeLinear(x, k, z) d = DequantizeLinear(q, k, z)
        v = QuantizeLinear(w, k, z) u = DequantizeLinear(v, k, z) y = MatMul(d, u) }"""
    keys = save(project, text, w=np.random.default_rng(0).uniform(-0.6, 0.6, (6, 6)))
    targets = [{"backend": "openvino", "precision": precision} for precision in ("fp32", "fp16", "int8")]
    report = project.deploy(targets=targets, data=calibration(project, 6), **keys)
    assert [target.status for target in report.targets] == ["failed", "failed", "verified"]
    assert "quantised already (QuantizeLinear" in report.reason and "precision: int8" in report.reason


def test_a_search_that_the_clock_cuts_short_says_so_and_is_not_cached(project):
    project.model(OUTLIER)
    keys = {"precision": "int8", "data": calibration(project, 6)}
    for _ in range(2):
        report = project.deploy(accuracy={"search_seconds": 0, "max_error": 9}, **keys)
        assert "cut the search short" in report.warnings[-1] and "onnxruntime-int8: int8 graph" in project.rebuilt()
    first, again = (project.deploy(force=force, **keys) for force in (False, True))
    assert first.targets[0].files == again.targets[0].files and not first.warnings


def test_integer_inputs_get_thousands_of_values(project):
    text = "g (int64[batch,2] x) => (int64[batch,2] y) <int64 k = {7}> { y = Mod(x, k) }"
    inputs = {"x": {"shape": ["batch", 2], "dtype": "int64", "range": [0, 10**6]}}
    assert project.deploy(**save(project, text) | {"inputs": inputs}).targets[0].parity.samples >= 5000
