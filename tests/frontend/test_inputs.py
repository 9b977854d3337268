"""Inputs as models take them: nested, with sizes that follow from others, empty, and in place of noise."""

import enginesmith
import numpy as np
import onnx_ir as ir
import pytest
import torch
from enginesmith.core import formulas
from enginesmith.core.errors import ConfigError
from enginesmith.core.records import Signature
from enginesmith.core.samples import point_of
from enginesmith.frontend.sources import live
from enginesmith.frontend.sources.noise import Noise
from torch.nn import functional as F

from tests.conftest import CPU_AND_RTX


def test_dictionaries_lists_and_fields(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, views, levels, gain=1):
                assert isinstance(views, dict) and isinstance(levels, list)
                return (views["left"].points - views["right"][0]) * views["scale"] + gain * levels[0] * levels[1] ** 2
    """)
    names = ["levels.1", "views.left.points", "levels.0", "views.right.0"]
    model = {"source": "net.py:build", "call_args": {"views.scale": 3, "gain": 2}}
    report = project.deploy(CPU_AND_RTX, model=model, inputs={name: {"shape": ["batch", 2]} for name in names})
    assert report.status == "passed" and report.format == 1
    for target in report.targets[:2]:
        given = {name: np.full((3, 2), value) for name, value in zip(names, (2, 7, 5, 3))}
        assert (enginesmith.load(project.out, target.name)(given)["output_0"] == (7 - 3) * 3 + 2 * 5 * 4).all()
    for wrong, message in (("veiws.left", "did you mean 'views'"), ("views.left.points.0", "both whole and in parts")):
        assert message in project.deploy(inputs={name: {"shape": ["batch", 2]} for name in (*names, wrong)}).reason


def test_a_live_module_takes_nested_examples(tmp_path):
    settings = live.settings(torch.nn.Identity(), ({"a": [torch.ones(2)], "size": (3, 4)},), {}, tmp_path)
    assert list(settings["inputs"]) == ["input.a.0"] and settings["model"]["call_args"] == {"input.size": (3, 4)}


def test_sizes_that_follow_from_others(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, coarse, x, edges, packed):
                pooled = F.avg_pool1d(x, 2) * coarse
                return pooled, x * edges.diff(), packed.reshape(-1, 4).sum(1)
    """)
    shapes = {"coarse": ["batch", "length / 2"], "x": ["batch", "length"], "edges": ["length+1"], "packed": ["4*rows"]}
    dims = {"batch": {"min": 1, "max": 3}, "length": {"min": 2, "max": 9}, "rows": {"min": 1, "max": 5}}
    inputs = {name: {"shape": shape} for name, shape in shapes.items()}
    report = project.deploy(CPU_AND_RTX, inputs=inputs, dims=dims, benchmark={"iterations": 1, "seconds": 0.01})
    project.assert_faithful(report)
    assert report.format == 2 and report.inputs[0].shape == ["batch", "length/2"]
    fine = {"coarse": np.ones((1, 3)), "x": np.ones((1, 7)), "edges": np.ones(8), "packed": np.ones(8)}
    with enginesmith.load(project.out) as engine:
        assert engine(fine)["output_2"].tolist() == [4, 4]
        for name, shape, message in (
            ("coarse", (1, 4), "'length/2' is 4 in input 'coarse', and length=7 makes it 3"),
            ("packed", 9, r"'4\*rows' is 9"),
            ("packed", 24, "rows=6 is outside"),
        ):
            with pytest.raises(ConfigError, match=message):
                engine(fine | {name: np.ones(shape)})


def test_a_branch_on_a_derived_size_is_found(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x, y):
                return x.sum() + y * (2 if y.shape[0] == 150 else 1)  # branch
    """)
    inputs = {"x": {"shape": ["length"]}, "y": {"shape": ["length/2"]}}
    report = project.deploy(inputs=inputs, dims={"length": {"min": 4, "max": 900}})
    assert report.status == "failed" and project.line("# branch") in report.reason


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("batch**2", "is no size"),
        ("batch/0", "is no size"),
        ("len(batch)", "is no size"),
        ("batch" + "+1" * 60, "up to 100 characters"),
        ("bach/2", "did you mean 'batch'"),
        ("batch-3", "is -2 at the smallest"),
        ("9-batch", "falls as 'batch' grows"),
    ],
)
def test_a_formula_that_cannot_be_used(project, size, message):
    project.model("class Model(nn.Identity): pass")
    with pytest.raises(ConfigError, match=message):
        project.deploy(inputs={"input": {"shape": ["batch", size]}})


def test_a_name_is_found_from_the_sizes_that_follow_from_it():
    inputs = [{"name": "x", "dtype": "float32", "shape": ["n/4", "(n+1)/2"]}]
    signature = Signature(inputs=inputs, dims={"n": {"min": 9, "max": 40}})
    for size in signature.dims["n"].sizes:
        shape = signature.inputs[0].at({"n": size})
        point = point_of(signature, {"x": np.ones(shape)})
        assert point["n"] in signature.dims["n"].sizes and signature.inputs[0].at(point) == shape
    assert list(formulas.allowed("n/4", signature.dims)) == list(range(2, 11))


EMPTY = {
    "pooled": "self.layer(points).relu().sum(1) + x",
    "joined": "torch.cat([x[:, None], points], 1).softmax(1).amax(1), self.layer(points).reshape(len(x), -1)",
    "attended": "(x[:, None] @ points.mT).softmax(-1) @ points, points.flatten(1), points.sigmoid().argmax(-1)",
    "skipped": "x if points.shape[1] == 0 else x + points.sum(1)",
}


@pytest.mark.parametrize("result", EMPTY.values(), ids=EMPTY)
def test_an_input_may_be_empty(project, result):
    project.model(f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(6, 6)
            def forward(self, x, points):
                return {result}
    """)
    inputs = {"x": {"shape": ["batch", 6]}, "points": {"shape": ["batch", "count", 6]}}
    dims = {"batch": {"min": 1, "max": 3}, "count": {"min": 0, "max": 7}}
    project.assert_faithful(report := project.deploy(CPU_AND_RTX, inputs=inputs, dims=dims))
    assert report.format == 2


def test_an_empty_batch(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.words, self.conv, self.head = nn.Embedding(9, 4), nn.Conv1d(3, 4, 3), nn.Linear(8, 2)
            def forward(self, ids):
                return self.head(self.conv(self.words(ids)).flatten(1)).softmax(-1)
    """)
    keys = {"inputs": {"ids": {"shape": ["batch", 3], "dtype": "int64"}}, "dims": {"batch": {"min": 0, "max": 4}}}
    project.assert_faithful(project.deploy(CPU_AND_RTX, **keys, benchmark={"iterations": 1, "seconds": 0.01}))


def test_noise_becomes_an_input(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                return x + 2 * torch.randn_like(x), torch.distributions.Normal(x, 3).sample(), torch.rand(len(x), 2)
    """)
    assert "model.noise: true" in project.deploy().reason
    report = project.deploy(CPU_AND_RTX, model={"source": "net.py:build", "noise": 40})
    assert report.status == "passed" and [spec.name for spec in report.inputs] == ["x", "noise"]
    x, noise = np.ones((3, 6), "float32"), np.linspace(-2, 2, 40, dtype="float32")
    for target in report.targets[:2]:
        with enginesmith.load(project.out, target.name) as engine:
            got = list(engine({"x": x, "noise": noise}).values())
            assert not np.array_equal(engine({"x": x})["output_0"], engine({"x": x})["output_0"])
        uniform = torch.special.ndtr(torch.tensor(np.resize(noise, 42)[36:])).numpy()
        for have, want in zip(got, (1 + 2 * noise[:18], 1 + 3 * noise[18:36], uniform)):
            np.testing.assert_allclose(have.ravel(), want, atol=1e-5)


DRAWS = {
    "normal": lambda: torch.normal(1.0, 2.0, (4000,)),
    "uniform_": lambda: torch.empty(4000).uniform_(2, 5),
    "exponential_": lambda: torch.empty(4000).exponential_(2),
    "randint": lambda: torch.randint(3, 7, (4000,)),
    "bernoulli": lambda: torch.bernoulli(torch.full((4000,), 0.2)),
    "multinomial": lambda: torch.multinomial(torch.tensor([1.0, 2, 7]), 4000, True),
    "dropout": lambda: F.dropout(torch.ones(4000), 0.3),
    "gumbel_softmax": lambda: F.gumbel_softmax(torch.tensor([0.0, 1]).expand(4000, 2), hard=True)[:, 0],
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_each_draw_keeps_its_distribution(draw):
    torch.manual_seed(0)
    wanted, pool, state = draw(), torch.randn(20000), torch.get_rng_state()
    with Noise(pool):
        got = draw()
    assert got.dtype == wanted.dtype and torch.equal(state, torch.get_rng_state())
    spread = wanted.float().std()
    assert abs(got.float().mean() - wanted.float().mean()) < 0.1 * spread > abs(got.float().std() - spread)


def test_the_noise_of_an_onnx_file(project):
    x = ir.val("x", ir.DataType.FLOAT, ["batch", 6])
    first = ir.node("RandomNormalLike", [x], {"scale": 2.0})
    second = ir.node("RandomUniform", [], {"shape": [6], "low": 1.0, "high": 3.0})
    total = ir.node("Sum", [x, first.outputs[0], second.outputs[0]], outputs=[ir.val("y", x.dtype, x.shape)])
    graph = ir.Graph([x], total.outputs, nodes=[first, second, total], opset_imports={"": 17}, name="noisy")
    ir.save(ir.Model(graph, ir_version=9), project.folder / "noisy.onnx")
    assert "model.noise: true" in project.deploy(model={"source": "noisy.onnx"}).reason
    np.savez(project.folder / "data.npz", x=np.ones((2, 6), "float32"))
    data = {"evaluation": {"npz": "data.npz"}}
    report = project.deploy(CPU_AND_RTX, model={"source": "noisy.onnx", "noise": 99}, data=data)
    assert report.status == "passed"
    noise = np.r_[np.arange(12) / 4, np.zeros(87)]
    got = enginesmith.load(project.out)({"x": np.ones((2, 6)), "noise": noise})["y"]
    np.testing.assert_allclose(got.ravel(), 1 + 2 * noise[:12] + 2, atol=1e-5)
