import re
import subprocess
import sys
from pathlib import Path

import pytest
from enginesmith.config.reading import read_config
from enginesmith.core import host
from enginesmith.core.errors import ConfigError

CONFIGS = sorted(
    set((Path(__file__).parents[2] / "configs").glob("*.yaml")) - {Path(__file__).parents[2] / "configs/nightly.yaml"}
)
HEAD = "model:\n  source: timm:resnet18\n"


@pytest.fixture
def read(tmp_path):
    def from_text(text, *overrides):
        (path := tmp_path / "net.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(path, overrides)

    return from_text


def test_defaults(read):
    config = read(HEAD)
    assert config.name == "net" and config.benchmark and config.accuracy.max_drop == 0.01
    assert [(target.name, target.optional) for target in config.targets] == [
        ("openvino-fp32", False),
        ("tensorrt-fp16", True),
    ]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_shipped_configs_are_valid(path, monkeypatch, tmp_path):
    for name in ("REVCOL_DIR", "MIVOLO_DIR", "MIVOLO_TIMM_DIR", "TEXT_RECOGNITION_DIR", "FASTESTDET_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/coco.names").touch()
    targets = {target.name for target in read_config(path).targets}
    assert "openvino-fp32" in targets and any(name.startswith("tensorrt") for name in targets)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("targts: []", r"net.yaml:3: targts: unknown key; did you mean 'targets'\?"),
        ("targets:\n  - backend: openvino\n    precison: int8", r"net.yaml:5: targets\[0\].precison: .*'precision'"),
        ("targets:\n  - {backend: tensorrrt}", r"net.yaml:4: targets\[0\].backend: .*'tensorrt'"),
        (
            "targets:\n  - backend: tensorrt\n    options:\n      workspac: 1GiB",
            r"net.yaml:6: .*options.workspac: .*'workspace'",
        ),
        ("targets:\n  - {backend: openvino, options: {workspace: 1GiB}}", r"net.yaml:4: .*unknown key"),
        ("targets:\n  - {backend: openvino, device: cuda}", r"net.yaml:4: .*cpu or gpu or npu"),
        ("targets:\n  - {backend: openvino}\n  - {backend: OpenVINO}", r"net.yaml:5: .*second target"),
        ("targets:\n  - {backend: openvino, precision: int8}", r"net.yaml:4: .*data.calibration"),
        ("targets:\n  - {backend: openvino, name: bundle}", r"uses 'bundle' itself"),
        ("name: ../up", r"net.yaml:3: name: .*no path"),
        ("name: a\nname: b", r"net.yaml:4: duplicate key 'name'"),
        ("dims:\n  batch: {min: 4, opt: 2, max: 8}", r"net.yaml:4: dims.batch: needs min <= opt <= max"),
        ("dims:\n  batch: {min: 1, max: many}", r"net.yaml:4: dims.batch.max: must be a valid integer"),
        (
            "inputs:\n  x: {shape: [bach, 3]}\ndims:\n  batch: {min: 1, max: 2}",
            r"net.yaml:4: inputs.x.shape: .*'batch'",
        ),
        ("inputs:\n  x: {shape: [100000, 100000]}", r"net.yaml:4: .*limit of 2 GiB"),
        (
            "dims: {batch: {min: 1, max: 4}}\ntargets:\n  - {backend: openvino, dims: {batch: {min: 1, max: 8}}}",
            r":5: .*only narrow",
        ),
        ("data:\n  calibration: {images: nowhere}", r"net.yaml:4: data.calibration.images: .*does not exist"),
        ("name: ${ENGINESMITH_NOT_SET}", r"net.yaml:3: .*ENGINESMITH_NOT_SET is not set"),
        ("export:\n\topset: 20", r"net.yaml:4: .*tab"),
        ("export:\u00a0{opset: 20}\nname: a", r"net.yaml:3: .*no-break space"),
        ("```", r"net.yaml:3: .*Markdown fence"),
        ("name: " + "[" * 5000, "limit of 32 levels"),
        (
            "a: &a [1, 1, 1, 1, 1, 1, 1, 1]\n"
            + "".join(f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi")),
            "limit of 50000 values",
        ),
        ("#" * (1 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_give_the_line_the_key_and_the_way_out(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(HEAD + text)


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(read):
    clean = HEAD + "accuracy: {max_drop: 0.001}\ntargets:\n  - {backend: openvino, precision: fp16}\n"
    typed = (
        "\ufeffModel:\n  Source: timm:resnet18\n\naccuracy: {max_drop: "
        "1e-3}\ntargets:\n  - {backend: OpenVINO, precision: FP16}\n"
    )
    assert read(typed.replace("\n", "\r\n")) == read(typed.encode("utf-16-le")) == read(clean)


def test_variables_paths_and_overrides(read, monkeypatch, tmp_path):
    monkeypatch.setenv("LARGEST", "16")
    text = HEAD + "  checkpoint: ${WEIGHTS:-w.pth}\nstand_ins: true\ndims:\n  batch:\n    min: 1\n    max: ${LARGEST}\n"
    text += (
        "targets:\n  - {backend: tensorrt-rtx, device: 'cuda:1', options: "
        "{workspace: 4GiB, compute_capabilities: [8.6, sm120]}}\n"
    )
    config = read(text, "targets.0.precision=fp16", "benchmark=false", "dims.batch.opt=[1, 8]")
    (target,) = config.targets
    assert (config.model.checkpoint, config.dims["batch"].max, config.dims["batch"].opt) == (
        tmp_path / "w.pth",
        16,
        [1, 8],
    )
    assert (target.name, target.options.workspace, target.options.compute_capabilities) == (
        "tensorrt-rtx-cuda1-fp16",
        4 << 30,
        ["SM86", "SM120"],
    )
    assert config.benchmark is None
    with pytest.raises(ConfigError, match=r"--set export.opst: .*'opset'"):
        read(HEAD, "export.opst=3")


def test_a_wrong_config_exits_2_before_anything_heavy_is_imported(tmp_path):
    (tmp_path / "bad.yaml").write_text(HEAD + "bencmark: false\n")
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("enginesmith"), "deploy", "bad.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2 and "bad.yaml:3: bencmark: unknown key; did you mean 'benchmark'?" in done.stderr
    assert "pydantic" in imported and not {"torch", "numpy", "onnx"} & imported


def test_a_missing_package_gets_a_command_with_its_tested_range():
    assert re.fullmatch(r"pip install 'transformers<6,>=5[.\d]+' other", host.install_command("transformers", "other"))
