"""Traces a Python function into a captured graph, in place of one node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree


@dataclass
class Pair:
    """A complex tensor."""

    real: Any
    imag: Any

    def map(self, function: Any) -> Pair:
        return Pair(function(self.real), function(self.imag))


pytree.register_pytree_node(Pair, lambda pair: ([pair.real, pair.imag], None), lambda parts, _: Pair(*parts))


def operator_name(node: Any) -> str:
    name = str(getattr(node.target, "__name__", "")).partition(".")[0] if node.op == "call_function" else ""
    return f"rounded_{name}" if node.kwargs.get("rounding_mode") else name


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for all inputs. Unlike `==`, this adds no guard."""
    return bool(statically_known_true(a == b))


def identity(rows: Any, columns: Any, like: Any) -> Any:
    return (torch.arange(rows)[:, None] == torch.arange(columns)).to(like.dtype)


def splice(node: Any, function: Any, parts: dict[Any, Any], args: Any = None) -> Any:
    """Insert `function(*node.args)` before the node, and give the nodes that hold its result."""
    given = args or node.args, dict(node.kwargs)
    arguments = pytree.tree_map_only(torch.fx.Node, lambda one: parts.get(one, one), given)
    sources = list(dict.fromkeys(leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.fx.Node)))
    layout = []

    def flat(*values: Any) -> list[Any]:
        known = dict(zip(sources, values))
        args, kwargs = pytree.tree_map_only(torch.fx.Node, known.__getitem__, arguments)
        results, shape = pytree.tree_flatten(function(*args, **kwargs))
        layout.append(None if results and results[0] is NotImplemented else shape)
        return results if layout[-1] else []

    examples = [source.meta["val"] for source in sources]
    fake_mode = torch._guards.detect_fake_mode([n.meta.get("val") for n in node.graph.nodes if "val" in n.meta][:64])
    with fake_mode, torch._dispatch.python.enable_python_dispatcher():
        # Fresh objects, so that two arguments with one example tensor stay two.
        examples = [x.detach() if torch.is_tensor(x) else x for x in examples]
        traced = make_fx(flat, pre_dispatch=True)(*examples)
    if layout[-1] is None:
        return NotImplemented
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), sources))
    with node.graph.inserting_before(node):
        results = node.graph.graph_copy(traced.graph, copies)
    for copy in set(copies.values()) - set(sources):
        copy.meta.update({key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta})
    return pytree.tree_unflatten(list(results), layout[-1])
