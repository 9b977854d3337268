"""Scatters, masked writes and shifts that the exporter lacks or gets wrong."""

from __future__ import annotations

import math
from typing import Any

import torch

from enginesmith.frontend.export.lowerings.ordering import searchsorted


def scatter_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    """ONNX has no mean, and always includes what was there."""
    if include_self and reduce != "mean":
        return NotImplemented
    source = _cropped(source, index)
    zeros = torch.zeros_like(x, dtype=torch.float32)
    counts = zeros.scatter_add(dim, index, torch.ones_like(index, dtype=torch.float32))
    start = x
    if not include_self:
        neutral: Any = int(reduce == "prod")
        if reduce in ("amax", "amin") and x.is_floating_point():
            neutral = torch.inf if reduce == "amin" else -torch.inf
        elif reduce in ("amax", "amin"):  # any of a cell's own updates, since OpenVINO's integers end at 32 bits
            neutral = x.scatter(dim, index, source)
        start = torch.where(counts > 0, neutral, x)
    result = start.scatter_reduce(dim, index, source, "sum" if reduce == "mean" else reduce)
    if reduce != "mean":
        return result
    counts = (counts + include_self).clamp(min=1).to(x.dtype)
    return result / counts if x.is_floating_point() else result // counts


def _cropped(source: Any, index: Any) -> Any:
    for axis, size in enumerate(index.shape):
        source = source.narrow(axis, 0, size)
    return source


def _along(index: Any, dim: int, source: Any) -> Any:
    return index.long().reshape(-1, *[1] * (source.ndim - 1 - dim % source.ndim)).expand(source.shape)


def index_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    index = _along(index, dim, source)
    result = scatter_reduce(x, dim, index, source, reduce, include_self)
    return x.scatter_reduce(dim, index, source, reduce) if result is NotImplemented else result


def index_put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    """One value for all that a mask selects needs no positions, whose number would depend on the data."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        axis, mask = given[0]
        trailing = x.ndim - axis - mask.ndim
        if values.ndim <= trailing or all(isinstance(size, int) and size == 1 for size in values.shape):
            values = values.to(x.dtype).reshape(values.shape[max(values.ndim - trailing, 0) :])
            return torch.where(mask.reshape(*mask.shape, *[1] * trailing), x + values if accumulate else values, x)
        if not axis and values.ndim == trailing + 1:  # the exporter's own form scatters element by element
            count = values.shape[0]
            positions = torch.onnx.ops.symbolic("NonZero", [mask], dtype=torch.int64, shape=[mask.ndim, count]).t()
            operands = [x, positions, values.to(x.dtype).expand(count, *x.shape[mask.ndim :])]
            reduction = {"reduction": "add" if accumulate else "none"}
            return torch.onnx.ops.symbolic("ScatterND", operands, reduction, dtype=x.dtype, shape=x.shape)
    if values.dtype == x.dtype:
        return NotImplemented
    return torch.ops.aten.index_put(x, indices, values.to(x.dtype), accumulate)


def masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    (x, mask), source = torch.broadcast_tensors(x, mask), source.flatten()
    rank = (mask.flatten().long().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, torch.cat([source, source.new_zeros(1)]).index_select(0, rank).reshape(x.shape), x)


def diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """The exporter masks with an identity matrix, which TensorRT cannot make in a dynamic size."""
    if isinstance(x.shape[dim1], int) and isinstance(x.shape[dim2], int):
        return NotImplemented
    planes = x.movedim((dim1, dim2), (-2, -1))
    (rows, columns), down, right = planes.shape[-2:], max(-offset, 0), max(offset, 0)
    at = torch.arange(torch.sym_max(torch.sym_min(rows - down, columns - right), 0))
    return planes.flatten(-2).index_select(-1, (at + down) * columns + at + right)


def diagonal_scatter(x: Any, source: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    planes = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = torch.arange(planes.shape[-2])[:, None], torch.arange(planes.shape[-1])
    along = torch.minimum(rows, columns).clamp(max=source.shape[-1]).flatten()
    spread = torch.cat([source, source.new_zeros(*source.shape[:-1], 1)], -1).index_select(-1, along)
    return torch.where(columns - rows == offset, spread.reshape(planes.shape), planes).movedim((-2, -1), (dim1, dim2))


def scatter(x: Any, dim: int, index: Any, source: Any, reduce: str | None = None) -> Any:
    if reduce is None:
        return NotImplemented
    source = _cropped(source, index) if torch.is_tensor(source) else torch.full(index.shape, source, dtype=x.dtype)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


def put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    write = torch.scatter_add if accumulate else torch.scatter
    return write(x.flatten(), 0, index.flatten() % torch.full((), x.numel()), source.flatten()).reshape(x.shape)


def isin(elements: Any, tests: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    """Its scratch memory is the two sizes multiplied, and PyTorch's too for a short list."""
    elements, tests = (one if torch.is_tensor(one) else torch.full((), one) for one in (elements, tests))
    found = (elements.unsqueeze(-1) == tests.flatten()).any(-1)
    return ~found if invert else found


def nonzero_static(x: Any, size: int, fill_value: int = -1) -> Any:
    counted = (x != 0).flatten().long().cumsum(0)
    at = searchsorted(counted, torch.arange(1, size + 1))
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    places = torch.stack([at // stride % length for stride, length in zip(strides, x.shape)], 1)
    return torch.where((at < x.numel())[:, None], places, fill_value)


def histc(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    x = x.flatten()
    low, high = (x.min(), x.max()) if min == max else (min, max)
    cell = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, cell, ((x >= low) & (x <= high)).to(x.dtype))


def _power_of_two(exponent: Any) -> Any:
    if not torch.is_tensor(exponent):
        return 2**exponent
    power = torch.ones_like(exponent)
    for bit in range(exponent.dtype.itemsize.bit_length() + 2):  # in integers: a float power is not exact
        power = torch.where(exponent // 2**bit % 2 == 1, power * 2 ** (2**bit), power)
    return power


def _shift_left(x: Any, by: Any) -> Any:
    return x * _power_of_two(by)


def _shift_right(x: Any, by: Any) -> Any:
    """ONNX shifts only unsigned integers, and the exporter makes even those signed."""
    return x // _power_of_two(by)


_BY_THEIR_NAMES = (scatter_reduce, index_reduce, index_put, masked_scatter, diagonal, histc)
_BY_THEIR_NAMES += (diagonal_scatter, scatter, put, isin, nonzero_static)  # type: ignore[assignment]
TABLE: dict[str, Any] = {function.__name__: function for function in _BY_THEIR_NAMES}
TABLE |= dict.fromkeys(("__lshift__", "bitwise_left_shift"), _shift_left)
TABLE |= dict.fromkeys(("__rshift__", "bitwise_right_shift"), _shift_right)
