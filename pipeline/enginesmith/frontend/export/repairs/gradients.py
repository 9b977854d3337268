"""`autograd.grad` inside `forward`. The exporter traces above autograd, and so misses the tensors that it saves.

The call is first traced below autograd, where the backward pass is plain operators, and the exporter sees those.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import traceback
from torch.fx.experimental import proxy_tensor

from enginesmith.frontend.export.repairs.session import Session


def repair(session: Session) -> None:
    if not session.seen.functions & {torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward}:
        return

    def unrolled(function: Any, *tensors: Any) -> Any:
        with proxy_tensor.disable_proxy_modes_tracing():
            graph = proxy_tensor.make_fx(function, record_stack_traces=True)(*(x.detach() for x in tensors))
        graph.graph.eliminate_dead_code()
        with torch.no_grad(), traceback.preserve_node_meta():
            return torch.fx.Interpreter(graph).run(*tensors)

    def noted(function: Any, *args: Any, **kwargs: Any) -> Any:
        session.note("gradient", "the backward pass became part of the graph")
        return function(*args, **kwargs)

    session.on_torch([torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward], noted)
    session.around(unrolled)
