"""Takes padded tensors through one node."""

from __future__ import annotations

import contextlib

import onnx_ir as ir

from enginesmith.compiler.graphs.builder import Builder
from enginesmith.compiler.rewrites.bounded import indexing, lengths, padded, readers

_RULES = readers.RULES | indexing.RULES


def carry(model: ir.Model, node: ir.Node) -> list[ir.Node]:
    """The nodes that took this one's place, if any did. A node that is left alone still reads the true tensor."""
    given = [value for value in node.inputs if value is not None and (padded.of(value) or padded.ENTRIES in value.meta)]
    if not given or node.domain or any(value.graph is not node.graph for value in given):
        return []
    if node.op_type == "Shape" or not any(map(padded.of, given)):
        with Builder(model, node).arithmetic() as g, contextlib.suppress(Exception):
            node.outputs[0].meta[padded.ENTRIES] = lengths.entries_of(g, node)
            node.graph.insert_before(node, g.nodes)
            return []
        g.discard()
    if node.op_type not in _RULES:
        return []
    with Builder(model, node).arithmetic() as g, contextlib.suppress(Exception):
        results = _RULES[node.op_type](g, node)
        fixed = [(x, x.shape) for new in g.nodes for x in new.outputs if x.shape is not None and x.shape.is_static()]
        g.replace(node, results)
        for value, shape in fixed:  # the exporter may not have known that a size is fixed
            value.shape = shape
        return g.nodes
    g.discard()
    return []
