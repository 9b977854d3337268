"""`enginesmith init`"""

from __future__ import annotations

import os
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from enginesmith.cli import console
from enginesmith.config.reading import Document
from enginesmith.config.schema import HUBS, Config
from enginesmith.core.errors import ConfigError, listing
from enginesmith.frontend.description import Description
from enginesmith.jobs.run import started
from enginesmith.stages.model import Describe

_RESIZING = ("input_size", "size", "crop_size", "resize_size", "interpolation", "crop_pct")
_SHOWN = (*_RESIZING, "mean", "std", "image_mean", "image_std", "tokenizer")
_LABELS = {
    "map": "instances.json}   # COCO JSON, or a folder of YOLO text files",
    "miou": "masks/}   # a mask for each photograph",
    "top1": "labels.csv}   # rows of file,label",
}


def _flow(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10_000).strip()[1:-1]


def _comment(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, 116, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")


def _wrap(wrap: dict[str, Any]) -> list[str]:
    lines = ["wrap:   # steps inside the engine"] if wrap else []
    lines += ["  before: image   # it takes uint8 RGB frames, [batch, height, width, 3]"] if "before" in wrap else []
    for kind, step in wrap.get("after", {}).items():
        lines += ["  after:", f"    {kind}: {_flow(step)}"]
        lines += ["    # mAP counts only the boxes that are kept; published figures keep nearly all"] * (
            kind == "detections"
        )
    return lines


def _data(found: Description) -> list[str]:
    if metric := found.steps.metric:
        return [
            "data:",
            f"  preprocess: {_flow(found.steps.preprocess)}",
            "  # calibration: {images: photos/}   # INT8 needs samples",
            f"  # evaluation: {{images: val/, labels: {_LABELS[metric]}",
            f"accuracy: {{metric: {metric}, max_drop: 0.01}}   # judged once there is data.evaluation",
        ]
    samples = {"texts": "texts: sentences.txt", None: "npz: samples.npz"}.get(found.takes, "images: photos/")
    lines = ["# data:   # INT8 needs samples", f"#   calibration: {{{samples}}}"]
    if shown := {key: found.preprocess[key] for key in _SHOWN if key in found.preprocess}:
        lines += _comment(f"They are preprocessed in the model's own way: {_flow(shown)}")
    return lines


def render(source: str, found: Description, trusted: bool = False) -> tuple[str, list[str]]:
    """The config's text, and the keys that the user still has to fill in."""
    lines, to_fill = [line for note in found.steps.notes for line in _comment(f"Note: {note}.")], []
    lines += ["model:", f"  source: {_flow(source)}", *["  trust_checkpoint: true"] * trusted]
    if found.needs_args:
        lines += [*_comment(found.needs_args, "  "), "  args: {}   # FILL IN: the factory's arguments"]
        to_fill.append("model.args")
    lines.append("  # checkpoint: weights.pth")
    if "before" not in found.steps.wrap:  # with frames, data.preprocess sizes the model's input
        lines.append("inputs:" + ("   # guessed from the first layer: check the sizes" if found.guessed else ""))
        lines += [f"  {_flow(name)}: {_flow(spec)}" for name, spec in found.inputs.items()]
    for name in found.unknown_inputs:
        lines.append(f"  {_flow(name)}: {{shape: [batch, FILL-IN], dtype: float32}}   # such as [batch, 3, 224, 224]")
        to_fill.append(f"inputs.{name}.shape")
    lines += _wrap(found.steps.wrap)
    dims = found.dims or ({"batch": {"min": 1, "opt": 1, "max": 8}} if found.unknown_inputs else {})
    lines += ["dims:   # the sizes that engines accept"] if dims else []
    lines += [f"  {name}: {_flow(dim) if dim else '{min: 1, max: FILL-IN}'}" for name, dim in dims.items()]
    to_fill += [f"dims.{name}.max" for name, dim in dims.items() if not dim]
    lines += _data(found)
    if found.no_weights:
        lines += [*_comment(f"{found.no_weights}. Give model.checkpoint and remove this key."), "stand_ins: true"]
    lines += [
        "targets:",
        "  - {backend: openvino, precision: fp32}",
        "  - {backend: tensorrt, precision: fp16, optional: true}   # skipped where there is no NVIDIA GPU",
        "  # - {backend: openvino, precision: int8}",
    ]
    return "\n".join(lines) + "\n", to_fill


def run(source: str, out: Path | None, verbose: bool, trusted: bool = False) -> None:
    keys = {"model": {"source": source, "trust_checkpoint": trusted}}
    config = Document("SOURCE", Path.cwd(), keys).validate(Config)
    model = config.model
    where, _, name = model.source.rpartition(":") if model.kind == "factory" else (model.source, "", "")
    last = where.rpartition("/")[2]
    stem = (last.partition(":")[2] or last) if model.kind in HUBS else Path(where).stem
    out = out or Path(re.sub(r"[^\w.-]", "_", stem) + ".yaml")
    if out.exists():
        raise ConfigError(f"{out} exists already; choose another name with --out")
    with started(console.LiveProgress(verbose), stem) as work:
        found: Description = work.do(Describe(config.blueprint), "reading the model").result
    located = os.path.relpath(where, out.absolute().parent) if os.path.isabs(where) else where
    text, to_fill = render(f"{located}:{name}" if name else located, found, trusted)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    for note in found.steps.notes:
        console.say(f"note: {note}")
    then = f"Fill in {listing(to_fill, 20)}, then run" if to_fill else "Next"
    console.say(f"wrote {out}. {then}: enginesmith deploy {out}")
