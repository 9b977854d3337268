"""Parameters of `forward` that are dictionaries and lists. `pair.left` is a key, and `levels.0` a first item."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils import _pytree as pytree

from enginesmith.core.errors import ConfigError

DEEPEST = 16


class Fields(dict[str, Any]):
    """A dictionary whose keys are attributes too, so that it also serves for a dataclass or a named tuple's fields."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the config's `inputs` give no '{name}' here, only {', '.join(self)}")
        return self[name]


pytree.register_pytree_node(
    Fields, lambda fields: (list(fields.values()), list(fields)), lambda values, keys: Fields(zip(keys, values))
)


def head(name: str) -> str:
    return name.partition(".")[0]


def nested(flat: Iterable[tuple[str, Any]], path: str = "") -> Any:
    groups: dict[str, list[tuple[str, Any]]] = {}
    if path.count(".") > DEEPEST:
        raise ConfigError(f"inputs.{path[:-1]}: that is deeper than the limit of {DEEPEST} levels")
    for name, value in flat:
        groups.setdefault(head(name), []).append((name.partition(".")[2], value))
    tree = Fields()
    for key, group in groups.items():
        if len(group) > 1 and not all(rest for rest, _ in group):
            raise ConfigError(f"inputs.{path}{key}: it is given both whole and in parts; keep one")
        tree[key] = nested(group, f"{path}{key}.") if group[0][0] else group[0][1]
    if not path or not all(key.isdecimal() for key in tree):
        return tree
    numbered = {int(key): value for key, value in tree.items()}
    return [numbered[at] for at in range(len(tree))] if set(numbered) == set(range(len(tree))) else numbered


def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The reverse, for a value that holds arrays. Anything else stays whole."""
    if isinstance(value, Mapping | list | tuple) and any(hasattr(x, "__array__") for x in pytree.tree_leaves(value)):
        keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        for key, item in zip(keys, value.values() if isinstance(value, Mapping) else value):
            yield from flattened(f"{name}.{key}", item)
    else:
        yield name, value
