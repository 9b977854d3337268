"""Fits the costs by which a layer is given Winograd's convolution, for each CPU runtime. Run it on a quiet machine.

python scripts/winograd_costs.py

It times stacks of one and three layers both ways, and prints the `COSTS` of each backend. Before each call the caches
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
    (64, 64, 56, 1), (64, 64, 56, 3), (64, 64, 112, 1), (64, 128, 56, 1), (96, 32, 64, 1), (96, 96, 28, 3),
    (128, 32, 14, 1), (128, 32, 28, 1), (128, 32, 56, 1), (128, 128, 7, 3), (128, 128, 28, 1), (128, 128, 56, 3),
    (192, 192, 14, 3), (256, 64, 20, 1), (256, 256, 14, 1), (256, 256, 28, 1), (384, 384, 7, 1), (512, 512, 14, 1),
]  # fmt: skip
FITTED = [field.name for field in dataclasses.fields(Costs) if field.default is dataclasses.MISSING]
ENDS, ROUNDS = 16, 9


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


def measured(backend: Any, costs: Costs, shape: tuple[int, int, int, int]) -> tuple[list[Any], np.ndarray]:
    """The amounts of each cost and the nanoseconds, of the direct way and of Winograd's."""
    model, runners, (given, made, side, _) = stack(*shape), [], shape
    ends = {"ends": (given + made) * side**2, "call": 1}
    amounts = [collections.Counter(ends), collections.Counter(ends | {"crossing": ends["ends"]})]
    for layer in (one for one in map(linear.layer, model.graph) if one and not one.is_pointwise):
        for total, own in zip(amounts, winograd.amounts(layer)):
            total.update(own)
    for way in (None, everywhere(costs)):
        winograd.apply(model, way)
        tidying.sweep(model)
        with files.temporary(model.clone()) as path:
            runners.append(backends.driver(backend.setup()).open_artifact(path, backend.setup()))
    inputs, ballast = {"x": np.ones((1, ENDS, side, side), np.float32)}, np.ones(1 << 23, np.float32)
    times = np.empty((2, 2, ROUNDS))
    for turn in np.ndindex(times.shape):
        time.sleep(0.04 * (not turn[2]))  # until the other's threads stop spinning
        ballast.max()
        start = time.perf_counter_ns()
        runners[turn[1]](inputs)
        times[turn] = time.perf_counter_ns() - start
    return amounts, np.quantile(times, 0.25, (0, 2))


def fit(relative: np.ndarray) -> np.ndarray:
    """The costs that bring each row's sum nearest to 1. A timing that was disturbed counts for little."""
    scaled, start = relative / relative.max(0), np.full(relative.shape[1], 0.3)
    found = optimize.least_squares(lambda x: np.log(scaled @ x), start, bounds=(0, np.inf), loss="cauchy", f_scale=0.1)
    return np.asarray(found.x / relative.max(0))


def main() -> None:
    print(host.cpu())
    for backend, costs in (
        (backends.OPENVINO, backends.openvino.COSTS),
        (backends.ONNXRUNTIME, backends.onnxruntime.COSTS),
    ):
        amounts, times = zip(*(measured(backend, costs, shape) for shape in STACKS))
        table = np.array([[one[name] for name in (*FITTED, "ends", "call")] for pair in amounts for one in pair], float)
        relative = table / np.ravel(times)[:, None]
        fitted = fit(relative)
        for shape, took, expected in zip(STACKS, times, (table @ fitted).reshape(-1, 2)):
            print(f"{shape}: {took[0] / 1e6:.2f} ms, {took[0] / took[1]:.2f}x; fitted {expected[0] / expected[1]:.2f}x")
        print(f"{backend.name}: Costs({', '.join(f'{cost:.3g}' for cost in fitted[: len(FITTED)])})")
        print(f"median error of the fit: {np.median(abs(relative @ fitted - 1)):.0%}", flush=True)


if __name__ == "__main__":
    main()
