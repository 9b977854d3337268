"""`wrap.before: image`: from uint8 frames to the model's input."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.steps import placement, resampling
from enginesmith.compiler.steps.placement import Span
from enginesmith.config.steps import LUMA, Preprocess

FLOAT = ir.DataType.FLOAT


def prepare(g: Builder, frames: ir.Value, recipe: Preprocess, wanted: ir.Value) -> tuple[Any, tuple[Span, Span]]:
    """What takes the place of the input `wanted`. The layers that read it may get other weights."""
    batch, channels = g.size(frames, 0), recipe.channel_count
    down, across = spans = placement.spans(g, recipe, *(g.vector([g.size(frames, axis)]) for axis in (1, 2)))
    x = g.cast(frames, FLOAT)
    if channels == 1:
        x = g.Floor(g.ReduceSum(x * [part / 65536 for part in LUMA], axes=[3]) + 0.5)
    x = _resized(g, x, batch, recipe, down, across)
    if recipe.letterbox or (recipe.crop and max(recipe.crop) > min(recipe.resize or ())):
        starts = [g.Max(span.offset, 0) for span in spans]
        ends = [g.Max(span.canvas - span.resized - span.offset, 0) for span in spans]
        x = g.Pad(x, g.vector([0, 0, *starts, 0, 0, *ends]), float(recipe.fill if recipe.letterbox else 0))
    if recipe.crop and recipe.crop != recipe.resize:
        starts = [g.Max(0 - span.offset, 0) for span in spans]
        x = g.Slice(x, g.vector(starts), g.vector([at + span.canvas for at, span in zip(starts, spans)]), [2, 3])
    sides: Any = recipe.letterbox or recipe.crop or [down.canvas, across.canvas]
    x = _normalised(g, g.reshape(x, [batch, channels, *sides]), recipe, wanted)
    x = g.cast(x if recipe.layout == "nchw" else g.Transpose(x, perm=[0, 2, 3, 1]), wanted.dtype)
    x.shape = wanted.shape
    return x, spans


def _resized(g: Builder, x: Any, batch: Any, recipe: Preprocess, down: Span, across: Span) -> Any:
    """From channels last to channels first."""
    channels = recipe.channel_count
    if not recipe.resize and not recipe.letterbox:
        return g.Transpose(x, perm=[0, 3, 1, 2])
    if recipe.interpolation == "bilinear" and not recipe.antialias:
        x = g.reshape(x, [batch, down.original, across.original * channels])
        x = resampling.between_neighbours(g, x, 1, down.original, down.resized)
        x = resampling.between_neighbours(g, x, 2, across.original, across.resized, channels)
        return g.Transpose(g.reshape(x, [batch, down.resized, channels, across.resized]), perm=[0, 2, 1, 3])
    # PIL rounds and clips after each direction, so the order counts. It mostly goes across first.
    across_first = recipe.antialias and recipe.interpolation != "nearest"
    first, second = (across, down) if across_first else (down, across)
    x = g.Transpose(x, perm=[0, 2, 1, 3]) if across_first else x
    x = g.reshape(x, [batch, first.original, second.original * channels])
    x = g.Transpose(resampling.rows(g, x, first.original, first.resized, recipe, recipe.antialias), perm=[0, 2, 1])
    x = g.reshape(x, [batch, second.original, first.resized * channels])
    x = resampling.rows(g, x, second.original, second.resized, recipe, True)
    x = g.reshape(x, [batch, second.resized, channels, first.resized])
    return g.Transpose(x, perm=[0, 2, 1, 3] if across_first else [0, 2, 3, 1])


def _normalised(g: Builder, x: Any, recipe: Preprocess, wanted: ir.Value) -> Any:
    """Channel order, scale and mean go into the first convolutions, but for a mean that their padding would feel."""
    order = np.arange(recipe.channel_count)[:: -1 if recipe.channels == "bgr" else 1]
    gain = np.broadcast_to(recipe.scale / np.array(recipe.std), order.shape)[:, None, None]
    zero = np.broadcast_to(np.array(recipe.mean) / recipe.scale, order.shape)[:, None, None]
    readers = [node for node in wanted.consumers() if node.op_type != "Shape"]
    if recipe.layout == "nchw" and wanted.dtype == FLOAT and all(_is_plain(node, wanted) for node in readers):
        if zero.any() and any(map(_pads, readers)):
            x, zero = x - zero[order].astype(np.float32), 0 * zero
        for node in readers:
            weights, bias = (nodes.constant(nodes.operand(node, index)) for index in (1, 2))
            weights, bias = weights * gain, (0 if bias is None else bias) - (weights * gain * zero).sum((1, 2, 3))
            node.resize_inputs(3)
            node.replace_input_with(1, g.constant(weights[:, order], FLOAT))
            node.replace_input_with(2, g.constant(bias, FLOAT))
        return x
    x = g.Gather(x, order, axis=1) if recipe.channels == "bgr" else x
    if not wanted.dtype.is_floating_point():
        return g.Round(x)
    return (x - zero.astype(np.float32) if zero.any() else x) * gain.astype(np.float32)


def _is_plain(node: ir.Node, x: ir.Value) -> bool:
    constants = all(value is None or nodes.is_constant(value) for value in node.inputs[1:])
    return node.op_type == "Conv" and node.inputs[0] is x and constants and nodes.attribute(node, "group", 1) == 1


def _pads(node: ir.Node) -> bool:
    return any(nodes.attribute(node, "pads", ())) or nodes.attribute(node, "auto_pad", "").startswith("SAME")
