"""Operators that only move values, where the exporter fails or leaves the result's rank open."""

from __future__ import annotations

import functools
from typing import Any

import torch

from enginesmith.frontend.export.lowerings.splicing import same


def roll(x: Any, shifts: Any, dims: Any = ()) -> Any:
    if not dims:
        return x.flatten().index_select(0, _rolled(x.numel(), shifts[0])).reshape(x.shape)
    if all(isinstance(shift, int) for shift in shifts):
        return NotImplemented
    for shift, axis in zip(shifts, dims):
        x = x.index_select(axis, _rolled(x.shape[axis], shift))
    return x


def _rolled(size: Any, shift: Any) -> Any:
    return (torch.arange(size) - shift) % torch.full((), size)


def squeeze(x: Any, dim: Any = None) -> Any:
    """ONNX's, with no axes, has a rank that OpenVINO cannot tell. With axes, it fails where PyTorch's does nothing."""
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    ones = [axis for axis in axes if x.ndim and same(x.shape[axis], 1)]
    if isinstance(dim, int) and ones:
        return NotImplemented
    for axis in sorted((axis % x.ndim for axis in ones), reverse=True):
        x = x.squeeze(axis)
    return x if ones else x.clone()


def pad(x: Any, amounts: Any, mode: str = "constant", value: float | None = None) -> Any:
    """A negative amount may cut off the very edge that the other side repeats."""
    if mode != "replicate" or not any(isinstance(amount, int) and amount < 0 for amount in amounts):
        return NotImplemented
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), amounts[::2], amounts[1::2]):
        x = x.index_select(axis, (torch.arange(x.shape[axis] + before + after) - before).clamp(0, x.shape[axis] - 1))
    return x


def _at_least(rank: int, x: Any) -> Any:
    """The exporter makes an ONNX sequence of a list, which only ONNX Runtime has."""
    if not torch.is_tensor(x):
        return [_at_least(rank, one) for one in x]
    sizes = [1] * (min(rank, 2) - x.ndim) + list(x.shape)
    return x.reshape(sizes + [1] * (rank - len(sizes))).clone()


def einsum(equation: str, operands: Any, path: Any = None) -> Any:
    """ONNX wants every ellipsis to stand for as many axes and to be in the result. PyTorch broadcasts and sums."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    hidden = {at: x.ndim - len(term) + 3 for at, (term, x) in enumerate(zip(terms, operands)) if "..." in term}
    summed = any(hidden.values()) and "->" in equation and "..." not in equation.partition("->")[2]
    if len(set(hidden.values())) < 2 and not summed:
        return NotImplemented
    operands = list(operands)
    for at, count in hidden.items():
        for _ in range(max(hidden.values()) - count):
            operands[at] = operands[at].unsqueeze(terms[at].index("..."))
    if summed:
        return torch.einsum(equation.replace("->", "->..."), *operands).sum(list(range(max(hidden.values()))))
    return torch.einsum(equation, *operands)


TABLE: dict[str, Any] = {one.__name__: one for one in (roll, squeeze, pad, einsum)} | {"squeeze_copy": squeeze}
TABLE |= {f"atleast_{rank}d": functools.partial(_at_least, rank) for rank in (1, 2, 3)}
TABLE |= dict.fromkeys(("vstack", "row_stack"), lambda pieces: torch.cat(_at_least(2, pieces)))
TABLE["dstack"] = lambda pieces: torch.cat(_at_least(3, pieces), 2)
TABLE["hstack"] = lambda pieces: torch.cat(_at_least(1, pieces), int(pieces[0].ndim > 1))
TABLE["column_stack"] = lambda pieces: torch.cat([x if x.ndim > 1 else x.reshape(-1, 1) for x in pieces], 1)
