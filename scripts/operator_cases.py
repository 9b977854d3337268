"""The one-node graphs that the operator matrix is measured on: ONNX's own cases, and probes of what they leave out."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.support.traits import traits
from enginesmith.compiler.support.trial import attempt
from enginesmith.config.targets import Target
from enginesmith.core.samples import Arrays
from enginesmith.jobs import workers
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSETS = range(9, 25)
OTHER_TYPES = ("float16", "float64", "int64", "int32", "uint8", "bool")
_PARAMETERS = {
    "scales",
    "roi",
    "window",
    "values",
    "W",
    "R",
    "B",
    "P",
    "scale",
    "bias",
    "input_mean",
    "input_var",
    "slope",
}
_NO_ANSWER = ("Random", "Bernoulli", "Multinomial")


@dataclass
class Case:
    name: str
    proto: onnx.ModelProto
    inputs: Arrays
    expected: Arrays | None
    subject: int = 0
    """Which node the case is about."""
    origin: str = ""
    """The case that this one repeats in another opset."""

    @property
    def opset(self) -> int:
        return int(self.proto.opset_import[0].version)

    def load(self) -> tuple[ir.Model, ir.Node]:
        model = ir.from_proto(self.proto)
        tidying.infer_types(model)
        return model, model.graph[self.subject]

    def key(self) -> tuple[str, frozenset[str]]:
        model, node = self.load()
        return node.op_type, traits(node, nodes.opset(model))


def make(name: str, body: list[Any], opset: int, inputs: Arrays, fixed: Arrays, expected: Arrays | None = None) -> Case:
    def info(key: str, array: np.ndarray) -> Any:
        return helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    names = list(expected or filter(None, body[-1].output))
    graph = helper.make_graph(
        body,
        name,
        [info(*item) for item in inputs.items()],
        [helper.make_empty_tensor_value_info(key) for key in names],
        [numpy_helper.from_array(array, key) for key, array in fixed.items()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11)
    if expected is None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = dict(zip(names, map(np.asarray, ReferenceEvaluator(proto).run(None, inputs))))
    proto.graph.ClearField("output")
    proto.graph.output.extend(info(*item) for item in expected.items())
    random = body[0].op_type.startswith(_NO_ANSWER) or "training_dropout" in name
    return Case(name, proto, inputs, None if random else expected)


def dynamic(case: Case) -> Case:
    """With a first axis of unknown size, for which OpenVINO picks other kernels."""
    (proto := onnx.ModelProto()).CopyFrom(case.proto)
    for port in (*proto.graph.input, *proto.graph.output):
        for axis in port.type.tensor_type.shape.dim[:1]:
            axis.dim_param = f"rows_of_{port.name}"
    return replace(case, name=f"{case.name}_dynamic", proto=proto)


def _usual_opset(model: onnx.ModelProto) -> int | None:
    """Cases are stamped with an operator's newest version. Take the first from 20 to 24 at which the node is valid."""
    stamped = next((entry.version for entry in model.opset_import if not entry.domain), 0)
    op, copy = model.graph.node[0].op_type, onnx.ModelProto()
    copy.CopyFrom(model)
    if onnx.defs.get_schema(op, stamped).since_version != onnx.defs.get_schema(op).since_version:
        return stamped if 13 <= stamped <= 24 else None  # a case about an older version
    for opset in range(21 if op == "GroupNormalization" else 20, 25):  # its scale changed meaning in 21
        copy.opset_import[0].version = opset
        try:
            onnx.checker.check_model(copy, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            continue
        return opset
    return None


def standard_cases() -> list[Case]:
    """ONNX's cases with one node and plain tensors. Integer and scalar parameters become constants, as in exports."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases()
    cases = []
    for case in collected:
        graph, (given, wanted) = case.model.graph, case.data_sets[0]
        plain = all(
            isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1
            for x in (*given, *wanted)
        )
        if len(graph.node) != 1 or graph.node[0].domain or not plain or not (opset := _usual_opset(case.model)):
            continue
        node, inputs, fixed = graph.node[0], Arrays(), Arrays()
        schema = onnx.defs.get_schema(node.op_type, opset)
        for port, array in zip(graph.input, map(np.asarray, given)):
            position = list(node.input).index(port.name) if port.name in node.input else 0
            formal = nodes.formal(schema.inputs, position)
            named = formal.name in _PARAMETERS and (formal.name != "B" or len(schema.inputs) > 2)
            setting = array.dtype.kind in "iu" and formal.type_str != schema.inputs[0].type_str
            scalar = array.ndim == 0 or node.op_type.endswith("QuantizeLinear")
            (fixed if position and (named or setting or scalar) else inputs)[port.name] = array
        if node.op_type in ("ConstantOfShape", "Range"):
            inputs, fixed = {}, inputs | fixed
        expected = {port.name: np.asarray(array) for port, array in zip(graph.output, wanted)}
        cases.append(make(case.name, [node], opset, inputs, fixed, expected))
    return cases


def retyped(cases: list[Case]) -> Iterator[Case]:
    """Each operator's plainest float case in the other types that the operator allows, with values that overflow."""
    keys = [case.key() for case in cases]
    plainest: dict[str, tuple[int, Case]] = {}
    for case, (op, found) in zip(cases, keys):
        floats = case.expected and next(iter(case.inputs.values()), np.zeros(0, int)).dtype == np.float32
        if floats and len(found) < plainest.get(op, (99, case))[0] and not op.startswith(("Cast", "Quantize")):
            plainest[op] = (len(found), case)
    rng = np.random.default_rng(0)
    for op, (_, case) in plainest.items():
        node, opset = case.proto.graph.node[0], case.proto.opset_import[0].version
        schema = onnx.defs.get_schema(op, opset)
        data = 1 if op == "Where" else 0
        kind = schema.inputs[data].type_str
        same = {name for index, name in enumerate(node.input) if nodes.formal(schema.inputs, index).type_str == kind}
        fixed = {tensor.name: numpy_helper.to_array(tensor) for tensor in case.proto.graph.initializer}
        for dtype in OTHER_TYPES:
            if f"tensor({dtype.replace('float64', 'double')})" not in nodes.allowed_types(schema, schema.inputs[data]):
                continue
            top = {"uint8": 256, "bool": 2}.get(dtype, 5)

            def convert(arrays: Arrays, dtype: str = dtype, top: int = top, same: set[str] = same) -> Arrays:
                fresh = {n: x if "float" in dtype else rng.integers(top > 2, top, x.shape) for n, x in arrays.items()}
                return {n: np.asarray(fresh[n]).astype(dtype) if n in same else x for n, x in arrays.items()}

            try:
                yield make(f"{case.name}_as_{dtype}", [node], opset, convert(case.inputs), convert(fixed))
            except Exception:  # the reference evaluator lacks this type, so there is no answer to compare with
                continue


def probes() -> Iterator[Case]:
    """Forms that PyTorch exports and the standard's cases lack."""
    rng = np.random.default_rng(0)

    def real(*shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, shape).astype(np.float32)

    def probe(op: str, *operands: Any, live: int = 1, opset: int = 20, outputs: int = 1, **attributes: Any) -> Case:
        """The first `live` operands are inputs, and the rest constants."""
        arrays = {f"x{index}": np.asarray(x) for index, x in enumerate(operands) if x is not None}
        names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
        node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], **attributes)
        inputs = {name: x for name, x in arrays.items() if int(name[1:]) < live}
        fixed = {name: x for name, x in arrays.items() if name not in inputs}
        forms = [f"{x.dtype}{list(x.shape)}" if x.size > 1 else str(x.item()) for x in arrays.values()]
        settings = {name: value for name, value in attributes.items() if name != "value"}
        kind = attributes["value"].data_type if "value" in attributes else live
        return make(f"probe_{op}_{kind}_{settings}_{forms}", [node], opset, inputs, fixed)

    for rank in (1, 2, 3):
        image, kernel = real(2, 4, *[6] * rank), real(4, 4, *[3] * rank)
        for op in ("Conv", "ConvTranspose"):
            yield probe(op, image, kernel, real(4))
            yield probe(op, image, kernel, live=2)
            yield probe(op, image, kernel, strides=[2] * rank, dilations=[2] * rank)
        for op in ("MaxPool", "AveragePool"):
            yield probe(op, image, kernel_shape=[2] * rank)
            yield probe(op, image, kernel_shape=[3] * rank, strides=[2] * rank, ceil_mode=1)
        yield probe("AveragePool", image, kernel_shape=[3] * rank, pads=[1] * 2 * rank, count_include_pad=1)
        uneven: dict[str, Any] = {
            "kernel_shape": [3] * rank,
            "strides": [2] * rank,
            "pads": [1] * 2 * rank,
            "ceil_mode": 1,
        }
        case = probe("AveragePool", image, **uneven, count_include_pad=1)
        # The reference evaluator also counts what lies beyond the padding, and PyTorch does not.
        pool = getattr(torch.nn.functional, f"avg_pool{rank}d")
        yield replace(case, expected={"y0": pool(torch.from_numpy(image), 3, 2, 1, ceil_mode=True).numpy()})
        yield probe("InstanceNormalization", image, real(4), real(4))
    yield dynamic(probe("Div", np.arange(256, dtype=np.uint8), np.uint8(7)))  # a rounded quotient shows here
    for shape in ((3, 4), (3, 4, 5), (2, 4, 3, 3, 3)):
        yield probe("BatchNormalization", real(*shape), real(4), real(4), real(4), real(4) + 2)
    for rank in (2, 3):
        for mode in ("linear", "nearest", "cubic")[: 5 - rank]:
            for padding in ("zeros", "border", "reflection"):
                volume, grid = real(1, 2, *[5] * rank), 1.3 * real(1, *[4] * rank, rank)
                if mode != "cubic" or padding == "zeros":  # the reference's cubic border is not PyTorch's
                    yield probe(
                        "GridSample", volume, grid, live=2, mode=mode, padding_mode=padding, align_corners=rank - 2
                    )
    for padding, aligned in itertools.product(("zeros", "border", "reflection"), (0, 1)):  # as our rewrites make it
        image, grid = np.arange(50, dtype=np.float32).reshape(1, 2, 5, 5), np.linspace(-1.3, 1.3, 32, dtype=np.float32)
        yield probe("GridSample", image, grid.reshape(1, 4, 4, 2), live=2, padding_mode=padding, align_corners=aligned)
    for mode in ("nearest", "linear", "cubic"):
        for transform in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
            options: dict[str, Any] = {
                "mode": mode,
                "coordinate_transformation_mode": transform,
                "nearest_mode": "floor",
            }
            yield probe("Resize", real(1, 2, 5, 6), None, None, [1, 2, 8, 9], **options)
    for count in (3840, 3841):
        yield probe("TopK", rng.permutation(4000).astype(np.float32), [count], outputs=2)
    yield probe("TopK", real(2, 9), [3], live=2, outputs=2)
    yield probe("CumSum", real(2, 5), 1, live=2)
    yield probe("ReduceSum", real(2, 5), [1], live=2)
    yield probe("Pad", real(2, 6), [0, -1, 0, 2])
    yield probe("Transpose", real(*[1] * 7, 2, 3))
    yield probe("LayerNormalization", real(2, 5), real(5), real(5))
    for onesided in (0, 1):
        yield probe("DFT", real(1, 16, 1), 16, 1, onesided=onesided)
    yield probe("DFT", real(2, 3, 8, 2), 8, 2)
    for op, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1)):
        weights = real(2, gates * 3, 4), real(2, gates * 3, 3), real(2, gates * 6)
        states = [real(2, 2, 3)] * (2 if op == "LSTM" else 1)
        recurrent: dict[str, Any] = {"hidden_size": 3, "direction": "bidirectional"} | (
            {"linear_before_reset": 1} if op == "GRU" else {}
        )
        yield probe(op, real(5, 2, 4), *weights, None, *states, outputs=1 + len(states), **recurrent)
        yield _with_lengths(op, real(5, 2, 4), weights, recurrent)
    for reduction in ("none", "add", "mul", "min", "max"):
        yield probe("ScatterND", real(4, 3), [[1], [3]], real(2, 3), live=3, reduction=reduction)
        yield probe("ScatterElements", real(4, 2), [[1, 0], [3, 2]], real(2, 2), live=3, reduction=reduction)
    yield from (probe(op, real(5)) for op in ("ArgMax", "ArgMin", "Softmax", "LogSoftmax"))
    for op in ("IsNaN", "IsInf"):  # between operators that a runtime may fuse it with
        steps = [("Mul", ["x", "two"], ["a"]), (op, ["a"], ["b"]), ("Where", ["b", "two", "a"], ["y"])]
        given = {"x": np.append(real(19), np.nan if op == "IsNaN" else np.inf).astype(np.float32)}
        body, two = [helper.make_node(*step) for step in steps], {"two": np.array(2, np.float32)}
        yield replace(make(f"fused_{op}", body, 20, given, two), subject=1)
    yield probe("Einsum", real(2, 3), real(4, 3), live=2, equation="I D, J D -> I J")
    yield probe("Range", 0, 7, 1, live=0)
    for dtype in ("float32", "int64", "bool"):
        yield probe("ConstantOfShape", [2, 3], live=0, value=numpy_helper.from_array(np.ones(1, dtype)))
    for dtype in ("float32", "int64", "int32", "bool"):
        yield probe("Where", real(3) > 0, *(np.asarray(real(2, 3) * 3).astype(dtype)), live=3)
    for op in ("And", "Or", "Xor"):
        yield probe(f"Bitwise{op}", *rng.integers(-99, 99, (2, 5)), live=2)
    yield probe("Mod", rng.integers(-99, 99, 5), 7)
    yield probe("Pow", real(5), 2)
    yield probe("Equal", real(5), real(5), live=2)
    yield probe("NonZero", real(2, 5) > 0)
    kinds = ("float32", *OTHER_TYPES, "int8", "int16")
    for source, to in (
        [("float32", kind) for kind in kinds]
        + [(kind, "float32") for kind in kinds[1:]]
        + [("uint8", "int32"), ("int32", "uint8")]
    ):
        yield probe("Cast", np.arange(4).astype(source), to=helper.np_dtype_to_tensor_dtype(np.dtype(to)))
    uint8, float32 = onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT
    through = [helper.make_node("Cast", ["x"], ["u"], to=uint8), helper.make_node("Cast", ["u"], ["y"], to=float32)]
    for subject in (0, 1):
        case = make(f"probe_uint8_inside_{subject}", through, 20, {"x": real(5) * 9 + 10}, {})
        case.subject = subject
        yield case
    pair = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"]),
    ]
    for subject in (0, 1):
        case = make(
            f"probe_quantised_{subject}",
            pair,
            20,
            {"x": real(2, 5)},
            {"s": np.array(0.01, np.float32), "z": np.array(0, np.int8)},
        )
        case.subject = subject
        yield case
    yield from _control_flow(real(2, 3))


def _with_lengths(op: str, x: np.ndarray, weights: tuple[np.ndarray, ...], options: dict[str, Any]) -> Case:
    """With a dynamic batch, as exported. The reference evaluator ignores lengths, so ONNX Runtime gives the answer."""
    node = helper.make_node(op, ["x", "w", "r", "b", "lengths"], ["y"], **options)
    case = make(
        f"probe_{op}_lengths", [node], 20, {"x": x, "lengths": np.array([2, 4], np.int32)}, dict(zip("wrb", weights))
    )
    for port, axis in zip((*case.proto.graph.input, *case.proto.graph.output), (1, 0, 2)):
        port.type.tensor_type.shape.dim[axis].dim_param = "batch"
    with files.temporary(case.load()[0]) as path:
        case.expected = workers.forked(lambda: onnxruntime.open_graph(path)(case.inputs))
    return case


def _control_flow(x: np.ndarray) -> Iterator[Case]:
    def value(name: str, shape: Any, kind: int = onnx.TensorProto.FLOAT) -> Any:
        return helper.make_tensor_value_info(name, kind, shape)

    def branch(op: str, shape: list[int], **attributes: Any) -> Any:
        return helper.make_graph([helper.make_node(op, ["x"], [op], **attributes)], op, [], [value(op, shape)])

    for name, other in (("equal", branch("Neg", [2, 3])), ("unequal", branch("ReduceSum", [], keepdims=0))):
        choice = helper.make_node("If", ["c"], ["y"], then_branch=branch("Abs", [2, 3]), else_branch=other)
        yield make(f"probe_If_{name}", [choice], 20, {"c": np.array(True), "x": x}, {})
    flag, count = onnx.TensorProto.BOOL, onnx.TensorProto.INT64
    steps = [helper.make_node("Identity", ["go"], ["again"]), helper.make_node("Add", ["v", "v"], ["w"])]
    ports = [value("i", [], count), value("go", [], flag), value("v", [2, 3])]
    body = helper.make_graph(steps, "body", ports, [value("again", [], flag), value("w", [2, 3])])
    loop = helper.make_node("Loop", ["n", "c", "x"], ["y"], body=body)
    yield make("probe_Loop", [loop], 20, {"x": x}, {"n": np.array(3), "c": np.array(True)})
    for build, operands in (("SplitToSequence", ["x"]), ("SequenceConstruct", ["x", "x"])):
        for read in (
            helper.make_node("SequenceAt", ["s", "i"], ["y"]),
            helper.make_node("ConcatFromSequence", ["s"], ["y"], axis=0),
        ):
            for subject in (0, 1):
                fixed = {"i": np.array(1)} if read.op_type == "SequenceAt" else {}
                body = [helper.make_node(build, operands, ["s"]), read]
                case = make(f"probe_{build}_{read.op_type}_{subject}", body, 20, {"x": x}, fixed)
                case.subject = subject
                yield case


def other_versions(cases: list[Case]) -> Iterator[Case]:
    """Each operator's plainest case at its versions that `cases` leave out; for GridSample, one of each mode."""
    by_op: dict[str, list[tuple[frozenset[str], Case]]] = {}
    for case in cases:
        op, found = case.key()
        by_op.setdefault(op, []).append((found, case))
    for op, own in by_op.items():
        seen = [nodes.schema_of(op, case.opset).since_version for _, case in own]
        schemas = {schema.since_version: schema for at in OPSETS if (schema := nodes.schema_of(op, at))}
        plain = [(found, case) for found, case in own if len(case.proto.graph.node) == 1 and case.expected]
        plain.sort(key=lambda item: (len(item[0]), not item[1].inputs))
        for version, schema in schemas.items():
            if min(seen) <= version <= max(seen) or schema.deprecated:
                continue
            modes = ("", "mode=linear", "mode=nearest", "mode=cubic") if op == "GridSample" else ("",)
            for mode in modes:
                fitting = [case for found, case in plain if not mode or mode in found][:8]
                yield from itertools.islice(filter(None, (_restamped(case, schema) for case in fitting)), 1)


def _restamped(case: Case, schema: Any) -> Case | None:
    """None where the node is not valid in that version, or means something else there."""
    proto = onnx.ModelProto()
    proto.CopyFrom(case.proto)
    opset = proto.opset_import[0].version = max(schema.since_version, OPSETS[0])
    node, fixed = proto.graph.node[0], {tensor.name: tensor for tensor in proto.graph.initializer}
    formals = nodes.schema_of(node.op_type, case.opset).inputs
    for index, name in reversed(list(enumerate(node.input))):  # many inputs began as attributes
        if name in fixed and (formal := nodes.formal(formals, index).name.lower()) in schema.attributes:
            values, kind = numpy_helper.to_array(fixed[name]).ravel().tolist(), schema.attributes[formal].type
            if values:
                node.attribute.append(helper.make_attribute(formal, values if kind.name.endswith("S") else values[0]))
            del node.input[index]
    for attribute in node.attribute:
        if node.op_type == "GridSample" and opset < 20 and attribute.s in (b"linear", b"cubic"):
            attribute.s = b"bi" + attribute.s
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    moved = Case(f"{case.name}_in_{opset}", proto, case.inputs, case.expected, origin=case.name)
    status, _ = attempt(moved.load()[0], Target(backend="onnxruntime"), case.inputs, case.expected)
    return None if status == "wrong results" else moved
