"""torch.fft and the short-time transform. Each FFT becomes ONNX's plainest DFT: complex, two-sided, on one axis."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from enginesmith.frontend.export.lowerings.complex_numbers import pair
from enginesmith.frontend.export.lowerings.splicing import Pair, same


def _resized(z: Pair, axis: int, size: Any) -> Pair:
    have = z.real.shape[axis]
    if size is None or same(size, -1) or same(size, have):
        return z
    after = [0, 0] * (z.real.ndim - 1 - axis % z.real.ndim)
    return z.map(lambda x: functional.pad(x, [*after, 0, torch.sym_max(size - have, 0)]).narrow(axis, 0, size))


def _transform(z: Pair, axis: int, inverse: bool, norm: str | None) -> Pair:
    z = Pair(z.imag, z.real) if inverse else z  # swapping the parts before and after gives the inverse
    signal = torch.stack([z.real.movedim(axis, -1), z.imag.movedim(axis, -1)], -1)
    size = signal.shape[-2]
    rows = signal.reshape(-1, size, 2)  # at rank 3 every opset takes the same axis by default
    spectrum = torch.onnx.ops.symbolic("DFT", [rows], dtype=rows.dtype, shape=rows.shape).reshape(signal.shape)
    if norm == "ortho" or inverse != (norm == "forward"):
        count = torch.scalar_tensor(size, dtype=rows.dtype)
        spectrum = spectrum / (count.sqrt() if norm == "ortho" else count)
    return Pair(*(spectrum[..., part].movedim(-1, axis) for part in ((1, 0) if inverse else (0, 1))))


def _mirrored(z: Pair, axis: int, size: Any) -> Pair:
    """The whole spectrum of a real signal from its first half."""
    z, at = _resized(z, axis, size // 2 + 1), torch.arange(size)
    z = z.map(lambda x: x.index_select(axis, torch.minimum(at, size - at)))
    sign = torch.where(2 * at > size, -1, 1).reshape(-1, *[1] * (z.real.ndim - 1 - axis % z.real.ndim))
    return Pair(z.real, z.imag * sign)


def _fft(kind: str, default_axes: Any) -> Any:
    def many(x: Any, s: Any = None, dim: Any = default_axes, norm: str | None = None) -> Any:
        z, inverse = pair(x), kind.startswith("i")
        axes = list(dim) if dim is not None else list(range(-len(s) if s else -z.real.ndim, 0))
        sizes = list(s or [None] * len(axes))
        for axis, size in zip(axes[:-1], sizes):
            z = _transform(_resized(z, axis, size), axis, inverse, norm)
        axis, size = axes[-1], sizes[-1]
        if kind == "irfft":
            size = 2 * (z.real.shape[axis] - 1) if size is None or same(size, -1) else size
            return _transform(_mirrored(z, axis, size), axis, True, norm).real
        z = _transform(_resized(z, axis, size), axis, inverse, norm)
        return z.map(lambda part: part.narrow(axis, 0, part.shape[axis] // 2 + 1)) if kind == "rfft" else z

    def one(x: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
        return many(x, [n], [dim], norm)

    return one if default_axes == -1 else many


def _hermitian(plain: Any, inverse: bool) -> Any:
    """The real transform in the other direction, of the conjugate."""

    def transform(x: Any, *args: Any, norm: str | None = None, **named: Any) -> Any:
        other = {"ortho": "ortho", "forward": "backward"}.get(str(args[2] if len(args) > 2 else norm), "forward")
        z = plain(x if inverse else Pair(pair(x).real, -pair(x).imag), *args[:2], norm=other, **named)
        return Pair(z.real, -z.imag) if inverse else z

    return transform


def _basis(n_fft: int, bins: int, win_length: int | None, window: Any, dtype: Any) -> tuple[Any, Any, Any]:
    """The cosines and negated sines of each bin under the window, and the window at full width."""
    width = win_length or n_fft
    window = torch.ones(width, dtype=dtype) if window is None else window
    window = functional.pad(window, [(n_fft - width) // 2, n_fft - width - (n_fft - width) // 2])
    angles = (torch.arange(bins)[:, None] * torch.arange(n_fft) % n_fft).to(dtype) * (2 * torch.pi / n_fft)
    return angles.cos() * window, -angles.sin() * window, window


def stft(
    x: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Pair:
    """A strided convolution. torch.stft has padded the signal by now."""
    bins = n_fft if onesided is False else n_fft // 2 + 1
    scale = n_fft**-0.5 if normalized else 1
    kernel = torch.cat(_basis(n_fft, bins, win_length, window, x.dtype)[:2])[:, None] * scale
    frames = functional.conv1d(x.unsqueeze(-2), kernel, stride=hop_length or n_fft // 4)
    return Pair(frames[..., :bins, :], frames[..., bins:, :])


def istft(
    z: Pair,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    bins, hop = z.real.shape[-2], hop_length or n_fft // 4
    cosines, sines, window = _basis(n_fft, bins, win_length, window, z.real.dtype)
    at = torch.arange(bins)[:, None]
    weight = torch.where((at > 0) & (2 * at < n_fft) & (bins < n_fft), 2.0, 1.0) * n_fft ** (-0.5 if normalized else -1)
    kernel = torch.cat([cosines * weight, sines * weight])[:, None]
    signal = functional.conv_transpose1d(torch.cat([z.real, z.imag], -2), kernel, stride=hop)
    overlap = functional.conv_transpose1d(torch.ones(1, 1, z.real.shape[-1]), window.square()[None, None], stride=hop)
    start = n_fft // 2 if center else 0
    signal = (signal / overlap[0].clamp(min=1e-11)).squeeze(-2)[..., start:]
    return _resized(pair(signal), -1, signal.shape[-1] - start if length is None else length).real


TABLE = {"stft": stft, "istft": istft}
for _kind in ("fft", "ifft", "rfft", "irfft"):
    TABLE |= {f"fft_{_kind}{suffix}": _fft(_kind, axes) for suffix, axes in (("", -1), ("2", (-2, -1)), ("n", None))}
for _end in ("", "2", "n"):
    TABLE[f"fft_hfft{_end}"] = _hermitian(TABLE[f"fft_irfft{_end}"], False)
    TABLE[f"fft_ihfft{_end}"] = _hermitian(TABLE[f"fft_rfft{_end}"], True)
