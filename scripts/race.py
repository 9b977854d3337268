"""Race our engines against the vendors' stock routes, eager PyTorch and torch.compile.

python scripts/race.py IMAGES [--models volo] [--batches 1]

All contestants of a model take turns in one shuffled race, and each figure is the median ratio within a round. The
baseline of a column is the faster of its stock routes. `noise` is a stock engine against a second copy of itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from contenders import MODELS, Contenders, arguments
from enginesmith.core import host
from enginesmith.core.samples import Arrays
from enginesmith.measure import racing
from int8_accuracy import opened

OURS = ("openvino-fp32", "openvino-int8", "onnxruntime-fp32")
COLUMNS = ("model", "batch", *OURS, "noise", "best FP32 over eager", "over torch.compile", "rounds")


def field(one: Contenders) -> dict[tuple[str, str], Callable[[Arrays], Any]]:
    """By (target, route)."""
    import onnxruntime as ort

    calls = {(t.name, "ours"): opened(t.backend, one.out / str(t.artifact)) for t in one.ours(*OURS)}
    for route in ("onnx", "torch"):
        calls["openvino-fp32", route] = opened("openvino", one.stock_openvino(route))
        calls["openvino-int8", route] = opened("openvino", one.stock_nncf(route))
    calls["noise", "onnx"] = opened("openvino", one.stock_openvino("onnx"))
    session = ort.InferenceSession(one.stock_onnx(), providers=["CPUExecutionProvider"])
    calls["onnxruntime-fp32", "onnx"] = functools.partial(session.run, None)
    for route, module in (("eager", one.subject), ("compiled", torch.compile(one.subject, dynamic=False))):
        calls["pytorch", route] = torch.no_grad()(lambda x, module=module: module(*map(torch.from_numpy, x.values())))
    return calls


def figures(names: list[tuple[str, str]], times: np.ndarray) -> list[str]:
    def gain(over: tuple[str, str], of: tuple[str, str]) -> float:
        return racing.ratio(times, names.index(over), names.index(of))[0]

    cells = []
    for target in OURS:
        ratio, route = min(
            (gain(name, (target, "ours")), name[1]) for name in names if name[0] == target and name[1] != "ours"
        )
        cells.append(f"{ratio:.2f}x ({route})")
    cells.append(f"{gain(('noise', 'onnx'), ('openvino-fp32', 'onnx')):.2f}x")
    floats = [(target, "ours") for target in OURS if target.endswith("fp32")]
    return cells + [f"{max(gain(('pytorch', route), own) for own in floats):.2f}x" for route in ("eager", "compiled")]


def main() -> None:
    parser = arguments(__doc__, list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--seconds", type=float, default=60, help="for each race; 0 only builds and compiles")
    args = parser.parse_args()
    print(f"{host.cpu()}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in args.models:
        calls = field(one := Contenders(name, args.images, args.work))
        for batch in args.batches:
            inputs = one.example(batch)
            if not args.seconds:
                calls["pytorch", "compiled"](inputs)
                continue
            times = racing.race([functools.partial(call, inputs) for call in calls.values()], args.seconds, rounds=5)
            print(f"| {' | '.join([name, str(batch), *figures(list(calls), times), str(len(times))])} |", flush=True)


if __name__ == "__main__":
    main()
