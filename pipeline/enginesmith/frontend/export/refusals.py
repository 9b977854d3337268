"""Why no route worked, in the user's terms."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from enginesmith.core import usercode
from enginesmith.core.errors import EnginesmithError, brief, short_source
from enginesmith.frontend.export import guards, probe
from enginesmith.frontend.export.repairs.session import OPERATOR

_WAYS_OUT = {
    "numpy": "a tensor goes to NumPy here, for a call that no graph can hold. Write that step with torch operations, "
    "or deploy the parts before and after it with model.until and model.method",
    "python": "a tensor's value becomes a Python value here, and the code after it takes too many forms for one graph. "
    "Write it with torch.where or torch.cond, or deploy the part before it with model.until",
}
_CAUSES = {  # by the class of the exporter's error
    "DispatchError": "ONNX has no operator for it",
    "UnsupportedOperatorError": "ONNX has no operator for it",
    "GuardOnDataDependentSymNode": "it needs a size or a choice that depends on a tensor's values",
    "DataDependentOutputException": "its result is a Python value that depends on a tensor's values",
    "DynamicOutputShapeException": "the size of its result depends on a tensor's values",
    "UnsupportedOperatorException": "it is compiled code that PyTorch cannot trace",
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _failing_node(error: BaseException) -> Any:
    """The node of the captured program that the exporter was working on."""
    frames = (frame for link in _chain(error) for frame, _ in traceback.walk_tb(link.__traceback__))
    held = (frame.f_locals.get(name) for frame in frames for name in ("node", "n"))
    return next((one for one in held if isinstance(one, torch.fx.Node) and one.op == "call_function"), None)


def _operator(error: BaseException, node: Any) -> str | None:
    """As the user wrote it, where that is known."""
    if node is not None:
        written = (node.meta.get("torch_fn") or ("", ""))[1].removesuffix(".default").partition(".")[2]
        return str(written or getattr(node.target, "__name__", "")).partition(".")[0]
    noted = (vars(link).get(OPERATOR) for link in _chain(error))
    named = re.search(r"aten(?:::|\.)(\w+)", str(usercode.root_cause(error)))
    return next(filter(None, noted), None) or (named and named[1])


def explain(error: BaseException) -> str:
    cause, node = usercode.root_cause(error), _failing_node(error)
    line = [None, *filter(None, map(usercode.line_of, _chain(error)))][-1]
    line = line or (node and usercode.line_in_trace(node.stack_trace or ""))
    line = line or usercode.line_in_trace(traceback.format_exception_only(error)[-1] + str(error.__cause__))
    text = brief(str(cause).strip().split("\n\n")[0], 200)
    why = _CAUSES.get(type(cause).__name__) or f"PyTorch's exporter fails on it ({type(cause).__name__}: {text})"
    why = text if isinstance(cause, EnginesmithError) else why
    return f"{f'{line}: ' if line else ''}{_operator(error, node) or 'this step'} cannot be exported: {why}"


def placed(error: EnginesmithError) -> EnginesmithError:
    """One of our own, which a repair raises without knowing the user's line."""
    line = usercode.line_of(error)
    return EnginesmithError(f"{line}: {error}") if line and not re.match(r".+:\d+: ", str(error)) else error


def refusal(failures: dict[str, EnginesmithError], seen: probe.Observed, warnings: list[str]) -> EnginesmithError:
    main = failures.get("repaired") or next(iter(failures.values()))
    verdict = str(main)
    escapes = [e for e in seen.escapes if e.line in verdict or e.how in probe.TO_NUMPY]
    if escapes and not isinstance(main, guards.Frozen):
        verdict = f"{escapes[0].line}: {_WAYS_OUT['numpy' if escapes[0].how in probe.TO_NUMPY else 'python']}"
    elif not isinstance(main, guards.Frozen):
        verdict += ". Deploy the part before it with model.until, or write that step with other operators"
    rest = {route: short_source(str(error)) for route, error in failures.items() if str(error) != str(main)}
    others = "".join(f"\n  {route}: {brief(text, 200)}" for route, text in rest.items())
    notes = "".join(f"\nNote: {warning}" for warning in warnings)
    others = f"\nThe other routes:{others}" if others else ""
    return EnginesmithError(f"no export reproduces this model. {short_source(verdict)}.{others}{notes}")
