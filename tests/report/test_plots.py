"""The axes of the report's charts."""

import pytest
from enginesmith.report import plots


@pytest.mark.parametrize("close", [False, True])
@pytest.mark.parametrize("values", [[0.0], [0.914], [0.908, 0.914], [-3.0, -2.0], [-1.0, 250.0]])
def test_every_point_lies_inside_the_axes(values, close):
    chart = plots.chart({"a": [(1.0, value) for value in values]}, "x", "y", close)
    assert all(plots.EDGE <= y <= plots.HEIGHT - plots.BOTTOM for _, y in chart.series[0][2])


def test_one_point_of_a_score_shows():
    (_, low), (_, high) = plots.chart({"a": [(1.0, 0.90), (2.0, 0.91)]}, "x", "top-1", close=True).series[0][2]
    assert low - high > plots.HEIGHT / 8
