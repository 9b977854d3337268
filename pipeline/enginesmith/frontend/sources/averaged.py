"""Further copies of a model's weights in a checkpoint, in the forms that EMA and SWA libraries keep them."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

Weights = dict[str, Any]
_AVERAGED = re.compile(
    r"(?<![a-z])(ema|swa|ax)(?![a-z])|shadow|averag|polyak|avg_?(model|param|weight)|(model|net)_?avg"
)
_COUNTERS = {"n_averaged", "num_updates", "updates", "decay", "step", "steps", "initted"}
_WRAPPERS = re.compile(r"^(?:module|model|_orig_mod)\.")
_DEEPEST = 8


def bare(name: str) -> str:
    """A weight's name without the prefixes of DataParallel, Lightning and torch.compile."""
    name = name.replace("._orig_mod.", ".")
    return bare(name[match.end() :]) if (match := _WRAPPERS.match(name)) else name


def is_averaged(key: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", key)
    return bool(_AVERAGED.search(words.lower()))


def is_counter(name: str, value: Any) -> bool:
    return name.rpartition(".")[2] in _COUNTERS and value.numel() == 1


def copies(content: Any, module: torch.nn.Module) -> dict[str, Weights]:
    """Each copy of the parameters by its dotted key. Averaged weights that cannot be matched to them give no items."""
    own = {name: value for name, value in module.state_dict().items() if torch.is_tensor(value)}
    parameters = dict(module.named_parameters())
    trained = [name for name, value in parameters.items() if value.requires_grad] or list(parameters)
    orders = (list(parameters), trained, list(own), [name for name in own if own[name].is_floating_point()])
    shapes = {value.shape for value in parameters.values()}
    found: dict[str, Weights] = {}
    for key, tensors in _places(content) if trained else ():
        matched = dict(_by_name(tensors, own, trained))
        matched |= _by_order(tensors, own, orders)
        if not any(map(is_averaged, (*matched, *own))):
            for name, value in tensors.items():
                if value.shape in shapes and is_averaged(name):
                    matched[name.partition(".")[0]] = {}
                    break
        if not matched and is_averaged(key) and any(value.shape in shapes for value in tensors.values()):
            matched = {"": {}}
        found |= {f"{key}.{affix}".strip("."): weights for affix, weights in matched.items()}
    return found


def _places(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Weights]]:
    """Every collection of tensors. Those of a list are named by their places in it."""
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    elif isinstance(content, list | tuple):
        content = dict(enumerate(content))
    elif not isinstance(content, Mapping):
        content = {} if torch.is_tensor(content) or callable(content) else getattr(content, "__dict__", {})
    if not content or len(path) > _DEEPEST:
        return
    if all(isinstance(name, int) and isinstance(value, Mapping) for name, value in content.items()):
        # An optimiser keeps its average in the state of each parameter.
        fields = [name for name, value in next(iter(content.values())).items() if torch.is_tensor(value)]
        averages = [name for name in fields if is_averaged(str(name))]
        if len(content) > 1 and averages and all("." not in str(name) for name in fields):
            states = [content[index] for index in sorted(content)]
            content = {name: [state.get(name) for state in states] for name in averages}
    if tensors := {str(name): value for name, value in content.items() if torch.is_tensor(value)}:
        yield ".".join(path), tensors
    for name, value in content.items():
        yield from _places(value, (*path, str(name)))


def _by_name(tensors: Weights, own: Weights, trained: list[str]) -> Iterator[tuple[str, Weights]]:
    """Copies whose names are the model's with something before or after. A buffer's name cannot hold dots."""
    for dot in (".", "_", ""):
        spelt = {name: bare(name).replace(".", dot) for name in own}
        for key in tensors if trained[0] in spelt else ():
            before, anchor, after = key.rpartition(spelt[trained[0]])
            if not anchor:
                continue
            weights = {name: tensors[at] for name in own if (at := before + spelt[name] + after) in tensors}
            if all(name in weights and weights[name].shape == own[name].shape for name in trained):
                used = {before + spelt[name] + after for name in own}
                for at in (at for at in tensors if at not in used and at.startswith(before) and at.endswith(after)):
                    if not is_averaged(name := at.removeprefix(before).removesuffix(after)):
                        weights.setdefault(name, tensors[at])  # so that loading finds a layer that the model lacks
                yield (before + after).strip("._/"), weights


def _by_order(tensors: Weights, own: Weights, orders: Iterable[list[str]]) -> Iterator[tuple[str, Weights]]:
    """Copies whose tensors are only numbered, and have the model's shapes in one of these orders."""
    lists = collections.defaultdict(list)
    for key, value in sorted(tensors.items(), key=lambda item: (len(item[0]), item[0])):  # 9 comes before 10
        before, _, number = key.rpartition(".")
        if number.isdecimal():
            lists[before].append(value)
    for before, values in lists.items():
        for order in orders:
            if [own[name].shape for name in order if name in own] == [value.shape for value in values]:
                yield before, dict(zip(order, values))
                break
