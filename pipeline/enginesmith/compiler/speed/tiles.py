"""Images as rows of channels, and Winograd's convolution on them, in plain operators.

A tensor is [row, batch, channel] here. Which pixel lies in which row is known when the graph is built, so one constant
Gather does any padding, tiling, cropping or repeating, and the batch size appears nowhere.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.backends.passes import Costs
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.speed.linear import Layer

FAST_ORDER = [0, 3, 1, 2]  # the one Transpose for which OpenVINO has a fast kernel
# For each side of a tile of results. They are exact in binary, and lose fewer digits than 0, 1, -1, 2 and -2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def _transforms(step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the kernel, the input and the result. They evaluate polynomials at the points and at infinity."""
    kernel, given, result = (
        np.vstack([np.vander(_POINTS[step], terms, increasing=True), np.eye(terms)[-1]])
        for terms in (3, step + 2, step)
    )
    return kernel, np.linalg.inv(given).T, result.T


def _carrying_bias(of_kernel: np.ndarray, of_result: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rescaled, so that a number that is added to all of a tile's products is added once to each result."""
    last = 0.25  # the point at infinity's share; with it, no other is zero
    shares = np.append(np.linalg.lstsq(of_result[:, :-1], 1 - last * of_result[:, -1], rcond=None)[0], last)
    return of_kernel / shares[:, None], of_result * shares


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    value: Any
    places: np.ndarray
    """[height, width] -> row. Tensors that share this array have the same layout."""
    count: int
    """The last row belongs to no pixel."""
    zeros: bool = False
    """It holds zeros."""

    def holding(self, value: Any, zeros: bool) -> Rows:
        return dataclasses.replace(self, value=value, zeros=zeros)

    def gathered(self, g: Builder, rows: np.ndarray) -> Any:
        return g.Gather(self.value, g.constant(rows.reshape(-1).astype(np.int32)), axis=0)


def _in_order(height: int, width: int) -> np.ndarray:
    return np.arange(height * width).reshape(height, width)


def enter(g: Builder, image: ir.Value, costs: Costs) -> Rows:
    """The Pad stands before the Reshape, or OpenVINO would take the three for a shuffle of channels, and fail."""
    _, channels, height, width = image.shape
    count = height * width + 1
    if costs.by_channels_last:
        last = g.Reshape(g.Transpose(image, perm=[0, 2, 3, 1]), [-1, height * width, channels])
        padded = g.Pad(g.Transpose(last, perm=[1, 0, 2]), [0, 0, 0, 1, 0, 0])
        return Rows(padded, _in_order(height, width), count, True)
    pixels = g.Transpose(g.Reshape(image, [1, -1, 1, count - 1]), perm=FAST_ORDER)
    padded = g.Reshape(g.Pad(pixels, [0, 0, 0, 0, 0, 1, 0, 0]), [count, -1, channels])
    return Rows(padded, _in_order(height, width), count, True)


def leave(g: Builder, x: Rows, channels: int, costs: Costs) -> Any:
    pixels = x.gathered(g, x.places)
    if costs.by_channels_last:
        last = g.Reshape(g.Transpose(pixels, perm=[1, 0, 2]), [-1, *x.places.shape, channels])
        return g.Transpose(last, perm=[0, 3, 1, 2])
    planes = g.Transpose(g.Reshape(pixels, [1, *x.places.shape, -1]), perm=FAST_ORDER)
    return g.Reshape(planes, [-1, channels, *x.places.shape])


def aligned(g: Builder, operands: list[Rows]) -> list[Rows]:
    """In one layout: the first that gives each pixel a row of its own."""
    if all(one.places is operands[0].places for one in operands):
        return operands
    plain = Rows(None, _in_order(*operands[0].places.shape), operands[0].places.size + 1)
    layout = next((one for one in operands if len(np.unique(one.places)) == one.places.size), plain)
    moved = []
    for one in operands:
        rows = np.full(layout.count, one.count - 1)
        rows[layout.places] = one.places
        moved.append(one if one.places is layout.places else layout.holding(one.gathered(g, rows), one.zeros))
    return moved


def halved(g: Builder, x: Rows) -> Rows:
    """By a 2x2 max pool."""
    height, width = (size // 2 for size in x.places.shape)
    corners = (x.places[down::2, across::2][:height, :width] for down in (0, 1) for across in (0, 1))
    a, b, c, d = (x.gathered(g, np.append(corner, x.count - 1)) for corner in corners)
    return Rows(g.Max(g.Max(a, b), g.Max(c, d)), _in_order(height, width), height * width + 1, x.zeros)


def starts(size: int, dilation: int, step: int) -> np.ndarray:
    """Each tile's first result along one axis. With a dilation, the tiles interleave."""
    return np.concatenate([np.arange(first, size, step * dilation) for first in range(dilation)])


def convolved(g: Builder, x: Rows, layer: Layer, step: int, costs: Costs) -> Rows:
    """With a step of 4, 36 products of a tile's transform with the kernel's give 16 results, in place of 144."""
    side, sizes, (of_kernel, of_input, of_result) = step + 2, tuple(layer.result.shape[2:]), _transforms(step)
    # For each axis, [position in the tile, tile] -> pixel of the padded image.
    pixels = [np.arange(side)[:, None] * gap + starts(size, gap, step) for size, gap in zip(sizes, layer.dilations)]
    if not x.zeros:
        x = Rows(g.Pad(x.value, [0, 0, 0, 1, 0, 0]), x.places.copy(), x.count + 1, True)
    down, across = (
        np.where((at >= pad) & (at - pad < size), at - pad, -1)
        for at, pad, size in zip(pixels, layer.pads, x.places.shape)
    )
    framed = np.pad(x.places, (0, 1), constant_values=x.count - 1)
    picked = framed[down[:, None, :, None], across[None, :, None, :]]
    tiles = picked[0, 0].size
    flipped = tiles <= costs.few_tiles
    if early_bias := layer.has_bias and costs.fuses_products and not flipped:
        of_kernel, of_result = _carrying_bias(of_kernel, of_result)
    # One axis at a time would be a third of the arithmetic, but a second pass over the tiles costs as much.
    spread = g.MatMul(np.kron(of_input, of_input).astype(np.float32), g.Reshape(x.gathered(g, picked), [side**2, -1]))
    spread = g.Reshape(spread, [side**2, -1, layer.inputs])
    weights = np.kron(of_kernel, of_kernel) @ layer.weights.reshape(-1, 9).T
    weights = weights.astype(np.float32).reshape(side**2, layer.outputs, layer.inputs)
    if flipped:
        mixed = g.MatMul(weights, g.Transpose(spread, perm=[0, 2, 1]))
    else:
        mixed = g.MatMul(spread, np.ascontiguousarray(weights.transpose(0, 2, 1)))
    if early_bias:
        mixed = g.Add(mixed, layer.bias.astype(np.float32))
    back = np.pad(np.kron(of_result, of_result), ((0, 1), (0, 0)))  # with zeros for the next padding
    result = g.MatMul(back.astype(np.float32), g.Reshape(mixed, [side**2, -1]))
    if flipped:
        result = g.Transpose(g.Reshape(result, [len(back), layer.outputs, -1]), perm=[0, 2, 1])
    if layer.has_bias and not early_bias:
        bias = np.pad(np.tile(layer.bias.astype(np.float32), (step**2, 1, 1)), ((0, 1), (0, 0), (0, 0)))
        result = g.Add(result if flipped else g.Reshape(result, [len(back), -1, layer.outputs]), bias)
    (down, row), (across, column) = (
        np.divmod(np.argsort(at[:step], None)[:size], at.shape[1]) for at, size in zip(pixels, sizes)
    )
    places = np.arange(step**2 * tiles).reshape(step, step, *picked.shape[2:])
    count = len(back) * tiles
    places = places[down[:, None], across, row[:, None], column]
    return Rows(g.Reshape(result, [count, -1, layer.outputs]), places, count, True)
