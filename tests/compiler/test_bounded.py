"""Tensors whose length depends on the data, rewritten for TensorRT-RTX: the same results, and a real build."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from enginesmith import backends
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites import driver
from enginesmith.compiler.support.checker import Checker
from enginesmith.config.targets import Target
from enginesmith.core.records import Dim, Signature, TensorSpec

RTX = Target(backend="tensorrt-rtx")
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def graph_of(make, **ports):
    """`make(g, *inputs)` gives the outputs by name. A port is a type and then the sizes."""
    inputs = [ir.val(name, dtype, ir.Shape(shape)) for name, (dtype, *shape) in ports.items()]
    model = ir.Model(ir.Graph(inputs, [], nodes=[], opset_imports={"": 20}, name="test"), ir_version=10)
    with Builder(model).arithmetic() as g:
        for name, value in make(g, *inputs).items():
            model.graph.outputs.append(result := g.Identity(value))
            result.name = name
    model.graph.extend(g.nodes)
    tidying.sweep(model)
    return model


def lowered(model, target=RTX):
    findings = driver.close_gaps(model := model.clone(), Checker(target, trials=False), driver.built_in())
    driver.make_runnable(model)
    tidying.sweep(model)
    return model, [finding for finding in findings if finding.resolution != "rewritten"]


def runner(model):
    with files.temporary(model) as path:
        return onnxruntime.open_graph(path)


def build_in_rtx(model, folder, **dims):
    specs = [
        TensorSpec(
            name=x.name, dtype=str(x.dtype.numpy()), shape=[n if isinstance(n, int) else n.value for n in x.shape]
        )
        for x in model.graph.inputs
    ]
    signature = Signature(inputs=specs, dims={name: Dim(min=1, opt=most, max=most) for name, most in dims.items()})
    tidying.simplify(model := model.clone())
    with files.temporary(model) as path:
        assert (folder / backends.driver(RTX.setup).build(path, folder, RTX.setup, signature).file).stat().st_size


def fixed(g, value, length=150):
    """All of a tensor's elements, then -9s."""
    return g.slice(g.Concat(g.reshape(g.cast(value, FLOAT), [-1]), [-9.0] * length, axis=0), 0, 0, length)


def uses(g, x, ids):
    """`x` is [n, 4] and `ids` is [n], from -2 to 2."""

    def where(mask):
        at = g.Transpose(g.NonZero(mask))
        at.shape = ir.Shape([None, g.rank(mask)])
        return at

    def like(value, *shape):
        value.shape = ir.Shape(shape)
        return value

    at, twin = where(g.Greater(ids, 0)), where(g.Less(-ids, 0))
    rows, others = g.GatherND(x, at), g.Compress(x, g.Less(ids, 0), axis=0)
    column, count = g.Gather(like(others, None, 4), 0, axis=1), g.Shape(rows, end=1)
    picked, fewer = g.GatherND(ids, at), g.Min(count, 2)
    some = g.Concat(column, [5.0], axis=0)
    weights = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
    table = g.Concat(g.Unsqueeze(ids, axes=[1]), g.cast(g.Greater(g.slice(x, 1, 0, 1), 0), INT64), axis=1)
    uniques = {"ids": g.Unique(ids, outputs=4), "rows": g.Unique(table, axis=0, outputs=4)}
    uniques["picked"] = g.Unique(picked, outputs=4)
    for name, results in uniques.items():
        for index, result in enumerate(results):
            like(result, *([None, 2] if (name, index) == ("rows", 0) else [None]))
    best = [like(y, None) for y in g.TopK(g.Gather(rows, 1, axis=1), fewer, largest=0, outputs=2)]
    zeros = like(g.ConstantOfShape(g.Concat(count, [4], axis=0)), None, 4)
    sums = g.constant(np.ones(3, np.float32)), picked, g.Gather(rows, 0, axis=1)
    results = {
        "coordinates": where(g.Greater(x, 0.5)),
        "selected twice": g.GatherND(rows, where(g.Greater(g.Gather(rows, 0, axis=1), 0))),
        "two counts": rows * g.GatherND(x, twin),
        "one row broadcast": g.slice(some, 0, 0, 1) + g.Gather(rows, 2, axis=1),
        "joined": g.Concat(rows, g.slice(x, 0, 0, 1), others, axis=0),
        "side by side": g.Concat(rows, g.Exp(zeros), axis=1),
        "padded": g.Pad(rows, [1, 0, 2, 1], 3.0),
        "quotient": 7 / (picked + 0),
        "reshaped": like(g.Reshape(rows, [-1, 2]), None, 2),
        "turned": g.Transpose(g.Softmax(g.Transpose(rows), axis=0)),
        "layer": g.Gemm(rows, g.constant(weights), [1.0, 2.0, 3.0]) + g.MatMul(rows, g.constant(weights)),
        "first rows": g.slice(rows, 0, 0, 2),
        "cut by a count": g.slice(g.constant(np.arange(5, dtype=np.float32)), 0, 0, count),
        "last": g.Gather(some, -1),
        "from the end": g.GatherElements(some, [-1, 0]),
        "by negative index": g.Gather(g.constant([4.0, 5.0, 6.0]), -picked),
        "largest": g.ReduceMax(g.Concat(-g.Abs(column), [-7.0], axis=0)),
        "sum and product": g.ReduceSum(rows, axes=[0]) + g.ReduceProd(rows, axes=[0]),
        "mean": g.ReduceMean(some),
        "place of the least": g.ArgMin(g.Unsqueeze(g.Abs(some), axes=[0]), axis=1),
        "within rows": g.ReduceMin(rows, axes=[1], keepdims=0),
        "running": g.CumSum(column, 0, reverse=1),
        "number": count * 3,
        "numbered": like(g.Range(0, g.Squeeze(count, axes=[0]), 1), None),
        "best": best[0],
        "best places": best[1],
        "written back": g.ScatterND(x, at, rows * 2),
        "last written": g.ScatterND(some, [[-1]], [8.0]),
        "last added to": g.ScatterElements(some, [-1, 0], [8.0, 1.0], reduction="add"),
        "summed": g.ScatterElements(*sums, reduction="add"),
        "summed by rows": g.ScatterND(sums[0], g.Unsqueeze(-picked, axes=[1]), sums[2], reduction="add"),
    }
    results |= {f"unique {name} {at}": one for name, parts in uniques.items() for at, one in enumerate(parts)}
    return {name: fixed(g, value) for name, value in results.items()}


@pytest.mark.parametrize("length", [9, "n"])
def test_padding_never_shows_and_the_graph_builds(length, tmp_path):
    model = graph_of(uses, x=(FLOAT, length, 4), ids=(INT64, length))
    plain, gaps = lowered(model)
    assert not gaps, gaps[0].advice
    assert not {"NonZero", "Compress", "Unique"} & {node.op_type for node in nodes.walk(plain)}
    want, got, rng = runner(model), runner(plain), np.random.default_rng(0)
    for low, high in [(-2, 2)] * 40 + [(-2, 0), (0, 2), (1, 2), (0, 0)] * 4:
        n = length if length != "n" else rng.integers(1, 18)
        inputs = {"x": rng.uniform(-1, 1, (n, 4)).astype(np.float32), "ids": rng.integers(low, high + 1, n)}
        results = got(inputs)
        for name, expected in want(inputs).items():
            np.testing.assert_allclose(results[name], expected, atol=1e-5, err_msg=name)
    build_in_rtx(plain, tmp_path, **({"n": 17} if length == "n" else {}))


def test_an_empty_input_selects_nothing():
    def make(g, x):
        return {"y": fixed(g, g.GatherND(x, g.Transpose(g.NonZero(g.Greater(x, 0)))), 3)}

    plain, gaps = lowered(graph_of(make, x=(FLOAT, "n")))
    assert not gaps and runner(plain)({"x": np.zeros(0, np.float32)})["y"].tolist() == [-9] * 3


@pytest.mark.parametrize("length", [1, 2, 37, 5000])
def test_unique_equals_pytorchs(length):
    def make(g, x):
        values, _, inverse, counts = g.Unique(x, outputs=4)
        values.shape = counts.shape = ir.Shape([None])
        return {"values": values, "inverse": inverse, "counts": counts}

    # Classic TensorRT has NonZero, and so can give results of any length.
    plain, gaps = lowered(graph_of(make, x=(INT64, "n")), Target(backend="tensorrt"))
    x = np.random.default_rng(length).integers(-length, length, length) + 2**40
    wanted = torch.unique(torch.from_numpy(x), return_inverse=True, return_counts=True)
    assert not gaps and "Unique" not in {node.op_type for node in nodes.walk(plain)}
    assert [y.tolist() for y in runner(plain)({"x": x}).values()] == [y.tolist() for y in wanted]


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda g, x: x, "the output 'y' would have a length that depends on the data"),
        (lambda g, x: g.ReduceSum(g.Softmax(g.Unsqueeze(x, axes=[0]))), "Softmax needs a length"),
        (lambda g, x: g.ReduceSum(g.Tile([1.0], g.Shape(x) - 1)), "Tile needs a length"),
    ],
)
def test_a_length_that_cannot_be_avoided_is_refused(use, cause):
    def make(g, x):
        (picked := g.Compress(x, g.Greater(x, 0))).shape = ir.Shape([None])
        return {"y": use(g, picked)}

    _, (gap,) = lowered(graph_of(make, x=(FLOAT, 5)))
    assert (gap.op, gap.resolution) == ("Compress", "unresolved")
    assert cause in gap.advice and "wrap.after.detections" in gap.advice


def test_a_sum_with_more_updates_than_cells_builds(tmp_path):
    def make(g, at, x):
        return {"y": g.ScatterElements([0.0, 0.0], at, x, reduction="add")}

    build_in_rtx(lowered(graph_of(make, at=(INT64, 9), x=(FLOAT, 9)))[0], tmp_path)
