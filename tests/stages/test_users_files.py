"""Users' files and names: which the cache watches, and which a run must leave as they are."""

import errno
import json
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

import enginesmith
import numpy as np
import onnx
import pytest
from enginesmith.core import storage
from enginesmith.core.errors import brief
from enginesmith.core.records import Finding, Report
from enginesmith.report import page

from tests.stages.test_output_folder import factor_of, save_scaler, snapshot

READER = """
    import shutil, sqlite3, tempfile
    import numpy as np
    from enginesmith.rewrites import rewrite

    {}

    @rewrite("Col2Im")
    def rule(g, node):
        return None
"""


def test_an_onnx_source_is_exported_again_for_its_weights_and_not_for_its_neighbours(project):
    def save(factor):
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["" : 20]> g (float[batch,6] x) => (float[batch,6] y) { y = Mul(x, k) }'
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(6, factor, np.float32), "k"))
        (project.folder / "k.bin").unlink(missing_ok=True)
        onnx.save(model, project.folder / "net.onnx", save_as_external_data=True, location="k.bin", size_threshold=0)

    save(2)
    project.deploy(model={"source": "net.onnx"})
    project.write("notes.txt", "")
    project.deploy(model={"source": "net.onnx"})
    assert not project.rebuilt()
    save(3)
    project.deploy(model={"source": "net.onnx"})
    assert project.steps["export"] == "k.bin changed" and factor_of(project.out) == 3


@pytest.fixture
def shared_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_a_file_is_watched_wherever_it_is_and_however_it_is_opened(project, shared_memory):
    beside_cache = Path(f"{storage.cache_root()}-of-mine")
    readers = {
        shared_memory / "plain": "open({!r}).read()",
        beside_cache: "open({!r}.encode()).read()",
        project.folder / "mapped": "np.memmap({!r})",
        project.folder / "copied": "shutil.copyfile({!r}, tempfile.mkstemp()[1])",
        project.folder / "database": "sqlite3.connect({!r})",
    }
    project.write("mine.py", READER.format("; ".join(code.format(str(path)) for path, code in readers.items())))
    keys = save_scaler(project, 2.0) | {"rewrites": ["mine.py:rule"]}
    for path in readers:
        path.write_text("1")
    assert project.deploy(**keys).status == "passed"
    for path in readers:
        path.write_text("2")
        project.deploy(**keys)
        assert project.steps["onnxruntime-fp32: rewrite"] == f"{path.name} changed"
    project.deploy(**keys)
    assert not project.rebuilt()


def test_users_hidden_files_and_reports_stay(project):
    for name in (".staging/notes.txt", ".ready/report.json", "failed/report.json"):
        project.write(f"out/{name}", '{"name": "mine"}')
    before = snapshot(project.out)
    project.deploy(**save_scaler(project, 2.0))
    assert factor_of(project.out) == 2 and snapshot(project.out).items() >= before.items()
    shutil.rmtree(project.out / ".ready")
    marker = project.write("out/.ready", "")
    project.deploy(**save_scaler(project, 3.0))
    assert factor_of(project.out) == 3 and marker.is_file()


@pytest.mark.parametrize("name", ["report.json", "bundle"])
def test_a_users_file_in_the_way_is_refused(project, name):
    project.write(f"out/{name}", '{"name": "mine"}')
    with pytest.raises(enginesmith.ConfigError, match=f"out/{name} .*another --out"):
        project.deploy(**save_scaler(project, 2.0))
    assert storage.files_in(project.out) == [name]


def test_a_change_that_the_first_release_left_unfinished_is_finished(project):
    project.deploy(**save_scaler(project, 3.0))
    newer = project.out.rename(project.folder / "newer")
    project.deploy(**save_scaler(project, 2.0))
    outdated = project.write("out/old/model.onnx", "")
    newer.rename(project.out / ".ready")
    project.write("out/.ready/.removals.json", '["old/model.onnx"]')
    assert factor_of(project.out) == 3 and not outdated.exists() and not (project.out / ".ready").exists()


def test_hiding_secrets_changes_no_name_that_an_engine_needs(project, cli, monkeypatch):
    names = ["pixel_values", "last_hidden", "batch_size", "my-target", "my-model", "verified", "onnxruntime"]
    for index, name in enumerate([*names, "s3cr3t-value-123"]):
        monkeypatch.setenv(f"KEY_{index}", name)
    text = (
        "g (float[batch_size,6] pixel_values) => (float[batch_size,6] last_hidden) { last_hidden = Neg(pixel_values) }"
    )
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}'), project.folder / "net.onnx")
    project.deploy(
        name="my-model",
        model={"source": "net.onnx", "checkpoint_key": "${KEY_7}"},
        inputs=None,
        dims={"batch_size": {"min": 1, "max": 4}},
        targets=[{"name": "my-target", "backend": "onnxruntime"}],
        accuracy={"max_error": {"last_hidden": 0.005}},
    )
    assert (enginesmith.load(project.out, "my-target")({"pixel_values": np.ones((4, 6))})["last_hidden"] == -1).all()
    assert cli("bench", "out", "--seconds", 0.01).returncode == cli("package", "out").returncode == 0
    (benched,) = project.out.glob("hosts/*/report.json")
    assert json.loads(benched.read_text())["targets"][0]["parity"]["outputs"]["last_hidden"]["limit"] == 0.005
    assert 'name: "pixel_values"' in (project.folder / "models/my-model/config.pbtxt").read_text()
    written = b"".join((project.out / name).read_bytes() for name in storage.files_in(project.out))
    assert b"s3cr3t" not in written and b"${KEY_7}" in written


def test_a_full_disk_is_named(project, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # as a failed write does, with no file's name

    usage, cache = shutil.disk_usage, str(storage.cache_root())
    config = project.config(**save_scaler(project, 2.0))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=0 if path == cache else 1 << 40))
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(enginesmith.EnginesmithError, match=f"^{cache}: No space left.*ENGINESMITH_CACHE"):
        enginesmith.deploy(config, project.out)
    assert brief(OSError(errno.EDQUOT, "Over quota", "from", None, "to")).startswith("to: Over quota")


def test_people_see_an_installed_packages_line_by_its_short_name():
    source = f"{sysconfig.get_path('purelib')}/timm/models/volo.py:114"
    finding = Finding(backend="tensorrt", op="Col2Im", node="n", source=source, reason="r", resolution="rewritten")
    assert str(finding) == "Col2Im at timm/models/volo.py:114: r" and finding.source == source
    assert "<code>timm/models/volo.py:114</code>" in page.render(Report(name="volo", findings=[finding]))
    assert " at /home/me/net.py:3:" in str(finding.model_copy(update={"source": "/home/me/net.py:3"}))
