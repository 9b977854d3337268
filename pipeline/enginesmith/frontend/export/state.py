"""A snapshot of the Python state that `forward` could change."""

from __future__ import annotations

import collections
import sys
from typing import Any

import numpy as np
import torch

from enginesmith.core.usercode import is_user_file

_COPIED_BYTES = 1 << 28  # of tensors' values; larger ones are watched by identity alone
_CONTAINERS = (dict, list, set, collections.deque)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_NO_MODEL_STATE = ("logging", "torch", "typing")


class Snapshot:
    def __init__(self, model: torch.nn.Module, values: bool = True) -> None:
        self._containers: list[tuple[str, Any, Any]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._seen: set[int] = set()
        # A model may add hooks in its first call, and note that it has. Both must go back, or it adds them again.
        hooks = (table for module in model.modules() for table in (module._forward_hooks, module._forward_pre_hooks))
        self._hooks = [(table, set(table)) for table in hooks if isinstance(table, dict)]
        self._room = _COPIED_BYTES if values else 0
        for name, module in model.named_modules():
            owner = name or type(module).__name__
            self._visit(owner, vars(module), 0)
            home = sys.modules.get(type(module).__module__)
            if "-packages" not in (file := getattr(home, "__file__", None) or "-packages") and is_user_file(file):
                self._visit(type(module).__module__, vars(home), 2)
                for key, value in vars(type(module)).items():
                    if not key.startswith("__"):
                        self._visit(f"{type(module).__name__}.{key}", value, 2)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > 4 or callable(value) or isinstance(value, type(sys)):
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor | np.ndarray):
            plain = isinstance(value, np.ndarray) or (value.layout == torch.strided and not value.is_meta)
            if self._room and plain and value.nbytes <= min(self._room, 1 << 22):
                self._room -= value.nbytes
                copy = value.copy() if isinstance(value, np.ndarray) else value.detach().clone()
                self._arrays.append((name, value, copy))
        elif isinstance(value, _CONTAINERS):
            self._containers.append((name, value, dict(value) if isinstance(value, dict) else list(value)))
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value))[:2000]:
                if not str(key).startswith("__") and not (str(key).startswith("_") and "hook" in str(key)):
                    self._visit(name if key in _MODULE_PARTS else f"{name}.{key}", item, depth + 1)
        elif hasattr(value, "__dict__") and type(value).__module__.partition(".")[0] not in _NO_MODEL_STATE:
            self._visit(name, vars(value), depth)

    def changed(self) -> list[str]:
        names = [name for name, live, saved in self._arrays if not _same_values(live, saved)]
        for name, live, saved in self._containers:
            if isinstance(live, dict):
                keys = [key for key in live.keys() | saved.keys() if not _same(live.get(key), saved.get(key))]
                public = (key for key in keys if not str(key).startswith("__"))
                names += [f"{name}.{key}" if isinstance(key, str) else name for key in public]
            elif len(live) != len(saved) or not all(map(_same, live, saved)):
                names.append(name)
        return sorted(set(names))

    def counters(self) -> list[tuple[Any, Any]]:
        """The (dictionary, key) of each number, or one-element tensor, that has changed."""
        moved = {id(live) for _, live, saved in self._arrays if not _same_values(live, saved)}
        return [
            (live, key)
            for _, live, saved in self._containers
            if isinstance(live, dict)
            for key, value in live.items()
            if type(value) in (int, float)
            or (torch.is_tensor(value) and value.numel() == 1 and value.dtype != torch.bool)
            if id(value) in moved or not _same(value, saved.get(key))
        ]

    def restore(self) -> None:
        for table, known in self._hooks:
            for key in table.keys() - known:
                del table[key]
        for _, live, saved in self._containers:
            if isinstance(live, dict):
                for key in live.keys() - saved.keys():
                    if not str(key).startswith("__"):
                        del live[key]
                live.update(saved)
            else:
                live.clear()
                (live.update if isinstance(live, set) else live.extend)(saved)
        for _, live, saved in self._arrays:
            if not _same_values(live, saved):
                if isinstance(live, np.ndarray):
                    live[...] = saved
                else:
                    live.data = saved.clone()


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)


def _same_values(live: Any, saved: Any) -> bool:
    return bool(live.shape == saved.shape and ((live == saved).all() or ((live == saved) | (live != live)).all()))
