"""Which writer a model's data needs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from enginesmith.core.records import Point, Signature
from enginesmith.frontend.data import resizing, sequences
from enginesmith.frontend.data.writer import Writer


def writer_for(signature: Signature) -> type[Writer]:
    if signature.generation:
        from enginesmith.frontend.data.continuations import PromptWriter  # an ONNX source does without torch

        return PromptWriter
    return sequences.StreamWriter if signature.state else Writer


def resize(subject: Any, signature: Signature, points: list[Point], data: Path, folder: Path) -> None:
    if signature.generation:
        from enginesmith.frontend.data import continuations

        continuations.resize(subject, signature, points, data, folder)
    elif signature.state:
        sequences.resize(subject, signature, points, data, folder)
    else:
        resizing.write(subject.run, subject.weight_count(), signature, points, data, folder)
