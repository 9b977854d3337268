"""Selection by a mask, such as `y[mask] = f(x[mask])`, without a size that depends on the data.

Every position is computed, and the mask decides which of them are written back or reduced. That is exact as long as
the work in between treats each selected row by itself, which is checked node by node.
"""

from __future__ import annotations

import re
from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.bounded import padded
from enginesmith.compiler.rewrites.bounded.readers import NEUTRAL, neutral
from enginesmith.compiler.rewrites.rule import rewrite

_T = ir.DataType
_ROW_WISE = set(
    """Abs Add And AveragePool BatchNormalization Cast Ceil Clip ConstantOfShape Conv Cos Div Elu Equal Erf Exp Expand
    Flatten Floor GatherND Gelu Gemm Greater GreaterOrEqual HardSigmoid HardSwish Identity LeakyRelu Less
    LessOrEqual Log MatMul Max MaxPool Min Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Reshape Round Sigmoid Sign Sin
    Softplus Sqrt Squeeze Sub Tanh Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
# These may not work along the rows' axis. The number is their default axis.
_AXIAL = {"Gather": 0, "Concat": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1, "LayerNormalization": -1, "ArgMax": 0}
_ON_SIZES = {"Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Max", "Equal", "Where", "Abs"}


def _counts(value: ir.Value | None) -> list[str]:
    """The sizes that torch.export marks as depending on the data."""
    return [str(size) for size in (() if value is None else value.shape or ()) if re.fullmatch(r"u\d+", str(size))]


class _Rows:
    """Follows the axis that NonZero makes, by its symbolic name."""

    def __init__(self, start: ir.Node) -> None:
        # The exporter names the number only from where the positions are used.
        positions = start.outputs[0]
        turned = [node.outputs[0] for node in positions.consumers() if node.op_type == "Transpose"]
        used = [
            value
            for one in turned
            for value in (one, *(node.outputs[0] for node in one.consumers() if node.op_type == "GatherND"))
        ]
        names = [value.shape[0] for value in used if value.shape and str(value.shape[0]) != "None"]
        if not names or not positions.shape or isinstance(names[0], int):
            raise Decline("the graph does not name the number of positions")
        self.symbols = set(map(str, names))  # each use of one mask has its own
        positions.shape = ir.Shape([positions.shape[0], names[0]])
        for value in turned:
            value.shape = ir.Shape([names[0], positions.shape[0]])
        self.values, self.sizes = {start.outputs[0]}, set[ir.Value]()
        self.sinks: list[ir.Node] = []
        for node in start.graph:
            if any(value in self.values or value in self.sizes for value in node.inputs):
                self._follow(node)
        outside = (use.graph is not start.graph for value in self.values | self.sizes for use in value.consumers())
        if any(value.is_graph_output() for value in self.values | self.sizes) or any(outside):
            raise Decline("the selected rows, or their number, are a result")

    def axis(self, value: ir.Value | None) -> int | None:
        found = [at for at, size in enumerate(() if value is None else value.shape or ()) if str(size) in self.symbols]
        return found[0] if len(found) == 1 else None

    def _follow(self, node: ir.Node) -> None:
        op, first = node.op_type, node.inputs[0]
        axis = self.axis(first) if first in self.values else None
        if any(_counts(value) for value in node.inputs if value not in self.values):
            raise Decline(f"{op} also takes the rows of another selection")
        self.symbols.update(*map(_counts, node.outputs))  # the exporter may give one count several names
        scatters = op == "ScatterND" and axis is None and self.axis(node.inputs[1]) == 0
        if op == "Shape" or (op in _ON_SIZES and not self.values & set(node.inputs)):
            self.sizes.update(node.outputs)
        elif scatters or (op in NEUTRAL and axis is not None and self.axis(node.outputs[0]) is None):
            self.sinks.append(node)
        elif self._keeps_off(node, axis) and all(self.axis(x) is not None for x in node.outputs):
            if op == "GatherND" and axis is not None:
                raise Decline("the selected rows are indexed")
            self.values.update(node.outputs)
        else:
            raise Decline(f"{op} may mix the selected rows")

    def _keeps_off(self, node: ir.Node, axis: int | None) -> bool:
        if node.op_type == "Slice":
            axes = nodes.integers(nodes.operand(node, 3))
        elif node.op_type in _AXIAL:
            axes = [nodes.attribute(node, "axis", _AXIAL[node.op_type])]
        else:
            return node.op_type in _ROW_WISE or node.op_type in NEUTRAL
        return axis is None or (axes is not None and axis not in [one % len(node.inputs[0].shape) for one in axes])


@rewrite("NonZero")
def compute_every_position(g: Builder, node: ir.Node) -> Any:
    if padded.of(node.inputs[0]):
        raise Decline("its mask is itself a selection")
    rows, mask = _Rows(node), node.inputs[0]
    sizes = g.sizes(mask)
    count = g.product(sizes)
    valid = g.reshape(g.cast(mask, _T.BOOL), [count])
    # The others repeat a selected position, whose values are known to be fit for what follows.
    at = g.Where(valid, g.arange(count), g.ArgMax(g.cast(valid, _T.FLOAT), axis=0))
    coordinates = [g.Mod(at / g.product(sizes[axis + 1 :]), sizes[axis]) for axis in range(len(sizes))]
    positions = g.Concat(*(g.reshape(part, [1, count]) for part in coordinates), axis=0)
    for sink in rows.sinks:
        with Builder(g.model, sink).arithmetic() as local:
            masked = _scatter(local, sink, valid) if sink.op_type == "ScatterND" else _reduce(local, sink, valid, rows)
            local.replace(sink, masked)
        g.touched += local.nodes
    return positions


def _scatter(g: Builder, node: ir.Node, valid: Any) -> Any:
    """Rows that were not selected go to a spare slice, which is then cut off."""
    data, indices, updates = node.inputs
    first, depth = g.size(data, 0), g.size(indices, -1)
    spare = g.vector([first, *[0] * (depth - 1)])
    padded = g.Concat(data, g.slice(data, 0, 0, 1), axis=0)
    indices = g.Where(g.along(valid, 0, g.rank(indices)), indices, spare)
    return g.slice(g.ScatterND(padded, indices, updates, **nodes.attributes(node)), 0, 0, -1)


def _reduce(g: Builder, node: ir.Node, valid: Any, rows: _Rows) -> Any:
    x = node.inputs[0]
    kept = g.Where(g.along(valid, rows.axis(x) or 0, g.rank(x)), x, neutral(node.op_type, x.dtype))
    result = g.op(node.op_type, kept, *node.inputs[1:], **nodes.attributes(node))
    return result / g.ReduceMean(g.cast(valid, x.dtype), keepdims=0) if node.op_type == "ReduceMean" else result
