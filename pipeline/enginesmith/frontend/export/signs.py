"""Refuses a model that depends on the sign of an eigenvector or a singular vector, which each library picks itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from enginesmith.core import usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.export.lowerings.spectra import LARGEST

# For each function, its results that hold vectors, with the axis that counts them.
VECTORS = {torch.linalg.svd: {0: -1, 2: -2}, torch.svd: {0: -1, 2: -1}, torch.linalg.eigh: {1: -1}}
VECTORS[torch.Tensor.svd] = VECTORS[torch.svd]
_MOST_CALLS = 8  # that are told apart


class _Flipping(TorchFunctionMode):
    def __init__(self, call: int, vector: int) -> None:
        super().__init__()
        self._call, self._vector, self._calls = call, vector, 0
        self.place: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in VECTORS:
            for index, axis in VECTORS[func].items() if self._calls % _MOST_CALLS == self._call else ():
                if result[index].ndim > 1 and self._vector < result[index].shape[axis]:
                    result[index].detach().select(axis, self._vector).neg_()
                    self.place = f"{usercode.current_line()}: {func.__name__.removeprefix('linalg_')}"
            self._calls += 1
        return result


def check(differs: Callable[[], bool]) -> None:
    """`differs` calls the model, and says whether the result has changed."""
    for call in range(_MOST_CALLS):
        for vector in range(LARGEST + 1):
            with _Flipping(call, vector) as flipping:
                moved = differs()
            if flipping.place is None and not vector:
                return
            if flipping.place is None:
                break
            if moved:
                raise EnginesmithError(
                    f"{flipping.place} may give each vector with either sign, and the model's result depends on that "
                    "choice, so no engine can reproduce it. Fix the sign in the model, for example by multiplying "
                    "each vector by the sign of its largest entry"
                )
