"""Applies rewrites where the checker finds gaps, and checks what they leave."""

from __future__ import annotations

import collections
import importlib
import importlib.metadata
from collections.abc import Iterable, Sequence
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith import backends
from enginesmith.compiler.graphs import nodes, tidying
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites import element_types, function_bodies, large_integers, legacy_files, sampling
from enginesmith.compiler.rewrites.bounded import carrying, lengths, padded
from enginesmith.compiler.rewrites.rule import Rewrite
from enginesmith.compiler.support import ranges
from enginesmith.compiler.support.checker import INVALID, Checker, Gap, forget_traits
from enginesmith.core import usercode
from enginesmith.core.errors import ConfigError
from enginesmith.core.records import Finding

FAMILIES = (
    "bitwise", "folding", "fourier", "masks", "matrices", "non_finite", "padding", "pooling", "recurrent",
    "regions", "resizing", "sampling", "scatter", "sequences", "suppression", "top_k", "bounded.sources",
)  # fmt: skip
ENTRY_POINTS = "enginesmith.rewrites"
_ACTED = "rewrites that acted"
_DEEPEST = 6  # rewrites of what rewrites made
_BEFORE_IT = "Deploy the part before it, by naming its last submodule in model.until, and do this step in your own code"
_FIX_IT = (
    "For a detector, wrap.after.detections gives results of a fixed length (with `decode: torchvision` for "
    "torchvision's). Otherwise pad the result to a fixed length, or end the model earlier with model.until"
)
_ADVICE = {
    "NonMaxSuppression": "Deploy the part before it with model.until, and let wrap.after.detections pick the boxes",
    **dict.fromkeys(("NonZero", "Unique", "Compress"), f"The size of its result depends on the data. {_BEFORE_IT}"),
}


def built_in() -> list[Rewrite]:
    modules = (importlib.import_module(f"{__package__}.{family}") for family in FAMILIES)
    return [item for module in modules for item in vars(module).values() if isinstance(item, Rewrite)]


def all_rewrites(references: Iterable[str] = ()) -> list[Rewrite]:
    """The user's come first, so that they can replace ours."""
    given = [(reference, usercode.resolve(reference)) for reference in references]
    given += [(point.value, point.load()) for point in importlib.metadata.entry_points(group=ENTRY_POINTS)]
    rules = []
    for origin, found in given:
        for rule in found if isinstance(found, list | tuple) else [found]:
            if not isinstance(rule, Rewrite):
                raise ConfigError(
                    f"rewrites: {origin} is no rewrite; decorate it with @enginesmith.rewrites.rewrite(OP)"
                )
            rules.append(rule)
    return rules + built_in()


def close_gaps(model: ir.Model, checker: Checker, rules: Sequence[Rewrite] | None) -> list[Finding]:
    """One finding for each node of the graph as it was given. With no rules, the graph is left alone."""
    findings: list[Finding] = []
    open_gaps: list[tuple[ir.Node, Finding, str | None]] = []
    pending = collections.deque[tuple[ir.Node, Finding | None, int]]((node, None, 0) for node in nodes.walk(model))
    cuts: dict[ir.Node, Finding] = {}  # the ends of padded tensors, and the gaps that they come from
    while pending:
        node, origin, depth = pending.popleft()
        if node.graph is None:
            continue
        if origin and padded.of(node.outputs[0]):
            cuts[node] = origin
            continue
        if cuts and origin is None:
            source = cuts[next((cut for cut in reversed(node.predecessors()) if cut in cuts), next(reversed(cuts)))]
            if made := carrying.carry(model, node):  # the one that keeps the node's name has its gaps
                pending.extendleft((new, None if new.name == node.name else source, 1) for new in reversed(made))
                continue
        if origin is None and checker.is_plugin(node):
            findings.append(_finding(node, checker, "is provided by a plugin", "plugin"))
        gap = checker.gap(node, model, trial=origin is None)
        if gap is None or (origin and not (gap.certain or gap.advice)):
            continue
        finding = origin or _finding(node, checker, gap.reason, "rewritten")
        findings += [] if origin else [finding]
        name, made, declined = _apply(model, node, gap, rules if depth < _DEEPEST else None)
        if name is None:
            open_gaps.append((node, finding, declined))
            continue
        finding.rewrite = finding.rewrite or name
        pending.extendleft((new, finding, depth + 1) for new in reversed(made))

    for cut, counter, need in lengths.settle(model) if cuts else ():
        if (finding := cuts[cut]).rewrite and checker.gap(counter, model):
            finding.resolution, finding.rewrite = "unresolved", None
            finding.advice = f"It can be rewritten, but {need}, which {checker.backend.name} cannot build. {_FIX_IT}"
    if any(finding.rewrite for finding in findings):
        common.RemoveUnusedNodesPass()(model)
    for node, finding, declined in open_gaps:
        forget_traits(node)
        if node.graph is None or (gap := checker.gap(node, model)) is None:  # its readers were rewritten around it
            continue
        if finding.rewrite:
            declined = f"it leaves a {node.op_type} that {gap.reason}"
        finding.resolution, finding.rewrite = "unresolved" if gap.certain else "unknown", None
        advice = _ADVICE.get(node.op_type, f"Register a rewrite (docs/operators.md) or a plugin. {_BEFORE_IT}")
        if not gap.certain:
            advice = gap.advice or "The build will tell"
        elif ranges.PAST_31 in gap.when or (rules is not None and ranges.LIMITS.keys() & gap.when):
            reach = ranges.largest(node)
            advice = f"By the inputs' `range` and `dims` they can reach {reach:,}. Narrow those if you can"
            wider = ranges.PAST_53 not in gap.when
            advice += ", or use the onnxruntime backend, which computes in 64 bits" if wider else f". Or: {_BEFORE_IT}"
        elif rules is None:
            advice = "Rewrites are switched off; remove `rewrites: false`"
        finding.advice = f"The rewrite does not apply: {declined}. {advice}" if declined else advice
    return findings


def _apply(
    model: ir.Model, node: ir.Node, gap: Gap, rules: Sequence[Rewrite] | None
) -> tuple[str | None, list[ir.Node], str | None]:
    """The rule that replaced the node and the nodes that it made; or else why the first rule declined."""
    if rules is None:
        return None, [], None
    own = [rule for rule in rules if node.op_type in rule.ops]
    if INVALID in gap.when:
        candidates = [legacy_files.mend]
    elif ranges.LIMITS.keys() & gap.when:  # the other built-in rules would keep the same integers
        ours = built_in()
        candidates = [*(rule for rule in own if rule not in ours), *large_integers.for_gap(node, gap.when)]
    else:
        first = [*element_types.for_gap(gap.when), *sampling.for_gap(node, gap.when)]
        candidates = [*first, *own, *function_bodies.for_node(node, model)]
    declined, spans = None, {value.name: ranges.span_of(value) for value in node.outputs}
    for rule in candidates:
        try:
            with Builder(model, node).arithmetic() as g:
                g.replace(node, rule.lower(g, node))
        except Exception as error:
            why = str(error) if isinstance(error, Decline) else f"{rule.name} failed: {usercode.blamed(error)}"
            declined = declined or why
            g.discard()
            continue
        for value in (value for new in g.nodes for value in new.outputs if value.name in spans):
            value.meta[ranges.SPAN] = spans[value.name]
        model.meta.setdefault(_ACTED, set()).add(rule.name)
        return rule.name, [*g.nodes, *g.touched], None
    return None, [], declined


def replaceable(model: ir.Model) -> list[str]:
    """The built-in rewrites that have acted on this graph, and that are followed by another for the same operators."""
    ours = built_in()
    followed = (rule for at, rule in enumerate(ours) if any(rule.ops == later.ops for later in ours[at + 1 :]))
    return [rule.name for rule in followed if rule.name in model.meta.get(_ACTED, ())]


def _finding(node: ir.Node, checker: Checker, reason: str, resolution: Literal["rewritten", "plugin"]) -> Finding:
    name, backend = node.name or node.outputs[0].name, checker.backend.name
    place = {"module": nodes.module_of(node), "source": nodes.source_of(node)}
    return Finding(backend=backend, op=node.op_type, node=name, reason=reason, resolution=resolution, **place)


def make_runnable(model: ir.Model, rules: Sequence[Rewrite] | None = None) -> bool:
    """Close ONNX Runtime's own gaps, since it judges every graph. True if that changed anything."""
    checker = Checker(backends.JUDGE.setup(), trials=False)
    if not checker.sees_anything(model):
        return False
    changed = any(finding.rewrite for finding in close_gaps(model, checker, rules or built_in()))
    if changed:
        tidying.sweep(model)
    return changed
