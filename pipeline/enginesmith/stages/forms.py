"""Which form of the graph an engine is made from. What fuses and what is accurate depend on the precision, so each
form is taken all the way to a verified engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from enginesmith.config.targets import Target
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Lowered, Tuning
from enginesmith.jobs.job import Place
from enginesmith.measure.bundle import Bundle
from enginesmith.stages import engines, tuning
from enginesmith.stages.graphs import Lowering, adopt
from enginesmith.stages.results import Results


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
