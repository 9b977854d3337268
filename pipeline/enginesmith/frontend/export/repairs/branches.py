"""Python control flow on tensors' values. Every path is traced, and the conditions pick the result at run time."""

from __future__ import annotations

import collections
import dataclasses
import functools
import linecache
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from enginesmith.core import usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.export.probe import TO_PYTHON
from enginesmith.frontend.export.repairs.session import Session
from enginesmith.frontend.sources.subject import Stop

MOST_PATHS = 32


class _Explorer:
    """Calls a function once for each path through its conditions."""

    def __init__(self) -> None:
        self.script: list[bool] = []
        self.conditions: list[Any] = []
        self.line: str | None = None
        self.paths = 0

    def decide(self, condition: Any) -> bool:
        self.line = usercode.current_line()
        self.conditions.append(condition)
        if len(self.conditions) > len(self.script):
            self.script.append(False)  # so that a loop ends, and the next path goes once more round it
        if len(self.script) > MOST_PATHS:
            raise self.too_many()
        return self.script[len(self.conditions) - 1]

    def too_many(self) -> EnginesmithError:
        return EnginesmithError(f"{self.line}: the code takes more than {MOST_PATHS} paths, by the values of tensors")

    def explore(self, function: Any, prefix: list[bool]) -> Any:
        """The result for all paths that start with `prefix`, or an exception where they all end in `raise`."""
        self.paths += 1
        if self.paths > MOST_PATHS:
            raise self.too_many()
        self.script, self.conditions = list(prefix), []
        try:
            result = function()
        except Stop:
            if self.conditions:
                raise EnginesmithError(f"{self.line}: model.until names a module inside this branch") from None
            raise
        except Exception as error:
            if not self.conditions or not _is_deliberate(error):
                raise
            result = error
        conditions, line = self.conditions, self.line
        for depth in reversed(range(len(prefix), len(conditions))):
            other = self.explore(function, [*prefix, *[False] * (depth - len(prefix)), True])
            result = _merge(conditions[depth], other, result, line)
        return result


def _is_deliberate(error: Exception) -> bool:
    last = traceback.extract_tb(error.__traceback__)[-1]
    raising = linecache.getline(last.filename, last.lineno or 0).strip().startswith(("raise", "assert"))
    return usercode.is_user_file(last.filename) and (raising or isinstance(error, AssertionError))


def _merge(condition: Any, if_true: Any, if_false: Any, line: str | None) -> Any:
    if isinstance(if_true, Exception) or isinstance(if_false, Exception):
        # A check of the inputs, which an engine leaves out.
        return if_false if isinstance(if_true, Exception) else if_true
    if dataclasses.is_dataclass(if_true) and not isinstance(if_true, dict | type):
        return dataclasses.replace(if_true, **_merge(condition, vars(if_true), vars(if_false), line))
    (trues, structure), (falses, other) = tree_flatten(if_true), tree_flatten(if_false)
    merged, mismatch = [], EnginesmithError(f"{line}: the branches give results of different shapes or kinds")
    if structure != other:
        raise mismatch
    for a, b in zip(trues, falses):
        tensors = torch.is_tensor(a) and torch.is_tensor(b)
        if tensors and a.dtype == b.dtype and a.shape == b.shape:
            merged.append(torch.where(condition, a, b))
        elif not torch.is_tensor(a) and not torch.is_tensor(b) and a == b:
            merged.append(a)
        else:
            raise mismatch
    return tree_unflatten(merged, structure)


def repair(session: Session) -> None:
    explorers: list[_Explorer] = []
    reads: collections.Counter[str] = collections.Counter()

    def exploring(function: Any, *args: Any, **kwargs: Any) -> Any:
        def attempt() -> Any:
            copies, named = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))  # a path may write to them
            return function(*copies, **named)

        explorers.append(_Explorer())
        try:
            result = explorers[-1].explore(attempt, [])
        finally:
            explorers.pop()
        if isinstance(result, Exception):
            raise result
        return result

    def decide(condition: Any) -> bool:
        session.note("branch", "every path was traced, and the condition picks the result; a `raise` is left out")
        return explorers[-1].decide(condition.reshape(()).bool())

    def read(function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        line = usercode.current_line() or ""
        if (known := getattr(tensor, "constant", None)) is not None and session.is_conditional and not args:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return function(known)
        if values := session.seen.constants.get(line):
            session.note("constant", "a value that does not depend on the inputs was read once")
            reads[line] += 1
            return values[(reads[line] - 1) % len(values)]
        name = getattr(function, "__name__", "")
        if name in ("__bool__", "is_nonzero") or (name == "item" and tensor.dtype == torch.bool):
            return decide(tensor)
        if name in ("equal", "allclose"):
            return decide((torch.eq if name == "equal" else torch.isclose)(tensor, *args, **kwargs).all())
        if name == "item" and tensor.is_floating_point():
            session.note("item", "the number stays a tensor")
            return tensor.reshape(())
        return function(tensor, *args, **kwargs)

    def depends_on_data(value: Any) -> bool:
        return isinstance(value, torch.SymInt | torch.SymBool) and bool(free_unbacked_symbols(value))

    truth = torch.SymBool.__bool__

    def symbolic_truth(condition: Any) -> bool:
        if depends_on_data(condition) and usercode.is_user_file(sys._getframe(1).f_code.co_filename):
            return test(condition)
        return bool(truth(condition))

    def test(condition: Any) -> bool:
        if statically_known_true(condition) or statically_known_true(torch.sym_not(condition)):
            return bool(statically_known_true(condition))
        return decide(torch.scalar_tensor(condition, dtype=torch.bool))

    def counted(function: Any, *args: Any) -> Any:
        args = tuple(arg.item() if torch.is_tensor(arg) else arg for arg in args)
        if len(args) > 2 or not depends_on_data(args[-1]):
            return function(*args)

        def steps(index: Any) -> Iterator[Any]:
            while test(index < args[-1]):
                yield index
                index += 1

        return steps(args[0] if len(args) == 2 else 0)

    def extreme(function: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 2 or kwargs or not any(torch.is_tensor(arg) and arg.ndim == 0 for arg in args):
            return function(*args, **kwargs)
        tensors = [arg if torch.is_tensor(arg) else torch.full((), arg) for arg in args]
        return functools.reduce(torch.maximum if function is max else torch.minimum, tensors)

    session.on_torch([*(getattr(torch.Tensor, name) for name in TO_PYTHON), torch.equal, torch.allclose], read)
    session.patch(torch.SymBool, "__bool__", symbolic_truth)
    session.patch(torch.distributions.Distribution, "_validate_args", False)  # checks, which an engine leaves out
    session.on_call([range], counted)
    session.on_call([max, min], extreme)
    # Paths rejoin at the end of the module that branches, so that its neighbours are traced once.
    for name in {escape.module for escape in session.seen.escapes} - {""}:
        module = session.model.get_submodule(name)
        session.patch(module, "forward", functools.partial(exploring, module.forward))
    session.around(exploring)
