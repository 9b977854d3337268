"""What "matches" means, on arrays alone."""

import numpy as np
import pytest
from enginesmith.config.schema import Accuracy
from enginesmith.core.precisions import FP16, FP32, INT8
from enginesmith.core.records import Signature
from enginesmith.core.samples import Sample
from enginesmith.measure import parts
from enginesmith.measure.accuracy import Scores
from enginesmith.measure.comparison import Comparison, Limits, compared


def signature(*shape, names=("y",)):
    dims = {"batch": {"min": 1, "max": 64}, "length": {"min": 1, "max": 999}}
    outputs = [{"name": name, "dtype": "float32", "shape": ["batch", *shape]} for name in names]
    return Signature(
        inputs=[{"name": "x", "dtype": "float32", "shape": ["batch", "length"]}], outputs=outputs, dims=dims
    )


def sample(kind, length=1, labels=None, **outputs):
    return Sample({"x": np.indices((len(outputs["y"]), length))[0]}, outputs, labels, kind)


def failure(make, spoil, precision, fixed=True, called=None, dtype=np.float32):
    """`make(rng)` is the reference's output, and `spoil(output, rng)` the engine's."""
    rng = np.random.default_rng(0)
    seen = [make(rng).astype(dtype) for _ in range(4)]
    found = parts.find([(one, np.abs(one) * 2e-7) for one in seen])
    found = [part for part in found if fixed or not part.positions]
    want = seen[0] if called is None else called(seen[0]).astype(dtype)
    shape = want.shape[1:] if fixed else ["length"]
    comparison = Comparison(Limits(precision, parts={"y": found}), signature(*shape))
    comparison.add({"y": spoil(want.copy(), rng)}, sample("held_out" if precision.calibrated else "random", y=want))
    return comparison.verdict().failure


def boxes_and_scores(rng):
    return np.concatenate([rng.uniform(0, 640, (4, 30, 4)), rng.uniform(0, 1, (4, 30, 3))], -1)


def masked(fill):
    return lambda rng: rng.normal(size=(4, 40)) + fill * rng.integers(0, 3, (4, 40))


def replaced(fill):
    return lambda rng: np.where(rng.random((4, 40)) < 0.3, fill, rng.normal(size=(4, 40)))


def masked_scores(rng):
    return np.where((np.arange(7) >= 4) & (rng.random((4, 30, 1)) < 0.3), -1e4, boxes_and_scores(rng))


def joined(offsets, scales):
    """Three columns for each part."""
    offsets, scales = (np.repeat(one, 3) for one in np.broadcast_arrays(offsets, scales))
    return lambda rng: offsets + scales * rng.normal(size=(20, len(scales)))


JOINED = {
    "scores beside boxes": (boxes_and_scores, lambda y: np.arange(7) >= 4),
    "on the first axis": (lambda rng: boxes_and_scores(rng).swapaxes(1, 2), lambda y: np.arange(7)[:, None] >= 4),
    "interleaved": (lambda rng: boxes_and_scores(rng).reshape(4, -1), lambda y: np.arange(210) % 7 >= 4),
    "one small column": (lambda rng: rng.normal(size=(4, 3)) * [9000, 1, 7000], lambda y: np.arange(3) == 1),
    "a column with an offset": (lambda rng: rng.normal(size=(4, 2)) + np.array([900, 0]), lambda y: np.arange(2) == 0),
    "an offset": (lambda rng: 3000 + rng.normal(size=(4, 10)), lambda y: y > 0),
    "a fill of -1e4": (masked(-1e4), lambda y: y > -100),
    "a fill of -1e9": (masked(-1e9), lambda y: y > -100),
    "the lowest float": (replaced(np.finfo(np.float32).min), lambda y: y > -100),
    "minus infinity": (replaced(-np.inf), lambda y: y > -100),
    "masked scores beside boxes": (masked_scores, lambda y: (np.arange(7) >= 4) & (y > -1)),
    "an offset for each part": (joined([1000, 2000, -700], 1), lambda y: np.arange(9) // 3 == 1),
    "an offset beside wide values": (joined([1000, 0], [1, 400]), lambda y: np.arange(6) < 3),
    "several small steps": (joined(0, [90, 9, 1]), lambda y: np.arange(9) >= 6),
    "a small non-negative part": (lambda rng: np.abs(joined(0, [90, 1])(rng)), lambda y: np.arange(6) >= 3),
    "stacked": (lambda rng: rng.normal(size=(2, 4, 9)) * [[[1]], [[500]]], lambda y: np.arange(2)[:, None, None] < 1),
}


@pytest.mark.parametrize("precision", [FP32, FP16, INT8], ids=lambda one: one.name)
@pytest.mark.parametrize("name", JOINED)
def test_a_large_part_hides_no_error(name, precision):
    make, small = JOINED[name]
    assert failure(make, lambda y, _: y + small(y) * precision.limit * 12, precision)
    assert not failure(make, lambda y, _: y + small(y) * precision.limit / 8, precision)


@pytest.mark.parametrize("precision", [FP32, FP16, INT8], ids=lambda one: one.name)
def test_parts_joined_along_a_dynamic_axis(precision):
    def make(rng):
        return np.concatenate([rng.uniform(0, 640, (2, 50)), rng.uniform(0, 1, (2, 30)), rng.uniform(0, 99, (2, 9))], 1)

    assert "small values along axis 1" in failure(
        make, lambda y, _: y + (y < 1) * precision.limit * 4, precision, False
    )
    assert not failure(make, lambda y, _: y * (1 + precision.limit / 4), precision, False)


@pytest.mark.parametrize("precision", [FP32, FP16, INT8], ids=lambda one: one.name)
def test_parts_flattened_into_a_dynamic_axis(precision):
    make, small = JOINED["interleaved"]
    assert failure(make, lambda y, _: y + small(y) * precision.limit * 2, precision, False)
    assert not failure(make, lambda y, _: y * (1 + precision.limit / 4), precision, False)


@pytest.mark.parametrize("precision", [FP32, FP16, INT8], ids=lambda one: one.name)
def test_values_far_from_zero_count_from_their_centre(precision):
    def limit(y):
        return precision.limit * (y.std() if precision.calibrated else np.abs(y - 200).max())

    assert failure(joined([200], 1), lambda y, _: y + 1.3 * limit(y), precision)
    assert not failure(joined([200], 1), lambda y, _: y + 0.7 * limit(y), precision)


@pytest.mark.parametrize("precision", [FP16, INT8], ids=lambda one: one.name)
def test_silence_in_the_data_is_no_part(precision):
    def silenced(y):
        return y * np.repeat([1, 1e-3, 1], 40)

    spoil = lambda y, rng: y + rng.uniform(-1, 1, y.shape) / 200  # noqa: E731
    assert not failure(lambda rng: rng.normal(size=(2, 120)), spoil, precision, False, silenced)


def test_a_sigmoid_is_exact_only_to_the_last_places_of_one():
    def make(rng):
        return boxes_and_scores(rng) * np.where(np.arange(7) < 4, 1, 5e-5)

    assert not failure(make, lambda y, _: y + 1.2e-7, FP32)
    assert failure(make, lambda y, _: y + 1e-5, FP32)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["scores beside boxes", "an offset", "a fill of -1e4", "one small column"])
def test_a_half_output_may_round_the_other_way(name):
    assert not failure(JOINED[name][0], lambda y, _: np.nextafter(y, np.float16(0)), FP32, dtype=np.float16)
    assert failure(JOINED[name][0], lambda y, _: y + np.float16(9), FP32, dtype=np.float16)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", [FP32, FP16, INT8], ids=lambda one: one.name)
@pytest.mark.parametrize("shape", [(), (0, 4), (3, 0)], ids=str)
def test_scalar_and_empty_outputs(shape, precision):
    want = np.full(shape, 70, np.float32)
    limits = Limits(precision, parts={"y": parts.find([(want, want * 0), (want + np.ones(shape, "f"), want * 0)])})
    assert not compared({"y": want}, {"y": want}, limits).misses()
    assert bool(compared({"y": want * 2}, {"y": want}, limits).misses()) == (shape == ())


def test_one_value_that_lies_near_zero_by_chance_raises_no_alarm():
    comparison = Comparison(Limits(FP16), signature(1))
    for value in (1.2, -0.7, 0.004, 0.9):
        comparison.add({"y": np.array([[value + 1e-3]])}, sample("random", y=np.array([[value]])))
    assert not comparison.misses()


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


WHOLE = {
    "a confident softmax": lambda rng: softmax(rng.normal(size=(4, 6)) + np.array([20, 9, 0, 0, 0, 0])),
    "a logit that lies near zero": lambda rng: rng.normal(size=(4, 5)) / 1e3 + np.array([3, -2, 1, 0.01, 4]),
    "a channel that seldom fires": lambda rng: np.maximum(rng.normal(size=(40, 3)) * [9, 9, 0.1] - [0, 0, 0.2], 0),
    "a saturated tanh": lambda rng: np.tanh(rng.normal(size=(4, 8)) / 3 - 4),
    "one nearly constant logit": lambda rng: rng.normal(size=(4, 1)) / 1e4 - 0.37,
    "large nearly constant logits": lambda rng: rng.normal(size=(4, 10)) / 9 + np.linspace(-90, 120, 10),
    "an untrained network's logits": lambda rng: rng.normal(size=(4, 8)) * 3 + [9, -40, 70, 310, -120, 25, -66, 400],
    "a decay": lambda rng: rng.normal(size=(4, 80)) * 0.9 ** np.arange(80),
    "zeros that rounding has moved": lambda rng: rng.normal(size=(4, 8)) * np.repeat([1, 0], 4),
}


@pytest.mark.parametrize("name", WHOLE)
def test_small_values_that_are_no_part_raise_no_alarm(name):
    assert not failure(WHOLE[name], lambda y, rng: y + np.abs(y).max() * rng.uniform(-1, 1, y.shape) / 200, FP16)


def test_int8_is_judged_at_each_size_and_lists_only_those():
    rng, comparison = np.random.default_rng(0), Comparison(Limits(INT8), signature(8))
    for kind, length, error in [*[("held_out", 8, 0.01)] * 50, ("random", 5, 9), ("resized", 64, 0.3)]:
        want = rng.normal(size=(4, 8))
        comparison.add({"y": want * (1 + error)}, sample(kind, length, y=want))
    verdict = comparison.verdict()
    assert "error of 0.3 (limit 0.15) at batch=4, length=64" in verdict.failure
    assert [point["length"] for point in verdict.parity.shapes] == [8, 64]
    assert (comparison.excess(), comparison.excess(overall=True)) == pytest.approx((2, 0.01 / 0.15))


@pytest.mark.parametrize(
    ("errors", "cause"),
    [({"y": 0.3}, None), ({"z": 0.3}, "output 'z'"), ({"y": 0.3, "resized": 0.9}, "length=64")],
    ids=["what it reads", "another output", "a size that it never saw"],
)
def test_a_metric_decides_only_for_what_it_has_judged(errors, cause):
    rng, scores = np.random.default_rng(0), Scores(Accuracy())
    comparison = Comparison(Limits(INT8), signature(8, names="yz"), scores)
    for kind, length in (("evaluation", 8), ("resized", 64)):
        want = {name: rng.normal(size=(40, 8)) for name in "yz"}
        got = {name: x * (1 + errors.get(kind, errors.get(name, 0))) for name, x in want.items()}
        comparison.add(got, sample(kind, length, want["y"].argmax(1), **want))
    verdict = comparison.verdict()
    assert cause in verdict.failure if cause else verdict.failure is None and verdict.parity.outputs["y"].limit is None


@pytest.mark.parametrize("precision", [FP32, FP16], ids=lambda one: one.name)
def test_labels_do_not_excuse_a_float_engine(precision):
    comparison, want = Comparison(Limits(precision), signature(4), Scores(Accuracy())), np.eye(4)
    comparison.add({"y": want * 1.1}, sample("evaluation", 1, np.arange(4), y=want))
    assert "is off by 0.1" in comparison.verdict().failure


@pytest.mark.parametrize("precision", [FP32, FP16, INT8], ids=lambda one: one.name)
@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda _: {}, "is missing"),
        (lambda _: {"y": np.ones((2, 3))}, "has shape [2, 3], not [2, 2]"),
        (lambda _: {"y": np.full((2, 2), np.inf)}, "NaN or infinite"),
        (lambda _: 1 / 0, "it fails at batch=2"),
    ],
)
def test_what_cannot_be_compared_never_passes(precision, run, cause):
    comparison = Comparison(Limits(precision), signature(2))
    assert "nothing proves it" in comparison.verdict().failure and comparison.excess() == np.inf
    assert cause in comparison.run(run, [sample("random", y=np.ones((2, 2)))]).verdict().failure


def test_integers_are_equal_in_fp32_and_counted_in_lower_precisions():
    def failed(precision, wrong):
        comparison = Comparison(Limits(precision), signature())
        for call in range(200):
            comparison.add({"y": np.array([int(call < wrong)])}, sample("evaluation", y=np.array([0])))
        return bool(comparison.misses())

    assert [failed(FP32, 1), failed(FP16, 1), failed(FP16, 9), failed(INT8, 9)] == [True, False, True, False]


def test_a_fill_in_one_call_hides_no_error_in_another():
    rng, fill = np.random.default_rng(0), replaced(-1e4)
    comparison = Comparison(Limits(INT8, parts={"y": parts.find([(fill(rng), np.zeros((4, 40)))])}), signature(40))
    comparison.add({"y": (want := fill(rng))}, sample("held_out", y=want))
    comparison.add({"y": 1.4 * (want := rng.normal(size=(4, 40)))}, sample("held_out", y=want))
    assert comparison.misses()


def test_the_long_samples_do_not_dilute_a_short_one():
    comparison = Comparison(Limits(INT8), signature("length"))
    for rows, length, error in [(40, 500, 0), (2, 5, 0.3)]:
        want = np.ones((rows, length))
        comparison.add({"y": want + error}, sample("held_out", length, y=want))
    assert "length=5" in comparison.verdict().failure


@pytest.mark.parametrize(("copies", "off", "passes"), [(True, 0.1, True), (False, 0.1, False), (True, 2, False)])
def test_copies_of_one_resized_sample_count_once(copies, off, passes):
    dims = {"batch": {"min": 1, "max": 8}, "length": {"min": 1, "max": 4}}
    signature = Signature(inputs=[{"name": "x", "dtype": "int64", "shape": ["batch", "length"]}], dims=dims)
    comparison, tokens = Comparison(Limits(INT8), signature), np.arange(32).reshape(8, 4)
    usual, faint = np.tile([3.0, -3.0], (8, 1)), np.tile([0.1, -0.1], (8, 1))
    comparison.add({"y": usual}, Sample({"x": tokens}, {"y": usual}, kind="held_out"))
    comparison.add({"y": faint + off}, Sample({"x": tokens[:, :1] * (not copies)}, {"y": faint}, kind="resized"))
    assert (comparison.verdict().failure is None) == passes


@pytest.mark.parametrize(
    ("hit", "off", "passes"),
    [
        (lambda x: x == 2, 0.5, True),
        (lambda x: np.arange(8) == 2, 0.5, False),
        (lambda x: x < 2, 0.5, False),
        (lambda x: x == 2, 1.2, False),
    ],
    ids=["one hard sample", "one row of the batch", "two samples", "one sample with nothing right"],
)
def test_one_hard_sample_is_no_fault_of_its_size(hit, off, passes):
    def run(inputs):
        return {"y": np.ones((8, 2)) + (off * hit(inputs["x"][:, 0]) * (inputs["x"].shape[1] == 5))[:, None]}

    samples = [sample("evaluation", length, y=np.ones((8, 2))) for length in (*[9] * 20, 5)]
    failure = Comparison(Limits(INT8), signature(2)).run(run, samples).verdict().failure
    assert failure is None if passes else "length=5" in failure
