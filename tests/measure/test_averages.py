"""How far off one size may be, once a metric has passed the data as a whole."""

import numpy as np
import pytest
from enginesmith.measure.averages import SLACK, Averages, Call


def call(length, error, scale=1.0, kind="evaluation"):
    return Call((error * scale) ** 2, scale**2, 10, 1, kind, {"length": length})


def photographs(rng, spread):
    """Three at each of 50 sizes. Their errors do not depend on the size."""
    return [call(index % 50, 0.1 * rng.lognormal(0, spread)) for index in range(150)]


def refused(calls, **settings):
    averages = Averages(calls, False, **settings)
    return {size.point["length"] for size in averages.sizes() if size.error > averages.allowed(size)}


def test_hard_samples_that_share_a_size_by_chance_seldom_raise_an_alarm():
    rng = np.random.default_rng(0)
    assert sum(bool(refused(photographs(rng, 0.4))) for _ in range(100)) <= 5


def test_with_even_errors_a_size_gets_no_more_than_the_slack():
    averages = Averages([*photographs(np.random.default_rng(0), 0), *[call(99, 0.16, kind="resized")] * 4], False)
    assert averages.allowed(list(averages.sizes())[-1]) == pytest.approx(SLACK * 0.1)


@pytest.mark.parametrize("kind", ["evaluation", "resized"])
@pytest.mark.parametrize("broken", [{99}, {97, 98, 99}])
def test_a_fault_is_found_and_cannot_excuse_its_like(broken, kind):
    faults = [call(length, 0.5, kind=kind) for length in broken for _ in range(2)]
    assert refused(photographs(np.random.default_rng(0), 0.4) + faults) == broken


def test_generated_inputs_get_nothing_for_the_scatter_of_the_data():
    averages = Averages([*photographs(np.random.default_rng(0), 0.4), call(99, 1, kind="zeros")], False)
    assert averages.allowed(list(averages.sizes())[-1]) == SLACK * averages.overall


@pytest.mark.parametrize(("error", "are_scores", "passes"), [(0.5, True, True), (0.5, False, False), (2, True, False)])
def test_the_low_scores_of_an_empty_frame_are_measured_by_the_usual_ones(error, are_scores, passes):
    empty = [call(99, error, 0.1, "resized")] * 4
    assert refused(photographs(np.random.default_rng(0), 0) + empty, are_scores=are_scores) == (
        set() if passes else {99}
    )
