"""Models as they come from training: in half or bfloat16, under autocast, or quantised in PyTorch."""

import json
import pathlib

import enginesmith
import numpy as np
import onnx
import pytest
import torch
from enginesmith.compiler.precision import learnt
from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.sources import checkpoints
from enginesmith.frontend.sources.widening import Widening
from onnx.numpy_helper import to_array
from torch import nn
from torch.ao import quantization

from tests.conftest import CPU_AND_RTX

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IMAGES = {"inputs": {"x": {"shape": ["batch", 3, 8, 8]}}}
OWN_ROUNDING = 0.15  # two steps of the grid to which the model below rounds its own result
TRAINED = """
    from torch.ao import quantization

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.enter, self.leave, self.skip = quantization.QuantStub(), quantization.DeQuantStub(), nn.quantized.FloatFunctional()
            self.first = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
            self.second, self.head = nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16 * 16, 8)
        def forward(self, x):
            x = self.first(self.enter(x))
            return self.leave(self.head(F.max_pool2d(self.skip.add(x, self.second(x)), 2).flatten(1)))

    def Model():
        model = quantization.fuse_modules_qat(Net(), [["first.0", "first.1", "first.2"]])
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(model, inplace=True)(torch.rand(64, 3, 8, 8) * 2 - 1)
        return {}(model.apply(quantization.disable_observer).eval())
"""  # noqa: E501


def test_half_weights_casts_and_autocast_give_the_model_in_fp32(project):
    code = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(6, 9).half(){wide}, nn.Linear(9, 9)
                self.table = torch.randn(9).bfloat16(){wide}
            def forward(self, x):
                y = self.first(x{half}).float() + torch.ones(9, dtype={narrow}) / 3  # cast
                with torch.autocast("cpu", {autocast}):
                    return (self.second(y) * self.table).float()
    """
    project.model(code.format(wide="", half=".half()", narrow="torch.bfloat16", autocast="torch.bfloat16"))
    report = project.deploy(CPU_AND_RTX)
    assert report.format == 1 and "widened to FP32; the original differs from that by up to 0.0" in report.warnings[0]
    assert any(one.name == "widened" and one.source.endswith(project.line("# cast")) for one in report.repairs)
    assert 'element_type="f16"' not in (project.out / report.targets[1].artifact).read_text()
    project.model(code.format(wide=".float()", half="", narrow="torch.float32", autocast="enabled=False"))
    project.assert_faithful(report, 1e-5)


@pytest.mark.parametrize("finish", ["", "quantization.convert"], ids=["trained", "converted"])
def test_int8_keeps_the_scales_of_training(project, finish):
    project.model(TRAINED.format(finish))
    np.savez(project.folder / "data.npz", x=np.random.default_rng(0).uniform(-1, 1, (40, 3, 8, 8)).astype("float32"))
    targets = [{"backend": "onnxruntime"}, *({"backend": one, "precision": "int8"} for one in CPU_AND_RTX)]
    report = project.deploy(**IMAGES, targets=targets, data={"calibration": {"npz": "data.npz"}})
    project.assert_faithful(report, OWN_ROUNDING)
    assert all(one.reduction.recipe.startswith("the model's own scales") for one in report.targets[1:])
    assert all(one.reduction.share == 1 for one in report.targets[1:])

    scope = {}
    exec((project.folder / "net.py").read_text(), scope)
    model = scope["build"]() if finish else quantization.convert(scope["build"]())
    graph = onnx.load(project.out / report.targets[1].graph).graph
    stored = {one.name: to_array(one) for one in graph.initializer}
    scales = [float(stored[node.input[1]]) for node in graph.node if node.op_type == "QuantizeLinear"]
    for scale in (model.enter.scale.item(), model.first[0].scale, model.second.scale, model.skip.scale):
        assert pytest.approx(scale) in scales
    layer = scope["build"]().second
    rounding = getattr(layer, "weight_fake_quant", None)
    levels = (
        (rounding(layer.weight) / rounding.scale.view(-1, 1, 1, 1)).round() if rounding else layer.weight().int_repr()
    )
    assert any(np.array_equal(one, levels.detach().numpy()) for one in stored.values())


def test_a_misread_scale_is_not_believed(project, monkeypatch):
    from enginesmith.core.records import Grid

    grid = Grid(low=-1.0, high=0.27, step=0.01)
    assert [one.item() for one in learnt.parameters(grid, False)] == [pytest.approx(0.01), 100]
    assert learnt.parameters(Grid(low=0, high=2.55, step=0.01), True)[0] == pytest.approx(0.02)
    project.model(TRAINED.format(""))
    np.savez(project.folder / "data.npz", x=np.random.default_rng(0).uniform(-1, 1, (40, 3, 8, 8)).astype("float32"))
    project.write(
        "net.py",
        (project.folder / "net.py").read_text()
        + "\nfrom enginesmith.frontend.sources import quantised\n"
        + "quantised.Grid = lambda real=quantised.Grid, **grid: real(**grid | {'step': 30 * grid['step']})\n",
    )
    report = project.deploy(precision="int8", **IMAGES, data={"calibration": {"npz": "data.npz"}})
    project.assert_faithful(report, OWN_ROUNDING)
    first, *_ = (reduction := report.targets[0].reduction).tried
    assert first["recipe"] == "the model's own scales" != reduction.recipe and first["error"] > 0.15


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bag = nn.Embedding(9, 8), nn.EmbeddingBag(9, 8, mode="sum")
        self.lstm, self.gru = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True), nn.GRU(8, 8, batch_first=True)
        self.cell, self.head = nn.LSTMCell(8, 8), nn.Linear(8, 5)

    def forward(self, ids):
        return self.head(self.cell(self.gru(self.lstm(self.words(ids))[0])[0].mean(1))[0] + self.bag(ids))


def dynamic():
    tables = dict.fromkeys((nn.Embedding, nn.EmbeddingBag), quantization.float_qparams_weight_only_qconfig)
    layers = dict.fromkeys((nn.LSTM, nn.GRU, nn.LSTMCell, nn.Linear), quantization.default_dynamic_qconfig)
    return quantization.quantize_dynamic(Recurrent().eval(), tables | layers), torch.randint(9, (3, 5))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.BatchNorm2d(8), nn.Hardswish())
        self.up, self.norm = nn.ConvTranspose2d(8, 3, 2, 2), nn.LayerNorm(8)

    def forward(self, x):
        return torch.cat([self.norm((self.up(self.down(x)) + x).relu()), x], 1)


def by_fx():
    from torch.ao.quantization import quantize_fx

    x = torch.rand(8, 3, 8, 8)
    model = quantize_fx.prepare_fx(Residual().eval(), quantization.get_default_qconfig_mapping("x86"), (x,))
    model(x)
    return quantize_fx.convert_fx(model), x


@pytest.mark.parametrize("make", [dynamic, by_fx])
def test_each_quantised_layer_has_a_float_form(make, monkeypatch):
    # With VNNI, the default engine hands a transposed convolution to oneDNN, whose result is 30% off the float layer's.
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    torch.manual_seed(0)
    model, x = make()
    wanted, widening = model(x), Widening(model)
    assert not [one for one in model.modules() if type(one).__module__.startswith("torch.ao")]
    with widening.active():
        got = model(x)
    assert 0 < (got - wanted).norm() < 0.08 * wanted.norm()
    with widening.undone(), widening.active():
        assert torch.equal(model(x), wanted)


def test_fake_quantisation_by_functions_rounds_the_weights_alone(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.randn(2000, 6))
            def forward(self, x):
                x = torch.fake_quantize_per_tensor_affine(x, 0.005, 0, -128, 127)
                return F.linear(x, torch.fake_quantize_per_tensor_affine(self.weight, 0.5, 0, -4, 3))
    """)
    project.assert_faithful(report := project.deploy(), 0.01)
    graph = onnx.load(project.out / report.targets[0].graph).graph
    assert {node.op_type for node in graph.node} <= {"Clip", "Gemm", "MatMul"}
    with enginesmith.load(project.out) as engine:
        assert set(np.unique(engine({"x": np.eye(6)[:2] / 2})["output_0"] * 4)) <= set(range(-4, 4))
    assert json.loads((project.out / "report.json").read_text())["repairs"][0]["name"] == "widened"


class Windows:
    def __reduce__(self):
        return pathlib.WindowsPath, ("C:/runs",)


def test_paths_and_numpy_values_in_a_checkpoint_need_no_trust(tmp_path):
    extras = {"best": np.float64(0.7), "step": np.int32(3), "curve": np.ones(4), "rng": np.random.get_state()}
    extras |= {"folder": tmp_path, "other": Windows(), "pure": pathlib.PurePosixPath("a")}
    torch.save({"model": {"weight": torch.ones(2)}, **extras}, file := tmp_path / "last.pt")
    assert torch.equal(checkpoints._read(file, False)["model"]["weight"], torch.ones(2))
    torch.save({"model": {}, "objects": np.array([range(3), None], object), "call": print}, file)
    with pytest.raises(EnginesmithError, match="trust_checkpoint"):
        checkpoints._read(file, False)
