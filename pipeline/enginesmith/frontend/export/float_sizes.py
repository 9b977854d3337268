"""Sizes such as `int(width * 0.7)`. Python works them out in 64 bits and a graph in 32, which can round elsewhere."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.functions import IntTrueDiv, ToFloat
from torch.utils._sympy.printers import PythonPrinter

from enginesmith.core import usercode
from enginesmith.core.samples import corner, describe
from enginesmith.frontend.export.guards import Guards, Suspect


class _InFloat32(PythonPrinter):
    def _print_Float(self, number: Any) -> str:
        return f"float32({float(number)})"

    def _print_IntTrueDiv(self, ratio: Any) -> str:
        above, below = map(self._print, ratio.args)
        return f"(float32({above}) / float32({below}))"

    def _print_ToFloat(self, size: Any) -> str:
        return f"float32({self._print(size.args[0])})"

    def _print_TruncToInt(self, size: Any) -> str:
        return f"int({self._print(size.args[0])})"


def suspects(program: Any, guards: Guards) -> list[Suspect]:
    """For each such size, the first point where the two differ."""
    lines: dict[Any, str | None] = {}
    for node in program.graph.nodes:
        value = node.meta.get("val")
        for size in value.shape if torch.is_tensor(value) else [value]:
            if isinstance(size, torch.SymInt) and size.node.expr.has(sympy.Float, IntTrueDiv, ToFloat):
                lines.setdefault(size.node.expr.xreplace(guards.named), usercode.line_in_trace(node.stack_trace or ""))
    found, scope = dict[str, Suspect](), SYMPY_INTERP | {"float32": np.float32, "math": math}
    for size, line in lines.items():
        names = sorted(map(str, size.free_symbols))
        if not guards.dims.keys() >= set(names):
            continue
        wide, narrow = (compile(one().doprint(size), "<size>", "eval") for one in (PythonPrinter, _InFloat32))
        for name in names:
            points = (corner(guards.dims, "opt") | {name: value} for value in guards.dims[name].sizes)
            if point := next((one for one in points if eval(wide, scope, one) != eval(narrow, scope, one)), None):
                rounds = f"{name} other than {point[name]}, where FP32 rounds a size to another number than Python"
                found.setdefault(describe(point), Suspect(point, (name,), rounds, line, differs=True))
    return list(found.values())
