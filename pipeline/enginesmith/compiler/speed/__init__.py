"""Exact graph passes that only make engines faster. None of them closes a gap, and each is compared like a rewrite."""

from __future__ import annotations

import traceback
from collections.abc import Collection

import onnx_ir as ir

from enginesmith.compiler.graphs import tidying
from enginesmith.compiler.speed import activations, attention, index_maps, masks, rows, scales, selections, shapes

# In order: each of the first seven clears the way for those after it.
PASSES = {
    "swapped axes": shapes.swap_directly,
    "idle masks": masks.apply,
    "idle reshapes": shapes.drop_idle_reshapes,
    "scaled queries": attention.scale_queries,
    "selections": selections.apply,
    "split projections": selections.split_projections,
    "unit axes": shapes.drop_unit_axes,
    "scales": scales.apply,
    "token rows": rows.apply,
    "index maps": index_maps.apply,
    "joint projections": attention.join_projections,
    "late zeros": attention.zero_rows_late,
    "mish": activations.mish_by_sigmoid,
}
# A backend gets these by naming them in `with_passes`.
ON_REQUEST = {"scaled queries", "split projections", "joint projections", "late zeros", "mish"}


def chosen(without: Collection[str] = (), asked: Collection[str] = ()) -> tuple[str, ...]:
    return tuple(name for name in PASSES if name not in without and (name in asked or name not in ON_REQUEST))


def apply(model: ir.Model, without: Collection[str] = (), asked: Collection[str] = ()) -> dict[str, int]:
    """How often each pass acted. One that crashes is left out, and the log says so."""
    counts, original = {}, model.graph.clone()  # one copy, which shares the weights, since a crash is rare
    for name in chosen(without, asked):
        try:
            if count := PASSES[name](model):
                counts[name] = count
                tidying.sweep(model)
        except Exception:
            print(f"the speed pass '{name}' was undone: {traceback.format_exc()}")
            model.graph = original
            return apply(model, [*without, name], asked)
    return counts
