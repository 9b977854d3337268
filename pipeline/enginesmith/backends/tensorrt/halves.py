"""A plan cannot be cut once it is built, so an encoder-decoder graph becomes two."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from enginesmith.backends import halving
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Point, Signature, TensorSpec
from enginesmith.core.samples import corner
from enginesmith.core.storage import graph_files
from enginesmith.core.targets import Dim


def written(graph: Path, signature: Signature, folder: Path) -> list[Path]:
    """The encoder's graph and the step's."""
    paths = [folder / "encoder.onnx", folder / "step.onnx"]
    for path, half in zip(paths, halving.of_onnx(graph, signature.source)):
        path.write_bytes(half)
    for side_file in graph_files(graph)[1:]:
        shutil.copyfile(side_file, folder / side_file.name)
    return paths


def of_step(signature: Signature, network: Any) -> Signature:
    """With the encoder's results as further inputs. Its network says how large they are at each profile's sizes."""
    specs, step = {spec.name: spec for spec in signature.inputs}, signature.model_copy(deep=True)

    def shapes(point: Point) -> dict[str, tuple[int, ...]]:
        for tensor in map(network.get_input, range(network.num_inputs)):
            tensor.shape = specs[tensor.name].at(point)
        return {one.name: tuple(one.shape) for one in map(network.get_output, range(network.num_outputs))}

    profiles = range(max(len(dim.opt) for dim in signature.dims.values()))
    least, most = (shapes(corner(signature.dims, end)) for end in ("min", "max"))
    usual = [shapes(corner(signature.dims, "opt", profile)) for profile in profiles]
    for name, shape in least.items():
        if min(shape, default=0) < 0:
            raise EnginesmithError(f"TensorRT cannot tell the size of the encoder's result '{name}' from its inputs'")
        sizes: list[int | str] = [f"{name}_{axis}" for axis in range(len(shape))]
        step.inputs.append(TensorSpec(name=name, dtype="float32", shape=sizes))
        for axis, size in enumerate(map(str, sizes)):
            step.dims[size] = Dim(min=shape[axis], opt=[one[name][axis] for one in usual], max=most[name][axis])
    return step
