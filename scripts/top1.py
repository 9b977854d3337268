"""Classify a labelled folder through `enginesmith.load`, with each engine that runs here, beside PyTorch.

python scripts/top1.py build/resnet50 resnet50.a1_in1k IMAGES IMAGES/labels.csv

The preprocessing and the reference are timm's own, so nothing of the deploy's data stage is trusted. For an engine
that cannot run here, its graph is run instead.
"""

from __future__ import annotations

import argparse
import collections
import csv
from pathlib import Path
from typing import Any

import enginesmith
import timm
import torch
from enginesmith.compiler.graphs import files
from enginesmith.compiler.precision.simulation import open_model
from enginesmith.runtime.engine import read_report
from PIL import Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, kind in (("folder", Path), ("model", str), ("images", Path), ("labels", Path)):
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    model = timm.create_model(args.model, pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    report = read_report(args.folder)
    engines: dict[str, Any] = {"PyTorch": lambda inputs: {"logits": model(torch.from_numpy(inputs["x"])).numpy()}}
    for target in report.targets:
        if target.status == "verified":
            engines[target.name] = enginesmith.load(args.folder, target.name)
        elif target.status == "built":
            engines[f"{target.name} (graph)"] = open_model(files.load(args.folder / str(target.graph)))
    with args.labels.open(newline="") as file:
        rows = list(csv.DictReader(file))
    batches = [rows[start : start + 4] for start in range(0, len(rows), 4)]
    inputs = [
        torch.stack([transform(Image.open(args.images / row["file"]).convert("RGB")) for row in batch])
        for batch in batches
    ]
    right: collections.Counter[str] = collections.Counter()
    for name, engine in engines.items():
        for batch, x in zip(batches, inputs):
            (logits,) = engine({"x": x.numpy()}).values()
            right[name] += sum(int(row["label"]) == guess for row, guess in zip(batch, logits.argmax(1)))
        print(f"{name:32} top-1 {right[name] / len(rows):.1%} of {len(rows)}", flush=True)


if __name__ == "__main__":
    main()
