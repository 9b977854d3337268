"""Asking the vendor's own library about one small graph."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith import backends
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.backends.tensorrt import driver as tensorrt
from enginesmith.compiler.graphs import files, nodes
from enginesmith.compiler.support.matrix import Status
from enginesmith.core.errors import EnginesmithError, WorkerLost, brief
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.core.samples import Arrays
from enginesmith.core.targets import Setup
from enginesmith.jobs import workers
from enginesmith.measure.comparison import Limits, compared

TOLERANCE = {2: 2e-2, 4: 3e-3, 8: 3e-3}  # by the bytes of a float
NEEDS_A_CARD = "generateForCurrent"  # where older TensorRT-RTX asks a GPU that is not there
_HOST_TROUBLE = re.compile(
    r"bad_alloc|out ?of ?memory|(failed to|cannot|can't|could not) (allocate|open|write|load library)|no space left"
    rf"|too many open files|temporarily unavailable|pthread_create|iostream error|{NEEDS_A_CARD}",
    re.IGNORECASE,
)


class Inconclusive(EnginesmithError):
    """A trial ended for a cause that says nothing of the node: a crash, a full disk, a library that does not load."""


def attempt(model: ir.Model, setup: Setup, inputs: Arrays, expected: Arrays | None) -> tuple[Status, str]:
    """Build the graph and compare what can be compared: values on a CPU runtime, shapes on TensorRT."""

    def build_and_run() -> tuple[Status, str]:
        _hush()
        with files.temporary(model) as graph, tempfile.TemporaryDirectory() as folder:
            specs = [TensorSpec(name=name, dtype=str(x.dtype), shape=list(x.shape)) for name, x in inputs.items()]
            try:
                driver, signature = backends.driver(setup), Signature(inputs=specs)
                if infer := getattr(driver, "output_shapes", None):
                    shapes = infer(graph, setup, signature)
                    wrong = [name for name, want in (expected or {}).items() if not _fits(shapes[name], want.shape)]
                else:
                    if not backends.named(setup.backend).runs_graphs:
                        graph = Path(folder) / driver.build(graph, Path(folder), setup, signature).file
                    runner = driver.open_artifact(graph, setup)
                    got = runner(inputs) if expected else {}
                    wrong = [name for name, want in (expected or {}).items() if not _close(got[name], want)]
            except Exception as error:
                if not _is_refusal(error):
                    raise
                return "unsupported", brief(error, 200)[:200]
        return ("wrong results", f"its output '{wrong[0]}' differs") if wrong else ("supported", "")

    try:
        return workers.forked(build_and_run)
    except (EnginesmithError, OSError) as error:
        raise Inconclusive(str(error)) from error


def _is_refusal(error: Exception) -> bool:
    """ONNX Runtime and OpenVINO's front end have error classes of their own; OpenVINO's core names its source file."""
    vendors = type(error).__module__.startswith(tuple(backends.BUILT_IN)) or isinstance(error, tensorrt.Refused)
    from_core = type(error) is RuntimeError and "src/" in str(error)
    return (vendors or from_core) and not _HOST_TROUBLE.search(str(error))


def _hush() -> None:
    """A refusal is an answer here, so the vendor's complaints are not worth a log."""
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _fits(inferred: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(inferred) == len(shape) and all(size in (-1, want) for size, want in zip(inferred, shape))


def _close(got: np.ndarray, want: np.ndarray) -> bool:
    return not compared({"": got}, {"": want}, Limits(override=TOLERANCE.get(want.itemsize))).misses()


def try_node(node: ir.Node, model: ir.Model, setup: Setup) -> tuple[Status, str] | None:
    """Try a node by itself. None where it cannot stand alone, which leaves the verdict to the build."""
    present = {value.name: value for value in node.inputs if value is not None}
    if nodes.subgraphs(node) or not all(nodes.is_tensor(v) and v.shape is not None for v in present.values()):
        return None
    integers = (value for value in present.values() if value.dtype.is_integer())
    if any(not nodes.is_constant(value) and not nodes.depends_on_data(value) for value in integers):
        return None  # sizes that the graph works out, which no made-up value can stand for
    copies, inputs, rng = {}, {}, np.random.default_rng(0)
    for name, value in present.items():
        if (known := nodes.constant(value)) is not None:
            copies[name] = ir.val(name, const_value=ir.tensor(known, name=name))
            continue
        shape, dtype = [2 if size is None else size for size in nodes.sizes(value) or []], value.dtype.numpy()
        # Zero is the one integer that is always a valid index, and one the one that is always a valid divisor.
        filler = rng.uniform(0.1, 0.9, shape) if dtype.kind == "f" else np.full(shape, node.op_type in ("Div", "Mod"))
        copies[name], inputs[name] = ir.val(name, value.dtype, shape), np.asarray(filler).astype(dtype)
    outputs = [ir.Value(name=f"trial_{index}", type=value.type) for index, value in enumerate(node.outputs)]
    operands = [value and copies[value.name] for value in node.inputs]
    graph = ir.Graph(
        [copies[name] for name in inputs],
        [new for new, old in zip(outputs, node.outputs) if nodes.is_used(old)],
        nodes=[ir.Node(node.domain, node.op_type, operands, node.attributes.values(), outputs=outputs)],
        initializers=[value for name, value in copies.items() if name not in inputs],
        opset_imports=dict(model.opset_imports),
        name="trial",
    )
    alone = ir.Model(graph, ir_version=model.ir_version)
    if not inputs or not graph.outputs:
        return None

    def reference() -> Arrays:
        _hush()
        with files.temporary(alone) as path:
            return onnxruntime.open_graph(path)(inputs)

    try:
        expected = workers.forked(reference)
    except (WorkerLost, OSError) as error:
        raise Inconclusive(str(error)) from error
    except EnginesmithError:
        if any(None in (nodes.sizes(v) or []) or v.dtype.is_integer() for v in present.values()):
            return None  # the made-up sizes or values may be what is wrong
        expected = None
    return attempt(alone, setup, inputs, expected)
