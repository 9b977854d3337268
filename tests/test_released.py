"""What earlier releases stored still opens. Each archive holds configs, a plan and what was made from them."""

import json
import sqlite3
import tarfile
from pathlib import Path

import enginesmith
import numpy as np
import pytest
from enginesmith.core import host, storage
from enginesmith.core.records import Report
from enginesmith.frontend.wrapping.pictures import picture
from enginesmith.nightly.history import History
from enginesmith.report.serving import Manifest
from enginesmith.stages.output import StoredBundle
from onnx.reference import ReferenceEvaluator

from tests.conftest import Project
from tests.stages.test_output_folder import factor_of
from tests.wrap.detector import by_hand

RELEASED = Path(__file__).with_name("released")
ONE_NIGHT, EVERY_KIND = RELEASED / "format-1.tar.gz", RELEASED / "format-1-every-kind.tar.gz"
ON_CPU = [f"{backend}-{precision}" for backend in ("onnxruntime", "openvino") for precision in ("fp32", "fp16", "int8")]


def unpack(archive, folder, part=".", without=None):
    with tarfile.open(archive) as stored:
        members = [m for m in stored if Path(m.name).is_relative_to(part) and without not in Path(m.name).parts]
        stored.extractall(folder, members, filter="data")


def test_a_store_of_an_earlier_release_opens_and_goes_on(project, cli):
    unpack(ONE_NIGHT, project.folder)
    out = "store/nights/1/net"
    assert factor_of(project.folder / out) == factor_of(project.folder / "store/latest/net/onnxruntime-fp32") == 2
    assert "amd-epyc" in cli("bench", out, "--compare").stdout
    for command in (["bench", out], ["explain", out], ["package", out], ["deploy", "net.yaml", "--out", out]):
        assert (done := cli(*command)).returncode == 0, done.stdout + done.stderr
    assert cli("nightly", "plan.yaml").returncode == 0
    assert cli("history", "plan.yaml", "--compare", 1, 2).stdout.count(" promoted ") == 3  # with the column's title


@pytest.fixture
def old(project):
    unpack(EVERY_KIND, project.folder)
    return project.folder


def leaves(value, path=()):
    if not isinstance(value, dict | list) or not value:
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, item in items for place, leaf in leaves(item, (*path, key)).items()}


def assert_whole(text, record):
    stored, read = leaves(json.loads(text)), leaves(record.model_dump(mode="json"))
    assert {place: read.get(place, "lost") for place in stored} == stored


def assert_right(engine, old):
    x = {"x": np.load(old / "evaluation.npz")["x"][:4]}
    (want,) = ReferenceEvaluator(str(old / "net.onnx")).run(None, x)
    error = np.abs(engine(x)["y"] - want).max() / np.abs(want).max()
    assert error < {"fp32": 1e-5, "fp16": 5e-3, "int8": 5e-2}[engine.precision]


def test_every_stored_field_survives_reading(old):
    for name, kind, count in (
        ("report.json", Report, 6),
        ("bundle.json", StoredBundle, 3),
        ("manifest.json", Manifest, 2),
    ):
        paths = [old / file for file in storage.files_in(old) if file.endswith(name) and "latest" not in file]
        assert len(paths) == count
        for path in paths:
            assert_whole(path.read_text(), kind.read(path))
    rows = sqlite3.connect(old / "store/history.sqlite").execute("SELECT record FROM results ORDER BY rowid").fetchall()
    assert len(rows) == 4
    for (text,), result in zip(rows, History(old / "store").results(), strict=True):
        assert_whole(text, result)


def test_every_stored_engine_loads_or_is_refused_with_its_cause(old):
    for name in (None, *ON_CPU):
        assert_right(enginesmith.load(old / "out", name), old)
    for name in ("onnxruntime-fp32", "openvino-fp16"):
        assert_right(enginesmith.load(old / "store/latest/small" / name), old)
    with pytest.raises(enginesmith.ConfigError, match="verified for 1 to 4"):
        enginesmith.load(old / "out", "openvino-fp16")({"x": np.ones((5, 16))})
    for name in ("tensorrt-rtx-fp16", "tensorrt-fp16"):
        with pytest.raises(enginesmith.EnginesmithError, match="enginesmith bench"):
            enginesmith.load(old / "out", name)


def test_a_stored_folder_is_benched_explained_and_packaged(old, cli):
    (home,) = (old / "out/hosts").iterdir()
    home.rename(home := home.with_name("elsewhere"))
    assert cli("bench", "out", "--compare").stdout.count("elsewhere") >= len(ON_CPU)
    done = cli("bench", "out", "--device", "cuda:9", "--batch", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    (added,) = set(old.glob("out/hosts/*")) - {home}
    targets = json.loads((added / "report.json").read_text())["targets"]
    assert [target["status"] for target in targets] == ["verified"] * 6 + ["built", "skipped"]
    assert all(target["accuracy"]["engine"] == 1 and target["benchmarks"] for target in targets[:6])
    for name in ("openvino-int8", "tensorrt-rtx-fp16"):
        assert "stays with the exported graph" in cli("explain", "out", "--target", name).stdout

    for server in ("triton", "ovms"):
        before = {name: (old / server / "net" / name).read_bytes() for name in storage.files_in(old / server / "net")}
        assert cli("package", "store/nights/2/small", "--server", server, "--out", server).returncode == 0
        assert before and all((old / server / "net" / name).read_bytes() == was for name, was in before.items())
        assert (old / server / "small/manifest.json").is_file()
    listed = json.loads((old / "ovms/config.json").read_text())["model_config_list"]
    assert [entry["config"]["name"] for entry in listed] == ["net", "small"]


def test_a_third_night_is_raced_against_the_stored_engines(old, cli):
    cpu = host.cpu()
    here = f"{cpu['name']}, {cpu['cores']} cores, {' '.join(cpu['features'])}"
    with sqlite3.connect(old / "store/history.sqlite") as history:  # gates hold only on the same hardware
        history.execute("UPDATE results SET hardware = ?1, record = json_set(record, '$.hardware', ?1)", (here,))
    done = cli("nightly", "plan.yaml")
    assert done.returncode == 0 and "not applied" not in done.stderr, done.stdout + done.stderr
    assert [(r.outcome, r.baseline, r.slowdown is None) for r in History(old / "store").results(3)] == [
        ("promoted", False, False)
    ] * 2
    assert cli("history", "plan.yaml").stdout.count(" promoted ") == 7  # with the column's title
    assert_right(enginesmith.load(old / "store/latest/small/openvino-fp16"), old)


def test_a_folder_of_format_2_opens_whole_and_takes_new_weights(project, cli):
    import torch

    unpack(RELEASED / "format-2.tar.gz", project.folder)
    for path, kind in ((project.out / "report.json", Report), (project.out / "bundle/bundle.json", StoredBundle)):
        assert_whole(path.read_text(), kind.read(path))
    assert Report.read(project.out / "report.json").format == 2
    x = np.random.default_rng(0).uniform(-1, 1, (2, 32)).astype(np.float32)
    (want,) = project.eager({"input": x})
    np.testing.assert_allclose(enginesmith.load(project.out)({"x": x})["output_0"], want, atol=1e-5)

    weights = {
        "0.weight": torch.eye(32),
        "0.bias": torch.zeros(32),
        "2.weight": torch.eye(4, 32),
        "2.bias": torch.ones(4),
    }
    torch.save(weights, project.folder / "new.pth")
    done = cli("refit", "out", "new.pth", "--set", "model.source=net.py:build")
    assert done.returncode == 0, done.stdout + done.stderr
    np.testing.assert_allclose(enginesmith.load(project.out)({"x": x})["output_0"], x[:, :4].clip(0) + 1, atol=1e-5)


def _finds_boxes(project, engine):
    got = engine({"image": (frame := picture(50, 21, 30))[None]})
    for name, want in zip(("boxes", "scores", "labels"), by_hand(project, frame)):
        assert got["count"] == len(want) > 0
        np.testing.assert_allclose(got[name][0, : len(want)], want, atol=1e-3)


def _carries_state(project, engine):
    h = total = np.zeros((2, 16), np.float32)
    with engine.session() as session:
        for x in np.random.default_rng(0).uniform(-1, 1, (5, 2, 6)).astype(np.float32):
            h, total, y = project.eager({"x": x, "h": h, "total": total})
            np.testing.assert_allclose(session({"x": x})["y"], y, atol=1e-5)


def _takes_noise(project, engine):
    noise = np.linspace(-2, 2, 30, dtype=np.float32)
    got = engine({"x": np.ones((2, 6), np.float32), "noise": noise})["output_0"]
    np.testing.assert_allclose(got.ravel(), 1 + 2 * noise[:12], atol=1e-5)


def _writes_text(project, engine):
    import torch
    import transformers

    ids, model = np.array([[5, 6, 7]]), transformers.AutoModelForCausalLM.from_pretrained(project.folder / "model")
    want = model.generate(torch.from_numpy(ids), max_new_tokens=5).numpy()[:, 3:]
    np.testing.assert_array_equal(engine.generate({"input_ids": ids}, max_new_tokens=5), want)


KINDS = {"detector": _finds_boxes, "stream": _carries_state, "noise": _takes_noise, "text": _writes_text}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_folder_of_format_2_opens_whole_and_answers(project, cli, kind):
    unpack(RELEASED / "format-2-every-kind.tar.gz", project.folder, kind)
    old = Project(project.folder / kind, project.pool)
    for path, record in ((old.out / "report.json", Report), (old.out / "bundle/bundle.json", StoredBundle)):
        assert_whole(path.read_text(), record.read(path))
    with enginesmith.load(old.out) as engine:
        KINDS[kind](old, engine)
    assert (done := cli("bench", old.out, "--batch", 1, "--seconds", 0.01)).returncode == 0, done.stdout + done.stderr
