"""The export stage: load the model, take its answers, and try routes until a graph gives the same."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from enginesmith.compiler.graphs import files, tidying
from enginesmith.config.schema import Export
from enginesmith.core import formulas
from enginesmith.core.errors import EnginesmithError, brief, listing
from enginesmith.core.records import Exported, Point, Repair, Signature, Skeleton
from enginesmith.core.samples import Arrays, corner, generate, shape_points
from enginesmith.frontend.export import finishing, guards, probe, purity, refusals, routes, skeleton
from enginesmith.frontend.export.references import References, cannot_run
from enginesmith.frontend.export.state import Snapshot
from enginesmith.frontend.export.streams import references_for
from enginesmith.frontend.sources.subject import Subject
from enginesmith.jobs import workers
from enginesmith.measure.comparison import Miss
from enginesmith.measure.parity import largest_error

_RETRACES = 2
Captured = tuple[routes.Doubts, set[tuple[str, int]], str | None]  # with the data-sized axes and the first quantiser


def export(subject: Subject, options: Export, max_error: float | dict[str, float] | None, folder: Path) -> Exported:
    signature, weights_hash, fresh = subject.signature, subject.weights_hash(), Snapshot(subject.model)
    workers.progress("running PyTorch")
    seen, graph = observe(subject, fresh), folder / files.GRAPH
    first_call, *later_calls = (inputs for _, inputs in calls(signature))
    references = references_for(subject, signature, folder)
    order = options.routes or _useful_routes(subject)
    capture = functools.partial(_capture, subject, seen, fresh, options, graph)
    failures: dict[str, EnginesmithError] = {}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with (
        workers.meanwhile(functools.partial(capture, order[0], _traceable(signature))) as first,
        workers.meanwhile(lambda: purity.check(subject, fresh, seen, first_call, later_calls)) as refuse_impure,
    ):
        torch.set_num_threads(max(threads - 2, 1))
        try:
            references.gather(shape_points(signature.dims), subject.weight_count())
        finally:
            refuse_impure()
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
    repairs = doubts.repairs
    if subject.on_cpu.line:
        repairs.append(
            Repair(name="cuda", detail="tensors meant for a GPU were made on the CPU", source=subject.on_cpu.line)
        )
    slow = [f"{r.detail}, because {failures.get('repaired')}" for r in repairs if r.name == "padded batch"]
    return described(subject, references, route, repairs, quantiser, weights_hash, slow)


def described(
    subject: Subject,
    references: References,
    route: str,
    repairs: list[Repair],
    quantiser: str | None,
    weights_hash: str,
    warnings: list[str],
) -> Exported:
    source, (widened, notes) = subject.source, _widened(subject, references)
    repairs, warnings = [*widened, *repairs], [*notes, *warnings]
    return Exported(
        signature=subject.signature,
        route=route,
        repairs=list({(repair.name, repair.source): repair for repair in repairs}.values()),
        noise=references.noise,
        parts=references.parts,
        quantiser=quantiser,
        learnt=subject.widening.grids,
        classes=source.classes,
        stand_ins=["weights"] if source.stand_in else [],
        warnings=[*filter(None, [source.stand_in]), *source.warnings, *references.warnings, *warnings],
        weights_hash=weights_hash,
    )


def _widened(subject: Subject, references: References) -> tuple[list[Repair], list[str]]:
    """What the report says of a model that came in a narrow type."""
    if not (found := subject.widening.found):
        return [], []
    samples = [sample for sample in references.samples if sample.kind == "random"]
    try:
        with subject.widening.undone():
            pairs = [(subject.run(sample.inputs), sample.outputs) for sample in samples]
        far = max(largest_error(own[name].astype(x.dtype), x) for own, wide in pairs for name, x in wide.items())
        distance = f"the original differs from that by up to {far:.2g} of an output's largest value"
    except Exception as error:
        distance = f"the original does not run on this CPU, so the two were not compared ({brief(error, 100)})"
    note = f"the model computes in {listing(found)}, and its reference is the same model widened to FP32; {distance}"
    repairs = [Repair(name="widened", detail=f"{kind} became FP32", source=line) for kind, line in found.items()]
    return repairs, [note.replace("in quantised", "with quantised")]


def calls(signature: Signature) -> list[tuple[Point, Arrays]]:
    """Two at the smallest sizes, and one at the largest with a small batch."""
    rng, small, large = np.random.default_rng(2), corner(signature.dims, "min"), corner(signature.dims, "max")
    large |= {name: dim.sizes[:2][-1] for name, dim in signature.dims.items() if name == signature.batch}
    large |= {"length": 1} if signature.generation else {}  # its cache is full
    return [(point, generate(signature, point, rng)) for point in (small, small, large)]


def observe(subject: Subject, fresh: Snapshot) -> probe.Observed:
    return probe.combine(*(_observed(subject, fresh, *call) for call in calls(subject.signature)[::2]))


def _observed(subject: Subject, fresh: Snapshot, point: Point, inputs: Arrays) -> probe.Observed:
    try:
        return probe.observe(subject, inputs)
    except Exception:  # a plain call finds out whether the model needs a GPU's tensors made on the CPU
        fresh.restore()
        try:
            subject.run(inputs)
        except EnginesmithError:
            raise
        except Exception as error:
            raise cannot_run(point, error) from error
        fresh.restore()
        return probe.observe(subject, inputs)
    finally:
        fresh.restore()


def _useful_routes(subject: Subject) -> list[str]:
    if isinstance(subject.model, torch.jit.ScriptModule):
        return ["legacy"]
    if subject.signature.generation:
        return ["plain", "repaired"]
    batch = subject.signature.dims.get(str(subject.signature.batch))
    paddable = batch is not None and batch.min < batch.max <= routes.MOST_PADDED
    return ["plain", "repaired", "legacy", *(["padded"] if paddable else [])]


def _capture(
    subject: Subject, seen: probe.Observed, fresh: Snapshot, options: Export, graph: Path, route: str, point: Point
) -> Captured:
    signature = subject.signature
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    fresh.restore()
    names, tensors = list(subject.output_names), skeleton.tensors_of(subject.model)
    try:
        model, doubts = routes.ROUTES[route](subject, seen, point, route, options.opset)
    except EnginesmithError as error:
        raise refusals.placed(error) from None
    except Exception as error:
        traceback.print_exc()
        raise EnginesmithError(refusals.explain(error)) from None

    def named(model: ir.Model) -> ir.Model:
        tidying.keep_locations(model, root="subject.model")
        finishing.name_ports(model, signature, names)
        return model

    def unfolded() -> ir.Model:
        """The legacy exporter folds weights and merges equal ones, so it is asked again not to."""
        fresh.restore()
        return named(routes.legacy(subject, seen, point, route, options.opset, folds=False)[0])

    named(model)
    baked = {} if route == "plain" else skeleton.numbers_read(seen)  # the plain route leaves them in tensors
    notes = Skeleton(baked=baked, points=[suspect.point for suspect in doubts.suspects])
    skeleton.save(unfolded if route == "legacy" else lambda: model, tensors, notes, graph.parent)
    try:
        return doubts, *finishing.save(model, signature, graph, options.external_data)
    except EnginesmithError:
        raise
    except Exception as error:
        raise EnginesmithError(finishing.placed(model, f"its graph cannot be simplified ({_causes(error)})")) from error


def _causes(error: BaseException) -> str:
    return brief(error, 150) + (f"; {_causes(error.__cause__)}" if error.__cause__ else "")


def compared(graph: Path, data_sized: set[tuple[str, int]], references: References, max_error: Any) -> list[Miss]:
    """Settle the outputs' shapes, and find where the graph leaves the references."""
    signature = references.signature
    signature.outputs = references.output_specs(lambda *axis: axis in data_sized)
    limits = references.limits(max_error)
    return workers.forked(functools.partial(finishing.misses, graph, signature, references, limits))


def _traceable(signature: Signature, point: Point | None = None) -> Point:
    """An example of size 1 would broadcast, and so pass for a fixed size."""
    point = point or corner(signature.dims, "opt")
    point = point | {"past": 2, "length": 2} if signature.generation else point  # which fit any max_length
    for size in dict.fromkeys(size for spec in signature.inputs for size in spec.shape):
        for name in formulas.names(size):
            larger = (point | {name: one} for one in signature.dims[name].sizes if one >= point[name])
            point = next((one for one in larger if formulas.value(size, one) > 1), point)
    return point


def _try_route(
    route: str, captured: Callable[[str, Point], Captured], references: References, max_error: Any, graph: Path
) -> tuple[routes.Doubts, str | None]:
    signature = references.signature
    queue, tried, first_error = [_traceable(signature)], list[Point](), None
    while queue and len(tried) <= (_RETRACES if route == "repaired" else 0):
        tried.append(point := queue.pop(0))
        doubts, data_sized, quantiser = captured(route, point)
        references.add(suspect.point for suspect in doubts.suspects)
        references.disputed += [suspect.point for suspect in doubts.suspects if suspect.differs]
        unproven = references.unproven([suspect.point for suspect in doubts.suspects])
        if not (misses := compared(graph, data_sized, references, max_error) + unproven):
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
