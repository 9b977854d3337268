"""One-node graphs on integers past 2^24, 2^31 and 2^53, where a runtime that computes in floats or in 32 bits errs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from enginesmith.compiler.support.ranges import PAST_24, PAST_31, PAST_53
from onnx import TensorProto, helper
from operator_cases import Case, dynamic, make

COUNT = 2048
_PAIRS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Sub")


def large_integers() -> Iterator[tuple[str, Case]]:
    """Each case with its condition. Every number stays short of the next, and neighbours differ by 1 or 2."""
    yield from ((PAST_24, case) for case in _cases("int32", 31))
    for past, bits in ((PAST_24, 31), (PAST_31, 50), (PAST_53, 62)):
        yield from ((past, case) for case in _cases("int64", bits))


def _cases(dtype: str, bits: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def case(op: str, *operands: Any, live: int = 1, outputs: int = 1, **attributes: Any) -> Case:
        arrays = {f"x{index}": np.asarray(x) for index, x in enumerate(operands)}
        node = helper.make_node(op, list(arrays), [f"y{index}" for index in range(outputs)], **attributes)
        items = list(arrays.items())
        name = f"large_{op}_{dtype}_{bits}_{live}_{attributes}_{[(str(x.dtype), x.shape) for x in arrays.values()]}"
        return make(name, [node], 20, dict(items[:live]), dict(items[live:]))

    def small(low: int, high: int, *shape: int) -> np.ndarray:
        return rng.integers(low, high, shape).astype(dtype)

    def large(*shape: int, spare: int = 0) -> np.ndarray:
        return small(2 ** (bits - 1 - spare), 2 ** (bits - spare) - 4, *shape)

    x = large(COUNT) * rng.choice([-1, 1], COUNT).astype(dtype)
    near, rows = (
        x + small(-1, 2, COUNT),
        large(64, 1) + rng.permuted(np.tile(np.arange(4), (64, 1)), axis=1).astype(dtype),
    )
    for live in (1, 2):
        yield from (case(op, x, near, live=live) for op in _PAIRS)
        yield from (case(f"Bitwise{op}", x, near, live=live) for op in ("And", "Or", "Xor"))
        for shape in ((), (COUNT,)):
            yield from (case(op, x, small(3, 99, *shape), live=live) for op in ("Div", "Mod"))
            yield case("Mod", x, small(3, 99, *shape), live=live, fmod=1)
            yield case("Add", x, small(1, 3, *shape), live=live)
            yield case("Mul", x // 8, small(3, 8, *shape), live=live)
        yield case("Pow", small(2 ** (bits // 2 - 1), 2 ** (bits // 2), COUNT), small(2, 3), live=live)
        yield case("MatMul", large(64, 4, spare=4), small(1, 4, 4, 4), live=live)
    yield case("Einsum", large(64, 4, spare=4), small(1, 4, 4, 4), live=2, equation="ij,jk->ik")
    yield from (case(op, x) for op in ("Neg", "Abs", "Sign", "Relu", "BitwiseNot", "Identity"))
    yield case("Clip", x, -large(), large())
    yield case("Where", rng.random(COUNT) > 0.5, x, near, live=3)
    fused = [helper.make_node("Not", ["c"], ["d"]), helper.make_node("Where", ["d", "a", "b"], ["y"])]
    yield dynamic(make(f"large_Where_after_Not_{dtype}_{bits}", fused, 20, {"c": x > 0, "a": x, "b": near}, {}))
    yield from (case(op, large(64, 4, spare=2), [1]) for op in ("ReduceSum", "ReduceL1"))
    yield case("ReduceMean", large(64, 4, spare=2) // 4 * 4, [1])
    yield case("ReduceProd", small(2 ** (bits // 2 - 1), 2 ** (bits // 2), 64, 2), [1])
    yield case("CumSum", large(64, 4, spare=2), 1)
    yield from (case(op, rows, [1]) for op in ("ReduceMax", "ReduceMin"))
    yield from (case(op, rows, axis=1) for op in ("ArgMax", "ArgMin"))
    yield case("TopK", rows, [2], outputs=2)
    yield case("Unique", rows.ravel())
    yield case("Range", start := large(), start + 3, small(1, 2), live=3)
    yield case("Cast", x, to=TensorProto.INT32 if dtype == "int64" and bits < 32 else TensorProto.INT64)
    yield from (case("Cast", x, to=to) for to in (TensorProto.FLOAT, TensorProto.BOOL))
    for real in (np.float32, np.float64):
        yield case("Cast", x.astype(real), to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    index = rng.permuted(np.tile(np.arange(4), (64, 1)), axis=1)
    yield from (case("Gather", rows, [3, 1], live=live) for live in (1, 2))
    yield case("GatherElements", rows, index, axis=1)
    yield case("GatherND", rows, [[3], [1]])
    for reduction in ("none", "add", "max"):
        yield case("ScatterElements", rows // 2, index, rows // 2, live=3, axis=1, reduction=reduction)
        yield case("ScatterND", rows // 2, [[3], [1]], rows[:2] // 2, live=3, reduction=reduction)
    yield case("Concat", rows, rows, live=2, axis=1)
    yield case("Split", rows, outputs=2, num_outputs=2)
    yield from (case(op, rows) for op in ("Transpose", "Flatten", "Trilu"))
    yield case("Expand", rows, [2, 64, 4])
    yield case("Reshape", rows, [-1])
    yield case("Unsqueeze", rows, [0])
    yield case("Squeeze", rows[:1], [0])
    yield case("Tile", rows, [1, 2])
    yield case("Slice", rows, [1], [9])
    yield case("Pad", rows, [0, 1, 0, 1])
