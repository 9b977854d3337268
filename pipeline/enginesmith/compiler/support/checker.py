"""Finds the nodes that a backend would refuse or compute wrongly."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from enginesmith import backends
from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.support import matrix, ranges
from enginesmith.compiler.support.quantisation import breach
from enginesmith.compiler.support.traits import fault, traits
from enginesmith.core.targets import Setup

INVALID = "invalid"
_NOTED = "traits"
_BUILD_TELLS = "The build and its verification will tell"
_ONLY_SIZES = {"Constant", "Shape", "Size"}


@dataclass(frozen=True)
class Gap:
    reason: str
    when: tuple[str, ...] = ()
    certain: bool = True
    advice: str | None = None


def note_traits(model: ir.Model) -> None:
    """Work out each node's traits once, for a model that several checkers will read. `forget_traits` undoes it."""
    for node in nodes.walk(model):
        node.meta[_NOTED] = fault(node, nodes.opset(model)), traits(node, nodes.opset(model))


def forget_traits(node: ir.Node) -> None:
    node.meta.pop(_NOTED, None)


class Checker:
    def __init__(
        self, setup: Setup, version: str | None = None, trials: bool = True, plugins: Collection[str] = ()
    ) -> None:
        self.setup, self.backend, self.plugins = setup, backends.named(setup.backend), plugins
        installed = self.backend.version()
        self.matrix = matrix.load(setup.backend, version or installed)
        # Unless one release is asked for, any may get the graph: `bench` builds it on other hosts.
        self._misread = matrix.Matrix(setup.backend, "", []) if version else matrix.misreadings(setup.backend)
        self.label = f"{setup.backend} {self.matrix.version}"
        # Another release's library says nothing of this one.
        same = installed is not None and f"{installed}.".startswith(f"{version or installed}.")
        self._trials = trials and same and not self.backend.needs_gpu
        self._tried: dict[object, tuple[matrix.Status, str] | None] = {}

    def gap(self, node: ir.Node, model: ir.Model, trial: bool = True) -> Gap | None:
        if node.op_type == "Constant" or self.is_plugin(node) or not self.backend.matrices:
            return None
        op, opset = node.op_type, nodes.opset(model)
        broken, found = node.meta.get(_NOTED) or (fault(node, opset), traits(node, opset))
        if broken:
            return Gap(f"is not valid ONNX: it {broken}", (INVALID,))
        if self.backend.strict_grids and (broken := breach(node)):
            return Gap(f"{broken} ({self.setup.backend}, documented)")
        doubt = None
        if node.domain in ("", "ai.onnx"):
            facts = found | ranges.conditions(node)
            if entry := self.matrix.gap(op, facts, opset):
                return Gap(f"{entry.reason} ({self.label}, {entry.evidence})", entry.when)
            if entry := self._misread.gap(op, facts, opset):
                reason = f"{entry.reason} ({self.setup.backend} before {entry.fixed_in}, {entry.evidence})"
                return Gap(reason, entry.when, False, f"Build this graph only with {entry.fixed_in} or later")
            if self.matrix.vouches_for(op, facts, opset):
                return None
            # A gap in another version of the operator is no proof, and yet a reason to rewrite.
            if (entry := self.matrix.gap(op, facts)) and (entry.when or not self.matrix.knows(op, opset)):
                seen = "{} in opsets {} to {}".format(entry.evidence, *entry.opsets)
                doubt = Gap(f"{entry.reason} ({self.label}, {seen}, not in {opset})", entry.when, False, _BUILD_TELLS)
                if entry.status == "wrong results":  # which one trial on made-up values may not show
                    return doubt
            if not doubt and self.matrix.vouches_for(op, found, opset):
                return None
        if self._trials and trial and op not in _ONLY_SIZES and (verdict := self._try(node, model, found)):
            return self._gap_of(node, opset, found, *verdict)
        return doubt or self._untried(node, opset)

    def sees_anything(self, model: ir.Model) -> bool:
        return any(self.gap(node, model) or self.is_plugin(node) for node in nodes.walk(model))

    def is_plugin(self, node: ir.Node) -> bool:
        return node.op_type in self.plugins and not self.matrix.knows(node.op_type)

    def _try(self, node: ir.Node, model: ir.Model, found: frozenset[str]) -> tuple[matrix.Status, str] | None:
        from enginesmith.compiler.support.trial import Inconclusive, try_node

        key = (node.op_identifier(), nodes.opset(model), found, str(nodes.attributes(node)))
        if key not in self._tried:
            plain = self.setup.changed(precision="fp32", device=self.backend.devices[0])
            try:
                self._tried[key] = try_node(node, model, plain)
            except Inconclusive:
                return None
        return self._tried[key]

    def _gap_of(self, node: ir.Node, opset: int, found: frozenset[str], status: matrix.Status, note: str) -> Gap | None:
        if status == "supported":
            return None
        what = "is not supported" if status == "unsupported" else "gives wrong results"
        seen = {trait for entry in self.matrix.working(node.op_type, opset) for trait in entry.when}
        return Gap(f"{what} ({self.setup.backend}, tried here: {note})", tuple(sorted(found - seen)))

    def _untried(self, node: ir.Node, opset: int) -> Gap | None:
        if node.domain in ("", "ai.onnx"):
            if self.matrix.knows(node.op_type, opset):
                return None
            version = f" for opset {opset}" if self.matrix.knows(node.op_type) else ""
            return Gap(f"is not in the matrix of {self.label}{version}", certain=False)
        own = node.domain == self.backend.domain
        unloaded = bool(getattr(self.setup.options, "plugins", None)) and not self.plugins
        return Gap(f"is a custom operator of the domain '{node.domain}'", certain=not (own or unloaded))
