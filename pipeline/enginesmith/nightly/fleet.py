"""A deploy whose engines are built, verified and timed on the nodes of a cluster. Their graphs are finished here."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from enginesmith.config.schema import Config
from enginesmith.core import folders, storage
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Report, TargetReport
from enginesmith.jobs.run import Run
from enginesmith.nightly import errands, gates
from enginesmith.nightly.cluster import Cluster, Job, Place
from enginesmith.runtime.engine import check_files, read_report
from enginesmith.stages import engines
from enginesmith.stages.deploy import Deploy
from enginesmith.stages.engines import Outcome

_OF_THIS_HOST = ("device", "gpu", "optional", "options")


class FleetDeploy(Deploy):
    def __init__(self, run: Run, config: Config, cluster: Cluster) -> None:
        super().__init__(run, config, config.targets, remeasure=True)
        self.cluster = cluster
        self.places: dict[str, Place] = {}
        self._jobs: dict[str, Job] = {}

    def prepare(self) -> None:
        self.each(self._place)
        if all(outcome.report.reason for outcome in self.outcomes):
            raise EnginesmithError(self.outcomes[0].report.reason)
        super().prepare()

    def _place(self, outcome: Outcome) -> None:
        """A metric is the user's code, and only the real engine shows what OpenVINO's lower precisions do to it."""
        target = outcome.target
        if not (self.config.accuracy.metric and target.device_kind == "cpu") and (place := self.cluster.place(target)):
            self.places[target.name] = place

    def finish_graph(self, outcome: Outcome) -> None:
        if not outcome.report.reason:
            super().finish_graph(outcome)

    def make_engines(self, outcomes: list[Outcome] | None = None) -> None:
        outcomes = self.with_graphs() if outcomes is None else outcomes
        away = [outcome for outcome in outcomes if outcome.target.name in self.places]
        self.each(self._send, away)
        self.each(self._receive, [outcome for outcome in away if outcome.target.name in self._jobs])
        # Afterwards, since this host may be one of the nodes, and no benchmark runs beside a build.
        super().make_engines([outcome for outcome in outcomes if outcome not in away])

    def _send(self, outcome: Outcome) -> None:
        target, record, bundle = outcome.target, outcome.report, self.bundle
        engines.prove_graph(self.run, outcome, bundle.narrowed(target), self.digests, outcome.files[str(record.graph)])
        files = {name: path for name, path in self.files.items() if not name.startswith("bundle/model.onnx")}
        if bundle.data_folder and (evaluation := bundle.data_folder / "evaluation").is_dir():
            files |= {f"bundle/data/evaluation/{name}": evaluation / name for name in storage.files_in(evaluation)}
        content = {name: path.read_bytes() for name, path in (files | outcome.files).items()}
        content["report.json"] = _alone(self.report, record.model_copy(update={"status": "skipped"}))
        errand = self._errand(content, record)
        self._jobs[target.name] = self.cluster.start(
            self.places[target.name], errands.make, errand, self.config.benchmark
        )

    def _receive(self, outcome: Outcome) -> None:
        target, sent = outcome.target, outcome.report
        with self.run.step(f"{target.name}: on {self.places[target.name].resource}"):
            made, node = self.cluster.finish(self._jobs[target.name], self.run.deadline)
        with self.run.log.open("a", encoding="utf-8") as log:
            print(f"\n==== {target.name} on the node {made.host['name']}\n{made.log}", file=log)
        outcome.report = made.record.model_copy(update={key: getattr(sent, key) for key in _OF_THIS_HOST})
        outcome.report.node = made.host | {"id": node, "resource": self.places[target.name].resource}
        if made.record.status == "failed" or (made.record.status == "skipped" and not target.optional):
            raise EnginesmithError(f"on the node {made.host['name']}: {made.record.reason}")
        home = self.run.cache.scratch / "received"
        for name, content in made.files.items():
            outcome.files[name] = path = folders.inside(home, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        check_files(home, {name: made.record.files[name] for name in made.files})

    def race(self, contestants: Iterable[Path], name: str, seconds: float) -> Any:
        if name not in self.places:
            return gates.race_here(self.run, contestants, name, seconds)
        content, homes = dict[str, bytes](), []
        for index, folder in enumerate(contestants):
            report = read_report(folder)
            record = next(target for target in report.targets if target.name == name)
            names = [*record.files, *(file for file in report.files if file.startswith("bundle/samples/"))]
            content |= {f"{index}/{file}": (folder / file).read_bytes() for file in names}
            content[f"{index}/report.json"] = _alone(report, record)
            homes.append(str(index))
        tonight = next(outcome.report for outcome in self.outcomes if outcome.target.name == name)
        job = self.cluster.start(self.places[name], errands.race, self._errand(content, tonight), homes, seconds)
        return self.cluster.finish(job, self.run.deadline)[0]

    def _errand(self, content: dict[str, bytes], record: TargetReport) -> errands.Errand:
        plugins = {f"{errands.PLUGINS}/{Path(path).name}": Path(path) for path in record.options.get("plugins", ())}
        content |= {name: path.read_bytes() for name, path in plugins.items()}
        return errands.Errand(content, record.name, self.config.timeout, self.run.cache.force)


def _alone(report: Report, record: TargetReport) -> bytes:
    return report.model_copy(update={"targets": [record]}).model_dump_json(fallback=str).encode()
