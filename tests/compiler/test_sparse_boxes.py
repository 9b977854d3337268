"""Boxes that are computed only where a candidate passes equal those that are computed everywhere."""

import numpy as np
import onnx
import onnx_ir as ir
import openvino
import pytest
from enginesmith.compiler import steps
from enginesmith.compiler.graphs import tidying
from enginesmith.compiler.speed import borders, sparse_boxes
from enginesmith.config.steps import After
from onnxruntime import InferenceSession

LEVEL = """
    a# = Conv<pads=[1, 1, 1, 1]>(x#, first, bias)
    s# = Sigmoid(a#)
    m# = Mul(a#, s#)
    b# = Conv<SECOND>(m#, second, bias)
    r# = Relu(b#)
    c# = Conv(r#, last)
    v# = Reshape(c#, flat#)
"""
HEAD = """
    joined = Concat<axis=-1>(v0, v1)
    bins = Reshape(joined, by_bin)
    turned = Transpose<perm=[0, 2, 1, 3]>(bins)
    shares = Softmax<axis=SOFTMAX>(turned)
    means = Conv(shares, ramp)
    sides = Reshape(means, by_side)
    near, far = Split<axis=1, num_outputs=2>(sides)
    centre = Add(anchors, near)
    both = Concat<axis=1>(centre, far)
    scaled = Mul(both, strides)
    y = Concat<axis=1>(scaled, given)
"""
SHAPES = {"first": (8, 3, 3, 3), "bias": (8,), "last": (8, 8, 1, 1), "ramp": (1, 2, 1, 1), "anchors": (1, 2, 41)}
SIZES = {"flat0": [-1, 8, 35], "flat1": [-1, 8, 6], "by_bin": [-1, 4, 2, 41], "by_side": [-1, 4, 41]}


def detector(second="pads=[1, 2, 1, 2]", kernel=(8, 8, 3, 5), softmax=1, min_score=0.5):
    """A head like YOLO's on two maps, whose scores are an input."""
    body = "".join(LEVEL.replace("#", level) for level in "01").replace("SECOND", second)
    ports = "(float[batch, 3, 5, 7] x0, float[batch, 3, 3, 2] x1, float[batch, 2, 41] given) => (float[batch, 6, 41] y)"
    text = f'<ir_version: 9, opset_import: ["": 20]> g {ports} {{ {body} {HEAD.replace("SOFTMAX", str(softmax))} }}'
    proto, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    shapes = SHAPES | {"second": kernel, "strides": (1, 41)}
    constants = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    constants |= {name: abs(constants[name]) * 20 for name in ("ramp", "anchors", "strides")}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(x), n) for n, x in (constants | SIZES).items())
    tidying.infer_types(model := ir.from_proto(proto))
    step = After.model_validate({"detections": {"decode": "yolo", "min_score": min_score, "iou": 0.9, "limit": 41}})
    model.graph.inputs[0].shape = ir.Shape(["batch", 3, 5, 7])
    steps.attach(model, list(model.graph.inputs), "x0", None, step, ["y"], None)
    for node in model.graph:  # the frame is 5 x 7, and clipping to that would hide most faults
        if node.op_type == "Min" and node.outputs[0].shape is not None and len(node.outputs[0].shape) == 3:
            node.replace_input_with(1, node.inputs[0])
    return model


def sped_up(model):
    borders.raise_borders(model)
    count = sparse_boxes.apply(model)
    tidying.sweep(model)
    borders.remove_borders(model)
    return count


def assert_same(before, after):
    rng, (before, after) = np.random.default_rng(1), (ir.to_proto(one).SerializeToString() for one in (before, after))
    whole, sparse = (InferenceSession(one, providers=["CPUExecutionProvider"]) for one in (before, after))
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(after), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for batch, share in ((1, 0), (3, 0.03), (2, 0.3), (1, 1), (2, 0)):
        inputs = {"x0": rng.normal(size=(batch, 3, 5, 7)), "x1": rng.normal(size=(batch, 3, 3, 2))}
        inputs["given"] = rng.uniform(0.6, 1, (batch, 2, 41)) * (rng.random((batch, 1, 41)) < share)
        inputs = {name: x.astype(np.float32) for name, x in inputs.items()}
        wanted = whole.run(None, inputs)
        assert wanted[0].any() == bool(share)
        for got in (sparse.run(None, inputs), compiled(inputs).to_tuple()):
            for one, other in zip(got, wanted):
                np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({}, 6),
        ({"second": "pads=[0, 0, 0, 0]", "kernel": (8, 8, 1, 1)}, 6),
        ({"second": "pads=[1, 1, 1, 1], group=8", "kernel": (8, 1, 3, 3)}, 2),
        ({"second": "pads=[2, 2, 2, 2], dilations=[2, 2]", "kernel": (8, 8, 3, 3)}, 2),
        ({"second": "pads=[2, 2, 0, 0]", "kernel": (8, 8, 3, 3)}, 2),
        ({"softmax": 3}, 0),  # over the candidates, so that each box needs all
        ({"min_score": 0.001}, 0),
    ],
)
def test_only_what_follows_from_a_few_positions_is_left_out(keys, count):
    model = detector(**keys)
    assert sped_up(model) == count
    assert_same(detector(**keys), model)
