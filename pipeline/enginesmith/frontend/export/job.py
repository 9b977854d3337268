"""The export stage: load the model, take its answers, and try routes until a graph gives the same."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from enginesmith.compiler.graphs import files, tidying
from enginesmith.config.schema import Export
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Exported, Point, Repair, Signature
from enginesmith.core.samples import corner, generate, shape_points
from enginesmith.frontend.export import finishing, guards, probe, purity, refusals, routes
from enginesmith.frontend.export.references import References, cannot_run
from enginesmith.frontend.export.state import Snapshot
from enginesmith.frontend.sources.subject import Subject
from enginesmith.jobs import workers

_RETRACES = 2
Captured = tuple[routes.Doubts, set[tuple[str, int]], str | None]  # with the data-sized axes and the first quantiser


def export(subject: Subject, options: Export, max_error: float | dict[str, float] | None, folder: Path) -> Exported:
    signature, weights_hash, fresh = subject.signature, subject.weights_hash(), Snapshot(subject.model)
    workers.progress("running PyTorch")
    seen, graph = _examine(subject, fresh), folder / files.GRAPH
    references, order = (
        References(signature, folder, subject.run, subject.shaken),
        options.routes or _useful_routes(subject),
    )
    capture = functools.partial(_capture, subject, seen, fresh, options, graph)
    failures: dict[str, EnginesmithError] = {}
    with workers.meanwhile(functools.partial(capture, order[0], _traceable(signature))) as first:
        torch.set_num_threads(max(torch.get_num_threads() - 1, 1))  # the capture has one core
        references.gather(shape_points(signature.dims), sum(one.numel() for one in subject.model.parameters()))
        early = [first]

        def captured(route: str, point: Point) -> Captured:
            workers.progress(f"capturing ({route})")
            return early.pop()() if early else workers.forked(functools.partial(capture, route, point))

        for route in order:
            try:
                doubts, quantiser = _try_route(route, captured, references, max_error, graph)
                break
            except EnginesmithError as error:
                failures[route] = error
        else:
            raise refusals.refusal(failures, seen, references.warnings)
    source, repairs = subject.source, doubts.repairs
    if subject.on_cpu.line:
        repairs.append(
            Repair(name="cuda", detail="tensors meant for a GPU were made on the CPU", source=subject.on_cpu.line)
        )
    slow = [f"{r.detail}, because {failures.get('repaired')}" for r in repairs if r.name == "padded batch"]
    return Exported(
        signature=signature,
        route=route,
        repairs=list({(repair.name, repair.source): repair for repair in repairs}.values()),
        noise=references.noise,
        parts=references.parts,
        quantiser=quantiser,
        stand_ins=["weights"] if source.stand_in else [],
        warnings=[*filter(None, [source.stand_in]), *source.warnings, *references.warnings, *slow],
        weights_hash=weights_hash,
    )


def _examine(subject: Subject, fresh: Snapshot) -> probe.Observed:
    signature, rng = subject.signature, np.random.default_rng(2)
    small = corner(signature.dims, "min")
    large = corner(signature.dims, "max") | {
        n: d.sizes[:2][-1] for n, d in signature.dims.items() if n == signature.batch
    }
    inputs, *others = (generate(signature, point, rng) for point in (small, small, large))
    for point, sample in ((small, inputs), (large, others[1])):
        try:
            subject.run(sample)
        except EnginesmithError:
            raise
        except Exception as error:
            raise cannot_run(point, error) from error
        fresh.restore()
    purity.check(subject, fresh, inputs, others)
    observed = []
    for sample in (inputs, others[1]):
        observed.append(probe.observe(subject, sample))
        fresh.restore()
    return probe.combine(*observed)


def _useful_routes(subject: Subject) -> list[str]:
    if isinstance(subject.model, torch.jit.ScriptModule):
        return ["legacy"]
    batch = subject.signature.dims.get(str(subject.signature.batch))
    paddable = batch is not None and batch.min < batch.max <= routes.MOST_PADDED
    return ["plain", "repaired", "legacy", *(["padded"] if paddable else [])]


def _capture(
    subject: Subject, seen: probe.Observed, fresh: Snapshot, options: Export, graph: Path, route: str, point: Point
) -> Captured:
    signature = subject.signature
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    fresh.restore()
    names = list(subject.output_names)
    try:
        model, doubts = routes.ROUTES[route](subject, seen, point, route, options.opset)
    except EnginesmithError:
        raise
    except Exception as error:
        traceback.print_exc()
        raise EnginesmithError(refusals.explain(error)) from None
    tidying.keep_locations(model, root="subject.model")
    finishing.name_ports(model, signature, names)
    finishing.finish(model, signature)
    for stale in graph.parent.glob(f"{graph.name}*"):
        stale.unlink()
    files.save(model, graph, options.external_data)
    return doubts, finishing.data_sized_axes(model), finishing.quantiser(model)


def _traceable(signature: Signature, point: Point | None = None) -> Point:
    """An example of size 1 would broadcast, and so pass for a fixed size."""
    point = point or corner(signature.dims, "opt")
    return {name: size if size > 1 else signature.dims[name].sizes[:2][-1] for name, size in point.items()}


def _try_route(
    route: str, captured: Callable[[str, Point], Captured], references: References, max_error: Any, graph: Path
) -> tuple[routes.Doubts, str | None]:
    signature = references.signature
    queue, tried, first_error = [_traceable(signature)], list[Point](), None
    while queue and len(tried) <= (_RETRACES if route == "repaired" else 0):
        tried.append(point := queue.pop(0))
        doubts, data_sized, quantiser = captured(route, point)
        references.add(suspect.point for suspect in doubts.suspects)
        signature.outputs = references.output_specs(lambda *axis, found=data_sized: axis in found)
        limits = references.limits(max_error)
        misses = workers.forked(functools.partial(finishing.misses, graph, signature, references, limits))
        if not misses:
            return doubts, quantiser
        wrong = [miss.point for miss in misses]
        broken = [suspect for suspect in doubts.suspects if suspect.point in wrong]
        error = EnginesmithError(misses[0].message)
        if broken and point not in wrong:
            # Traced on the other side of a branch, such as "pad if needed" or "grow the table", it may hold everywhere.
            error = guards.frozen(broken[0].sizes[0], broken[0].condition, broken[0].line)
            candidates = [broken[-1].point, *shape_points(signature.dims)[:1:-1]]
            queue = [p for p in (_traceable(signature, one) for one in candidates) if p not in tried]
        first_error = first_error or error
    raise first_error or EnginesmithError("nothing was traced")
