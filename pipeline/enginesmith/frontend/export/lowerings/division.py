"""Divisions that the exporter takes through floats, which lose large integers, or cannot do by a dynamic size."""

from __future__ import annotations

import functools
from typing import Any

import torch


def _is_integer(value: Any) -> bool:
    return not value.is_floating_point() if torch.is_tensor(value) else isinstance(value, int | torch.SymInt)


def divide(x: Any, by: Any, rounding_mode: str) -> Any:
    if not (_is_integer(x) and _is_integer(by)):
        return NotImplemented
    if rounding_mode == "floor":
        return x // by
    by = by if torch.is_tensor(by) else torch.full((), by, dtype=x.dtype)
    return x.abs() // by.abs() * (x.sign() * by.sign())


def _by_size(function: Any, x: Any, by: Any) -> Any:
    return function(x, torch.full((), by, dtype=x.dtype)) if isinstance(by, torch.SymInt) else NotImplemented


TABLE = {"rounded_div": divide, "rounded_divide": divide}
TABLE |= {name: functools.partial(_by_size, getattr(torch, name)) for name in ("remainder", "fmod")}
