"""Interpolation where ONNX's Resize means something else than PyTorch, often at only a few sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from enginesmith.frontend.export.lowerings.splicing import same

_SMALL = 128  # rows plus columns, up to which PyTorch takes its other kernel for nearest neighbours


def _axes(x: Any, sizes: Any, factors: Any) -> list[tuple[int, Any, Any, float | None]]:
    """Each axis with its old size, its new size and its factor, if one was given."""
    sizes = sizes or [torch.sym_int(old * factor) for old, factor in zip(x.shape[2:], factors)]
    return list(zip(range(2, x.ndim), x.shape[2:], sizes, factors or [None] * len(sizes)))


def _number(size: Any) -> Any:
    return torch.scalar_tensor(size, dtype=torch.float32)


def _step(old: Any, new: Any, factor: float | None) -> Any:
    """The last bit decides which pixel is nearest, and a runtime's division may miss it. A sum does not."""
    if factor:
        return _number(1 / factor)
    old, new = _number(old), _number(new)
    coarse = (old / new * 4096).floor() / 4096
    return coarse + (old - coarse * new) / new


def _is_whole(old: Any, new: Any, factor: float | None) -> bool:
    """Whether the ratio leaves rounding no say in which pixel is nearest."""
    if factor:
        return factor in range(1, 33) or math.log2(factor).is_integer()
    return same(old, 1) or any(same(new, old * times) or same(new * times, old) for times in (1, 2, 4, 8, 16, 32))


def nearest(x: Any, sizes: Any, factors: Any = None, centred: bool = False) -> Any:
    axes = _axes(x, sizes, factors)
    if not centred and all(_is_whole(*axis[1:]) for axis in axes):
        return NotImplemented
    for axis, old, new, factor in reversed(axes):
        step = _step(old, new, factor)
        if factor and not centred and x.ndim == 4:
            small = _number(axes[0][2] + axes[1][2]) <= _SMALL
            whole = (_number(new) == _number(old)) | (_number(new) == _number(2 * old))
            step = torch.where(small & whole, _step(old, new, None), step)
        at = ((2 * torch.arange(new) + int(centred)).float() * (step / 2)).floor()
        x = x.index_select(axis, torch.minimum(at, _number(old - 1)).long())
    return x


def _triangle(distance: Any, antialias: bool) -> Any:
    return (1 - distance).relu()


def _cubic(distance: Any, antialias: bool) -> Any:
    a = -0.5 if antialias else -0.75
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return torch.where(distance < 1, near, (((distance - 5) * distance + 8) * distance - 4) * a * (distance < 2))


def _is_plain(old: Any, new: Any, factor: float | None, antialias: bool) -> bool:
    """The exporter drops an antialiased factor, a runtime rounds it, and PyTorch ignores one that changes no size."""
    if not factor or factor.is_integer():
        return True
    if antialias:
        return isinstance(old, int) and old * factor == new
    return (factor * 256).is_integer() and (factor < 1 or statically_known_true(old >= math.ceil(1 / (factor - 1))))


def smooth(kernel: Any, antialias: bool, x: Any, sizes: Any, aligned: bool, factors: Any = None) -> Any:
    """One matrix product for each axis."""
    axes = _axes(x, sizes, factors)
    if not (antialias and aligned) and all(_is_plain(*axis[1:], antialias) for axis in axes):
        return NotImplemented
    for axis, old, new, factor in axes:
        step = _step(old, new, factor)
        if aligned:
            step = torch.where(_number(new) > 1, _number(old - 1) / _number(new - 1).clamp(min=1), 0)
        if antialias or kernel is _triangle:
            step = torch.where(_number(new) == _number(old), 1, step)
        index, pixels = torch.arange(new, dtype=torch.float32), torch.arange(old, dtype=torch.float32)[:, None]
        centres = index * step if aligned and not antialias else (index + 0.5) * step - 0.5
        if antialias:
            weights = kernel((pixels - centres).abs() / step.clamp(min=1), True)
            weights = weights / weights.sum(0)
        else:  # taps beyond an edge read the edge
            taps = centres.floor() + torch.arange(-1, 3)[:, None, None]
            hits = torch.minimum(taps.relu(), _number(old - 1)) == pixels
            weights = (kernel((taps - centres).abs(), False) * hits).sum(0)
        x = (x.transpose(axis, -1) @ weights.to(x.dtype)).transpose(axis, -1)
    return x


def _as_interpolate_calls(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """The other overload of each operator takes one factor for each axis, and is left to the exporter."""

    def lower(*args: Any) -> Any:
        listed = len(args) == count and isinstance(args[-1], list | tuple | None) and args[0].is_floating_point()
        fixed = listed and all(isinstance(factor, float) for factor in args[-1] or ())
        return function(*args) if fixed else NotImplemented

    return lower


_SMOOTH = {
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), (_triangle, False)),
    "upsample_bicubic2d": (_cubic, False),
    "_upsample_bilinear2d_aa": (_triangle, True),
    "_upsample_bicubic2d_aa": (_cubic, True),
}
TABLE = {name: _as_interpolate_calls(functools.partial(smooth, *kind), 4) for name, kind in _SMOOTH.items()}
_nearest_exact = functools.partial(nearest, centred=True)
TABLE |= {f"upsample_nearest{rank}d": _as_interpolate_calls(nearest, 3) for rank in (1, 2, 3)}
TABLE |= {f"_upsample_nearest_exact{rank}d": _as_interpolate_calls(_nearest_exact, 3) for rank in (1, 2, 3)}
