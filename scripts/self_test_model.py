"""Write the model of `enginesmith doctor --self-test`: a graph for each precision, and samples with their answers.

    python scripts/self_test_model.py

It has a convolution, an embedding, a layer norm and attention. Every precision holds its weights exactly, so that an
engine's error is that of its own arithmetic. The answers are those of ONNX's reference evaluator on the FP32 graph.
"""

from __future__ import annotations

import shutil
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from enginesmith.core.samples import Sample, SampleSet, generate
from enginesmith.core.storage import GRAPH
from enginesmith.stages.self_test import MODEL, SIGNATURE
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

# The type that each precision computes in, the one that its products' inputs are rounded to, and its largest value.
FORMS: dict[str, tuple[Any, Any, int]] = {
    "fp32": (np.float32, None, 0),
    "fp16": (np.float16, None, 0),
    "bf16": (ml_dtypes.bfloat16, None, 0),
    "int8": (np.float32, np.int8, 127),
    "fp8": (np.float32, ml_dtypes.float8_e4m3fn, 448),
    "int4": (np.float16, ml_dtypes.int4, 0),
}
OPSETS = {"int4": 21, "bf16": 22}  # the first with blocks, and with a Conv in BF16
BLOCK = 32
# A CUDA graph is captured at the second call of a shape and replayed at the third. 1 and 8 have a profile each.
SIZES = [(1, 2), (3, 3), (3, 3), (3, 3), (8, 4), (8, 6), (1, 4)]


class Graph:
    def __init__(self, precision: str) -> None:
        self.floats, self.levels, self.top = FORMS[precision]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any, dtype: Any = None) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values).astype(dtype or self.floats), name))
        return name

    def cast(self, x: str, dtype: Any) -> str:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return x if self.floats is np.float32 else self.node("Cast", x, to=kind)

    def rounded(self, x: str, reach: float) -> str:
        """An input of a product, whose values lie within `reach`."""
        if not self.top:
            return x
        grid = self.constant(reach / self.top), self.constant(0, self.levels)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid), *grid)

    def weights(self, shape: tuple[int, ...], step: float) -> str:
        levels = self.rng.integers(-7, 8, shape)
        if self.top:
            grid = self.constant(step), self.constant(0, self.levels)
            return self.node("DequantizeLinear", self.constant(levels, self.levels), *grid)
        if self.levels and len(shape) == 2:
            steps = self.constant(np.full((shape[0] // BLOCK, shape[1]), step))
            return self.node("DequantizeLinear", self.constant(levels, self.levels), steps, axis=0, block_size=BLOCK)
        return self.constant(levels * step)


def model(precision: str) -> onnx.ModelProto:
    g = Graph(precision)
    image = g.rounded(g.cast("image", g.floats), 1)
    x = g.node("Relu", g.node("Conv", image, g.weights((32, 16, 3, 3), 1 / 32), pads=[1] * 4))
    x = g.node("Transpose", g.node("Reshape", x, g.constant([0, 32, -1], np.int64)), perm=[0, 2, 1])
    embedded = g.node("Gather", g.constant(g.rng.integers(-7, 8, (10, 1, 32)) / 8), "label")
    x = g.node("LayerNormalization", g.node("Add", x, embedded), g.constant(np.ones(32)), g.constant(np.zeros(32)))
    x = g.rounded(x, 4.5)
    queries, keys, values = (g.node("MatMul", x, g.weights((32, 64), 1 / 32)) for _ in range(3))
    scores = g.node("Mul", g.node("MatMul", queries, g.node("Transpose", keys, perm=[0, 2, 1])), g.constant(1 / 4))
    x = g.node("MatMul", g.node("Softmax", scores), values)
    x = g.node("MatMul", g.rounded(x, 3), g.weights((64, 32), 1 / 32))
    g.cast(g.node("ReduceMean", x, g.constant([1], np.int64), keepdims=0), np.float32)
    g.nodes[-1].output[0] = "features"
    inputs, outputs = (
        [
            helper.make_tensor_value_info(s.name, helper.np_dtype_to_tensor_dtype(np.dtype(s.dtype)), s.shape)
            for s in side
        ]
        for side in (SIGNATURE.inputs, SIGNATURE.outputs)
    )
    graph = helper.make_graph(g.nodes, "self_test", inputs, outputs, g.constants)
    made = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSETS.get(precision, 20))])
    onnx.checker.check_model(made, full_check=True)
    return made


def main() -> None:
    shutil.rmtree(MODEL, ignore_errors=True)
    for precision in FORMS:
        (MODEL / precision).mkdir(parents=True)
        onnx.save(model(precision), MODEL / precision / GRAPH)
    reference, rng, samples = ReferenceEvaluator(model("fp32")), np.random.default_rng(1), SampleSet(MODEL / "held_out")
    for batch, rows in SIZES:
        inputs = generate(SIGNATURE, {"batch": batch, "rows": rows}, rng)
        samples.add(Sample(inputs, {"features": reference.run(None, inputs)[0]}, kind="held_out"))


if __name__ == "__main__":
    main()
