"""Shared fixtures. Imports stay inside them, so that the CUDA tests can run with only NumPy and a binding."""

import os
import textwrap
from pathlib import Path

import enginesmith
import pytest

SHARED_IMAGES = Path(__file__).parents[2] / "shared/images"
REUSED = ("cached", "shared")
CPU_AND_RTX = ("onnxruntime", "openvino", "tensorrt-rtx")

# The tests run side by side, so one thread each is quicker than all of them competing.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINESMITH_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def pool():
    from enginesmith.jobs.workers import Pool

    with Pool() as shared:
        yield shared


class Project:
    """A user's folder: a model file, a config, and the deploys made from them."""

    def __init__(self, folder, pool):
        self.folder, self.pool, self.out = folder, pool, folder / "out"
        self.steps = {}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def model(self, body):
        """`body` defines Model, and may mark lines with comments for `line`."""
        head = "import numpy as np\nimport torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"
        tail = "\ndef build():\n    torch.manual_seed(0)\n    return Model().eval()\n"
        return self.write("net.py", head + textwrap.dedent(body) + tail)

    def line(self, marker):
        lines = (self.folder / "net.py").read_text().splitlines()
        return f"net.py:{next(number for number, text in enumerate(lines, 1) if marker in text)}"

    def config(self, backends=("onnxruntime",), precision="fp32", **keys):
        import yaml

        settings = {
            "model": {"source": "net.py:build"},
            "inputs": {"x": {"shape": ["batch", 6]}},
            "dims": {"batch": {"min": 1, "opt": 2, "max": 5}},
            "targets": [{"backend": backend, "precision": precision} for backend in backends],
            "benchmark": False,
        }
        return self.write(
            "config.yaml",
            yaml.safe_dump({k: v for k, v in (settings | keys).items() if v is not None}, sort_keys=False),
        )

    def deploy(self, *args, only=(), force=False, **keys):
        from enginesmith.config.reading import read_config
        from enginesmith.jobs.run import Progress
        from enginesmith.stages.deploy import deploy

        progress, self.steps = Progress(), {}
        progress.finish = lambda step, seconds, note, failed: self.steps.update(
            {step: self.steps.get(step, note) if note in REUSED else note}
        )
        self.result = deploy(read_config(self.config(*args, **keys)), self.out, only, (), force, progress, self.pool)
        return self.result.report

    def rebuilt(self):
        return {step for step, note in self.steps.items() if note not in REUSED and step != "write"}

    def eager(self, inputs, **call_args):
        """The model's answers, from a fresh copy in this process."""
        import torch
        from torch.utils._pytree import tree_leaves

        scope = {"__name__": __name__}
        exec(compile((self.folder / "net.py").read_text(), "net.py", "exec"), scope)
        with torch.no_grad():
            result = scope["build"]()(**{name: torch.from_numpy(x.copy()) for name, x in inputs.items()}, **call_args)
        return [leaf.numpy() for leaf in tree_leaves(result) if leaf is not None]

    def assert_faithful(self, report, tolerance=1e-4, **call_args):
        """Every engine, or the graph of one that cannot run here, matches PyTorch on inputs that no stage saw."""
        import numpy as np
        from enginesmith.compiler.graphs import files
        from enginesmith.compiler.precision.simulation import open_model
        from enginesmith.core.samples import generate

        assert report.status == "passed", (
            "\n".join(f"{t.name}: {t.reason}" for t in report.targets) + f"\n{report.reason}"
        )
        rng = np.random.default_rng(77)
        for index in (0, -2, -1):
            inputs = generate(
                report.signature, {n: dim.sizes[max(index, -len(dim.sizes))] for n, dim in report.dims.items()}, rng
            )
            wanted = self.eager(inputs, **call_args)
            for target in report.targets:
                verified = target.status == "verified"
                run = (
                    enginesmith.load(self.out, target.name)
                    if verified
                    else open_model(files.load(self.out / target.graph))
                )
                got = run(inputs)
                assert len(wanted) == len(report.outputs)
                for spec, want in zip(report.outputs, wanted):
                    assert got[spec.name].shape == want.shape
                    allowed = tolerance * np.abs(want).max(initial=0) + 1e-6 if want.dtype.kind == "f" else 0
                    np.testing.assert_allclose(
                        got[spec.name], want, atol=allowed, rtol=0, err_msg=f"{target.name} {spec.name}"
                    )


@pytest.fixture
def project(tmp_path, pool):
    folder = tmp_path / "my project"
    folder.mkdir()
    return Project(folder, pool)


@pytest.fixture
def cli(project):
    import subprocess
    import sys

    def run(*args, **options):
        command = [str(Path(sys.executable).with_name("enginesmith")), *map(str, args)]
        done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, **options)
        assert "Traceback" not in done.stdout + done.stderr
        return done

    return run
