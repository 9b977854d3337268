"""Follows the indices that `argmax` and `topk` choose, which are all under the length of their axis."""

from __future__ import annotations

from typing import Any

import torch

from enginesmith.frontend.export.repairs.session import Session

_AXIS_AT = {"argmax": 0, "argmin": 0, "max": 0, "min": 0, "topk": 1}  # among the arguments after the tensor
_KEEPING = ("flatten", "view", "reshape", "ravel", "squeeze", "unsqueeze", "contiguous", "cpu", "__getitem__")


def repair(session: Session) -> None:
    """`session.choices` has each such tensor's version, which a write changes, and its number of choices."""

    def chosen(function: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        result, name = function(input, *args, **kwargs), function.__name__
        axis = kwargs.get("dim", [*args[_AXIS_AT[name] :], -1 if name == "topk" else None][0])
        if isinstance(axis, int) and input.ndim and isinstance(input.shape[axis], int):
            indices = result if torch.is_tensor(result) else result[1]
            session.choices[indices] = indices._version, input.shape[axis]
        return result

    def kept(function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(tensor, *args, **kwargs)
        if (count := session.choices_of(tensor)) and result.dtype == tensor.dtype:
            session.choices[result] = result._version, count
        return result

    session.on_torch([getattr(home, name) for home in (torch, torch.Tensor) for name in _AXIS_AT], chosen)
    session.on_torch([getattr(torch.Tensor, name) for name in _KEEPING], kept)
