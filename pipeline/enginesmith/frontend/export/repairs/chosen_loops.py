"""A loop over `mask.nonzero()`, or over the `unique()` of chosen indices, such as that over the experts in use.

It runs once for every position of the mask. What a turn writes is kept only where the mask has that position.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils.weak import WeakIdKeyDictionary

from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.export.repairs.session import Session
from enginesmith.frontend.export.repairs.skipped_turns import MUTATING

MOST_TURNS = 512
_FLATTENING = ("flatten", "squeeze", "view", "reshape", "ravel", "cpu")


def _carried(frame: FrameType) -> set[str]:
    """The variables that a turn of this frame's loop leaves to the code after it."""
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    here = (n for n in ast.walk(tree) if isinstance(n, ast.For) and n.lineno <= frame.f_lineno < n.body[0].lineno)
    loop, taking = next(here, None), dis.opname[frame.f_code.co_code[frame.f_lasti]]
    wrapped = loop and isinstance(loop.iter, ast.Call) and isinstance(loop.iter.func, ast.Name)  # as in enumerate()
    if loop is None or wrapped or taking != "FOR_ITER":  # anything else may take all the turns at once
        raise _refusal("is not a plain `for` statement")
    scopes = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and loop in ast.walk(n))
    inside = [node for part in (loop.target, *loop.body) for node in ast.walk(part)]
    for node in inside:
        stores = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        owner = node.value if isinstance(node, ast.Attribute | ast.Subscript) else None
        held = frame.f_locals.get(getattr(owner, "id", ""))
        changes = getattr(node, "attr", "") in MUTATING or isinstance(getattr(node, "ctx", None), ast.Store)
        leaves = isinstance(node, ast.Break | ast.Return | ast.Yield | ast.Global | ast.Nonlocal)
        if stores or leaves or (changes and owner is not None and not torch.is_tensor(held) and held is not None):
            raise _refusal("changes more than tensors, or ends early")
    names = [node for node in inside if isinstance(node, ast.Name)]
    written = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    later = (n for n in ast.walk([*scopes][-1]) if isinstance(n, ast.Name) and n.lineno > (loop.end_lineno or 0))
    read_later = {node.id for node in later if isinstance(node.ctx, ast.Load)}
    return written & (read_later | frame.f_locals.keys()) - {n.id for n in ast.walk(loop.target) if hasattr(n, "id")}


def _refusal(why: str) -> EnginesmithError:
    return EnginesmithError(f"this loop over nonzero() {why}. Loop over all positions, and add into one tensor")


def repair(session: Session) -> None:
    masks = WeakIdKeyDictionary()  # of the tensors that list a mask's positions

    def nonzero(function: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(mask, *args, **kwargs)
        if mask.ndim == 1 and isinstance(mask.shape[0], int) and not args:
            masks[result[0] if isinstance(result, tuple) else result] = mask != 0
        return result

    def unique(function: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(input, *args, **kwargs)
        if (count := session.choices_of(input)) and torch.is_tensor(result) and result.ndim == 1:
            masks[result] = (input.reshape(-1, 1) == torch.arange(count)).any(0)
        return result

    def flattened(function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(tensor, *args, **kwargs)
        if tensor in masks and result.ndim == 1:
            masks[result] = masks[tensor]
        return result

    def turns(mask: Any, item: Any) -> Iterator[Any]:
        session.note("loop over nonzero()", "it runs for every position, and the mask decides what each turn keeps")
        if len(mask) > MOST_TURNS:
            raise _refusal(f"has more than {MOST_TURNS} possible turns")
        carried = _carried(frame := sys._getframe(1))
        for position in range(len(mask)):
            before: dict[str, Any] = {name: frame.f_locals.get(name) for name in carried}
            with session.writes_only_if(mask[position]):
                yield item(position)
            for name, old in before.items():
                new: Any = frame.f_locals.get(name)
                if new is old:
                    continue
                if not (
                    torch.is_tensor(old) and torch.is_tensor(new) and (old.ndim, old.dtype) == (new.ndim, new.dtype)
                ):
                    raise _refusal(f"leaves '{name}' to later code, and that is not a tensor of one form all along")
                new.copy_(torch.where(mask[position], new, old))

    def iterated(tensor: Any, function: Any) -> Any:
        if tensor not in masks:
            return function(tensor)
        kind = (lambda value: value) if function.__name__ == "tolist" else torch.tensor
        return turns(masks[tensor], lambda position: kind([position] if tensor.ndim == 2 else position))

    session.on_torch([torch.nonzero, torch.Tensor.nonzero, torch.where], nonzero)
    session.on_torch([torch.unique, torch.Tensor.unique], unique)
    session.on_torch([getattr(torch.Tensor, name) for name in _FLATTENING], flattened)
    for owner, name in ((torch.Tensor, "__iter__"), (FakeTensor, "tolist")):
        session.patch(owner, name, functools.partialmethod(iterated, getattr(owner, name)))
