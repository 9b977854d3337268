"""The ways from a PyTorch model to ONNX. Each runs in a process of its own, and is believed only after a comparison."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
import torch.fx.experimental._config
from torch._export import utils
from torch.onnx._internal.exporter import _registration, _schemas

from enginesmith.compiler.graphs import nodes
from enginesmith.core import formulas, usercode
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Point, Repair
from enginesmith.core.samples import generate
from enginesmith.frontend.export import float_sizes, guards, lowerings, repairs
from enginesmith.frontend.export.finishing import DATA_SIZED
from enginesmith.frontend.export.probe import Observed
from enginesmith.frontend.export.repairs.session import Session
from enginesmith.frontend.sources.subject import Subject

MOST_PADDED = 32
_TO_PYTHON = re.compile("Converting a tensor|Using len|Iterating over")
_onnx_functions = functools.cache(_registration.onnxscript_apis.get_torchlib_ops)
_SIGNATURE = (  # a method in older releases of torch
    (_schemas, "op_signature_from_function")
    if hasattr(_schemas, "op_signature_from_function")
    else (_schemas.OpSignature, "from_function")
)
_onnx_signature = functools.cache(getattr(*_SIGNATURE))


@dataclass
class Doubts:
    """What a capture changed, and the sizes at which it should be tested with care."""

    repairs: list[Repair] = field(default_factory=list)
    suspects: list[guards.Suspect] = field(default_factory=list)


class Traced(torch.nn.Module):
    def __init__(self, subject: Subject, session: Session, padded: bool = False) -> None:
        super().__init__()
        self.subject, self.session, self.padded = subject, session, padded
        self.training = False

    def forward(self, *tensors: Any) -> Any:
        signature = self.subject.signature
        self.session.guards = guards.Guards(signature, tensors)
        if not self.padded:
            return self.session.call(self.subject, tensors)
        batched = [spec.shape[:1] == [signature.batch] for spec in signature.inputs]
        count = tensors[batched.index(True)].shape[0]
        rows = torch.arange(signature.dims[str(signature.batch)].max).clamp(max=count - 1)
        results = self.session.call(self.subject, [x[rows] if leads else x for x, leads in zip(tensors, batched)])
        return tuple(result.index_select(0, torch.arange(count)) for result in results)


@contextlib.contextmanager
def _without_repeats() -> Iterator[None]:
    """Torch parses the source of all its ONNX functions for each capture, and lists its operators thirty times."""
    with (
        mock.patch.object(_registration.onnxscript_apis, "get_torchlib_ops", _onnx_functions),
        mock.patch.object(*_SIGNATURE, _onnx_signature),
        mock.patch.object(utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops)),
    ):
        yield


@functools.cache
def warm_exporter() -> None:
    """Do the slow part of the exporter's registry ahead, for forked workers to share.

    The registry itself cannot be kept: it lacks the operators of libraries that a model imports later, as torchvision.
    """
    with _without_repeats():
        _registration.ONNXRegistry.from_torchlib()


def dynamo(subject: Subject, seen: Observed, point: Point, route: str, opset: int) -> tuple[ir.Model, Doubts]:
    signature = subject.signature
    session = Session(subject, seen, repairs.ALWAYS if route == "plain" else repairs.ALL)
    ends = {size: formulas.ends(size, signature.dims) for spec in signature.inputs for size in spec.shape}
    hints = {size: torch.export.Dim.AUTO(min=low, max=high) for size, (low, high) in ends.items() if low < high}
    shapes = tuple(
        {axis: hints[size] for axis, size in enumerate(spec.shape) if size in hints} for spec in signature.inputs
    )
    example = subject.tensors(generate(signature, point, np.random.default_rng(0)))
    oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)
    with torch.no_grad(), oblivious, _without_repeats(), guards.without_input_checks(), guards.user_lines():
        with repairs.sparse.stand_ins(subject.model):
            traced = Traced(subject, session, route == "padded")
            program = torch.export.export(traced, example, dynamic_shapes=(shapes,), strict=False)
        session.guards.refuse_frozen()
        rounded = float_sizes.suspects(program, session.guards)
        program = lowerings.apply(program, session.notes)
        model = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False).model
    session.guards.refuse_frozen()
    if route == "padded":
        size = signature.dims[str(signature.batch)].max
        session.notes.append(
            Repair(name="padded batch", detail=f"every call computes {size} samples and drops the rest")
        )
    return model, Doubts(session.notes, session.guards.suspects() + rounded)


def legacy(
    subject: Subject, seen: Observed, point: Point, route: str, opset: int, folds: bool = True
) -> tuple[ir.Model, Doubts]:
    """TorchScript's tracer turns every Python value into a constant, and only warns."""
    if escapes := [escape for escape in seen.escapes if not _is_assertion(escape.line)]:
        raise EnginesmithError(f"{escapes[0].line}: tracing would keep the example's value here")
    signature, session = subject.signature, Session(subject, seen, repairs.FOR_TRACING)
    example = subject.tensors(generate(signature, point, np.random.default_rng(0)))
    axes = {
        spec.name: {a: size for a, size in enumerate(spec.shape) if isinstance(size, str)} for spec in signature.inputs
    }
    folder = Path(tempfile.mkdtemp())  # large models leave their weights there until the graph is saved
    with warnings.catch_warnings(record=True) as caught, torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        traced: Any = Traced(subject, session)
        if isinstance(subject.model, torch.jit.ScriptModule):
            traced = torch.jit.trace(traced, example, check_trace=False, strict=False)
        options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": min(opset, 20), "verbose": True}
        options |= {} if folds else {"do_constant_folding": False, "keep_initializers_as_inputs": True}  # nor merges
        torch.onnx.export(traced, example, str(folder / "traced.onnx"), dynamo=False, **options)
    model = ir.load(folder / "traced.onnx")
    for weight in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(weight)
    baked = (w for w in caught if w.category is torch.jit.TracerWarning and _TO_PYTHON.match(str(w.message)))
    places = (f"{w.filename}:{w.lineno}" for w in baked if usercode.is_user_file(w.filename))
    lines = [line for line in places if not _is_assertion(line) and line not in seen.constants]
    if lines and any(node.op_type in DATA_SIZED for node in nodes.walk(model)):
        raise EnginesmithError(f"{lines[0]}: tracing would keep the example's size here, and sizes depend on the data")
    suspects = []
    for name, dim in signature.dims.items() if lines else ():  # the tracer does not say which sizes a branch was on
        if len(dim.sizes) > 64:
            raise guards.frozen(name, f"{name} = {point[name]}", lines[0])
        suspects += [
            guards.Suspect(point | {name: size}, (name,), f"{name} = {point[name]}", lines[0]) for size in dim.sizes
        ]
    return model, Doubts(session.notes, suspects)


def _is_assertion(place: str) -> bool:
    file, _, number = place.rpartition(":")
    line, following = (linecache.getline(file, int(number) + offset).strip() for offset in (0, 1))
    return line.startswith(("assert ", "_assert(", "torch._assert(")) or following.startswith("raise ")


ROUTES = {"plain": dynamo, "repaired": dynamo, "legacy": legacy, "padded": dynamo}
