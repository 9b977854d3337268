"""Deploy a synthetic model of over 2 GB to OpenVINO and ONNX Runtime, and give the peak memory of all processes.

python scripts/large_model.py
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

WIDTH, LAYERS = 4096, 34
MODEL = f"""
from torch import nn

class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()

def build():
    return nn.Sequential(*(Block({WIDTH}, {WIDTH}) for _ in range({LAYERS})))
"""
CONFIG = f"""
model: {{source: "large.py:build"}}
inputs: {{input: {{shape: [batch, {WIDTH}]}}}}
dims: {{batch: {{min: 1, max: 4}}}}
targets: [{{backend: openvino}}, {{backend: onnxruntime}}]
benchmark: false
"""


def memory(process: psutil.Process) -> int:
    """Proportional set size, which counts mapped files, and counts pages that forks share once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def main() -> int:
    size, peak = 4 * LAYERS * WIDTH * (WIDTH + 1), 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "large.py").write_text(MODEL)
        Path(folder, "large.yaml").write_text(CONFIG)
        command = [str(Path(sys.executable).with_name("enginesmith")), "deploy", "large.yaml"]
        deploy = subprocess.Popen(command, cwd=folder, env=os.environ | {"ENGINESMITH_CACHE": f"{folder}/cache"})
        watched = psutil.Process(deploy.pid)
        while deploy.poll() is None:
            peak = max(peak, memory(watched))
            time.sleep(0.25)
    print(f"model {size / 1e9:.2f} GB, peak memory {peak / 1e9:.2f} GB: {peak / size:.2f} times its size")
    return deploy.returncode or int(peak >= 3 * size)


if __name__ == "__main__":
    sys.exit(main())
