"""`bincount`, which ONNX lacks, and `embedding_bag`, which the exporter writes as a loop that TensorRT refuses."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from enginesmith.frontend.export.repairs.session import Session


def _bags(ids: Any, table: Any, offsets: Any, mode: str, weights: Any, last_offset: bool, padding: int | None) -> Any:
    rows, counts = functional.embedding(ids, table), torch.ones_like(ids, dtype=table.dtype).unsqueeze(-1)
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    if padding is not None:
        real = (ids != padding % len(table)).unsqueeze(-1)
        rows, counts = torch.where(real, rows, -torch.inf if mode == "max" else 0), real.to(table.dtype)
    if ids.ndim == 2:
        pooled, counts = rows.amax(1) if mode == "max" else rows.sum(1), counts.sum(1)
    else:
        length, bags = ids.shape[0], offsets.shape[0]
        starts = torch.zeros(length + 1).scatter_add(0, offsets.long(), torch.ones(bags))
        bag = (starts.cumsum(0)[:-1].long() - 1).unsqueeze(-1)
        empty = torch.full((bags, table.shape[1]), -torch.inf if mode == "max" else 0, dtype=table.dtype)
        pooled = empty.scatter_reduce(0, bag.expand(rows.shape), rows, "amax" if mode == "max" else "sum")
        counts = counts.new_zeros(bags, 1).scatter_add(0, bag, counts)
        pooled, counts = (x[:-1] if last_offset else x for x in (pooled, counts))
    return pooled if mode == "sum" else pooled / counts.clamp(min=1) if mode == "mean" else pooled.where(counts > 0, 0)


def repair(session: Session) -> None:
    def embedding_bag(function: Any, input: Any, weight: Any, **named: Any) -> Any:
        if torch.jit.is_tracing():
            return function(input, weight, **named)
        if (most := named["max_norm"]) is not None:
            norms = weight.norm(named["norm_type"], 1, keepdim=True)
            weight = weight * torch.where(norms > most, most / (norms + 1e-7), 1)
        session.note("embedding_bag", "written as a lookup and a reduction")
        keys = "offsets", "mode", "per_sample_weights", "include_last_offset", "padding_idx"
        return _bags(input, weight, *(named[key] for key in keys))

    def bincount(_: Any, input: Any, weights: Any = None, minlength: Any = 0) -> Any:
        session.note("bincount", "written as a scatter")
        length, count = minlength, session.choices_of(input)
        if not count or not isinstance(minlength, int) or count > minlength:
            largest = torch.cat([input.long(), torch.full((1,), -1)]).amax(0)
            length = torch.maximum(largest + 1, torch.full((), minlength)).item()
        if isinstance(length, torch.SymInt):
            torch._check(length >= minlength)
        if weights is None:
            weights = torch.ones_like(input, dtype=torch.int64)
        elif weights.dtype != torch.float32:
            weights = weights.double()
        return weights.new_zeros(length).scatter_add(0, input.long(), weights)

    session.on_torch([functional.embedding_bag], embedding_bag)
    session.on_torch([torch.bincount, torch.Tensor.bincount], bincount)
