"""Deploy every form of grid_sample, and show what older TensorRT parsers make of the graph and of our build.

    pip install --no-deps --target FOLDER tensorrt-rtx==VERSION tensorrt-rtx-cu13{,-bindings,-libs}==VERSION
    python scripts/older_parsers.py FOLDER [FOLDER ...]

The deploy uses the installed release, and each folder's release then parses and builds. It exits 1 on a misreading.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
import parser_readings
from enginesmith.backends.tensorrt import driver as tensorrt
from enginesmith.compiler.graphs import files, nodes
from enginesmith.config.targets import Target
from enginesmith.core.records import Report
from enginesmith.core.storage import GRAPH

FORMS = list(itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True)))
MODEL = f"""
import torch

class Sampler(torch.nn.Module):
    def forward(self, x, grid):
        return [torch.nn.functional.grid_sample(x, grid, *form) for form in {FORMS}]
"""
CONFIG = {
    "model": {"source": "sampler.py:Sampler"},
    "inputs": {"x": {"shape": ["batch", 2, 5, 6]}, "grid": {"shape": ["batch", 3, 4, 2], "range": [-1.37, 1.37]}},
    "dims": {"batch": {"min": 1, "max": 3}},
    "targets": [{"backend": "tensorrt-rtx"}, {"backend": "tensorrt", "optional": True}],
    "benchmark": False,
}


def misread(trt: Any, layers: list[Any], graph: Path) -> list[str]:
    model, by_name = files.load(graph), {layer.name: layer for layer in layers}
    samplers: list[ir.Node] = [node for node in nodes.walk(model) if node.op_type == "GridSample"]
    return [
        w for node in samplers for w in parser_readings.misread(trt, [by_name[node.name]], node, nodes.opset(model))
    ]


def inspect(out: Path) -> bool:
    """With the release that this process imports."""
    report = Report.read(out / "report.json")
    target = Target.of(report.targets[0])
    trt, exported, faults = tensorrt.library(target), out / "bundle" / GRAPH, 0
    for graph in (exported, *(out / str(one.graph) for one in report.targets)):
        layers, _alive = parser_readings.parsed(trt, graph.read_bytes())
        as_parsed = misread(trt, layers, graph)
        count = sum(trt.ILayer.type.fget(layer) == trt.LayerType.GRID_SAMPLE for layer in layers)
        as_built = built(trt, graph, report)
        print(f"{trt.__version__} {graph.relative_to(out)}: of {count} GridSample layers, ", end="")
        print(f"the parser alone misreads {len(as_parsed)} and our build {len(as_built)}")
        faults += len(as_built) + len(as_parsed) * (graph != exported)
    return not faults


def built(trt: Any, graph: Path, report: Report) -> list[str]:
    """Really build, and read the network as the builder gets it."""
    found, build = list[list[str]](), trt.Builder.build_serialized_network

    def watched(builder: Any, network: Any, config: Any) -> Any:
        found.append(misread(trt, list(network), graph))
        return build(builder, network, config)

    trt.Builder.build_serialized_network = watched
    try:
        tensorrt.compile_plan(trt, graph, Target.of(report.targets[0]), report.signature)
    finally:
        trt.Builder.build_serialized_network = build
    return found[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--inspect", action="store_true", help="the folder is a deploy; use the release on the path")
    args = parser.parse_args()
    if args.inspect:
        return not inspect(args.folders[0])
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "sampler.py").write_text(MODEL, encoding="utf-8")
        Path(scratch, "sampler.yaml").write_text(json.dumps(CONFIG), encoding="utf-8")
        command = Path(sys.executable).with_name("enginesmith")
        subprocess.run([command, "deploy", "sampler.yaml", "--out", "out"], cwd=scratch, check=True)
        statuses = []
        for folder in args.folders:
            path = os.pathsep.join(filter(None, (str(folder.resolve()), os.environ.get("PYTHONPATH"))))
            call = [sys.executable, __file__, "--inspect", f"{scratch}/out"]
            statuses.append(subprocess.run(call, env=os.environ | {"PYTHONPATH": path}).returncode)
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main())
