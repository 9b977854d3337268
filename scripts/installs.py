"""Repeat the installs that docs/install.md claims, each in a new environment that micromamba makes.

    python scripts/installs.py                 all of them
    python scripts/installs.py serving resolve
    python scripts/installs.py torch --set benchmark=false

serving   Python 3.10 and NumPy 1.21, with no torch: `bench` and `load` run a folder that this Python deployed.
torch     Python 3.10, NumPy 1.26 and torch 2.9.1: `make deploy` keeps that torch, and deploys configs/volo.yaml.
resolve   pip finds wheels for CUDA 12, CUDA 13 and aarch64, and keeps a container's prerelease of torch. It installs
          nothing, and takes TensorRT's bindings for TensorRT, whose libraries come from an index of NVIDIA's.

It exits 1 at the first claim that does not hold.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import bootstrap
from enginesmith.backends.stack import Stack
from enginesmith.core import packages

MODEL = """
import numpy as np, torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.GELU(), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(2304, 10)).eval()

if __name__ == "__main__":
    images = np.random.default_rng(0).standard_normal((67, 3, 16, 16), np.float32)
    np.savez("calibration.npz", input=images[3:])
    np.savez("answers.npz", input=images[:3], wanted=build()(torch.from_numpy(images[:3])).detach().numpy())
"""
LIMITS = {"openvino-fp32": 1e-4, "openvino-int8": 0.15, "onnxruntime-fp32": 1e-4, "onnxruntime-int8": 0.15}
CONFIG = {
    "model": {"source": "net.py:build"},
    "inputs": {"input": {"shape": ["batch", 3, 16, 16]}},
    "dims": {"batch": {"min": 1, "max": 4}},
    "data": {"calibration": {"npz": "calibration.npz"}},
    "targets": [dict(zip(("backend", "precision"), name.split("-"))) for name in LIMITS],
    "benchmark": False,
}
LOAD = f"""
import importlib.util, sys, numpy as np, enginesmith

assert sys.version_info[:2] == (3, 10) and np.__version__.startswith("1.21.")
assert not any(map(importlib.util.find_spec, ("torch", "onnx", "onnx_ir", "onnxscript")))
saved = np.load("answers.npz")
for target, limit in {LIMITS}.items():
    with enginesmith.load("moved", target) as engine:
        (got,) = engine({{"input": saved["input"]}}).values()
    error = np.linalg.norm(got - saved["wanted"]) / np.linalg.norm(saved["wanted"])
    print(f"load {{target}}: {{error:.1e}} from PyTorch")
    assert error < limit
"""
# pip's --platform and --python-version choose wheels, but it still evaluates markers for the running host.
PIP_ELSEWHERE = """
import platform, runpy, sys
machine, python = sys.argv.pop(1), sys.argv.pop(1) + ".0"
platform.machine, platform.python_version = lambda: machine, lambda: python
platform.python_version_tuple = lambda: tuple(python.split("."))
runpy.run_module("pip", run_name="__main__")
"""
SHOWN = re.compile("torch$|torchvision|onnxruntime|openvino$|cuda-bindings|tensorrt")


def run(*command: object, folder: Path | None = None, path: object = "") -> str:
    """The output of a command, which sees nothing of this Python's import path."""
    words = list(map(str, command))
    variables = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run(words, cwd=folder, env=variables, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"{shlex.join(words)}\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def claim(holds: object, text: str) -> None:
    if not holds:
        sys.exit(f"does not hold: {text}")
    print(f"holds: {text}", flush=True)


def environment(folder: Path, *specs: str) -> Path:
    if not (folder / "bin/python").exists():
        run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "python=3.10", "pip>=25.3", *specs)
    return folder / "bin/python"


def checkout(work: Path, name: str) -> Path:
    """A copy, since an install leaves files in it."""
    shutil.rmtree(work / name / "pipeline", ignore_errors=True)
    for part in ("pipeline", "configs", "scripts"):
        junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(bootstrap.ROOT / part, work / name / part, ignore=junk, dirs_exist_ok=True)
    for file in ("Makefile", "README.md", "pyproject.toml", "constraints.txt", "requirements-serving.txt"):
        shutil.copy2(bootstrap.ROOT / file, work / name)
    return work / name


def serving(work: Path, _: list[str]) -> None:
    python, source = environment(work / "plain", "numpy=1.21.6"), checkout(work, "serving")
    run(python, source / "scripts/bootstrap.py", "--serving", "openvino", "onnxruntime")
    here, there = (Path(tempfile.mkdtemp(prefix=name, dir=work)) for name in ("here", "there"))
    (here / "net.py").write_text(MODEL, encoding="utf-8")
    (here / "net.yaml").write_text(json.dumps(CONFIG), encoding="utf-8")
    run(sys.executable, "net.py", folder=here)
    deploy = [Path(sys.executable).with_name("enginesmith"), "deploy", "net.yaml", "--out", "out"]
    run(*deploy, folder=here, path=source / "pipeline")
    shutil.move(here / "out", there / "moved")
    shutil.move(here / "answers.npz", there)
    shutil.rmtree(here)
    program = python.with_name("enginesmith")
    print(run(program, "doctor"), run(program, "bench", "moved", "--seconds", "0.1", folder=there), sep="\n")
    (report,) = there.glob("moved/hosts/*/report.json")
    timed = {
        t["name"] for t in json.loads(report.read_text())["targets"] if t["status"] == "verified" and t["benchmarks"]
    }
    claim(timed == set(LIMITS), f"on Python 3.10, bench verifies and times {', '.join(LIMITS)}")
    print(run(python, "-c", LOAD, folder=there), end="")


def older_torch(work: Path, settings: list[str]) -> None:
    python = environment(work / "torch-2.9", "pytorch=2.9.1=cpu*", "torchvision=0.24.1=cpu*", "numpy=1.26")
    source, arguments = checkout(work, "building"), shlex.join(f"--set={one}" for one in settings)
    print(run("make", "deploy", "CONFIG=volo.yaml", f"PYTHON={python}", f"ARGS={arguments}", folder=source)[-3000:])
    used = run(source / ".venv/bin/python", "-c", "import importlib.util as u; print(u.find_spec('torch').origin)")
    claim(python.parents[1] in Path(used.strip()).parents, "make keeps the torch that was there")
    report = json.loads((source / "build/volo_d1/report.json").read_text())
    found = report["status"], report["host"]["versions"]["torch"]
    claim(found == ("passed", "2.9.1"), "configs/volo.yaml deploys with torch 2.9.1")


def resolved(python: Path, stack: Stack, lines: list[str], there: Path | None = None) -> dict[str, str]:
    """The version of each package that pip would install on that host."""
    release = "{}.{}".format(*stack.python)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]
    options = [f"--platform={tag}_{stack.machine}" for tag in tags] + ["--python-version", release]
    wheels = [
        re.sub(r"^(tensorrt(?:-rtx)?)(-cu\d+)?(?=[<>])", lambda m: f"{m[1]}{m[2] or '-cu13'}-bindings", line)
        for line in lines
    ]
    pip = [python, "-c", PIP_ELSEWHERE, stack.machine, release, "install", "-q", "--dry-run", "--only-binary=:all:"]
    report = run(*pip, *([] if there else ["--ignore-installed", *options]), "--report=-", *wheels, path=there or "")
    chosen = (one["metadata"] for one in json.loads(report)["install"])
    found = {packages.name_in(one["name"]): one["version"] for one in chosen}
    if "+" in found.get("torch", ""):  # PyPI has no such build, so it came from pip's settings on this machine
        return resolved(python, stack, [*lines, f"torch!={found['torch']}"], there)
    return found


def shown(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in sorted(versions.items()) if SHOWN.match(name))


def resolve(work: Path, _: list[str]) -> None:
    python, (wanted, extras) = environment(work / "plain", "numpy=1.21.6"), bootstrap.declared()
    server, arm = Stack(driver=(12, 2)), Stack(driver=(12, 8), machine="aarch64", python=(3, 12))
    jetson = Stack((12, 6), versions={"tensorrt": "10.3.0"}, python=(3, 10), machine="aarch64", jetson=True)
    older, newer = Stack(driver=(12, 4), python=(3, 10)), Stack(driver=(13, 0))
    for title, stack, lines in (
        ("make, CUDA 12", server, bootstrap.for_building(server)),
        ("make, CUDA 12, Python 3.10", older, bootstrap.for_building(older)),
        ("pip install '.[cu12]'", server, wanted + extras["cu12"]),
        ("pip install '.[cu13]'", newer, wanted + extras["cu13"]),
        ("make serving, CUDA 12", older, bootstrap.for_serving(older, ["tensorrt", "onnxruntime-gpu"])),
        ("make serving, JetPack 6", jetson, bootstrap.for_serving(jetson, ["tensorrt", "onnxruntime", "openvino"])),
        ("make, JetPack 6", jetson, bootstrap.for_building(jetson)),
        ("make, an Arm server with CUDA 12", arm, bootstrap.for_building(arm)),
    ):
        found = resolved(python, stack, lines)
        names = {name for name in found if not (title.startswith("pip") and "-rtx-" in name)}  # no extra removes one
        other = "-cu13" if stack.cuda == 12 else "-cu12"
        alike = packages.release(found["cuda-bindings"])[0] == stack.cuda and not any(other in name for name in names)
        claim(alike and not (stack.jetson and any("tensorrt" in name for name in names)), f"{title}: {shown(found)}")
    for torch, vision in (("2.9.0a0+50eac811a6.nv25.9", "0.24.0a0+98f8b375"), ("2.14.0a0+nv", "0.29.0a0")):
        there = Path(tempfile.mkdtemp(prefix="container", dir=work))
        for name, version in (("torch", torch), ("torchvision", vision)):  # only their metadata, which is all pip reads
            (info := there / f"{name}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        found = resolved(python, older, wanted, there)
        claim("timm" in found and not {"torch", "torchvision"} & found.keys(), f"pip install . keeps torch {torch}")


def main() -> None:
    checks = {"serving": serving, "torch": older_torch, "resolve": resolve}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for configs/volo.yaml")
    parser.add_argument("--work", type=Path, help="keep the environments in this folder, and use those that it has")
    args = parser.parse_args()
    if unknown := set(args.checks) - checks.keys():
        parser.error(f"there is no check {', '.join(unknown)}; there are {', '.join(checks)}")
    if not shutil.which("micromamba"):
        parser.error("micromamba must be on the PATH, to make the environments")
    with contextlib.nullcontext(args.work) if args.work else tempfile.TemporaryDirectory() as folder:
        (work := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
        os.environ["ENGINESMITH_CACHE"] = str(work / "cache")
        for name in args.checks or checks:
            checks[name](work, args.set)


if __name__ == "__main__":
    main()
