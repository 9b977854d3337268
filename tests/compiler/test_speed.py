"""The speed passes change no result, and `tune` keeps only a clear winner."""

import collections

import enginesmith
import numpy as np
import onnx_ir as ir
import pytest
from enginesmith.compiler import speed
from enginesmith.compiler.graphs import tidying
from enginesmith.compiler.speed import index_maps
from enginesmith.config.targets import Target
from enginesmith.core import host
from enginesmith.core.records import Signature, Trial, Tuning
from enginesmith.jobs.run import Run
from enginesmith.measure import racing
from enginesmith.runtime.engine import read_report
from enginesmith.stages import tuning
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import helper
from torch.nn import functional as F

from tests.compiler.test_rewrites import close, graph_of, normal, run, seeded, small
from tests.conftest import CPU_AND_RTX
from tests.cuda.test_runner import NEGATE, parse

TRANSFORMER = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix, self.qkv = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 48)
            self.after, self.out = nn.LayerNorm(16), nn.Linear(16, 4)
        def forward(self, x):
            x = (x + self.mix(self.norm(x))).flatten(1, 2)
            q, k, v = self.qkv(x).reshape(x.shape[0], 12, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
            seen = torch.ones(1, 1, 12, 12, dtype=torch.bool).expand(x.shape[0], 1, 12, 12)
            y = F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)
            return self.out(self.after(x + y))[:, 0]
"""
TOKENS = {"inputs": {"x": {"shape": ["batch", 3, 4, 16]}}}


def passed(text, **shapes):
    """The passes that act on a graph, and its operators afterwards. Its results may not change."""
    model = ir.from_onnx_text(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    tidying.infer_types(model)
    inputs = {name: normal(*shape).numpy() for name, shape in shapes.items()}
    before, counts = run(model.clone(), inputs), speed.apply(model)
    for got, want in zip(run(model, inputs), before, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    return counts, collections.Counter(node.op_type for node in model.graph)


def test_a_transformer_gets_the_passes_of_each_backend(project):
    project.model(TRANSFORMER)
    project.assert_faithful(report := project.deploy(CPU_AND_RTX, **TOKENS))
    shared = {"swapped axes", "idle masks", "unit axes", "scales", "token rows"}
    on_cpu = {"selections", "few queries"}
    own = [on_cpu | {"lone norms"}, on_cpu | {"layer norms"}, {"split projections", "joint projections"}]
    for target, more in zip(report.targets, own, strict=True):
        assert shared <= target.passes.keys() and target.passes.keys() & {"selections", *speed.ON_REQUEST} == more
    graph = ir.load(project.out / report.targets[0].graph).graph
    assert not {"IsNaN", "Where", "Shape"} & {node.op_type for node in graph}
    (product,) = (node for node in graph if node.op_type == "Mul")  # no scale is left; this weighs the values' bias
    assert product.inputs[0].producer().op_type == "ReduceSum"
    (scores,) = (node.outputs[0] for node in graph if node.op_type == "Softmax")
    assert list(scores.shape)[1:] == [2, 1, 12]  # one query is read, so one is computed
    assert not project.deploy(speed_passes=False, **TOKENS).targets[0].passes


@pytest.mark.parametrize(("filler", "guards"), [("-1e30", 0), ("-inf", 1)])
def test_the_nan_guard_stays_where_a_mask_can_hide_a_whole_row(filler, guards):
    text = f"""g (float[3,3] x, float[3,1] m) => (float[3,3] y) <float zero = {{0}}, float low = {{{filler}}}> {{
        seen = Greater(m, zero) mask = Where(seen, zero, low) s = MatMul(x, x) t = Add(s, mask) p = Softmax(t)
        bad = IsNaN(p) q = Where(bad, zero, p) y = Neg(q) }}"""
    _, ops = passed(text, x=(3, 3), m=(3, 1))
    assert (ops["IsNaN"], ops["Add"]) == (guards, 1)


def test_adding_zeros_stays_where_it_broadcasts():
    text = "g (float[n,1] x) => (float[n,2] y) <float[2] zeros = {0, 0}> { s = Add(x, zeros) y = Neg(s) }"
    assert passed(text, x=(3, 1))[1]["Add"] == 1


@pytest.mark.parametrize(("axis", "moves"), [(1, True), (2, False)])
def test_a_slice_stops_at_an_operator_that_mixes_its_axis(axis, moves):
    text = f"""g (float[n,4,2] x) => (float[n,a,b] y)
        <float[2,2] w = {{1, 2, 3, 5}}, int64[1] start = {{1}}, int64[1] stop = {{2}}, int64[1] axes = {{{axis}}}> {{
        p = MatMul(x, w) s = Softmax(p) part = Slice(s, start, stop, axes) y = Neg(part) }}"""
    assert ("selections" in passed(text, x=(3, 4, 2))[0]) == moves


def test_a_factor_is_not_folded_into_a_layer_that_others_read():
    text = """g (float[n,2] x) => (float[n,2] y) <float[2,2] w = {1, 2, 3, 5}, float c = {3}> {
        p = MatMul(x, w) s = Mul(p, c) y = Add(s, %s) }"""
    assert [passed(text % other, x=(3, 2))[1]["Mul"] for other in ("x", "p")] == [0, 1]


def test_a_pass_that_crashes_half_way_is_undone_alone(monkeypatch, capsys):
    def crash(model):
        model.graph[-1].op_type = "Abs"
        raise KeyError("half way")

    monkeypatch.setitem(speed.PASSES, "selections", crash)
    text = """g (float[n,2] x) => (float[n,2] y) <float[2,2] w = {1, 2, 3, 5}, float c = {3}, float zero = {0}> {
        p = MatMul(x, w) same = Add(p, zero) s = Mul(same, c) y = Neg(s) }"""
    assert passed(text, x=(3, 2)) == ({"idle masks": 1, "scales": 1}, {"MatMul": 1, "Neg": 1})
    log = capsys.readouterr().out
    assert "'selections' was undone" in log and "half way" in log


@seeded
@given(small, small, st.integers(0, 1), small)
def test_index_maps_keep_channels_last_and_change_nothing(kernel, stride, padding, batch):
    assume(kernel > padding)
    columns = F.unfold(normal(batch, 16, 6, 7), kernel, 1, padding, stride)
    x = columns.reshape(batch, 16, kernel * kernel, -1).permute(0, 3, 2, 1).contiguous()
    steps = [
        helper.make_node("Transpose", ["x"], ["t"], perm=[0, 3, 2, 1]),
        helper.make_node("Reshape", ["t", "flat"], ["c"]),
        helper.make_node("Col2Im", ["c", "size", "block"], ["f"], strides=[stride] * 2, pads=[padding] * 4),
        helper.make_node("Transpose", ["f"], ["y"], perm=[0, 2, 3, 1]),
    ]
    model = graph_of(
        steps,
        {"x": x},
        {"flat": np.array([0, *columns.shape[1:]]), "size": np.array([6, 7]), "block": np.array([kernel] * 2)},
    )
    for node in model.graph:  # as the exporter names it
        node.outputs[0].shape = ir.Shape(["x_0", *node.outputs[0].shape[1:]])
    assert index_maps.apply(model) == 1
    assert not {"Col2Im", "Transpose"} & {node.op_type for node in model.graph}
    close(run(model, {"x": x})[0], F.fold(columns, (6, 7), kernel, 1, padding, stride).permute(0, 2, 3, 1))


def test_tuning_keeps_the_winners_for_load_on_this_processor(project, monkeypatch):
    call = Run.call

    def scripted(run, job, *args, **options):
        """The real race runs, and its verdict is replaced: the first challenger wins."""
        result, reads = call(run, job, *args, **options)
        if not isinstance(job, tuning.Challenge):
            return result, reads
        return Tuning(
            trials=[Trial(change=one.change, gain=2, won=not at) for at, one in enumerate(result.trials)]
        ), None

    monkeypatch.setattr(Run, "call", scripted)
    project.model(TRANSFORMER)
    targets = [{"backend": "openvino"}, {"backend": "onnxruntime", "tune": False}]
    project.assert_faithful(project.deploy(targets=targets, tune=0.01, **TOKENS))
    tuned, plain = read_report(project.out).targets
    assert tuned.tuning.options == {"threads": 1, "streams": 1} and "selections" not in tuned.passes
    assert plain.tuning is None and "selections" in plain.passes
    assert enginesmith.load(project.out, tuned.name)._runner.model.get_property("INFERENCE_NUM_THREADS") == 1
    project.deploy(targets=targets, tune=0.01, **TOKENS)
    assert not project.rebuilt()
    monkeypatch.setattr(host, "cpu", lambda: {"name": "another"})
    assert Target.of(tuned).options.threads is None


def test_tuning_leaves_what_the_config_sets_and_ignores_a_gain_within_the_noise(monkeypatch, tmp_path):
    assert tuning.challengers(Target(backend="onnxruntime", options={"threads": 2})) == [
        {"optimization_level": "extended"}
    ]
    (path := tmp_path / "m.onnx").write_bytes(parse(NEGATE).SerializeToString())
    signature = Signature(inputs=[{"name": "x", "dtype": "float32", "shape": [2, 3]}])
    times = np.array([[1, 0.9, [0.5, 0.5, 1.2][turn % 3]] for turn in range(12)])
    monkeypatch.setattr(racing, "race", lambda *_, **__: times)
    field = [(name, path, Target(backend="onnxruntime")) for name in ("default", "steady", "erratic")]
    assert [trial.won for trial in racing.challenge(field, signature, (), 0, False).trials] == [
        True,
        False,
    ]
