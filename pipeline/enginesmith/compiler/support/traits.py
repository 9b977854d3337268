"""The conditions that real gaps hang on, as short phrases such as `antialias=1` or `input is uint8`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from enginesmith.compiler.graphs import nodes

# Integer attributes that switch behaviour. Sizes and axes are left out: support does not depend on their values.
_SWITCHES = {
    "align_corners", "antialias", "ceil_mode", "center_point_box", "count_include_pad", "exclude_outside", "exclusive",
    "fmod", "input_forget", "interleaved", "inverse", "is_causal", "largest", "layout", "linear_before_reset",
    "noop_with_empty_axes", "onesided", "qk_matmul_output_mode", "reverse", "select_last_index", "sorted",
    "storage_order", "training_mode",
}  # fmt: skip
_WHEN_SET = {"activations", "batch_dims", "block_size", "clip", "extrapolation_value", "softcap"}
_FREE_TEXT = {"equation", "pattern", "delimiter", "locale"}
_RANKED = {
    "AffineGrid", "Attention", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DeformConv", "GridSample",
    "InstanceNormalization", "LpPool", "MaxPool", "RotaryEmbedding", "TensorScatter",
}  # fmt: skip
_SETTINGS = {"axes", "axis", "depth", "frame_step", "frame_length", "window", "training_mode", "dft_length", "W", "R"}
_POOLS = {"AveragePool", "LpPool", "MaxPool"}
TOP_K_LIMIT = 3840
NAMED_LINEAR = "mode=linear"


def traits(node: ir.Node, opset: int) -> frozenset[str]:
    schema = nodes.schema_of(node.op_type, opset, node.domain)
    if schema is None:
        return frozenset()
    return frozenset([*_of_attributes(node, schema), *_of_values(node, schema), *_of_shapes(node)])


def fault(node: ir.Node, opset: int) -> str | None:
    """How a node breaks the ONNX standard, as those of old exporters do."""
    schema = nodes.schema_of(node.op_type, opset, node.domain)
    if schema is None:
        return None
    for name in node.attributes.keys() - schema.attributes.keys():
        return f"has the attribute '{name}', which opset {opset} does not"
    bound: dict[str, Any] = {}
    for index, value in enumerate(node.inputs):
        parameter = nodes.formal(schema.inputs, index)
        if nodes.is_tensor(value) and parameter.is_homogeneous:
            first = bound.setdefault(parameter.type_str, value.dtype)
            if first != value.dtype:
                return f"mixes the types {first.numpy()} and {value.dtype.numpy()}"
    return None


def _of_attributes(node: ir.Node, schema: Any) -> Iterator[str]:
    for name, value in nodes.attributes(node).items():
        if name not in schema.attributes:
            continue
        default = schema.attributes[name].default_value
        other_mode = isinstance(value, str) and name not in _FREE_TEXT and value != default.s.decode()
        if other_mode or (name in _SWITCHES and value != default.i):
            yield f"{name}={value}"
        elif (node.op_type, name, value) == ("GridSample", "mode", "linear"):
            yield NAMED_LINEAR  # the default, which a parser may not know by name
        elif (name in _WHEN_SET and value) or (name.endswith("window_size") and value != default.i):
            yield f"with {name}"
        elif name == "equation" and value != value.lower():
            yield "upper-case equation"
        elif name == "dilations" and node.op_type in _POOLS and max(value) > 1:
            yield "dilated"
        elif name == "dilations" and node.op_type == "ConvTranspose" and max(value) > 1:
            yield from ["strided and dilated"] if max(nodes.attribute(node, "strides", [1])) > 1 else []
        elif name == "axes" and node.op_type == "Resize":
            yield "with axes"
        elif name == "pads" and node.op_type == "DeformConv" and value[: len(value) // 2] != value[len(value) // 2 :]:
            yield "uneven pads"


def _of_values(node: ir.Node, schema: Any) -> Iterator[str]:
    seen = set()
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        parameter = nodes.formal(schema.inputs, index)
        if parameter.option.name == "Optional" and nodes.sizes(value) != [0]:
            yield f"with {parameter.name}"
        if parameter.name in _SETTINGS and not nodes.is_constant(value):
            yield f"{parameter.name} not constant"
        if (kind := _kind(value)) and len(nodes.allowed_types(schema, parameter)) > 1:
            seen.add(kind)
            is_index = parameter.type_str in ("Tind", "I") or parameter.name in _SETTINGS
            if kind != "float32" and not (is_index and kind in ("int32", "int64")):
                entering = node.op_type == "Cast" and kind == "uint8" and value.is_graph_input()
                yield "uint8 graph input" if entering else f"input is {kind}"
    for index, value in enumerate(node.outputs):
        parameter, kind = nodes.formal(schema.outputs, index), _kind(value)
        if index and parameter.option.name == "Optional" and nodes.is_used(value):
            yield f"gives {parameter.name}"
        if kind not in (*seen, None, "float32") and len(nodes.allowed_types(schema, parameter)) > 1:
            leaving = node.op_type == "Cast" and kind == "uint8" and not value.uses()
            yield "uint8 graph output" if leaving else f"output is {kind}"
    if node.op_type.endswith("QuantizeLinear"):
        zero = nodes.constant(nodes.operand(node, 2))
        if nodes.operand(node, 2) is not None and (zero is None or zero.any()):
            yield "zero point not 0"


def _kind(value: ir.Value) -> str | None:
    if value.type is None:
        return None
    if not nodes.is_tensor(value):
        return "a sequence" if isinstance(value.type, ir.SequenceType) else "optional"
    return {"FLOAT": "float32", "DOUBLE": "float64"}.get(value.dtype.name, value.dtype.name.lower())


def _of_shapes(node: ir.Node) -> Iterator[str]:
    op, shapes = node.op_type, [nodes.sizes(value) for value in (*node.inputs, *node.outputs)]
    first = shapes[0] if node.inputs else None
    if op == "AffineGrid":
        first = shapes[-1]
    if first is not None and op in _RANKED:
        yield f"rank {len(first)}"
    if any(shape and len(shape) > 8 for shape in shapes):
        yield "rank over 8"
    if first and 0 in first:
        yield "empty input"
    if op == "TopK" and ((nodes.integers(nodes.operand(node, 1)) or [0])[0] > TOP_K_LIMIT):
        yield f"K over {TOP_K_LIMIT}"
    if op == "TopK" and nodes.depends_on_data(nodes.operand(node, 1)):
        yield "K depends on the data"
    if op == "Mod" and not nodes.attribute(node, "fmod") and (_kind(node.inputs[0]) or "").startswith("float"):
        yield "floats without fmod"
    if op in ("ArgMax", "ArgMin", "Softmax", "LogSoftmax") and first and len(first) == 1:
        yield "rank 1"
    if op in ("IsNaN", "IsInf") and node.inputs[0].producer() is not None:
        yield "computed input"
    if op == "Col2Im" and shapes[1] not in (None, [2]):
        yield "not 2D"
    if op == "MatMul" and first and len(first) == 1 and len(shapes[1] or ()) > 2:
        yield "vector times a batch"
    if op == "DFT" and first and len(first) > 3:
        yield "several signal axes"
    if op == "DFT" and first and first[-1] == 1:
        yield "real input"
    if op == "Pad" and min(nodes.integers(nodes.operand(node, 1)) or [0]) < 0:
        yield "negative pads"
    if op in _POOLS and nodes.attribute(node, "ceil_mode") and first:
        yield from _last_windows(node, first[2:])
    if op == "If":
        branches = zip(*(graph.outputs for graph in nodes.subgraphs(node)))
        if any(a.shape is not None and b.shape is not None and len(a.shape) != len(b.shape) for a, b in branches):
            yield "branches of unequal rank"


def _last_windows(pool: ir.Node, spatial: list[int | None]) -> Iterator[str]:
    """With ceil_mode, runtimes differ on a window that starts past the input, and on the mean of one that juts out."""
    kernel = nodes.attribute(pool, "kernel_shape")
    count = len(kernel)
    strides, dilations = (nodes.attribute(pool, name, [1] * count) for name in ("strides", "dilations"))
    pads = nodes.attribute(pool, "pads", [0] * 2 * count)
    for size, width, stride, dilation, before, after in zip(spatial, kernel, strides, dilations, pads, pads[count:]):
        span = dilation * (width - 1) + 1
        for length in [size] if size is not None else range(span, span + stride):
            if (start := -((length + before + after - span) // -stride) * stride) >= length + before:
                yield "last window starts in the padding"
            elif start + span > length + before + after and any(pads) and nodes.attribute(pool, "count_include_pad"):
                yield "last window ends past the counted padding"
