"""How time and memory grow with the job. Each run starts from an empty cache.

python scripts/scaling.py plan                  a night of 30 tiny models against one of 3
python scripts/scaling.py calibration PHOTOS    ResNet-18 in INT8 on 300 photographs against 30
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from watching import watched

NET = "import torch\n\ndef build(width):\n    return torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.ReLU())\n"
TINY = """
model: {source: "../net.py:build", args: {width: %d}}
inputs: {input: {shape: [1, 8]}}
targets: [{backend: openvino}]
benchmark: {seconds: 0.1}
"""
RESNET = """
model: {source: "timm:resnet18.a1_in1k"}
data: {calibration: {images: "%s", limit: %d}}
targets: [{backend: openvino, precision: int8}, {backend: onnxruntime, precision: int8}]
benchmark: false
"""


def plan(folder: Path, count: int) -> tuple[float, int]:
    (folder / "models").mkdir()
    (folder / "net.py").write_text(NET)
    for index in range(count):
        (folder / f"models/{index}.yaml").write_text(TINY % (4 + index))
    (folder / "plan.yaml").write_text("configs: 'models/*.yaml'\ngates: {race_seconds: 0.1}")
    return watched(folder, "nightly", "plan.yaml")


def calibration(folder: Path, count: int, photos: Path) -> tuple[float, int]:
    (folder / "resnet18.yaml").write_text(RESNET % (photos.absolute(), count))
    return watched(folder, "deploy", "resnet18.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["plan", "calibration"])
    parser.add_argument("photos", type=Path, nargs="?", default=Path("calibration"))
    args, results = parser.parse_args(), []
    for count in (3, 30) if args.job == "plan" else (30, 300):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            results.append(plan(folder, count) if args.job == "plan" else calibration(folder, count, args.photos))
        print(f"{count:4}: {results[-1][0]:.0f} s, {results[-1][1] / 1e6:.0f} MB", flush=True)
    (seconds, memory), (more_seconds, more_memory) = results
    print(f"ten times the job: {more_seconds / seconds:.1f}x the time, {more_memory / memory:.2f}x the memory")


if __name__ == "__main__":
    main()
