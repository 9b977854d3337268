"""What TensorRT's parser made of a node's attributes. With no GPU, this is how a misreading shows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from enginesmith.compiler.graphs import nodes
from enginesmith.cuda.runner import logger_for

_CLASSES = {"GRID_SAMPLE": "GridSample", "TOPK": "TopK", "SOFTMAX": "SoftMax", "LRN": "LRN"}
_MODES = {"bilinear": "LINEAR", "bicubic": "CUBIC", "zeros": "FILL", "constant": "FILL", "border": "CLAMP"}
_MODES |= {"edge": "CLAMP", "reflection": "REFLECT", "pytorch_half_pixel": "HALF_PIXEL"}
_MODES |= {"round_prefer_floor": "HALF_DOWN", "round_prefer_ceil": "HALF_UP"}
_ACTIVATIONS = {"Elu": ["alpha"], "LeakyRelu": ["alpha"], "ThresholdedRelu": ["alpha"]}
_ACTIVATIONS |= {"HardSigmoid": ["alpha", "beta"], "Selu": ["alpha", "gamma"]}


def parsed(trt: Any, graph: bytes) -> tuple[list[Any], Any]:
    """A graph's layers as the parser leaves them (none if it refuses), and what must stay alive for them."""
    builder = trt.Builder(logger_for(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger_for(trt))
    return list(network) if parser.parse(graph) else [], (parser, network, builder)


def misread(trt: Any, layers: list[Any], node: ir.Node, opset: int) -> Iterator[str]:
    """Each setting of the node that its layer does not have."""
    kind, wanted = _expected(node, opset)
    for layer in [layer for layer in layers if trt.ILayer.type.fget(layer).name == kind][-1:]:
        layer.__class__ = getattr(trt, f"I{_CLASSES.get(kind, kind.title().replace('_', ''))}Layer")
        for name, want in wanted.items():
            got: Any = getattr(layer, name, None)  # None: the layer has no place for it
            got = tuple(got)[: len(want)] if isinstance(want, tuple) and got is not None else getattr(got, "name", got)
            if not (math.isclose(got, want, rel_tol=1e-4) if isinstance(want, float) else got == want):
                yield f"{name} is {got}, not {want}"


def _expected(node: ir.Node, opset: int) -> tuple[str, dict[str, Any]]:
    op, rank = node.op_type, len(nodes.sizes(nodes.operand(node, 0)) or ())
    schema = nodes.schema_of(op, opset)

    def given(name: str, default: Any = None) -> Any:
        if name in schema.attributes and schema.attributes[name].default_value.type:
            default = ir.from_proto(schema.attributes[name].default_value).value
        return nodes.attribute(node, name, default)

    def mode(name: str, default: str = "") -> str:
        return _MODES.get(given(name, default), str(given(name, default)).upper())

    def if_set(name: str, plain: Any) -> dict[str, Any]:
        return {} if given(name, plain) == plain else {name: given(name)}

    def window() -> dict[str, Any]:
        ones = [1] * (rank - 2)
        pads = tuple(given("pads", [0] * 2 * len(ones)))
        explicit = given("auto_pad", "NOTSET") == "NOTSET" and op != "ConvTranspose" and not given("ceil_mode")
        # An average over uneven padding is made by padding more and cutting the result.
        explicit &= op != "AveragePool" or pads[: len(ones)] == pads[len(ones) :]
        padding = {"pre_padding": pads[: len(ones)], "post_padding": pads[len(ones) :]} if explicit else {}
        return {"stride_nd": tuple(given("strides", ones)), **padding}

    match op:
        case "GridSample":
            settings = {"interpolation_mode": mode("mode"), "sample_mode": mode("padding_mode")}
            return "GRID_SAMPLE", settings | {"align_corners": bool(given("align_corners"))}
        case "Resize" if opset > 10:
            single = "UPPER" if given("coordinate_transformation_mode") == "pytorch_half_pixel" else "FORMULA"
            cubic = {"cubic_coeff": given("cubic_coeff_a"), "exclude_outside": bool(given("exclude_outside"))}
            own = {"nearest": {"nearest_rounding": mode("nearest_mode")}, "cubic": cubic}.get(given("mode"), {})
            settings = {
                "resize_mode": mode("mode"),
                "coordinate_transformation": mode("coordinate_transformation_mode"),
            }
            return "RESIZE", settings | own | {"selector_for_single_pixel": single} | if_set("antialias", 0)
        case "MaxPool" | "AveragePool" | "LpPool":
            counted = {"average_count_excludes_padding": not given("count_include_pad")} if op == "AveragePool" else {}
            kernel = {"window_size_nd": tuple(given("kernel_shape")), "type": "MAX" if op == "MaxPool" else "AVERAGE"}
            return "POOLING", window() | kernel | counted | if_set("dilations", [1] * (rank - 2))
        case "Conv" | "ConvTranspose":
            own = {"dilation_nd": tuple(given("dilations", [1] * (rank - 2))), "num_groups": given("group")}
            return "CONVOLUTION" if op == "Conv" else "DECONVOLUTION", window() | own
        case "Pad":
            return "SLICE", {"mode": mode("mode")}
        case "TopK" | "ArgMax" | "ArgMin":
            axes = {"axes": 1 << given("axis") % rank} if rank > 1 else {}
            return "TOPK", axes | {"op": "MAX" if given("largest", op != "ArgMin") else "MIN"}
        case "ScatterND":
            return "SCATTER", {"mode": "ND"} | if_set("reduction", "none")
        case "ScatterElements":
            return "SCATTER", {"mode": "ELEMENT", "axis": given("axis") % rank} | if_set("reduction", "none")
        case "Gather" | "GatherElements":
            return "GATHER", {"axis": given("axis") % rank}
        case "GatherND":
            return "GATHER", {"num_elementwise_dims": given("batch_dims", 0)}
        case "LayerNormalization":
            return "NORMALIZATION", {"epsilon": given("epsilon"), "axes": (1 << rank) - (1 << given("axis") % rank)}
        case "GroupNormalization" | "InstanceNormalization":
            return "NORMALIZATION", {"epsilon": given("epsilon"), "num_groups": given("num_groups", 1)}
        case "LRN":
            return "LRN", {
                "alpha": given("alpha"),
                "beta": given("beta"),
                "k": given("bias"),
                "window_size": given("size"),
            }
        case "Softmax" | "LogSoftmax" if opset >= 13:
            return "SOFTMAX", {"axes": 1 << given("axis") % rank}
        case "CumSum":
            return "CUMULATIVE", {"exclusive": bool(given("exclusive")), "reverse": bool(given("reverse"))}
        case "ReverseSequence":
            return "REVERSE_SEQUENCE", {"batch_axis": given("batch_axis"), "sequence_axis": given("time_axis")}
        case "Gelu":
            return "ACTIVATION", {"type": "GELU_TANH" if given("approximate") == "tanh" else "GELU_ERF"}
        case _ if op in _ACTIVATIONS:
            return "ACTIVATION", dict(zip(("alpha", "beta"), map(given, _ACTIVATIONS[op])))
    return "", {}
