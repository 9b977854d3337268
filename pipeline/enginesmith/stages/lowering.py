"""The job that makes the bundle's graph one that a backend takes: check, rewrite, speed passes, and a comparison."""

from __future__ import annotations

import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from enginesmith import backends
from enginesmith.backends.tensorrt import driver as tensorrt
from enginesmith.compiler import speed
from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.rewrites import driver, legacy_files
from enginesmith.compiler.rewrites.rule import Rewrite
from enginesmith.compiler.support.checker import Checker, note_traits
from enginesmith.compiler.support.ranges import note_ranges
from enginesmith.core import storage
from enginesmith.core.errors import EnginesmithError, listing
from enginesmith.core.precisions import FP32
from enginesmith.core.records import Finding, Lowered, Signature
from enginesmith.core.storage import GRAPH, copy_graph
from enginesmith.core.targets import Target
from enginesmith.frontend.export import finishing
from enginesmith.jobs import workers
from enginesmith.measure.bundle import Bundle

Choice = bool | list[str]  # the config's `rewrites`


def _rules(choice: Choice) -> list[Rewrite] | None:
    return driver.all_rewrites(() if choice is True else choice) if choice else None


def _checker(target: Target, version: str | None = None, trials: bool = True) -> Checker:
    loadable = getattr(target.options, "plugins", None) and backends.version(target.backend)
    return Checker(target, version, trials, tensorrt.plugin_names(target) if loadable else ())


def check(
    graph: Path,
    subjects: Sequence[tuple[Target, str | None]],
    choice: Choice,
    trials: bool = True,
    signature: Signature | None = None,
) -> list[list[Finding]]:
    """The findings for each (target, version). The rewrites really run, on a copy that is then dropped."""
    model, rules = files.load(graph), _rules(choice)
    legacy_files.flatten(model)
    note_traits(model)
    signature = signature or Signature()
    results = []
    for target, version in subjects:
        checker = _checker(target, version, trials)
        note_ranges(model, signature.narrowed(target))
        results.append(driver.close_gaps(model.clone(), checker, rules) if checker.sees_anything(model) else [])
    return results


def lower(
    bundle: Bundle, target: Target, choice: Choice, fast: bool, folder: Path, without: Sequence[str] = ()
) -> Lowered:
    """`without` names speed passes to leave out."""
    rules, checker = _rules(choice), _checker(target)
    model = _narrowed(bundle)
    findings = driver.close_gaps(model, checker, rules)
    result = Lowered(findings=findings)
    if any(finding.resolution == "unresolved" for finding in findings):
        return result
    comparable = not any(finding.resolution == "plugin" for finding in findings)  # only TensorRT can run a plugin
    if fast and comparable and (passes := _sped_up(bundle, checker, rules, folder, without)):
        return Lowered(findings=findings, passes=passes)
    if (
        not driver.make_runnable(model, rules)
        and not findings
        and bundle.signature.dims == bundle.exported.signature.dims
    ):
        copy_graph(bundle.graph, folder)
    elif not comparable:
        tidying.sweep(model)
        files.save(model, folder / GRAPH)
    elif miss := _save_and_compare(model, bundle, rules, folder):
        raise EnginesmithError(f"{_culprit(bundle, checker, rules or [], findings, folder)} changes the result: {miss}")
    return result


def _sped_up(
    bundle: Bundle, checker: Checker, rules: list[Rewrite] | None, folder: Path, without: Sequence[str]
) -> dict[str, int]:
    """Save the graph with the speed passes applied, and give their counts. If anything goes wrong, do without them."""
    model = _narrowed(bundle)  # anew: the findings are about the exported graph, and a pass may remove a gap
    try:
        if not (passes := speed.apply(model, without)):
            return {}
        workers.progress("comparing")
        note_ranges(model, bundle.signature)
        closed = all(finding.resolution != "unresolved" for finding in driver.close_gaps(model, checker, rules))
        if (miss := _save_and_compare(model, bundle, rules, folder) if closed else "they left a gap") is None:
            return passes
    except Exception:
        miss = traceback.format_exc()
    print(f"the speed passes were undone: {miss}")
    for stale in folder.iterdir():
        stale.unlink()
    return {}


def _narrowed(bundle: Bundle) -> ir.Model:
    """The bundle's graph, with the sizes fixed that the target fixes."""
    model, specs = files.load(bundle.graph), {spec.name: spec for spec in bundle.signature.inputs}
    shapes = [finishing.shape_of(specs[value.name], bundle.signature) for value in model.graph.inputs]
    if shapes != [value.shape for value in model.graph.inputs]:
        for value, shape in zip(model.graph.inputs, shapes):
            value.shape = shape
        tidying.simplify(model)
    note_ranges(model, bundle.signature)
    return model


def _save_and_compare(model: ir.Model, bundle: Bundle, rules: list[Rewrite] | None, folder: Path) -> str | None:
    driver.make_runnable(model, rules)
    tidying.simplify(model)
    for stale in folder.iterdir():
        stale.unlink()
    graph = files.save(model, folder / GRAPH)
    # Backends often end up with the same graph. Workers' temporary folder lasts for one run.
    identity = [
        [storage.file_hash(path) for path in sorted(folder.iterdir())],
        bundle.folder,
        bundle.signature,
        bundle.accuracy,
    ]
    passed = Path(tempfile.gettempdir()) / f"matched-{storage.value_hash(identity)}"
    if passed.exists():
        return None
    try:
        misses = finishing.compare(graph, bundle.signature, bundle.samples(), bundle.limits(FP32))
    except EnginesmithError as error:
        return str(error)
    if misses:
        return misses[0].message
    passed.touch()
    return None


def _culprit(bundle: Bundle, checker: Checker, rules: list[Rewrite], findings: list[Finding], folder: Path) -> str:
    """Apply each rewrite alone, to name the one at fault."""
    used = {finding.rewrite: finding for finding in reversed(findings) if finding.rewrite}
    for name, finding in used.items():
        model = _narrowed(bundle)
        driver.close_gaps(model, checker, [rule for rule in rules if rule.name == name])
        if len(used) == 1 or _save_and_compare(model, bundle, None, folder):
            return f"the rewrite {name} of {finding.op}" + (f" at {finding.source}" if finding.source else "")
    return f"rewriting ({listing(used) or 'for ONNX Runtime'})"
