"""Lets repairs see calls such as `int(...)` and `len(...)`, which no object can intercept.

The user's files are compiled again, in memory, with each `f(...)` written as `hook(f)(...)`, and the live functions
borrow that code. Line numbers stay as they are, and `int` is still `int` wherever it is not being called.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import gc
import linecache
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_HOOK = "__enginesmith_callee__"


class _Redirect(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if not (isinstance(node.func, ast.Name) and node.func.id == "super"):
            node.func = ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), [node.func], []), node.func)
        return node


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _identity(code: CodeType) -> tuple[Any, ...]:
    name = getattr(code, "co_qualname", code.co_name)  # Python 3.10 has only the short one
    return code.co_filename, name, code.co_firstlineno, code.co_freevars


@contextlib.contextmanager
def redirected(files: Collection[str], hook: Callable[[Any], Any], edits: Iterable[Any] = ()) -> Iterator[None]:
    twins: dict[tuple[Any, ...], CodeType | None] = {}
    for file in files:
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
            for edit in (*edits, _Redirect().visit, ast.fix_missing_locations):
                tree = edit(tree)
            module = compile(tree, file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError):
            continue
        for code in _codes(module):
            twins[_identity(code)] = None if _identity(code) in twins else code  # two lambdas on a line look alike
    gc.unfreeze()  # a worker freezes what it inherits, the model's functions too, and frozen objects are not listed
    functions = (item for item in gc.get_objects() if type(item) is FunctionType and item.__code__.co_filename in files)
    swaps = [(f, f.__code__, twin) for f in functions if (twin := twins.get(_identity(f.__code__)))]
    gc.freeze()
    setattr(builtins, _HOOK, hook)
    for function, _, twin in swaps:
        function.__code__ = twin
    try:
        yield
    finally:
        for function, original, _ in swaps:
            function.__code__ = original
        setattr(builtins, _HOOK, lambda function: function)  # closures made meanwhile may live on
