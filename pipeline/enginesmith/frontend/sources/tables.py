"""The embedding tables that a PyTorch model's inputs index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LOOKUPS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select"}
_COPIES = {"_to_copy", "clone", "_unsafe_view", "repeat", "flip", "roll", "cat", "stack", "constant_pad_nd"}


def rows_indexed(call: Callable[..., Any], inputs: dict[str, Any], module: torch.nn.Module) -> dict[str, int]:
    """For each input that `call` looks up unchanged: the rows of its smallest table."""
    weights = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    origins = {id(tensor): (name, tensor) for name, tensor in inputs.items()}  # held, so that no id is used twice
    rows: dict[str, int] = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result, op = func(*args, **kwargs or {}), func.overloadpacket.__name__
            if op in _LOOKUPS and ("embedding" in op or id(args[0]) in weights):
                axis, indices = args[1:3] if op == "index_select" else (0, tree_leaves(args[1])[0])
                if id(indices) in origins:
                    name, count = origins[id(indices)][0], args[0].shape[axis]
                    rows[name] = min(count, rows.get(name, count))
            elif func.is_view or op in _COPIES:
                names = {origins[id(x)][0] for x in tree_leaves(args[0]) if id(x) in origins}
                if len(names) == 1:
                    origins.update({id(x): (min(names), x) for x in tree_leaves(result)})
            return result

    with torch.no_grad(), Watch():
        call(*inputs.values())
    return rows
