"""Why no route worked, in the user's terms."""

from __future__ import annotations

import traceback

from enginesmith.core import usercode
from enginesmith.core.errors import EnginesmithError, brief, short_source
from enginesmith.frontend.export import guards, probe

_WAYS_OUT = {
    "numpy": "a tensor goes to NumPy here, for a call that no graph can hold. Write that step with torch operations, "
    "or deploy the parts before and after it with model.until and model.method",
    "python": "a tensor's value becomes a Python value here, and the code after it takes too many forms for one graph. "
    "Write it with torch.where or torch.cond, or deploy the part before it with model.until",
}


def explain(error: BaseException) -> str:
    cause = usercode.root_cause(error)
    chain, line = error, None
    while chain is not None:
        line = usercode.line_of(chain) or line
        chain = chain.__cause__  # type: ignore[assignment]
    line = line or usercode.line_in_trace(traceback.format_exception_only(error)[-1] + str(error.__cause__))
    text = str(cause).strip().split("\n\n")[0]
    return f"{f'{line}: ' if line else ''}{type(cause).__name__}: {brief(text, 260)}"


def refusal(failures: dict[str, EnginesmithError], seen: probe.Observed, warnings: list[str]) -> EnginesmithError:
    main = failures.get("repaired") or next(iter(failures.values()))
    verdict = str(main)
    escapes = [e for e in seen.escapes if e.line in verdict or e.how in probe.TO_NUMPY]
    if escapes and not isinstance(main, guards.Frozen):
        verdict = f"{escapes[0].line}: {_WAYS_OUT['numpy' if escapes[0].how in probe.TO_NUMPY else 'python']}"
    elif not isinstance(main, guards.Frozen):
        verdict += ". Deploy the part before it with model.until, or write that step with other operators"
    rest = {route: short_source(str(error)) for route, error in failures.items() if error is not main}
    others = "".join(f"\n  {route}: {brief(text, 200)}" for route, text in rest.items())
    notes = "".join(f"\nNote: {warning}" for warning in warnings)
    others = f"\nThe other routes:{others}" if others else ""
    return EnginesmithError(f"no export reproduces this model. {short_source(verdict)}.{others}{notes}")
