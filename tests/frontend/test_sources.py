"""Each kind of model source, checkpoints, and `init`."""

import argparse

import enginesmith
import numpy as np
import onnx
import pytest
import torch
from enginesmith.config.schema import Model
from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.sources import checkpoints
from safetensors.torch import save_file
from torch import nn

from tests.conftest import CPU_AND_RTX

FOUND = {"inputs": None, "dims": {"batch": {"min": 1, "max": 2}}}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()


def prefixed(prefix, seed=1):
    return {prefix + key: value for key, value in network(seed).state_dict().items()}


def loaded(tmp_path, content, name="w.pth", **options):
    (save_file if name.endswith("safetensors") else torch.save)(content, tmp_path / name)
    checkpoints.load_into(module := network(), tmp_path / name, Model(source="timm:x", **options))
    return module[0].weight


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (prefixed(""), {"name": "w.safetensors"}),
        (prefixed("module."), {}),
        (
            {
                "epoch": 3,
                "args": argparse.Namespace(lr=1),
                "net": prefixed("module._orig_mod."),
                "optimizer": {"state": {"m": torch.ones(1)}},
            },
            {},
        ),
        ({"state_dict": prefixed("model."), "pytorch-lightning_version": "2.5"}, {}),
        ({"model": prefixed("", 2), "ema": prefixed("")}, {"checkpoint_key": "ema"}),
        ({"state_dict": prefixed("model.", 2) | prefixed("ema.")}, {"checkpoint_key": "ema"}),
        (prefixed("") | {"fds.mean": torch.ones(1)}, {"checkpoint_ignore": "fds.*"}),
        (network(1), {"trust_checkpoint": True}),
    ],
)
def test_checkpoints_load(tmp_path, content, options):
    assert torch.equal(loaded(tmp_path, content, **options), network(1)[0].weight)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"model": prefixed(""), "ema": prefixed("")}, {}, "several sets of weights: model, ema"),
        ({"state_dict": prefixed("model.") | prefixed("ema.")}, {}, "several sets"),
        ({"model": prefixed(""), "ema": prefixed("")}, {"checkpoint_key": "emma"}, "did you mean 'ema'"),
        (
            {"0.weight": torch.ones(4, 7), "extra": torch.ones(1)},
            {},
            r"(?s)missing: 0.bias.*unexpected: extra.*misshapen: 0.weight \(\[4, 7\], not \[4, 6\]\)",
        ),
        (network(1), {}, "trust_checkpoint"),
        (
            {"model": prefixed(""), "ema": dict(network().named_parameters()) | {"3.weight": torch.ones(2, 2)}},
            {"checkpoint_key": "ema"},
            "unexpected: 3.weight",
        ),
    ],
)
def test_checkpoints_are_refused(tmp_path, content, options, message):
    with pytest.raises(EnginesmithError, match=message):
        loaded(tmp_path, content, **options)


def test_a_package_factory_with_a_namespace_a_checkpoint_and_a_method(project):
    project.write("repo/models/__init__.py", "")
    project.write("repo/models/net.py", """
        from torch import nn

        class Net(nn.Sequential):
            def __init__(self, opt):
                super().__init__(nn.Linear(6, opt.width), nn.BatchNorm1d(opt.width), nn.Linear(opt.width, 2))
            def forward_features(self, x):
                return self[0](x)
    """)  # fmt: skip
    torch.save(prefixed("module."), project.folder / "w.pth")
    model = {
        "source": "models.net:Net",
        "python_path": ["repo"],
        "args": {"width": 4},
        "checkpoint": "w.pth",
        "method": "forward_features",
    }
    assert project.deploy(model=model).status == "passed"
    x = torch.ones(3, 6)
    np.testing.assert_allclose(
        enginesmith.load(project.out)({"x": x.numpy()})["output_0"], network(1)[0](x).detach(), atol=1e-6
    )


@pytest.mark.parametrize("kind", ["pt2", "script", "onnx"])
def test_saved_programs(project, kind):
    module, x = network(), torch.rand(3, 6)
    keys = {"inputs": None, "dims": None}
    if kind == "pt2":
        program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=5)},))
        torch.export.save(program, path := project.folder / "net.pt2")
    elif kind == "script":
        torch.jit.script(module).save(path := project.folder / "net.pt")
        keys = {"inputs": {"input": {"shape": ["batch", 6]}}}
    else:
        torch.onnx.export(
            module,
            (x,),
            path := project.folder / "net.onnx",
            dynamo=False,
            opset_version=11,
            input_names=["input"],
            dynamic_axes={"input": {0: "n"}},
        )
    report = project.deploy(CPU_AND_RTX, model={"source": path.name}, **keys)
    assert report.status == "passed", report.reason
    (got,) = enginesmith.load(project.out, "openvino-fp32")({"input": x.numpy()}).values()
    np.testing.assert_allclose(got, module(x).detach(), atol=1e-6)


def test_an_invalid_file_from_an_old_exporter_is_mended(project):
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> g (float[batch,6] x) => '
        "(float[batch,1] y) { y = ReduceMax<axes=[1]>(x) }"
    )
    onnx.save(proto, project.folder / "old.onnx")
    report = project.deploy(CPU_AND_RTX, model={"source": "old.onnx"})
    assert report.status == "passed" and "axes" in report.repairs[0].detail
    assert enginesmith.load(project.out)({"x": np.arange(6.0)[None]})["y"].tolist() == [[5]]


def test_torchvision_with_its_inputs_found(project):
    report = project.deploy(model={"source": "torchvision:squeezenet1_1", "pretrained": False}, **FOUND)
    assert (report.status, report.stand_ins, report.inputs[0].shape) == ("passed", [], ["batch", 3, 224, 224])


@pytest.mark.parametrize(
    ("kind", "settings", "names"),
    [
        ("BertForSequenceClassification", {"vocab_size": 50}, ["input_ids", "attention_mask", "token_type_ids"]),
        ("ViTForImageClassification", {"image_size": 32}, ["pixel_values"]),
        (
            "Wav2Vec2ForCTC",
            {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
            ["input_values"],
        ),
    ],
)
def test_hugging_face_text_vision_and_audio(project, kind, settings, names):
    import transformers

    architecture = getattr(transformers, kind)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    architecture(architecture.config_class(**sizes, **settings)).save_pretrained(project.folder / "hub")
    report = project.deploy(model={"source": "hf:hub"}, **FOUND)
    assert report.status == "passed", report.reason
    assert [spec.name for spec in report.inputs] == names and report.outputs[0].name == "logits"


def test_missing_weights_stop_the_run_or_mark_it_as_a_stand_in(project, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(project.folder / "empty"))
    keys = {"model": {"source": "timm:test_vit.r160_in1k"}, **FOUND}
    assert "stand_ins: true" in project.deploy(**keys).reason
    report = project.deploy(**keys, stand_ins=True)
    assert (report.status, report.stand_ins, report.targets[0].stand_ins) == ("passed", ["weights"], ["weights"])
    with pytest.raises(EnginesmithError, match="allow_stand_ins"):
        enginesmith.load(project.out)
    assert enginesmith.load(project.out, allow_stand_ins=True).name == "onnxruntime-fp32"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": {"source": "timm:resnet1"}}, "did you mean 'resnet1"),
        ({"model": {"source": "net.py:biuld"}}, "did you mean 'build'"),
        ({"inputs": {"image": {"shape": ["batch", 6]}}}, "did you mean 'images'"),
    ],
)
def test_names_that_only_the_model_can_check_still_exit_2(project, keys, message):
    project.model("class Model(nn.Module):\n    def forward(self, images):\n        return -images")
    assert message in project.deploy(**keys).reason and project.result.exit_status == 2


def test_init_writes_a_config_that_deploys_or_says_what_to_fill_in(project, cli):
    from enginesmith.cli.init import render
    from enginesmith.frontend.description import Description

    project.model("def Model():\n    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 3))")
    assert cli("init", "net.py:build").returncode == 0
    assert cli("init", "net.py:build").returncode == 2
    report = enginesmith.deploy(project.folder / "net.yaml", project.out, overrides=["benchmark=false"])
    assert report.inputs[0].shape == ["batch", 1, 28, 28] and report.targets[0].status == "verified"
    assert render("net.py:build", Description(unknown_inputs=["ids", "mask"]))[1] == [
        "inputs.ids.shape",
        "inputs.mask.shape",
    ]


def test_until_deploys_the_part_before_a_step_that_cannot_be(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(6, 2)
            def forward(self, x):
                return sorted(self.head(x * 2).tolist())
    """)
    report = project.deploy(model={"source": "net.py:build", "until": "head"})
    assert report.status == "passed" and report.outputs[0].shape == ["batch", 2]


def parameters(seed=1):
    return {name: value.detach() for name, value in network(seed).named_parameters()}


def averaged_module():
    return torch.optim.swa_utils.AveragedModel(network(1)).state_dict()


@pytest.mark.parametrize(
    ("extra", "beside", "key"),
    [
        ({"callbacks": {"EMA{'decay': 0.9}": {"ema_state_dict": prefixed("")}}}, {}, "ema_state_dict"),
        ({"callbacks": {"StochasticWeightAveraging": {"average_model_state": prefixed("model.")}}}, {}, "callbacks"),
        ({"callbacks": {"swa": averaged_module()}}, {}, "swa"),
        ({"ema": {"decay": torch.ones(()), "shadow_params": list(parameters().values())}}, {}, "ema"),
        ({"optimizer_states": [{"ema": tuple(prefixed("").values())}]}, {}, "optimizer_states.0.ema"),
        (
            {"optimizer": {"state": {at: {"swa_buffer": x} for at, x in enumerate(parameters().values())}}},
            {},
            "swa_buffer",
        ),
        ({}, {f"ema.{name}": x for name, x in averaged_module().items()}, "ema"),
        ({}, {f"ema_{name.replace('.', '_')}": x for name, x in prefixed("").items()}, "ema"),
        ({}, {f"model_ema.{name.replace('.', '')}": x for name, x in parameters().items()}, "model_ema"),
        ({}, {f"ema.shadow_params.{at}": x for at, x in enumerate(parameters().values())}, "ema"),
        ({}, {f"{name}_ema": x for name, x in parameters().items()}, "ema"),
    ],
)
def test_averaged_weights_are_named_and_can_be_chosen(tmp_path, extra, beside, key):
    plain = prefixed("", 2) | {"1.running_mean": torch.zeros(4)}
    torch.save({"state_dict": plain | beside} | extra, path := tmp_path / "last.ckpt")
    (warning,) = checkpoints.load_into(module := network(), path, Model(source="timm:x"))
    assert "averaged" in warning and key in warning and torch.equal(module[0].weight, network(2)[0].weight)
    (module := network())[1].running_mean.fill_(7)
    checkpoints.load_into(module, path, Model(source="timm:x", checkpoint_key=key))
    torch.testing.assert_close(module.state_dict(), network(1).state_dict())
    assert checkpoints.load_into(module, path, Model(source="timm:x", checkpoint_key="state_dict")) == []


def test_an_optimisers_state_is_no_average_and_a_partial_average_is_named(tmp_path):
    optimiser = torch.optim.Adam((module := network()).parameters())
    module(torch.rand(3, 6)).sum().backward()
    optimiser.step()
    content = {"model": module.state_dict(), "optimizer": optimiser.state_dict()}
    torch.save(content, path := tmp_path / "last.ckpt")
    assert checkpoints.load_into(network(), path, Model(source="timm:x")) == []
    torch.save(content | {"ema": list(parameters().values())[:2]}, path)
    assert "not used: ema." in checkpoints.load_into(network(), path, Model(source="timm:x"))[0]


def test_a_hub_failure_is_told_in_a_whole_sentence():
    from enginesmith.frontend.sources.base import hub_cause

    error = OSError("The file is damaged. " + "More advice. " * 50)
    assert hub_cause(error) == "OSError: The file is damaged"
    error.__cause__ = ConnectionRefusedError()
    assert hub_cause(error).startswith("the hub cannot be reached")


LOOKUPS = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.kinds = nn.Embedding(50, 4), nn.Parameter(torch.rand(7, 4))
        def forward(self, ids, kind, shifted, count, mask):
            found = self.words(ids.long().t()).sum(0) + self.kinds[kind[:, 0]] + self.words(shifted).sum(1)
            return found + self.kinds[shifted + 1].sum(1) + (count * mask).sum(1, keepdim=True)
"""


@pytest.mark.parametrize("kind", ["factory", "onnx"])
def test_integer_inputs_take_the_range_of_their_table_or_are_warned_of(project, kind):
    import runpy

    from enginesmith.config.reading import read_config
    from enginesmith.frontend.description import describe
    from enginesmith.frontend.export.from_onnx import OnnxSubject
    from enginesmith.frontend.sources.subject import Subject

    module, names = runpy.run_path(project.model(LOOKUPS))["build"](), ["ids", "kind", "shifted", "count", "mask"]
    inputs = {name: {"shape": [2, 3], "dtype": "int32"} for name in names}
    if kind == "onnx":
        examples = tuple(torch.zeros(2, 3, dtype=torch.int32) for _ in names)
        torch.onnx.export(module, examples, project.folder / "net.onnx", dynamo=False, input_names=names)
        config = read_config(project.config(model={"source": "net.onnx"}, inputs=None, dims=None))
        assert describe(config).inputs["ids"]["range"] == [0, 49]
        subject = OnnxSubject(config)
    else:
        subject = Subject(read_config(project.config(inputs=inputs, dims=None)))
    assert [spec.range for spec in subject.signature.inputs] == [(0, 49), (0, 6), None, None, None]
    assert [warning.split("'")[1] for warning in subject.source.warnings] == ["shifted", "count"]


def test_init_finds_the_range_of_token_ids(project):
    from enginesmith.config.reading import read_config
    from enginesmith.frontend.description import describe

    project.model("def Model():\n    return nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 2))")
    found = describe(read_config(project.config()))
    assert found.inputs == {"input": {"shape": ["batch", 16], "dtype": "int64", "range": [0, 49]}}
