"""Weights from a file, loaded strictly."""

from __future__ import annotations

import argparse
import fnmatch
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from enginesmith.config.schema import Model
from enginesmith.core.errors import ConfigError, EnginesmithError, brief, listing, suggest

Weights = dict[str, Any]
_WRAPPERS = re.compile(r"^(?:module|model|_orig_mod)\.")
_TRAINING_STATE = re.compile(r"optim|scheduler|scaler|^callbacks|^loops|rng|^amp$", re.IGNORECASE)


def load_into(module: torch.nn.Module, path: Path, options: Model) -> None:
    own = module.state_dict()
    weights = _choose(dict(_sets(_read(path, options.trust_checkpoint))), own, path, options.checkpoint_key)
    weights = _aligned(weights, own)
    ignored = options.checkpoint_ignore
    weights = {k: v for k, v in weights.items() if k in own or not any(fnmatch.fnmatchcase(k, p) for p in ignored)}
    # safetensors keeps one name of tied weights, and old files have no batch counters.
    given = {own[key].data_ptr(): weights[key] for key in own.keys() & weights.keys() if torch.is_tensor(own[key])}
    for key in own.keys() - weights.keys():
        if key.endswith("num_batches_tracked"):
            weights[key] = own[key]
        elif torch.is_tensor(own[key]) and own[key].data_ptr() in given:
            weights[key] = given[own[key].data_ptr()]
    shapes = (
        (key, getattr(weights[key], "shape", ()), getattr(own[key], "shape", ())) for key in own if key in weights
    )
    faults = {
        "missing": [key for key in own if key not in weights],
        "unexpected": [key for key in weights if key not in own],
        "misshapen": [f"{key} ({list(have)}, not {list(want)})" for key, have, want in shapes if have != want],
    }
    if lines := [f"\n  {len(keys)} {kind}: {listing(keys, 8)}" for kind, keys in faults.items() if keys]:
        advice = "Check model.args; keys that only training used can be named in model.checkpoint_ignore"
        raise EnginesmithError(f"{path} does not fit the model:{''.join(lines)}\n{advice}")
    module.load_state_dict(weights, strict=True)


def _read(path: Path, trusted: bool) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=not trusted)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (held := re.search(r"GLOBAL (\S+)", str(error))):
            raise EnginesmithError(
                f"{path} holds a Python object ({held[1]}), and loading that can run code. If you trust the file, set "
                "model.trust_checkpoint: true"
            ) from error
        raise EnginesmithError(f"{path} is not a readable checkpoint ({brief(error, 120)}); is it whole?") from error


def _sets(content: Any, key: str = "") -> Iterator[tuple[str, Weights]]:
    """Every mapping of names to tensors in the file, by its dotted key."""
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        return
    if tensors := {name: value for name, value in content.items() if isinstance(name, str) and torch.is_tensor(value)}:
        yield key, tensors
    for name, value in content.items():
        if not _TRAINING_STATE.search(str(name)) and key.count(".") < 4:
            yield from _sets(value, f"{key}.{name}".lstrip("."))


def _choose(sets: dict[str, Weights], own: Weights, path: Path, chosen: str | None) -> Weights:
    # A Lightning module keeps each of its networks under a prefix of one state_dict.
    for key, weights in list(sets.items()):
        prefixes = {name.partition(".")[0] for name in weights if "." in name}
        parts = {f"{key}.{p}".lstrip("."): _below(weights, p) for p in prefixes}
        whole = {name: part for name, part in parts.items() if own.keys() <= _aligned(part, own).keys()}
        if len(whole) > 1 or (chosen and not own.keys() <= _aligned(weights, own).keys()):
            sets |= whole
            if len(whole) > 1:
                del sets[key]
    if chosen is not None:
        matches = [key for key in sets if key == chosen] or [key for key in sets if f".{chosen}." in f".{key}."]
        if len(matches) != 1:
            raise ConfigError(
                f"model.checkpoint_key: {path} has no set '{chosen}'; {suggest(chosen, filter(None, sets))}"
            )
        return sets[matches[0]]
    if not sets:
        raise EnginesmithError(f"{path} holds no weights")
    fitting = [key for key, weights in sets.items() if own.keys() & _aligned(weights, own).keys()]
    if len(fitting) > 1:
        raise ConfigError(
            f"{path} holds several sets of weights: {listing(fitting)}. Choose one with model.checkpoint_key"
        )
    return sets[fitting[0]] if fitting else max(sets.values(), key=len)


def _below(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(f"{prefix}."): value for name, value in weights.items() if name.startswith(f"{prefix}.")}


def _aligned(weights: Weights, own: Weights) -> Weights:
    """Match names up to the prefixes of DataParallel, Lightning and torch.compile, on either side."""

    def bare(name: str) -> str:
        name = name.replace("._orig_mod.", ".")
        return bare(name[match.end() :]) if (match := _WRAPPERS.match(name)) else name

    targets = {bare(name): name for name in own}
    renamed = {name if name in own else targets.get(bare(name), bare(name)): value for name, value in weights.items()}
    return renamed if len(renamed) == len(weights) and len(targets) == len(own) else weights
