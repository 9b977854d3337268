"""Deploys generated models, and compares every graph and engine with PyTorch on inputs that no stage saw.

    python scripts/fuzz.py FOLDER [--seeds 0-1999,2500]

FOLDER/results.jsonl gets a line for each model, and a run goes on where the last one stopped. A model that is not fine
is kept in FOLDER/SEED, ready for `enginesmith deploy`. The exit status is 1 if any engine is wrong.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import functools
import gc
import io
import json
import os
import re
import runpy
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import enginesmith
import numpy as np
import onnx_ir as ir
import torch
import yaml
from enginesmith.backends import BUILT_IN
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.backends.passes import Costs
from enginesmith.compiler import speed
from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites import driver
from enginesmith.compiler.rewrites.rule import Rewrite
from enginesmith.compiler.support.checker import Checker
from enginesmith.config.reading import read_config
from enginesmith.config.targets import Target
from enginesmith.core.errors import EnginesmithError, WorkerLost, brief
from enginesmith.core.records import Report
from enginesmith.frontend.export import routes
from enginesmith.jobs import workers
from enginesmith.stages.deploy import deploy
from fuzz_models import Draft
from winograd_costs import everywhere

TARGETS = [
    {"backend": "onnxruntime", "precision": "fp32", "options": {"threads": 1}},
    {"backend": "openvino", "precision": "fp32", "options": {"threads": 1}},
    {"backend": "tensorrt-rtx", "precision": "fp32"},
]
VERDICTS = {
    "fine": "every target passed, and every graph and engine matches",
    "refused": "the product refused the model, or one of its targets",
    "caught": "a pass or rewrite is wrong or crashes, and no wrong engine came of it",
    "wrong": "the product accepted an engine that does not match",
}
TOLERANCE = 1e-3  # of an output's largest value
PATIENCE = 300  # seconds for one model
Arrays = dict[str, np.ndarray]
_ONE_AT_A_TIME = threading.Lock()


class InProcess(workers.Pool):
    """Runs the product's own jobs right here, one at a time, where the exporter and the runtimes are warm."""

    def server(self, *_: Any) -> Any:
        return self

    def offshoot(self, call: workers.Call) -> Any:
        return contextlib.nullcontext(self)

    def call(self, call: workers.Call) -> Any:
        def direct(function: Callable[[], Any]) -> Any:
            try:
                return function()
            except Exception as error:
                raise error if isinstance(error, EnginesmithError) else EnginesmithError(brief(error)) from None

        run, folder, _ = call.function.args  # type: ignore[attr-defined]  # untracked: its hooks could never be taken out
        later = mock.patch.object(workers, "meanwhile", lambda one: contextlib.nullcontext(lambda: direct(one)))
        with _ONE_AT_A_TIME, later:
            return direct(lambda: run(folder)), None


def difference(got: np.ndarray, want: np.ndarray, tolerance: float = TOLERANCE) -> str | None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    same = np.isclose(got, want, 0, tolerance * scale + 1e-6, equal_nan=True) if want.dtype.kind == "f" else got == want
    if same.all():
        return None
    return f"differs in {np.mean(~same):.1%} of its elements, such as {got[~same][0]} for {want[~same][0]}"


class Judge:
    """Eager PyTorch's answers, from a copy of the model that the product never touched."""

    def __init__(self, draft: Draft, file: Path) -> None:
        self.model, self.rng = runpy.run_path(str(file))["build"](), np.random.default_rng(77)
        self.samples = []
        for point in {str(point): point for point in draft.points}.values():
            inputs = draft.draw(point, self.rng)
            with contextlib.suppress(RuntimeError, IndexError):  # such as the maximum of an empty selection
                self.samples.append((point, inputs, self.eager(inputs)))
        self.ties = 0

    def eager(self, inputs: Arrays) -> Arrays:
        with torch.no_grad():
            results = self.model(**{name: torch.from_numpy(x.copy()) for name, x in inputs.items()})
        return {f"output_{index}": result.numpy() for index, result in enumerate(results)}

    def is_steady(self, inputs: Arrays, name: str, want: np.ndarray) -> bool:
        """False where rounding picks PyTorch's own answer, as it does at a threshold."""
        x = inputs["x"]
        nearby = (inputs | {"x": (x + self.rng.normal(0, 1e-6, x.shape)).astype(x.dtype)} for _ in range(12))
        steady = not any(difference(self.eager(one)[name], want) for one in nearby)
        self.ties += not steady
        return steady

    def miss(self, opener: Callable[[], Callable[[Arrays], Arrays]]) -> str | None:
        point = None
        try:
            run = opener()
            for point, inputs, wanted in self.samples:
                got = run(inputs)
                for name, want in wanted.items():
                    if (problem := difference(got[name], want)) and self.is_steady(inputs, name, want):
                        return f"{name} {problem} at {point}"
        except Exception as error:
            return f"fails at {point}: {brief(error, 300)}"
        return None


def on_onnxruntime(model: ir.Model) -> Callable[[Arrays], Arrays]:
    driver.make_runnable(model := model.clone())
    tidying.sweep(model)
    with files.temporary(model) as path:
        return onnxruntime.open_graph(path, optimise=False)


@dataclasses.dataclass
class Result:
    seed: int
    steps: list[str]
    acted: dict[str, int] = dataclasses.field(default_factory=collections.Counter)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    caught: dict[str, str] = dataclasses.field(default_factory=dict)
    wrong: dict[str, str] = dataclasses.field(default_factory=dict)
    engines: int = 0
    ties: int = 0
    seconds: float = 0

    @property
    def verdict(self) -> str:
        return next((name for name in ("wrong", "caught", "refused") if getattr(self, name)), "fine")


def graphs(exported: ir.Model, report: Report, result: Result) -> Iterator[tuple[str, ir.Model]]:
    """The exported graph, that after each speed pass of each backend, and that after each backend's rewrites."""

    def watched(rule: Rewrite, g: Builder, node: ir.Node) -> Any:
        try:
            made = rule.lower(g, node)
        except Exception as error:
            if not isinstance(error, Decline):
                result.caught[f"rewrite {rule.name}"] = f"crashes: {brief(error)}"
            raise
        used[rule.name] += 1
        return made

    yield "export", exported
    judged = set[tuple[str, ...]]()
    usual = [one.passes_for(one.setup()) for one in BUILT_IN.values()]
    doubtful = [  # as `tune` may choose
        dataclasses.replace(passes, without=tuple(other for other in passes.without if other != name), costs=None)
        for passes in usual
        for name in passes.without
    ]
    for passes in dict.fromkeys([*usual, *doubtful]):
        model, acted = exported.clone(), tuple[str, ...]()
        for name in speed.chosen(passes.without, passes.asked):
            try:
                count = speed.run(name, model, passes.costs)
            except Exception as error:
                result.caught[f"pass {name}"] = f"crashes: {brief(error)}"
                break
            if not count:
                continue
            if (acted := (*acted, name)) not in judged:
                judged.add(acted)
                result.acted[f"pass {name}"] += count
                yield f"pass {name}", model
            tidying.sweep(model)
    rules = [dataclasses.replace(rule, lower=functools.partial(watched, rule)) for rule in driver.built_in()]
    for backend in sorted({finding.backend for finding in report.findings}):
        model, used = exported.clone(), collections.Counter[str]()
        findings = driver.close_gaps(model, Checker(Target.model_validate({"backend": backend}), trials=False), rules)
        used |= collections.Counter(finding.rewrite for finding in findings if finding.rewrite)
        result.acted.update({f"rewrite {name}": count for name, count in used.items()})
        if used:
            yield f"rewrites for {backend} ({', '.join(used)})", model


def examine(seed: int, folder: Path, pool: workers.Pool) -> Result:
    draft, out = Draft(seed), folder / "out"
    result = Result(seed, draft.steps)
    (folder / f"net{seed}.py").write_text(draft.source())
    settings = {"model": {"source": f"net{seed}.py:build"}, "inputs": draft.inputs, "dims": draft.dims}
    settings |= {"targets": TARGETS, "benchmark": False}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False, default_flow_style=None))
    with contextlib.redirect_stdout(io.StringIO()) as log, contextlib.redirect_stderr(log):
        deployed = deploy(read_config(folder / "config.yaml"), out, pool=pool)
    report, out = deployed.report, deployed.folder
    if undone := re.search(r"the speed pass.* undone.*", log.getvalue() + (out / "deploy.log").read_text()):
        result.caught["passes"] = undone[0]
    if not report.route:
        result.refused["export"] = str(report.reason)
        return result
    result.acted.update(collections.Counter([f"route {report.route}", *(f"repair {r.name}" for r in report.repairs)]))
    judge = Judge(draft, folder / f"net{seed}.py")
    for stage, model in graphs(files.load(out / "bundle" / files.GRAPH), report, result):
        if miss := judge.miss(functools.partial(on_onnxruntime, model)):
            result.caught[stage] = miss
            if stage == "export":
                break
    for target in report.targets:
        if target.status == "failed":
            result.refused[target.backend] = str(target.reason)
            continue
        engine = functools.partial(enginesmith.load, out, target.name)
        graph = functools.partial(onnxruntime.open_graph, out / str(target.graph))
        result.engines += 1
        if miss := judge.miss(engine if target.status == "verified" else graph):
            result.wrong[target.backend] = miss
    result.ties = judge.ties
    return result


def read(folder: Path) -> dict[int, Result]:
    lines = (folder / "results.jsonl").read_text().splitlines()
    return {result.seed: result for result in (Result(**json.loads(line)) for line in lines)}


def work(seeds: list[int], folder: Path, pool: Callable[[], workers.Pool]) -> None:
    for descriptor in (1, 2):  # the vendors' complaints
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    for seed in seeds:
        signal.alarm(PATIENCE)
        start, kept, path = time.process_time(), folder / str(seed), list(sys.path)
        kept.mkdir(exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            pool() as processes,
            mock.patch.dict(os.environ, ENGINESMITH_CACHE=scratch),
            mock.patch("tempfile.tempdir", scratch),
            mock.patch.object(Costs, "here", everywhere),  # these layers are too small for Winograd's way to pay
        ):
            result = examine(seed, kept, processes)
        result.seconds, sys.path[:] = round(time.process_time() - start, 2), path
        shutil.rmtree(kept if result.verdict == "fine" else kept / "out")
        with (folder / "results.jsonl").open("a") as file:
            print(json.dumps(vars(result)), file=file)


def run(seeds: list[int], folder: Path) -> list[Result]:
    """A model that takes the shared process down is deployed again, with the product's own worker processes."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.jsonl").touch()
    torch.set_num_threads(1)
    routes.warm_exporter()
    gc.freeze()
    gc.set_threshold(50_000)

    def pending() -> list[int]:
        done = read(folder)
        return [seed for seed in seeds if seed not in done]

    while pending():
        try:
            workers.forked(lambda: work(pending()[:250], folder, InProcess))
        except WorkerLost:
            try:
                workers.forked(lambda: work(pending()[:1], folder, workers.Pool))
            except WorkerLost as error:  # the deploy's jobs ran elsewhere, so it was an accepted engine or graph
                seed = pending()[0]
                with (folder / "results.jsonl").open("a") as file:
                    print(json.dumps(vars(Result(seed, Draft(seed).steps, wrong={"any": str(error)}))), file=file)
    return [result for seed, result in read(folder).items() if seed in seeds]


def summary(results: list[Result]) -> Iterator[str]:
    yield f"{len(results)} models, {sum(result.engines for result in results)} engines compared"
    for verdict, meaning in VERDICTS.items():
        yield f"{sum(result.verdict == verdict for result in results):6} {verdict}: {meaning}"
    for verdict in ("wrong", "caught", "refused"):
        kinds = collections.defaultdict[str, list[int]](list)
        for result in results:
            for place, why in getattr(result, verdict).items():
                plain = re.sub(r"\S+\.py:\d+|(?<![a-zA-Z\d])-?\d[\d.e+-]*", "#", why.partition("\n")[0])
                kind = re.split(", such as| at (batch|height|width|the fixed)", plain)[0][:150]
                kinds[f"{place}: {kind}"].append(result.seed)
        for kind, seeds in sorted(kinds.items(), key=lambda item: -len(item[1])):
            yield f"{verdict} {len(seeds)} x {kind} (seeds {', '.join(map(str, seeds[:5]))})"
    known = [*(f"pass {name}" for name in speed.PASSES), *(f"rewrite {rule.name}" for rule in driver.built_in())]
    acted = collections.Counter(name for result in results for name in result.acted)
    yield "models on which each acted: " + ", ".join(f"{name} {acted[name]}" for name in sorted({*known, *acted}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", default="0-2199", help="numbers and inclusive ranges, parted by commas")
    options = parser.parse_args()
    spans = [part.split("-") for part in options.seeds.split(",")]
    results = run([seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)], options.folder.resolve())
    print(*summary(results), sep="\n")
    return any(result.wrong for result in results)


if __name__ == "__main__":
    sys.exit(main())
