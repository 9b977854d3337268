"""Tonight's engine against the promoted one and the baseline, on the same hardware."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from enginesmith import backends
from enginesmith.core import samples
from enginesmith.core.errors import EnginesmithError, listing
from enginesmith.core.records import Signature, TargetReport
from enginesmith.core.storage import Files
from enginesmith.core.targets import Setup
from enginesmith.jobs.job import Job, Needs, Place
from enginesmith.measure import racing
from enginesmith.nightly.history import Result, differences
from enginesmith.nightly.plan import Gates
from enginesmith.runtime.engine import read_report, settings_of, stored_files
from enginesmith.stages import servers
from enginesmith.stages.bench import samples_in

RACES = 3  # a slowdown counts only if every one of them shows it
# The yardstick is another kind of work than an engine's, so it tracks the machine's drift only roughly.
_YARDSTICK_SLACK = 0.15
_GATED = {"max_size_growth": "size_bytes", "max_accuracy_drop": "accuracy", "max_error_growth": "error"}


class Race(Job[Any]):
    """Gives `racing.race`'s times."""

    field: tuple[tuple[Files, Setup, Signature, Files], ...]
    seconds: float

    def needs(self) -> Needs:
        return Needs(servers.RUNTIME, alone=True)

    def run(self, folder: Path) -> Any:
        field = [
            (one.path, setup, sizes, samples.read(saved.paths().values())) for one, setup, sizes, saved in self.field
        ]
        return racing.race_engines(field, self.seconds)


def race(place: Place, folders: Iterable[Path], name: str, seconds: float) -> Any:
    field = []
    for folder in folders:
        report = read_report(folder)
        record = next(target for target in report.targets if target.name == name)
        engine = stored_files(folder, record.files, record.artifact)
        saved = samples_in(folder / "bundle").under("samples")
        field.append((engine, settings_of(record).setup, report.signature.narrowed(record.dims), saved))
    return place.do(Race(tuple(field), seconds), f"{name}: race").result


def judge(
    place: Place, gates: Gates, store: Path, out: Path, target: TargetReport, tonight: Result, earlier: list[Result]
) -> str | None:
    """Why tonight's engine may not be promoted. `earlier` is the promoted result and the baseline, or is empty."""
    for old in earlier:
        if regression := _figures(gates, target, old, tonight):
            return _explained(regression, old, tonight)
    raced = earlier if _can_race(target, tonight, earlier) else []
    rivals = list({old.engine: old for old in reversed(raced)}.values())[::-1]
    field = [out, *(store / "engines" / str(old.engine) for old in rivals)]
    for attempt in range(RACES):
        try:
            times = race(place, field, target.name, gates.race_seconds * (attempt + 1))
        except (EnginesmithError, OSError) as error:
            return f"it cannot be raced: {error}" + (". Run the night with --accept to start anew" if rivals else "")
        tonight.relative_latency, surely = racing.ratio(times, 0, -1)
        losses = [(racing.ratio(times, 0, index), old) for index, old in enumerate(rivals, 1)]
        tonight.slowdown = losses[0][0][0] - 1 if losses else None
        complaints = [
            _explained(f"it is {median - 1:.0%} slower, over max_slowdown {gates.max_slowdown:.0%}", old, tonight)
            for (median, least), old in losses
            if least > 1 + gates.max_slowdown
        ]
        # An upgraded runtime runs the old engine too, and may slow both alike.
        for old in _on_another_release(target, tonight, earlier):
            if (before := old.relative_latency) and surely / before > 1 + gates.max_slowdown + _YARDSTICK_SLACK:
                regression = f"it is {tonight.relative_latency / before - 1:.0%} slower by the yardstick"
                complaints.append(_explained(regression, old, tonight))
        if not complaints:
            return None
    return complaints[0]


def _on_another_release(target: TargetReport, tonight: Result, earlier: list[Result]) -> list[Result]:
    runtime = f"{target.backend} version"
    return [old for old in earlier if old.makings.get(runtime) != tonight.makings.get(runtime)]


def _can_race(target: TargetReport, tonight: Result, earlier: list[Result]) -> bool:
    """A plan of another TensorRT release does not load, so then only the yardstick can tell."""
    ties = backends.named(target.backend).tied_to(settings_of(target).options)
    return "version" not in ties or not _on_another_release(target, tonight, earlier)


def not_applied(target: TargetReport, tonight: Result, earlier: list[Result]) -> list[str]:
    """The gates that held earlier engines and cannot hold this one, with the cause."""
    notes = []
    for gate, figure in _GATED.items():
        before = next((old for old in earlier if getattr(old, figure) is not None), None)
        if before and getattr(tonight, figure) is None:
            notes.append(f"{gate} was not applied: night {before.night} measured its {figure}, and tonight did not")
    if not _can_race(target, tonight, earlier):
        notes.append("max_slowdown was judged by the yardstick alone: plans of another TensorRT release do not load")
    return notes


def _figures(gates: Gates, target: TargetReport, old: Result, new: Result) -> str | None:
    if old.size_bytes and new.size_bytes and new.size_bytes > old.size_bytes * (1 + gates.max_size_growth) + 4096:
        growth = new.size_bytes / old.size_bytes - 1
        return f"it is {growth:.0%} larger, over max_size_growth {gates.max_size_growth:.0%}"
    drop = 0 if old.accuracy is None or new.accuracy is None else old.accuracy - new.accuracy
    if drop > gates.max_accuracy_drop + 1e-9:
        return f"its {target.accuracy.metric} fell from {old.accuracy:.4g} to {new.accuracy:.4g}"
    slight = max((output.limit or 0 for output in target.parity.outputs.values()), default=0) / 10
    if old.error is not None and new.error is not None and new.error > max(old.error * gates.max_error_growth, slight):
        return f"its error grew from {old.error:.2g} to {new.error:.2g}"
    return None


def _explained(regression: str, old: Result, new: Result) -> str:
    changed = listing(differences(old, new), 8) or "nothing that is recorded"
    return f"{regression}, against night {old.night}. Changed since: {changed}. --accept makes this the new baseline"
