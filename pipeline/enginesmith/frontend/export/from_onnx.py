"""The export stage for a model that is ONNX already. Its reference is that file on ONNX Runtime."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import onnx_ir as ir

from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.rewrites import legacy_files
from enginesmith.compiler.rewrites.driver import make_runnable
from enginesmith.config.schema import Blueprint, Export, Input
from enginesmith.core import storage
from enginesmith.core.errors import ConfigError, EnginesmithError, brief, suggest
from enginesmith.core.records import Exported, Repair
from enginesmith.core.samples import Arrays, shape_points
from enginesmith.frontend.export import finishing, lookups, noise_nodes
from enginesmith.frontend.export.streams import references_for
from enginesmith.frontend.sources import ranges
from enginesmith.frontend.sources.base import DEFAULT_BATCH, Source
from enginesmith.frontend.wrap import plan


def describe(model: ir.Model) -> Source:
    """The inputs that the file declares."""
    source = Source()
    for value in model.graph.inputs:
        if value.is_initializer():
            continue
        if not nodes.is_tensor(value) or value.shape is None:
            return Source()
        shape: list[int | str] = []
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int) or size <= 0:
                label = getattr(size, "value", None) or ("batch" if axis == 0 else f"{value.name}_{axis}")
                size = re.sub(r"\W|^(?=\d)", "_", label)
                if axis == 0:
                    source.dims[size] = DEFAULT_BATCH
            shape.append(size)
        source.inputs[value.name] = Input.model_validate({"shape": shape, "dtype": value.dtype.numpy().name})
    return source


class OnnxSubject:
    """The file as a reference: read, checked against the config, and open on ONNX Runtime."""

    def __init__(self, config: Blueprint) -> None:
        self.path = path = Path(config.model.source)
        self.model = files.load(path)
        self.source = describe(self.model)
        self.plan = plan.make(config, self.source)
        self.signature = self.plan.exported
        self._check_inputs()
        known = [value.name for value in self.model.graph.outputs]
        for name in config.outputs.keys() - set(known):
            raise ConfigError(f"outputs.{name}: {path.name} has no such output; {suggest(name, known)}")
        self.selection = config.outputs or {name: name for name in known}
        self.repairs = [Repair(name="invalid file", detail=detail) for detail in legacy_files.modernise(self.model)]
        for spec in (spec for spec in self.signature.inputs if spec.noise):
            noise_nodes.read_input(self.model, spec)
        try:
            with files.temporary(self.model) if config.model.noise else contextlib.nullcontext(path) as reference:
                self._session = onnxruntime.open_graph(reference)
        except Exception as error:  # the nearest thing to a reference is then the mended file
            mended = self.model.clone()
            if not make_runnable(mended) and not self.repairs:
                raise EnginesmithError(
                    f"ONNX Runtime cannot load {path}, so nothing can judge its engines: {brief(error)}"
                ) from error
            with files.temporary(mended) as runnable:
                self._session = onnxruntime.open_graph(runnable)
        self._hash = storage.file_hash(path)
        self.source.warnings += ranges.widen(self.signature, lookups.rows_indexed(self.model), self.run)

    def _check_inputs(self) -> None:
        given = {spec.name: spec for spec in self.signature.inputs if not spec.noise}
        for name, declared in self.source.inputs.items():
            if name not in given:
                raise ConfigError(f"inputs: the file also takes '{name}'; add it, or leave `inputs` out")
            sizes = zip(declared.shape, given[name].shape)
            if len(declared.shape) != len(given[name].shape) or any(isinstance(a, int) and a != b for a, b in sizes):
                raise ConfigError(
                    f"inputs.{name}.shape: the file fixes it as {declared.shape}; export it with dynamic sizes"
                )
            if declared.dtype != given[name].dtype:
                raise ConfigError(f"inputs.{name}.dtype: the file takes {declared.dtype}")
        for name in given.keys() - {value.name for value in self.model.graph.inputs}:
            raise ConfigError(f"inputs.{name}: the file has no such input; {suggest(name, self.source.inputs)}")

    def run(self, inputs: Arrays) -> Arrays:
        outputs = self._session(inputs)
        return {new: outputs[old] for old, new in self.selection.items()}

    shaken = run

    def weight_count(self) -> int:
        return files.weight_bytes(self.model) // 4

    def weights_hash(self) -> str:
        return self._hash


def export(subject: OnnxSubject, options: Export, max_error: float | dict[str, float] | None, folder: Path) -> Exported:
    model, signature = subject.model, subject.signature
    noise_nodes.refuse(model)
    references = references_for(subject, signature, folder)
    references.gather(shape_points(signature.dims), subject.weight_count())

    ports = {value.name: value for value in model.graph.outputs}
    model.graph.outputs[:] = [ports[name] for name in subject.selection]
    tidying.keep_locations(model)
    for node in nodes.walk(model):  # a file's own notes on shapes can be stale
        for value in node.outputs:
            value.shape = None
    finishing.name_ports(model, signature, list(subject.selection.values()))
    tidying.infer_types(model)
    finishing.finish(model, signature)
    data_sized = finishing.data_sized_axes(model)
    signature.outputs = references.output_specs(lambda *axis: axis in data_sized)
    graph = files.save(model, folder / files.GRAPH, options.external_data)
    if misses := finishing.misses(graph, signature, references, references.limits(max_error)):
        raise EnginesmithError(f"the tidied graph does not match {subject.path}: {misses[0].message}")
    return Exported(
        signature=signature,
        route="onnx",
        repairs=subject.repairs,
        noise=references.noise,
        parts=references.parts,
        quantiser=finishing.quantiser(model),
        warnings=[*subject.source.warnings, *references.warnings],
        weights_hash=subject.weights_hash(),
    )
