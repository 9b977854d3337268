"""Exact graph passes that only make engines faster. None of them closes a gap, and each is compared like a rewrite."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection

import onnx_ir as ir

from enginesmith.backends.passes import Costs
from enginesmith.compiler.graphs import tidying
from enginesmith.compiler.speed import (
    activations,
    attention,
    borders,
    branches,
    index_maps,
    masks,
    norms,
    pools,
    queries,
    resampling,
    rows,
    scales,
    selections,
    shapes,
    siblings,
    spare_tokens,
    sparse_boxes,
    winograd,
)  # fmt: skip

# In order: each of the first eight clears the way for those after it, and Winograd's leaves no convolution to others.
PASSES: dict[str, Callable[..., int]] = {
    "parallel branches": branches.apply,
    "sparse boxes": sparse_boxes.apply,
    "swapped axes": shapes.swap_directly,
    "idle masks": masks.apply,
    "idle reshapes": shapes.drop_idle_reshapes,
    "scaled queries": attention.scale_queries,
    "selections": selections.apply,
    "split projections": selections.split_projections,
    "unit axes": shapes.drop_unit_axes,
    "scales": scales.apply,
    "few queries": queries.apply,
    "layer norms": norms.fold_layer_norms,
    "batch norms": norms.fold_batch_norms,
    "uneven norms": norms.fold_uneven_norms,
    "early pools": resampling.pool_first,
    "late upsampling": resampling.upsample_last,
    "parted convolutions": siblings.part,
    "sibling layers": siblings.join,
    "token rows": rows.apply,
    "index maps": index_maps.apply,
    "spare tokens": spare_tokens.apply,
    "joint projections": attention.join_projections,
    "late zeros": attention.zero_rows_late,
    "mish": activations.mish_by_sigmoid,
    "lone norms": norms.keep_from_sums,
    "short softmax": activations.turn_short_softmax,
    "outer softmax": activations.spell_out_softmax,
    "plain pools": pools.apply,
    "winograd": winograd.apply,
    "small kernels": resampling.shrink_kernels,
}
# A target gets these only if its backend asks for them.
ON_REQUEST = {"scaled queries", "split projections", "joint projections", "late zeros", "mish"}
ON_REQUEST |= {"layer norms", "uneven norms", "parted convolutions", "sibling layers", "outer softmax", "sparse boxes"}
ON_REQUEST |= {"lone norms", "few queries", "plain pools", "short softmax", "spare tokens"}


def chosen(without: Collection[str] = (), asked: Collection[str] = ()) -> tuple[str, ...]:
    return tuple(name for name in PASSES if name not in without and (name in asked or name not in ON_REQUEST))


def run(name: str, model: ir.Model, costs: Costs | None) -> int:
    return PASSES[name](model, costs) if name == "winograd" else PASSES[name](model)


def apply(
    model: ir.Model, without: Collection[str] = (), asked: Collection[str] = (), costs: Costs | None = None
) -> dict[str, int]:
    """How often each pass acted. One that crashes is left out, and the log says so."""
    counts, original = {}, model.graph.clone()  # one copy, which shares the weights, since a crash is rare
    borders.raise_borders(model)
    for name in chosen(without, asked):
        try:
            if count := run(name, model, costs):
                counts[name] = count
                tidying.sweep(model)
        except Exception:
            print(f"the speed pass '{name}' was undone: {traceback.format_exc()}")
            model.graph = original
            return apply(model, [*without, name], asked, costs)
    borders.remove_borders(model)
    return counts
