"""A run of operators that only move data is one map from output positions to input positions.

The map is found by running those operators on a tensor of positions. Where it moves whole runs of neighbouring
elements, as it does when channels stay last, one Gather does in one pass what the run did in several.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.folding import window_settings

SHORTEST_RUN = 16
LARGEST = 1 << 23  # elements of one sample
ZERO = -1  # the position of padding
_FREE = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
_COPYING = {"Transpose", "Pad", "Slice", "Gather", "Concat", "Col2Im"}


class _Unknown(Exception):
    """A size or a setting is not known when the graph is built."""


@dataclass
class Region:
    source: ir.Value
    members: list[ir.Node]
    """In order; the last one gives the result."""


def apply(model: ir.Model) -> int:
    count, taken = 0, set[ir.Node]()
    for node in reversed(list(model.graph)):
        if node not in taken and _moves(node) and (region := _region(node)) and _replace(model, region):
            taken.update(region.members)
            count += 1
    common.RemoveUnusedNodesPass()(model)
    return count


def _data(node: ir.Node) -> list[ir.Value]:
    return list(node.inputs if node.op_type == "Concat" else node.inputs[:1])


def _moves(node: ir.Node | None) -> bool:
    if node is None or not nodes.is_tensor(node.outputs[0], ir.DataType.FLOAT) or node.outputs[0].shape is None:
        return False
    settings = (value for value in node.inputs[len(_data(node)) :] if value is not None)
    return node.op_type in _FREE or (node.op_type in _COPYING and all(map(nodes.is_constant, settings)))


def _region(last: ir.Node) -> Region | None:
    """The most moving nodes before `last` that have one source and that nothing else reads."""
    members, sources, best = [last], set(_data(last)), None
    while True:
        if len(sources) == 1:
            best = Region(next(iter(sources)), members[::-1])
        private = (v for v in sources if not v.is_graph_output() and all(reader in members for reader in v.consumers()))
        value = next((v for v in sorted(private, key=lambda v: v.name) if _moves(v.producer())), None)
        if value is None:
            break
        members.append(value.producer())
        sources = (sources - {value}) | set(_data(members[-1]))
    copies = sum(2 if node.op_type == "Col2Im" else node.op_type in _COPYING for node in (best.members if best else ()))
    return best if copies >= 2 else None


def _shape(value: ir.Value, sizes: dict[str, int]) -> list[int]:
    if value.shape is None:
        raise _Unknown
    shape = [size if isinstance(size, int) else size.value and size.evaluate(sizes) for size in value.shape]
    if not all(isinstance(size, int) and size > 0 for size in shape) or math.prod(shape) > 3 * LARGEST:
        raise _Unknown
    return shape


def _positions(region: Region, sizes: dict[str, int]) -> tuple[np.ndarray, int]:
    """[addend, output position] -> input position, and the input's size."""
    shape = _shape(region.source, sizes)
    maps = {region.source: [np.arange(math.prod(shape), dtype=np.int32).reshape(shape)]}
    for node in region.members:
        operands, result = [maps[value] for value in _data(node)], _shape(node.outputs[0], sizes)
        if node.op_type == "Col2Im":
            maps[node.outputs[0]] = [one for part in operands[0] for one in _folded(node, part)]
        elif len({len(operand) for operand in operands}) == 1:
            maps[node.outputs[0]] = [_moved(node, parts).reshape(result) for parts in zip(*operands)]
        else:
            raise _Unknown
    return np.stack([part.reshape(-1) for part in maps[region.members[-1].outputs[0]]]), math.prod(shape)


def _moved(node: ir.Node, parts: tuple[np.ndarray, ...]) -> np.ndarray:
    x = parts[0]
    if node.op_type == "Transpose":
        return x.transpose(nodes.attribute(node, "perm"))
    if node.op_type == "Concat":
        return np.concatenate(parts, nodes.attribute(node, "axis"))
    if node.op_type == "Gather":
        return np.asarray(x.take(nodes.constant(node.inputs[1]), nodes.attribute(node, "axis", 0)))  # type: ignore[arg-type]
    if node.op_type == "Slice":
        starts, stops, axes, steps = (nodes.integers(nodes.operand(node, index)) for index in range(1, 5))
        cuts = [slice(None)] * x.ndim
        for axis, *cut in zip(axes or itertools.count(), starts or (), stops or (), steps or itertools.repeat(1)):
            cuts[axis] = slice(*cut)
        return x[tuple(cuts)]
    if node.op_type == "Pad":
        pads, filler, chosen = (nodes.constant(nodes.operand(node, index)) for index in (1, 2, 3))
        if pads is None or pads.min() < 0 or chosen is not None or (filler is not None and filler.any()):
            raise _Unknown
        mode, widths = nodes.attribute(node, "mode", "constant"), pads.reshape(2, -1).T
        return np.pad(x, widths, constant_values=ZERO) if mode == "constant" else np.pad(x, widths, mode)
    return x


def _folded(node: ir.Node, columns: np.ndarray) -> list[np.ndarray]:
    """One map for each window that can overlap at a pixel."""
    image, kernel = (nodes.integers(value) or [] for value in node.inputs[1:])
    rank = len(kernel)
    (strides, dilations, pads), choices, counts = window_settings(node, rank), [], []
    for axis in range(rank):
        offsets = np.arange(kernel[axis]) * dilations[axis]
        counts.append((image[axis] + pads[axis] + pads[rank + axis] - int(offsets[-1]) - 1) // strides[axis] + 1)
        window, off = np.divmod(np.arange(image[axis])[:, None] + pads[axis] - offsets, strides[axis])
        hits = (off == 0) & (window >= 0) & (window < counts[axis])
        taps = np.argsort(~hits, 1, kind="stable")[:, : max(hits.sum(1).max(), 1)]
        found = [np.take_along_axis(one, taps, 1) for one in (window.clip(0, counts[axis] - 1), hits)]
        others = [other for other in range(rank) if other != axis]
        triples = zip(taps.T, *(one.T for one in found))
        choices.append([[np.expand_dims(one, others) for one in three] for three in triples])
    if math.prod(map(len, choices)) > 9:
        raise _Unknown
    blocks, maps = columns.reshape(len(columns), -1, *kernel, *counts), []
    for choice in itertools.product(*choices):
        taps, windows, hits = zip(*choice)
        at = (..., *taps, *windows)
        maps.append(np.where(functools.reduce(np.logical_and, hits), blocks[at], ZERO))
    return maps


def _one_sample(region: Region) -> tuple[np.ndarray, int] | None:
    """The map of one sample, if the only dynamic size is a batch whose samples each get that same map."""
    values = [region.source, *(node.outputs[0] for node in region.members)]
    dynamic = (size for value in values for size in value.shape or () if not isinstance(size, int) and size.value)
    symbols = {name for size in dynamic for name in size.free_symbols()}
    if len(symbols) > 1:
        return None
    indexing = (node for node in region.members if node.op_type in ("Slice", "Gather", "Pad", "Concat"))
    if symbols and not all(map(_spares_batch, indexing)):
        return None
    maps, size = _positions(region, dict.fromkeys(symbols, 1))
    if symbols:
        three, total = _positions(region, dict.fromkeys(symbols, 3))
        expected = np.concatenate([np.where(maps == ZERO, ZERO, maps + sample * size) for sample in range(3)], 1)
        if total != 3 * size or not np.array_equal(three, expected):
            return None
    return maps, size


def _spares_batch(node: ir.Node) -> bool:
    def dynamic(value: ir.Value) -> list[str]:
        return [str(size) for size in value.shape or () if not isinstance(size, int)]

    return dynamic(node.inputs[0]) == dynamic(node.outputs[0])


def _run_length(maps: np.ndarray, size: int) -> int:
    """The longest blocks that the map moves whole."""
    padding = maps == ZERO
    continues = np.where(padding[:, 1:], padding[:, :-1], (maps[:, 1:] == maps[:, :-1] + 1) & ~padding[:, :-1])
    breaks = np.nonzero(~continues)[1] + 1
    starts = np.concatenate([maps[:, :1].ravel(), maps[:, 1:][~continues]])
    return int(np.gcd.reduce(np.concatenate([breaks, starts[starts != ZERO], [size, maps.shape[1]]])))


def _replace(model: ir.Model, region: Region) -> bool:
    last = region.members[-1]
    shape = nodes.sizes(last.outputs[0]) or []
    try:
        found = _one_sample(region) if shape.count(None) <= 1 else None
    except (_Unknown, ValueError):
        return False
    if found is None or (run := _run_length(*found)) < SHORTEST_RUN:
        return False
    maps, size = found
    blocks = np.where(maps[:, ::run] == ZERO, size // run, maps[:, ::run] // run).astype(np.int64)
    g = Builder(model, last)
    total = g.Reshape(region.source, [-1, size // run, run])
    if blocks.shape != (1, size // run) or not np.array_equal(blocks[0], np.arange(size // run)):
        if (maps == ZERO).any():
            total = g.Pad(total, [0, 0, 0, 0, 1, 0])
        total = functools.reduce(g.Add, [g.Gather(total, g.constant(indices), axis=1) for indices in blocks])
    g.replace(last, g.Reshape(total, [-1 if size is None else size for size in shape]))
    return True
