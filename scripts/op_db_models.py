"""A small model for each operator of PyTorch's own database, which calls it on a few of the database's samples.

Each float tensor of a sample is multiplied by the model's one input. So nothing can be folded away, and a matrix that
is symmetric or a row that is sorted stays so. Indices remain constants, unless the operator takes no floats.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES, _LOOKED_AT, _MOST_VALUES = 3, 120, 100_000
OPERATORS = {op.full_name: op for op in database.op_db}
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # so that a random operator shows as one


def _tensors(nested: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(nested) if torch.is_tensor(leaf)]


def dtype_of(name: str) -> Any:
    supported = OPERATORS[name].supported_dtypes("cpu")
    return next((dtype for dtype in (torch.float32, torch.int64, torch.bool) if dtype in supported), None)


def _called(name: str, sample: Any, factor: Any) -> list[Any]:
    def scaled(x: Any) -> Any:
        return x if x.dtype != factor.dtype else x & factor[0] if x.dtype == torch.bool else x * factor[0]

    args, kwargs = tree_map_only(torch.Tensor, scaled, sample)
    return _tensors(OPERATORS[name].op(*args, **kwargs))


def _usable(name: str) -> Iterator[Any]:
    """Samples that are dense and not empty, and whose results are tensors, finite and repeatable."""
    one = torch.ones(1, dtype=dtype_of(name))
    for given in itertools.islice(OPERATORS[name].sample_inputs("cpu", dtype_of(name)), _LOOKED_AT):
        sample = (given.input, *given.args), given.kwargs
        if not all(x.layout == torch.strided and 0 < x.numel() < _MOST_VALUES for x in _tensors(sample)):
            continue
        state = torch.get_rng_state()
        try:
            results = _called(name, sample, one)
            fine = all(x.layout == torch.strided and x.isfinite().all() for x in results)
        except Exception:
            continue
        if fine and any(x.numel() for x in results) and torch.equal(state, torch.get_rng_state()):
            yield tree_map_only(torch.Tensor, torch.Tensor.contiguous, sample)


@functools.cache
def samples(name: str) -> list[Any]:
    """Spread over those that the database has. There are none for an operator that no engine could be compared on."""
    if dtype_of(name) is None or "empty" in name or name.startswith(("jiterator", "resize")):  # unset memory, and CUDA
        return []
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        usable = list(_usable(name))
    usable = [sample for sample in usable if all(x.ndim for x in _tensors(sample)[:1])] or usable
    return [
        usable[at] for at in sorted({(len(usable) - 1) * step // (SAMPLES - 1) for step in range(SAMPLES)}) if usable
    ]


def _all(name: str, chosen: list[Any], factor: Any) -> list[Any]:
    return [result for sample in chosen for result in _called(name, sample, factor)]


class Model(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.call = functools.partial(_all, name, samples(name))

    def forward(self, factor: Any) -> list[Any]:
        results = self.call(factor)
        return [factor.clone(), *(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results)]
