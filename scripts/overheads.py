"""Our own measuring against outside references, in turns.

python scripts/overheads.py benchmark_app DIR    our median latency over benchmark_app's, on DIR's OpenVINO file
python scripts/overheads.py load DIR             a call through `enginesmith.load` over the bare runtime's
python scripts/overheads.py torchscript CONFIG   TorchScript's time over the FP32 engines', at batch 1 and 8
"""

from __future__ import annotations

import argparse
import functools
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import enginesmith
import numpy as np
from enginesmith.config.reading import read_config
from enginesmith.config.schema import Benchmark
from enginesmith.core import host
from enginesmith.jobs.run import Progress, started
from enginesmith.measure import racing, timing
from enginesmith.runtime.engine import read_report
from enginesmith.stages.bench import bench_file


def benchmark_app(folder: Path, seconds: float) -> None:
    report, ratios = read_report(folder), []
    file = folder / str(next(target.artifact for target in report.targets if target.name == "openvino-fp32"))
    shapes = ",".join(f"{name}{list(x.shape)}" for name, x in timing.workload(report.signature, ())[0][1].items())
    theirs = [
        str(Path(sys.executable).with_name("benchmark_app")),
        "-m",
        str(file),
        "-data_shape",
        shapes.replace(" ", ""),
    ]
    options = Benchmark(seconds=1, batches=[1], concurrency=False)
    with started(Progress(), report.name) as run:
        for _ in range(int(seconds)):
            ours = bench_file(run, file, options, [], None, None).targets[0].benchmarks[0].latency_ms
            text = subprocess.check_output(
                [*theirs, "-hint", "latency", "-infer_precision", "f32", "-t", "1"], text=True
            )
            ratios += [ours.p50 / float(median) for median in re.findall(r"Median: +([\d.]+) ms", text) if ours]
    low, median, high = np.percentile(ratios, (25, 50, 75))
    print(f"ours over benchmark_app: {median:.3f}, the median of {len(ratios)} pairs; quartiles {low:.2f}, {high:.2f}")


def load(folder: Path, seconds: float) -> None:
    inputs = timing.workload(read_report(folder).signature, ())[0][1]
    for name in ("openvino-fp32", "onnxruntime-fp32"):
        engine = enginesmith.load(folder, name)
        # The engine's own session, so that both calls have the same threads and the same memory.
        runner: Any = engine._runner
        if engine.backend == "openvino":
            bare = functools.partial(runner._idle.queue[0].infer, inputs, share_inputs=True)
        else:
            bare = functools.partial(runner.session.run, None, inputs)
        times = racing.race([functools.partial(engine, inputs), bare], seconds / 2)
        print(f"{name}: load adds {racing.ratio(times, 0, 1)[0] - 1:.1%} to {np.median(times[:, 1]):.1f} ms")


def torchscript(config: Path, seconds: float) -> None:
    import torch
    from enginesmith.frontend.sources.subject import Subject

    names = ["openvino-fp32", "onnxruntime-fp32"]
    report = enginesmith.deploy(config, overrides=["benchmark=false"], only=names)
    engines = [enginesmith.load(Path("build") / report.name, name, allow_stand_ins=True) for name in names]
    subject = Subject(read_config(config)).requires_grad_(False)
    for point, inputs in timing.workload(report.signature, (), [1, 8]):
        tensors = subject.tensors(inputs)
        script = torch.jit.optimize_for_inference(torch.jit.trace(subject.eval(), tensors, check_trace=False))
        times = racing.race(
            [functools.partial(script, *tensors), *(functools.partial(e, inputs) for e in engines)], seconds / 2, 5
        )
        print(point, {name: f"{racing.ratio(times, 0, index)[0]:.2f}x" for index, name in enumerate(names, 1)})


def main() -> None:
    jobs = {job.__name__: job for job in (benchmark_app, load, torchscript)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("path", type=Path)
    parser.add_argument("--seconds", type=float, default=40, help="of timing")
    args = parser.parse_args()
    print(host.cpu())
    jobs[args.job](args.path, args.seconds)


if __name__ == "__main__":
    main()
