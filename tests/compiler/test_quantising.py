"""The arithmetic behind our INT8 recipes."""

import dataclasses
import itertools

import numpy as np
import onnx_ir as ir
import pytest
from enginesmith import backends
from enginesmith.backends import openvino
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.precision import calibration, equalising, layers, qdq, quantising, search, weights
from enginesmith.core import host
from enginesmith.core.samples import Sample

from tests.compiler.test_algebra import SAME, parsed
from tests.compiler.test_rewrites import run

STATIONARY = openvino.grids("gpu")


def statistics(batches, axis=-1):
    found = calibration.Statistics(axis)
    for batch in batches:
        found.add(batch.astype(np.float32))
    return found


def quantise(model, seen, chosen, form=STATIONARY, **settings):
    """Changes `model`, and gives its scales and its zero points, by the tensor that they round."""
    qdq.Quantiser(model, seen, qdq.Recipe("min-max", **settings), form, {}).apply(chosen)
    pairs = [node for node in model.graph if node.op_type == "QuantizeLinear"]
    return [{node.inputs[0].name: nodes.constant(node.inputs[index]) for node in pairs} for index in (1, 2)]


def test_rows_are_drawn_evenly_in_flat_memory_and_survive_the_cache(tmp_path):
    seen = statistics(np.full((700, 2), float(index)) for index in range(40))
    assert seen.rows.shape == (calibration.KEPT_ROWS, 2) and seen.rows.mean() == pytest.approx(19.5, abs=1)
    assert seen.peaks[:, 0].tolist() == [38, 39]
    calibration.save({"a b": seen}, tmp_path)
    assert calibration.load(tmp_path)["a b"].mean.tolist() == [19.5, 19.5]


def test_compensated_rounding_beats_the_nearest_level_on_unseen_rows():
    rng = np.random.default_rng(0)
    mixing, exact = rng.normal(size=(20, 300)), rng.uniform(-63, 63, (300, 16)).astype(np.float32)
    rows, unseen = (rng.normal(size=(1000, 20)) @ mixing + rng.normal(size=(1000, 300)) for _ in range(2))
    levels = weights.compensated(exact, rows, 63)
    ours, nearest = (np.linalg.norm(unseen @ (one - exact)) for one in (levels, exact.round()))
    assert np.array_equal(levels, levels.round()) and np.abs(levels).max() <= 63 and ours < nearest / 2


def test_smoothing_evens_out_steady_channels_and_spares_those_that_seldom_fire():
    rng, layer = np.random.default_rng(0), np.ones((64, 8), np.float32)
    steady = statistics(rng.uniform(-1, 1, (40, 200, 64)) * np.r_[100, np.ones(63)])
    factors = weights.smoothing_factors(layer, [steady], 127, True)
    assert factors[0] > 5 * factors[1:].max()
    rare = rng.uniform(-1, 1, (40, 200, 64))
    rare[np.arange(20), 0, np.arange(20)] = 30  # any other channel may be next
    factors = weights.smoothing_factors(layer, [statistics(rare)], 127, True)
    assert factors.max() < 1.1 * factors.min()


@pytest.mark.parametrize(("activation", "changes"), [("Relu", True), ("Sigmoid", False)])
def test_equalising_is_exact_and_only_crosses_what_a_factor_can(activation, changes):
    model = ir.from_onnx_text(f"""<ir_version: 10, opset_import: ["" : 20]> g (float[n,2,3,3] x) => (float[n,2,3,3] y)
        <float[2,2,1,1] a = {{90, 10, 1, -1}}, float[2] bias = {{5, 1}}, float[2,1,1,1] each = {{2, 3}},
         float[2,2,1,1] b = {{0.01, 1, -0.01, 2}}> {{
        p = Conv(x, a, bias) q = {activation}(p) r = Conv<group=2>(q, each) s = Add(q, r) y = Conv(s, b) }}""")
    tidying.infer_types(model)
    rng = np.random.default_rng(0)
    x = {"x": rng.normal(size=(4, 2, 3, 3)).astype(np.float32)}
    (before,) = run(model.clone(), x)
    seen = {name: statistics(rng.uniform(0, 1, (8, 50, 2)) * [100, 1]) for name in ("q", "s")}
    after = equalising.apply(model, seen, backends.TENSORRT.forms["cuda", "int8"].grids)
    np.testing.assert_allclose(run(model, x)[0], before, rtol=1e-4, atol=1e-5)
    assert ("q~scaled" in after) == changes
    if changes:
        assert after["q~scaled"].high.max() < 12 * after["q~scaled"].high.min()


def test_a_pair_before_a_pool_changes_no_value_and_only_lone_skips_lose_their_zero_point():
    model = ir.from_onnx_text("""<ir_version: 10, opset_import: ["" : 20]> g (float[n,2,4,4] x) => (float[n,2,2,2] y)
        <float[2,2,1,1] a = {1, 2, 3, -1}, float[2,2,1,1] b = {-1, 0.5, 2, 1}> {
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        [side] skip = Conv(pooled, a) [main] body = Conv(pooled, b) y = Add(body, skip) }""")
    tidying.infer_types(model)
    rng = np.random.default_rng(0)
    seen = {name: statistics(rng.uniform(-2, 9, (4, 50, 2))) for name in ("pooled", "skip")}
    x, made = {"x": rng.uniform(-4, 12, (3, 2, 4, 4)).astype(np.float32)}, model.clone()
    _, zeros = quantise(made, seen, {"side", "main"})
    assert zeros["x"] == zeros["pooled"] > 0 and (zeros["skip"], zeros["skip"].dtype) == (0, np.int8)
    (early,) = run(made.clone(), x)
    next(node for node in made.graph if node.op_type == "MaxPool").replace_input_with(0, made.graph.inputs[0])
    np.testing.assert_array_equal(run(made, x)[0], early)


@pytest.mark.parametrize("rows", ["n", "n,m", "n,5,m"])
def test_without_vnni_openvino_runs_linear_layers_as_convolutions_with_the_same_result(monkeypatch, tmp_path, rows):
    model = ir.from_onnx_text(f"""<ir_version: 10, opset_import: ["" : 20]>
        g (float[{rows},2] x) => (float[{rows},2] y)
        <float[2,3] a = {{1, 2, 3, -1, 0.5, 1}}, float[3] bias = {{1, -1, 2}}, float[3,2] b = {{-1, 3, 2, 1, 0, 1}}> {{
        [first] p = MatMul(x, a) q = Add(p, bias) r = Gelu(q) [second] s = MatMul(r, b) y = Add(s, x) }}""")
    tidying.infer_types(model)
    x = {"x": np.random.default_rng(0).uniform(-2, 3, (3, 5, 4, 2)[-2 - rows.count(",") :]).astype(np.float32)}
    seen, made = {"x": statistics([x["x"]]), "r": statistics([np.array([[-0.17] * 3, [12, 8, 9]])])}, []
    for features in (["avx2", "avx_vnni"], ["avx2"]):
        monkeypatch.setattr(host, "cpu", lambda features=features: {"features": features})
        made.append(model.clone())
        quantise(made[-1], seen, {"first", "second"}, openvino.grids("cpu"))
    products, images = ([node.op_type for node in one.graph] for one in made)
    assert (products.count("MatMul"), images.count("Conv"), images.count("Transpose")) == (2, 2, 2)
    (want,), setup = run(made[0], x), backends.OPENVINO.setup()
    np.testing.assert_allclose(run(made[1].clone(), x)[0], want, atol=1e-4)
    engine = backends.driver(setup).open_artifact(files.save(made[1], tmp_path / "images.onnx"), setup)
    assert np.linalg.norm(engine(x)["y"] - want) < 0.01 * np.linalg.norm(want)
    assert engine.details()["kernels"] == {"i8": 2}


def test_a_processor_capped_to_avx2_counts_as_one_without_vnni(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    monkeypatch.setattr(host, "cpu", host.cpu.__wrapped__)
    assert set(host.cpu()["features"]) <= {"avx2"} and not host.has_int8_instructions()


def test_only_products_that_feed_a_softmax_are_scores_and_their_keys_cannot_saturate():
    model = ir.from_onnx_text("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[n,2,5,4] q, float[n,2,4,5] k, float[n,2,5,4] v, float[5] mask) => (float[n,2,5,4] y) {
        [scores] s = MatMul(q, k) masked = Add(s, mask) p = Softmax(masked) [mixing] y = MatMul(p, v) }""")
    tidying.infer_types(model)
    rng, shapes = np.random.default_rng(0), {"q": (3, 2, 5, 4), "k": (3, 2, 4, 5), "v": (3, 2, 5, 4)}
    x = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    seen = {value.name: statistics([x[value.name]], 1) for value in qdq.tensors_to_calibrate(model)}
    x["mask"] = np.array([0, 0, 0, 0, -np.inf], np.float32)
    assert quantise(model.clone(), seen, {"mixing"}, scores=True) == [{}, {}]
    found, _ = quantise(made := model.clone(), seen, {"scores", "mixing"}, scores=True)
    assert {name: round(np.abs(x[name]).max() / scale) for name, scale in found.items()} == {"q": 127, "k": 63}
    rounded = x | {name: np.round(x[name] / scale) * scale for name, scale in found.items()}
    np.testing.assert_allclose(run(made, x)[0], run(model, rounded)[0], atol=1e-5)


def test_tensors_on_a_shared_grid_are_rounded_once():
    model = ir.from_onnx_text("""<ir_version: 10, opset_import: ["" : 20]> g (float[n,2,3,3] x) => (float[n,1,3,3] y)
        <float[2,2,1,1] u = {1, 2, 3, -1}, float[1,1,1,1] v = {2}, float[1,3,1,1] w = {1, -1, 2}> {
        [one] p = Conv(x, u) a, b = Split<axis=1, num_outputs=2>(p) [two] q = Conv(b, v)
        c = Concat<axis=1>(a, b, q) [three] y = Conv(c, w) }""")
    tidying.infer_types(model)
    rng, widths = np.random.default_rng(0), {"x": (2, 1), "b": (1, 4), "c": (3, 8)}
    seen = {name: statistics(rng.uniform(-top, top, (4, 99, width))) for name, (width, top) in widths.items()}
    x = {"x": rng.uniform(-1, 1, (2, 2, 3, 3)).astype(np.float32)}
    (want,) = run(model.clone(), x)
    scales, _ = quantise(model, seen, {"one", "two", "three"}, sharing=True)
    assert scales.keys() == {"x", "p", "q"} and scales["p"] == scales["q"] == pytest.approx(16 / 255, rel=0.02)
    np.testing.assert_allclose(run(model, x)[0], want, atol=0.4)


def test_small_filters_get_the_scale_that_suits_their_taps():
    filters = np.random.default_rng(0).normal(size=(200, 9))
    least = np.abs(filters).max(1) / 63
    fitted = weights.fitted_scales(filters, least * weights.STRETCHES)
    plain, ours = (np.abs((np.round(filters.T / one) * one - filters.T).sum(0)).mean() for one in (least, fitted))
    assert (fitted >= least).all() and ours < plain / 3


def test_a_pair_before_a_rearrangement_changes_no_value():
    body = """p = Conv(x, w_8_4_1_1) d = DepthToSpace<blocksize=2>(p) one = Constant<value=int64[1] {1}>()
        three = Constant<value=int64[1] {3}>() s = Slice(d, one, three, three) y = Conv(s, u_2_2_1_1)"""
    rng, model = np.random.default_rng(0), parsed("4,3,3", body)
    seen, late = {"s": statistics(rng.uniform(-1, 1, (4, 50, 2)))}, model.clone()
    scales, _ = quantise(model, seen, {"node5"})
    assert scales["p"] == scales["s"]
    assert quantise(late, seen, {"node5"}, dataclasses.replace(STATIONARY, stationary=False))[0].keys() == {"s"}
    x = {"x": rng.normal(size=(2, 4, 3, 3)).astype(np.float32)}
    np.testing.assert_allclose(run(model, x)[0], run(late, x)[0], atol=1e-6)


BLOCKS = (
    "{0}a = Conv({1}, {0}w_8_8_1_1, {0}b_8) {0}h = HardSwish({0}a) {0} = Conv<group=8, SAME>({0}h, {0}d_8_1_3_3)",
    "{0}a = Conv<group=8, SAME>({1}, {0}d_8_1_3_3, {0}b_8) {0}h = Conv({0}a, {0}w_8_8_1_1) {0} = Add({0}h, {1})",
    "{0}a, {0}b = Split<axis=1, num_outputs=2>({1}) {0}h = Conv<SAME>({0}b, {0}w_4_4_3_3, {0}b_4) "
    "{0}c = Concat<axis=1>({0}a, {0}b, {0}h) {0} = Conv({0}c, {0}u_8_12_1_1, {0}c_8)",
    "{0}a = MaxPool<kernel_shape=[3,3], SAME>({1}) {0} = Conv<group=8, SAME>({0}a, {0}d_8_1_3_3, {0}b_8)",
    "{0}a = Conv<group=2, SAME>({1}, {0}w_8_4_3_3, {0}b_8) {0} = Relu({0}a)",
    "{0}a = GlobalAveragePool({1}) {0}h = Conv({0}a, {0}w_8_8_1_1) {0}s = Sigmoid({0}h) {0} = Mul({1}, {0}s)",
)


@pytest.mark.parametrize("seed", range(8))
def test_generated_networks_keep_their_results_on_openvino_with_every_kind_of_grid(seed):
    rng, setup = np.random.default_rng(seed), backends.OPENVINO.setup()
    chain = zip(rng.choice(BLOCKS, 3), "pqy", "xpq")
    model = parsed("8,6,6", " ".join(block.format(*names) for block, *names in chain).replace("SAME", SAME))
    x = {"x": (rng.normal(size=(24, 8, 6, 6)) * rng.uniform(0.5, 2, (8, 1, 1))).astype(np.float32)}
    chosen = calibration.weighted_layers(model)
    names = {value.name for value in (*qdq.tensors_to_calibrate(model), *(node.inputs[0] for node in chosen))}
    tensors = next(layers.watch(model, names, [Sample(x)]))
    seen, (want,) = {name: statistics(np.split(one, 4), 1) for name, one in tensors.items()}, run(model.clone(), x)
    for sharing, by_channel in itertools.product((False, True), repeat=2):
        settings = {"smoothing": True, "correction": True, "sharing": sharing, "by_channel": by_channel}
        quantise(made := model.clone(), seen, {node.name for node in chosen}, openvino.grids("cpu"), **settings)
        with files.temporary(made) as path:
            got = backends.driver(setup).open_artifact(path, setup)(x)["y"]
        assert np.linalg.norm(got - want) < 0.06 * np.linalg.norm(want), settings


def test_new_nodes_take_no_name_that_a_weight_of_an_earlier_stage_has():
    model = parsed("4,3,3", "y = Conv(x, w_4_4_1_1)")
    for _ in range(2):
        g = Builder(model := model.clone(), node := model.graph[0])
        node.replace_input_with(1, g.constant(np.ones((4, 4, 1, 1), np.float32)))
        assert node.inputs[1].name not in model.graph.initializers
        model.graph.insert_before(node, g.nodes)
        tidying.sweep(model)


def test_of_two_layers_that_do_equal_harm_the_smaller_returns_to_float_first():
    found = object.__new__(quantising.Search)
    found.work, found.layers = {"large": 90, "small": 10}, ["large", "small"]
    large, small, harmless = (search.Blamed([n], e) for n, e in (("large", 0.1), ("small", 0.1), ("small", 0.02)))
    assert found._worth(small) > found._worth(large) > found._worth(harmless)
