"""Shape arithmetic that the graph's own sizes settle. Runtimes fuse no pattern that it stands in the middle of."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, infer
from enginesmith.compiler.speed.rows import ELEMENTWISE

Size = int | tuple[ir.Value, int]  # a number, or a tensor's dynamic axis


def swap_directly(model: ir.Model) -> int:
    count = sum(_swap_in_one_step(model, node) for node in list(model.graph) if node.op_type == "Reshape")
    for node in model.graph if count else ():  # the sizes that the detour hid
        vague = not nodes.same_shape(node.outputs[0], node.outputs[0])
        if vague and node.op_type in (*ELEMENTWISE, "MatMul", "Softmax"):
            infer(nodes.schema_of(node.op_type, nodes.opset(model)), node)
    return count


def _sizes_of(value: ir.Value) -> list[Size] | None:
    known = nodes.sizes(value)
    return None if known is None else [(value, axis) if size is None else size for axis, size in enumerate(known)]


def _entries(vector: ir.Value) -> list[Size] | None:
    """What a vector of sizes holds, if it is only cut and joined from shapes and constants."""
    if (numbers := nodes.integers(vector)) is not None:
        return list(numbers)
    node = nodes.made_by(vector, "Shape", "Slice", "Concat")
    if node is None:
        return None
    if node.op_type == "Shape":
        whole = _sizes_of(node.inputs[0])
        return whole and whole[nodes.attribute(node, "start") : nodes.attribute(node, "end")]
    parts = [_entries(value) for value in node.inputs if value is not None]
    if None in parts:
        return None
    if node.op_type == "Concat":
        return [size for part in parts for size in part or ()]
    start, stop = (nodes.integers(value) for value in node.inputs[1:3])
    plain = start and stop and (len(parts) < 5 or parts[4] == [1])
    return parts[0][start[0] : stop[0]] if plain and parts[0] and start and stop else None


def _swap_in_one_step(model: ir.Model, last: ir.Node) -> bool:
    """Exporters swap the last two axes by merging the others, transposing, and parting them again."""
    swap = nodes.made_by(last.inputs[0], "Transpose")
    first = swap and nodes.made_by(swap.inputs[0], "Reshape")
    if not swap or not first or nodes.attribute(swap, "perm") != [0, 2, 1]:
        return False
    source = first.inputs[0]
    sizes, merged = _sizes_of(source), _entries(first.inputs[1])
    if not sizes or len(sizes) < 3 or not merged or merged[1:] != sizes[-2:]:
        return False
    wanted, parted = [*sizes[:-2], sizes[-1], sizes[-2]], _entries(last.inputs[1]) or []
    if len(parted) != len(wanted) or any(size not in (-1, right) for size, right in zip(parted, wanted)):
        return False
    g, rank = Builder(model, last), len(sizes)
    result = g.Transpose(source, perm=[*range(rank - 2), rank - 1, rank - 2])
    shape = result.shape
    g.replace(last, result)
    result.shape = shape
    return True


def drop_idle_reshapes(model: ir.Model) -> int:
    idle = [n for n in model.graph if n.op_type == "Reshape" and nodes.same_shape(n.inputs[0], n.outputs[0])]
    for node in (idle := [node for node in idle if not node.outputs[0].is_graph_output()]):
        node.outputs[0].replace_all_uses_with(node.inputs[0])
    return len(idle)


def drop_unit_axes(model: ir.Model) -> int:
    """An axis of size 1 that a Reshape makes, a Transpose moves and a Squeeze removes is never made."""
    count = 0
    for last in [node for node in model.graph if node.op_type == "Squeeze"]:
        swap = nodes.made_by(last.inputs[0], "Transpose")
        first = swap and nodes.made_by(swap.inputs[0], "Reshape")
        if not swap or not first:
            continue
        axes, order = nodes.integers(nodes.operand(last, 1)) or [], nodes.attribute(swap, "perm")
        target = nodes.integers(first.inputs[1])
        if len(axes) != 1 or not order or not target or nodes.attribute(first, "allowzero"):
            continue
        unit = order.pop(axes[0])
        if 0 not in target[unit:]:  # a 0 copies the input's size at its own position
            g, made = Builder(model, last), nodes.sizes(first.outputs[0]) and list(first.outputs[0].shape)
            narrower = g.Reshape(first.inputs[0], target[:unit] + target[unit + 1 :])
            narrower.shape = ir.Shape(made[:unit] + made[unit + 1 :]) if made else narrower.shape
            g.replace(last, g.Transpose(narrower, perm=[axis - (axis > unit) for axis in order]))
            count += 1
    return count
