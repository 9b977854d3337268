"""Write docs/config.md and the JSON Schema that editors read, from the config's classes."""

from __future__ import annotations

import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from enginesmith.backends import BUILT_IN
from enginesmith.config.schema import Config
from enginesmith.core.fields import Section
from enginesmith.nightly.plan import Plan

DOCS = Path(__file__).parent.parent / "docs"
HEAD = """\
# Config reference

A config is one YAML file for one model. This one asks for two engines of a timm classifier, each for batches of 1 to 8:

```yaml
model: {source: "timm:resnet18"}
dims:
  batch: {min: 1, opt: 1, max: 8}
targets:
  - {backend: openvino, precision: fp32}
  - {backend: tensorrt, precision: fp16, optional: true}
```

Only `model.source` is always needed, and [the walk-through](walkthrough.md#2-write-the-config) has a fuller example. A
*target* is one engine to make: a runtime (its *backend*), a precision and a device. `dims` gives the range of each size
that a shape names. A *factory* is a function or class of yours, written `file.py:name` or `package.module:name`. A
*hub source* is one that starts with `timm:`, `torchvision:` or `hf:`.

- Paths are relative to the file. Unknown and duplicate keys are errors. Keys and fixed words match in any letter case.
- `${VAR}` and `${VAR:-default}` are replaced from the environment. Inside `{...}` or `[...]` they need quotes.
- `--set KEY=VALUE` changes one key for one run, as in `--set dims.batch.max=16` or `--set targets.0.precision=fp16`.
- A file may have 1 MiB, 32 levels of nesting and 50,000 values, with each use of an alias counted. One input may have
  2 GiB at its largest sizes.
- For completion in an editor, start the file with `# yaml-language-server: $schema=PATH/docs/config.schema.json`.

In the tables, a dot stands for nesting, `NAME` for a name that you choose, and `targets[]` for each item of that list.
A backend's options go under a target's `options`. `scripts/config_reference.py` writes this page from the code.
"""


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)


def _shown(value: Any) -> str:
    return "1/255" if value == 1 / 255 else json.dumps(value).strip('"')


def rows(section: type[Section], prefix: str, seen: dict[type[Section], str]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner = _section_in(field.annotation)
        shown = type(field.default) in (bool, int, float, str, list) and "default" not in (field.description or "")
        default = f"`{_shown(field.default)}`" if shown and field.default not in ("", []) else ""
        same = f" The keys are those of `{seen[inner]}`." if inner in seen else ""
        if field.description or same:
            yield f"| `{prefix}{name}` | {default} | {field.description or ''}{same} |"
        if inner and inner not in seen:
            each = {"dict": ".NAME", "list": "[]"}.get(getattr(field.annotation, "__name__", ""), "")
            seen[inner] = f"{prefix}{name}{each}"
            yield from rows(inner, f"{seen[inner]}.", seen)


def reference() -> str:
    tables: dict[str, type[Section]] = {"A model's config": Config}
    tables |= {f"Options of {name}": backend.options for name, backend in BUILT_IN.items()} | {"A nightly plan": Plan}
    parts = (
        f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n" + "\n".join(rows(section, "", {})) + "\n"
        for title, section in tables.items()
    )
    return HEAD + "".join(parts)


def schema() -> str:
    found = Config.model_json_schema()
    definitions, keys = found["$defs"], found["properties"]
    # What the readers accept beside the types that they store.
    keys["benchmark"] = {"anyOf": [{"type": "boolean"}, {"$ref": "#/$defs/Benchmark"}]}
    for definition in definitions.values():
        for key, value in definition["properties"].items():
            forms = value.get("anyOf", [value])
            if (
                many := next((form for form in forms if form.get("type") == "array" and "items" in form), None)
            ) and key != "shape":
                definition["properties"][key] = {
                    "anyOf": [*forms, many["items"]],
                    "description": value.get("description", ""),
                }
    return json.dumps(found, indent=1) + "\n"


if __name__ == "__main__":
    (DOCS / "config.md").write_text(reference(), encoding="utf-8")
    (DOCS / "config.schema.json").write_text(schema(), encoding="utf-8")
