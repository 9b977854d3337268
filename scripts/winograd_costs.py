"""Fits the costs by which a layer is given Winograd's convolution, for each CPU runtime. Run it on a quiet machine.

python scripts/winograd_costs.py

It times stacks of one and three layers each way, and prints the `COSTS` of each backend. Before each call the caches
are filled with something else, since a whole model's weights do not stay in them.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import time
from typing import Any

import numpy as np
import onnx_ir as ir
from enginesmith import backends
from enginesmith.backends.passes import Costs
from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed import linear, winograd
from enginesmith.core import host
from scipy import optimize

# Inputs, outputs, the image's side, and the number of layers.
STACKS = [
    (16, 16, 80, 3), (32, 32, 40, 1), (32, 32, 128, 3), (48, 48, 56, 1), (64, 64, 20, 1), (64, 64, 20, 3),
    (64, 64, 56, 1), (64, 64, 56, 3), (64, 64, 112, 1), (64, 64, 80, 1), (96, 32, 64, 1), (96, 96, 28, 3),
    (128, 32, 14, 1), (128, 32, 28, 1), (128, 32, 56, 1), (128, 128, 7, 3), (128, 128, 28, 1), (128, 128, 56, 3),
    (192, 192, 14, 3), (256, 64, 20, 1), (256, 256, 14, 1), (256, 256, 28, 1), (384, 384, 8, 1), (512, 512, 7, 3),
    (512, 512, 14, 1),
]  # fmt: skip
FITTED = [field.name for field in dataclasses.fields(Costs) if field.default is dataclasses.MISSING] + ["first_weight"]
ENDS, ROUNDS = 16, 6


def stack(given: int, made: int, side: int, depth: int) -> ir.Model:
    """Between 1x1 convolutions, so that it starts and ends in the runtime's own layout."""
    x, rng = ir.val("x", ir.DataType.FLOAT, ["batch", ENDS, side, side]), np.random.default_rng(0)
    model = ir.Model(ir.Graph([x], [], nodes=[], opset_imports={"": 20}, name="stack"), ir_version=10)
    g, widths = Builder(model), [ENDS, given, *[made] * depth, ENDS]
    for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        kernel = 3 if 0 < index <= depth else 1
        weights = rng.standard_normal((outputs, inputs, kernel, kernel), np.float32) / (kernel * inputs**0.5)
        x = g.Relu(g.Conv(x, weights, np.ones(outputs, np.float32), pads=[kernel // 2] * 4))
    model.graph.extend(g.nodes)
    model.graph.outputs.append(x)
    return model


def everywhere(costs: Costs) -> Costs:
    """By these costs, Winograd's convolution always pays."""
    free: dict[str, Any] = dict.fromkeys(FITTED, 0) | {"direct": 1, "least_tiles": 0, "border": 0}
    return dataclasses.replace(costs, **free)


def _only(step: int, costs: Costs) -> Costs:
    return dataclasses.replace(costs, steps=(step,))


def measured(backend: Any, costs: Costs, shape: tuple[int, int, int, int]) -> dict[int | None, tuple[Any, float]]:
    """The amounts of each cost and the nanoseconds, of the direct way and of each step that suits the stack."""
    (given, made, side, _), amounts, runners = shape, {}, {}
    layers = [one for one in map(linear.layer, stack(*shape).graph) if one and not one.is_pointwise]
    steps = [step for step in (4, 2)[: 1 if side > 28 else 2] if winograd.step_of(layers[0], _only(step, costs))]
    for step in (None, *steps):
        ends = (given + made) * side**2
        amounts[step] = collections.Counter({"ends": ends, "call": 1, "crossing": ends if step else 0})
        for layer in layers:
            amounts[step].update(winograd.amounts(layer, step, costs))
        winograd.apply(model := stack(*shape), _only(step, everywhere(costs)) if step else None)
        tidying.sweep(model)
        with files.temporary(model) as path:
            runners[step] = backends.driver(backend.setup()).open_artifact(path, backend.setup())
    inputs, ballast = {"x": np.ones((1, ENDS, side, side), np.float32)}, np.ones(1 << 23, np.float32)
    times = collections.defaultdict(list)
    for _, step, turn in itertools.product(range(3), runners, range(ROUNDS)):
        time.sleep(0.04 * (not turn))  # until the other's threads stop spinning
        ballast.max()
        start = time.perf_counter_ns()
        runners[step](inputs)
        times[step].append(time.perf_counter_ns() - start)
    return {step: (amounts[step], float(np.quantile(times[step], 0.25))) for step in runners}


def fit(relative: np.ndarray) -> np.ndarray:
    """The costs that bring each row's sum nearest to 1. A timing that was disturbed counts for little."""
    units = np.where(relative.any(0), relative.max(0), np.inf)
    scaled, start = relative / units, np.full(relative.shape[1], 0.3)
    found = optimize.least_squares(lambda x: np.log(scaled @ x), start, bounds=(0, np.inf), loss="cauchy", f_scale=0.1)
    return np.asarray(found.x / units)


def main() -> None:
    print(host.cpu())
    for backend, costs in (
        (backends.OPENVINO, backends.openvino.COSTS),
        (backends.ONNXRUNTIME, backends.onnxruntime.COSTS),
    ):
        stacks, names = {shape: measured(backend, costs, shape) for shape in STACKS}, (*FITTED, "ends", "call")
        ways = [way for found in stacks.values() for way in found.values()]
        relative = np.array([[amounts[name] / took for name in names] for amounts, took in ways])
        fitted = fit(relative)
        for shape, found in stacks.items():
            expected = {step: fitted @ [amounts[name] for name in names] for step, (amounts, _) in found.items()}
            direct = found.pop(None)[1]
            gains = (
                f"{n}: {direct / took:.2f}x, fitted {expected[None] / expected[n]:.2f}x"
                for n, (_, took) in found.items()
            )
            print(f"{shape}: {direct / 1e6:.2f} ms", *gains, sep=" | ")
        print(f"{backend.name}: Costs({', '.join(f'{name}={cost:.3g}' for name, cost in zip(FITTED, fitted))})")
        print(f"median error of the fit: {np.median(abs(relative @ fitted - 1)):.0%}", flush=True)


if __name__ == "__main__":
    main()
