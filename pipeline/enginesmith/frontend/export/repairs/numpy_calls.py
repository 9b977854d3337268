"""NumPy in the middle of `forward`, traced through PyTorch's own implementation of NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch._numpy as traced
from torch.utils._pytree import tree_leaves, tree_map

from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.export.probe import TO_NUMPY
from enginesmith.frontend.export.repairs.session import Session


def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Any:
    tensor = array.tensor
    for axis, (before, after) in enumerate(np.broadcast_to(pad_width, (tensor.ndim, 2)).tolist()):
        if not before and not after:
            continue
        if mode == "constant":
            trailing = [0, 0] * (tensor.ndim - 1 - axis)
            tensor = torch.nn.functional.pad(tensor, [*trailing, before, after], value=constant_values)
            continue
        size = tensor.shape[axis]
        at = torch.arange(-before, size + after)
        folded = {"edge": at.clamp(0, size - 1), "wrap": at % size, "reflect": size - 1 - (size - 1 - at.abs()).abs()}
        tensor = tensor.index_select(axis, folded[mode])
    return traced.ndarray(tensor)


def repair(session: Session) -> None:
    if not any(escape.how in TO_NUMPY for escape in session.seen.escapes):
        return

    def leave(_: Any, tensor: Any, **__: Any) -> Any:
        session.note("numpy", "the NumPy calls after this were traced as torch operations")
        return traced.ndarray(tensor)

    def come_back(function: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(data, traced.ndarray):
            return function(data, *args, **kwargs)
        return data.tensor.to(kwargs.get("dtype") or data.tensor.dtype)

    def is_numpy(callee: Any) -> bool:
        return isinstance(callee, np.ufunc) or str(getattr(callee, "__module__", "")).partition(".")[0] == "numpy"

    def redirect(function: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(leaf, traced.ndarray) for leaf in tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        home = getattr(traced, str(getattr(function, "__module__", "")).partition(".")[2].partition(".")[0], traced)
        twin = _pad if function is np.pad else getattr(home, function.__name__, None)
        if twin is None:
            raise EnginesmithError(f"numpy.{function.__name__} has no counterpart in PyTorch")
        args, kwargs = tree_map(lambda x: np.dtype(x).name if isinstance(x, type | np.dtype) else x, (args, kwargs))
        return twin(*args, **kwargs)

    def astype(method: Any, dtype: Any, **_: Any) -> Any:
        return method(np.dtype(dtype).name)

    def refuse(*_: Any, **__: Any) -> None:
        raise TypeError("a library outside PyTorch and NumPy asks for this array's values")

    session.on_torch([torch.Tensor.numpy], leave)
    session.on_call([torch.from_numpy, torch.as_tensor, torch.tensor], come_back)
    session.on_call(is_numpy, redirect)
    session.on_call(lambda callee: getattr(callee, "__func__", None) is traced.ndarray.astype, astype)
    session.cleanup.callback(delattr, traced.ndarray, "__array__")
    traced.ndarray.__array__ = refuse
