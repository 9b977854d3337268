"""report.html in a real browser."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from enginesmith.core.records import Finding, Report
from enginesmith.report import page, plots
from PIL import Image, ImageColor

from tests.stages.test_output_folder import save_scaler

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def browse(path, *flags):
    command = [CHROMIUM, "--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={path.parent}/profile"]
    command += [*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    return subprocess.run([*command, *flags, path.as_uri()], capture_output=True, text=True, timeout=120).stdout


def rows_with(path, colour):
    """The rows of the rendered page that hold a colour."""
    browse(path, f"--screenshot={path}.png", "--window-size=1200,1400")
    return np.flatnonzero(
        (np.asarray(Image.open(f"{path}.png").convert("RGB")) == ImageColor.getrgb(colour)).all(2).any(1)
    )


def test_the_page_stands_alone_with_its_verdict_above_its_plots(project, tmp_path):
    project.deploy(["onnxruntime", "openvino"], benchmark={"seconds": 0.01}, **save_scaler(project, 2.0))
    alone = tmp_path / "report.html"
    shutil.copy(project.out / "report.html", alone)
    assert rows_with(alone, "#1a7f37").min() < 80 < 250 < rows_with(alone, plots.COLOURS[1]).min()
    dom = browse(alone, "--dump-dom")
    assert dom.count("<svg") == 2 and dom.index("Recommended") < dom.index("<table") and "enginesmith.load(" in dom


def test_a_failed_page_leads_with_the_cause_as_text(tmp_path):
    finding = Finding(backend="openvino", op="<img src=x>", node="n", reason="r", resolution="unresolved")
    (path := tmp_path / "report.html").write_text(
        page.render(Report(name="net", reason="<b>why</b>", findings=[finding]))
    )
    dom = browse(path, "--dump-dom")
    assert "&lt;b&gt;why" in dom and "<img" not in dom and rows_with(path, "#ffebe9").min() < 120
