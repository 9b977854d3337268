"""Whether the speed gate cries wolf, and whether it sleeps.

python scripts/night_alarms.py [--nights 20] [--tries 10]

ResNet-18 is rebuilt by force and raced each night, every third night beside a busy process. Then it gets a quarter more
work with the same weights, as a wider image, so that only the race can tell.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from enginesmith.jobs.run import Progress
from enginesmith.jobs.workers import Pool
from enginesmith.nightly.history import Result
from enginesmith.nightly.night import run_night

CONFIG = """
model: {source: "timm:resnet18.a1_in1k"}
inputs: {x: {shape: [1, 3, 224, %d]}}
targets: [{backend: openvino}]
benchmark: {seconds: 0.5, concurrency: false, pytorch: false}
"""


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nights", type=int, default=20)
    parser.add_argument("--tries", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Pool() as pool:
        (plan := Path(scratch) / "plan.yaml").write_text("configs: resnet18.yaml\ngates: {max_slowdown: 0.10}")

        def night(number: int, width: int, force: bool) -> Result:
            plan.with_name("resnet18.yaml").write_text(CONFIG % width)
            with busy_process() if (busy := number % 3 == 2) else contextlib.nullcontext():
                (result,), _ = run_night(plan, Progress(), force, pool=pool)
            raced = "" if result.slowdown is None else f"{result.slowdown:+.1%}"
            print(result.night, f"{result.latency_ms or 0:.1f} ms", raced, result.outcome, "(busy)" * busy, flush=True)
            return result

        alarms = sum(night(number, 256, True).outcome != "promoted" for number in range(args.nights))
        caught = sum("slower" in (night(number, 320, False).reason or "") for number in range(args.tries))
    print(f"{alarms} false alarms in {args.nights} nights; {caught} of {args.tries} slower models caught")
    sys.exit(bool(alarms) or caught < args.tries)


if __name__ == "__main__":
    main()
