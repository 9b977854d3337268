"""TensorRT's own passes: what its compiler fuses with them, what they leave alone, and the race of forms on a card."""

import collections
import dataclasses
import re
import time

import fuzz
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from enginesmith import backends
from enginesmith.backends import TENSORRT, Capability, Form
from enginesmith.compiler import speed
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.precision import half, layers, ranges
from enginesmith.core.records import Signature
from enginesmith.core.samples import Sample
from tensorrt_layers import layers as compiled

from tests.backends import toy
from tests.compiler.test_rewrites import run

SHAPES = {"wq": (32, 32), "wk": (32, 32), "wv": (32, 32), "wo": (32, 32), "bq": (32,), "bv": (32,), "bo": (32,)}
SHAPES |= {"wj": (32, 96), "gain": (32,), "filters": (8, 8, 3, 3)}
SHAPES |= {f"w{index}": (32, 32, 1, 1) for index in range(4)}
ATTENTION = """g (float[batch,8,32] x) => (float[batch,8,32] y)
    <int64[4] heads = {0, 0, 2, 16}, int64[3] merged = {0, 0, 32}, int64[4] flags = {0, 1, 8, 1}, int64 first = {0},
     float root = {4}, float zero = {0}> {
    column = Gather<axis=2>(x, first) low = Less(column, zero) blind = Reshape(low, flags)
    [q] q0 = MatMul(x, wq) q1 = Add(q0, bq) q2 = Reshape(q1, heads) q = Transpose<perm=[0,2,1,3]>(q2)
    [k] k0 = MatMul(x, wk) k2 = Reshape(k0, heads) k = Transpose<perm=[0,2,3,1]>(k2)
    [v] v0 = MatMul(x, wv) v1 = Add(bv, v0) v2 = Reshape(v1, heads) v = Transpose<perm=[0,2,1,3]>(v2)
    s = MatMul(q, k) t = Div(s, root) p = Softmax(t) a = MatMul(p, v) b = Where(blind, zero, a)
    c = Transpose<perm=[0,2,1,3]>(b) d = Reshape(c, merged) e = MatMul(d, wo) f = Add(e, bo) r = Add(f, x)
    y = LayerNormalization(r, gain) }"""
PROJECTIONS = re.search(r"(?s)\[q\].*\(v2\)", ATTENTION)[0]
JOINT = ATTENTION.replace(
    PROJECTIONS,
    """j = MatMul(x, wj) q1, k1, v1 = Split<axis=2, num_outputs=3>(j) q2 = Reshape(q1, heads) k2 = Reshape(k1, heads)
    v2 = Reshape(v1, heads) q = Transpose<perm=[0,2,1,3]>(q2) k = Transpose<perm=[0,2,3,1]>(k2)
    v = Transpose<perm=[0,2,1,3]>(v2)""",
)
FIRST_TOKEN = ATTENTION.replace("float[batch,8,32] y", "float[batch,32] y").replace(
    "y = LayerNormalization(r, gain)", "n = LayerNormalization(r, gain) o = Gather<axis=1>(n, first) y = Neg(o)"
)
CONVOLUTIONS = """g (float[batch,8,8,8] x) => (float[batch,8,4,4] y) {
    c = Conv(x, filters) %s y = Conv(a, filters) }"""
MISH = ("a = Mish(c)", "s = Softplus(c) t = Tanh(s) a = Mul(t, c)")
DIMS = {"batch": {"min": 1, "max": 4}}


def parsed(text):
    proto, rng = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}'), np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.3, shape) for name, shape in SHAPES.items() if re.search(rf"\b{name}\b", text)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    for index, node in enumerate((model := ir.from_proto(proto)).graph):
        node.metadata_props[nodes.MODULE], node.name = node.name or "", f"node{index}"
    tidying.infer_types(model)
    return model


def inputs_of(model, size=1):
    return {"x": np.random.default_rng(1).normal(0, size, (3, *model.graph.inputs[0].shape[1:])).astype(np.float32)}


def passed(text, size=1):
    """The graph after TensorRT's passes, and those that acted. Its results may not change."""
    model = parsed(text)
    before = run(model.clone(), inputs := inputs_of(model, size))
    counts = speed.apply(model, TENSORRT.without_passes, TENSORRT.with_passes)
    for got, want in zip(run(model.clone(), inputs), before, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * size * np.abs(want).max())
    return model, counts


def in_fp16(model, size=1):
    """TensorRT-RTX's layers, with what the ranges forbid left in FP32."""
    unsafe = ranges.unsafe_nodes(model, ranges.measure(model, [Sample(inputs_of(model, size), {})]))
    half.convert(model, set(half.candidates(model)) - unsafe)
    spec = {"name": "x", "dtype": "float32", "shape": ["batch", *model.graph.inputs[0].shape[1:]]}
    with files.temporary(model) as path:
        return compiled(path, Signature(inputs=[spec], dims=DIMS))


@pytest.mark.parametrize("text", [ATTENTION, JOINT], ids=["three layers", "one layer"])
def test_attention_is_fused_with_three_kernels_fewer_around_it(text):
    model, counts = passed(text)
    assert {"scaled queries", "scales", "joint projections", "late zeros"} <= counts.keys()
    stock, ours = in_fp16(parsed(text)), in_fp16(model)
    assert [sum(layer.is_attention for layer in one) for one in (stock, ours)] == [1, 1]
    assert len(ours) <= len(stock) - 3, (stock, ours)
    assert "Sele" in ours[-1].name and "Sqrt" in ours[-1].name  # the zeros and the norm share a kernel


def test_heads_that_are_worked_on_before_they_are_transposed_are_joined_too():
    text = ATTENTION.replace("k = Transpose<perm=[0,2,3,1]>(k2)", "k3 = Tanh(k2) k = Transpose<perm=[0,2,3,1]>(k3)")
    assert "joint projections" in passed(text)[1]


def test_attention_stays_fused_where_only_unscaled_scores_are_too_large_for_fp16():
    stock, ours = (in_fp16(model, 22) for model in (parsed(ATTENTION), passed(ATTENTION, 22)[0]))
    assert [sum(layer.is_attention for layer in one) for one in (stock, ours)] == [0, 1]


@pytest.mark.parametrize("mish", MISH)
def test_mish_joins_its_convolution_and_holds_far_from_zero(mish):
    passed(CONVOLUTIONS % mish, 30)
    stock, ours = in_fp16(parsed(CONVOLUTIONS % mish)), in_fp16(passed(CONVOLUTIONS % mish)[0])
    assert len(ours) == len(stock) - 1 and any(layer.name.startswith("CorrSigm") for layer in ours)


def test_norms_and_activations_need_no_pass_even_when_they_are_written_out():
    text = """g (float[batch,8,32] x) => (float[batch,8,32] y)
        <int64[1] last = {-1}, float two = {2}, float tiny = {0.001}, float one = {1}, float root = {1.4142135}> {
        a = MatMul(x, wq) mean = ReduceMean(a, last) d = Sub(a, mean) square = Pow(d, two) v = ReduceMean(square, last)
        e = Add(v, tiny) s = Sqrt(e) n = Div(d, s) b = MatMul(n, wk) c = Add(b, bq)
        f = Div(c, root) h = Erf(f) i = Add(h, one) j = Mul(c, i) gelu = Div(j, two) y = MatMul(gelu, wo) }"""
    names = [layer.name for layer in in_fp16(passed(text)[0])]
    assert any(re.search("Mean.*Mean.*Sqrt.*Div", name) for name in names), names
    assert any(re.match("FcAdd.*Erf", name) for name in names), names
    assert "CorrSilu" in [layer.name for layer in in_fp16(passed(CONVOLUTIONS % "s = Sigmoid(c) a = Mul(c, s)")[0])]


def test_between_int8_convolutions_the_scales_skip_activation_and_rounding_are_one_kernel(project):
    text = """g (float[batch,32,4,4] x) => (float[batch,32,4,4] y) {
        a = Conv(x, w0) b = Relu(a) c = Conv(b, w1) d = Relu(c) e = Conv(d, w2) f = Add(e, b) h = Relu(f)
        y = Conv(h, w3) }"""
    target, _ = deployed(project, text, {"backend": "tensorrt", "precision": "int8", "optional": True}, stand_ins=True)
    kinds = [layer.kind for layer in compiled(project.result.folder / target.graph, project.result.report.signature)]
    assert target.reduction.int8_share == 1 and kinds[kinds.index("correlation") :] == ["correlation", "kgen"] * 4


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [
        ("Where(blind, zero, a)", "Where(blind, root, a)", "late zeros"),
        ("low = Less(column, zero) blind = Reshape(low, flags)", "", "late zeros"),
        ("r = Add(f, x)", "r = Add(f, d)", "late zeros"),
        ("p = Softmax(t)", "u = Softmax(t) p = Add(u, s)", "scaled queries"),
        ("Div(s, root)", "Div(root, s)", "scaled queries"),
        ("MatMul(x, wk)", "MatMul(x, wv)", "joint projections"),
    ],
    ids=["not zero", "a mask for each head", "read twice", "unscaled scores read", "no scale", "shared weights"],
)
def test_what_only_looks_like_a_pattern_is_left_alone(old, new, left):
    text = (
        ATTENTION.replace(old, new) if new else ATTENTION.replace("b = Where(blind,", "z = Less(a, zero) b = Where(z,")
    )
    assert left not in passed(text)[1]


def test_cpu_backends_get_none_of_these_passes():
    assert set(TENSORRT.with_passes) <= speed.ON_REQUEST <= speed.PASSES.keys()
    for text in (ATTENTION, CONVOLUTIONS % MISH[0]):
        for backend in (backends.OPENVINO, backends.ONNXRUNTIME):
            assert not speed.apply(parsed(text), backend.without_passes, backend.with_passes)


def test_keep_fp32_finds_a_joint_projection_by_any_of_its_modules():
    model, _ = passed(ATTENTION)
    (product,) = (node for node in model.graph if node.op_type == "MatMul" and node.inputs[0].is_graph_input())
    assert all(product.name in layers.matching(model, [module]) for module in "qkv")


def deployed(project, text, target, **keys):
    """With the jobs in this process, where the test's changes hold."""
    files.save(parsed(text), project.folder / "net.onnx")
    project.pool = fuzz.InProcess()
    report = project.deploy(targets=[target], model={"source": "net.onnx"}, inputs=None, dims=DIMS, **keys)
    return report.targets[0], (project.result.folder / "deploy.log").read_text()


def spoil(monkeypatch, name):
    """The first number, or else array, that the pass writes is wrong."""
    sound = speed.PASSES[name]

    def faulty(model):
        old, count = set(model.graph), sound(model)
        made = [node for node in model.graph if node not in old and node.op_type == "Constant"]
        node = next(node for node in made if node.outputs[0].dtype == ir.DataType.FLOAT)
        node.outputs[0].const_value = wrong = ir.tensor(np.asarray(nodes.constant(node.outputs[0]) * 1.2))
        node.attributes["value"] = ir.AttrTensor("value", wrong)
        return count

    monkeypatch.setitem(speed.PASSES, name, faulty)


@pytest.mark.parametrize("name", [name for name in TENSORRT.with_passes if name not in TENSORRT.without_passes])
def test_a_fault_in_a_pass_is_caught_and_that_pass_left_out(project, monkeypatch, name):
    spoil(monkeypatch, name)
    text = {"mish": CONVOLUTIONS % MISH[0], "split projections": JOINT}.get(name, ATTENTION)
    target, log = deployed(project, text, {"backend": "tensorrt", "optional": True})
    assert "the speed passes were undone" in log and name not in target.passes
    assert target.status != "failed" and target.parity.error < 1e-5


@pytest.fixture
def card(monkeypatch):
    """The toy backend as if on a GPU, with TensorRT's passes. An engine with a joint projection is slow."""
    forms = {("cuda", "fp32"): Form(), ("cuda", "fp16"): Form("rounded", simulated=True)}
    passes = {"without_passes": TENSORRT.without_passes, "with_passes": TENSORRT.with_passes}
    backend = dataclasses.replace(toy.BACKEND, wheels=("numpy",), forms=forms, **passes)
    known = backends.BUILT_IN | {"toy": backend}
    monkeypatch.setattr(backends, "names", lambda: list(known))
    monkeypatch.setattr(backends, "named", known.get)
    state, call = collections.Counter(), toy.Evaluator.__call__

    def uneven(self, inputs):
        joint = any(x.shape[1:] in ((64,), (96,)) for x in self.session.rt_inits_.values())
        time.sleep(0.03 * joint)
        return {name: x + (not joint) * state["fault"] for name, x in call(self, inputs).items()}

    monkeypatch.setattr(toy.Evaluator, "__call__", uneven)
    return state


@pytest.mark.parametrize("fault", [0, 1], ids=["sound", "wrong on the card"])
def test_the_fastest_sound_form_wins_on_a_card(project, card, fault):
    card["fault"] = fault
    target, log = deployed(project, FIRST_TOKEN, {"backend": "toy", "precision": "fp16"}, tune=0.01)
    assert target.status == "verified" and ("joint projections" in target.passes) == bool(fault)
    won = {trial.change: trial.won for trial in target.tuning.trials}
    assert won.keys() - {"without joint projections"} == {"with selections", "with sibling layers"}
    assert won.get("without joint projections", False) != bool(fault)
    assert ("without joint projections was not raced" in log) == bool(fault)
    graph = files.load(project.out / target.graph).graph
    assert any(x.shape[1:] in ((64,), (96,)) for x in graph.initializers.values()) == bool(fault)


def test_with_no_card_tuning_adds_no_work(project, card, monkeypatch):
    monkeypatch.setattr(toy, "probe", lambda setup: Capability(version="1", build=True, reason="no card"))
    deployed(project, ATTENTION, {"backend": "toy"})
    target, _ = deployed(project, ATTENTION, {"backend": "toy"}, tune=True)
    assert target.status == "built" and target.tuning is None and not project.rebuilt()
