"""Exact graph passes that only make engines faster. None of them closes a gap, and each is compared like a rewrite."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith.speed import index_maps


def apply(model: ir.Model) -> dict[str, int]:
    """How often each pass acted."""
    counts = {"index maps": index_maps.apply(model)}
    return {name: count for name, count in counts.items() if count}
