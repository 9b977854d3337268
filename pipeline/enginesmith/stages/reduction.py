"""From a float graph to one in a target's precision."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from enginesmith import backends
from enginesmith.backends import Form
from enginesmith.config.targets import Target
from enginesmith.core.errors import EnginesmithError, listing
from enginesmith.core.precisions import INT8, PRECISIONS, Precision
from enginesmith.core.records import Exported, Grid, Reduced, Survey
from enginesmith.core.storage import Files
from enginesmith.core.targets import Setup
from enginesmith.jobs.job import Job, Needs
from enginesmith.jobs.run import Run
from enginesmith.measure.bundle import CALIBRATING, GENERATED, Bundle
from enginesmith.stages import servers


class Calibrate(Job[Survey]):
    graph: Files
    calibration_data: Bundle

    def needs(self) -> Needs:
        return Needs(servers.GRAPH, Survey, rank=2)

    def run(self, folder: Path) -> Survey:
        from enginesmith.compiler.precision import job

        return job.calibrate(self.graph.path, self.calibration_data, folder)


class Ranges(Job[Survey]):
    graph: Files
    data: Bundle

    def needs(self) -> Needs:
        return Needs(servers.GRAPH, Survey, rank=2)

    def run(self, folder: Path) -> Survey:
        from enginesmith.compiler.precision import job

        return job.measure_ranges(self.graph.path, self.data)


class Reduce(Job[Reduced]):
    """Searches for the graph in a lower precision."""

    graph: Files
    precision: Precision
    form: Form
    setup: Setup | None
    """Candidates run on this backend, on the CPU, unless they are simulated."""
    keep_fp32: list[str]
    data: Bundle
    statistics: Files | None
    work: dict[str, int]
    unsafe: list[str]
    search_seconds: float
    max_drop: float | None
    """Where a metric will judge the result."""
    thorough: bool
    """Stand-ins are not worth more than the first recipe that is good enough."""
    learnt: list[Grid]
    only_ranks: bool = False
    """It names the most sensitive layers, and makes no graph."""

    def needs(self) -> Needs:
        return Needs(servers.GRAPH, Reduced, ("openvino", "nncf"), rank=2 if self.form.in_ir else 3, processor=True)

    def reusable(self, result: Reduced) -> bool:
        return not result.cut_short

    def run(self, folder: Path) -> Reduced:
        from enginesmith.compiler.precision import job, search

        task = {name: value for name, value in vars(self).items() if name in search.Task._fields}
        task |= {"graph": self.graph.path, "statistics": self.statistics and self.statistics.folder}
        return job.reduce(search.Task(**task), folder, self.only_ranks)


def job_for(
    run: Run, target: Target, graph: Files, bundle: Bundle, known: Exported | None, real: bool
) -> Reduce | None:
    """The job that takes a float graph to the target's precision, where one is needed."""
    form, precision, statistics = backends.form(target), PRECISIONS[target.precision], None
    quantiser, learnt = known and known.quantiser, known.learnt if known and precision == INT8 else []
    if quantiser and precision != INT8:
        raise EnginesmithError(
            f"the model is quantised already ({quantiser}), so this would not be {target.precision.upper()}. "
            "Use precision: int8, which keeps its scales, or deploy the float model that it was made from"
        )
    if form.graph == "float" or (quantiser and not quantiser.startswith("Dequantize")):
        return None
    lean, work, unsafe = dataclasses.replace(bundle, parts={}, accuracy=type(bundle.accuracy)()), {}, []
    if bundle.limits(precision).precision.calibrated:
        calibrated = run.do(Calibrate(graph, lean.only(*CALIBRATING)), f"{target.name}: calibrate")
        statistics, work = calibrated.files, calibrated.result.work
    if form.half_around or (form.graph == "rounded" and form.simulated and form.element == Form.element):
        job = Ranges(graph, lean.only(*GENERATED, "calibration", "held_out"))
        unsafe = run.do(job, f"{target.name}: measure ranges").result.unsafe
    data, accuracy = bundle.only(*GENERATED, *CALIBRATING, "held_out", "resized"), bundle.accuracy
    setup = None if form.simulated else target.setup
    max_drop = accuracy.max_drop if precision.metric_may_decide and bundle.scored else None
    budget = accuracy.search_seconds, max_drop, real or not statistics
    return Reduce(graph, precision, form, setup, target.keep_fp32, data, statistics, work, unsafe, *budget, learnt)


def advice(run: Run, target: Target, job: Reduce, found: Reduced) -> str:
    """What to add to the failure of a reduced engine that ran and missed."""
    if job.form.graph != "rounded" and not found.most_sensitive:
        ranking = dataclasses.replace(job, only_ranks=True)
        found.most_sensitive = run.do(ranking, f"{target.name}: rank layers").result.most_sensitive
    best = f". That is the best of {len(found.tried)} tried ({found.recipe})" if found.tried else ""
    worst = f". The most sensitive layers, for keep_fp32: {listing(found.most_sensitive)}"
    return best + (worst if found.most_sensitive else "")
