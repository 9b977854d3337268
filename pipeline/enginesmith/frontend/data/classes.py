"""The names of classes, and which of the model's classes each number in a label file means."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from enginesmith.core.errors import ConfigError, brief, listing
from enginesmith.frontend.data.labels import Warn, read_lines, read_text

Names = Mapping[int, str]

_LISTS = re.compile(r"_?(classes|class_?names)\.txt|[^.].*\.(names|ya?ml)")
_INNER = re.compile(r"labels?|masks?|annotations?|(train|val|test).*")  # such a folder lies inside a data set's own
_KEY = re.compile(rb"""(?m)^[^\w ]{0,4}(names|classes)["']? *:""")
_UNNAMED = re.compile(r"(label|class)?\d*")
_UNUSED = ("na", "background", "noobject")


@dataclass(frozen=True)
class Marking:
    """What the evaluation set's labels are read for."""

    metric: str | None = "top1"
    """None for the user's function."""
    names: Sequence[str] = ()
    """Of the model's classes."""
    label_names: Names = field(default_factory=dict)
    """From a file beside a folder of labels."""


def names_in(path: Path) -> dict[int, str]:
    """One name on each line, or a YAML file's `names` or `classes`, which is a list or goes by number."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return dict(enumerate(read_lines(path)))
    if not _KEY.search(path.read_bytes()):  # some other tool's, which need not even be valid
        return {}
    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)  # so that a class called `no` or `1` stays text
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} may name the classes, but is not valid YAML: {brief(str(error), 160)}") from None
    names = content.get("names", content.get("classes")) if isinstance(content, dict) else None
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else ())
    usable = all(str(number).isdecimal() and isinstance(name, str) for number, name in pairs)
    return {int(number): name for number, name in pairs} if usable else {}


def names_beside(labels: Path) -> Names:
    """From the nearest classes.txt, obj.names or data.yaml: in a folder of labels, or at the top of its data set."""
    labels = labels.resolve()
    for folder in [labels, *labels.parents][: 3 if _INNER.fullmatch(labels.parent.name.lower()) else 2]:
        files = sorted(path for path in folder.glob("*") if _LISTS.fullmatch(path.name.lower()) and path.is_file())
        found = {path: names for path in files if (names := names_in(path))}
        if len({tuple(sorted(names.items())) for names in found.values()}) > 1:
            raise ConfigError(
                f"{folder}: {listing(path.name for path in found)} name the classes differently; put the right names, "
                f"one on each line, in {labels / 'classes.txt'}"
            )
        if found:
            return next(iter(found.values()))
    return {}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _are_named(names: Collection[str]) -> bool:
    return not all(_UNNAMED.fullmatch(_plain(name)) for name in names)


def numbering(
    where: Path, used: Collection[int], declared: Names, names: Sequence[str], count: int | None, warn: Warn
) -> dict[int, int]:
    """The model's class for each number that the labels use. One that the model does not know is left out."""
    if declared and (strange := sorted(set(used) - declared.keys())):
        raise ConfigError(
            f"{where} uses class {listing(strange)}, which its own list of {len(declared)} classes does not have; "
            "correct the labels or that list"
        )
    count = count or len(names) or None
    if _are_named(names) and _are_named(declared.values()):
        return _by_name(where, used, declared, names, warn)
    numbers = sorted(declared)
    if len(numbers) - 1 == count and numbers[0] == 0 and 0 not in used:
        del numbers[0]  # a background, or the parent of all classes that Roboflow writes
    if len(numbers) == count:
        return {number: place for place, number in enumerate(numbers)}
    both = "name the model's classes in data.classes" if _are_named(declared.values()) else _how_to_name(where, names)
    last = max([*numbers, *used], default=0)
    if count is not None and last >= count:
        raise ConfigError(
            f"{where} has class numbers up to {last}, and the model's run from 0 to {count - 1}; {both}, so that "
            "they can be matched by name"
        )
    if numbers and last + 1 != count:
        warn(
            f"{where} lists {len(numbers)} classes and the model has {count or 'an unknown number'}, so its class "
            f"numbers are taken for the model's; to match them by name, {both}"
        )
    return {number: number for number in used}


def check_objects(where: Path, classes: Collection[int], names: Sequence[str]) -> None:
    """A box in a slot that the model keeps empty shows labels that count in another way, as YOLO's 80 do for DETR."""
    for number in sorted(classes):
        if number < len(names) and _plain(names[number]) in _UNUSED:
            raise ConfigError(
                f"{where} has boxes of class {number}, which the model calls '{names[number]}', so the two number "
                f"their classes differently; {_how_to_name(where, names)}"
            )


def _how_to_name(where: Path, names: Sequence[str]) -> str:
    place = f"one on each line of {where / 'classes.txt'}" if where.is_dir() else "in `categories`"
    return f"name the labels' classes, {place}" + ("" if _are_named(names) else ", and the model's in data.classes")


def _by_name(where: Path, used: Collection[int], declared: Names, names: Sequence[str], warn: Warn) -> dict[int, int]:
    slots = collections.defaultdict(list)
    for slot, name in enumerate(names):
        slots[_plain(name)].append(slot)
    places = {number: place for place, number in enumerate(sorted(declared))}
    matches = {number: slots[_plain(name)] for number, name in declared.items() if _plain(name) in slots}
    in_order = all(places[number] in found for number, found in matches.items())
    if len(declared) == len(names) and in_order and 2 * len(matches) > len(names):
        return places  # the rest are other words for the same, as motorbike is for motorcycle
    for number in (number for number in used if len(matches.get(number, ())) > 1):
        raise ConfigError(f"{where}: the model has several classes called '{declared[number]}'; give data.classes")
    unknown = [declared[number] for number in sorted(used) if number not in matches]
    if unknown and len(unknown) == len(used):
        raise ConfigError(
            f"{where}: its classes ({listing(unknown, 3)}) are none of the model's ({listing(names, 3)}); if they are "
            "the same under other names, give the labels' names in data.classes, in the model's order"
        )
    if unknown:
        warn(f"{where}: the model has no class called {listing(unknown)}, so those labels are left out")
    return {number: found[0] for number, found in matches.items()}
