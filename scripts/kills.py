"""Kill deploys at seeded random moments, and check after each that nothing is lost.

python scripts/kills.py [--count 30] [--seed 0]

Each deploy has new weights. Afterwards every engine in the folder must load and be of one model, the old or the new,
the user's own file must be there, and no process may be left. Every other kill is aimed at the writing of the folder.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import enginesmith
import numpy as np
import onnx_ir as ir
import psutil
from enginesmith.core import folders
from enginesmith.runtime.engine import check_files, read_report
from watching import ENGINESMITH, with_cache

WIDTH = 1024  # large enough that writing the folder takes a while
CONFIG = "model: {source: net.onnx}\ntargets: [{backend: onnxruntime}, {backend: openvino}]\nbenchmark: false"


def start(folder: Path, factor: int) -> subprocess.Popen[bytes]:
    text = f"g (float[1,{WIDTH}] x, float[{WIDTH},{WIDTH}] w) => (float[1,{WIDTH}] y) {{ y = MatMul(x, w) }}"
    model = ir.from_onnx_text(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    weights = model.graph.inputs.pop()
    weights.const_value = ir.tensor(factor * np.eye(WIDTH, dtype=np.float32))
    model.graph.register_initializer(weights)
    ir.save(model, folder / "net.onnx")
    return subprocess.Popen(
        [ENGINESMITH, "deploy", "net.yaml", "--out", "out"],
        cwd=folder,
        env=with_cache(folder),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def factors(out: Path) -> set[float]:
    found = set()
    for name in ("onnxruntime-fp32", "openvino-fp32"):
        with enginesmith.load(out, name) as engine:
            found.add(float(engine({"x": np.ones((1, WIDTH))})["y"][0, 0]))
    report = read_report(out)
    for target in report.targets:
        check_files(out, target.graph_files)
    return found if all((out / name).exists() for name in [*report.files, "notes.txt"]) else set()


def strays(folder: Path) -> list[int]:
    """Live processes that were started with this run's cache."""
    found, cache = [], with_cache(folder)["ENGINESMITH_CACHE"]
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process.pid] if process.environ().get("ENGINESMITH_CACHE") == cache else []
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, losses, held = random.Random(args.seed), 0, {1.0}
    with tempfile.TemporaryDirectory() as scratch:
        folder, began = Path(scratch), time.monotonic()
        (folder / "net.yaml").write_text(CONFIG)
        start(folder, 1).wait()
        whole, out = time.monotonic() - began, folder / "out"
        (out / "notes.txt").write_text("the user's own")
        for factor in range(2, 2 + args.count):
            how, share = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM]), rng.random()
            before, process = out.stat().st_mtime_ns, start(folder, factor)
            while factor % 2 and out.stat().st_mtime_ns == before and process.poll() is None:
                time.sleep(0.0005)
            time.sleep(share * (0.08 if factor % 2 else whole))
            process.send_signal(how)
            status, state = process.wait(), [name for name in (folders.STAGING, folders.READY) if (out / name).exists()]
            time.sleep(0.3)
            found, left = factors(out), strays(folder)
            losses += (lost := found not in (held, {factor}) or bool(left))
            kept = "old" if found == held else "new"
            print(
                f"{how.name:8} exit {status:4} {' '.join(state):9} {f'LOST {found} {left}' if lost else kept}",
                flush=True,
            )
            held = found
        losses += start(folder, 1).wait() != 0 or factors(out) != {1}
    print(f"{losses} losses in {args.count} kills")
    raise SystemExit(bool(losses))


if __name__ == "__main__":
    main()
