"""Non-maximum suppression with a result of a fixed size, and for backends that lack the operator."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import loops, nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.bounded import padded
from enginesmith.compiler.rewrites.rule import rewrite
from enginesmith.compiler.support.traits import TOP_K_LIMIT

_T = ir.DataType
_FLOAT = np.finfo(np.float32)
_SIDE = 16  # classes in one row of the grid on which they are moved apart
WINDOW = 128  # the candidates that one round looks at
_LINKS = 4  # how far one round follows a chain of overlaps


def suppress(
    g: Builder, boxes: Any, scores: Any, labels: Any, min_score: float, iou: float, limit: int
) -> tuple[Any, Any]:
    """The first `limit` results of torchvision's `batched_nms`, among the candidates that score above `min_score`.

    Takes float32 boxes [batch, n, 4] as x1, y1, x2, y2, and scores and labels [batch, n]. Gives positions
    [batch, limit], best first, and which of them were kept. The others are 0.
    """
    batch = g.size(scores, 0)
    passes = g.Greater(scores, min_score)
    if iou >= 1:
        ranked = g.Concat(g.Where(passes, scores, -np.inf), g.expand(g.constant(-np.inf), [batch, limit]), axis=1)
        best, index = g.TopK(ranked, [limit], axis=1, outputs=2)
        kept = g.Greater(best, min_score)
        return g.Where(kept, index, 0), kept
    # OpenVINO also suppresses at an overlap equal to the threshold, and torchvision does not.
    above = max(np.nextafter(np.float32(iou), np.float32(1)), _FLOAT.tiny)
    ranked = g.Unsqueeze(g.Where(passes, scores, -np.inf), axes=[1])
    chosen = g.NonMaxSuppression(_apart(g, boxes, labels, passes), ranked, [limit], [above], [min_score])
    # Its rows are image, class and position, one image after another. The row after them stands for "none".
    chosen = g.Concat(chosen, [[-1, 0, 0]], axis=0)
    owner, image = g.Gather(chosen, 0, axis=1), g.along(g.arange(batch), 0, 2)
    count = g.ReduceSum(g.cast(g.Equal(owner, image), _T.INT64), axes=[1])
    kept = g.Less(g.arange(limit), count)
    rows = g.Where(kept, g.Add(g.CumSum(count, 0, exclusive=1), g.arange(limit)), -1)
    return g.Gather(g.Gather(chosen, 2, axis=1), rows), kept


def _apart(g: Builder, boxes: Any, labels: Any, passes: Any) -> Any:
    """Each class gets a cell of a grid, which costs the coordinates fewer digits than a diagonal would."""
    corners = g.Where(g.Unsqueeze(passes, axes=[1]), g.Transpose(boxes, perm=[0, 2, 1]), 0)
    low, high = g.slice(corners, 1, 0, 2), g.slice(corners, 1, 2, 4)
    span = g.Mul(g.ReduceMax(g.Abs(corners), axes=[1, 2]), 2.5)
    label = g.Unsqueeze(g.cast(labels, _T.FLOAT), axes=[1])
    row = g.Floor(g.Mul(label, 1 / _SIDE))
    shift = g.Mul(g.Concat(g.Sub(label, g.Mul(row, _SIDE)), row, axis=1), span)
    # ONNX would turn an inverted box round. For torchvision it overlaps nothing, like one with no area.
    return g.Transpose(g.Concat(g.Add(low, shift), g.Add(g.Max(low, high), shift), axis=1), perm=[0, 2, 1])


@rewrite("NonMaxSuppression")
def suppress_in_rounds(g: Builder, node: ir.Node) -> Any:
    """Each class of each image is a group. Scratch memory is groups times candidates times `WINDOW`."""
    boxes, scores, per_group, iou, min_score = (nodes.operand(node, index) for index in range(5))
    if not (limit := (nodes.integers(per_group) or [0])[0]) > 0:
        raise Decline("its max_output_boxes_per_class is no positive constant")
    limit, valid = max(min(limit, _rows_read(node.outputs[0])), 1), None
    if (a := padded.of(boxes)) and (b := padded.of(scores)) and (a.axis, b.axis) == (1, 2):
        boxes, scores, valid = padded.spread(g, a, b.count), b.data, b.valid(g)
    alive = g.GreaterOrEqual(scores, -np.inf) if min_score is None else g.Greater(scores, min_score)
    ranked = g.Where(alive if valid is None else g.And(alive, valid), g.clamp(scores, _FLOAT.min, _FLOAT.max), -np.inf)
    batch, classes, length = g.sizes(scores)
    if isinstance(length, int) and length:
        window, space = min(WINDOW, length), min(limit, length)
    else:
        window, space = WINDOW, limit if limit <= TOP_K_LIMIT else g.clamp(g.vector([length]), 1, limit)
        ranked, boxes = g.Pad(ranked, [0, 0, 0, 0, 0, window], -np.inf), g.Pad(boxes, [0, 0, 0, 0, window, 0])
    grouped = [g.product([batch, classes]), g.size(ranked, 2)]
    sides = [g.reshape(g.expand(side, [batch, classes, grouped[1]]), grouped) for side in _sides(g, boxes, node)]
    found, counts = _rounds(g, g.reshape(ranked, grouped), sides, 0.0 if iou is None else iou, window, space)
    at, count = padded.positions(g, g.reshape(g.Less(padded.rows(g, space), counts), [-1]), ("kept", node))
    group, per_image = at / space, g.vector([classes])
    position = g.Gather(g.Concat(g.reshape(found, [-1]), [0], axis=0), at)
    columns = group / per_image, g.Mod(group, per_image), position
    return padded.cut(g, g.Concat(*(g.Unsqueeze(x, axes=[1]) for x in columns), axis=1), 0, count)


def _rows_read(value: ir.Value, counted: bool = False) -> int:
    """How many of the first rows matter. PyTorch asks for all, and then slices. `counted` follows their number."""
    needs = [padded.ANY_LENGTH] * value.is_graph_output()
    for reader, index in value.uses():
        op, settings = reader.op_type, [nodes.integers(x) for x in reader.inputs if x is not value]
        result, row = reader.outputs[0], (nodes.sizes(value) or [0, None])[1:]
        one_column = op == "Reshape" and row == [1] and settings == [[-1]]
        across = (op == "Slice" and settings[2:3] == [[1]]) or (op == "Squeeze" and settings in ([[1]], [[-1]]) and row)
        if counted and op == "Min" and len(settings) == 1 and settings[0]:
            needs.append(max(settings[0]))
        elif counted and op in ("Squeeze", "Unsqueeze", "Reshape") and not index:
            needs.append(_rows_read(result, True))
        elif counted or index:
            return padded.ANY_LENGTH
        elif one_column or across or (op == "Gather" and nodes.attribute(reader, "axis") == 1):
            needs.append(_rows_read(result))
        elif op == "Shape" and not row:
            needs.append(_rows_read(result, True))
        elif op == "Slice" and settings[0] == [0] and settings[2:] in ([], [[0]], [[0], [1]]):
            needs.append(settings[1][0] if settings[1] and settings[1][0] >= 0 else padded.ANY_LENGTH)
        else:
            return padded.ANY_LENGTH
    return max(needs, default=0)


def _sides(g: Builder, boxes: Any, node: ir.Node) -> list[Any]:
    """The low ends, the high ends and the area, each [batch, 1, candidates]."""
    a, b, c, d = (g.Unsqueeze(g.Gather(boxes, side, axis=2), axes=[1]) for side in range(4))
    if nodes.attribute(node, "center_point_box"):
        a, b, c, d = a - c / 2, b - d / 2, a + c / 2, b + d / 2
    else:
        a, b, c, d = g.Min(a, c), g.Min(b, d), g.Max(a, c), g.Max(b, d)
    return [a, b, c, d, (c - a) * (d - b)]


def _overlap(g: Builder, some: list[Any], others: list[Any], threshold: Any) -> Any:
    """[group, some, others]: 1 where the intersection over the union is above the threshold."""
    a, b = [g.Unsqueeze(x, axes=[2]) for x in some], [g.Unsqueeze(x, axes=[1]) for x in others]
    width, height = (g.Relu(g.Min(a[at + 2], b[at + 2]) - g.Max(a[at], b[at])) for at in (0, 1))
    common = width * height
    return g.cast(g.Greater(common / (a[4] + b[4] - common), threshold), _T.FLOAT)


def _rounds(g: Builder, ranked: Any, sides: list[Any], threshold: Any, window: int, space: Any) -> tuple[Any, Any]:
    """The kept positions [group, space] and their number. A round settles the best candidates that are still alive.

    A box is kept if no better one that is kept overlaps it. Applying that rule to all of the window at once, a few
    times over, is right up to the first box whose answer still changed. The rest waits for the next round.
    """
    groups, full = g.size(ranked, 0), g.vector([space])
    better = g.constant(np.triu(np.ones((window, window), np.float32), 1))

    def step(body: Builder, alive: Any, found: Any, count: Any) -> list[Any]:
        best, at = body.TopK(alive, [window], axis=1, outputs=2)
        picked = [body.GatherElements(side, at, axis=1) for side in sides]
        beats = _overlap(body, picked, picked, threshold) * better
        real = keep = body.cast(body.Greater(best, -np.inf), _T.FLOAT)
        for _ in range(_LINKS):
            before, keep = (
                keep,
                real * (1 - body.ReduceMax(body.Unsqueeze(keep, axes=[2]) * beats, axes=[1], keepdims=0)),
            )
        taken = body.And(body.Greater(keep, 0), body.Less(body.CumSum(body.Abs(keep - before), 1, exclusive=1), 0.5))
        ones = body.cast(taken, _T.INT64)
        slot = body.Where(taken, body.Min(count + body.CumSum(ones, 1, exclusive=1), full), full)
        count = body.Min(count + body.ReduceSum(ones, axes=[1]), full)
        picked[4] = body.Where(taken, picked[4], np.inf)  # a box of endless area overlaps nothing
        beaten = body.ReduceMax(_overlap(body, picked, sides, threshold), axes=[1], keepdims=0)
        alive = body.ScatterElements(alive, at, body.Where(taken, -np.inf, best), axis=1)
        alive = body.Where(body.Or(body.Greater(beaten, 0), body.Equal(count, full)), -np.inf, alive)
        more = body.Greater(body.ReduceMax(alive, keepdims=0), -np.inf)
        return [more, alive, body.ScatterElements(found, slot, at, axis=1), count]

    # A spare column takes what is not kept. TensorRT wants at least as many columns as a round writes.
    empty = [g.expand(g.constant(0), [groups, width]) for width in (space + window, 1)]
    _, found, count = loops.repeat(g, space, [ranked, *empty], step)
    return g.slice(found, 1, 0, -window), count
