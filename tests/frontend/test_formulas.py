"""The special functions and the linear algebra that export writes out, against PyTorch's own."""

import itertools

import pytest
import torch
from enginesmith.frontend.export.lowerings import TABLE, high_ranks, spectra
from enginesmith.frontend.export.repairs import composites
from torch import linalg, special
from torch.testing import assert_close

LINE = torch.cat([torch.linspace(-30.3, 30.3, 4001), torch.logspace(-6, 1.8, 300), torch.tensor([1.0, 2.0])])
SHARES = torch.cat([torch.linspace(0, 1, 2001), torch.logspace(-30, -1, 100)])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("name", ["gammaln", "digamma", "erfcx", "log_ndtr", "i0", "i0e", "i1", "i1e"])
def test_special_functions(name):
    wanted = getattr(special, name)(LINE.double()).float()
    known = wanted.isfinite()
    assert_close(TABLE[f"special_{name}"](LINE)[known], wanted[known], rtol=3e-5, atol=1e-5)


def test_inverses_of_the_error_function_and_the_trigamma():
    assert_close(TABLE["erfinv"](2 * SHARES - 1), torch.erfinv(2 * SHARES - 1), rtol=2e-5, atol=1e-7)
    assert_close(TABLE["special_ndtri"](SHARES), special.ndtri(SHARES), rtol=2e-5, atol=1e-6)
    x = LINE[LINE.round() != LINE]
    assert_close(TABLE["polygamma"](1, x), torch.polygamma(1, x.double()).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["atan2", "copysign", "hypot", "fmax", "fmin"])
def test_functions_of_two_numbers_on_the_axes(name):
    values = [-2e20, -1.5, 0.0, 0.5, 3.0, *([torch.nan] if name.startswith("f") else [])]
    a, b = torch.tensor(list(itertools.product(values, values))).T
    assert_close(TABLE[name](a, b), getattr(torch, name)(a, b), equal_nan=True)


def hard(rows, columns):
    """Random, of low rank, with values that repeat, widely spread, and zero."""
    x, short = normal(40, rows, columns), min(rows, columns)
    left, _, right = linalg.svd(x[:3], full_matrices=False)
    values = torch.stack([torch.arange(short) % 2, torch.arange(short) // 3 + 1, torch.logspace(3, -3, short)])
    return torch.cat([x, left * values[:, None] @ right, x[:1] * 0, x[:1] * 1e15, x[:1] * 0 + 1])


def close(got, want, scale=None):
    scale = (want if scale is None else scale).flatten(1).abs().amax(1).clamp(min=1e-30)
    assert ((got - want).flatten(1).abs().amax(1) / scale).max() < 3e-5


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (4, 4), (3, 7), (40, 6), (9, 9), (16, 16)], ids=str)
def test_factorisations(shape):
    x, short = hard(*shape), min(shape)
    for full in (False, True):
        left, values, right = spectra.svd(x, full)
        close(values, linalg.svdvals(x.double()).float())
        close(left[..., :short] * values[:, None] @ right[..., :short, :], x)
        for square in (left.mT @ left, right @ right.mT):
            close(square, torch.eye(square.shape[-1]).expand_as(square))
    symmetric = x[..., :short, :short] + x[..., :short, :short].mT
    values, vectors = spectra.eigh(symmetric.triu(), "U")
    close(values, linalg.eigvalsh(symmetric.double()).float())
    close(vectors * values[:, None] @ vectors.mT, symmetric)
    for mode in ("reduced", "complete"):
        assert_close(spectra.qr(x[:9], mode), tuple(linalg.qr(x[:9], mode)), atol=1e-4, rtol=0)


def test_what_follows_from_the_factorisations():
    x, right = normal(5, 4, 4), normal(5, 4, 2)
    factor, flat = linalg.cholesky(x @ x.mT + torch.eye(4)), x[..., :2] @ right.mT
    assert_close(TABLE["linalg_pinv"](flat, rtol=1e-4), linalg.pinv(flat, rtol=1e-4), atol=1e-4, rtol=0)
    assert_close(TABLE["linalg_matrix_rank"](flat, 1e-4), linalg.matrix_rank(flat, 1e-4))
    assert_close(spectra.lstsq(right, x).solution, linalg.lstsq(right, x).solution, atol=1e-5, rtol=0)
    assert_close(TABLE["cholesky_solve"](right, factor), torch.cholesky_solve(right, factor))
    assert_close(TABLE["cholesky_inverse"](factor.mT, True), torch.cholesky_inverse(factor))
    assert_close(TABLE["linalg_slogdet"](x * 1e15), tuple(linalg.slogdet(x * 1e15)))
    close(TABLE["linalg_matrix_exp"](5 * x), linalg.matrix_exp(5 * x.double()).float())


def test_order_statistics_with_gaps_and_ties():
    x = normal(6, 9).round()
    assert_close(TABLE["mode"](x, 1)[0], x.mode(1).values)
    x[x > 0.5] = torch.nan
    assert_close(TABLE["nanmedian"](x, 0, True)[0], x.nanmedian(0, True).values)
    assert_close(TABLE["nanquantile"](x, torch.tensor([0.2, 1]), 1), x.nanquantile(torch.tensor([0.2, 1]), 1))


def test_covariances():
    x, counts, weights = normal(3, 8), torch.arange(8), normal(8).abs()
    assert_close(composites.cov(x, 2, counts, weights), x.cov(correction=2, fweights=counts, aweights=weights))
    assert_close(composites.corrcoef(x), x.corrcoef())


@pytest.mark.parametrize("seed", range(6))
def test_a_permutation_of_many_axes_never_needs_more_than_eight(seed, monkeypatch):
    order, ranks = torch.randperm(13, generator=torch.Generator().manual_seed(seed)).tolist(), []
    x, permute = normal(3, 1, *[2] * 11), torch.Tensor.permute
    wanted = x.permute(order)
    monkeypatch.setattr(torch.Tensor, "permute", lambda x, axes: ranks.append(x.ndim) or permute(x, axes))
    assert torch.equal(high_ranks.whole(high_ranks._permuted(high_ranks.Flat(x, list(x.shape)), order)), wanted)
    assert max(ranks) <= 8
