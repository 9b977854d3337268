"""The export stage: load the model, take its answers, and try routes until a graph gives the same."""

from __future__ import annotations

import functools
import importlib
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch

from enginesmith.compiler.graphs import files, tidying
from enginesmith.config.schema import Config
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Exported, Point, Repair
from enginesmith.core.samples import Arrays, corner, generate, shape_points
from enginesmith.frontend.export import finishing, guards, probe, purity, refusals, routes
from enginesmith.frontend.export.references import References, cannot_run, points_to_save
from enginesmith.frontend.export.state import Snapshot
from enginesmith.frontend.sources.subject import Subject
from enginesmith.jobs import workers
from enginesmith.measure.parts import ROUNDING

_RETRACES = 2


def export(config: Config, folder: Path) -> Exported:
    workers.progress("loading the model")
    subject = Subject(config)
    signature, weights_hash = subject.signature, subject.weights_hash()
    fresh = Snapshot(subject.model)
    workers.progress("running PyTorch")
    seen = _examine(subject, fresh)
    references = References(signature, folder, subject.run, functools.partial(_shaken, subject))
    references.gather(points_to_save(signature, config), sum(one.numel() for one in subject.model.parameters()))

    importlib.import_module("onnxscript.function_libs.torch_lib.ops")  # once here, not once for each route
    failures: dict[str, EnginesmithError] = {}
    for route in config.export.routes or _useful_routes(subject):
        workers.progress(f"capturing ({route})")
        try:
            doubts, quantiser = _try_route(route, subject, seen, fresh, references, config, folder / files.GRAPH)
        except EnginesmithError as error:
            failures[route] = error
            continue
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
    raise refusals.refusal(failures, seen, references.warnings)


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


def _shaken(subject: Subject, inputs: Arrays) -> Arrays:
    """Run the model with each layer's result moved by about what another order of summation would."""
    generator = torch.Generator().manual_seed(0)

    def shake(module: Any, args: Any, result: Any) -> Any:
        if torch.is_tensor(result) and result.dtype == torch.float32 and not result.is_nested:
            return result * torch.empty_like(result).uniform_(1 - 2 * ROUNDING, 1 + 2 * ROUNDING, generator=generator)
        return None

    layers = (m for m in subject.model.modules() if isinstance(m, torch.nn.Linear | torch.nn.modules.conv._ConvNd))
    hooks = [layer.register_forward_hook(shake) for layer in layers]
    try:
        return subject.run(inputs)
    finally:
        for hook in hooks:
            hook.remove()


def _useful_routes(subject: Subject) -> list[str]:
    if isinstance(subject.model, torch.jit.ScriptModule):
        return ["legacy"]
    batch = subject.signature.dims.get(str(subject.signature.batch))
    paddable = batch is not None and batch.min < batch.max <= routes.MOST_PADDED
    return ["plain", "repaired", "legacy", *(["padded"] if paddable else [])]


def _try_route(
    route: str,
    subject: Subject,
    seen: probe.Observed,
    fresh: Snapshot,
    references: References,
    config: Config,
    graph: Path,
) -> tuple[routes.Doubts, str | None]:
    signature = subject.signature

    def capture(point: Point) -> tuple[routes.Doubts, set[tuple[str, int]], str | None]:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        fresh.restore()
        names = list(subject.output_names)
        try:
            model, doubts = routes.ROUTES[route](subject, seen, point, route, config.export.opset)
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
        files.save(model, graph, config.export.external_data)
        return doubts, finishing.data_sized_axes(model), finishing.quantiser(model)

    def traceable(point: Point) -> Point:
        """An example of size 1 would broadcast, and so pass for a fixed size."""
        return {name: size if size > 1 else signature.dims[name].sizes[:2][-1] for name, size in point.items()}

    queue, tried, first_error = [traceable(corner(signature.dims, "opt"))], list[Point](), None
    while queue and len(tried) <= (_RETRACES if route == "repaired" else 0):
        tried.append(point := queue.pop(0))
        doubts, data_sized, quantiser = workers.forked(functools.partial(capture, point))
        references.add(suspect.point for suspect in doubts.suspects)
        signature.outputs = references.output_specs(lambda *axis, found=data_sized: axis in found)
        limits = references.limits(config.accuracy.max_error)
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
            queue = [p for p in map(traceable, candidates) if p not in tried]
        first_error = first_error or error
    raise first_error or EnginesmithError("nothing was traced")
