"""The work behind the jobs that check a graph, apply the speed passes and close gaps."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from enginesmith import backends
from enginesmith.backends.passes import Passes
from enginesmith.compiler import speed
from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.rewrites import driver, legacy_files
from enginesmith.compiler.rewrites.rule import Rewrite
from enginesmith.compiler.support.checker import Checker, note_traits
from enginesmith.compiler.support.ranges import note_ranges
from enginesmith.config.targets import Target
from enginesmith.core.records import Finding, Lowered, Signature
from enginesmith.core.storage import GRAPH
from enginesmith.core.targets import Setup
from enginesmith.frontend.export import finishing

Choice = bool | list[str]  # the config's `rewrites`
_FIXED = "sizes fixed"


def _rules(choice: Choice) -> list[Rewrite] | None:
    return driver.all_rewrites(() if choice is True else choice) if choice else None


def _checker(setup: Setup, version: str | None = None, trials: bool = True) -> Checker:
    loadable = getattr(setup.options, "plugins", None) and backends.named(setup.backend).version()
    return Checker(setup, version, trials, backends.driver(setup).plugin_names(setup) if loadable else ())  # type: ignore[attr-defined]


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
        note_ranges(model, signature.narrowed(target.dims))
        results.append(driver.close_gaps(model.clone(), checker, rules) if checker.sees_anything(model) else [])
    return results


def speed_up(graph: Path, signature: Signature, choice: Choice, passes: Passes, folder: Path) -> Lowered:
    before = files.weight_bytes(model := _narrowed(graph, signature))
    if not (counts := speed.apply(model, passes.without, passes.asked, passes.costs)):
        return Lowered()
    _save(model, _rules(choice), folder)
    return Lowered(passes=counts, added_bytes=files.weight_bytes(model) - before)


def lower(
    graph: Path,
    faster: Path | None,
    signature: Signature,
    setup: Setup,
    choice: Choice,
    folder: Path,
    only: str | None,
    shunned: tuple[str, ...] = (),
) -> Lowered:
    """The findings are about the exported graph, although a speed pass may have removed a gap."""
    rules, checker, model = _rules(choice), _checker(setup), _narrowed(graph, signature)
    rules = rules and [rule for rule in rules if rule.name not in shunned]
    result = Lowered(findings=driver.close_gaps(model, checker, rules and [r for r in rules if only in (None, r.name)]))
    closed, result.replaceable = result.findings, driver.replaceable(model)
    if only is None and any(finding.resolution == "unresolved" for finding in closed):
        return result
    if faster is not None:
        closed = driver.close_gaps(model := _narrowed(faster, signature), checker, rules)
        result.unfit = next((f"they left a gap: {gap}" for gap in closed if gap.resolution == "unresolved"), None)
    if any(finding.resolution == "plugin" for finding in closed):  # no other library knows its nodes
        tidying.sweep(model)
        files.save(model, folder / GRAPH)
    elif not result.unfit and (driver.make_runnable(model, rules) or closed or model.meta.get(_FIXED)):
        _save(model, rules, folder)
    return result


def _narrowed(graph: Path, signature: Signature) -> ir.Model:
    """With the sizes fixed that the target fixes."""
    model, specs = files.load(graph), {spec.name: spec for spec in signature.inputs}
    shapes = [finishing.shape_of(specs[value.name], signature) for value in model.graph.inputs]
    if shapes != [value.shape for value in model.graph.inputs]:
        for value, shape in zip(model.graph.inputs, shapes):
            value.shape = shape
        tidying.simplify(model)
        model.meta[_FIXED] = True
    note_ranges(model, signature)
    return model


def _save(model: ir.Model, rules: list[Rewrite] | None, folder: Path) -> None:
    driver.make_runnable(model, rules)
    tidying.simplify(model)
    files.save(model, folder / GRAPH)
