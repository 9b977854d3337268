"""How long a deploy takes, against another commit, in turns.

    python scripts/deploy_time.py COMMIT [--rounds N] [--case small|volo] [--images FOLDER]

Both sides run in this environment. A cold deploy has an empty cache and no output folder, and an unchanged one
repeats it. `small` is a two-layer model with the default targets and benchmarks, and `volo` is configs/volo.yaml
without benchmarks.
"""

from __future__ import annotations

import argparse
import collections
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from enginesmith.core import host

ROOT = Path(__file__).resolve().parents[1]
MODEL = """from torch import nn

def build():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
"""
CONFIG = """model: {source: "small.py:build"}
inputs: {x: {shape: [batch, 64]}}
dims: {batch: {min: 1, opt: 1, max: 8}}
"""


def deploy(source: Path, folder: Path, arguments: list[str], images: Path | None) -> float:
    variables = {"PYTHONPATH": str(source), "ENGINESMITH_CACHE": str(folder / "cache")}
    variables |= {"CALIBRATION_DIR": str(images.resolve())} if images else {}
    command = [str(Path(sys.executable).with_name("enginesmith")), "deploy", *arguments, "--out", str(folder / "out")]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", choices=["small", "volo"], action="append")
    parser.add_argument("--images", type=Path, help="VOLO's calibration photographs; without them, random numbers")
    args = parser.parse_args()
    print(host.cpu(), f"{host.cores()} cores")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", args.commit, "pipeline"])
        subprocess.run(["tar", "-x", "-C", work], input=archive, check=True)
        (work / "small.py").write_text(MODEL)
        (work / "small.yaml").write_text(CONFIG)
        sides = {args.commit: work / "pipeline", "now": ROOT / "pipeline"}
        subprocess.run([sys.executable, "-m", "compileall", "-q", *sides.values()], check=True)
        cases = {
            "small": [str(work / "small.yaml")],
            "volo": [str(ROOT / "configs/volo.yaml"), "--set", "benchmark=false"],
        }
        for case in args.case or cases:
            times = collections.defaultdict(list)
            for turn in range(args.rounds):
                for side in list(sides)[:: -1 if turn % 2 else 1]:
                    with tempfile.TemporaryDirectory(dir=work) as folder:
                        for state in ("cold", "unchanged"):
                            times[state, side].append(deploy(sides[side], Path(folder), cases[case], args.images))
            for state in ("cold", "unchanged"):
                before, now = (times[state, side] for side in sides)
                ratios = [old / new for old, new in zip(before, now)]
                print(
                    f"{case}, {state}: {statistics.median(before):.1f} s before, {statistics.median(now):.1f} s now;",
                    f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
