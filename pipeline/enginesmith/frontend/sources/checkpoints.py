"""Weights from a file, loaded strictly."""

from __future__ import annotations

import argparse
import fnmatch
import pickle
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from enginesmith.config.schema import Model
from enginesmith.core.errors import ConfigError, EnginesmithError, brief, listing, suggest
from enginesmith.frontend.sources import averaged
from enginesmith.frontend.sources.averaged import Weights, bare

_TRAINING_STATE = re.compile(r"optim|scheduler|scaler|^callbacks|^loops|rng|^amp$", re.IGNORECASE)
_PATHS = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_HARMLESS = (  # under the names that each release pickles them by
    *(f"{home}.{name}" for home in ("pathlib", "pathlib._local") for name in _PATHS),
    *(f"numpy.{home}.multiarray.{name}" for home in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
)


def load_into(module: torch.nn.Module, path: Path, options: Model) -> list[str]:
    """Gives its warnings."""
    own, content, chosen = module.state_dict(), _read(path, options.trust_checkpoint), options.checkpoint_key
    copies = averaged.copies(content, module)
    weights = dict(_aligned(_choose(dict(_sets(content)), copies, own, path, chosen), own))
    taken = {id(value) for key, value in weights.items() if key in own}
    used = [key for key, copy in copies.items() if copy and all(id(copy[name]) in taken for name in own.keys() & copy)]
    others = {key: copy for key, copy in copies.items() if key not in used}
    warnings = [] if chosen else _passed_over(others, path)
    spare = {id(value) for key, copy in others.items() if averaged.is_averaged(key) for value in copy.values()}
    for key in weights.keys() - own.keys():
        ignored = any(fnmatch.fnmatchcase(key, pattern) for pattern in options.checkpoint_ignore)
        if ignored or id(weights[key]) in spare or averaged.is_counter(key, weights[key]):
            del weights[key]
    # safetensors keeps one name of tied weights, and old files have no batch counters.
    given = {own[key].data_ptr(): weights[key] for key in own.keys() & weights.keys() if torch.is_tensor(own[key])}
    for key in own.keys() - weights.keys():
        if key.endswith("num_batches_tracked"):
            weights[key] = own[key]
        elif torch.is_tensor(own[key]) and own[key].data_ptr() in given:
            weights[key] = given[own[key].data_ptr()]
    plain = {key: copy for key, copy in others.items() if copy and not averaged.is_averaged(key)}
    if chosen and len(plain) == 1:  # many libraries average only what is trained
        ((origin, rest),) = plain.items()
        trained = {name for name, value in module.named_parameters() if value.requires_grad}
        if lent := [key for key in own if key in rest and key not in weights and key not in trained]:
            weights |= {key: rest[key] for key in lent}
            lender = origin or "the model"
            warnings.append(f"{path}: '{chosen}' lacks {listing(lent, 3)}, so those of {lender} are used")
    common = [key for key in own if key in weights]
    shapes = ((key, getattr(weights[key], "shape", ()), getattr(own[key], "shape", ())) for key in common)
    faults = {
        "missing": [key for key in own if key not in weights],
        "unexpected": [key for key in weights if key not in own],
        "misshapen": [f"{key} ({list(have)}, not {list(want)})" for key, have, want in shapes if have != want],
    }
    if lines := [f"\n  {len(keys)} {kind}: {listing(keys, 8)}" for kind, keys in faults.items() if keys]:
        advice = "Check model.args; keys that only training used can be named in model.checkpoint_ignore"
        raise EnginesmithError("\n".join([f"{path} does not fit the model:{''.join(lines)}", advice, *warnings]))
    module.load_state_dict(weights, strict=True)
    return warnings


def _passed_over(others: dict[str, Weights], path: Path) -> list[str]:
    kind = "averaged (EMA or SWA)" if any(map(averaged.is_averaged, others)) else "other"
    said = f"{path} also holds {kind} weights, which are not used"
    if usable := [key for key, copy in others.items() if copy and key]:
        return [f"{said}: {listing(usable)}. Choose a set with model.checkpoint_key"]
    if unmatched := listing(filter(None, others)):
        return [f"{said}: {unmatched}. They do not match the model's parameters; to use them, save them by name"]
    return []


class _Unread:
    """Stands for a path or a NumPy value. Only tensors are wanted, so nothing is made from what the file says."""

    def __init__(self, *_: Any) -> None:
        pass

    __setstate__ = __init__


def _read(path: Path, trusted: bool) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace, *((_Unread, name) for name in _HARMLESS)]):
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


def _choose(
    sets: dict[str, Weights], copies: dict[str, Weights], own: Weights, path: Path, chosen: str | None
) -> Weights:
    # A Lightning module keeps each of its networks under a prefix of one state_dict.
    for key, weights in list(sets.items()):
        prefixes = {name.partition(".")[0] for name in weights if "." in name}
        parts = {f"{key}.{p}".lstrip("."): _below(weights, p) for p in prefixes}
        whole = {name: part for name, part in parts.items() if own.keys() <= _aligned(part, own).keys()}
        if len(whole) > 1 or (chosen and not own.keys() <= _aligned(weights, own).keys()):
            sets |= whole
            if len(whole) > 1:
                del sets[key]
    usable = {key: copy for key, copy in copies.items() if copy}
    if chosen is not None:
        named, copied = _meant(chosen, sets), _meant(chosen, usable) or [key for key in usable if chosen in key]
        if len(named) == 1 and (len(copied) != 1 or own.keys() <= _aligned(sets[named[0]], own).keys()):
            return sets[named[0]]
        if len(copied) == 1:
            return usable[copied[0]]
        if len(several := named or copied) > 1:
            raise ConfigError(f"model.checkpoint_key: '{chosen}' in {path} could be {listing(several)}; choose one")
        known = filter(None, sets | usable)
        raise ConfigError(f"model.checkpoint_key: {path} has no set '{chosen}'; {suggest(chosen, known)}")
    if not sets:
        if usable:
            raise ConfigError(f"{path} holds weights only in {listing(usable)}. Choose with model.checkpoint_key")
        raise EnginesmithError(f"{path} holds no weights")
    fitting = [key for key, weights in sets.items() if own.keys() & _aligned(weights, own).keys()]
    if len(fitting) > 1:
        fitting += [key for key in usable if averaged.is_averaged(key) and not any(_meant(k, [key]) for k in fitting)]
        raise ConfigError(
            f"{path} holds several sets of weights: {listing(fitting)}. Choose one with model.checkpoint_key"
        )
    return sets[fitting[0]] if fitting else max(sets.values(), key=len)


def _meant(chosen: str, keys: Collection[str]) -> list[str]:
    return [key for key in keys if key == chosen] or [key for key in keys if f".{chosen}." in f".{key}."]


def _below(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(f"{prefix}."): value for name, value in weights.items() if name.startswith(f"{prefix}.")}


def _aligned(weights: Weights, own: Weights) -> Weights:
    """Match names up to the prefixes of DataParallel, Lightning and torch.compile, on either side."""
    targets = {bare(name): name for name in own}
    renamed = {name if name in own else targets.get(bare(name), bare(name)): value for name, value in weights.items()}
    return renamed if len(renamed) == len(weights) and len(targets) == len(own) else weights
