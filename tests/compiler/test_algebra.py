"""The passes that do less arithmetic: where they act, where they must not, and that a fault in one is caught."""

import collections
import dataclasses
import functools
import re

import fuzz
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from enginesmith import backends
from enginesmith.backends import onnxruntime, openvino
from enginesmith.backends.passes import Costs
from enginesmith.compiler import speed
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.precision import layers, pointwise, qdq, quantising
from enginesmith.compiler.speed import activations, linear, pools, spare_tokens, winograd
from enginesmith.config.targets import Target
from enginesmith.core import host
from enginesmith.core.records import Verdict
from enginesmith.report.rows import target_notes
from enginesmith.stages import graphs
from winograd_costs import everywhere, stack

from tests.compiler.test_rewrites import run

SAME = "pads=[1,1,1,1]"
UP = 'u = Resize<mode="{}", coordinate_transformation_mode="{}", nearest_mode="floor">(x, , twice)'
NEAREST, LINEAR = UP.format("nearest", "asymmetric"), UP.format("linear", "align_corners")
NORM = "n = BatchNormalization(x, a_4, b_4, c_4, v_4)"
IMAGE, WIDE, TOKENS = "4,7,9", "48,4,5", "5,4"
BRANCHES = (
    f"[big] p = Conv<{SAME}>(x, w_4_4_3_3, d_4) [small] q = Conv(x, u_4_4_1_1) {NORM} s = Add(n, q) y = Add(p, s)"
)
STACK = f"""p = Conv<{SAME}>(x, w_4_4_3_3, a_4) r = Relu(p) q = Conv<pads=[2,1,2,0], dilations=[2,1]>(r, u_4_4_3_3)
    s = Sigmoid(q) t = Conv<pads=[1,1,1,2]>(s, t_4_4_3_3, b_4) y = Add(t, x)"""
U_NET = f"""p = Conv<{SAME}>(x, w_4_4_3_3, a_4) m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(p)
    q = Conv<{SAME}>(m, u_4_4_3_3) {NEAREST.replace("(x", "(q")} c = Concat<axis=1>(u, p)
    y = Conv<{SAME}>(c, t_2_8_3_3)"""
POOL = "p = Conv(x, w_6_4_1_1, a_6) y = AveragePool<kernel_shape=[2,2], strides=[2,2]%s>(p)"
HEADS = (
    "{0}1 = MatMul(x, {0}_6_16) {0}2 = Add({0}1, {0}_16) {0}3 = Reshape({0}2, heads) {0} = Transpose<perm={1}>({0}3)"
)
CLASS_TOKEN = f"""heads = Constant<value=int64[4] {{0,0,2,8}}>() zero = Constant<value=int64[1] {{0}}>()
    first = Gather<axis=1>(x, zero) {HEADS.format("q", [0, 2, 1, 3]).replace("(x", "(first")}
    {HEADS.format("k", [0, 2, 3, 1])} {HEADS.format("w", [0, 2, 1, 3])}
    s = MatMul(q, k) p = Softmax(s) y = MatMul(p, w)"""
ENCODER = f"""heads = Constant<value=int64[4] {{0,0,2,8}}>() whole = Constant<value=int64[3] {{0,0,16}}>()
    l = LayerNormalization(x, a_6, b_6) n = Tanh(l) {HEADS.format("q", [0, 2, 1, 3])}
    {HEADS.format("k", [0, 2, 3, 1])} {HEADS.format("w", [0, 2, 1, 3])}
    s = MatMul(q, k) p = Softmax(s) m = MatMul(p, w) t = Transpose<perm=[0,2,1,3]>(m)
    j = Reshape(t, whole) o = MatMul(j, o_16_6) r = Add(o, x) y = Cos(r)""".replace("MatMul(x", "MatMul(n")
CEILED = "y = AveragePool<kernel_shape=[3,3], strides=[2,%d], ceil_mode=1>(x)"
UNEVEN = "wide = Constant<value=float[4,1,1] {40,1,1,1}>()"
# By pass: the input's shape, the graph, and the operators that are left.
ACTS = [
    ("parallel branches", IMAGE, BRANCHES, "Conv"),
    ("parallel branches", TOKENS, "p = MatMul(x, w_4_6) q = Add(p, a_6) d = MatMul(x, d_4_2) e = MatMul(d, e_2_6) "
     "f = Mul(e, s_1) y = Add(q, f)", "MatMul Add"),
    ("batch norms", IMAGE, f"{NORM} y = Conv<group=2>(n, w_6_2_3_3)", "Conv"),
    ("uneven norms", IMAGE, f"{NORM} y = Conv(n, w_6_4_1_1)".replace("c_4", "far_4"), "Conv"),
    ("layer norms", TOKENS, "n = LayerNormalization(x, a_4, b_4) y = MatMul(n, w_4_6)",
     "LayerNormalization MatMul Add"),
    ("early pools", IMAGE, POOL % "", "AveragePool Conv"),
    ("late upsampling", IMAGE, f"{LINEAR} y = Conv(u, w_3_4_1_1, a_3)", "Conv Resize"),
    ("late upsampling", IMAGE, f"{NEAREST} {LINEAR.replace('u =', 'l =')} t = Tanh(l) c = Concat<axis=1>(t, u) "
     "y = Conv(c, w_3_8_1_1, a_3)", "Resize Tanh Conv Resize Conv Add"),
    ("small kernels", WIDE, f"{NEAREST} y = Conv<{SAME}>(u, w_3_48_3_3, a_3)", "Conv DepthToSpace Slice"),
    ("sibling layers", IMAGE, "p = Conv(x, w_2_4_1_1, a_2) q = Conv(x, u_2_4_1_1) r = Relu(p) s = Relu(q) "
     "y = Sub(r, s)", "Conv Relu Split Sub"),
    ("parted convolutions", IMAGE, "p = Conv(x, w_32_4_1_1, a_32) q, r = Split<axis=1, num_outputs=2>(p) y = Sub(q, r)",
     "Conv Conv Sub"),
    ("lone norms", TOKENS, "t = Cos(x) s = Add(x, t) y = LayerNormalization(s, a_4, b_4)",
     "Cos Add Unsqueeze LayerNormalization Squeeze"),
    ("few queries", "9,6", CLASS_TOKEN, "Gather MatMul Add Reshape Transpose MatMul Transpose Reshape MatMul Reshape "
     "MatMul Add Softmax Reshape MatMul Reshape MatMul ReduceSum Mul Add"),
    ("plain pools", IMAGE, CEILED % 2, "AveragePool"),
    ("plain pools", IMAGE, "p = Conv(x, w_6_4_1_1) r = Relu(p) axes = Constant<value=int64[2] {-1,2}>() "
     "y = ReduceMean<keepdims=0>(r, axes)", "Conv Relu GlobalAveragePool Flatten"),
    ("outer softmax", "4,16,16", "y = Softmax<axis=1>(x)", "ReduceMax Sub Exp ReduceSum Div"),
    ("spare tokens", "131,6", ENCODER, f"Gather LayerNormalization Tanh {'MatMul Add Reshape Transpose ' * 3}"
     "MatMul Add Softmax MatMul Transpose Reshape MatMul Add Slice Cos"),
    ("short softmax", "64,64,3", "y = Softmax(x)", "Reshape Transpose Softmax Reshape Transpose Reshape"),
]  # fmt: skip
LEAVES = {
    "a branch that is read elsewhere": (IMAGE, "p = Conv(x, w_4_4_1_1) q = Conv(x, u_4_4_1_1) r = Relu(q) "
                                        "s = Add(p, q) y = Mul(s, r)"),
    "a bare skip": (IMAGE, f"p = Conv<{SAME}>(x, w_4_4_3_3) y = Add(p, x)"),
    "kernels that cross": (IMAGE, "p = Conv<pads=[0,1,0,1]>(x, w_4_4_1_3) "
                           "q = Conv<pads=[1,0,1,0]>(x, u_4_4_3_1) y = Add(p, q)"),
    "a shift before padding": (IMAGE, f"{NORM} y = Conv<{SAME}>(n, w_6_4_3_3)"),
    "a norm of another axis": ("4,4", f"{NORM} y = MatMul(n, w_4_6)"),
    "a pool that counts padding": (IMAGE, POOL % f", {SAME}, count_include_pad=1"),
    "a smooth upsampling": (WIDE, f"{LINEAR} y = Conv<{SAME}>(u, w_3_48_3_3)"),
    "a pool whose last window sticks out": (IMAGE, CEILED % 4),
    "attention over a few keys": ("512,8,2", "k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) y = Softmax(s)"),
    "tokens that fill their blocks": ("132,6", ENCODER),
    "attention whose weights are read elsewhere": ("131,6", ENCODER.replace(
        "y = Cos(r)", "top = ReduceMax<keepdims=0>(p) y = Mul(r, top)")),
    "many queries": ("9,6", CLASS_TOKEN.replace("int64[1] {0}", "int64[2] {0,1}")),
    "queries with another source, as in a decoder": ("9,6", CLASS_TOKEN.replace(
        "first = Gather<axis=1>(x, zero)", "c = Cos(x) other = Mul(x, c) first = Gather<axis=1>(other, zero)")),
    "a step of wrap": (IMAGE, BRANCHES.replace("[small]", '["wrap.before"]').replace(NORM, "n = Cos(x)")),
}  # fmt: skip


def parsed(shape, body):
    """A name such as w_4_6 stands for random weights of that shape."""
    head = f'<ir_version: 10, opset_import: ["" : 20]> g (float[batch,{shape}] x) => (y) <float[4] twice = {{1,1,2,2}}>'
    proto, rng = onnx.parser.parse_model(f"{head} {{ {body} }}"), np.random.default_rng(0)
    for name in dict.fromkeys(re.findall(r"\b[a-z]+(?:_\d+)+\b", body)):
        kind, *sizes = name.split("_")
        values = rng.uniform(*{"v": (0.5, 2), "far": (20, 30)}.get(kind, (-0.5, 0.5)), list(map(int, sizes)))
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    for index, node in enumerate((model := ir.from_proto(proto)).graph):
        node.metadata_props.update({nodes.MODULE: node.name or "", nodes.SOURCE: f"net.py:{index}"})
        node.name = f"node{index}"
    tidying.infer_types(model)
    return model


def passed(shape, body, asked=(), costs=None):
    """The graph after the passes, and those that acted. Its results may not change, and each node keeps a line."""
    model, rng = parsed(shape, body), np.random.default_rng(1)
    before, counts = model.clone(), speed.apply(model, asked=asked, costs=costs)
    for batch in (1, 3):
        inputs = {"x": rng.standard_normal((batch, *model.graph.inputs[0].shape[1:]), np.float32)}
        (got,), (want,) = run(model.clone(), inputs), run(before.clone(), inputs)
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max(), strict=True)
    assert all(map(nodes.source_of, model.graph))
    return model, counts


@pytest.mark.parametrize(("name", "shape", "body", "left"), ACTS, ids=[case[0] for case in ACTS])
def test_a_pass_leaves_less_to_do(name, shape, body, left):
    model, counts = passed(shape, body, [name])
    assert counts == {name: 1} and [node.op_type for node in model.graph] == left.split()


@pytest.mark.parametrize("case", LEAVES)
def test_no_pass_takes(case):
    assert not passed(
        *LEAVES[case], ["uneven norms", "layer norms", "few queries", "plain pools", "short softmax", "spare tokens"]
    )[1]


def test_keep_fp32_finds_merged_branches_by_any_of_their_modules():
    model, _ = passed(IMAGE, BRANCHES)
    assert layers.matching(model, ["big"]) == layers.matching(model, ["small"]) == {model.graph[0].name}


@pytest.mark.parametrize("costs", [openvino.COSTS, onnxruntime.COSTS], ids=["openvino", "onnxruntime"])
@pytest.mark.parametrize(("shape", "body"), [(IMAGE, STACK), ("4,18,22", U_NET)], ids=["stack", "u-net"])
@pytest.mark.parametrize("step", [2, 4])
def test_winograd_changes_the_layout_once_each_way(shape, body, costs, step):
    model, counts = passed(shape, body, costs=dataclasses.replace(everywhere(costs), steps=(step,)))
    kinds = collections.Counter(node.op_type for node in model.graph)
    assert counts == {"winograd": 3} and not kinds.keys() & {"Conv", "MaxPool", "Resize", "Shape"}
    swaps = [node for node in model.graph if node.op_type == "Transpose" and len(nodes.attribute(node, "perm")) == 4]
    assert len(swaps) == 2


@pytest.mark.parametrize("costs", [openvino.COSTS, onnxruntime.COSTS], ids=["openvino", "onnxruntime"])
def test_winograd_is_chosen_layer_by_layer(costs):
    thin, wide, tiny = (3, 256, 56, 3), (256, 256, 28, 2), (256, 256, 5, 1)
    assert [winograd.apply(stack(*shape), costs) for shape in (thin, wide, tiny)] == [2, 2, 0]
    assert not winograd.apply(stack(*wide), dataclasses.replace(costs, crossing=100))


def test_a_small_image_gets_small_tiles():
    middle = ([*filter(None, map(linear.layer, stack(4, 4, side, 1).graph))][1] for side in (14, 7, 5))
    assert [winograd.step_of(one, openvino.COSTS) for one in middle] == [4, 2, None]


@pytest.mark.parametrize(
    ("vendor", "family", "share"), [("AuthenticAMD", 25, 1), ("AuthenticAMD", 26, 0.5), ("GenuineIntel", 6, 0.5)]
)
def test_avx512_halves_arithmetic_except_on_zen_4(monkeypatch, vendor, family, share):
    monkeypatch.setattr(host, "cpu", lambda: {"features": ["avx2", "avx512f"]})
    monkeypatch.setattr(host, "_cpu_fields", lambda: {"vendor_id": vendor, "cpu family": str(family)})
    assert openvino.COSTS.here().direct == share * openvino.COSTS.direct


@pytest.mark.parametrize(("second", "layers"), [("0-1", 3), ("2-3", 0)])
def test_cores_that_share_no_cache_keep_thin_layers_direct(monkeypatch, tmp_path, second, layers):
    for core, sharing in enumerate(("0-1", second)):
        (folder := tmp_path / f"cpu{core}/cache/index3").mkdir(parents=True)
        (folder / "shared_cpu_list").write_text(sharing)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(host, "shares_cache", functools.partial(host.shares_cache, tmp_path))
    monkeypatch.setattr(host, "cpu", lambda: {"features": ["avx2"]})
    thin, wide = (64, 64, 56, 3), (256, 256, 56, 2)
    assert [winograd.apply(stack(*shape), openvino.COSTS.here()) for shape in (thin, wide)] == [layers, 2]


@pytest.mark.parametrize("step", [2, 4])
def test_winograds_bias_and_activation_stand_where_openvino_fuses_them(step):
    winograd.apply(model := stack(8, 8, 8, 1), dataclasses.replace(everywhere(openvino.COSTS), steps=(step,)))
    tidying.sweep(model)
    assert "MatMul Add Reshape MatMul Relu" in " ".join(node.op_type for node in model.graph)
    x = {"x": np.random.default_rng(0).standard_normal((2, 16, 8, 8), np.float32)}
    np.testing.assert_allclose(run(model, x)[0], run(stack(8, 8, 8, 1), x)[0], atol=1e-4)


def test_only_fp32_on_a_known_cpu_gets_winograd(monkeypatch):
    def having(**keys):
        known = [(one, device, precision) for one in backends.BUILT_IN.values() for device, precision in one.forms]
        setups = [one.setup(**keys).changed(device=device, precision=precision) for one, device, precision in known]
        return {(s.backend, s.device, s.precision) for s in setups if backends.named(s.backend).passes_for(s).costs}

    monkeypatch.setattr(host, "cpu", lambda: {"features": ["avx2"]})
    assert having() == {("openvino", "cpu", "fp32"), ("onnxruntime", "cpu", "fp32")}
    relaxed = Target(backend="openvino", options={"inference_precision": "bf16"})
    assert not backends.OPENVINO.passes_for(relaxed.setup).costs
    monkeypatch.setattr(host, "cpu", lambda: {"features": ["asimddp"]})
    assert not having()


@pytest.fixture
def deployed(project, monkeypatch):
    """With the jobs in this process, where the test's changes hold, and with Winograd's way at any size."""
    monkeypatch.setattr(Costs, "here", everywhere)
    project.pool = fuzz.InProcess()

    def deploy(shape, body, *targets, **keys):
        files.save(parsed(shape, body), project.folder / "net.onnx")
        keys |= {"model": {"source": "net.onnx"}, "inputs": None, "dims": {"batch": {"min": 1, "max": 3}}}
        report = project.deploy(targets=list(targets), **keys)
        assert report.status == "passed", [target.reason for target in report.targets]
        return report.targets, (project.result.folder / "deploy.log").read_text()

    return deploy


def test_the_report_says_what_winograd_adds_and_explain_follows_it(deployed, project, cli):
    wanted = [{"backend": "openvino"}, {"backend": "onnxruntime"}, {"backend": "onnxruntime", "precision": "fp16"}]
    (*exact, half), _ = deployed(IMAGE, STACK, *wanted)
    exported = files.weight_bytes(files.load(project.out / "bundle/model.onnx"))
    for target in exact:
        assert target.passes == {"winograd": 3} and target.parity.error < 1e-5
        assert target.added_bytes == files.weight_bytes(files.load(project.out / target.graph)) - exported > 0
        assert any("Winograd convolution in 3 layers" in note and "kB" in note for note in target_notes(target))
    assert not half.passes and not half.added_bytes
    explained = cli("explain", project.out, "--target", exact[0].name)
    assert explained.returncode == 0 and "net.py:0" in explained.stdout


WEIGHTLESS = ("outer softmax", "short softmax", "spare tokens", "lone norms", "plain pools")
FAULTS = {name: (shape, body) for name, shape, body, _ in ACTS[::-1] if name not in WEIGHTLESS}


@pytest.mark.parametrize("name", [*FAULTS, "winograd"])
def test_a_fault_in_a_pass_is_caught_and_that_pass_left_out(deployed, monkeypatch, name):
    sound = speed.PASSES[name]

    def faulty(model, *costs):
        old, count = set(model.graph), sound(model, *costs)
        made = [node for node in model.graph if node not in old and node.op_type == "Constant"]
        node = max(made, key=lambda node: (node.outputs[0].dtype == ir.DataType.FLOAT, len(node.outputs[0].shape)))
        node.outputs[0].const_value = wrong = ir.tensor(nodes.constant(node.outputs[0]) * np.float32(1.02))
        node.attributes["value"] = ir.AttrTensor("value", wrong)
        return count

    monkeypatch.setattr(speed, "PASSES", {name: faulty})
    monkeypatch.setattr(speed, "chosen", lambda without, asked: [name] * (without.count(name) <= doubtful))
    doubtful = name in backends.ONNXRUNTIME.passes_for(backends.ONNXRUNTIME.setup()).without
    (target,), log = deployed(*FAULTS.get(name, (IMAGE, STACK)), {"backend": "onnxruntime"})
    assert "the speed passes were undone: " in log and not target.passes and target.parity.error < 1e-5


def test_a_pool_that_loses_its_last_window_is_caught(deployed, monkeypatch):
    monkeypatch.setattr(pools, "_ends_evenly", lambda pool: True)
    (target,), log = deployed(IMAGE, CEILED % 4, {"backend": "onnxruntime"})
    assert "the speed passes were undone: " in log and not target.passes and target.parity.error < 1e-5


def test_a_softmax_that_is_turned_wrongly_is_caught(deployed, monkeypatch):
    monkeypatch.setattr(activations, "FAST_ORDER", [0, 1, 2, 3])
    (target,), log = deployed("64,64,3", "y = Softmax(x)", {"backend": "openvino"})
    assert "the speed passes were undone: " in log and not target.passes and target.parity.error < 1e-5


@pytest.mark.parametrize("fault", [False, True], ids=["sound", "wrong"])
def test_int8_gets_spare_tokens_only_if_no_query_sees_them(deployed, monkeypatch, fault):
    sound = spare_tokens._lengthen

    def unmasked(model, *rest):
        sound(model, *rest)
        softmax = next(node for node in model.graph if node.op_type == "Softmax")
        softmax.replace_input_with(0, softmax.inputs[0].producer().inputs[0])

    monkeypatch.setattr(host, "has_int8_instructions", lambda: True)
    monkeypatch.setattr(spare_tokens, "_lengthen", unmasked if fault else sound)
    (target,), log = deployed("131,6", ENCODER, {"backend": "openvino", "precision": "int8"}, stand_ins=True)
    assert ("the speed passes were undone: " in log) == fault != ("spare tokens" in target.passes)


def test_tune_races_winograd_and_the_doubtful_passes(deployed):
    body = STACK.replace("y = Add(t, x)", "e = Conv(t, e_2_4_1_1) f = Conv(t, f_2_4_1_1) y = Mul(e, f)")
    (target,), _ = deployed(IMAGE, body, {"backend": "openvino", "options": {"threads": 1, "streams": 1}}, tune=0.01)
    assert {trial.change for trial in target.tuning.trials} == {"without winograd", "with sibling layers"}


def test_int8_goes_without_merged_branches_if_only_they_fail(deployed, monkeypatch):
    compare = graphs.compare

    def harsher(run, target, bundle, results):
        return Verdict(failure="too far off") if results.passes else compare(run, target, bundle, results)

    wanted = {"backend": "tensorrt-rtx", "precision": "int8"}
    (merged,), _ = deployed(IMAGE, BRANCHES, wanted, stand_ins=True)
    monkeypatch.setattr(graphs, "compare", harsher)
    (plain,), log = deployed(IMAGE, BRANCHES, wanted, stand_ins=True)
    assert (merged.passes, plain.passes, plain.status) == ({"parallel branches": 1}, {}, "built")
    assert "without parallel branches: too far off" in log and plain.artifact.startswith(f"{plain.name}/")


@pytest.mark.parametrize("fault", [False, True], ids=["sound", "wrong"])
def test_the_inputs_of_a_concat_share_its_grid_only_if_that_is_right(deployed, project, monkeypatch, fault):
    np.savez(project.folder / "data.npz", x=np.random.default_rng(0).uniform(-1, 1, (60, 4, 7, 9)).astype("float32"))
    monkeypatch.setattr(quantising, "_ROOM_TO_SPARE", 0)  # or NNCF's result would do
    if fault:
        sound = qdq.Quantiser._measured_as
        monkeypatch.setattr(qdq.Quantiser, "_measured_as", lambda q, x: "x" if x in q._owners else sound(q, x))
    body = f"""p = Conv<{SAME}>(x, v_8_4_3_3) a, b = Split<axis=1, num_outputs=2>(p) q = Conv(b, u_4_4_1_1)
        m = MaxPool<kernel_shape=[3,3], {SAME}>(q) c = Concat<axis=1>(a, b, q, m) y = Conv(c, t_4_16_1_1)"""
    (target,), _ = deployed(
        IMAGE, body, {"backend": "openvino", "precision": "int8"}, data={"calibration": {"npz": "data.npz"}}
    )
    (shared,) = (one for one in target.reduction.tried if "shared grids" in one["recipe"])
    assert (shared["error"] > 0.15) == fault and target.parity.error < 0.05
    assert not fault or "shared" not in target.reduction.recipe


@pytest.mark.parametrize("fault", [False, True], ids=["sound", "wrong"])
def test_uneven_channels_stay_in_int8_only_if_their_steps_are_right(deployed, project, monkeypatch, fault):
    np.savez(project.folder / "data.npz", x=np.random.default_rng(0).uniform(-1, 1, (60, 4, 7, 9)).astype("float32"))
    monkeypatch.setattr(quantising, "_ROOM_TO_SPARE", 0)
    if fault:  # the weights do not make up for the steps
        sound = qdq.Quantiser._weights
        monkeypatch.setattr(qdq.Quantiser, "_weights", lambda q, g, n, x: (q._factors.pop(x, 0), sound(q, g, n, x)))
    body = f"""{UNEVEN} p = Conv(x, u_4_4_1_1) q = Mul(p, wide) h = HardSwish(q)
        d = Conv<group=4, {SAME}>(h, w_4_1_3_3, a_4) e = Div(d, wide) y = Conv(e, t_4_4_1_1)"""
    (target,), _ = deployed(
        IMAGE, body, {"backend": "openvino", "precision": "int8"}, data={"calibration": {"npz": "data.npz"}}
    )
    errors = {one["recipe"]: one["error"] for one in target.reduction.tried if not one["layers_in_float"]}
    ratio = errors["min-max, SmoothQuant, compensated rounding"] / errors["min-max, compensated rounding"]
    assert (ratio > 1 and "SmoothQuant" not in target.reduction.recipe) if fault else ratio < 0.4
    assert target.parity.error < 0.15


@pytest.mark.parametrize("fault", [False, True], ids=["sound", "wrong"])
def test_a_transformer_gets_int8_convolutions_only_if_they_are_right(deployed, monkeypatch, fault):
    form, sound = backends.OPENVINO.forms["cpu", "int8"], pointwise._convolved
    images = dataclasses.replace(form.grids, as_images=True, integer_scores=False)
    monkeypatch.setitem(backends.OPENVINO.forms, ("cpu", "int8"), dataclasses.replace(form, grids=images))
    if fault:
        monkeypatch.setattr(pointwise, "_convolved", lambda g, node, image: sound(g, node, g.Neg(image)))
    body = "n = LayerNormalization(x, v_16) p = MatMul(n, w_16_32) q = Gelu(p) y = MatMul(q, u_32_16)"
    (target,), _ = deployed("5,16", body, {"backend": "openvino", "precision": "int8"}, stand_ins=True)
    assert target.reduction.recipe.startswith("NNCF") == fault and target.reduction.int8_share == 1
