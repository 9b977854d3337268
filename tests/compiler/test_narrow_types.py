"""BF16, FP8 and INT4 weights."""

import json

import enginesmith
import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from enginesmith.compiler.graphs import files
from enginesmith.compiler.precision import half, simulation, weights
from enginesmith.core.precisions import PRECISIONS
from enginesmith.stages.bench import stored_bundle
from onnx.reference import ReferenceEvaluator

from tests.compiler.test_precision import calibration
from tests.conftest import CPU_AND_RTX, Project

MODEL = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.inner = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)
            self.norm, self.mix, self.pinned = nn.LayerNorm(32), nn.Linear(32, 128), nn.Linear(128, 64)
            self.head = nn.Linear(64, 10)
        def forward(self, x):
            x = self.stem(x).relu()
            tokens = F.max_pool2d((x + self.inner(x)).relu(), 2).flatten(2).mT
            return self.head(self.pinned(F.gelu(self.mix(self.norm(tokens)))).mean(1))
"""
TYPES = {"bf16": onnx.TensorProto.BFLOAT16, "fp8": onnx.TensorProto.FLOAT8E4M3FN, "int4": onnx.TensorProto.INT4}
TARGETS = [("tensorrt-rtx", "bf16"), ("tensorrt-rtx", "fp8"), *((backend, "int4") for backend in CPU_AND_RTX)]


def relative(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, pool):
    project = Project(tmp_path_factory.mktemp("narrow"), pool)
    project.model(MODEL)
    targets = [{"backend": backend, "precision": name, "keep_fp32": "pinned"} for backend, name in TARGETS]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINESMITH_CACHE", str(project.folder / "cache"))
        data = calibration(project, 3, 6, 6)
        report = project.deploy(targets=targets, inputs={"x": {"shape": ["batch", 3, 6, 6]}}, data=data)
    assert report.status == "passed", report.reason
    return project, {(target.backend, target.precision): target for target in report.targets}


@pytest.mark.parametrize(("backend", "precision"), TARGETS)
def test_the_graph_holds_the_type_and_gives_the_models_answers(deployed, backend, precision):
    project, target = deployed[0], deployed[1][backend, precision]
    graph = onnx.load(project.out / target.graph)
    onnx.checker.check_model(graph, full_check=True)
    stored = {
        tensor.dims[0] * np.prod(tensor.dims[1:]): tensor.data_type for tensor in graph.graph.initializer if tensor.dims
    }
    assert (stored[32 * 128], stored[128 * 64]) == (TYPES[precision], onnx.TensorProto.FLOAT)
    assert target.status == ("built" if backend == "tensorrt-rtx" else "verified")
    assert [one.limit for one in target.parity.outputs.values()] == [0.05 if precision == "bf16" else 0.15]
    x = {"x": np.random.default_rng(3).uniform(-1, 1, (5, 3, 6, 6)).astype(np.float32)}
    simulated = simulation.open_model(files.load(project.out / target.graph))
    (got,) = (simulated if target.status == "built" else enginesmith.load(project.out, target.name))(x).values()
    assert 1e-3 < relative(got, project.eager(x)[0]) < PRECISIONS[precision].limit
    assert json.loads((project.out / "report.json").read_text())["format"] == 2


@pytest.mark.parametrize("precision", TYPES)
def test_a_fault_in_the_narrow_weights_is_caught(deployed, tmp_path, precision):
    project, target = deployed[0], deployed[1]["tensorrt-rtx", precision]
    model = files.load(project.out / target.graph)
    (value,) = (one for one in model.graph.initializers.values() if one.const_value.size == 64 * 10)
    assert value.dtype == TYPES[precision]
    value.const_value = ir.tensor(np.roll(value.const_value.numpy(), 1, 0), name=value.name)
    bundle, faulty = stored_bundle(project.out), files.save(model, tmp_path / "model.onnx")
    assert simulation.verify_graph(project.out / target.graph, PRECISIONS[precision], bundle).failure is None
    assert "relative L2 error" in simulation.verify_graph(faulty, PRECISIONS[precision], bundle).failure


@pytest.mark.parametrize("precision", ["fp8", "int4"])
def test_the_simulation_agrees_with_onnxs_own_evaluator(deployed, precision):
    path = deployed[0].out / deployed[1]["tensorrt-rtx", precision].graph
    x = {"x": np.random.default_rng(4).uniform(-1, 1, (4, 3, 6, 6)).astype(np.float32)}
    (ours,), (theirs,) = simulation.open_model(files.load(path))(x).values(), ReferenceEvaluator(str(path)).run(None, x)
    assert relative(ours, theirs) < relative(ours, deployed[0].eager(x)[0]) / 2


def test_bf16_has_eight_digits_and_the_range_of_fp32():
    text = "g (float[3] x) => (float[3] y) <float[3] mask = {0, 0, -3.4028235e38}> { s = Mul(x, x) y = Add(s, mask) }"
    model = ir.from_onnx_text(f'<ir_version: 10, opset_import: ["" : 22]> {text}')
    simulation.tidying.infer_types(model)
    half.convert(model, [node.name for node in model.graph], ir.DataType.BFLOAT16)
    got = simulation.open_model(model)({"x": np.array([1024, 1.003, 0])})["y"]
    assert got.tolist() == [2**20, 1, float(ml_dtypes.finfo(ml_dtypes.bfloat16).min)]


def test_blocks_have_scales_of_their_own_and_calibration_lessens_the_error():
    rng = np.random.default_rng(0)
    exact = rng.normal(size=(64, 8)).astype(np.float32) * np.repeat([1, 100], 32)[:, None].astype(np.float32)
    rows = (rng.normal(size=(500, 6)) @ rng.normal(size=(6, 64)) + 0.1 * rng.normal(size=(500, 64))).astype(np.float32)
    plain, fitted = (
        levels * scales.repeat(32, 0) for levels, scales in (weights.in_blocks(exact, 32, x) for x in (None, rows))
    )
    assert relative(plain[:32], exact[:32]) < 0.1
    assert relative(rows @ fitted, rows @ exact) < relative(rows @ plain, rows @ exact) / 2


def test_with_no_data_fragile_layers_go_back_to_a_wider_type(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.fragile, self.inner, self.last = nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 64)
                self.inner.weight.data = self.last.weight.data = torch.randint(-8, 8, (64, 64)) / 32
            def forward(self, x):
                return self.last(self.inner((self.fragile(x) * 60).sin()))
    """)
    targets = [{"backend": "tensorrt-rtx", "precision": "bf16"}, {"backend": "onnxruntime", "precision": "int4"}]
    report = project.deploy(targets=targets, inputs={"x": {"shape": ["batch", 32]}})
    assert report.status == "passed", report.reason
    for target in report.targets:
        assert "fragile" in target.reduction.keep_fp32 and "last" not in target.reduction.keep_fp32
    assert report.targets[1].reduction.share == 0.8
