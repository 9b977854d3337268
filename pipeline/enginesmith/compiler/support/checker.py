"""Finds the nodes that a backend would refuse or compute wrongly."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from enginesmith import backends
from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.support import matrix
from enginesmith.compiler.support.quantisation import breach
from enginesmith.compiler.support.traits import fault, traits
from enginesmith.core.targets import Target

_VENDOR_DOMAINS = {"com.microsoft": "onnxruntime", "org.openvinotoolkit": "openvino", "trt": "tensorrt"}
INVALID = "invalid"
_NOTED = "traits"
_ONLY_SIZES = {"Constant", "Shape", "Size"}


@dataclass(frozen=True)
class Gap:
    reason: str
    when: tuple[str, ...] = ()
    certain: bool = True


def note_traits(model: ir.Model) -> None:
    """Work out each node's traits once, for a model that several checkers will read. `forget_traits` undoes it."""
    for node in nodes.walk(model):
        node.meta[_NOTED] = fault(node, nodes.opset(model)), traits(node, nodes.opset(model))


def forget_traits(node: ir.Node) -> None:
    node.meta.pop(_NOTED, None)


class Checker:
    def __init__(
        self, target: Target, version: str | None = None, trials: bool = True, plugins: Collection[str] = ()
    ) -> None:
        installed = backends.version(target.backend)
        self.target, self.plugins = target, plugins
        self.matrix = matrix.load(target.backend, version or installed)
        self.label = f"{target.backend} {self.matrix.version}"
        # Classic TensorRT cannot build without a GPU, and another release's library says nothing of this one.
        same = installed is not None and f"{installed}.".startswith(f"{version or installed}.")
        self._trials = trials and same and target.backend != "tensorrt"
        self._tried: dict[object, Gap | None] = {}

    def gap(self, node: ir.Node, model: ir.Model, trial: bool = True) -> Gap | None:
        if node.op_type == "Constant" or self.is_plugin(node):
            return None
        broken, found = node.meta.get(_NOTED) or (fault(node, nodes.opset(model)), traits(node, nodes.opset(model)))
        if broken:
            return Gap(f"is not valid ONNX: it {broken}", (INVALID,))
        if self.target.is_tensorrt and (broken := breach(node)):
            return Gap(f"{broken} ({self.target.backend}, documented)")
        standard = node.domain in ("", "ai.onnx")
        if standard and (entry := self.matrix.gap(node.op_type, found)):
            return Gap(f"{entry.reason} ({self.label}, {entry.evidence})", entry.when)
        if standard and self.matrix.vouches_for(node.op_type, found):
            return None
        if self._trials and trial and node.op_type not in _ONLY_SIZES:
            key = (node.op_identifier(), found, str(nodes.attributes(node)))
            if key not in self._tried:
                self._tried[key] = self._try(node, model, found)
            return self._tried[key]
        return self._untried(node)

    def sees_anything(self, model: ir.Model) -> bool:
        return any(self.gap(node, model) or self.is_plugin(node) for node in nodes.walk(model))

    def is_plugin(self, node: ir.Node) -> bool:
        return node.op_type in self.plugins and not self.matrix.knows(node.op_type)

    def _seen(self, node: ir.Node) -> set[str]:
        return {t for e in self.matrix.entries if e.op == node.op_type and e.status == "supported" for t in e.when}

    def _try(self, node: ir.Node, model: ir.Model, found: frozenset[str]) -> Gap | None:
        from enginesmith.compiler.support.trial import try_node

        on_cpu = {} if self.target.is_tensorrt else {"device": "cpu"}
        verdict = try_node(node, model, self.target.model_copy(update={"precision": "fp32", **on_cpu}))
        if verdict is None:
            return self._untried(node)
        status, note = verdict
        if status == "supported":
            return None
        what = "is not supported" if status == "unsupported" else "gives wrong results"
        return Gap(f"{what} ({self.target.backend}, tried here: {note})", tuple(sorted(found - self._seen(node))))

    def _untried(self, node: ir.Node) -> Gap | None:
        if node.domain in ("", "ai.onnx"):
            known = self.matrix.knows(node.op_type)
            return None if known else Gap(f"is not in the matrix of {self.label}", certain=False)
        own = self.target.backend.startswith(_VENDOR_DOMAINS.get(node.domain, "\0"))
        unloaded = bool(getattr(self.target.options, "plugins", None)) and not self.plugins
        return Gap(f"is a custom operator of the domain '{node.domain}'", certain=not (own or unloaded))
