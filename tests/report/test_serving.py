"""Packages. No server can be had, so Triton's schema reads each config, and real runtimes get a back end's calls."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from enginesmith import EnginesmithError, backends
from enginesmith.config.targets import Target
from enginesmith.core import storage
from enginesmith.core.records import Signature, TargetReport
from enginesmith.report import serving
from google.protobuf import text_format

from tests.cuda.test_runner import StandIn, parse
from tests.runtime.conftest import folder  # noqa: F401

SCHEMA = Path(sys.prefix, "tools/tritonclient/grpc/model_config_pb2.py")
DIMS = {"n": {"min": 1, "opt": [1, 8], "max": 8}}


@pytest.fixture(scope="module")
def parsed():
    if not SCHEMA.exists():
        pytest.skip("needs tritonclient, which `make test` puts in .venv/tools")
    # By its path: the package's pins clash with ours, and this one file needs only protobuf.
    schema = runpy.run_path(str(SCHEMA))["ModelConfig"]
    return lambda text: text_format.Parse(text, schema())


def record(backend, **fields):
    defaults = {"name": "t", "precision": "fp32", "status": "verified", "device": backends.named(backend).devices[0]}
    return TargetReport(backend=backend, **defaults | fields)


def spec(name, dtype, *shape):
    return {"name": name, "dtype": dtype, "shape": shape}


def parameters(config):
    return {key: value.string_value for key, value in config.parameters.items()}


PLAIN = Signature(inputs=[spec("x", "float32", "n", 3)], outputs=[spec("y", "float32", "n", 3)], dims=DIMS)


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_odd_names_and_inputs_of_one_axis(parsed, backend):
    specs = [spec(odd := 'a "b"\n}é', "int64", "batch"), spec("x", "float16", "batch", "n", 3)]
    signature = Signature(
        inputs=specs, outputs=[spec("y", "bool", "batch", "n", 3)], dims=DIMS | {"batch": {"min": 1, "max": 4}}
    )
    config = parsed(serving.triton_config("net", record(backend), signature))
    assert [(port.name, list(port.dims)) for port in config.input] == [(odd, [1]), ("x", [-1, 3])]
    assert config.max_batch_size == 4 and config.input[0].HasField("reshape") and config.platform


def test_openvino_on_triton_takes_every_batch_and_says_what_it_cannot_set(folder, parsed, tmp_path):  # noqa: F811
    import openvino

    manifest = serving.package(folder.path, tmp_path / "models", "triton", "openvino-fp32")
    config = parsed((tmp_path / "models/net/config.pbtxt").read_text())
    model = openvino.Core().read_model(tmp_path / "models/net/1/model.xml")
    if config.max_batch_size:  # as the back end does
        model.reshape([config.max_batch_size, *config.input[0].dims])
    served = openvino.compile_model(model, parameters(config)["TARGET_DEVICE"])
    assert [served(np.ones((batch, 16), np.float32))["y"].shape for batch in (1, 3)] == [(1, 4), (3, 4)]
    assert list(config.input[0].dims) == [-1, 16] and not config.HasField("dynamic_batching")
    assert "verified in f32, and Triton cannot ask OpenVINO for that" in manifest.notes[0]


@pytest.mark.parametrize(
    ("device", "verified", "wanted"),
    [
        ("cpu", "bf16", {"TARGET_DEVICE": "CPU", "HINT_BF16": "YES"}),
        ("gpu:1", "f16", {"TARGET_DEVICE": "GPU.1"}),
        ("npu", "f16", {"TARGET_DEVICE": "NPU"}),
    ],
)
def test_openvinos_device_and_type_reach_triton(parsed, device, verified, wanted):
    target = record("openvino", device=device, runtime={"computes_in": verified})
    config = parsed(serving.triton_config("net", target, PLAIN))
    assert parameters(config) == wanted and config.instance_group[0].kind == config.instance_group[0].KIND_CPU


def test_f32_on_an_intel_gpu_is_refused_for_triton_and_set_for_ovms(folder, tmp_path):  # noqa: F811
    folder.edit("openvino-fp32", device="gpu")
    with pytest.raises(EnginesmithError, match="cannot keep an Intel GPU from computing in f16; use --server ovms"):
        serving.package(folder.path, tmp_path / "models", "triton", "openvino-fp32")
    assert not list((tmp_path / "models").iterdir())
    assert not serving.package(folder.path, tmp_path / "models", "ovms", "openvino-fp32").notes
    (entry,) = json.loads((tmp_path / "models/config.json").read_text())["model_config_list"]
    assert entry["config"]["plugin_config"] == {"INFERENCE_PRECISION_HINT": "f32"}


@pytest.mark.parametrize(
    ("options", "tf32", "level"), [({}, "0", 0), ({"tf32": True, "optimization_level": "basic"}, "1", -1)]
)
def test_onnx_runtimes_options_reach_triton(parsed, options, tf32, level):
    config = parsed(serving.triton_config("net", record("onnxruntime", device="cuda", options=options), PLAIN))
    (provider,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (provider.name, dict(provider.parameters)) == ("cuda", {"use_tf32": tf32})
    assert config.optimization.graph.level == level


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_tensors_are_those_of_the_file(parsed, tmp_path, backend):
    """The graph has dropped an input, and its output stays dynamic though the target takes one size."""
    onnx.save(parse("g (float[n,3] x) => (float[n,3] y) { y = Neg(x) }"), graph := tmp_path / "model.onnx")
    with backends.driver(setup := Target(backend=backend)).open_artifact(graph, setup) as runner:
        target = record(backend, runtime=runner.details(), dims={"n": {"min": 8, "max": 8}})
    signature = Signature(inputs=[spec("unread", "int64", "n"), *PLAIN.inputs], outputs=PLAIN.outputs, dims=DIMS)
    config = parsed(serving.triton_config("net", target, signature))
    assert [(port.name, list(port.dims)) for port in (*config.input, *config.output)] == [("x", [8, 3]), ("y", [-1, 3])]


def test_a_plans_own_types_shape_tensors_and_profiles(parsed, monkeypatch):
    text = "g (float[n] x, int64[1] k) => (float[some] y) { y = Tile(x, k) }"
    with StandIn("cuda-bindings", monkeypatch).open(text, opts=(1, 8), streams=2, shape_tensors=["k"]) as runner:
        told = runner.details()
    signature = Signature(
        inputs=[spec("x", "float64", "n"), spec("k", "int64", 1)], outputs=[spec("y", "float64", "some")], dims=DIMS
    )
    for runtime in (told, {}):  # an older report tells nothing, and Triton then finds the shape tensors itself
        config = parsed(written := serving.triton_config("net", record("tensorrt", runtime=runtime), signature))
        assert written.count("TYPE_FP32") == 2 and list(config.instance_group[0].profile) == ["0", "1"]
        assert [port.is_shape_tensor for port in config.input] == [False, bool(runtime)]
    shape_by_row = record("tensorrt", runtime={"shape_tensors": ["x"]})
    assert parsed(serving.triton_config("net", shape_by_row, PLAIN)).max_batch_size == 0


def test_plugins_are_packaged_with_the_flags_that_load_them(folder, tmp_path):  # noqa: F811
    libraries = [tmp_path / name / "libmine.so" for name in ("a", "b")]
    options = {"plugins": list(map(str, libraries)), "version_compatible": True}
    folder.edit("tensorrt-rtx-fp16", backend="tensorrt", status="verified", options=options)
    home = tmp_path / "models/net"
    for library in libraries:
        with pytest.raises(EnginesmithError, match=f"needs the plugin library {library}"):
            serving.package(folder.path, home.parent, "triton", "tensorrt-rtx-fp16")
        library.parent.mkdir()
        library.write_text(library.parent.name)
    serving.package(folder.path, home.parent, "triton", "tensorrt-rtx-fp16")
    manifest = serving.Manifest.read(home / "manifest.json")
    assert [manifest.files[name] for name in manifest.plugins] == list(map(storage.file_hash, libraries))
    compatible, plugins = manifest.server_flags
    assert compatible == "--backend-config=tensorrt,version-compatible=true"
    assert [
        Path(path).read_text() for path in plugins.removeprefix("--backend-config=tensorrt,plugins=").split(";")
    ] == ["a", "b"]


def test_chosen_and_tuned_threads_reach_both_servers(folder, parsed, tmp_path):  # noqa: F811
    import openvino

    assert not parameters(parsed(serving.triton_config("net", record("onnxruntime"), PLAIN)))
    for backend, key in (("onnxruntime", "intra_op_thread_count"), ("openvino", "INFERENCE_NUM_THREADS")):
        config = parsed(serving.triton_config("net", record(backend, options={"threads": 3}), PLAIN))
        assert parameters(config)[key] == "3"
    folder.edit("openvino-fp32", tuning={"options": {"threads": 1}, "cpu": {"model": "another"}})
    serving.package(folder.path, tmp_path / "models", "ovms", "openvino-fp32")
    (entry,) = json.loads((tmp_path / "models/config.json").read_text())["model_config_list"]
    served = openvino.compile_model(tmp_path / "models/net/1/model.xml", "CPU", entry["config"]["plugin_config"])
    assert served.get_property("INFERENCE_NUM_THREADS") == 1


@pytest.mark.parametrize(("after", "label_file"), [(None, serving.CLASSES), ("top_k", "")])
def test_class_names_stay_text_and_label_only_an_output_by_class(parsed, after, label_file):
    names, signature = ['a "b"', "c\n}", "é\\"], Signature.model_validate(dict(PLAIN) | {"steps": {"after": after}})
    config = parsed(serving.triton_config("net", record("onnxruntime"), signature, names))
    assert json.loads(parameters(config)["classes"]) == names and config.output[0].label_filename == label_file
