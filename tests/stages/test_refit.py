"""`enginesmith refit`. What TensorRT does on a card is in tests/backends/test_tensorrt_refit.py."""

import gzip
import json
import shutil

import enginesmith
import numpy as np
import onnx
import pytest
import torch
from enginesmith.core import storage
from enginesmith.core.errors import ConfigError, EnginesmithError
from enginesmith.core.records import Report, Skeleton
from enginesmith.jobs.run import Progress
from enginesmith.report import rows
from enginesmith.stages.refit import _with_secrets, refit
from safetensors.torch import save_file

from tests.conftest import Project
from tests.test_released import ONE_NIGHT, unpack

NET = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(1, 4, 3, padding=1), nn.BatchNorm1d(4)  # which starts with equal tensors
            self.wide = nn.utils.parametrizations.weight_norm(nn.Linear(24, 24))
            self.first, self.second = nn.Linear(24, 24), nn.Linear(24, 24)
            self.second.weight = self.first.weight
            self.register_buffer("ramp", torch.linspace(1, 2, 24), persistent=False)
            self.shift = nn.Parameter(torch.zeros(24))

        def train(self, mode=True):
            self.tables = {"shift": self.shift.detach() * 2}
            return super().train(mode)

        def forward(self, x):
            x = self.wide(self.norm(self.conv(x[:, None])).relu().flatten(1)) * self.ramp
            return self.second(self.first(x).relu()) + self.tables["shift"]
"""
BAKED = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4)
            self.register_buffer("cap", torch.tensor(50.0))
            self.gain = nn.Parameter(torch.ones(()))

        def train(self, mode=True):
            self.factor = float(self.gain.detach())
            return super().train(mode)

        def forward(self, x):
            x = self.norm(self.conv(x[:, None])) * self.factor
            return x.clamp(max=self.cap.item())  # read
"""
X = np.random.default_rng(5).uniform(-1, 1, (3, 6)).astype("float32")


def deployed(folder, pool, model, **keys):
    project = Project(folder, pool)
    project.model(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINESMITH_CACHE", str(folder / "cache"))
        assert project.deploy(**keys).status == "passed"
    return project


@pytest.fixture(scope="module")
def net(tmp_path_factory, pool):
    folder = tmp_path_factory.mktemp("net")
    np.savez(folder / "data.npz", x=np.random.default_rng(0).uniform(-1, 1, (60, 6)).astype("float32"))
    targets = [
        {"backend": "openvino"},
        {"backend": "onnxruntime", "precision": "int8", "keep_fp32": ["conv"]},
        {"backend": "tensorrt-rtx", "optional": True, "options": {"compute_capabilities": ["8.6"]}},
    ]
    return deployed(folder, pool, NET, targets=targets, data={"calibration": {"npz": "data.npz"}})


@pytest.fixture(scope="module")
def baked(tmp_path_factory, pool):
    return deployed(tmp_path_factory.mktemp("baked"), pool, BAKED, export={"routes": ["legacy"]})


def trained(project, keep=()):
    """The model with other weights, and its answer."""
    exec((project.folder / "net.py").read_text(), scope := {"__name__": __name__})
    model = scope["build"]()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and name not in keep:
                tensor += 0.3 * torch.rand_like(tensor) - 0.1
        return model.state_dict(), model.eval()(torch.from_numpy(X)).numpy()


def saved(weights, folder):
    torch.save(weights, folder / "new.pt")
    return folder / "new.pt"


def answer(folder, target=None):
    with enginesmith.load(folder, target) as engine:
        return engine({"x": X})["output_0"]


def contents(folder):
    return {name: storage.file_hash(folder / name) for name in storage.files_in(folder)}


def test_a_moved_folder_gives_the_new_weights_answers(net, tmp_path, pool):
    out, (weights, want) = shutil.copytree(net.out, tmp_path / "moved"), trained(net)
    (home := out / "hosts/elsewhere").mkdir(parents=True)
    shutil.copytree(out / "openvino-fp32", home / "openvino-fp32")
    old = Report.read(out / "report.json")
    old.model_copy(update={"files": storage.files_in(home)}).write(home / "report.json")
    (home / "notes.txt").write_text("mine")
    del weights["second.weight"]  # safetensors keeps one name of tied weights
    save_file({f"module.{name}": tensor for name, tensor in weights.items()}, tmp_path / "new.safetensors")
    progress, steps = Progress(), []
    progress.finish = lambda step, *_: steps.append(step)

    report = refit(out, tmp_path / "new.safetensors", progress=progress, pool=pool).report

    assert [target.status for target in report.targets] == [target.status for target in old.targets]
    assert report.signature == old.signature and not any(target.benchmarks for target in report.targets)
    assert "export" not in steps and "onnxruntime-int8: calibrate" in steps
    assert "conv" in report.targets[1].reduction.keep_fp32
    np.testing.assert_allclose(answer(out, "openvino-fp32"), want, atol=1e-4 * np.abs(want).max())
    assert np.linalg.norm(answer(out, "onnxruntime-int8") - want) < 0.1 * np.linalg.norm(want)
    assert np.linalg.norm(answer(net.out) - want) > 0.5 * np.linalg.norm(want)
    assert storage.files_in(out / "hosts") == ["elsewhere/notes.txt"]
    assert "rebuilt: openvino cannot change an engine's weights" in rows.target_notes(report.targets[0])
    if (rtx := report.targets[2]).status == "built":
        assert rtx.refit == "rebuilt" and "NVIDIA" in rtx.refit_reason and rtx.files != old.targets[2].files


def test_the_same_weights_give_the_same_files(net, tmp_path, pool):
    """Down to the names of weights, by which TensorRT refits them."""
    exec((net.folder / "net.py").read_text(), scope := {"__name__": __name__})
    file, targets = saved(scope["build"]().state_dict(), tmp_path), ["targets=[{backend: onnxruntime}]"]
    report = refit(net.out, file, tmp_path / "out", targets, pool=pool).report
    assert report.model_hash == Report.read(net.out / "report.json").model_hash


def test_the_skeleton_holds_no_weight(net):
    notes = Skeleton.read(net.out / "bundle/skeleton.json")
    graph = onnx.load_model_from_string(gzip.decompress((net.out / "bundle/skeleton.onnx.gz").read_bytes())).graph
    assert {"ramp", "tables.shift", "norm.running_var", "wide.parametrizations.weight.original0"} <= {
        *notes.weights.values()
    }
    assert graph.initializer and not any(weight.raw_data for weight in graph.initializer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shift": torch.ones(25)}, r"misshapen: shift \(\[25\], not \[24\]\)"),
        ({"conv.bias": None}, "missing: conv.bias"),
        ({"head.weight": torch.ones(2)}, "unexpected: head.weight"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(net, tmp_path, pool, change, message):
    weights = {name: tensor for name, tensor in (trained(net)[0] | change).items() if tensor is not None}
    before = contents(net.out)
    with pytest.raises(EnginesmithError, match=message):
        refit(net.out, saved(weights, tmp_path), pool=pool)
    assert contents(net.out) == before


def test_a_stale_weight_fails_the_proof(net, tmp_path, pool):
    out = shutil.copytree(net.out, tmp_path / "out")
    notes, path = Skeleton.read(out / "bundle/skeleton.json"), out / "bundle/skeleton.onnx.gz"
    model = onnx.load_model_from_string(gzip.decompress(path.read_bytes()))
    (weight,) = (one for one in model.graph.initializer if one.name.endswith("norm.bias"))
    weight.CopyFrom(onnx.numpy_helper.from_array(np.zeros(4, "float32"), weight.name))  # as it was deployed
    path.write_bytes(gzip.compress(model.SerializeToString()))
    del notes.weights[weight.name]
    notes.write(out / "bundle/skeleton.json")
    before = contents(out)
    with pytest.raises(EnginesmithError, match="does not give PyTorch's answers"):
        refit(out, saved(trained(net)[0], tmp_path), pool=pool)
    assert contents(out) == before


def test_the_legacy_route_twice_over_and_into_another_folder(baked, tmp_path, pool):
    before, (weights, want) = contents(baked.out), trained(baked, keep=("cap", "gain"))
    file = saved({"model": weights, "ema": weights | {"norm.bias": weights["norm.bias"] + 1}}, tmp_path)
    done = refit(baked.out, file, tmp_path / "new", ["model.checkpoint_key=model"], pool=pool)
    assert done.exit_status == 0 and done.report.route == "legacy" and contents(baked.out) == before
    np.testing.assert_allclose(answer(tmp_path / "new"), want, atol=1e-5)
    refit(tmp_path / "new", file, overrides=["model.checkpoint_key=ema"], pool=pool)
    np.testing.assert_allclose(answer(tmp_path / "new"), want + 1, atol=1e-5)


def test_values_that_the_export_made_constants_are_refused(baked, tmp_path, pool):
    with pytest.raises(EnginesmithError, match=rf"{baked.line('# read')}: .* Deploy"):  # no sample reaches the cap
        refit(baked.out, saved(trained(baked, keep=["gain"])[0], tmp_path), pool=pool)
    with pytest.raises(EnginesmithError, match=r"does not give PyTorch's answers.* Deploy"):
        refit(baked.out, saved(trained(baked, keep=["cap"])[0], tmp_path), pool=pool)


def edited(out, folder, model):
    bundle = json.loads((shutil.copytree(out, folder) / "bundle/bundle.json").read_text())
    bundle["config"]["model"] |= model
    (folder / "bundle/bundle.json").write_text(json.dumps(bundle))
    return folder


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ({"source": "/gone/net.onnx"}, [], "from an ONNX file"),
        ({"source": "/gone/net.py:build"}, [], r"model.source: /gone/net.py does not exist\n.*--set"),
        ({"source": "enginesmith.frontend.sources.live:load"}, [], "a module in memory"),
        ({}, ["dims.batch.max=9"], "--set dims: .* deploy"),
    ],
)
def test_what_it_cannot_do(baked, tmp_path, model, overrides, message):
    with pytest.raises(ConfigError, match=message):
        enginesmith.refit(edited(baked.out, tmp_path / "out", model), saved({}, tmp_path), overrides=overrides)


def test_secrets_that_were_kept_out_of_the_config_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "made-up-for-this-test")
    stored = {"args": {"token": "${HUB_TOKEN}", "texts": ["${HOME}"]}}
    assert _with_secrets(stored) == {"args": {"token": "made-up-for-this-test", "texts": ["${HOME}"]}}


def test_wrong_calls_and_a_folder_of_an_earlier_release(baked, project, cli):
    with pytest.raises(ConfigError, match="holds no report"):
        enginesmith.refit(project.folder, file := saved({}, project.folder))
    with pytest.raises(ConfigError, match=r"absent\.pt is not a file"):
        enginesmith.refit(baked.out, "absent.pt")
    unpack(ONE_NIGHT, project.folder)
    old = edited(project.folder / "store/nights/1/net", project.out, {"source": "net.py:build"})
    done = cli("refit", old, file)
    assert done.returncode == 1 and "earlier release" in done.stderr
