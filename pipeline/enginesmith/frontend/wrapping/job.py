"""The stage after the export: the steps join the graph, and the whole is compared with the host's own steps."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np

from enginesmith.compiler import steps
from enginesmith.compiler.graphs import files
from enginesmith.config.steps import After
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Exported, Steps
from enginesmith.core.samples import Arrays, corner, generate, shape_points
from enginesmith.core.storage import GRAPH, SKELETON, SKELETON_GRAPH
from enginesmith.frontend.export import finishing
from enginesmith.frontend.wrap import answers, candidates
from enginesmith.frontend.wrap.subject import Wrapped
from enginesmith.frontend.wrapping.references import WrappedReferences
from enginesmith.jobs import workers
from enginesmith.measure.answers import CANDIDATES


def wrap(
    subject: Wrapped,
    bare: Exported,
    source: Path,
    external: bool,
    max_error: float | dict[str, float] | None,
    folder: Path,
) -> Exported:
    """`bare` is the export, whose files are in `source`."""
    signature, step, plan = subject.signature, subject.step, subject.plan
    inputs = generate(plan.exported, corner(plan.exported.dims, "min"), np.random.default_rng(0))
    outputs = subject.inner.run(inputs) if step else {}
    read = answers.reads(step, outputs) if step else []
    signature.steps = Steps(frames=bool(plan.recipe))
    if step:
        signature.steps.after, signature.steps.classes = step.kind, _classes(step, outputs, bare)
    if step and step.detections:
        signature.steps.min_score, signature.steps.iou = step.detections.min_score, step.detections.iou
    workers.progress("running the steps on the host")
    references = WrappedReferences(subject, signature, folder)
    references.gather(shape_points(signature.dims), subject.weight_count())

    model = files.load(source / GRAPH)
    ports = [steps.port(spec, finishing.shape_of(spec, signature)) for spec in signature.inputs]
    steps.attach(model, ports, subject.image, plan.recipe, step, read, subject.mask)
    graph = files.save(model, folder / GRAPH, external)
    data_sized = set() if step else finishing.data_sized_axes(model)
    del model
    signature.outputs = [
        one for one in references.output_specs(lambda *axis: axis in data_sized) if one.name != CANDIDATES
    ]
    if misses := finishing.misses(graph, signature, references, references.limits(max_error)):
        raise EnginesmithError(
            f"with the steps of `wrap`, the graph does not give the host's answers: {misses[0].message}"
        )
    for name in (name for name in (SKELETON, SKELETON_GRAPH) if (source / name).exists()):
        shutil.copyfile(source / name, folder / name)
    own = {"signature": signature, "noise": references.noise, "parts": references.parts}
    return bare.model_copy(update=own | {"warnings": list(dict.fromkeys(bare.warnings + references.warnings))})


def mark_functions(bare: Exported, source: Path, external: bool, folder: Path) -> Exported:
    """Where all the steps are the user's own, the export holds them already."""
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(f"{GRAPH}*"))
    steps.mark_functions(model := files.load(source / GRAPH))
    files.save(model, folder / GRAPH, external)
    return bare


def _classes(step: After, outputs: Arrays, bare: Exported) -> int | None:
    if step.embedding:
        return None
    if not step.detections:
        return max(int(outputs[answers.reads(step, outputs)[0]].shape[1]), 2 * step.segments)
    if step.detections.decode == "torchvision":  # its outputs name only the classes that it found
        return len(bare.classes) or None
    return int(candidates.decoded(step.detections, outputs, 1, 1)[1].shape[-1])
