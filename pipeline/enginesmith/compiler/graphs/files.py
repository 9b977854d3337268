"""ONNX files. A model is its graph file plus, when it is large, a side file of weights."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith.core.errors import ConfigError, brief
from enginesmith.core.storage import GRAPH

EXTERNAL_FROM = 1 << 30  # protobuf stops at 2 GiB, and needs several copies of what it holds


def load(path: Path) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
    except Exception as error:
        raise ConfigError(f"{path} is not a readable ONNX file ({brief(error, 120)}); export it again") from error
    if not model.graph.outputs:
        raise ConfigError(f"{path} holds no graph; export it again")
    for tensor in _weights(model):
        if isinstance(tensor, ir.ExternalTensor) and not Path(tensor.path).is_file():
            raise ConfigError(f"{path} keeps its weights in {tensor.path}, which is missing; copy the files together")
    return model


def save(model: ir.Model, path: Path, external: bool = False) -> Path:
    common.NameFixPass()(model)
    weights = _weights(model)
    external |= weight_bytes(model) > EXTERNAL_FROM or any(isinstance(one, ir.ExternalTensor) for one in weights)
    ir.save(model, path, external_data=f"{path.name}.data" if external else None, size_threshold_bytes=1024)
    return path


@contextlib.contextmanager
def temporary(model: ir.Model) -> Iterator[Path]:
    """With a side file, which runtimes map: protobuf would copy the weights three times on each side."""
    with tempfile.TemporaryDirectory() as folder:
        yield save(model, Path(folder) / GRAPH, external=weight_bytes(model) > 1 << 22)


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _weights(model))


def _weights(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]
