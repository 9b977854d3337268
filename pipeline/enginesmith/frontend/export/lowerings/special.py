"""Functions of one or two numbers that ONNX lacks, to about the precision of FP32."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from enginesmith.frontend.export.lowerings import complex_numbers
from enginesmith.frontend.export.lowerings.splicing import Pair

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)  # B2, B4 and so on
_SHIFT = 6  # from this far out, the asymptotic series of the gamma functions is exact in FP32
_FAR = 12.0  # and from here, that of the Bessel functions


def _float(x: Any, like: Any = None) -> Any:
    x = x if torch.is_tensor(x) else torch.full((), x, dtype=torch.result_type(like, 1.0))
    return x if x.is_floating_point() else x.float()


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The constant comes first."""
    return functools.reduce(lambda total, one: total * x + one, reversed(coefficients[:-1]), coefficients[-1])


def _from_whole(x: Any) -> Any:
    """Pi times the way to the nearest whole number, where a sine loses no digits."""
    return (x - x.round()) * math.pi


def lgamma(x: Any) -> Any:
    """Stirling's series further out, and the reflection formula under zero."""
    y = torch.where((x := _float(x)) < 0, 1 - x, x)
    near = y < _SHIFT
    z, steps = torch.where(near, y + _SHIFT, y), math.prod(y.clamp(max=_SHIFT) + step for step in range(_SHIFT))
    series = _polynomial(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    result = (z - 0.5) * z.log() - z + 0.5 * math.log(2 * math.pi) + series - torch.where(near, steps, 1).log()
    return torch.where(x < 0, math.log(math.pi) - _from_whole(x).sin().abs().log() - result, result)


def digamma(x: Any) -> Any:
    y = torch.where((x := _float(x)) < 0, 1 - x, x)
    z = y + _SHIFT
    series = _polynomial(1 / (z * z), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    result = z.log() - 0.5 / z - series - sum(1 / (y + step) for step in range(_SHIFT))
    return torch.where(x < 0, result - math.pi / _from_whole(x).tan(), result)


def polygamma(n: int, x: Any) -> Any:
    if n != 1:
        return NotImplemented if n else digamma(x)
    y = torch.where((x := _float(x)) < 0, 1 - x, x)
    z = y + _SHIFT
    result = (_polynomial(1 / (z * z), [1, *_BERNOULLI]) + 0.5 / z) / z + sum((y + at) ** -2 for at in range(_SHIFT))
    return torch.where(x < 0, (math.pi / _from_whole(x).sin()) ** 2 - result, result)


def mvlgamma(x: Any, p: int) -> Any:
    return lgamma(x.unsqueeze(-1) - torch.arange(p) / 2).sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


def _bessel(order: int, scaled: bool, x: Any) -> Any:
    """The modified function of the first kind: its power series, and further out its asymptotic one."""
    size = (x := _float(x)).abs()
    near, far = size.clamp(max=_FAR), size.clamp(min=_FAR)
    series = _polynomial(near * near / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(20)])
    terms = [math.prod(((2 * j - 1) ** 2 - 4 * order) / (8 * j) for j in range(1, k + 1)) for k in range(8)]
    outer = _polynomial(1 / far, terms) / (2 * math.pi * far).sqrt()
    inner = series * near / 2 if order else series
    result = torch.where(size < _FAR, inner * (-near).exp(), outer)
    result = result if scaled else result * size.exp()
    return result * x.sign() if order else result


def _scaled_tail(x: Any) -> Any:
    """exp(x^2) erfc(x) for x from 0 on: directly at first, and then by its continued fraction."""
    near, far = x.clamp(max=1.5), x.clamp(min=1.5)
    fraction = functools.reduce(lambda rest, k: far + k / 2 / rest, range(24, 0, -1), far)
    return torch.where(x < 1.5, (1 - near.erf()) * (near * near).exp(), 1 / (math.sqrt(math.pi) * fraction))


def erfcx(x: Any) -> Any:
    tail = _scaled_tail((x := _float(x)).abs())
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


def log_ndtr(x: Any) -> Any:
    lower = (_scaled_tail((x := _float(x)).abs() * 0.5**0.5) / 2).log() - x * x / 2
    upper = torch.where((rest := lower.exp()) < 0.02, _polynomial(rest, [0, -1, -1 / 2, -1 / 3]), (1 - rest).log())
    return torch.where(x < 0, lower, upper)


def _from_tail(tail: Any) -> Any:
    """The y from 0 on whose erfc is `tail`, by Newton's steps on its logarithm, which is concave."""
    wanted = tail.clamp(min=1e-37).log()
    y = (-wanted).clamp(min=0).sqrt()
    for _ in range(4):
        scaled = _scaled_tail(y)
        y = (y + (scaled.log() - y * y - wanted) * scaled * (math.sqrt(math.pi) / 2)).clamp(min=0)
    return torch.where(tail > 0, y, torch.where(tail == 0, torch.inf, torch.nan))


def erfinv(x: Any) -> Any:
    size = (x := _float(x)).abs()
    small = x * (math.sqrt(math.pi) / 2) * _polynomial(x * x * math.pi, [1, 1 / 12, 7 / 480])
    return torch.where(size < 0.1, small, _from_tail(1 - size) * x.sign())


def ndtri(p: Any) -> Any:
    return _from_tail(2 * torch.minimum(p := _float(p), 1 - p)) * (p - 0.5).sign() * 2**0.5


def atan2(y: Any, x: Any) -> Any:
    """The exporter's gives -pi on the negative axis, and OpenVINO gets its test for NaN wrong."""
    return complex_numbers.angle(Pair(*torch.broadcast_tensors(_float(x), _float(y))))


def copysign(x: Any, sign: Any) -> Any:
    sign = _float(sign, x)
    return torch.where((sign < 0) | (1 / sign < 0), -_float(x).abs(), _float(x).abs())


def hypot(a: Any, b: Any) -> Any:
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    return large * (1 + (small / large.clamp(min=1e-37)).square()).sqrt()


def _ignoring_nan(choose: Any, a: Any, b: Any) -> Any:
    if not torch.result_type(a, b).is_floating_point:
        return choose(a, b)
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, choose(a, b)))


TABLE: dict[str, Any] = {one.__name__: one for one in (lgamma, digamma, polygamma, mvlgamma, erfinv, copysign, hypot)}
TABLE |= {f"special_{one.__name__}": one for one in (digamma, polygamma, erfinv, erfcx, log_ndtr, ndtri)}
TABLE |= {"special_gammaln": lgamma, "special_psi": digamma, "special_multigammaln": mvlgamma}
TABLE |= {"atan2": atan2, "arctan2": atan2, "i0": functools.partial(_bessel, 0, False)}
TABLE |= {f"f{name[:3]}": functools.partial(_ignoring_nan, getattr(torch, name)) for name in ("maximum", "minimum")}
for _order in (0, 1):
    TABLE |= {f"special_i{_order}{end}": functools.partial(_bessel, _order, bool(end)) for end in ("", "e")}
    TABLE[f"special_modified_bessel_i{_order}"] = TABLE[f"special_i{_order}"]
