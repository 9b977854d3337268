"""What `enginesmith init` can find out about a model."""

from __future__ import annotations

import contextlib
import inspect
from pathlib import Path
from typing import Any

from enginesmith.config.schema import Blueprint, Input
from enginesmith.core.errors import ConfigError, EnginesmithError
from enginesmith.core.records import Record
from enginesmith.frontend.sources import ranges
from enginesmith.frontend.sources.base import DEFAULT_BATCH
from enginesmith.frontend.sources.recognition import Recognised, recognise


class Description(Record):
    inputs: dict[str, dict[str, Any]] = {}
    dims: dict[str, dict[str, int] | None] = {}
    unknown_inputs: list[str] = []
    """Parameters whose shapes could not be found."""
    guessed: bool = False
    takes: str | None = None
    preprocess: dict[str, Any] = {}
    no_weights: str | None = None
    needs_args: str | None = None
    steps: Recognised = Recognised()


def describe(config: Blueprint) -> Description:
    result = Description()
    if config.model.kind == "onnx":
        from enginesmith.compiler.graphs import files
        from enginesmith.frontend.export import from_onnx, lookups

        source = from_onnx.describe(model := files.load(Path(config.model.source)))
        for name, rows in lookups.rows_indexed(model).items():
            if spec := source.inputs.get(name):
                source.inputs[name] = spec.model_copy(update={"range": ranges.of_table(rows, spec.dtype)})
    else:
        from enginesmith.frontend.sources.on_cpu import OnCpu
        from enginesmith.frontend.sources.subject import load_source

        try:
            source = load_source(config.model_copy(update={"stand_ins": True}), OnCpu())
        except EnginesmithError as error:
            if config.model.kind != "factory" or (isinstance(error, ConfigError) and "model.args" not in str(error)):
                raise
            return Description(needs_args=str(error), unknown_inputs=["x"])
        result.steps = recognise(source, config)
        names = [] if source.inputs else _parameters(source.module)
        if len(names) == 1 and (guess := _guess(source.module, names[0])):
            source.inputs, source.dims, result.guessed = {names[0]: guess}, {"batch": DEFAULT_BATCH}, True
        else:
            result.unknown_inputs = names
    result.inputs = {name: spec.model_dump(mode="json", exclude_none=True) for name, spec in source.inputs.items()}
    sizes = [size for spec in source.inputs.values() for size in spec.shape if isinstance(size, str)]
    for size in sizes + (["height", "width"] if result.steps.wrap.get("before") else []):
        dim = source.dims.get(size)
        result.dims[size] = {"min": dim.min, "opt": dim.opt[0], "max": dim.max} if dim else None
    if source.preprocessor:
        result.takes, result.preprocess = source.preprocessor.takes, source.preprocessor.description
    result.no_weights = source.stand_in
    return result


def _parameters(module: Any) -> list[str]:
    if hasattr(module.forward, "schema"):
        return [argument.name for argument in module.forward.schema.arguments[1:] if not argument.has_default_value()]
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name] or ["x"]


def _guess(module: Any, name: str) -> Input | None:
    """Take the shape from the first layer, and keep it only if the model runs on it."""
    import torch

    from enginesmith.frontend.sources import tables

    weight = next((parameter for parameter in module.parameters() if parameter.ndim > 1), None)
    if weight is None:
        return None
    if any(isinstance(layer, torch.nn.Embedding) for layer in module.modules()):
        with contextlib.suppress(Exception):
            rows = tables.rows_indexed(module, {name: torch.zeros(2, 16, dtype=torch.int64)}, module)
            return Input(shape=["batch", 16], dtype="int64", range=(0, rows[name] - 1))
    spatial = weight.ndim - 2
    extents = [[side] * spatial for side in (224, 256, 128, 64, 32, 28, 16) if side**spatial < 2**19]
    for extent in extents if spatial else [[]]:
        with contextlib.suppress(Exception), torch.no_grad():
            module(torch.zeros(2, weight.shape[1], *extent))
            return Input(shape=["batch", weight.shape[1], *extent], range=(-1, 1))
    return None
