"""`flex_attention` as plain attention. Its functions of indices get all the indices at once, ready to broadcast."""

from __future__ import annotations

import inspect
import sys
import types
from typing import Any

import torch

from enginesmith.frontend.export.repairs.session import Session


def repair(session: Session) -> None:
    if (library := sys.modules.get("torch.nn.attention.flex_attention")) is None:
        return

    def attend(_: Any, *args: Any, **kwargs: Any) -> Any:
        session.note("flex_attention", "written as a product, a softmax and a product")
        given = inspect.signature(library.flex_attention).bind(*args, **kwargs).arguments
        query, key, value = (given[name] for name in ("query", "key", "value"))
        if given.get("enable_gqa"):
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scale = given.get("scale")
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        at = [torch.arange(size).reshape(-1, *[1] * (3 - axis)) for axis, size in enumerate(scores.shape)]
        if change := given.get("score_mod"):
            scores = change(scores, *at).expand(scores.shape)
        if (mask := given.get("block_mask")) is not None:
            scores = torch.where(mask.mask_mod(*at), scores, -torch.inf)
        attends = (scores > -torch.inf).any(-1, keepdim=True)
        result = torch.where(attends, torch.where(attends, scores, 0).softmax(-1), 0) @ value
        if wanted := given.get("return_aux"):
            extras = {"lse": scores.logsumexp(-1), "max_scores": scores.amax(-1)}
            return result, library.AuxOutput(**{name: x for name, x in extras.items() if getattr(wanted, name)})
        return (result, scores.logsumexp(-1)) if given.get("return_lse") else result

    def block_mask(_: Any, mask_mod: Any, *args: Any, **kwargs: Any) -> Any:
        return types.SimpleNamespace(mask_mod=mask_mod)  # its blocks only say what the kernel can skip

    for function, handler in ((library.flex_attention, attend), (library.create_block_mask, block_mask)):
        session.on_call(lambda callee, function=function: _uncompiled(callee) is function, handler)  # type: ignore[misc]


def _uncompiled(callee: Any) -> Any:
    return inspect.unwrap(callee) if type(callee) is types.FunctionType else callee
