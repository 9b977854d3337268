"""The docs' examples run, and the generated pages are current."""

import re
from pathlib import Path

import config_reference
import numpy as np
import pytest
import yaml
from enginesmith.config.reading import Document
from enginesmith.config.schema import Config
from enginesmith.rewrites import Rewrite

from tests.stages.test_output_folder import save_scaler

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def executed(page):
    (code,), scope = blocks(ROOT / "docs" / page, "python"), {}
    exec(code, scope)
    return scope


def test_generated_pages_are_current():
    assert (ROOT / "docs/config.md").read_text() == config_reference.reference()
    assert (ROOT / "docs/config.schema.json").read_text() == config_reference.schema()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_configs_are_valid(page):
    assert not [link for link in re.findall(r"\]\(([^)#]+)", page.read_text()) if not (page.parent / link).exists()]
    for text in blocks(page, "yaml"):
        settings = {"model": {"source": "timm:resnet18"}, "stand_ins": True} | yaml.safe_load(text)
        assert Document(page.name, ROOT, settings).validate(Config).targets


def test_python_examples(project, monkeypatch):
    project.config(**save_scaler(project, 2.0)).rename(project.folder / "net.yaml")
    monkeypatch.chdir(project.folder)
    assert executed("commands.md")["outputs"]["y"].tolist() == [[2] * 6] * 2
    assert isinstance(executed("operators.md")["swishy_by_sigmoid"], Rewrite)
    scores = executed("precision.md")["mean_iou"]({"out": np.array([[[1, 1, 0], [0, 0, 1]]])}, np.array([[0, 1, 1]]))
    assert scores == [0.5]
