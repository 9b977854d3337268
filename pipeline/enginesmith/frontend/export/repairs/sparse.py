"""Sparse matrices, which ONNX lacks. A product with one is a gather and a scatter, so none is ever made dense."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.export.repairs.session import Session

_MOST_DENSE = 1 << 26  # values, for an operator that has no sparse form here
_PRODUCTS = {"mm", "spmm", "matmul", "_sparse_mm", "__matmul__"}


class Sparse(torch.nn.Module):
    """A module, so that the exporter finds its tensors."""

    is_sparse, layout = True, torch.sparse_coo
    at: Any
    entries: Any

    def __init__(self, at: Any, entries: Any, shape: Any) -> None:
        super().__init__()
        self.register_buffer("at", at)
        self.register_buffer("entries", entries)
        self.shape, self.ndim, self.dtype, self.device = tuple(shape), len(shape), entries.dtype, entries.device

    def __getattr__(self, name: str) -> Any:
        if name in ("at", "entries") or name.startswith("_") or not hasattr(torch.Tensor, name):
            return super().__getattr__(name)
        return self.t() if name in ("T", "mT") else getattr(self.to_dense(), name)

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def t(self) -> Sparse:
        return Sparse(self.at.flip(0), self.entries, self.shape[::-1])

    def to(self, *args: Any, **kwargs: Any) -> Sparse:
        return Sparse(self.at, self.entries.to(*args, **kwargs), self.shape)

    def coalesce(self) -> Sparse:
        return self

    def indices(self) -> Any:
        return self.at

    def values(self) -> Any:
        return self.entries

    _indices, _values = indices, values

    def to_dense(self) -> Any:
        if all(isinstance(size, int) for size in self.shape) and torch.Size(self.shape).numel() > _MOST_DENSE:
            raise EnginesmithError(
                f"this needs a sparse tensor of {list(self.shape)} as a dense one, which is over the limit of "
                f"{_MOST_DENSE:,} values; only products stay sparse"
            )
        return self.entries.new_zeros(self.shape).index_put(tuple(self.at), self.entries, accumulate=True)

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Sparse) or self.ndim != 2 or self.entries.ndim != 1:
            return self.to_dense() @ (other.to_dense() if isinstance(other, Sparse) else other)
        rows = other.movedim(-2, 0) if other.ndim > 1 else other
        spread = [-1, *[1] * (rows.ndim - 1)]
        terms = rows.index_select(0, self.at[1]) * self.entries.reshape(spread)
        places = self.at[0].reshape(spread).expand(terms.shape)
        total = terms.new_zeros(self.shape[0], *rows.shape[1:]).scatter_add(0, places, terms)
        return total.movedim(0, -2) if other.ndim > 1 else total

    mm = matmul = __matmul__

    def sum(self, dim: Any = None) -> Any:
        """A dense tensor."""
        summed = range(self.ndim) if dim is None else [axis % self.ndim for axis in tree_leaves(dim)]
        kept = [axis for axis in range(self.ndim) if axis not in summed]
        return (
            Sparse(self.at[kept], self.entries, [self.shape[a] for a in kept]).to_dense()
            if kept
            else self.entries.sum()
        )

    def __mul__(self, other: Any) -> Any:
        is_number = not isinstance(other, torch.Tensor | Sparse)
        return Sparse(self.at, self.entries * other, self.shape) if is_number else self.to_dense() * other

    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _PRODUCTS and len(args) == 2:
            left, right = args
            if isinstance(left, Sparse):
                return left @ right
            if right.ndim == 2:
                return right.t() @ left if left.ndim == 1 else (right.t() @ left.mT).mT
        if func is torch._sparse_sum:
            return args[0].sum(*args[1:])
        args, kwargs = tree_map_only(Sparse, Sparse.to_dense, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextlib.contextmanager
def stand_ins(model: torch.nn.Module) -> Iterator[None]:
    """For the time of an export, which would otherwise take the model's sparse tensors as inputs of its graph."""
    with contextlib.ExitStack() as undo:
        for module in list(model.modules()):
            for holder in (module._parameters, module._buffers, vars(module)):
                for name, old in list(holder.items()):
                    if torch.is_tensor(old) and old.layout != torch.strided and not old.is_nested:
                        coo = old.detach().to_sparse_coo().coalesce()
                        module._modules[name] = Sparse(coo.indices().clone(), coo.values().clone(), coo.shape)
                        undo.callback(holder.__setitem__, name, holder.pop(name))
                        undo.callback(module._modules.pop, name)
        yield


def repair(session: Session) -> None:
    def made(_: Any, indices: Any, values: Any, size: Any = None, **__: Any) -> Sparse:
        session.note("sparse tensor", "kept as its indices and values")
        if size is None:
            raise EnginesmithError("a sparse tensor needs its `size` to be exported")
        return Sparse(torch.as_tensor(indices), torch.as_tensor(values), size)

    def product(_: Any, left: Any, right: Any) -> Any:
        return left @ right

    session.on_torch([torch.sparse_coo_tensor], made)
    session.on_torch([torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr], lambda _, tensor, *__: tensor)
    session.on_torch([torch.sparse.mm, torch.spmm], product)
