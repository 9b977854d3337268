"""Custom autograd.Functions, reversible blocks and activation checkpointing: inference needs only their forward."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.utils.checkpoint

from enginesmith.frontend.export.repairs.session import Session

_CHECKPOINT_OPTIONS = {"use_reentrant", "context_fn", "determinism_check", "debug", "preserve_rng_state", "early_stop"}


class _Context(torch.autograd.function.FunctionCtx):
    needs_input_grad: tuple[bool, ...] = ()


def repair(session: Session) -> None:
    def is_apply(callee: Any) -> bool:
        owner: Any = callee.__self__ if inspect.ismethod(callee) or inspect.isbuiltin(callee) else None
        is_class = issubclass(type(owner), type)  # isinstance would call the owner's own __getattribute__, and so this
        return is_class and issubclass(owner, torch.autograd.Function) and callee.__name__ == "apply"

    def inline(apply: Any, *args: Any, **kwargs: Any) -> Any:
        function = apply.__self__
        session.note("autograd function", f"{function.__name__}.forward was traced inline")
        if function.setup_context is not torch.autograd.Function.setup_context:
            return function.forward(*args, **kwargs)
        context = _Context()
        context.needs_input_grad = (False,) * len(args)
        return function.forward(context, *args, **kwargs)

    def call_directly(_: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        session.note("activation checkpoint", "the block was called directly")
        return function(*args, **{key: value for key, value in kwargs.items() if key not in _CHECKPOINT_OPTIONS})

    def address(_: Any, tensor: Any) -> int:
        session.note("data_ptr", "tensors were told apart by their storage, since traced ones have no address")
        return int(tensor.untyped_storage()._cdata + tensor.storage_offset() * tensor.element_size())

    session.on_call(is_apply, inline)
    session.on_call([torch.utils.checkpoint.checkpoint], call_directly)
    session.on_torch([torch.Tensor.data_ptr], address)
