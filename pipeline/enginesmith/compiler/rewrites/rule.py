"""The shape of a rewrite."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs.builder import Builder

Lower = Callable[[Builder, ir.Node], Any]


@dataclass(frozen=True)
class Rewrite:
    """`lower` gives the values that replace the node's outputs, or raises `Decline` with its reason."""

    name: str
    ops: tuple[str, ...]
    lower: Lower


def rewrite(*ops: str) -> Callable[[Lower], Rewrite]:
    """Make a function the rewrite of these operators. It is used only where a backend has a gap."""
    return lambda lower: Rewrite(lower.__name__, ops, lower)
