"""Puts a new graph's weights into an engine that exists, in place of a build, where the vendor can."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from enginesmith import backends
from enginesmith.config.targets import Target
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Built, Capability, TargetReport
from enginesmith.core.storage import Files
from enginesmith.core.targets import Setup
from enginesmith.jobs.job import Job, Needs, Place
from enginesmith.runtime.engine import settings_of, stored_files
from enginesmith.stages import servers


class Refit(Job[Built]):
    """Where it cannot be done, the result has no file and gives the reason."""

    engine: Files
    old_graph: Files
    graph: Files
    setup: Setup
    host: Capability

    def needs(self) -> Needs:
        return Needs(servers.RUNTIME, Built, rank=4, alone=bool(self.host.hardware))  # a card's memory is not counted

    def reusable(self, result: Built) -> bool:
        return bool(result.file)

    def run(self, folder: Path) -> Built:
        if (refit := getattr(backends.driver(self.setup), "refit", None)) is None:
            return Built(file="", reason=f"{self.setup.backend} cannot change an engine's weights")
        if not self.host.run:  # and only running it would show a weight that was left behind
            return Built(file="", reason=f"refitting loads the engine, which {self.host.reason}")
        try:
            built: Built = refit(self.engine.path, self.old_graph.path, self.graph.path, folder, self.setup)
        except EnginesmithError as error:
            return Built(file="", reason=str(error))
        return Built(file="", reason=built.reason) if built.reason else built


@dataclasses.dataclass(frozen=True)
class Earlier:
    """One target's engines for the old weights: the deploy's, and those that `bench` added."""

    folder: Path
    records: list[TargetReport]

    def refitted(self, place: Place, target: Target, setup: Setup, graph: Files, able: Capability) -> Files | str:
        """The engine with the weights of `graph`, or why it must be built."""
        made = [one for one in self.records if one.artifact]
        ties = backends.named(setup.backend).tied_to(setup.options)
        usable = [one for one in made if "card" not in ties or one.hardware == able.hardware]
        usable = [one for one in usable if "version" not in ties or one.version == able.version]
        old = next((one for one in usable if _recipe_of(one) == _recipe(setup, target.dims)), None)
        if old is None:
            differs = "with other settings" if usable else f"for another card or release of {setup.backend}"
            return f"the old engine was built {differs}" if made else "the folder holds no engine for this target"
        try:
            engine = stored_files(self.folder, old.files, old.artifact)
            job = Refit(engine, stored_files(self.folder, old.graph_files, old.graph), graph, setup, able)
            done = place.do(job, f"{target.name}: refit" if able.hardware else "")
        except EnginesmithError as error:
            return str(error)
        return dataclasses.replace(done.files, main=done.result.file) if done.result.file else str(done.result.reason)


def _recipe(setup: Setup, dims: Any) -> tuple[Any, ...]:
    """All that a build depends on, beside the graph."""
    options = setup.options.model_dump(exclude=set(backends.named(setup.backend).run_time_options))
    return setup.backend, setup.precision, options, {name: dim.model_dump() for name, dim in dims.items()}


def _recipe_of(record: TargetReport) -> tuple[Any, ...]:
    target = settings_of(record, tuned=False)
    return _recipe(target.with_options(record.tuning.options if record.tuning else {}), target.dims)
