"""`tune`: the only choices made by the clock. A challenger must beat the default by more than the race's own doubt."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith import backends
from enginesmith.core.records import Trial, Tuning
from enginesmith.core.storage import Files
from enginesmith.core.targets import Setup
from enginesmith.jobs.job import Job, Needs, Place
from enginesmith.measure import racing
from enginesmith.measure.bundle import Bundle
from enginesmith.stages import servers

# The passes whose gain depends most on the runtime and the processor. Each form leaves one of them out.
OPTIONAL_PASSES: tuple[str, ...] = (
    "selections",
    "token rows",
    "index maps",
    "joint projections",
    "winograd",
    "small kernels",
    "parted convolutions",
    "outer softmax",
    "short softmax",
    "spare tokens",
    "lone norms",
    "few queries",
    "layer norms",
)


@dataclass(frozen=True)
class Contestant:
    name: str
    engine: Files
    setup: Setup


class Challenge(Job[Tuning]):
    field: tuple[Contestant, ...]
    bundle: Bundle
    seconds: float
    throughput: bool

    def needs(self) -> Needs:
        wheels = backends.named(self.field[0].setup.backend).wheels
        return Needs(servers.RUNTIME, Tuning, wheels, alone=True, processor=True)

    def run(self, folder: Path) -> Tuning:
        field = [(one.name, one.engine.path, one.setup) for one in self.field]
        return racing.challenge(field, self.bundle.signature, self.bundle.samples(), self.seconds, self.throughput)


def challengers(setup: Setup, throughput: bool = False) -> list[dict[str, Any]]:
    """One change each. What the config sets is left alone."""
    changes = backends.named(setup.backend).challengers(setup, throughput)
    return [change for change in changes if not change.keys() & setup.options.model_fields_set]


def race(
    place: Place, title: str, field: tuple[Contestant, ...], bundle: Bundle, seconds: float, throughput: bool = False
) -> tuple[int, list[Trial]]:
    """The winner's place in a field that starts with the default, and each challenger's result."""
    job = Challenge(field, bundle.only("samples"), seconds, throughput)
    trials = place.do(job, title).result.trials if len(field) > 1 else []
    return next((index for index, trial in enumerate(trials, 1) if trial.won), 0), trials
