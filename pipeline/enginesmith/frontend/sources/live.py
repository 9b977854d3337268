"""A module that lives in the caller's process. It reaches the workers as a pickle, which is gone after the deploy."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from enginesmith.core.errors import ConfigError, brief
from enginesmith.frontend.sources import nesting


def load(file: str) -> Any:
    return torch.load(file, map_location="cpu", weights_only=False)


def settings(module: Any, examples: Any, keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config's keys for this module. With `dims.batch`, the examples' first axis is the batch."""
    if examples is None and "inputs" not in keys:
        raise ConfigError("deploy: a live module needs example_inputs=, such as example_inputs=(images,)")
    try:
        torch.save(module, path := folder / "module.pickle", pickle_module=cloudpickle)  # also for a notebook's classes
    except Exception as error:
        raise ConfigError(
            f"deploy: the module cannot be pickled ({brief(error, 200)}); name its factory in a config"
        ) from error
    given = _named(module, examples) if examples is not None else {}
    named = dict(leaf for name, value in given.items() for leaf in nesting.flattened(name, value))
    tensors = {name: torch.as_tensor(value) for name, value in named.items() if hasattr(value, "__array__")}
    model = {
        "source": f"{__name__}:load",
        "args": {"file": str(path)},
        "call_args": {name: value for name, value in named.items() if name not in tensors},
        "python_path": [os.path.abspath(entry) for entry in sys.path if os.path.isdir(entry or ".")],
    }
    inputs = {name: _input(tensor, "batch" in (keys.get("dims") or ())) for name, tensor in tensors.items()}
    own = {"model": model | (keys.get("model") or {}), "inputs": inputs | (keys.get("inputs") or {})}
    return {"name": type(module).__name__.strip("_") or "model"} | keys | own


def _named(module: Any, examples: Any) -> dict[str, Any]:
    if isinstance(examples, Mapping):
        return dict(examples)
    values = examples if isinstance(examples, tuple | list) else [examples]
    parameters = inspect.signature(module.forward).parameters.values()
    names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return {names[index] if index < len(names) else f"input_{index}": value for index, value in enumerate(values)}


def _input(example: Any, batched: bool) -> dict[str, Any]:
    shape = ["batch", *example.shape[1:]] if batched and example.ndim else list(example.shape)
    spec: dict[str, Any] = {"shape": shape, "dtype": str(example.dtype).removeprefix("torch.")}
    has_values = example.numel() and example.dtype != torch.bool
    if has_values and (low := example.min().item()) < (high := example.max().item()):
        spec["range"] = (low, high)  # a flat example, such as zeros, says nothing of the range
    return spec
