"""Convolutions run on the smaller side of an upsampling or an average pool."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed import linear
from enginesmith.compiler.speed.linear import Layer

_MOVE = 32  # multiply-adds that take about as long as resampling or moving one element
_REPEATING = {("asymmetric", "floor")} | {
    (grid, rounding)
    for grid in ("half_pixel", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


def factors(node: ir.Node | None) -> list[float] | None:
    """Of a Resize that leaves the batch and the channels alone, and makes each pixel a weighted mean of others."""
    if node is None or node.op_type != "Resize" or len(node.inputs) < 3 or nodes.attribute(node, "axes"):
        return None
    settings, given, made = nodes.attributes(node), node.inputs[0].shape, node.outputs[0].shape
    if settings.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if nodes.operand(node, 3) is None:
        scales = nodes.constant(node.inputs[2])
        return scales[2:].tolist() if scales is not None and scales[:2].tolist() == [1, 1] else None
    if given is None or made is None or settings.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if not all(isinstance(size, int) for size in (*given[1:], *made[1:])) or str(given[0]) == "None":
        return None
    return [new / old for old, new in zip(given[2:], made[2:])] if given[:2] == made[:2] else None


def repeats(node: ir.Node | None) -> list[int] | None:
    """How often a Resize repeats each pixel along each axis, if that is all that it does."""
    if node is None or not (found := factors(node)) or nodes.attribute(node, "mode", "nearest") != "nearest":
        return None
    grid = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    plain = (grid, nodes.attribute(node, "nearest_mode", "round_prefer_floor")) in _REPEATING
    return [int(factor) for factor in found] if plain and all(factor.is_integer() for factor in found) else None


def pool_first(model: ir.Model) -> int:
    """A mean of pixels commutes with a 1x1 convolution, bias and all, as long as no padding counts in it."""
    count = 0
    for one in filter(None, map(linear.layer, list(model.graph))):
        pool = nodes.only_consumer(one.result, "AveragePool", "GlobalAveragePool", "ReduceMean")
        if not one.kernel or not one.is_pointwise or not pool or pool.graph is not model.graph:
            continue
        settings, rank = nodes.attributes(pool), one.weights.ndim
        if pool.op_type == "ReduceMean":
            axes = nodes.integers(nodes.operand(pool, 1)) or settings.get("axes") or [0]
            shrinks = settings.get("keepdims", 1) and all(axis % rank > 1 for axis in axes)
        else:
            padded = (
                any(settings.get("pads", ())) or "SAME" in settings.get("auto_pad", "") or settings.get("ceil_mode")
            )
            shrinks = pool.op_type != "AveragePool" or math.prod(settings.get("strides", ())) > 1
            shrinks &= not (padded and settings.get("count_include_pad"))
        if shrinks and _pays(one, one.inputs - one.outputs):
            g = Builder(model, pool)
            pooled = g.op(pool.op_type, one.source, *pool.inputs[1:], **settings)
            g.at = one.node
            linear.replace(g, pool.outputs[0], one.make(g, pooled))
            count += 1
    return count


def upsample_last(model: ir.Model) -> int:
    """A 1x1 convolution runs before the upsampling that it reads."""

    def suits(one: Layer, resize: ir.Node) -> bool:
        return one.is_pointwise and math.prod(factors(resize) or ()) >= 2 and _pays(one, one.outputs - one.inputs)

    def make(g: Builder, one: Layer, resize: ir.Node) -> Any:
        small, (_, *settings) = one.make(g, resize.inputs[0]), resize.inputs
        if (sizes := nodes.operand(resize, 3)) is not None:
            batch, _, *pixels = resize.outputs[0].shape
            settings[2] = g.vector([batch if isinstance(batch, int) else g.slice(sizes, 0, 0, 1), one.outputs, *pixels])
        g.at = resize
        large = g.Resize(small, *settings, **nodes.attributes(resize))
        g.at, large.shape = one.node, one.result.shape
        return large

    return _on_the_small_side(model, suits, make)


def shrink_kernels(model: ir.Model) -> int:
    """Of the nine pixels under a 3x3 kernel after a nearest upsampling, at most four differ.

    So a 2x2 convolution of the small image gives all the results that lie between four of its pixels, as channels.
    """

    def suits(one: Layer, resize: ir.Node) -> bool:
        geometry = one.kernel, one.strides, one.dilations, one.pads, one.groups
        if geometry != ((3, 3), (1, 1), (1, 1), (1, 1, 1, 1), 1) or repeats(resize) != [2, 2]:
            return False
        rim = math.prod(1 + 1 / (size or 32) for size in (nodes.sizes(resize.inputs[0]) or [])[2:])
        return one.inputs * (9 - 4 * rim) >= 4 * _MOVE

    def make(g: Builder, one: Layer, resize: ir.Node) -> Any:
        reads = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]], np.float32)  # [result, small pixel, tap]
        weights = np.einsum("pai,qbj,kcij->pqkcab", reads, reads, one.weights, optimize=True)
        small = one.changed(weights=weights.reshape(-1, one.inputs, 2, 2), bias=np.tile(one.bias, 4))
        spread = g.DepthToSpace(small.make(g, resize.inputs[0]), blocksize=2)
        large = g.Slice(spread, [1, 1], [-1, -1], [2, 3])
        large.shape = one.result.shape
        return large

    return _on_the_small_side(model, suits, make)


def _pays(one: Layer, more_channels: int) -> bool:
    """Whether the work saved outweighs resampling more channels."""
    return one.weights.size >= 2 * _MOVE * more_channels


def _on_the_small_side(
    model: ir.Model, suits: Callable[[Layer, ir.Node], bool], make: Callable[[Builder, Layer, ir.Node], Any]
) -> int:
    """Where the upsampled tensor is first joined with others, those keep a convolution of their own."""
    count = 0
    for one in filter(None, map(linear.layer, list(model.graph))):
        if not one.kernel or one.is_shared or not nodes.only_consumer(one.source):
            continue
        joint = nodes.made_by(one.source, "Concat")
        by_channel = joint and one.groups == 1 and nodes.attribute(joint, "axis") in (1, one.axis)
        parts = list(joint.inputs) if joint and by_channel else [one.source]
        widths = [(nodes.sizes(part) or [0, 0])[1] or 0 for part in parts]
        if sum(widths) != one.inputs:
            continue
        g, rest, terms = Builder(model, one.node), list[tuple[Any, np.ndarray]](), list[Any]()
        for part, weights in zip(parts, np.split(one.weights, np.cumsum(widths)[:-1], 1)):
            own, resize = (
                one.changed(weights=weights, has_bias=one.has_bias and not terms),
                nodes.made_by(part, "Resize"),
            )
            if resize and len(part.uses()) == 1 and not part.is_graph_output() and suits(own, resize):
                terms.append(make(g, own, resize))
            else:
                rest.append((part, weights))
        if not terms:
            continue
        if rest:
            others = g.Concat(*(part for part, _ in rest), axis=1) if rest[1:] else rest[0][0]
            terms.append(one.changed(weights=np.hstack([own for _, own in rest]), has_bias=False).make(g, others))
            terms[-1].shape = one.result.shape
        total = terms.pop()
        while terms:
            total = g.Add(total, terms.pop())
        linear.replace(g, one.result, total)
        count += 1
    return count
