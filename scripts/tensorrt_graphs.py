"""The table in docs/tensorrt-graphs.md: what TensorRT-RTX makes of our graphs and of the stock ones. It needs no GPU.

The exit status is 1 if one of ours has more layers, or fewer fused attentions.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import onnx
from contenders import MODELS, Contenders
from enginesmith.cli.console import LiveProgress
from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.folding import fold_as_transposed_convolution
from enginesmith.config.reading import Document
from enginesmith.config.schema import Config
from enginesmith.config.targets import Target
from enginesmith.core.storage import GRAPH
from enginesmith.jobs.run import Run, started
from enginesmith.stages import graphs, reduction
from enginesmith.stages.data import Data
from enginesmith.stages.model import Export
from enginesmith.stages.results import Results
from onnxruntime.transformers import float16, onnx_model
from tensorrt_layers import layers

TITLES = {"volo": "VOLO-D1", "vit": "ViT-B/16", "distilbert": "DistilBERT"}
PRECISIONS = ["fp32", "fp16", "int8"]


class Graphs(Contenders):
    """A deploy's own steps, as far as the graph. INT8 is calibrated on random numbers, which does for counting."""

    def __init__(self, run: Run, name: str, options: argparse.Namespace) -> None:
        self.name, self.folder, self.run = name, (options.work / name).absolute(), run
        self.folder.mkdir(parents=True, exist_ok=True)
        targets = [{"backend": "tensorrt-rtx", "precision": precision} for precision in options.precisions]
        keys = {"name": name, "model": MODELS[name], "targets": targets, "stand_ins": True}
        self.config, self._subject = Document(name, Path.cwd(), keys).validate(Config), None
        self.data = Data(run, self.config, run.do(Export.of(self.config), "export"))
        sets = self.data.sets()
        self.bundles = {one.name: self.data.whole(one, sets, self.data.summary(sets)) for one in self.config.targets}

    def both(self, target: Target) -> tuple[Path, Path]:
        """The stock graph, and ours."""
        self.bundle, exported = self.bundles[target.name], self.data.exported.files.under(GRAPH, f"{GRAPH}.data")
        ours = graphs.Lowering(self.run, target, exported, self.data.generated(target), True, True).finish(Results())
        if job := reduction.job_for(self.run, target, ours, self.bundle, None, real=False):
            ours = self.run.do(job, f"{target.name}: {target.precision} graph").files
        stock = self.stock_qdq() if target.precision == "int8" else self.stock_onnx()
        return stock if target.precision == "fp32" else self._halved(stock), ours.path

    def stock_onnx(self) -> Path:
        """TensorRT has no Col2Im, so that becomes one transposed convolution."""
        source = super().stock_onnx()

        def lower(path: Path) -> None:
            model = files.load(source)
            for node in [node for node in model.graph if node.op_type == "Col2Im"]:
                with Builder(model, node).arithmetic() as g:
                    g.replace(node, fold_as_transposed_convolution.lower(g, node))
            tidying.sweep(model)
            files.save(model, path)

        return self._made("lowered.onnx", lower)

    def _halved(self, source: Path) -> Path:
        def convert(path: Path) -> None:
            model: Any = onnx_model.OnnxModel(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True))
            model.topological_sort()
            onnx.save(model.model, path)

        return self._made(f"{source.stem}_fp16.onnx", convert)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--work", type=Path, default=Path("build/tensorrt-graphs"))
    options, worse = parser.parse_args(), False
    print("| model | precision | stock: layers | ours: layers | stock: fused attentions | ours: fused attentions |")
    print("|---|---|---|---|---|---|")
    for name in options.models:
        with started(LiveProgress(), name) as run:
            made = Graphs(run, name, options)
            for target in made.config.targets:
                with contextlib.redirect_stdout(sys.stderr):
                    found = [layers(graph, made.bundle.signature) for graph in made.both(target)]
                counts, fused = list(map(len, found)), [sum(layer.is_attention for layer in one) for one in found]
                worse |= counts[1] > counts[0] or fused[1] < fused[0]
                cells = TITLES[name], target.precision.upper(), *counts, *fused
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    return worse


if __name__ == "__main__":
    sys.exit(main())
