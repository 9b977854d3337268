"""Deploy a synthetic model of over 2 GB to OpenVINO and ONNX Runtime, and give the peak memory of all processes.

python scripts/large_model.py
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from watching import watched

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


def main() -> int:
    size = 4 * LAYERS * WIDTH * (WIDTH + 1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "large.py").write_text(MODEL)
        Path(folder, "large.yaml").write_text(CONFIG)
        _, peak = watched(Path(folder), "deploy", "large.yaml")
    print(f"model {size / 1e9:.2f} GB, peak memory {peak / 1e9:.2f} GB: {peak / size:.2f} times its size")
    return int(peak >= 3 * size)


if __name__ == "__main__":
    sys.exit(main())
