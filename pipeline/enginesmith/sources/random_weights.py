"""Random weights that exercise the whole model."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from enginesmith.data.samples import corner, generate
from enginesmith.measure.parity import largest_error


def liven(subject: Any) -> None:
    """Zeroed layers and layer scales of 1e-6 would hide whole branches from every comparison."""
    generator, rng = torch.Generator().manual_seed(0), np.random.default_rng(0)
    with torch.no_grad():
        for parameter in subject.model.parameters():
            if parameter.is_floating_point() and parameter.numel() and parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.05, generator=generator)
    norms = [m for m in subject.model.modules() if getattr(m, "running_var", None) is not None]
    if not norms:
        return
    point = corner(subject.signature.dims, "min")
    try:
        first, second = (subject.run(generate(subject.signature, point, rng, kind)) for kind in ("random", "extremes"))
    except Exception:  # the export stage meets the same error, and explains it
        return
    sensitive = max(largest_error(first[name], second[name]) for name in first) > 0.02
    if sensitive and all(np.abs(array).max(initial=0) < 1e4 for array in first.values()):
        return

    # With unit running variances the signal dies or explodes on its way through a deep network.
    def rescale(norm: Any, args: Any) -> None:
        norm.running_var.fill_(args[0].square().mean().clamp(min=1e-12))

    hooks = [norm.register_forward_pre_hook(rescale) for norm in norms]
    subject.run(generate(subject.signature, point, rng))
    for hook in hooks:
        hook.remove()
