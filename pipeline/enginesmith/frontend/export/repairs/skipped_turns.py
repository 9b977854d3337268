"""`if mask.any():` in a loop, such as that over a layer's experts. Tracing each path would double them at each turn.

The block always runs, and what it writes is kept only where the condition holds. `if not mask.any(): continue` guards
the rest of its turn in the same way. A block that does more than change tensors is left to `branches`.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from enginesmith.core import usercode
from enginesmith.frontend.export.repairs.session import Session

MUTATING = {"append", "extend", "insert", "pop", "add", "update", "setdefault", "remove", "clear"}
_HOOK, _TURN = "__enginesmith_turn__", "enginesmith_turn_"
_LEAVING = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)
_FORM = """
with {hook}(None, {flipped}, locals(), {carried}, {changed}) as {turn}:
    if {turn}.condition is not None or {negation} {turn}.test:
        pass
"""


def _names(parts: list[Any], context: type) -> set[str]:
    every = (node for part in parts for node in ast.walk(part))
    return {node.id for node in every if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _effects(block: list[ast.stmt], function: ast.FunctionDef) -> tuple[list[str], list[str]] | None:
    """The variables that a block updates from their own value, and those that it changes in place. None if it does
    anything else that other code could see."""
    inside = [node for part in block for node in ast.walk(part)]
    owners = [n.value for n in inside if isinstance(n, ast.Attribute) and n.attr in MUTATING]
    owners += [n.value for n in inside if isinstance(n, ast.Subscript) and not isinstance(n.ctx, ast.Load)]
    stores = any(isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Load) for n in inside)
    if stores or any(isinstance(n, _LEAVING) for n in inside) or not all(isinstance(n, ast.Name) for n in owners):
        return None
    own, updated, written = set[str](), set[str](), _names(block, ast.Store)
    for statement in block:
        grown = [node.target for node in ast.walk(statement) if isinstance(node, ast.AugAssign)]
        updated |= (_names([statement], ast.Load) | _names(grown, ast.Store)) & written - own
        own |= _names(statement.targets, ast.Store) - updated if isinstance(statement, ast.Assign) else set()
    within = set(inside)
    elsewhere = {n.id for n in ast.walk(function) if isinstance(n, ast.Name) and n not in within}
    if (written - updated) & elsewhere:
        return None
    return sorted(name for name in updated if not name.startswith(_TURN)), sorted(_names(owners, ast.Load) - own)


def _guard(body: list[ast.stmt], function: ast.FunctionDef) -> None:
    for at, statement in reversed(list(enumerate(body))):
        if not isinstance(statement, ast.If) or statement.orelse:
            continue
        skips = [type(one) for one in statement.body] == [ast.Continue]
        block = body[at + 1 :] if skips else statement.body
        if not block or (effects := _effects(block, function)) is None:
            continue
        negated = isinstance(statement.test, ast.UnaryOp) and isinstance(statement.test.op, ast.Not)
        flipped, turn = skips != negated, f"{_TURN}{statement.lineno}"
        names = {"hook": _HOOK, "turn": turn, "carried": effects[0], "changed": effects[1]}
        form: Any = ast.parse(_FORM.format(**names, flipped=flipped, negation="not" * flipped)).body[0]
        merges = [ast.parse(f"if {turn}.old: {name} = {turn}.kept('{name}', {name})").body[0] for name in effects[0]]
        for node in (node for part in (form, *merges) for node in ast.walk(part)):
            ast.copy_location(node, statement.test)
        form.items[0].context_expr.args[0] = statement.test.operand if negated else statement.test  # type: ignore[attr-defined]
        form.body[0].body = [*block, *merges]
        body[at : len(body) if skips else at + 1] = [form]


def _rewritten(tree: ast.Module) -> ast.Module:
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        nested = any(
            isinstance(node, ast.FunctionDef | ast.ClassDef) for one in function.body for node in ast.walk(one)
        )
        for loop in () if nested else [node for node in ast.walk(function) if isinstance(node, ast.For)]:
            _guard(loop.body, function)
    return tree


@dataclass
class _Turn:
    test: Any
    condition: Any = None
    old: dict[str, Any] = field(default_factory=dict)

    def kept(self, name: str, new: Any) -> Any:
        return new if new is self.old[name] else torch.where(self.condition, new, self.old[name])


def repair(session: Session) -> None:
    @contextlib.contextmanager
    def turn(
        test: Any, flipped: bool, scope: dict[str, Any], carried: list[str], changed: list[str]
    ) -> Iterator[_Turn]:
        by_size = isinstance(test, torch.SymBool | torch.SymInt) and bool(free_unbacked_symbols(test))
        by_value = torch.is_tensor(test) and getattr(test, "constant", None) is None
        by_value = by_value and usercode.current_line() not in session.seen.constants
        if not (by_size or by_value) or not all(torch.is_tensor(scope.get(name)) for name in carried + changed):
            yield _Turn(test)
            return
        session.note("skipped turn", "the block always runs, and the condition decides what it keeps")
        truth = (test.reshape(()) if by_value else torch.scalar_tensor(test, dtype=torch.int64)) != 0
        condition = ~truth if flipped else truth
        with session.writes_only_if(condition):
            yield _Turn(test, condition, {name: scope[name] for name in carried})

    session.cleanup.enter_context(mock.patch.object(builtins, _HOOK, turn, create=True))
    session.on_source(_rewritten)
