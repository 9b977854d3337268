"""NVIDIA's own runner, as a second opinion on a plan's answers and time."""

from __future__ import annotations

import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from enginesmith.backends.tensorrt import TENSORRT
from enginesmith.core.errors import EnginesmithError, brief
from enginesmith.core.samples import Arrays
from enginesmith.core.targets import Setup

_HOMES = ("/usr/src/tensorrt/bin", "/opt/tensorrt/bin")  # of JetPack and Debian's packages; of NVIDIA's containers


def reads_plans_of(setup: Setup) -> bool:
    return setup.backend == TENSORRT.name


def find() -> str | None:
    found = shutil.which("trtexec") or shutil.which("trtexec", path=os.pathsep.join(_HOMES))
    return found and os.path.abspath(found)


def run(program: str, plan: Path, setup: Setup, inputs: Arrays, profile: int = 0) -> tuple[Arrays, float]:
    """The float outputs, and the median milliseconds of compute. Names must be plain words, and no input a scalar."""
    shapes = ",".join(f"{name}:{'x'.join(map(str, array.shape))}" for name, array in inputs.items())
    flags = [f"--loadEngine={plan.absolute()}", f"--device={setup.device_index}", f"--useProfile={profile}"]
    flags += [f"--shapes={shapes}", f"--loadInputs={','.join(f'{name}:{name}.raw' for name in inputs)}"]
    flags += ["--exportOutput=outputs.json", "--exportTimes=times.json", "--duration=1", "--useCudaGraph"]
    if "--includeDataTransfers" in _said([program, "--help"]).stdout:  # from TensorRT 11 they are off by default
        flags.append("--includeDataTransfers")
    with tempfile.TemporaryDirectory() as folder:
        for name, array in inputs.items():
            Path(folder, f"{name}.raw").write_bytes(array.tobytes())
        done = _said([program, *flags], folder)
        print(done.stdout)  # into the log
        if done.returncode:
            lines = done.stdout.splitlines() or [f"status {done.returncode}"]
            cause = next((line.partition("[E] ")[2] for line in lines if "[E] " in line), lines[-1])
            raise EnginesmithError(f"trtexec could not run the plan: {brief(cause, 300)}")
        # It prints numbers as C++ does, and JSON has no nan or inf.
        text = Path(folder, "outputs.json").read_text().replace("-nan", "nan").replace("nan", "NaN")
        outputs, times = json.loads(text.replace("inf", "Infinity")), json.loads(Path(folder, "times.json").read_text())
    arrays = {
        one["name"]: np.array(one["values"], np.float32).reshape(
            [int(n) for n in re.findall(r"\d+", one["dimensions"])]
        )
        for one in outputs
    }
    return arrays, statistics.median(call["computeMs"] for call in times)


def _said(command: list[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
