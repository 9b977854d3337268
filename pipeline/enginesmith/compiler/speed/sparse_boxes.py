"""Compute a detector's boxes only for the candidates that score above the threshold.

The step after the model sets the other boxes to 0, so whatever leads to the boxes alone need not run there. Each chosen
candidate becomes one sample of a batch. A convolution becomes a product on the neighbours of the chosen positions, and
asks the layer before it for just those, each once.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.speed.rows import ELEMENTWISE

LEAST_SCORE = 0.05  # below it so many pass that whole convolutions are quicker


class Chosen(NamedTuple):
    image: Any
    position: Any


def apply(model: ir.Model) -> int:
    """Gives the number of convolutions that no longer run everywhere."""
    where = next((node for node in model.graph if _threshold(node) >= LEAST_SCORE), None)
    if where is None:
        return 0
    _skip_joins(model)
    g, boxes = Builder(model, where), where.inputs[1]
    passes = where.inputs[0].producer().inputs[0]
    picker = Picker(g, _ancestors(model, where), g.Shape(passes, end=1))
    try:
        with g.arithmetic():
            # In the order of positions, as the levels are joined. The first is always taken, so that nothing is empty.
            pairs = g.NonZero(g.Or(g.Transpose(passes), g.along(g.Equal(g.arange(g.size(boxes, 1)), 0), 0, 2)))
            chosen = Chosen(g.Gather(pairs, 1), g.Gather(pairs, 0))
            found = g.Squeeze(picker.at(boxes, 1, chosen), axes=[1])
            g.at, places = where, g.Transpose(g.Gather(pairs, [1, 0]))
            spread = g.ScatterND(g.expand(g.constant(0, boxes.dtype), [picker.batch, *boxes.shape[1:]]), places, found)
    except Decline:
        picker.spared.clear()
    if not picker.spared:
        g.discard()
        return 0
    spread.shape = boxes.shape
    model.graph.insert_before(where, g.nodes)
    where.replace_input_with(1, spread)
    return len(picker.spared)


def _threshold(node: ir.Node) -> float:
    """Of Where(scores > threshold, boxes, 0), for scores [batch, n] and boxes [batch, n, 4]."""
    sizes = nodes.sizes(node.inputs[1]) if node.op_type == "Where" else None
    if not sizes or len(sizes) != 3 or None in sizes[1:] or not (lift := nodes.made_by(node.inputs[0], "Unsqueeze")):
        return 0
    if (nodes.sizes(node.inputs[0]) or [])[1:] != [sizes[1], 1] or not (
        test := nodes.made_by(lift.inputs[0], "Greater")
    ):
        return 0
    least = nodes.constant(test.inputs[1])
    return float(least.item()) if least is not None and least.size == 1 and nodes.module_of(node) == "wrap.after" else 0


def _through(value: Any) -> Any:
    """Past the mark between the model and a step."""
    border = value.producer()
    return border.inputs[0] if border is not None and border.op_type == "Border" else value


def _skip_joins(model: ir.Model) -> None:
    """A model joins its boxes and its scores, and the step takes them apart again."""
    for node in [node for node in model.graph if node.op_type == "Slice" and nodes.operand(node, 4) is not None]:
        join = nodes.made_by(_through(node.inputs[0]), "Concat")
        start, stop, axes, step = (nodes.integers(value) or [] for value in node.inputs[1:])
        if not join or step != [1] or axes != [1] or nodes.attribute(join, "axis") != 1 or not start or not stop:
            continue
        if node.outputs[0].is_graph_output():
            continue
        widths = [(nodes.sizes(part) or [None, None])[1] or 0 for part in join.inputs]
        ends = [0, *itertools.accumulate(widths)]
        for part, span in zip(join.inputs, itertools.pairwise(ends)):
            if all(widths) and range(*span) == range(ends[-1])[start[0] : stop[0]]:
                node.outputs[0].replace_all_uses_with(part)
    tidying.sweep(model)


def _ancestors(model: ir.Model, where: ir.Node) -> set[Any]:
    """The values that are needed whole even without the boxes."""
    needed = set(model.graph.outputs)
    for node in reversed(model.graph):
        if needed & set(node.outputs):
            needed |= {value for index, value in enumerate(node.inputs) if node is not where or index != 1}
    return needed


class Picker:
    def __init__(self, g: Builder, whole: set[Any], batch: Any) -> None:
        self.g, self.whole, self.batch = g, whole, batch
        self.spared: set[ir.Node] = set()
        self._known: dict[tuple[Any, ...], Any] = {}

    def at(self, value: Any, axis: int, chosen: Chosen) -> Any:
        """[chosen, ...] with a size of 1 along `axis`, which counts the candidates."""
        value = _through(value)
        if (key := (value, axis, chosen)) not in self._known:
            computed = self._computed(value, axis, chosen)
            self._known[key] = self._read(value, axis, chosen) if computed is None else computed
        return self._known[key]

    def _read(self, value: Any, axis: int, chosen: Chosen) -> Any:
        g, sizes = self.g, _static(value)
        others = [at for at in range(1, len(sizes)) if at != axis]
        if (known := nodes.constant(value)) is not None and len(known) == 1:
            return g.Gather(g.constant(known.swapaxes(0, axis)), chosen.position)
        table = g.Reshape(g.Transpose(value, perm=[0, axis, *others]), [-1, math.prod(sizes[at] for at in others)])
        row = chosen.position + g.Mod(chosen.image, g.Shape(value, end=1)) * sizes[axis]  # it may be broadcast
        return g.Reshape(g.Gather(table, row), _one(sizes, axis))

    def _computed(self, value: Any, axis: int, chosen: Chosen) -> Any:
        g, node, sizes = self.g, value.producer(), _static(value)
        if node is None or node.domain or value in self.whole:
            return None
        op, inputs, settings, rank = node.op_type, list(node.inputs), nodes.attributes(node), len(sizes)
        along = settings.get("axis", -1 if op == "Softmax" else 0) % rank
        if op in ELEMENTWISE:
            inputs = [self._operand(one, axis, rank, chosen) for one in inputs]
        elif op == "Concat" and along == axis:
            return self._levels(inputs, axis, chosen)
        elif op == "Concat" and along:
            inputs = [self.at(one, axis, chosen) for one in inputs]
        elif op == "Reshape":
            return self._reshaped(inputs[0], sizes, axis, chosen)
        elif op == "Transpose" and settings.get("perm", [1])[0] == 0:
            inputs[0] = self.at(inputs[0], settings["perm"][axis], chosen)
        elif (
            (op in ("Split", "Softmax") and along not in (0, axis))
            or (op == "Slice" and not {0, axis} & {at % rank for at in nodes.integers(nodes.operand(node, 3)) or [0]})
            or (op == "Conv" and axis > 1 and _kernel(node) == (1, 1))
        ):
            inputs[0] = self.at(inputs[0], axis, chosen)
        else:
            return None
        g.at = node
        results = g.op(op, *inputs, outputs=len(node.outputs), **settings)
        for old, new in zip(node.outputs, results if isinstance(results, tuple) else [results]):
            self._known[old, axis, chosen] = new
        return self._known[value, axis, chosen]

    def _operand(self, value: Any, axis: int, rank: int, chosen: Chosen) -> Any:
        if (known := nodes.constant(value)) is not None:
            known = known.reshape((1,) * (rank - known.ndim) + known.shape)
            if len(known) == 1:
                return value if known.shape[axis] == 1 else self._read(self.g.constant(known), axis, chosen)
        if self.g.rank(value) != rank or value.shape[axis] == 1:
            raise Decline("an operand is broadcast")
        return self.at(value, axis, chosen)

    def _levels(self, parts: list[Any], axis: int, chosen: Chosen) -> Any:
        g, start, results = self.g, 0, []
        for part in parts:
            position, size = chosen.position - start, _static(part)[axis]
            own = g.Gather(g.NonZero(g.And(g.GreaterOrEqual(position, 0), g.Less(position, size))), 0)
            spare = Chosen(*(g.Concat(g.Gather(x, own), [0], axis=0) for x in (chosen.image, position)))  # never empty
            results.append(g.slice(self.at(part, axis, spare), 0, 0, -1))
            start += size
        return g.Concat(*results, axis=0)

    def _reshaped(self, source: Any, sizes: list[int], axis: int, chosen: Chosen) -> Any:
        old = _static(source)
        if axis != len(sizes) - 1 or math.prod(old[1:]) != math.prod(sizes[1:]):
            return None
        if old[-1] == sizes[-1]:
            return self.g.Reshape(self.at(source, len(old) - 1, chosen), _one(sizes, axis))
        if len(old) == 4 and old[2] * old[3] == sizes[-1]:
            return self.g.Reshape(self._pixels(source, chosen), _one(sizes, axis))
        return None

    def _pixels(self, value: Any, chosen: Chosen) -> Any:
        """[chosen, channels] of a map [batch, channels, height, width]."""
        if (key := (value, chosen)) not in self._known:
            flat = chosen.image * math.prod(_static(value)[2:]) + chosen.position
            self._known[key] = self._layer(value, chosen) if self._is_local(value) else self._rows(value, flat)
        return self._known[key]

    def _rows(self, value: Any, flat: Any) -> Any:
        g = self.g
        return g.Gather(g.Reshape(g.Transpose(value, perm=[0, 2, 3, 1]), [-1, value.shape[1]]), flat)

    def _is_local(self, value: Any) -> bool:
        """Whether only the boxes need it, and each of its pixels follows from a few."""
        if (node := value.producer()) is None or node.domain or value in self.whole:
            return False
        if node.op_type == "Conv":
            return _kernel(node) is not None and nodes.attribute(node, "group", 1) == 1
        fixed = [known for one in node.inputs if (known := nodes.constant(one)) is not None]
        alike = all(nodes.is_constant(one) or nodes.same_shape(one, value) for one in node.inputs if one is not None)
        return node.op_type in ELEMENTWISE and alike and all(known.size == 1 and known.ndim < 2 for known in fixed)

    def _layer(self, value: Any, chosen: Chosen) -> Any:
        g, node = self.g, value.producer()
        if node.op_type != "Conv":
            inputs = [
                one if one is None or nodes.is_constant(one) else self._pixels(one, chosen) for one in node.inputs
            ]
            g.at = node
            return g.op(node.op_type, *inputs, **nodes.attributes(node))
        weights: Any = nodes.constant(node.inputs[1])
        if weights.shape[2:] == (1, 1):
            rows = self._pixels(node.inputs[0], chosen)
        else:
            rows = g.Reshape(self._neighbours(node, weights.shape[2:], chosen), [-1, weights[0].size])
        self.spared.add(node)
        g.at, bias = node, nodes.operand(node, 2)
        product = g.MatMul(rows, g.constant(weights.transpose(2, 3, 1, 0).reshape(-1, len(weights))))
        return product if bias is None else product + bias

    def _neighbours(self, conv: ir.Node, kernel: tuple[int, int], chosen: Chosen) -> Any:
        """[chosen, taps, channels], with zeros for the padding."""
        g, source = self.g, conv.inputs[0]
        height, width = _static(source)[2:]
        down, across = (np.indices(kernel) - np.array(kernel)[:, None, None] // 2).reshape(2, -1)
        rows, columns = np.indices((height, width)).reshape(2, -1, 1) + np.array([down, across])[:, None]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        g.at, area = conv, height * width
        present = g.Gather(g.constant(inside), chosen.position)
        own = g.Unsqueeze(chosen.image * area + chosen.position, axes=[1])
        flat = own + g.Where(present, g.constant(down * width + across), g.constant(0))
        if self._is_local(source) and len(source.uses()) == 1:
            every = g.expand(g.constant(0), [self.batch * area])
            listed = g.Reshape(flat, [-1])
            marks = g.ScatterElements(every, listed, g.Min(listed, 0) + 1)
            needed = g.Gather(g.NonZero(marks), 0)
            once = self._pixels(source, Chosen(image := needed / area, needed - image * area))
            g.at = conv
            taps = g.Gather(once, g.Gather(g.CumSum(marks, 0, exclusive=1), flat))
        else:
            taps = self._rows(source, flat)
        return taps * g.Unsqueeze(g.cast(present, source.dtype), axes=[2])


def _static(value: Any) -> list[int]:
    """Its sizes, with -1 for the batch."""
    sizes = nodes.sizes(value)
    if not sizes or None in sizes[1:]:
        raise Decline("the number of candidates varies")
    return [-1, *(size or 0 for size in sizes[1:])]


def _one(sizes: list[int], axis: int) -> list[int]:
    return [1 if at == axis else size for at, size in enumerate(sizes)]


def _kernel(conv: ir.Node) -> tuple[int, ...] | None:
    """Of a convolution in two dimensions whose result lies over its input."""
    weights, settings = nodes.constant(conv.inputs[1]), nodes.attributes(conv)
    if weights is None or weights.ndim != 4 or settings.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    kernel, plain = weights.shape[2:], {*settings.get("strides", [1]), *settings.get("dilations", [1])} == {1}
    return kernel if plain and [2 * pad + 1 for pad in settings.get("pads", [0] * 4)] == [*kernel] * 2 else None
