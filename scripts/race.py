"""Race our engines against the vendors' stock routes, and with --pytorch against eager PyTorch and torch.compile.

python scripts/race.py IMAGES [--models volo] [--batches 1] [--precisions fp32]

All contestants of a model and precision take turns in one shuffled race, and each figure is the median ratio within a
round. The baseline is the faster of the stock routes. `noise` is a stock engine against a second copy of itself. The
floor is the time that the model's multiply-adds take at the rate of a large matrix product in the same race.

Each race is kept in WORK/<model>/, so a run goes on where the last one stopped. --again repeats them.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contenders import MODELS, Contenders, arguments
from enginesmith.core import host
from enginesmith.core.samples import Arrays
from enginesmith.measure import racing
from int8_accuracy import opened
from torch.nn import attention
from torch.utils.flop_counter import FlopCounterMode

BACKENDS = {"fp32": ("openvino", "onnxruntime"), "int8": ("openvino",)}
FORMAT, SIDE = 1, 1024  # of a kept race; of the matrices whose product shows the peak
Call = Callable[[Arrays], Any]


def field(one: Contenders, precision: str, pytorch: bool) -> dict[str, Call]:
    """By backend and route."""
    import onnxruntime as ort

    stock = one.stock_openvino if precision == "fp32" else one.stock_nncf
    paths = {"openvino onnx": stock("onnx"), "openvino torch": stock("torch"), "noise": stock("onnx")}
    ours = one.ours(*(f"{backend}-{precision}" for backend in BACKENDS[precision]))
    calls = {f"{target.backend} ours": opened(target.backend, one.out / str(target.artifact)) for target in ours}
    calls |= {name: opened("openvino", path) for name, path in paths.items()}
    if precision == "fp32":
        session = ort.InferenceSession(one.stock_onnx(), providers=["CPUExecutionProvider"])
        calls |= {"onnxruntime onnx": functools.partial(session.run, None), "peak": large_product()}
    if pytorch:
        calls |= {"eager": in_pytorch(one.subject), "compiled": in_pytorch(torch.compile(one.subject, dynamic=False))}
    return calls


def in_pytorch(module: Any) -> Call:
    return torch.no_grad()(lambda inputs: module(*map(torch.from_numpy, inputs.values())))


def large_product() -> Call:
    import openvino as ov

    square, x = np.ones((SIDE, SIDE), np.float32), ov.opset13.parameter([SIDE, SIDE])
    run = opened("openvino", ov.Model([ov.opset13.matmul(x, square, False, True)], [x]))
    request = run.model.create_infer_request()
    return lambda _: request.infer([square], share_inputs=True, share_outputs=True)


def multiply_adds(one: Contenders) -> int:
    """Of the model as it is written, for one sample."""
    subject = one.subject  # building it may run it
    with attention.sdpa_kernel(attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        subject(*subject.tensors(one.example(1)))
    return int(counter.get_total_flops()) // 2


def raced(name: str, precision: str, args: argparse.Namespace) -> dict[int, dict[str, Any]]:
    paths: dict[int, Path] = {batch: args.work / name / f"race-{precision}-{batch}.json" for batch in args.batches}
    if missing := [batch for batch, path in paths.items() if args.again or not path.exists()]:
        calls = field(one := Contenders(name, args.images, args.work, for_speed=True), precision, args.pytorch)
        work = multiply_adds(one) if "peak" in calls else 0
        for batch in missing:
            turns = [functools.partial(call, one.example(batch)) for call in calls.values()]
            times = dict(zip(calls, racing.race(turns, args.seconds, args.rounds).T.tolist()))
            paths[batch].write_text(json.dumps({"format": FORMAT, "work": batch * work, "ms": times}))
    return {batch: json.loads(path.read_bytes()) for batch, path in paths.items()}


def figures(race: dict[str, Any], precision: str) -> dict[str, float]:
    times = {name: np.array(values) for name, values in race["ms"].items()}

    def gain(over: str, of: str) -> float:
        return float(np.median(times[over] / times[of]))

    found = {}
    for backend in BACKENDS[precision]:
        found[backend] = min(
            gain(name, f"{backend} ours") for name in times.keys() & {f"{backend} onnx", f"{backend} torch"}
        )
    best = min((f"{backend} ours" for backend in BACKENDS[precision]), key=lambda name: np.median(times[name]))
    found |= {
        "noise": gain("noise", "openvino onnx"),
        "rounds": len(times[best]),
        "our best, ms": np.median(times[best]),
    }
    found |= {f"over {route}": gain(route, best) for route in ("eager", "compiled") if route in times}
    if "peak" in times:
        found |= {"G multiply-adds": race["work"] / 1e9, "peak, G a second": SIDE**3 / 1e6 / np.median(times["peak"])}
        found["time over floor"] = gain(best, "peak") * SIDE**3 / race["work"]
    return found


def main() -> None:
    parser = arguments(__doc__, list(MODELS))
    parser.set_defaults(work=Path("build/race"))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--precisions", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--seconds", type=float, default=60, help="the least for each race")
    parser.add_argument("--rounds", type=int, default=5, help="the least for each race")
    parser.add_argument("--pytorch", action="store_true")
    parser.add_argument("--again", action="store_true")
    args = parser.parse_args()
    print(host.cpu())
    for precision in args.precisions:
        races = {name: raced(name, precision, args) for name in args.models}
        for batch in args.batches:
            rows = {name: figures(found[batch], precision) for name, found in races.items()}
            columns = [column for column in rows[args.models[0]] if all(column in row for row in rows.values())]
            print(f"\n| {precision}, batch {batch} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
            for name, row in rows.items():
                print(f"| {name} | {' | '.join(f'{round(row[column], 2):g}' for column in columns)} |")
            means = (statistics.geometric_mean(row[own] for row in rows.values()) for own in BACKENDS[precision])
            print(f"| geometric mean | {' | '.join(f'{mean:.2f}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
