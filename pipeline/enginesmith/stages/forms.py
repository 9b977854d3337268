"""Which form of the graph an engine is made from. What fuses and what is accurate depend on the precision, so each
form is taken all the way to a verified engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from enginesmith.config.targets import Target
from enginesmith.core.errors import EnginesmithError, listing
from enginesmith.core.records import Lowered, Tuning
from enginesmith.jobs.job import Place
from enginesmith.measure.bundle import Bundle
from enginesmith.stages import engines, tuning
from enginesmith.stages.graphs import Lowering, adopt
from enginesmith.stages.results import Results

# Merged weights can have outliers that a narrow type rounds badly, and the last two are new to a vendor's compiler.
_RISKY = ("parallel branches", "batch norms", "small kernels", "winograd")
_WORTH_UNMERGING = 0.15  # of the multiply-adds, which is about what merging saves


def in_either_form(lowering: Lowering, results: Results, attempt: Callable[[Lowering, Results], None]) -> None:
    """Where a rewrite has a next form, that gets its turn if the target fails other than by a narrow type's error."""
    again = dataclasses.replace(results)
    with results.failing_alone():
        attempt(lowering, results)
    if results.graph is None and results.replaceable and not (results.reduction and results.verdict.failure):
        lowering.run.note(f"trying the next form after {listing(results.replaceable)}: {results.reason}")
        with again.failing_alone():
            attempt(dataclasses.replace(lowering, shunned=tuple(results.replaceable)), again)
        if again.graph is not None:
            vars(results).update(vars(again))


def make_soundly(lowering: Lowering, results: Results, make: Callable[[Target, Results], None]) -> None:
    """If the engine fails or keeps much in float, the graph without the risky passes gets its turn."""
    target, risky = lowering.target, [name for name in _RISKY if name in results.passes]
    if not risky:
        return make(target, results)
    plain = dataclasses.replace(results, tuning=None)
    with results.failing_alone():
        make(target, results)
    if _share(results) < 1 - _WORTH_UNMERGING and results.able.build:
        lowering.run.note(f"trying the graph without {listing(risky)}: {results.reason or 'much stayed in float'}")
        with plain.failing_alone():
            adopt(plain, *lowering.fastest(Results(), (*lowering.passes.without, *risky)))
            make(target.changed(name=f"{target.name} without {listing(risky)}"), plain)
        if _share(plain) > _share(results) + _WORTH_UNMERGING:
            vars(results).update(vars(plain))


def _share(results: Results) -> float:
    """Of the work that has the target's precision. A failure is under any other."""
    if results.graph is None:
        return -1
    return (results.reduction.share or 1) if results.reduction and results.reduction.keep_fp32 else 1


def race_on_device(
    lowering: Lowering, place: Place, bundle: Bundle, results: Results, make: Callable[[Target, Results], None]
) -> None:
    """Put the winner's float graph in `results`. When the caller makes its engine, those jobs are done already."""
    run, target, usual = lowering.run, lowering.target, results.graph
    if not target.tune or lowering.races_graphs or not engines.capability(place, target.setup).run:
        return
    assert usual is not None
    forms = {"": (usual, Lowered(passes=results.passes, added_bytes=results.added_bytes))}
    field = list[tuning.Contestant]()

    def enter(change: str) -> None:
        trial = dataclasses.replace(results, graph=forms[change][0])
        with trial.failing_alone():
            make(target.changed(name=f"{target.name} {change}".strip(), tune=False), trial)
        if trial.status == "verified" and trial.engine:
            field.append(tuning.Contestant(change, trial.engine, target.setup))
        else:
            run.note(f"the graph {change or 'with the usual passes'} was not raced: {trial.reason}")

    forms |= lowering.other_forms(*forms[""])
    for change in forms if len(forms) > 1 else ():
        enter(change)
        if not field:  # the usual graph has no engine that runs here, and the caller will say why
            return
    try:
        winner, trials = tuning.race(
            place, f"{target.name}: tune form", tuple(field), bundle, 0.4 * target.tune_seconds
        )
    except EnginesmithError as error:  # the card may have room for one engine, and not for all at once
        run.note(f"the forms of the graph were not raced: {error}")
        return
    if trials:
        adopt(results, *forms[field[winner].name])
        results.tuning = Tuning(trials=trials)
