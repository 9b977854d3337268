"""Random weights that exercise the whole model."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from enginesmith.core.samples import Arrays, corner, generate
from enginesmith.measure.parity import largest_error

_PRODUCTS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def liven(subject: Any) -> None:
    """Zeroed layers and layer scales of 1e-6 would hide whole branches from every comparison."""
    generator, rng = torch.Generator().manual_seed(0), np.random.default_rng(0)
    with torch.no_grad():
        for parameter in subject.model.parameters():
            if parameter.is_floating_point() and parameter.numel() and parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.05, generator=generator)
    point = corner(subject.signature.dims, "min")
    try:
        first, second = (subject.run(generate(subject.signature, point, rng, kind)) for kind in ("random", "extremes"))
    except Exception:  # the export stage meets the same error, and explains it
        return
    floats = {name: array for name, array in first.items() if array.dtype.kind == "f"}
    responds = all(largest_error(second[name], array) > 0.02 for name, array in floats.items())
    if not responds or not all(0 < np.abs(array).max(initial=0) < 1e4 for array in floats.values()):
        _normalise(subject, generate(subject.signature, point, rng))


def _normalise(subject: Any, inputs: Arrays) -> None:
    """The signal dies or explodes on its way, so scale each layer in turn to give values of about 1."""
    done: set[Any] = set()

    def set_variance(norm: Any, args: Any) -> None:
        if norm not in done:
            done.add(norm)
            norm.running_var.fill_(args[0].square().mean().clamp(min=1e-12))

    def scale_weights(layer: Any, args: Any, result: Any) -> Any:
        if layer in done or not result.numel():
            return None
        done.add(layer)
        shape = [-1] if isinstance(layer, torch.nn.Linear) else [-1, *[1] * len(layer.kernel_size)]
        size = (result if layer.bias is None else result - layer.bias.reshape(shape)).square().mean().sqrt()
        if isinstance(layer.weight, torch.nn.Parameter) and size > 1e-12:
            layer.weight.div_(size)
        return layer.forward(*args)

    modules = list(subject.model.modules())
    hooks = [m.register_forward_pre_hook(set_variance) for m in modules if getattr(m, "running_var", None) is not None]
    hooks += [m.register_forward_hook(scale_weights) for m in modules if type(m) in _PRODUCTS]
    subject.run(inputs)
    for hook in hooks:
        hook.remove()
