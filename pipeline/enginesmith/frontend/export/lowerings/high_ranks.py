"""Tensors of more than 8 axes, which TensorRT cannot hold. Each operator works on a view that merges axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from enginesmith.frontend.export.lowerings.splicing import operator_name, same

MOST_AXES = 8
_VIEWS = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_VIEWS |= {"contiguous", "clone", "alias", "detach"}
_REDUCTIONS = {"sum", "mean", "amax", "amin"}


@dataclass
class Flat:
    """A tensor's values in order, and its shape."""

    values: Any
    shape: list[Any]


pytree.register_pytree_node(Flat, lambda flat: ([flat.values, flat.shape], None), lambda parts, _: Flat(*parts))


def is_high(node: Any) -> bool:
    return any(torch.is_tensor(x) and x.ndim > MOST_AXES for x in pytree.tree_leaves(node.meta.get("val")))


def _flat(x: Any) -> Flat:
    return x if isinstance(x, Flat) else Flat(x, list(x.shape))


def _shaped(values: Any, shape: Sequence[Any]) -> Any:
    return Flat(values, list(shape)) if len(shape) > MOST_AXES else values.reshape(shape)


def _around(x: Flat, axis: int) -> Any:
    return x.values.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def _permuted(x: Flat, order: Sequence[int]) -> Any:
    """Each step puts three more axes in their places, so that it sees at most 8 groups."""
    order = [axis % len(x.shape) for axis in order]
    values, now = x.values, [axis for axis in range(len(order)) if not same(x.shape[axis], 1)]
    wanted = [axis for axis in order if axis in now]
    for placed in range(3, len(wanted) + 3, 3):
        if len(_runs(now, then := wanted)) > MOST_AXES:
            then = wanted[:placed] + [axis for axis in now if axis not in wanted[:placed]]
        if then != now:
            runs = _runs(now, then)
            values = values.reshape([math.prod(x.shape[axis] for axis in run) for run in runs])
            values, now = values.permute([runs.index(run) for run in _runs(then, now)]), then
    return _shaped(values, [x.shape[axis] for axis in order])


def _runs(axes: list[int], other: list[int]) -> list[list[int]]:
    """The stretches of `axes` that stay together in `other`."""
    by_shift = itertools.groupby(enumerate(axes), lambda pair: other.index(pair[1]) - pair[0])
    return [[axis for _, axis in run] for _, run in by_shift]


def _swapped(x: Flat, a: int, b: int) -> Any:
    order = list(range(len(x.shape)))
    order[a], order[b] = order[b], order[a]
    return _permuted(x, order)


def _expanded(x: Flat, sizes: Sequence[Any], implicit: bool = False) -> Any:
    x = Flat(x.values, [1] * (len(sizes) - len(x.shape)) + x.shape)
    for axis, size in enumerate(sizes):
        if not same(size, -1) and not same(size, x.shape[axis]):
            x = Flat(_around(x, axis).expand(-1, size, -1), [*x.shape[:axis], size, *x.shape[axis + 1 :]])
    return _shaped(x.values, x.shape)


def _along(function: Callable[..., Any], x: Flat, axis: int, keeps: bool) -> Any:
    """`function` works on the middle one of three axes, and keeps it."""
    axis %= len(x.shape)
    result = function(_around(x, axis))
    return _shaped(result, [*x.shape[:axis], *([result.shape[1]] if keeps else []), *x.shape[axis + 1 :]])


def _joined(pieces: Sequence[Any], dim: int = 0) -> Any:
    first = _flat(pieces[0])
    joined = torch.cat([_around(_flat(piece), dim % len(first.shape)) for piece in pieces], 1)
    return _along(lambda _: joined, first, dim, True)


def _resolved(x: Flat, name: str, *args: Any) -> list[Any]:
    """The shape that a view gives, found on a tensor of the old shape that nothing then reads."""
    if name in ("contiguous", "clone", "alias", "detach"):
        return x.shape
    if name.endswith("_as"):
        return _flat(args[0]).shape
    return list(getattr(x.values.reshape(x.shape), "reshape" if "view" in name else name)(*args).shape)


_MOVES: dict[str, Any] = {
    "permute": _permuted,
    "transpose": _swapped,
    "expand": _expanded,
    "select": lambda x, dim, index: _along(lambda y: y.select(1, index).unsqueeze(1), x, dim, False),
    "slice": lambda x, dim=0, *ends: _along(lambda y: torch.ops.aten.slice(y, 1, *ends), x, dim, True),
    "sym_size": lambda x, dim: x.shape[dim],
}


def handler(node: Any) -> Callable[..., Any]:
    """Where an operator is not covered it gets its tensors whole, which only TensorRT refuses."""
    name = operator_name(node)

    def reduced(x: Any, dim: Any, keepdim: bool = False) -> Any:
        for axis in sorted((axis % len(x.shape) for axis in dim), reverse=True):
            x = _along(lambda y: getattr(y, name)(1, keepdim=True), _flat(x), axis, keepdim)
        return x

    def each(*args: Any, **kwargs: Any) -> Any:
        given = [_flat(one) for one in args if isinstance(one, Flat) or (torch.is_tensor(one) and one.ndim)]
        shape = list(torch.broadcast_shapes(*(one.shape for one in given)))

        def row(one: Any) -> Any:
            spread = isinstance(one, Flat) or (torch.is_tensor(one) and one.ndim)
            return _flat(_expanded(_flat(one), shape)).values.reshape(-1) if spread else one

        return _shaped(node.target(*map(row, args), **kwargs), shape)

    def call(*args: Any, **kwargs: Any) -> Any:
        if name == "cat":
            return _joined(*args, **kwargs)
        if name in _VIEWS:
            return _shaped(_flat(args[0]).values, _resolved(_flat(args[0]), name, *args[1:]))
        if name in _MOVES:
            return _MOVES[name](_flat(args[0]), *args[1:])
        if name in _REDUCTIONS and len(args) > 1 and args[1] and not kwargs:
            return reduced(*args)
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) and not name.endswith("_"):
            return each(*args, **kwargs)
        args, kwargs = pytree.tree_map(whole, (args, kwargs), is_leaf=lambda x: isinstance(x, Flat))
        return node.target(*args, **kwargs)

    return call


def whole(x: Any) -> Any:
    return x.values.reshape(x.shape) if isinstance(x, Flat) else x
