"""Deploy the smallest model of timm's and torchvision's families, and check each engine on fresh inputs.

python scripts/sweep.py --families 60 --seed 0

Random weights, a dynamic batch, FP32, three backends. Results are appended to WORK/results.jsonl, and a second run
goes on from there. --table writes docs/sweep.md from them.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import shutil
import time
from pathlib import Path
from typing import Any

import enginesmith
import numpy as np
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.config.schema import Config
from enginesmith.core.samples import generate
from enginesmith.jobs import workers
from enginesmith.measure.parity import largest_error
from enginesmith.stages import deploy

BACKENDS = ("onnxruntime", "openvino", "tensorrt-rtx")
PAGE = Path(__file__).parent.parent / "docs/sweep.md"


def families() -> dict[str, list[str]]:
    import timm
    from torchvision import models

    found = collections.defaultdict(list)
    for module in timm.list_modules():
        found[f"timm/{module}"] = [f"timm:{name}" for name in timm.list_models(module=module)]
    for package in (models, models.segmentation, models.optical_flow):
        for name in models.list_models(module=package):
            found[f"torchvision/{models.get_model_builder(name).__module__.rpartition('.')[2]}"].append(
                f"torchvision:{name}"
            )
    return {family: members for family, members in found.items() if members}


def smallest(members: list[str]) -> str:
    import timm
    import torch
    from torchvision import models

    def parameters(source: str) -> float:
        hub, name = source.split(":")
        if hub == "torchvision":
            return float(next(iter(models.get_model_weights(name))).meta["num_params"])
        with contextlib.suppress(Exception), torch.device("meta"):  # a few read tensors' values while they are built
            return float(sum(parameter.numel() for parameter in timm.create_model(name).parameters()))
        return float("inf")

    return min(members, key=parameters)


def settings_for(source: str, max_side: int | None) -> dict[str, Any]:
    """The model's own input size, or `max_side` where that is smaller and the model runs at it."""
    from enginesmith.frontend.sources.on_cpu import OnCpu
    from enginesmith.frontend.sources.subject import load_source

    own: dict[str, Any] = {"model": {"source": source, "pretrained": False}, "dims": {"batch": {"min": 1, "max": 3}}}
    if max_side is None:
        return own
    import torch

    for side, sized in itertools.product((max_side, max_side * 3 // 4), (False, True)):
        args = {"img_size": side} if sized else {}
        with contextlib.suppress(Exception), torch.no_grad():
            model = own["model"] | {"args": args}
            found = load_source(Config.model_validate({"model": model}), OnCpu())
            if any(int(spec.shape[-1]) <= side for spec in found.inputs.values()) and not args:
                return own
            shapes = {name: {"shape": [*spec.shape[:2], side, side]} for name, spec in found.inputs.items()}
            found.module(*(torch.zeros(1, int(spec.shape[1]), side, side) for spec in found.inputs.values()))
            return own | {"model": model, "inputs": shapes}
    return own


def recheck(config: Config, out: Path) -> dict[str, float]:
    """Each engine against a new copy of the model, on an input that the deploy never saw."""
    from enginesmith.frontend.sources.subject import Subject
    from enginesmith.runtime.engine import read_report

    report, subject, errors = read_report(out), Subject(config), {}
    inputs = generate(report.signature, {"batch": 2}, np.random.default_rng(99))
    want = subject.run(inputs)
    for target in (target for target in report.targets if target.status != "failed"):
        run: Any = (
            enginesmith.load(out, target.name)
            if target.status == "verified"
            else onnxruntime.open_graph(out / str(target.graph))
        )
        got = run(inputs)
        errors[target.backend] = max(
            largest_error(got[name], want[name]) / (target.parity.outputs[name].limit or 1) for name in want
        )
    return errors


def matrix_misses(out: Path, found: list[Any]) -> list[str]:
    """Gaps that the deploy met, with trials on, and that the matrix alone does not name."""
    from enginesmith.config.targets import Target
    from enginesmith.stages import lowering

    subjects = [(Target.model_validate({"backend": backend}), None) for backend in BACKENDS]
    alone = {
        (f.backend, f.node)
        for group in lowering.check(out / "bundle/model.onnx", subjects, True, trials=False)
        for f in group
    }
    return sorted(
        {f"{finding.backend} {finding.op}" for finding in found if (finding.backend, finding.node) not in alone}
    )


def try_family(members: list[str], work: Path, max_side: int | None, pool: workers.Pool) -> dict[str, Any]:
    start, source = time.monotonic(), workers.forked(lambda: smallest(members))
    settings = workers.forked(lambda: settings_for(source, max_side))
    config = Config.model_validate(
        settings | {"targets": [{"backend": backend} for backend in BACKENDS], "benchmark": False}
    )
    scratch = work / f"scratch-{os.getpid()}"
    os.environ["ENGINESMITH_CACHE"] = str(scratch / "cache")
    try:
        report = deploy.deploy(config, scratch / "out", pool=pool).report
        row: dict[str, Any] = {
            "source": source,
            "route": report.route,
            "reason": report.reason,
            "wrong": [],
            "missed": [],
        }
        if report.route:
            excess, row["missed"] = workers.forked(
                lambda: (recheck(config, scratch / "out"), matrix_misses(scratch / "out", report.findings))
            )
            row["wrong"] = [backend for backend, ratio in excess.items() if ratio > 1]
        if report.reason:
            shutil.copyfile(scratch / "out/deploy.log", work / f"{source.partition(':')[2]}.log")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    row["side"] = (
        settings["inputs"][report.inputs[0].name]["shape"][-1] if "inputs" in settings and report.inputs else None
    )
    row["errors"] = {
        target.backend: None if target.status == "failed" else target.parity.error for target in report.targets
    }
    row["changes"] = sorted({repair.name for repair in report.repairs} | {finding.op for finding in report.findings})
    return row | {"seconds": round(time.monotonic() - start)}


def table(rows: list[dict[str, Any]], seed: int) -> str:
    counts = [sum(bool(row[key]) for row in rows) for key in ("reason", "wrong", "missed")]
    lines = [
        "# Model sweep\n",
        f"`python scripts/sweep.py --families {len(rows)} --seed {seed} "
        "--table` draws families of timm and torchvision and",
        "deploys the smallest model of each: random weights, batch 1 to 3, "
        "FP32. Each engine is then compared with a new",
        "copy of the model on a fresh input. For TensorRT-RTX the engine is built and its graph is what runs.\n",
        "A row with a number for its input side ran under `--max-side 128`, which saves time on a small machine.\n",
        f"**{len(rows)} families: {counts[0]} failed, {counts[1]} wrong.** "
        f"Gaps that the matrix alone missed: {counts[2]}.\n",
        "| model | input side | route | "
        f"{' | '.join(f'error, {backend}' for backend in BACKENDS)} | repairs and rewrites |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in sorted(rows, key=lambda row: row["source"]):
        errors = (
            "**failed**" if row["errors"][backend] is None else f"{row['errors'][backend]:.0e}" for backend in BACKENDS
        )
        lines.append(
            f"| `{row['source']}` | {row.get('side') or 'own'} | {row['route']} | "
            f"{' | '.join(errors)} | {', '.join(row['changes'])} |"
        )
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--families", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("build/sweep"))
    parser.add_argument(
        "--max-side", type=int, help="shrink larger inputs to this, where the model allows, to save time"
    )
    parser.add_argument("--retry", action="store_true", help="try the failed families again")
    parser.add_argument("--backwards", action="store_true", help="start at the other end, for a second process")
    parser.add_argument("--table", action="store_true")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    (results := args.work / "results.jsonl").touch()

    def done() -> dict[str, Any]:
        return {row["family"]: row for row in map(json.loads, results.read_text().splitlines())}

    known = families()
    drawn = random.Random(args.seed).sample(sorted(known), len(known))[: args.families]
    with workers.Pool() as pool:
        for family in reversed(drawn) if args.backwards else drawn:
            if (row := done().get(family)) is None or (args.retry and (row["reason"] or row["wrong"] or row["missed"])):
                row = {"family": family} | try_family(known[family], args.work.absolute(), args.max_side, pool)
                with results.open("a") as sink:
                    print(json.dumps(row), file=sink)
                print(
                    f"{row['source']:50} {row['seconds']:4} s  "
                    f"{row['reason'] or row['wrong'] or row['missed'] or 'ok'}",
                    flush=True,
                )
    if args.table:
        PAGE.write_text(table([done()[family] for family in drawn], args.seed), encoding="utf-8")


if __name__ == "__main__":
    main()
