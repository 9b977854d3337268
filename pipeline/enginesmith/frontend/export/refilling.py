"""What export gives, for new weights and with no tracing: the skeleton is filled, finished and compared."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path

import torch

from enginesmith.compiler.graphs import files
from enginesmith.core.errors import EnginesmithError, short_source
from enginesmith.core.records import Exported, Repair, Skeleton
from enginesmith.core.samples import shape_points
from enginesmith.core.storage import SKELETON, SKELETON_GRAPH
from enginesmith.frontend.export import finishing, job, skeleton
from enginesmith.frontend.export.state import Snapshot
from enginesmith.frontend.export.streams import references_for
from enginesmith.frontend.sources.subject import Subject
from enginesmith.jobs import workers

_DEPLOY = "Deploy with this checkpoint as model.checkpoint instead"


def refill(
    subject: Subject,
    kept: Path,
    route: str,
    repairs: list[Repair],
    external_data: bool,
    max_error: float | dict[str, float] | None,
    folder: Path,
) -> Exported:
    """`kept` is the folder of the skeleton."""
    signature, weights_hash, fresh = subject.signature, subject.weights_hash(), Snapshot(subject.model)
    notes, graph = Skeleton.read(kept / SKELETON), folder / files.GRAPH
    workers.progress("running PyTorch")
    _refuse_baked(notes.baked, skeleton.numbers_read(job.observe(subject, fresh)))
    references, threads = references_for(subject, signature, folder), torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with workers.meanwhile(functools.partial(_write, subject, kept, notes, graph, external_data)) as written:
        torch.set_num_threads(max(threads - 1, 1))
        references.gather(shape_points(signature.dims), subject.weight_count())
        data_sized, quantiser = written()
    references.add(notes.points)
    if misses := job.compared(graph, data_sized, references, max_error):
        raise EnginesmithError(
            f"with the new weights, the deployed graph does not give PyTorch's answers: {misses[0].message}. Its "
            f"export made a constant of something that follows from the weights, or the model has changed. {_DEPLOY}"
        )
    for name in (SKELETON, SKELETON_GRAPH):
        shutil.copyfile(kept / name, folder / name)
    slow = [repair.detail for repair in repairs if repair.name == "padded batch"]
    return job.described(subject, references, route, repairs, quantiser, weights_hash, slow)


def _refuse_baked(then: dict[str, str], now: dict[str, str]) -> None:
    """Exactly, since a threshold that has moved a little may change no sample's answer. The code may have moved."""
    if not then or list(then.values()) == list(now.values()):
        return
    line = next((line for line, was in zip(now, then.values()) if now[line] != was), next(iter(then)))
    raise EnginesmithError(
        f"{short_source(line)}: a tensor becomes a Python value here, which the export made a constant of the graph, "
        f"and the new weights give another value. {_DEPLOY}"
    )


def _write(
    subject: Subject, kept: Path, notes: Skeleton, graph: Path, external_data: bool
) -> tuple[set[tuple[str, int]], str | None]:
    if not set(notes.weights.values()) <= skeleton.tensors_of(subject.model).keys():
        subject.run(job.calls(subject.signature)[0][1])  # random weights are exported with the model's caches filled
    model = skeleton.filled(kept / SKELETON_GRAPH, notes, skeleton.tensors_of(subject.model))
    return finishing.save(model, subject.signature, graph, external_data)
