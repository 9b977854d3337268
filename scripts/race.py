"""Race our engines against the vendors' stock routes, and with --pytorch against eager PyTorch and torch.compile.

python scripts/race.py IMAGES [--models volo] [--batches 1]

All contestants of a model take turns in one shuffled race, and each figure is the median ratio within a round. The
baseline of a column is the faster of its stock routes. `noise` is a stock engine against a second copy of itself. The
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

OURS = ("openvino-fp32", "onnxruntime-fp32", "openvino-int8")
FORMAT, SIDE = 1, 1024  # of a kept race; of the matrices whose product shows the peak


def field(one: Contenders, pytorch: bool) -> dict[str, Callable[[Arrays], Any]]:
    """By target and route."""
    import onnxruntime as ort

    calls = {f"{t.name} ours": opened(t.backend, one.out / str(t.artifact)) for t in one.ours(*OURS)}
    for route in ("onnx", "torch"):
        calls[f"openvino-fp32 {route}"] = opened("openvino", one.stock_openvino(route))
        calls[f"openvino-int8 {route}"] = opened("openvino", one.stock_nncf(route))
    calls["noise"] = opened("openvino", one.stock_openvino("onnx"))
    session = ort.InferenceSession(one.stock_onnx(), providers=["CPUExecutionProvider"])
    calls["onnxruntime-fp32 onnx"] = functools.partial(session.run, None)
    for route, module in (("eager", one.subject), ("compiled", torch.compile(one.subject, dynamic=False)))[
        : 2 * pytorch
    ]:
        calls[route] = torch.no_grad()(lambda x, module=module: module(*map(torch.from_numpy, x.values())))
    return calls | {"peak": large_product()}


def large_product() -> Callable[[Arrays], Any]:
    import openvino as ov

    square, x = np.ones((SIDE, SIDE), np.float32), ov.opset13.parameter([SIDE, SIDE])
    run = opened("openvino", ov.Model([ov.opset13.matmul(x, square, False, True)], [x]))
    request = run.model.create_infer_request()
    return lambda _: request.infer([square], share_inputs=True, share_outputs=True)


def multiply_adds(one: Contenders) -> int:
    """Of the model as it is written, for one sample."""
    with attention.sdpa_kernel(attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        one.subject(*one.subject.tensors(one.example(1)))
    return int(counter.get_total_flops()) // 2


def raced(name: str, args: argparse.Namespace) -> dict[int, dict[str, Any]]:
    paths: dict[int, Path] = {batch: args.work / name / f"race-{batch}.json" for batch in args.batches}
    if missing := [batch for batch, path in paths.items() if args.again or not path.exists()]:
        calls = field(one := Contenders(name, args.images, args.work, for_speed=True), args.pytorch)
        for batch in missing:
            turns = [functools.partial(call, one.example(batch)) for call in calls.values()]
            times = dict(zip(calls, racing.race(turns, args.seconds, args.rounds).T.tolist()))
            paths[batch].write_text(json.dumps({"format": FORMAT, "work": batch * multiply_adds(one), "ms": times}))
    return {batch: json.loads(path.read_bytes()) for batch, path in paths.items()}


def figures(race: dict[str, Any]) -> dict[str, float]:
    times = {name: np.array(values) for name, values in race["ms"].items()}

    def gain(over: str, of: str) -> float:
        return float(np.median(times[over] / times[of]))

    found = {
        own: min(gain(name, f"{own} ours") for name in times.keys() & {f"{own} onnx", f"{own} torch"}) for own in OURS
    }
    found["noise"] = gain("noise", "openvino-fp32 onnx")
    best = min((f"{own} ours" for own in OURS[:2]), key=lambda name: np.median(times[name]))
    found |= {f"best FP32 over {route}": gain(route, best) for route in ("eager", "compiled") if route in times}
    found["time over floor"] = gain(best, "peak") * SIDE**3 / race["work"]
    found |= {"G multiply-adds": race["work"] / 1e9, "peak, G a second": SIDE**3 / 1e6 / np.median(times["peak"])}
    return found | {"best FP32, ms": float(np.median(times[best])), "rounds": len(times[best])}


def main() -> None:
    parser = arguments(__doc__, list(MODELS))
    parser.set_defaults(work=Path("build/race"))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--seconds", type=float, default=60, help="the least for each race")
    parser.add_argument("--rounds", type=int, default=5, help="the least for each race")
    parser.add_argument("--pytorch", action="store_true")
    parser.add_argument("--again", action="store_true")
    args = parser.parse_args()
    races = {name: raced(name, args) for name in args.models}
    print(host.cpu())
    for batch in args.batches:
        rows = {name: figures(found[batch]) for name, found in races.items()}
        columns = [column for column in rows[args.models[0]] if all(column in row for row in rows.values())]
        print(f"\n| batch {batch} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for name, row in rows.items():
            print(f"| {name} | {' | '.join(f'{round(row[column], 2):g}' for column in columns)} |")
        means = (statistics.geometric_mean(row[own] for row in rows.values()) for own in OURS)
        print(f"| geometric mean | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
