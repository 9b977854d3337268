"""From the exported graph to a float graph that a target's backend can take."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path

from enginesmith import backends
from enginesmith.backends.passes import Passes
from enginesmith.config.targets import Target
from enginesmith.core.errors import EnginesmithError, listing, location
from enginesmith.core.precisions import FP32, PRECISIONS, Precision
from enginesmith.core.records import Explanation, Finding, Lowered, Signature, TargetReport, Tuning, Verdict
from enginesmith.core.storage import Files
from enginesmith.core.targets import Setup
from enginesmith.jobs.job import Job, Needs
from enginesmith.jobs.run import Run
from enginesmith.measure.accuracy import is_own
from enginesmith.measure.bundle import GENERATED, JUDGING, Bundle
from enginesmith.stages import servers, tuning
from enginesmith.stages.results import Results

Choice = bool | list[str]  # the config's `rewrites`


class Check(Job[list[list[Finding]]]):
    graph: Files
    subjects: list[tuple[Target, str | None]]
    rewrites: Choice
    trials: bool
    signature: Signature

    def needs(self) -> Needs:
        return Needs(servers.GRAPH[:1])

    def run(self, folder: Path) -> list[list[Finding]]:
        from enginesmith.stages import lowering

        return lowering.check(self.graph.path, self.subjects, self.rewrites, self.trials, self.signature)


class Explain(Job[Explanation]):
    out: Path
    record: TargetReport
    bundle: Bundle

    def needs(self) -> Needs:
        return Needs(servers.GRAPH[:1], alone=True)

    def run(self, folder: Path) -> Explanation:
        from enginesmith.stages import explain

        return explain.explain(self.out, self.record, self.bundle)


class Blame(Job[str | None]):
    graph: Files
    error: str
    setup: Setup
    signature: Signature
    search: bool

    def needs(self) -> Needs:
        return Needs(servers.GRAPH)

    def run(self, folder: Path) -> str | None:
        from enginesmith.stages import blame

        return blame.place(self.graph.path, self.error, self.setup, self.signature, self.search)


class SpeedUp(Job[Lowered]):
    graph: Files
    signature: Signature
    rewrites: Choice
    passes: Passes

    def needs(self) -> Needs:
        return Needs(servers.GRAPH, Lowered, rank=1, user_code=True)

    def run(self, folder: Path) -> Lowered:
        from enginesmith.stages import lowering

        return lowering.speed_up(self.graph.path, self.signature, self.rewrites, self.passes, folder)


class Lower(Job[Lowered]):
    """Finds a backend's gaps in `graph`, and closes them, in `faster` if there is one. It writes only what changed."""

    graph: Files
    faster: Files | None
    signature: Signature
    setup: Setup
    version: str | None
    rewrites: Choice
    only: str | None = None
    """The one rewrite to apply, when looking for the one at fault."""
    shunned: tuple[str, ...] = ()

    def needs(self) -> Needs:
        return Needs(servers.GRAPH, Lowered, rank=1, user_code=True)

    def run(self, folder: Path) -> Lowered:
        from enginesmith.stages import lowering

        graphs = self.graph.path, self.faster.path if self.faster else None
        return lowering.lower(*graphs, self.signature, self.setup, self.rewrites, folder, self.only, self.shunned)


class Compare(Job[Verdict]):
    """Runs a graph on the CPU, as a device would compute it."""

    graph: Files
    precision: Precision
    bundle: Bundle

    def needs(self) -> Needs:
        own_code = is_own(self.bundle.accuracy)
        return Needs(servers.GRAPH, Verdict, rank=6, user_code=own_code, processor=True, proof=True)

    def run(self, folder: Path) -> Verdict:
        from enginesmith.compiler.precision import simulation

        return simulation.verify_graph(self.graph.path, self.precision, self.bundle)


@dataclasses.dataclass(frozen=True)
class Lowering:
    """The float graph for one target. Nothing is believed: whatever changed the graph is compared with the model."""

    run: Run
    target: Target
    exported: Files
    bundle: Bundle
    rewrites: Choice
    speed_passes: bool
    shunned: tuple[str, ...] = ()
    """Rewrites that have failed on this graph, and whose next form gets its turn."""

    @property
    def passes(self) -> Passes:
        return backends.named(self.target.backend).passes_for(self.target.setup)

    @property
    def races_graphs(self) -> bool:
        """Whether its float graphs can be timed as they are. Other targets are raced as engines."""
        return self.target.device == "cpu" and backends.form(self.target).graph == "float"

    def finish(self, results: Results) -> Files:
        target = self.target
        forms = {"": self.fastest(results)}
        if target.tune and self.races_graphs:
            forms |= self.other_forms(*forms[""])
        field = tuple(tuning.Contestant(name, graph, target.setup) for name, (graph, _) in forms.items())
        winner, trials = tuning.race(
            self.run, f"{target.name}: tune form", field, self.bundle, 0.4 * target.tune_seconds
        )
        results.tuning = Tuning(trials=trials) if trials else None
        return adopt(results, *forms[field[winner].name])

    def other_forms(self, usual: Files, done: Lowered) -> dict[str, tuple[Files, Lowered]]:
        """For `tune`: the graphs that have one pass less or more than the usual one, each with its passes."""
        without, forms = self.passes.without, {}
        changes = {f"without {name}": (*without, name) for name in tuning.OPTIONAL_PASSES if name in done.passes}
        changes |= {f"with {name}": tuple(other for other in without if other != name) for name in without}
        for change, left_out in changes.items():
            try:
                graph, acted = self.fastest(Results(), left_out)
            except EnginesmithError as error:
                self.run.note(f"the graph {change} was not raced: {error}")
                continue
            if acted.passes != done.passes and graph.digest != usual.digest:
                forms[change] = graph, acted
        return forms

    def fastest(self, results: Results, without: tuple[str, ...] | None = None) -> tuple[Files, Lowered]:
        """If the speed passes spoil the graph, each is left out in turn, and then all of them."""
        usual = self.passes
        without = usual.without if without is None else without
        attempts = [without] if self.speed_passes else []
        for left_out in attempts:
            title = f"{self.target.name}: speed passes"
            title += "".join(f" with {name}" for name in usual.without if name not in left_out)
            title += "".join(f" without {name}" for name in left_out if name not in usual.without)
            passes = dataclasses.replace(usual, without=left_out)
            try:
                faster = self.run.do(SpeedUp(self.exported, self.bundle.signature, self.rewrites, passes), title)
            except EnginesmithError as error:
                self.run.note(f"the speed passes were undone: {error}")
                break
            if not faster.result.passes:
                break
            graph, miss = self._lowered(results, faster.files)
            if miss is None:
                return graph, faster.result
            self.run.note(f"the speed passes were undone: {miss}")
            attempts += [(*without, name) for name in faster.result.passes if left_out == without]
        graph, miss = self._lowered(results, None)
        if miss is not None:
            raise EnginesmithError(f"{self._culprit(results)} changes the result: {miss}")
        return graph, Lowered()

    def _lowered(self, results: Results, faster: Files | None, only: str | None = None) -> tuple[Files, str | None]:
        """The graph, and why it will not do."""
        target, backend = self.target, backends.named(self.target.backend)
        setup = backend.setup(**{key: value for key, value in target.options if key == "plugins"})
        rules = self.rewrites, only, self.shunned
        job = Lower(self.exported, faster, self.bundle.signature, setup, backend.version(), *rules)
        lowered = self.run.do(job, f"{target.name}: rewrite")
        graph = lowered.files if lowered.files.hashes else faster or self.exported
        if only is None:
            results.findings, results.replaceable = lowered.result.findings, lowered.result.replaceable
            if gaps := [finding for finding in results.findings if finding.resolution == "unresolved"]:
                raise EnginesmithError(_unresolved(gaps))
        if has_plugin(results):
            return graph, "a graph with a plugin cannot be compared" if faster else None
        if lowered.result.unfit or (graph is self.exported and len(self.bundle.sets) == 1):
            return graph, lowered.result.unfit
        compared = self.run.do(Compare(graph, FP32, self.bundle), f"{target.name}: compare rewritten graph")
        return graph, compared.result.failure

    def _culprit(self, results: Results) -> str:
        """Apply each rewrite alone, to name the one at fault."""
        used = {finding.rewrite: finding for finding in reversed(results.findings) if finding.rewrite}
        for name, finding in used.items():
            if len(used) == 1 or self._lowered(results, None, name)[1]:
                return f"the rewrite {name} of {finding.op}{location(None, finding.source)}"
        return f"rewriting ({listing(used) or 'for ONNX Runtime, or for the narrower `dims`'})"


def adopt(results: Results, graph: Files, done: Lowered) -> Files:
    results.graph, results.passes, results.added_bytes = graph, done.passes, done.added_bytes
    return graph


def has_plugin(results: Results) -> bool:
    return any(finding.resolution == "plugin" for finding in results.findings)


def _unresolved(gaps: list[Finding]) -> str:
    first = max(gaps, key=lambda gap: gap.op == "NonMaxSuppression")  # where a detector has to be cut anyway
    others = dict.fromkeys(gap.op for gap in gaps if gap.op != first.op)
    return str(first) + (f". Also unresolved: {listing(others)}" if others else "")


def blamed(run: Run, target: Target, results: Results, signature: Signature, error: EnginesmithError) -> str:
    """A vendor's error with the user's line and a way out, where a node is behind it."""
    assert results.graph is not None
    job = Blame(results.graph, str(error), target.setup, signature, search=results.engine is None)
    try:
        place = run.do(job, f"{target.name}: find the node").result
    except EnginesmithError:
        place = None
    advice = "Write that step with other operators, or deploy the part before it with model.until"
    if place and results.verdict.failure and str(error).startswith("output '"):
        return f"{error}. It comes from {place}. {advice}, or use another backend"
    if place:
        return f"{place}: {target.backend} cannot take it ({error}). {advice}"
    raw = re.search("TensorRT cannot (parse|build)|Exception from", str(error))
    return f"{error}. No single node is to blame. Narrow it down with `outputs` and model.until" if raw else str(error)


def compare(run: Run, target: Target, bundle: Bundle, results: Results) -> Verdict:
    """The proof of a target whose engine cannot run here."""
    assert results.graph is not None
    if has_plugin(results):
        verdict = Verdict()
        verdict.parity.notes.append("the graph holds a plugin, which only TensorRT can run, so it was not compared")
        return verdict
    precision = FP32 if backends.form(target).in_ir else PRECISIONS[target.precision]
    job = Compare(results.graph, precision, bundle.only(*GENERATED, *JUDGING))
    return run.do(job, f"{target.name}: compare graph").result
