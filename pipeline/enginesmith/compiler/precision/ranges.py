"""Which nodes must stay in FP32, from the ranges that the model's tensors really take."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.precision import layers
from enginesmith.core.samples import Sample

FLOAT = ir.DataType.FLOAT
HIGHEST = 65504 / 4  # room for inputs that were not seen
LOWEST = 2.0**-14  # below this FP16 has fewer than its 11 bits
LONG_SUM = 1024
EXACT_INTEGERS = 2048

_REARRANGING = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}
_SQUARING = {"ReduceL2", *(f"{kind}Normalization" for kind in ("Layer", "Instance", "Group", "RMS", "Lp"))}
_SUMMING = {"ReduceSum", "ReduceMean", "GlobalAveragePool", "ReduceL1", "ReduceL2"}
_ALWAYS = {"CumSum", "Range", "NonMaxSuppression", "RoiAlign", "DFT", "STFT", "Det", "Mod"}
# With a reduction these round at each step, and ONNX Runtime's FP16 kernels raise when they are run.
_SCATTERING = {"ScatterND", "ScatterElements"}
_STEEP_NEAR_ZERO = {"Div": 1, "Reciprocal": 0, "Log": 0}
_CARRYING = {"Sqrt", "Pow", "Expand", "Reshape", "Unsqueeze", "Transpose"}
_MIXING = {"Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN", "Einsum"}


@dataclass
class Range:
    highest: float = 0.0
    least: float = np.inf
    """The smallest magnitude other than zero."""
    total: float = 0.0
    """The largest sum of magnitudes."""
    size: int = 0
    whole: bool = False
    """`least` and `total` are wanted. They take most of the time, and few operators need them."""

    def add(self, array: np.ndarray) -> None:
        if not np.isfinite(top := max(array.max(initial=0), -array.min(initial=0))):  # FP16 has infinities too
            top = np.abs(array[np.isfinite(array)]).max(initial=0)
        self.highest, self.size = max(self.highest, float(top)), max(self.size, array.size)
        if self.whole:
            sizes = np.abs(array[np.isfinite(array) & (array != 0)])
            self.total = max(self.total, float(sizes.sum(dtype=np.float64)))
            self.least = min(self.least, float(sizes.min(initial=np.inf)))

    @property
    def fits(self) -> bool:
        return self.highest == 0 or LOWEST <= self.highest <= HIGHEST


def measure(model: ir.Model, samples: Iterable[Sample]) -> dict[str, Range]:
    graph = model.graph
    values = [value for node in graph for value in node.outputs] + list(graph.inputs)
    found = {value.name: Range() for value in values if nodes.is_tensor(value, FLOAT)}
    watched, weights = set(found), [value for value in graph.initializers.values() if value.dtype == FLOAT]
    found |= {value.name: Range() for value in weights}
    for node in graph:
        if node.op_type in _REARRANGING and node.inputs[0].name in found:
            found[node.outputs[0].name] = found[node.inputs[0].name]
            watched.discard(node.outputs[0].name)
        for value in filter(None, node.inputs) if node.op_type in {*_SUMMING, *_STEEP_NEAR_ZERO} else ():
            found.get(value.name, Range()).whole = True
    constants = {value.name: value.const_value for value in weights}
    for tensors in itertools.chain(layers.watch(model, watched, samples), [constants]):
        for name, array in tensors.items():
            found[name].add(np.asarray(array))
    return found


def unsafe_nodes(model: ir.Model, ranges: dict[str, Range]) -> set[str]:
    risky = {name for name, extent in ranges.items() if not extent.fits}
    live, kept = layers.from_data(model), _coordinates(model)
    guarded: set[str] = set()  # kept from zero by an epsilon that FP16 would lose
    for node in model.graph:
        given = [value.name for value in node.inputs if value is not None]
        first, result = ranges.get(given[0] if given else "", Range()), node.outputs[0].name
        tiny = any(nodes.is_constant(x) and x.name in risky and ranges[x.name].highest < 1 for x in node.inputs)
        if (tiny and node.op_type in ("Add", "Max", "Clip")) or (node.op_type in _CARRYING and given[0] in guarded):
            guarded.add(result)
        steep = given[_STEEP_NEAR_ZERO[node.op_type]] if node.op_type in _STEEP_NEAR_ZERO else ""
        if ranges.get(steep, Range()).least < LOWEST:
            risky.add(steep)
        from_integers = node.op_type == "Cast" and not node.inputs[0].dtype.is_floating_point()
        if from_integers and ranges.get(result, Range()).highest > EXACT_INTEGERS:
            risky.add(result)
        count = max(ranges.get(result, Range()).size, 1)
        if (
            node.op_type in _ALWAYS
            or (node.op_type in _SCATTERING and nodes.attribute(node, "reduction", "none") != "none")
            or live.isdisjoint(node.outputs)  # sizes and tables are cheap, and often need their digits
            or (node.op_type in _SQUARING and first.highest**2 > HIGHEST)
            or (node.op_type in _SUMMING and (first.total / count > HIGHEST or first.size / count > LONG_SUM))
        ):
            kept.add(node.name)
    risky |= guarded
    return kept | {
        node.name for node in model.graph if any(x and x.name in risky for x in (*node.inputs, *node.outputs))
    }


def _coordinates(model: ir.Model) -> set[str]:
    """The arithmetic behind an index or a sampling position, where a rounding error picks another element."""
    wanted, kept = set[ir.Value](), set[str]()
    for node in reversed(model.graph):
        to_integer = node.op_type == "Cast" and node.outputs[0].dtype is not None and node.outputs[0].dtype.is_integer()
        if node.op_type == "GridSample":
            kept.add(node.name)
            wanted.add(node.inputs[1])
        elif (
            to_integer
            or node.op_type in ("Floor", "Ceil", "Round")
            or (node.op_type not in _MIXING and wanted & set(node.outputs))
        ):
            kept.add(node.name)
            wanted.update(value for value in node.inputs if nodes.is_tensor(value, FLOAT))
    return kept
