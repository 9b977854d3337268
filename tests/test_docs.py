"""The manual agrees with the code: its references are complete, and its examples run."""

import dataclasses
import inspect
import json
import re
import shlex
import shutil
import typing

import config_reference
import enginesmith
import numpy as np
import onnx
import pytest
import typer
import yaml
from enginesmith import backends
from enginesmith.cli.app import app
from enginesmith.config.reading import Document
from enginesmith.config.schema import Config
from enginesmith.core import records
from enginesmith.core.storage import PACKAGE
from enginesmith.jobs.job import Needs
from enginesmith.nightly.plan import Plan
from pydantic import BaseModel

from tests.manual import DOCS, PAGES, ROOT, blocks, file_name, listings, shell

ARCHITECTURE = DOCS / "architecture.md"
COMMANDS = typer.main.get_command(app).commands
SECTIONS = {
    "Report": "The top level",
    "TargetReport": "A target",
    "Steps": "Steps",
    "Generation": "Generation",
    "Photograph": "A photograph",
    "Parity": "Parity",
    "OutputParity": "One output's parity",
    "TaskAccuracy": "Accuracy",
    "Timing": "A timing",
    "Percentiles": "Statistics",
    "Reduced": "Reduction",
    "Tuning": "Tuning",
    "Trial": "A trial",
    "Finding": "A finding",
    "Repair": "A repair",
    "TensorSpec": "A tensor",
    "Dim": "A size's range",
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def sections(page):
    """The prose and tables under each heading."""
    _, *parts = re.split(r"^#+ (.*)\n", re.sub(r"(?ms)^```.*?^```", "", page.read_text()), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2]))


def listed(text):
    """The names in the first column of a table."""
    return {name for cell in re.findall(r"^\| (.*?) \|", text, re.MULTILINE) for name in re.findall(r"`(\w+)", cell)}


def examples(page):
    return [line for text in blocks(page, "sh") for line in text.splitlines() if line.startswith("enginesmith ")]


def records_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {annotation}.union(*map(records_in, typing.get_type_hints(annotation).values()))
    return set().union(*map(records_in, typing.get_args(annotation)))


def listing(page, start):
    (text,) = (text for _, text in listings(page) if text.startswith(start))
    return text


def test_generated_pages_are_current():
    assert (DOCS / "config.md").read_text() == config_reference.reference()
    assert (DOCS / "config.schema.json").read_text() == config_reference.schema()


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (there := page.parent / file if file else page).exists()
        if anchor:
            assert anchor in {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in sections(there)}


@each_page
def test_configs_are_valid(page, tmp_path):
    for name, text in ((name, text) for _, text in listings(page) if (name := file_name(text))):
        (tmp_path / name).write_text(text)
    (tmp_path / "digits.yaml").touch()
    for settings in map(yaml.safe_load, blocks(page, "yaml")):
        if "configs" in settings:
            assert Document(page.name, tmp_path, settings).validate(Plan).configs
        else:
            settings = {"model": {"source": "timm:resnet18"}, "stand_ins": True} | settings
            assert Document(page.name, tmp_path, settings).validate(Config).targets


@each_page
def test_commands_parse(page):
    for _, name, *arguments in (shlex.split(line, comments=True) for line in examples(page)):
        assert COMMANDS[name].make_context(name, arguments).args == []
    for name, rest in re.findall(r"`enginesmith ([a-z]+)([^`]*)`", page.read_text()):  # in prose, with placeholders
        assert set(re.findall(r"--[\w-]+", rest)) <= flags(COMMANDS[name])


def flags(command):
    return {flag for one in command.params for flag in (*one.opts, *one.secondary_opts) if flag.startswith("--")}


def test_every_command_and_flag_is_described():
    text = (DOCS / "commands.md").read_text() + (DOCS / "benchmarking.md").read_text()
    for name, command in COMMANDS.items():
        assert f"| `enginesmith {name}" in text
        assert flags(command) - {"--trials"} <= set(re.findall(r"--[\w-]+", text))


def test_the_reports_page_has_exactly_the_fields_of_its_records():
    page = sections(DOCS / "report.md")
    fields = {record.__name__: set(record.model_fields) for record in records_in(records.Report)}
    assert {name: listed(page[heading]) for name, heading in SECTIONS.items()} == fields


def test_the_api_page_has_every_public_name_and_parameter():
    page = sections(DOCS / "python-api.md")
    assert set(enginesmith.__all__) <= page.keys() | listed(page["Errors"])
    for name in ("deploy", "refit", "load"):
        parameters = inspect.signature(getattr(enginesmith, name)).parameters.values()
        bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
        assert f"`{name}{bare}`" in page[name] and listed(page[name]) == set(bare.parameters)
    target = records.TargetReport(name="t", backend="b", precision="p", device="cpu", status="verified")
    engine = enginesmith.Engine(backends.Runner(), records.Signature(), target)
    assert listed(page["Engine"]) - {"engine"} == {name for name in dir(engine) if not name.startswith("_")}


def test_the_architecture_has_every_layer_job_and_driver_function():
    page, code = sections(ARCHITECTURE), "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    assert listed(page["Layers"]) == {path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"}
    stages = "".join(path.read_text() for path in PACKAGE.glob("stages/*.py"))
    jobs = set(re.findall(r"^class (\w+)\((?:Job|OfModel|Answering)\[(?!R\])", stages, re.MULTILINE))
    named = set(re.findall(r"`(\w+)`", page["Jobs and their keys"]))
    assert "Build" in jobs and jobs | {field.name for field in dataclasses.fields(Needs)} <= named
    assert listing(ARCHITECTURE, "class Build") in stages
    optional = re.findall(r'getattr\((?:backends\.)?driver[^,]*, "(\w+)"', code)
    called = re.findall(r"backends\.driver\([^()]*\)\.(\w+)\(", code)
    assert listed(page["Adding a backend"]) == {*optional, *called}


def test_the_readmes_speeds_are_those_of_the_race():
    def rows(page):
        cells = (line.split("|")[1:4] for line in sections(page)["Speed"].splitlines() if "x |" in line)
        return {name.strip(): [float(x.strip(" x")) for x in speeds] for name, *speeds in cells if "x" in speeds[0]}

    measured, shown = rows(DOCS / "results.md"), rows(ROOT / "README.md")
    assert shown and shown == {name: [round(x, 2) for x in measured[name]] for name in shown}


def test_the_metric_example():
    exec(listing(DOCS / "precision.md", "# metric.py"), scope := {})
    assert scope["mean_iou"]({"out": np.array([[[1, 1, 0], [0, 0, 1]]])}, np.array([[0, 1, 1]])) == [0.5]


@pytest.fixture
def digits(tmp_path):
    """The walk-through's config, on an ONNX model of the same shapes, which deploys without importing torch."""
    rng = np.random.default_rng(0)
    weights, images = rng.standard_normal((64, 10), np.float32), rng.random((40, 1, 8, 8), np.float32)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[batch,1,8,8] image) => (float[batch,10] logits) { rows = Flatten(image)  logits = MatMul(rows, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "digits.onnx")
    np.savez(tmp_path / "calibration.npz", image=images)
    config = yaml.safe_load(listing(DOCS / "walkthrough.md", "# digits.yaml"))
    config |= {"model": {"source": "digits.onnx"}, "data": {"calibration": config["data"]["calibration"]}}
    config["benchmark"] = {"seconds": 0.01, "warmup_seconds": 0, "concurrency": False}
    (tmp_path / "digits.yaml").write_text(yaml.safe_dump(config))
    return tmp_path


def test_shell_examples_run(digits):
    """All but those that download a model or need a GPU. Four pages need other files, and have their own tests."""
    own_files = ("walkthrough", "architecture", "refit", "init")
    (digits / "nightly.yaml").write_text(listing(DOCS / "nightly.md", "# nightly.yaml"))
    pages = [DOCS / "commands.md", *(page for page in PAGES if page.stem not in own_files)]
    lines = dict.fromkeys(shlex.join(shlex.split(line, comments=True)) for page in pages for line in examples(page))
    cheap = [line for line in lines if not re.search("resnet18|cuda", line)]
    assert len(cheap) == len(lines) - 3
    for line in cheap:
        assert shell(line, digits)
    with enginesmith.load(digits / "engines/latest/digits/openvino-int8") as engine:
        assert engine.precision == "int8"


def test_python_examples_run(digits, monkeypatch, capsys):
    monkeypatch.chdir(digits)
    for code in (*blocks(DOCS / "python-api.md", "python"), *blocks(DOCS / "report.md", "python")):
        exec(code, {})
    said = capsys.readouterr().out
    assert "('openvino-int8', 'verified')" in said and "limit 1e-05" in said and "openvino-int8/model.xml" in said


def test_the_backend_and_precision_examples(digits):
    toy, site = listing(ARCHITECTURE, "# toy.py\n"), digits / "site"
    assert toy == "# toy.py\n" + (ROOT / "tests/backends/toy.py").read_text()
    shutil.copytree(PACKAGE, site / "enginesmith")
    with (site / "enginesmith/core/precisions.py").open("a") as table:
        table.write(listing(ARCHITECTURE, "# precisions.py"))
    (site / "toy.py").write_text(toy + listing(ARCHITECTURE, "# toy.py, added"))
    (info := site / "toy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(re.sub(r'project\.entry-points\.|"', "", *blocks(ARCHITECTURE, "toml")))
    shell("enginesmith deploy digits.yaml --set 'targets=[{backend: toy, precision: int12}]'", digits, site)
    (target,) = json.loads((digits / "build/digits/report.json").read_text())["targets"]
    found = target["parity"]["outputs"]["logits"]
    assert target["status"] == "verified" and target["benchmarks"] and 1e-5 < found["error"] < found["limit"] == 0.05


def test_the_rewrite_example(tmp_path):
    for name in ("rules.py", "area.py", "area.yaml"):
        (tmp_path / name).write_text(listing(ARCHITECTURE, f"# {name}"))
    (deploy,) = examples(ARCHITECTURE)
    assert re.search(r"rewritten by two_by_two.*openvino-fp32 +verified", shell(deploy, tmp_path), re.DOTALL)

    built_in = shell("enginesmith check area.yaml --set rewrites=true", tmp_path).replace(f"{tmp_path}/", "")
    (shown,) = blocks(DOCS / "operators.md", "text")
    assert re.sub(r"\d", "", built_in) == re.sub(r"\d", "", shown)  # but for the runtime's version

    (tmp_path / "rules.py").write_text(listing(ARCHITECTURE, "# rules.py").replace("d - b", "d + b"))
    assert "the rewrite two_by_two of Det" in shell(f"! {deploy}", tmp_path)
