"""Refuses a model whose result depends on anything but its inputs. A graph has no dice and no memory."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable

import numpy as np
import torch

from enginesmith.core.errors import EnginesmithError, listing
from enginesmith.core.samples import Arrays
from enginesmith.frontend.export import probe, signs
from enginesmith.frontend.export.state import Snapshot
from enginesmith.frontend.sources.subject import Subject, seed
from enginesmith.measure.parity import largest_error

_SAME, _SAME_BUT_FOR_ORDER = 1e-5, 1e-3
_REPEATS = 24  # for a model that draws random numbers and so far gave the same result


def check(subject: Subject, fresh: Snapshot, seen: probe.Observed, inputs: Arrays, others: list[Arrays]) -> None:
    """Call the model on `inputs` from its fresh state, under other seeds, and after other calls."""

    def start(number: int = 0) -> None:
        fresh.restore()
        seed(number)

    def differs(limit: float = _SAME) -> bool:
        again = subject.run(inputs)
        return again.keys() != first.keys() or any(largest_error(again[name], first[name]) > limit for name in first)

    start()
    before = _generators()
    first = subject.run(inputs)
    for number in range(1, 1 + (_REPEATS if _generators() != before else 1)):
        start(number)
        if differs():
            raise EnginesmithError(
                f"{_parting(subject, inputs, start, lambda n=number: start(n))}: the model gives another result each "  # type: ignore[misc]
                "time for the same input, so it is random or reads something outside itself. No engine can reproduce "
                "that. Switch it off in eval mode, or set model.noise: true, which makes PyTorch's random numbers "
                "an input"
            )

    if seen.functions & signs.VECTORS.keys():
        signs.check(lambda: differs(_SAME_BUT_FOR_ORDER))

    def age() -> None:
        start()
        for other in others:
            subject.run(other)

    def refuse(later: Callable[[], None], held: list[str]) -> EnginesmithError:
        return EnginesmithError(
            f"{_parting(subject, inputs, start, later)}: the result depends on earlier calls, through the state in "
            f"{listing(held) or 'a variable outside the model'}. An engine keeps nothing between calls. Pass that "
            "state in as an input, return its new value and name both under `state`, or deploy a stateless part with "
            "model.method"
        )

    try:
        age()
        aged = Snapshot(subject.model)
        moved = differs()
    except Exception:
        held = fresh.changed()
        for other in others:  # a size that fails from a fresh state too is not the state's fault
            start()
            subject.run(other)
        raise refuse(start, held) from None
    if moved:
        raise refuse(age, aged.changed() or fresh.changed())
    # A counter may only matter after more calls than these.
    held, counters = aged.changed(), aged.counters()
    for leap in (1, 7, 97, 1000, 10**6) if counters else ():

        def skip_ahead(leap: int = leap) -> None:
            aged.restore()
            for holder, key in counters:
                holder[key] = holder.get(key, 0) + leap

        skip_ahead()
        if _keeps_counting(subject, inputs) and (skip_ahead() or differs()):  # type: ignore[func-returns-value]
            raise refuse(skip_ahead, held)
    start()


def _keeps_counting(subject: Subject, inputs: Arrays) -> bool:
    """A cache's size settles once it has seen an input; a counter does not."""
    try:
        subject.run(inputs)
        settled = Snapshot(subject.model)
        subject.run(inputs)
    except Exception:
        return False
    return bool(settled.counters())


def _generators() -> tuple[object, ...]:
    return random.getstate(), str(np.random.get_state()), bytes(torch.get_rng_state().numpy())


def _parting(subject: Subject, inputs: Arrays, *preparations: Callable[[], None]) -> str:
    """The line where two calls first compute something different."""
    runs = []
    for prepare in preparations:
        prepare()
        runs.append(probe.observe(subject, inputs, sums=True).steps)
    for (line, value), (other_line, other_value) in zip(*runs):
        if line and (line != other_line or abs(value - other_value) > 1e-6 * value):
            return line
    code = getattr(inspect.unwrap(getattr(subject.entry(), "forward", subject.entry())), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "forward"
