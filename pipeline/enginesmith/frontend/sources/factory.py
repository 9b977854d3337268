"""file.py:factory and package.module:factory"""

from __future__ import annotations

import argparse
import inspect
from typing import Any

import torch

from enginesmith.config.schema import Blueprint
from enginesmith.core import usercode
from enginesmith.core.errors import ConfigError
from enginesmith.frontend.sources.base import Source

_NAMESPACE_NAMES = {"args", "opt", "opts", "options", "cfg", "config", "hparams", "params", "flags"}


def load(reference: str, config: Blueprint) -> Source:
    factory = usercode.resolve(reference)
    if isinstance(factory, torch.nn.Module):
        return Source(factory)
    if not callable(factory):
        raise ConfigError(f"model.source: {reference} is a {type(factory).__name__}; name a function or class")
    signature, args = inspect.signature(factory), config.model.args
    positional, keywords = _arguments(signature, args)
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise ConfigError(f"model.args do not fit {reference}{signature}: {error}") from None
    module = factory(*positional, **keywords)
    if isinstance(module, tuple):  # (model, criterion, ...) is common in training code
        module = module[0] if module else None
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"model.source: {reference} returned a {type(module).__name__}, not a torch.nn.Module")
    return Source(module)


def _arguments(signature: inspect.Signature, args: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Keywords, unless the factory wants parsed command-line options."""
    parameters = list(signature.parameters.values())
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if len(required) == 1 and required[0].name not in args:
        hinted = required[0].name in _NAMESPACE_NAMES or "Namespace" in str(required[0].annotation)
        if hinted or len(args) > len(parameters):
            return [_namespace(args)], {}
    wanted = {p.name for p in parameters if "Namespace" in str(p.annotation)}
    return [], {key: _namespace(value) if key in wanted else value for key, value in args.items()}


def _namespace(value: Any) -> Any:
    return argparse.Namespace(**value) if isinstance(value, dict) else value
