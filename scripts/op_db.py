"""Runs the operators of PyTorch's own database through a deploy, and through the stock exporter, for each backend.

    python scripts/op_db.py FOLDER [--only NAME ...] [--part 1/2] [--write docs/operator-coverage.md]

It needs `pip install expecttest`. FOLDER/results.jsonl gets a line for each operator, and a run goes on where the last
one stopped; `--only` runs those again. The exit status is 1 if an engine of ours is wrong.
"""

from __future__ import annotations

import argparse
import collections
import functools
import gc
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import enginesmith
import numpy as np
import op_db_models as models
import torch
import yaml
from enginesmith import backends
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.config.reading import read_config
from enginesmith.config.targets import Target
from enginesmith.core.errors import EnginesmithError, WorkerLost, brief
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.frontend.export import routes
from enginesmith.jobs import workers
from enginesmith.stages.deploy import deploy
from fuzz import PATIENCE, TARGETS, InProcess, difference

FINE, WRONG = "fine", "wrong: "
TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "tensorrt-rtx": "TensorRT-RTX"}
Verdicts = dict[str, str]  # by backend


def _factor(name: str) -> Any:
    return torch.ones(1, dtype=models.dtype_of(name))


def judged(name: str, run: Callable[[Any], Any]) -> str:
    """On the database's samples as they are. A narrow float is compared at its own precision."""
    with torch.no_grad():
        wanted = models.Model(name)(_factor(name))
    got = list(run({"factor": _factor(name).numpy()}).values())
    if len(got) != len(wanted):
        return f"{WRONG}it has {len(got)} outputs, not {len(wanted)}"
    for index, (have, want) in enumerate(zip(got, wanted)):
        narrow = want.is_floating_point() and want.itemsize == 2
        want = (want.float() if narrow else want).numpy()
        if problem := difference(np.asarray(have).astype(want.dtype), want, 1e-2 if narrow else 1e-3):
            return f"{WRONG}output {index} {problem}"
    return FINE


def ours(name: str, folder: Path, pool: workers.Pool) -> Verdicts:
    dtype = str(models.dtype_of(name)).removeprefix("torch.")
    settings = {
        "model": {"source": f"{models.__file__}:Model", "args": {"name": name}},
        "inputs": {"factor": {"shape": [1], "dtype": dtype, "range": [0.9 if "float" in dtype else 1, 1]}},
    }
    (config := folder / "op.yaml").write_text(yaml.safe_dump(settings | {"targets": TARGETS, "benchmark": False}))
    done = deploy(read_config(config), folder / "out", pool=pool)
    verdicts = {}
    for target in done.report.targets:
        if target.status == "failed":
            verdicts[target.backend] = str(target.reason if done.report.route else done.report.reason)
        elif target.status == "verified":
            verdicts[target.backend] = judged(name, enginesmith.load(done.folder, target.name))
        else:
            verdicts[target.backend] = judged(name, onnxruntime.open_graph(done.folder / str(target.graph)))
    return verdicts


def stock(name: str, folder: Path) -> Verdicts:
    """`torch.onnx.export` with its defaults, and that file handed to each vendor's library."""
    graph, factor = folder / "stock.onnx", _factor(name)
    try:
        with routes._without_repeats():
            torch.onnx.export(models.Model(name).eval(), (factor,), graph, input_names=["factor"], verbose=False)
    except Exception as error:
        return dict.fromkeys(TITLES, f"export: {type(error).__name__}")
    signature = Signature(inputs=[TensorSpec(name="factor", dtype=factor.numpy().dtype.name, shape=[1])])

    def on(target: Target) -> str:
        driver, backend = backends.driver(target.setup), backends.named(target.backend)
        built = graph if backend.runs_graphs else folder / driver.build(graph, folder, target.setup, signature).file
        return judged(name, driver.open_artifact(built, target.setup) if target.device == "cpu" else on_cpu())

    def on_cpu() -> Any:
        return onnxruntime.open_graph(graph)

    verdicts = {}
    for target in map(Target.model_validate, TARGETS):
        try:
            verdicts[target.backend] = workers.forked(functools.partial(on, target))
        except EnginesmithError as error:
            verdicts[target.backend] = brief(str(error), 120)
    return verdicts


def read(folder: Path) -> dict[str, dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for row in map(json.loads, (folder / "results.jsonl").read_text().splitlines()):
        rows[row["name"]] |= row
    return rows


def record(folder: Path, name: str, **fields: Any) -> None:
    with (folder / "results.jsonl").open("a") as file:
        file.write(json.dumps({"name": name, **fields}) + "\n")


def work(tasks: list[tuple[str, str]], folder: Path, pool: Callable[[], workers.Pool]) -> None:
    for descriptor in (1, 2):  # the vendors' complaints
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    for name, side in tasks:
        signal.alarm(PATIENCE)
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            pool() as processes,
            mock.patch.dict(os.environ, ENGINESMITH_CACHE=scratch),
            mock.patch("tempfile.tempdir", scratch),
        ):
            run = functools.partial(ours, pool=processes) if side == "ours" else stock
            record(folder, name, **{side: run(name, Path(scratch)) if models.samples(name) else {}})


def run(names: list[str], folder: Path) -> None:
    """An operator that takes the shared process down gets another turn, with the product's own worker processes."""
    torch.set_num_threads(1)
    routes.warm_exporter()
    gc.freeze()
    gc.set_threshold(50_000)

    def pending() -> list[tuple[str, str]]:
        done = read(folder)
        return [(name, side) for name in names for side in ("ours", "stock") if done[name].get(side) is None]

    while pending():
        try:
            workers.forked(lambda: work(pending()[:100], folder, InProcess))
        except EnginesmithError:
            name, side = pending()[0]
            try:
                workers.forked(lambda: work(pending()[:1], folder, workers.Pool))
            except EnginesmithError as error:  # the deploy's jobs ran elsewhere, so it was an accepted engine
                blame = WRONG if side == "ours" and isinstance(error, WorkerLost) else ""
                record(folder, name, **{side: dict.fromkeys(TITLES, f"{blame}{error}")})


def tables(rows: dict[str, dict[str, Any]]) -> Iterator[str]:
    tried = {name: row for name, row in sorted(rows.items()) if row.get("ours") and row.get("stock")}

    def count(side: str, backend: str, verdict: str) -> int:
        return sum(row[side][backend].startswith(verdict) for row in tried.values())

    yield f"Of the database's {len(rows)} entries, {len(tried)} have samples that can be compared.\n"
    yield "| backend | Enginesmith deploys | wrong | the stock exporter deploys | wrong |\n|---|---|---|---|---|"
    for backend, title in TITLES.items():
        cells = []
        for side in ("ours", "stock"):
            fine = count(side, backend, FINE)
            cells += [f"{fine} ({fine / len(tried):.1%})", str(count(side, backend, WRONG))]
        yield f"| {title} | {' | '.join(cells)} |"
    groups = collections.defaultdict(list)
    for name, row in tried.items():
        if failing := [title for backend, title in TITLES.items() if row["ours"][backend] != FINE]:
            groups["every backend" if len(failing) == len(TITLES) else " and ".join(failing)].append(f"`{name}`")
    yield "\n| refused on | operators |\n|---|---|"
    yield from (
        f"| {where} | {', '.join(names)} |" for where, names in sorted(groups.items(), key=lambda g: -len(g[1]))
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=models.OPERATORS, metavar="NAME")
    parser.add_argument("--part", default="1/1", help="for several processes that share FOLDER")
    parser.add_argument("--write", type=Path, help="a page whose text after its last heading is replaced")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "results.jsonl").touch()
    part, parts = map(int, args.part.split("/"))
    names = (args.only or list(models.OPERATORS))[part - 1 :: parts]
    for name in names if args.only else ():
        record(args.folder, name, ours=None)
    run(names, args.folder.resolve())
    rows = read(args.folder)
    print(text := "\n".join(tables(rows)))
    if args.write:
        head, mark, rest = args.write.read_text().rpartition("\n## ")
        args.write.write_text(f"{head}{mark}{rest.splitlines()[0]}\n\n{text}\n")
    return int(any(one.startswith(WRONG) for row in rows.values() for one in (row.get("ours") or {}).values()))


if __name__ == "__main__":
    sys.exit(main())
