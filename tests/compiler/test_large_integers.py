"""Integers past 2^24 and 2^31: which are gaps, and that their rewrites are exact on the real runtime."""

import numpy as np
import onnx_ir as ir
import pytest
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.backends.openvino import driver as openvino
from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.rewrites import driver
from enginesmith.compiler.support import ranges
from enginesmith.compiler.support.checker import Checker
from enginesmith.config.targets import Target
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.core.targets import Dim

TOP, END = 2**31 - 1, 2**63 - 1


def closed(body, bounds, constants="", backend="openvino", rows=8, kind="int64"):
    """`x` and `z` have four columns, and up to `rows` rows."""
    numbers = ", ".join(filter(None, ["int64 zero = {0}, int64 one = {1}, int64[1] first = {0}", constants]))
    model = ir.from_onnx_text(
        f'<ir_version: 10, opset_import: ["" : 20]> g ({kind}[n,4] x, {kind}[n,4] z) => (y) <{numbers}> {{ {body} }}'
    )
    tidying.infer_types(model)
    inputs = [TensorSpec(name=name, dtype=kind, shape=["n", 4], range=bounds) for name in "xz"]
    ranges.note_ranges(model, Signature(inputs=inputs, dims={"n": Dim(min=1, max=rows)}))
    return model, driver.close_gaps(model, Checker(Target(backend=backend), trials=False), driver.built_in())


def results(model, x, z):
    tidying.sweep(model)
    with files.temporary(model) as path:
        runners = onnxruntime.open_graph(path), openvino.open_artifact(path, Target(backend="openvino"))
    return [runner({"x": x, "z": z})["y"] for runner in runners]


def awkward_pairs():
    """Divisors of every size, with dividends on and beside their multiples, and at both ends of 32 bits."""
    rng = np.random.default_rng(0)
    by = np.minimum(2 ** rng.uniform(0, 31.2, 40_000), TOP).astype(np.int64) * rng.choice([-1, 1], 40_000)
    x = rng.integers(-TOP, TOP, by.size)
    x[::2] = np.clip(x // by * by + rng.integers(-1, 2, by.size), -TOP, TOP)[::2]
    x[::7], x[1::7], by[::101] = TOP, -TOP - 1, -TOP - 1
    by[(x == -TOP - 1) & (by == -1)] = 1
    return x.reshape(-1, 4), by.reshape(-1, 4)


@pytest.mark.parametrize("kind", ["int32", "int64"])
@pytest.mark.parametrize("divisor", [None, 1, 7, 50001, -(2**24) - 1, TOP])
@pytest.mark.parametrize(
    ("op", "answer"), [("Div", lambda x, z: (x - np.fmod(x, z)) // z), ("Mod", np.mod), ("Mod<fmod=1>", np.fmod)]
)
def test_division_and_remainders_are_exact_below_2_to_the_31(op, answer, divisor, kind):
    x, z = awkward_pairs()
    body, constant = f"y = {op}(x, {'d' if divisor else 'z'})", f"{kind} d = {{{divisor or 0}}}"
    model, found = closed(body, (-TOP, TOP), constant, kind=kind)
    assert [(finding.resolution, finding.rewrite) for finding in found] == [("rewritten", "divide_exactly")]
    for got in results(model, x, z):
        np.testing.assert_array_equal(got, answer(x, divisor or z))


@pytest.mark.parametrize(
    ("body", "top", "answer"),
    [
        ("y = ReduceSum<keepdims=0>(x, first)", 2**27, lambda x: x.sum(0)),
        ("y = ReduceSum(x)", 2**25, lambda x: x.sum(keepdims=True)),
        ("y = ReduceMax<keepdims=0>(x)", TOP, np.max),
        ("y = ReduceMin(x, first)", TOP, lambda x: x.min(0, keepdims=True)),
        ("y = Pow(x, c)", 46000, np.square),
    ],
)
def test_reductions_and_powers_are_exact(body, top, answer):
    model, found = closed(body, (0, top), "int64 c = {2}")
    assert [finding.resolution for finding in found] == ["rewritten"]
    x = np.random.default_rng(0).integers(top - 99, top, (7, 4))
    for got in results(model, x, x):
        np.testing.assert_array_equal(got, answer(x))


@pytest.mark.parametrize(
    ("body", "bounds", "constants", "rows", "op"),
    [
        ("y = Add(x, one)", (0, 2**40), "", 8, "Add"),
        ("y = Less(x, z)", (-(2**40), 0), "", 8, "Less"),
        ("y = Sub(x, c)", (2**40, 2**40 + 9), f"int64 c = {{{2**40}}}", 8, "Sub"),
        ("y = Add(x, z)", (0, TOP), "", 8, "Add"),
        ("a = Mul(x, c) y = Mul(a, c)", (1, 9), "int64 c = {1000003}", 8, "Mul"),
        ("y = CumSum(x, zero)", (0, 10**6), "", 5000, "CumSum"),
        ("y = Gather(t, x)", (0, 2), "int64[3] t = {5, 7, 8000000000}", 8, "Gather"),
        ("f = Cast<to=1>(x) m = Mul(f, c) y = Cast<to=7>(m)", (0, 9), "float c = {1e9}", 8, "Cast"),
        ("s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) y = Mul(r, r)", None, "", 10**5, "Mul"),
        ("a = Mul(x, c) y = BitwiseAnd(a, one)", (0, 9), "int64 c = {2654435761}", 8, "Mul"),
    ],
)
def test_integers_that_can_pass_2_to_the_31_are_unresolved_with_advice(body, bounds, constants, rows, op):
    first, *_ = closed(body, bounds, constants, rows=rows)[1]
    assert (first.op, first.resolution) == (op, "unresolved")
    assert "past 2^31" in first.reason and "`range`" in first.advice and "onnxruntime" in first.advice
    assert closed(body, bounds, constants, "onnxruntime", rows)[1] == []


@pytest.mark.parametrize(
    ("body", "bounds", "constants"),
    [
        ("a = Mul(x, c) y = Div(a, z)", None, "int64 c = {1000003}"),
        ("y = Div(x, z)", (1, 2**24), ""),
        ("a = Sub(x, z) b = Less(a, one) y = Where(b, x, z)", (0, TOP), ""),
        ("s = Slice(x, first, c) y = Div(s, z)", (1, 99), f"int64[1] c = {{{END}}}"),
        ("b = Less(x, z) w = Where(b, x, c) y = ReduceMin(w)", (0, 99), f"int64 c = {{{END}}}"),
        ("b = Less(x, z) w = Where(b, x, c) y = ReduceMax(w)", (0, 99), "int64 c = {-10000000000}"),
        ("a = Clip(x, zero, c) y = Mod(a, c)", (0, 99), f"int64 c = {{{END}}}"),
        ("s = Size(x) a = Mul(s, s) y = Div(a, s)", (0, 99), ""),
        ("s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) y = Mul(r, c)", None, "int64 c = {100000000}"),
        ("a = Mul(x, c) b = Add(a, z) y = BitwiseAnd(b, one)", (0, 50000), "int64 c = {1000003}"),
    ],
)
def test_sound_graphs_raise_no_alarm(body, bounds, constants):
    assert closed(body, bounds, constants, rows=10**5)[1] == []


def test_a_deploy_reads_the_ranges_and_names_the_line(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                return x // 50001, x % 1000003  # here
    """)

    def deployed(top):
        return project.deploy(
            ["openvino"], inputs={"x": {"shape": ["batch", 512], "dtype": "int64", "range": [0, top]}}
        )

    report = deployed(2 * 10**9)
    assert {(f.op, f.resolution) for f in report.findings} == {("Div", "rewritten"), ("Mod", "rewritten")}
    project.assert_faithful(report, tolerance=0)
    report = deployed(2**40)
    assert report.status == "failed" and project.line("# here") in report.targets[0].reason


def test_bounds_pass_through_a_rewrite():
    found = closed("q = Div(x, c) y = Mod(q, c)", (0, TOP), "int64 c = {3}")[1]
    assert [(finding.op, finding.resolution) for finding in found] == [("Div", "rewritten"), ("Mod", "rewritten")]


def test_large_integers_are_not_carried_in_floats():
    def resolutions(top):
        return [finding.resolution for finding in closed("y = CumSum(x, zero)", (0, top), backend="tensorrt")[1]]

    assert (resolutions(2**20), resolutions(2**22)) == (["rewritten"], ["unresolved"])


def test_onnx_runtime_sums_exactly_past_2_to_the_53():
    model, found = closed("y = ReduceSum(x, first)", (0, 2**58), backend="onnxruntime")
    x = np.random.default_rng(0).integers(0, 2**58, (8, 4))
    assert [finding.resolution for finding in found] == ["rewritten"]
    np.testing.assert_array_equal(results(model, x, x)[0], x.sum(0, keepdims=True))
