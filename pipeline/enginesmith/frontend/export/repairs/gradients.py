"""`autograd.grad` inside `forward`. The exporter traces above autograd, and so misses the tensors that it saves.

The call is first traced below autograd, where the backward pass is plain operators, and the exporter sees those.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import traceback
from torch.fx.experimental import proxy_tensor

from enginesmith.frontend.export.repairs.session import Session


def _convolution(grad: Any, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    """For the input alone. The weights' gradients are a by-product of `backward`, and go if nothing reads them."""
    if not settings[-1][0]:
        return NotImplemented
    stride, padding, dilation, transposed, _, groups, wanted = settings
    none = [0] * len(stride)
    inner, outer, spread = (padding, none, none) if transposed else (none, padding, [step - 1 for step in stride])
    result = torch.convolution(grad, weight, None, stride, inner, dilation, not transposed, spread, groups)
    for axis, start in enumerate(outer, 2):
        result = result.narrow(axis, start, x.shape[axis])
    rest = torch.ops.aten.convolution_backward(grad, x, weight, bias, *settings[:-1], [False, *wanted[1:]])
    return result, *rest[1:]


def _backward_forms() -> dict[Any, Any]:
    """ONNX has no operators for the backward pass, and PyTorch can write most of them with others."""
    known = {op: form for op, form in torch._decomp.decomposition_table.items() if "backward" in op.__name__}
    return known | {torch.ops.aten.convolution_backward.default: _convolution}


def repair(session: Session) -> None:
    if not session.seen.functions & {torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward}:
        return

    def unrolled(function: Any, *tensors: Any) -> Any:
        session.model.zero_grad()  # `backward` would add to what earlier calls have left
        trace = proxy_tensor.make_fx(function, _backward_forms(), record_stack_traces=True)
        with proxy_tensor.disable_proxy_modes_tracing(), proxy_tensor._temp_remove_pre_dispatch_torch_function_mode():
            graph = trace(*(x.detach() for x in tensors))
        graph.graph.eliminate_dead_code()
        with torch.no_grad(), traceback.preserve_node_meta():
            return torch.fx.Interpreter(graph).run(*tensors)

    def noted(function: Any, *args: Any, **kwargs: Any) -> Any:
        session.note("gradient", "the backward pass became part of the graph")
        return function(*args, **kwargs)

    session.on_torch([torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward], noted)
    session.around(unrolled)
