"""From a finished graph to a verified, timed engine. This half of the pipeline runs on any host, from files alone."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from enginesmith import backends
from enginesmith.config.schema import Benchmark
from enginesmith.config.targets import Target
from enginesmith.core import host
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Built, Capability, Measured, Signature, Tuning, Verdict
from enginesmith.core.samples import corner, describe
from enginesmith.core.storage import Files
from enginesmith.core.targets import Setup
from enginesmith.jobs.job import Job, Needs, Place
from enginesmith.jobs.run import Run
from enginesmith.measure import timing, tokens, verify
from enginesmith.measure.accuracy import is_own
from enginesmith.measure.bundle import GENERATED, JUDGING, Bundle
from enginesmith.stages import servers, tuning
from enginesmith.stages.results import Results


class Probe(Job[Capability]):
    setup: Setup

    def needs(self) -> Needs:
        """With no NVIDIA driver the answer depends on the installed wheels alone."""
        backend, kind = backends.named(self.setup.backend), self.setup.device_kind
        if kind == "cpu" or backend.version() is None:
            return Needs(())
        return Needs(
            servers.RUNTIME, Capability if kind == "cuda" and not host.has_driver() else None, backend.wheels, 0
        )

    def reusable(self, result: Capability) -> bool:
        return result.version is not None  # a library that failed to load may have been mended

    def run(self, folder: Path) -> Capability:
        backend = backends.named(self.setup.backend)
        return backends.driver(self.setup).probe(self.setup) if backend.version() else backend.missing()


class Build(Job[Built]):
    graph: Files
    setup: Setup
    signature: Signature
    host: Capability

    def needs(self) -> Needs:
        return Needs(servers.RUNTIME, Built, rank=4, alone=bool(self.host.hardware))  # on a card, kernels are raced

    def run(self, folder: Path) -> Built:
        return backends.driver(self.setup).build(self.graph.path, folder, self.setup, self.signature)


class Fit(Job[str | None]):
    """Why this host's card cannot run an engine that was built ahead of time."""

    engine: Files
    setup: Setup

    def needs(self) -> Needs:
        return Needs(servers.RUNTIME)

    def run(self, folder: Path) -> str | None:
        return getattr(backends.driver(self.setup), "why_not_here", lambda *_: None)(self.engine.path, self.setup)


class Verify(Job[Verdict]):
    engine: Files
    setup: Setup
    bundle: Bundle
    host: Capability

    def needs(self) -> Needs:
        alone, own_code = bool(self.host.hardware), is_own(self.bundle.accuracy)  # a card's memory is not counted
        return Needs(servers.RUNTIME, Verdict, rank=5, alone=alone, user_code=own_code, processor=True, proof=True)

    def run(self, folder: Path) -> Verdict:
        return verify.verify_artifact(self.engine.path, self.setup, self.bundle)


class Time(Job[Measured]):
    engine: Files
    setup: Setup
    bundle: Bundle
    options: Benchmark

    def needs(self) -> Needs:
        return Needs(servers.RUNTIME, alone=True)

    def run(self, folder: Path) -> Measured:
        if self.bundle.signature.generation:
            return tokens.benchmark(self.engine.path, self.setup, self.bundle.signature, self.options)
        return timing.benchmark(
            self.engine.path, self.setup, self.bundle.signature, self.bundle.samples(), self.options
        )


def capability(place: Place, setup: Setup) -> Capability:
    try:  # only a card can lack a precision, so elsewhere targets share the answer
        carded = host.has_driver() or not isinstance(place, Run)
        return place.do(Probe(setup if carded else setup.changed(precision="fp32"))).result
    except EnginesmithError as error:  # a broken install or driver is a reason to skip, like a missing one
        return Capability(reason=f"needs a working {setup.backend}: {error}")


def make(place: Place, target: Target, bundle: Bundle, results: Results) -> None:
    """Build and verify as far as `results.able` allows. An engine that `results` holds already is used as it is."""
    given, tuned = results.engine, results.tuning
    try:
        _make(place, target, bundle, results)
    except EnginesmithError as error:
        if results.refit != "refitted":
            raise
        results.engine, results.tuning, results.earlier = given, tuned, None
        results.refit, results.refit_reason = "rebuilt", f"the refitted engine failed: {error}"
        _make(place, target, bundle, results)


def _make(place: Place, target: Target, bundle: Bundle, results: Results) -> None:
    able, setup, given = results.able, target.setup, results.engine
    not_refitted = {results.graph.digest if results.graph else "": "the graph is the engine"}

    def note_origin() -> None:
        if results.earlier and results.engine:
            results.refit_reason = not_refitted.get(results.engine.digest)
            results.refit = "rebuilt" if results.refit_reason else "refitted"

    def build(setup: Setup) -> tuple[Files, str | None]:
        backend, graph = backends.named(setup.backend), results.graph
        assert graph is not None
        if given or backend.runs_graphs:
            return given or graph, place.do(Fit(given, setup)).result if given and able.hardware else None
        plain = setup.with_options(
            {name: backend.options.model_fields[name].default for name in backend.run_time_options}
        )
        refitted = results.earlier.refitted(place, target, plain, graph, able) if results.earlier else ""
        if isinstance(refitted, Files):
            return refitted, None
        built = place.do(Build(graph, plain, bundle.signature, able), f"{target.name}: build")
        not_refitted[built.files.digest] = refitted
        return dataclasses.replace(built.files, main=built.result.file), built.result.reason

    if not able.build and not target.optional:
        raise EnginesmithError(f"{able.reason}. Mark the target `optional: true` to skip it on such hosts")
    results.engine, unfit = build(setup) if able.build else (None, None)
    note_origin()
    results.status, results.reason = "built" if able.build else "skipped", unfit or able.reason
    if results.engine is None or not able.run or results.reason:
        return
    for goal, share in (("latency", 0.4), ("throughput", 0.2)) if target.tune else ():
        changes = [{}, *tuning.challengers(setup, goal == "throughput")]
        rivals = [setup.with_options(change) for change in changes]
        field = tuple(tuning.Contestant(describe(c), build(one)[0], one) for c, one in zip(changes, rivals))
        seconds, before = share * target.tune_seconds, results.tuning or Tuning()
        winner, trials = tuning.race(place, f"{target.name}: tune {goal}", field, bundle, seconds, goal == "throughput")
        results.tuning = Tuning(options=before.options | changes[winner], cpu=host.cpu(), trials=before.trials + trials)
        setup, results.engine = field[winner].setup, field[winner].engine
        note_origin()
    job = Verify(results.engine, setup, bundle.only(*GENERATED, *JUDGING), able)
    results.accept(place.do(job, f"{target.name}: verify").result)
    results.status = "verified"


def measure(place: Place, target: Target, bundle: Bundle, results: Results, options: Benchmark) -> None:
    """Time a verified engine."""
    assert results.engine is not None
    opt, batch, budget = corner(bundle.signature.dims, "opt"), bundle.signature.batch, target.max_latency_ms
    if options.batches and budget and batch:
        options = options.model_copy(update={"batches": [*options.batches, opt[batch]]})
    setup = target.setup.with_options(results.tuning.options if results.tuning else {})
    job = Time(results.engine, setup, bundle.only("samples"), options)
    results.measured = place.do(job, f"{target.name}: benchmark").result
    for one in results.measured.timings:
        at_opt = one.dims["batch"] == opt["batch"] if one.first_token_ms else one.dims == opt
        if budget and one.latency_ms and at_opt and one.latency_ms.p50 > budget:
            raise EnginesmithError(
                f"its median latency at {describe(one.dims)} is {one.latency_ms.p50:.3g} ms, "
                f"over max_latency_ms {budget:g}"
            )
