"""The node behind a vendor's error, so that a refusal can name the user's line."""

from __future__ import annotations

import bisect
import functools
import tempfile
import time
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith import backends
from enginesmith.compiler.graphs import files, nodes
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Signature
from enginesmith.core.targets import Setup
from enginesmith.jobs import workers

_SECONDS = 120


def place(graph: Path, error: str, setup: Setup, signature: Signature, search: bool) -> str | None:
    """The node that the error names. Failing that, with `search`, the first with which the graph no longer builds."""
    model = files.load(graph)
    if origin := nodes.origin_of_output(model, error):
        return origin
    node = nodes.named_in(model, error) or (_first_refused(model, setup, signature) if search else None)
    return None if node is None else nodes.described(node)


def _first_refused(model: ir.Model, setup: Setup, signature: Signature) -> ir.Node | None:
    every, end = list(model.graph), time.monotonic() + _SECONDS

    def fails(last: int) -> bool:
        if time.monotonic() > end:
            raise TimeoutError
        try:
            workers.forked(functools.partial(_build, model, last, setup, signature))
        except EnginesmithError:
            return True
        return False

    try:
        return every[bisect.bisect_left(range(len(every)), True, key=fails)] if fails(len(every) - 1) else None
    except TimeoutError:
        return None


def _build(model: ir.Model, last: int, setup: Setup, signature: Signature) -> None:
    """The graph as far as that node, with the tensors that later nodes read as its outputs."""
    graph, kept = model.graph, set(list(model.graph)[: last + 1])
    made = (value for node in graph if node in kept for value in node.outputs if nodes.is_tensor(value))
    ends = [v for v in made if v.is_graph_output() or not kept.issuperset(v.consumers())]
    graph.outputs[:] = [value for value in ends if value.is_graph_output() or nodes.depends_on_data(value)] or ends
    common.RemoveUnusedNodesPass()(model)
    with files.temporary(model) as path, tempfile.TemporaryDirectory() as folder:
        driver = backends.driver(setup)
        if graph.outputs and not backends.named(setup.backend).runs_graphs:
            file = driver.build(path, Path(folder), setup, signature.model_copy(update={"outputs": []})).file
            path = Path(folder) / file
        if graph.outputs and setup.device == "cpu":
            driver.open_artifact(path, setup)
