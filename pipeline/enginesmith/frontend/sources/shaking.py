"""A model with its results moved by about what another order of summation would, to see how much that decides."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from enginesmith.measure.parts import ROUNDING

_NULL = 1e-5  # of the largest singular value


@contextlib.contextmanager
def shaken(model: torch.nn.Module) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)

    def near_one(like: Any) -> Any:
        return torch.empty_like(like).uniform_(1 - 2 * ROUNDING, 1 + 2 * ROUNDING, generator=generator)

    def shake(module: Any, args: Any, result: Any) -> Any:
        if torch.is_tensor(result) and result.dtype == torch.float32 and not result.is_nested:
            return result * near_one(result)
        return None

    def factorise(function: Any, matrix: Any, *args: Any, **kwargs: Any) -> Any:
        """Equal values leave the choice of vectors open, and a singular value of zero the sign of one of its two."""
        scale = matrix.abs().amax((-2, -1), keepdim=True).clamp(min=1e-12)
        result = function(matrix, *args, **kwargs)
        if len(result) == 3 and (null := result[1] < _NULL * result[1][..., :1]).any():
            result[0].detach()[..., : null.shape[-1]].mul_(torch.where(null.unsqueeze(-2), -1, 1))
            if not null[..., :-1].any():
                return result
        return function(matrix + scale * (near_one(matrix) - 1), *args, **kwargs)

    with contextlib.ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd):
                undo.callback(layer.register_forward_hook(shake).remove)
        for owner, name in ((torch.linalg, "svd"), (torch.linalg, "eigh"), (torch, "svd")):
            undo.enter_context(mock.patch.object(owner, name, functools.partial(factorise, getattr(owner, name))))
        yield
