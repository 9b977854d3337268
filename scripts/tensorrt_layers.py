"""The layers that TensorRT-RTX's compiler makes of a graph, which it tells without a GPU.

python scripts/tensorrt_layers.py build/digits tensorrt-rtx-fp16
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import tensorrt_rtx as trt
from enginesmith.backends import TENSORRT_RTX
from enginesmith.backends.tensorrt import driver
from enginesmith.core.records import Signature
from enginesmith.cuda.runner import logger_for
from enginesmith.runtime.engine import read_report


class Layer(NamedTuple):
    kind: str
    name: str
    """A fused kernel is named after its steps, such as FcAddRelu."""
    nodes: list[str]

    @property
    def is_attention(self) -> bool:
        """`_gemm_mha_v2`, or `_gemv_mha_v1` for a single query."""
        return bool(re.match(r"_gem[mv]_mha_v\d", self.name))


def layers(graph: Path, signature: Signature) -> list[Layer]:
    """The product's own build, asked for a detailed log. Without a GPU there is no engine to inspect."""
    said, logger = list[str](), type(logger_for(trt))
    build, log = trt.Builder.build_serialized_network, logger.log

    def in_detail(builder: Any, network: Any, config: Any) -> Any:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        return build(builder, network, config)

    def listen(self: Any, severity: Any, message: str) -> None:
        said.append(message)
        log(self, severity, message)

    with (
        mock.patch.object(trt.Builder, "build_serialized_network", in_detail),
        mock.patch.object(logger, "log", listen),
    ):
        driver.output_shapes(graph, TENSORRT_RTX.setup(), signature.model_copy(update={"outputs": []}))
    (listing,) = (message for message in said if message.startswith("Layers:"))
    return [
        Layer(kind, re.sub(r"^__myl_|_myl\d.*", "", name), re.findall(r"\[ONNX Layer: (.*?)\]", rest))
        for name, kind, rest in re.findall(r"^Name: (.*?), LayerType: (\w+)(.*)", listing, re.MULTILINE)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a deploy's output folder")
    parser.add_argument("target")
    options = parser.parse_args()
    report = read_report(options.folder)
    targets = {target.name: target for target in report.targets if target.graph}
    if (target := targets.get(options.target)) is None:
        parser.error(f"the targets with a graph are {', '.join(targets)}")
    for layer in layers(options.folder / str(target.graph), report.signature.narrowed(target.dims)):
        print(f"{layer.kind:15} {layer.name}  {' '.join(layer.nodes)}")


if __name__ == "__main__":
    main()
