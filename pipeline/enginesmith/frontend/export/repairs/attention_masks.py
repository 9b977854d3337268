"""Attention masks, where eager PyTorch does more than its exporter."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules import transformer

from enginesmith.frontend.export.repairs.session import Session


def _with_four_axes(x: Any, leading: Any) -> Any:
    x = x[(None,) * max(4 - x.ndim, 0)]
    return x.expand(*leading, *x.shape[-3:]).flatten(0, -4) if leading else x


def repair(session: Session) -> None:
    def attend(
        function: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if query.ndim != 4 and not torch.jit.is_tracing():  # the exporter takes no other rank
            leading = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
            given = (x if x is None else _with_four_axes(x, leading) for x in (query, key, value, attn_mask))
            result = attend(function, *given, *args, **kwargs)
            return result.reshape(*leading, *result.shape[-min(max(query.ndim, key.ndim), 3) :])
        if session.signature.generation:
            # No token reads what a prompt's padding gives. The exporter would scale all the cached keys in each step.
            scale = kwargs.pop("scale", None) or query.shape[-1] ** -0.5
            return function(query * scale, key, value, attn_mask, *args, scale=1.0, **kwargs)
        if attn_mask is None:
            return function(query, key, value, None, *args, **kwargs)
        session.note("attention mask", "a row that attends to nothing gives zeros, as in PyTorch")
        is_flag = attn_mask.dtype == torch.bool
        blind = ~(attn_mask if is_flag else attn_mask > -torch.inf).any(-1, keepdim=True)
        safe = attn_mask | blind if is_flag else attn_mask.masked_fill(blind, 0)
        # Not the mask's own 0.0: OpenVINO cannot compile a fused attention that reads one constant in two places.
        return function(query, key, value, safe, *args, **kwargs).masked_fill(blind, -0.0)

    encode = transformer.TransformerEncoder.forward

    def encoder(
        module: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        # is_causal is only a hint about the mask, and guessing it reads the mask's values.
        nested = getattr(module, "use_nested_tensor", False) and mask is None and src.ndim == 3
        if src_key_padding_mask is None or not nested:
            return encode(module, src, mask, src_key_padding_mask, bool(is_causal))
        session.note("attention mask", "padding at the rows' ends gives zeros, as on PyTorch's fast path")
        padding, result = src_key_padding_mask != 0, src
        for layer in module.layers:
            result = layer(result, src_key_padding_mask=src_key_padding_mask)
        if module.mask_check:
            padding = padding & ~(padding[:, :-1] & ~padding[:, 1:]).any()
        result = result.masked_fill(padding[..., None], 0)
        return result if module.norm is None else module.norm(result)

    session.on_torch([torch.nn.functional.scaled_dot_product_attention], attend)
    session.patch(transformer.TransformerEncoder, "forward", encoder)
    session.patch(transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal))
