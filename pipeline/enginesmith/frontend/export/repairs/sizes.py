"""Calls that turn a dynamic size into the example's number."""

from __future__ import annotations

import inspect
import math
from typing import Any

import numpy as np
import torch

from enginesmith.frontend.export.repairs.session import Session, is_symbolic

_SYMBOLIC = {
    int: torch.sym_int,
    float: torch.sym_float,
    math.sqrt: lambda x: torch.sym_float(x) ** 0.5,
    np.sqrt: lambda x: torch.sym_float(x) ** 0.5,
    np.ceil: lambda x: torch.sym_float(math.ceil(x)),
    np.floor: lambda x: torch.sym_float(math.floor(x)),
    math.log: lambda x: torch.scalar_tensor(x).log(),
    math.log2: lambda x: torch.scalar_tensor(x).log2(),
}


def repair(session: Session) -> None:
    def kept(name: str) -> None:
        session.note("dynamic size", f"{name}() was kept from freezing a size")

    def convert(function: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and function in (int, float) and torch.is_tensor(args[0]):
            args = (args[0].item(),)
            if torch.is_tensor(args[0]):  # `branches` keeps a float that depends on the data as a tensor
                return args[0] if function is float else args[0].long().item()
        if len(args) != 1 or not is_symbolic(*args):
            return function(*args, **kwargs)
        kept(function.__name__)
        return _SYMBOLIC[function](args[0])

    def length(function: Any, value: Any) -> Any:
        if not (torch.is_tensor(value) and value.ndim and is_symbolic(value.shape[0])):
            return function(value)
        kept("len")
        return value.shape[0]

    def product(function: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(values, tuple | list) and is_symbolic(*values)):
            return function(values, *args, **kwargs)
        kept("prod")
        return math.prod(values)

    def numel(function: Any) -> Any:
        return product(math.prod, tuple(function.__self__))

    def instance(function: Any, value: Any, kinds: Any) -> bool:
        return bool(function(value, kinds) or (isinstance(value, torch.SymInt) and function(0, kinds)))

    def chunk(function: Any, input: Any, chunks: int, dim: int = 0) -> Any:
        total = input.shape[dim]
        if not is_symbolic(total):
            return function(input, chunks, dim)
        kept("chunk")
        return _pieces(input, (total + chunks - 1) // chunks, dim)

    def split(function: Any, tensor: Any, split_size_or_sections: Any = None, dim: int = 0, **named: Any) -> Any:
        size = named.get("split_size", split_size_or_sections)
        if not is_symbolic(size):
            return function(tensor, size, dim)
        kept("split")
        return _pieces(tensor, size, dim)

    def linspace(function: Any, start: Any, end: Any, steps: Any, **options: Any) -> Any:
        if not is_symbolic(start, end, steps):
            return function(start, end, steps, **options)
        kept("linspace")
        share = torch.arange(steps, dtype=torch.float32) / torch.scalar_tensor(steps - 1).clamp(min=1)
        return (start + share * (end - start)).to(options.get("dtype") or torch.float32)

    session.on_call(list(_SYMBOLIC), convert)
    session.on_call([len], length)
    session.on_call([np.prod], product)
    session.on_call([isinstance], instance)
    session.on_call(
        lambda f: inspect.isbuiltin(f) and isinstance(f.__self__, torch.Size) and f.__name__ == "numel", numel
    )
    session.on_torch([torch.chunk, torch.Tensor.chunk], chunk)
    session.on_torch([torch.split, torch.Tensor.split], split)
    session.on_torch([torch.linspace], linspace)


def _pieces(tensor: Any, size: Any, dim: int) -> tuple[Any, ...]:
    """The comparisons here become guards, so a size with another number of pieces is still found out."""
    pieces, start, total = [], 0, tensor.shape[dim]
    while start + size < total:
        pieces.append(tensor.narrow(dim, start, size))
        start = start + size
    return (*pieces, tensor.narrow(dim, start, total - start))
