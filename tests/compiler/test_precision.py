"""FP16 and INT8 graphs, and the gates on them."""

import os
import subprocess
import sys

import enginesmith
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from enginesmith.compiler.precision import simulation
from enginesmith.config.schema import Accuracy
from enginesmith.core import host
from enginesmith.core.precisions import FP32, INT8
from enginesmith.core.samples import Sample
from enginesmith.measure.accuracy import Scores
from enginesmith.measure.comparison import Limits, compared
from enginesmith.measure.parity import largest_error
from onnx.reference import ReferenceEvaluator

from tests.conftest import CPU_AND_RTX, SHARED_IMAGES

CLASSIFIER = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.inner = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
            self.norm, self.mix, self.head = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 4)
        def forward(self, x):
            x = self.stem(x).relu()
            tokens = (x + self.inner(x)).relu().flatten(2).mT
            return self.head(self.mix(self.norm(tokens))[:, 0]) * 30
"""
IMAGES = {"inputs": {"x": {"shape": ["batch", 3, 6, 6]}}}
OUTLIER = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.fragile, self.last = nn.Conv1d(6, 32, 1), nn.Conv1d(33, 32, 1), nn.Conv1d(32, 32, 1)
            self.fragile.weight.data[:, 0] = 0
        def forward(self, x):
            y = self.first(x[..., None]).tanh()
            return self.last(self.fragile(torch.cat([3000 * x[:, :1, None], y], 1)).tanh() * 5)
"""


def calibration(project, *shape, count=60):
    np.savez(project.folder / "c.npz", x=np.random.default_rng(0).uniform(-1, 1, (count, *shape)).astype(np.float32))
    return {"calibration": {"npz": "c.npz"}}


def labelled(project, count=200):
    x = np.random.default_rng(5).uniform(-1, 1, (count, 3, 6, 6)).astype(np.float32)
    np.savez(project.folder / "e.npz", x=x, labels=project.eager({"x": x})[0].argmax(1))
    return {"evaluation": {"npz": "e.npz"}}


def test_errors_follow_the_contract():
    want = np.array([4.0, -np.inf, 1.0])
    assert largest_error(want + np.array([0, 0, 0.1]), want) == pytest.approx(0.025)
    assert largest_error(np.array([4.0, 0, 1]), want) == largest_error(want[:2], want) == np.inf
    assert largest_error(np.array([1, 2, 3, 5]), np.array([1, 2, 3, 4])) == 0.25
    assert [Limits(FP32, {"y": noise}).of("y") for noise in (0, 1e-3, 1)] == [1e-3, 4e-3, 1e-2]
    assert (Limits(FP32).of("y", floating=False), Limits(INT8, override={"y": 0.3}).of("y")) == (0, 0.3)
    total = compared({"y": np.array([3.0, 4.5])}, {"y": np.array([3.0, 4.0])}, Limits(INT8)).verdict().parity
    assert {name: one.error for name, one in total.outputs.items()} == {"y": pytest.approx(0.1)}


def test_only_tied_rows_of_a_ranked_list_may_swap():
    want = {"scores": np.array([0.9, 0.8, 0.70001, 0.7, 0.6, 0.5, 0.4, 0.3]), "labels": np.arange(8)}

    def swapped(row):
        order = [*range(row), row + 1, row, *range(row + 2, 8)]
        return {"scores": want["scores"], "labels": want["labels"][order]}

    assert compared(swapped(2), want).verdict().failure is None
    assert "'labels' is off" in compared(swapped(4), want).verdict().failure


def test_top_1_gives_the_drop_with_its_interval_and_ignores_filler_rows():
    scores, right = Scores(Accuracy()), np.eye(4)[np.arange(104) % 4]
    scores.add(
        {"y": np.concatenate([right[:90], right[91:], right[:1]])}, Sample({}, {"y": right}, np.arange(100) % 4), 104
    )
    result = scores.result()
    assert (result.samples, result.reference, result.drop) == (100, 1, pytest.approx(0.1))
    assert result.drop_interval == pytest.approx((0.041, 0.159), abs=1e-3) and scores.can_decide()


def test_the_simulation_overflows_as_fp16_does():
    text = "g (float[2] x) => (float[2] y) { h = Cast<to=10>(x) s = Mul(h, h) r = Sqrt(s) y = Cast<to=1>(r) }"
    model = ir.from_onnx_text(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    assert simulation.open_model(model)({"x": np.array([300, 1.0001])})["y"].tolist() == [np.inf, 1]


def test_fp16_keeps_just_the_unsafe_regions_in_fp32(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.pinned, self.last = nn.Linear(6, 64), nn.Linear(64, 64), nn.Linear(64, 4)
            def forward(self, x):
                y = self.first(x) * 400
                y = y / (y.square().mean(1, keepdim=True) + 1e-12).sqrt()
                weights = (y + (torch.arange(64) % 3 == 0) * -1e12).softmax(1)
                return self.last(self.pinned(weights * 20))
    """)
    report = project.deploy(
        targets=[{"backend": backend, "precision": "fp16", "keep_fp32": ["pin*"]} for backend in CPU_AND_RTX]
    )
    project.assert_faithful(report, 2e-2)
    graph = onnx.load(project.out / report.targets[2].graph)
    types = {
        tensor.name.rpartition("model.")[2]: tensor.data_type
        for tensor in graph.graph.initializer
        if len(tensor.dims) == 2
    }
    assert sorted(types.values()) == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT16]
    assert types["pinned.weight"] == onnx.TensorProto.FLOAT and "pinned" in report.targets[2].reduction.keep_fp32
    x = {"x": np.random.default_rng(3).uniform(-1, 1, (5, 6)).astype(np.float32)}
    (got,) = ReferenceEvaluator(graph).run(None, x)
    assert got.dtype == np.float32 and largest_error(got, project.eager(x)[0]) < 2e-2
    stored = (project.out / report.targets[1].artifact).read_text()
    assert 'element_type="f32" shape="64, 64"' in stored and 'element_type="f16" shape="4, 64"' in stored
    assert report.targets[1].runtime["computes_in"] == "f32"


def test_fp16_accumulates_scatters_in_fp32(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 4)
            def forward(self, x):
                y, bins = self.first(x), torch.arange(8) % 3
                y = y.scatter_add(1, bins.expand_as(y), y)
                return self.last(y.T.index_put((bins,), y.T, accumulate=True).T)
    """)
    report = project.deploy(targets=[{"backend": "onnxruntime", "precision": "fp16"}])
    project.assert_faithful(report, 2e-2)
    assert not {"first", "last"} & set(report.targets[0].reduction.keep_fp32)


def test_fp16_searches_where_ranges_alone_are_not_enough(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.last = nn.Linear(6, 4)
            def forward(self, x):
                return self.last((x + 900).sin())
    """)
    project.assert_faithful(report := project.deploy(precision="fp16"), 2e-2)
    assert "search" in report.targets[0].reduction.recipe and "last" not in report.targets[0].reduction.keep_fp32


def test_int8_on_each_backend_in_its_own_form(project):
    project.model(CLASSIFIER)
    report = project.deploy(
        CPU_AND_RTX,
        "int8",
        data=calibration(project, 3, 6, 6) | labelled(project),
        accuracy={"max_drop": 0.05},
        **IMAGES,
    )
    project.assert_faithful(report, 0.15)
    for target in report.targets:
        assert target.reduction.int8_share > 0.99 and target.accuracy.samples == 200 and target.accuracy.reference == 1
    zero_types = []
    for target in (report.targets[0], report.targets[2]):
        graph = ir.load(project.out / target.graph).graph
        zero_types.append({node.inputs[2].dtype.name for node in graph if node.op_type == "QuantizeLinear"})
    assert zero_types == [{"UINT8"}, {"INT8"}] and "FP16 around it" in report.targets[2].reduction.recipe
    (skip,) = (
        node for node in graph if node.op_type == "Add" and "Conv" in {one.op_type for one in node.predecessors()}
    )
    assert "DequantizeLinear" in {one.op_type for one in skip.predecessors()}
    assert all(node.inputs[2].producer() is None for node in graph if node.op_type == "Conv")

    # Without VNNI, full-range weights would saturate.
    code = (
        "import sys, numpy as np, enginesmith; print(enginesmith.load(sys.argv[1], "
        "'openvino-int8')({'x': np.ones((1, 3, 6, 6))})['output_0'].tolist())"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, project.out],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        capture_output=True,
        text=True,
    )
    assert largest_error(np.array(eval(done.stdout)), project.eager({"x": np.ones((1, 3, 6, 6), np.float32)})[0]) < 0.15


@pytest.mark.skipif(not host.has_int8_instructions(), reason="attention's scores go to INT8 only with VNNI")
@pytest.mark.parametrize(("offset", "taken"), [(0, True), (300, False)])
def test_attention_scores_go_to_int8_only_where_that_costs_next_to_nothing(project, offset, taken):
    project.model(f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
                self.k.bias.data[0] += {offset}  # the softmax takes it out again, but it sets the keys' range
            def forward(self, x):
                q, k, v = (layer(x).unflatten(2, (2, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
                return self.out(((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2))
    """)
    keys = {"inputs": {"x": {"shape": ["batch", 8, 32]}}, "data": calibration(project, 8, 32)}
    project.assert_faithful(report := project.deploy(["openvino"], "int8", **keys), 0.15)
    assert report.targets[0].reduction.tried[-1]["recipe"].endswith("INT8 scores")
    assert report.targets[0].reduction.recipe.endswith("INT8 scores") == taken


@pytest.mark.parametrize("backend", ["openvino", "tensorrt-rtx"])
def test_recovery_returns_the_fewest_layers_to_float_in_a_form_that_can_be_pinned(project, backend):
    project.model(OUTLIER)
    data = calibration(project, 6)
    project.assert_faithful(report := project.deploy([backend], "int8", data=data), 0.15)
    found = report.targets[0].reduction
    assert (
        found.keep_fp32 == ["fragile"] == found.most_sensitive[:1]
        and found.tried[0]["error"] > 0.15
        and 0.4 < found.int8_share < 0.6
    )
    pinned = (
        project.deploy(targets=[{"backend": backend, "precision": "int8", "keep_fp32": found.keep_fp32}], data=data)
        .targets[0]
        .reduction
    )
    assert pinned.int8_share == found.int8_share and not pinned.most_sensitive


def test_budgets_that_cannot_be_met(project):
    project.model(OUTLIER)
    data = calibration(project, 6)
    report = project.deploy(precision="int8", data=data, accuracy={"max_error": 1e-6})
    assert project.result.exit_status == 1 and not report.targets[0].artifact
    assert "relative L2 error of" in report.reason and "most sensitive layers, for keep_fp32: fragile" in report.reason
    for keep, words in ((["fragile", "last"], "would not be INT8"), (["fragil"], "did you mean 'fragile'")):
        assert (
            words
            in project.deploy(
                targets=[{"backend": "onnxruntime", "precision": "int8", "keep_fp32": keep}], data=data
            ).reason
        )


def test_a_users_metric_decides(project):
    project.model(CLASSIFIER)
    project.write("score.py", "def rounded(outputs, labels):\n    return -abs(outputs['output_0'] - labels).max(1)\n")
    x = np.random.default_rng(5).uniform(-1, 1, (20, 3, 6, 6)).astype(np.float32)
    np.savez(project.folder / "e.npz", x=x, labels=project.eager({"x": x})[0])
    data = calibration(project, 3, 6, 6) | {"evaluation": {"npz": "e.npz"}}
    targets = [{"backend": "onnxruntime"}, {"backend": "onnxruntime", "precision": "int8"}]
    report = project.deploy(targets=targets, data=data, accuracy={"metric": "score.py:rounded"}, **IMAGES)
    assert [target.status for target in report.targets] == ["verified", "failed"]
    assert "rounded falls from" in report.reason and "most sensitive layers" in report.reason


@pytest.mark.skipif(not SHARED_IMAGES.is_dir(), reason="needs the photographs in ../shared/images")
def test_a_trained_classifier_keeps_its_accuracy_on_photographs(project):
    evaluation = SHARED_IMAGES / "evaluation"
    data = {"calibration": {"images": str(SHARED_IMAGES / "calibration"), "limit": 60}}
    data["evaluation"] = {"images": str(evaluation), "labels": str(evaluation / "labels.csv")}
    report = project.deploy(
        ["openvino"],
        "int8",
        model={"source": "timm:resnet18.a1_in1k"},
        inputs=None,
        data=data,
        accuracy={"max_drop": 0.03},
    )
    if "cannot be had" in (report.reason or ""):
        pytest.skip(report.reason)
    assert report.status == "passed", report.reason
    assert report.targets[0].accuracy.engine > 0.7 and report.preprocess["interpolation"] == "bicubic"
    assert enginesmith.load(project.out).precision == "int8"
