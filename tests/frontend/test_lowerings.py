"""Each decomposition that export uses against the PyTorch operator that it stands for, on seeded random settings."""

import math

import pytest
import torch
from enginesmith.frontend.export.lowerings import TABLE, fourier, pooling, resizing
from enginesmith.frontend.export.lowerings.splicing import Pair
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
size, axis, flag = st.integers(1, 19), st.integers(-2, 1), st.booleans()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@seeded
@given(size, size, size, size)
def test_adaptive_pooling(height, width, rows, columns):
    x = normal(2, 2, height, width).round()
    assert_close(pooling.average(x, [rows, columns]), F.adaptive_avg_pool2d(x, (rows, columns)))
    assert_close(pooling.maximum(x, [rows, columns]), F.adaptive_max_pool2d(x, (rows, columns), return_indices=True))


@seeded
@given(st.integers(4, 9), st.integers(1, 4), st.integers(1, 4), st.integers(0, 2), flag)
def test_averages_with_a_divisor(height, kernel, stride, padding, ceil_mode):
    x, window = normal(1, 2, height, 7), ([kernel, 2], [stride], [min(padding, kernel // 2), 1], ceil_mode, True, 3)
    assert_close(TABLE["avg_pool2d"](x, *window), F.avg_pool2d(x, *window))


@pytest.mark.parametrize("name", [name for name in resizing.TABLE if "2d" in name])
@seeded
@given(size, st.integers(4, 90), st.sampled_from([None, 0.6, 1.01, 1.3, 2.1]), flag)
def test_interpolation(name, height, width, factor, aligned):
    x, sizes, factors = normal(1, 2, height + 1, width), None if factor else [7, 46], factor and [factor, 1.3]
    args = (x, sizes, factors) if "nearest" in name else (x, sizes, aligned, factors)
    got = TABLE[name](*args)
    if got is NotImplemented:  # ONNX means the same
        assert "nearest" not in name and not (factor and (x.shape[2] * factor % 1 or width * 1.3 % 1))
    else:
        assert_close(got, getattr(torch.ops.aten, name).vec(*args), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["floor", "trunc"])
@pytest.mark.parametrize("by", [7, -5, torch.tensor([3, -3, 2**33])])
def test_division_of_large_integers(mode, by):
    x = (normal(9, 3) * 2**40).long() + 1
    assert torch.equal(TABLE["rounded_div"](x, by, mode), x.div(by, rounding_mode=mode))


@pytest.mark.parametrize("name", ["cumprod", "cummax", "cummin", "logcumsumexp"])
@seeded
@given(size, size, axis)
def test_scans_with_zeros_signs_and_ties(name, rows, columns, dim):
    x, want = (values := normal(rows, columns).round()), getattr(torch, name)(values, dim)
    assert_close(TABLE[name](x, dim), want if torch.is_tensor(want) else tuple(want))


@seeded
@given(size, size, axis, flag, st.floats(0, 1, width=32))
def test_order_statistics(rows, columns, dim, keepdim, share):
    x = normal(rows, columns)
    k = max(1, round(share * x.shape[dim]))
    assert_close(TABLE["kthvalue"](x, k, dim, keepdim), tuple(x.kthvalue(k, dim, keepdim)))
    assert_close(TABLE["median"](x, dim, keepdim), tuple(x.median(dim, keepdim)))
    assert_close(TABLE["median"](x), x.median())
    assert_close(TABLE["quantile"](x, share, dim, keepdim), x.quantile(share, dim, keepdim))


@seeded
@given(size, flag)
def test_searches(length, right):
    rows, values = (2 * normal(3, length)).round().sort().values, (3 * normal(3, 9)).round()
    assert_close(TABLE["searchsorted"](rows, values, right=right), torch.searchsorted(rows, values, right=right))
    assert_close(TABLE["bucketize"](values, rows[0], right=right), torch.bucketize(values, rows[0], right=right))


@seeded
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 1, 2, 3, math.inf]))
def test_cdist(points, features, p):
    a, b = normal(2, points, features), normal(1, 5, features) + 1
    assert_close(TABLE["cdist"](a, b, p), torch.cdist(a, b, p), atol=1e-4, rtol=1e-4)


@seeded
@given(st.integers(1, 8))
def test_small_matrices(order):
    matrix = torch.cat([normal(3, order, order), torch.eye(order).flip(0)[None]]).double()
    right, positive = normal(4, order, 2).double(), matrix @ matrix.mT + torch.eye(order)
    assert_close(TABLE["linalg_inv"](matrix), torch.linalg.inv(matrix))
    assert_close(TABLE["linalg_solve"](matrix, right), torch.linalg.solve(matrix, right))
    assert_close(TABLE["linalg_cholesky"](positive), torch.linalg.cholesky(positive))


@seeded
@given(
    st.sampled_from(["sum", "prod", "mean", "amax", "amin"]), st.lists(st.integers(0, 4), min_size=1, max_size=9), flag
)
def test_scatter_reduce(reduce, cells, include_self):
    x, source, index = normal(5, 3), normal(len(cells), 3), torch.tensor(cells)
    assert_close(
        TABLE["index_reduce"](x, 0, index, source, reduce, include_self),
        x.index_reduce(0, index, source, reduce, include_self=include_self)
        if reduce != "sum"
        else x.scatter_reduce(0, index[:, None].expand(-1, 3), source, reduce, include_self=include_self),
    )


@seeded
@given(size, flag)
def test_masked_writes(rows, accumulate):
    x, mask = normal(rows, 4), normal(rows) > 0
    assert_close(TABLE["index_put"](x, [mask], normal(4), accumulate), x.index_put([mask], normal(4), accumulate))
    assert_close(TABLE["masked_scatter"](x, mask[:, None], normal(80)), x.masked_scatter(mask[:, None], normal(80)))


@seeded
@given(st.integers(0, 40))
def test_shifts_of_signed_integers(by):
    x, amounts = (normal(20) * 1e5).long(), torch.arange(20) + by
    assert_close(TABLE["__rshift__"](x, amounts), x >> amounts)
    assert_close(TABLE["__lshift__"](x, by), x << by)


@pytest.mark.parametrize("name", [name for name in fourier.TABLE if name.startswith("fft_")])
@settings(seeded, max_examples=8)
@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from([None, "ortho", "forward"]))
def test_fourier_transforms(name, rows, columns, norm):
    real = name.startswith(("fft_r", "fft_ih"))
    x = normal(2, rows, columns) if real else torch.view_as_complex(normal(2, rows, columns, 2))
    with pytest.MonkeyPatch.context() as patch:  # what ONNX's DFT node computes
        patch.setattr(
            torch.onnx.ops,
            "symbolic",
            lambda _, inputs, **__: torch.view_as_real(torch.fft.fft(torch.view_as_complex(inputs[0]))),
        )
        got = fourier.TABLE[name](Pair(x.real, x.imag) if x.is_complex() else x, norm=norm)
    want = getattr(torch.fft, name.removeprefix("fft_"))(x, norm=norm)
    assert_close(torch.complex(got.real, got.imag) if isinstance(got, Pair) else got, want, atol=1e-4, rtol=1e-4)


@seeded
@given(st.sampled_from([16, 20]), st.integers(2, 6), flag)
def test_short_time_transforms(n_fft, hop, normalized):
    x, window = normal(2, 70), torch.hamming_window(14)
    want = torch.stft(x, n_fft, hop, 14, window, center=False, normalized=normalized, return_complex=True)
    got = fourier.stft(x, n_fft, hop, 14, window, normalized)
    assert_close(torch.complex(got.real, got.imag), want, atol=1e-4, rtol=1e-4)
    back = torch.istft(want, n_fft, hop, 14, window, normalized=normalized)
    assert_close(fourier.istft(got, n_fft, hop, 14, window, normalized=normalized), back, atol=1e-4, rtol=1e-4)
