"""torch.export assumes things of the sizes, and ONNX drops those assumptions. This finds sizes that break them."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import exported_program
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from enginesmith.core import formulas, packages, usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Point, Signature
from enginesmith.core.targets import Dim

_GRID = 4096
_MOST_SUSPECTS = 32


@dataclass(frozen=True)
class Suspect:
    """A point where the traced graph may be wrong."""

    point: Point
    sizes: tuple[str, ...]
    condition: str
    line: str | None
    differs: bool = False
    """A size inside the graph is known to differ there."""


class Frozen(EnginesmithError):
    pass


def frozen(size: str, condition: str, line: str | None) -> Frozen:
    return Frozen(
        f"{line or 'forward'}: the size '{size}' cannot be dynamic, because "
        f"this line holds only for {condition}. Write it "
        f"with tensor operations in place of a Python loop, branch or number, or give '{size}' one value in `dims`"
    )


@contextlib.contextmanager
def user_lines() -> Iterator[None]:
    """Have guards and nodes record the user's innermost line. Torch keeps only frames that are called `forward`."""

    def frames(_: Any, stack: Any) -> Any:
        return type(stack).from_list([frame for frame in stack if usercode.is_user_file(frame.filename)][-1:])

    def place(*_: Any) -> Any:
        return torch._guards.SLoc(usercode.current_line() or "", None)  # torch 2.9 cannot print None

    with (
        mock.patch.object(ShapeEnv, "_get_sloc", place),
        mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", frames),
    ):
        yield


def without_input_checks() -> contextlib.AbstractContextManager[Any]:
    """An older torch writes its guards into the program as code, which fails for a `forward` of `*tensors`.

    ONNX drops those checks anyway, and `Guards` reads the same conditions from where they arose.
    """
    if packages.release(torch.__version__) >= (2, 14):
        return contextlib.nullcontext()
    return mock.patch.object(exported_program, "_convert_guards_to_code", lambda _: [], create=True)


class Guards:
    """Made inside the traced call, from the symbolic inputs."""

    def __init__(self, signature: Signature, tensors: Any) -> None:
        self.dims = signature.dims
        pairs = [(n, size) for spec, x in zip(signature.inputs, tensors) for n, size in zip(spec.shape, x.shape)]
        symbolic = [(name, size.node) for name, size in pairs if isinstance(size, torch.SymInt)]
        self.names = {node._expr: str(name) for name, node in symbolic}
        symbols = {name: sympy.Symbol(name, integer=True) for name in self.dims}
        self.named = {symbol: formulas.value(size, symbols, FloorDiv) for symbol, size in self.names.items()}
        self.env = symbolic[0][1].shape_env if symbolic else None

    def conditions(self) -> Iterator[tuple[Any, str | None]]:
        """Each guard over the config's names for the sizes, with its line."""
        lines: dict[Any, str | None] = {}
        for guard in self.env.guards if self.env else ():
            if guard.expr.free_symbols <= self.named.keys():
                lines.setdefault(guard.expr.xreplace(self.named), guard.sloc.framework_loc or None)
        return ((condition, line) for condition, line in lines.items() if condition.free_symbols)

    def refuse_frozen(self) -> None:
        for symbol, size in self.names.items():
            name = formulas.names(size)[0]
            if (value := self.env.replace(symbol)).is_number:  # type: ignore[union-attr]
                lines = (line for c, line in self.conditions() if c.is_Equality and name in map(str, c.free_symbols))
                raise frozen(name, f"{size} = {value}", [None, *filter(None, lines)][-1])

    def suspects(self) -> list[Suspect]:
        """For each guard that some allowed size breaks, the smallest such point and a large one."""
        grid = sorted(_grid(self.dims), key=lambda point: math.prod(point.values()))
        found: list[Suspect] = []
        for condition, line in self.conditions():
            code = compile(PythonPrinter().doprint(condition), "<guard>", "eval")
            broken = [point for point in grid if not _holds(code, point)]
            sizes = tuple(sorted(map(str, condition.free_symbols)))
            covered = sum(suspect.point in broken for suspect in found)
            for point in [broken[0], broken[len(broken) * 2 // 3]][covered:] if broken else ():
                found.append(Suspect(point, sizes, PythonPrinter().doprint(condition), line))
            if len(found) > _MOST_SUSPECTS:
                raise frozen(sizes[0], PythonPrinter().doprint(condition), line)  # too many doubts to test
        return found


def _holds(code: Any, point: Point) -> bool:
    try:
        return bool(eval(code, SYMPY_INTERP, point))
    except (ArithmeticError, ValueError):
        return False


def _grid(dims: Mapping[str, Dim]) -> Iterator[Point]:
    """Every point; or, of too many, every value of each size once and a random draw of the rest."""
    ranges = [dim.sizes for dim in dims.values()]
    if math.prod(map(len, ranges)) <= _GRID:
        yield from (dict(zip(dims, sizes)) for sizes in itertools.product(*ranges))
        return
    rng = random.Random(0)
    for name, dim in dims.items():
        sizes = dim.sizes if len(dim.sizes) <= _GRID else [dim.min, dim.max, *rng.sample(dim.sizes, _GRID)]
        yield from ({other: d.opt[0] for other, d in dims.items()} | {name: size} for size in sizes)
    yield from (dict(zip(dims, map(rng.choice, ranges))) for _ in range(_GRID // 4))


def largest(size: Any) -> int:
    """An upper bound of a size over all of `dims`."""
    if isinstance(size, int):
        return size
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound < 2**31 else 2**31
