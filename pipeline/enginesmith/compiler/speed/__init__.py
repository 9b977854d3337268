"""Exact graph passes that only make engines faster. None of them closes a gap, and each is compared like a rewrite."""

from __future__ import annotations

import traceback
from collections.abc import Collection

import onnx_ir as ir

from enginesmith.compiler.graphs import tidying
from enginesmith.compiler.speed import index_maps, masks, rows, scales, selections, shapes

# In order: each of the first five clears the way for those after it.
PASSES = {
    "swapped axes": shapes.swap_directly,
    "idle masks": masks.apply,
    "idle reshapes": shapes.drop_idle_reshapes,
    "selections": selections.apply,
    "unit axes": shapes.drop_unit_axes,
    "scales": scales.apply,
    "token rows": rows.apply,
    "index maps": index_maps.apply,
}


def apply(model: ir.Model, without: Collection[str] = ()) -> dict[str, int]:
    """How often each pass acted. One that crashes is left out, and the log says so."""
    counts, original = {}, model.graph.clone()  # one copy, which shares the weights, since a crash is rare
    for name, one in PASSES.items():
        try:
            if name not in without and (count := one(model)):
                counts[name] = count
                tidying.sweep(model)
        except Exception:
            print(f"the speed pass '{name}' was undone: {traceback.format_exc()}")
            model.graph = original
            return apply(model, [*without, name])
    return counts
