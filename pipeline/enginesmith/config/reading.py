"""YAML files to validated sections, with errors that point at a line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from enginesmith.config.schema import Config
from enginesmith.core.errors import ConfigError
from enginesmith.core.fields import Section

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000  # after aliases are expanded

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_MERGE = "tag:yaml.org,2002:merge"

S = TypeVar("S", bound=Section)
Keys = tuple[str | int, ...]


class _Loader(yaml.SafeLoader):
    depth = 0
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, self.values = self.depth + 1, self.values + 1
        _check_size(self.depth, self.values, self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


# YAML 1.1 reads 1e-3 as text.
_EXPONENT_FORM = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FORM, list("-+0123456789"))


def _check_size(depth: int, values: int, mark: Any) -> None:
    if depth > MAX_DEPTH:
        raise yaml.MarkedYAMLError(problem=f"nested deeper than the limit of {MAX_DEPTH} levels", problem_mark=mark)
    if values > MAX_VALUES:
        problem = f"over the limit of {MAX_VALUES} values, counting each use of an alias"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class Document:
    """A file's values, and the place that each came from."""

    def __init__(self, label: str, folder: Path, data: dict[str, Any] | None = None) -> None:
        self.label, self.folder = label, folder
        self.data: dict[str, Any] = data or {}
        self._places: dict[tuple[str, ...], str] = {}
        self._values = 0

    @classmethod
    def read(cls, path: Path) -> Document:
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}; give the path of a YAML file") from error
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path}: larger than the limit of 1 MiB; is this the config?")
        document = cls(str(path), path.absolute().parent)
        data = document._parse(content, (), None)
        if not isinstance(data, dict | None):
            raise ConfigError(f"{path}:1: expected `key: value` lines")
        document.data = data or {}
        return document

    def override(self, assignment: str) -> None:
        """Apply one KEY=VALUE, where KEY is dotted and may index lists."""
        place = f"--set {assignment.partition('=')[0]}"
        if not (match := re.fullmatch(r"([^=]+)=(.*)", assignment, re.DOTALL)):
            raise ConfigError(f"{place}: write it as KEY=VALUE, such as dims.batch.max=16")
        keys = tuple(re.sub(r"\[(\d+)\]", r".\1", match[1].strip()).split("."))
        holder: Any = self.data
        for depth, key in enumerate(keys, 1):
            slot: str | int = key
            if isinstance(holder, list):
                if not key.isdigit() or int(key) >= len(holder):
                    raise ConfigError(f"{place}: '{key}' must be a position from 0 to {len(holder) - 1}")
                slot = int(key)
            elif key not in holder:
                slot = next((other for other in holder if other.lower() == key.lower()), key)
                holder.setdefault(slot, None)
                self._places.setdefault(_folded(keys[:depth]), place)
            if depth == len(keys):
                holder[slot] = self._parse(match[2].encode(), keys, place)
                self._places[_folded(keys)] = place
            elif not isinstance(holder[slot], dict | list):
                holder[slot] = {}
            holder = holder[slot]

    def validate(self, section: type[S]) -> S:
        try:
            return section.model_validate(self.data, context={"folder": self.folder})
        except ValidationError as error:
            messages = dict.fromkeys(self._describe(problem) for problem in error.errors()[:5])
            raise ConfigError("\n".join(messages)) from None

    def _describe(self, problem: Any) -> str:
        keys = (*problem["loc"], *problem.get("ctx", {}).get("keys", ()))
        keys = tuple(key for key in keys if not re.match(r"constrained-|dict\[|float$|int$", str(key)))  # union arms
        message = {
            "missing": "is missing; add it",
            "model_type": "must be a mapping of `key: value` pairs",
            "misfit": problem["msg"],
        }.get(problem["type"]) or f"{problem['msg'].replace('Input should', 'must')}, not {problem['input']!r:.60}"
        known = (self._places.get(_folded(keys[:end])) for end in range(len(keys), 0, -1))
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
        return f"{next(filter(None, known), f'{self.label}:1')}: {dotted}: {message}"

    def _parse(self, content: bytes, keys: Keys, place: str | None) -> Any:
        try:
            loader = _Loader(content)
            node = loader.get_single_node()
            return None if node is None else self._convert(loader, node, keys, place)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, (error.context, error.problem)))
            if "'\\t'" in problem:
                problem = "YAML does not allow a tab here; use spaces"
            elif "'`'" in problem:
                problem = "this is a Markdown fence, not YAML; remove the ``` lines"
            elif (space := content.find(":\u00a0".encode())) >= 0:
                line, problem = content.count(b"\n", 0, space) + 1, "a no-break space follows the colon; retype it"
            elif "flow" in problem and "'{'" in problem:
                problem += '; inside {...} or [...], put a "${VARIABLE}" in quotes'
            raise ConfigError(f"{place or f'{self.label}:{line}'}: {problem}") from None
        except yaml.YAMLError as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"{place or self.label}: not text ({cause}); save it as UTF-8") from None

    def _convert(self, loader: _Loader, node: Any, keys: Keys, place: str | None) -> Any:
        self._values += 1
        _check_size(len(keys), self._values, node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            return _scalar(loader, node)

        def child(key: str | int, at: Any, value: Any) -> Any:
            self._places[_folded((*keys, key))] = place or f"{self.label}:{at.start_mark.line + 1}"
            return self._convert(loader, value, (*keys, key), place)

        if isinstance(node, yaml.SequenceNode):
            return [child(index, item, item) for index, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                given = child("<<", key, value)
                for part in given if isinstance(given, list) else [given]:
                    if not isinstance(part, dict):
                        raise yaml.MarkedYAMLError(problem="<< merges mappings only", problem_mark=key.start_mark)
                    merged = part | merged
            elif not isinstance(key, yaml.ScalarNode) or ":\u00a0" in key.value:
                raise yaml.MarkedYAMLError(problem="a key must be a plain word", problem_mark=key.start_mark)
            elif key.value in own:
                problem = f"duplicate key '{key.value}'; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            else:
                own[key.value] = child(key.value, key, value)
        return merged | own


def _folded(keys: Keys) -> tuple[str, ...]:
    return tuple(str(key).lower() for key in keys)


def _scalar(loader: _Loader, node: Any) -> Any:
    def expand(match: re.Match[str]) -> str:
        value = os.environ.get(match[1])
        if value is None and match[2] is None:
            problem = f"the environment variable {match[1]} is not set; set it, or write ${{{match[1]}:-default}}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return value or match[2] or ""

    text = _VARIABLE.sub(expand, node.value)
    tag = loader.resolve(yaml.ScalarNode, text, (True, False)) if text != node.value and not node.style else node.tag
    if tag.endswith(":timestamp"):
        return text
    try:
        return loader.construct_object(yaml.ScalarNode(tag, text, node.start_mark))
    except (ValueError, KeyError) as error:
        raise yaml.MarkedYAMLError(problem=f"cannot read '{text:.40}'", problem_mark=node.start_mark) from error


def read_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    document = Document.read(path)
    if not any(key.lower() == "name" for key in document.data):
        document.data["name"] = re.sub(r"[^\w .+-]|^\W", "_", path.stem)[:100]
    for assignment in overrides:
        document.override(assignment)
    return document.validate(Config)
