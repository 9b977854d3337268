"""Ranges for integer inputs that the config gives none, from the tables that they index."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable

import numpy as np

from enginesmith.core.records import Signature, TensorSpec
from enginesmith.core.samples import Arrays, corner, generate

_FLAGS = re.compile(r"mask|token_type|padding|flag|^(is|has|use)_", re.IGNORECASE)


def unbounded(signature: Signature) -> list[TensorSpec]:
    """The inputs that would only ever be 0 and 1, and whose names do not say that they should be."""
    integers = (spec for spec in signature.inputs if "int" in spec.dtype and spec.dtype != "uint8")
    return [spec for spec in integers if spec.range is None and not _FLAGS.search(spec.name)]


def of_table(rows: int, dtype: str) -> tuple[int, int]:
    return 0, min(rows - 1, int(np.iinfo(dtype).max))


def widen(signature: Signature, rows: dict[str, int], run: Callable[[Arrays], object]) -> list[str]:
    """Give each such input its table's range where the model runs at the top of it, and warn of the others."""
    for spec in unbounded(signature):
        if spec.name in rows:
            spec.range, fitting = of_table(rows[spec.name], spec.dtype), None
            with contextlib.suppress(Exception):  # it may also index something smaller
                run(generate(signature, corner(signature.dims, "min"), np.random.default_rng(0), "high"))
                fitting = spec.range
            spec.range = fitting
    return [
        f"the integer input '{spec.name}' has no range, so the proof's generated samples hold only 0 and 1 in it; "
        f"widen them with inputs.{spec.name}.range"
        for spec in unbounded(signature)
    ]
