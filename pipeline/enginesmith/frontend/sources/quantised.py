"""PyTorch's quantised layers, and those of quantisation-aware training, as float ones.

Weights keep their rounded values. An activation is not rounded, but is still clipped to the ends of its grid, since a
model learns to rely on that.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Grid

_HOME = "torch.ao."
_CONVOLUTION = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
_RECURRENT = ("input_size", "hidden_size", "bias")


def _clipped(grids: list[Grid], x: Any, scale: Any, zero: Any, least: int, most: int) -> Any:
    """A weight is rounded too, and the export folds that."""
    low, high = (least - zero) * scale, (most - zero) * scale
    if isinstance(x, nn.Parameter):
        return ((x / scale).round() * scale).clamp(low, high)
    single = all(not torch.is_tensor(end) or end.numel() == 1 for end in (low, high))
    if single and not torch.compiler.is_exporting() and type(x) is torch.Tensor and not torch.jit.is_tracing():
        with torch._C.DisableTorchFunction():
            grid = Grid(low=float(low), high=float(high), step=float(scale))
        grids += [] if grid in grids else [grid]
    if single and torch.is_tensor(low):
        low, high = (end.reshape(()).to(x.dtype) for end in (low, high))
    return x.clamp(low, high)


def _ends(dtype: Any) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


class Clip(nn.Module):
    def __init__(self, grids: list[Grid], scale: Any, zero: Any, least: int, most: int, axis: int = -1) -> None:
        super().__init__()
        self._grids, self._ends, self._axis = grids, (least, most), axis
        scale, zero = (torch.as_tensor(one).detach().float() for one in (scale, zero))
        self.scale, self.zero = (one.item() if one.numel() == 1 else one for one in (scale, zero))

    def forward(self, x: Any) -> Any:
        scale, zero = (_along(one, x, self._axis) for one in (self.scale, self.zero))
        return _clipped(self._grids, x, scale, zero, *self._ends)


def _along(values: Any, x: Any, axis: int) -> Any:
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if torch.is_tensor(values) else values


def _of_fake(fake: Any, grids: list[Grid]) -> nn.Module:
    if not fake.fake_quant_enabled.item():
        return nn.Identity()
    return Clip(grids, fake.scale, fake.zero_point, fake.quant_min, fake.quant_max, getattr(fake, "ch_axis", -1))


def _is_fake(module: Any) -> bool:
    return hasattr(module, "fake_quant_enabled") and hasattr(module, "scale") and hasattr(module, "quant_min")


def _trained(module: Any, grids: list[Grid]) -> nn.Module:
    """`to_float` folds a batch norm into the weights, as the layer does before it rounds them."""
    layer = module.to_float()
    core = layer[0] if isinstance(layer, nn.Sequential) else layer
    core.weight = nn.Parameter(copy.deepcopy(module.weight_fake_quant)(core.weight.detach()))
    after = getattr(module, "activation_post_process", None)
    return nn.Sequential(layer, _of_fake(after, grids)) if _is_fake(after) else layer


def _filled(layer: nn.Module, tensors: dict[str, Any]) -> nn.Module:
    for name, tensor in tensors.items():
        wide = None if tensor is None else nn.Parameter(tensor.detach().dequantize().float())
        setattr(layer, name, wide)
    return layer


def _settings(module: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names if hasattr(module, name)}


def _layer(module: Any, name: str) -> nn.Module | None:
    """Without its activation."""
    if name == "Linear":
        layer = nn.Linear(module.in_features, module.out_features)
    elif name.startswith("Conv") and hasattr(nn, name):
        extra = "output_padding" if "Transpose" in name else "padding_mode"
        layer = getattr(nn, name)(**_settings(module, *_CONVOLUTION, extra))
    elif name in ("Embedding", "EmbeddingBag"):  # whose quantised kernel always sums
        settings = _settings(module, "include_last_offset") | ({"mode": "sum"} if "Bag" in name else {})
        return getattr(nn, name).from_pretrained(module.weight().dequantize(), **settings)
    elif hasattr(module, "get_weight"):
        names = "num_layers", "batch_first", "bidirectional", "nonlinearity"
        layer = getattr(nn, name)(**_settings(module, *_RECURRENT, *names))
        return _filled(layer, module.get_weight() | (module.get_bias() if module.bias else {}))
    elif name in ("Quantize", "DeQuantize"):
        return nn.Identity()
    elif hasattr(nn, name) and not module._modules:  # its float attributes are all there
        layer = copy.copy(module)
        layer.__class__ = getattr(nn, name)
        return layer
    else:
        return None
    return _filled(layer, {"weight": module.weight(), "bias": module.bias()})


def _converted(module: Any, grids: list[Grid]) -> nn.Module | None:
    kind = type(module)
    if kind.__name__ == "QFunctional":
        functional = torch.ao.nn.quantized.FloatFunctional()
        functional.activation_post_process = Clip(grids, module.scale, module.zero_point, 0, 255)
        return functional
    name, steps = kind.__name__.replace("BN", "BatchNorm"), list[nn.Module]()
    for word in ("LeakyReLU", "ReLU", "Tanh") if ".intrinsic." in kind.__module__ else ():
        if word in name:
            name, steps = name.replace(word, ""), [getattr(nn, word)(**_settings(module, "negative_slope"))]
    if (layer := _layer(module, name)) is None:
        if module._modules:
            return None
        raise EnginesmithError(f"the quantised layer {kind.__name__} has no float form; deploy the float model")
    if hasattr(module, "scale") and ".dynamic." not in kind.__module__:
        ends = _ends(module.dtype if name == "Quantize" else torch.quint8)
        steps.append(Clip(grids, module.scale, module.zero_point, *ends))
    return nn.Sequential(layer, *steps) if steps else layer


def widened(module: Any, grids: list[Grid]) -> nn.Module | None:
    """None for a layer that is a float one already. Its calls add to `grids`."""
    home = type(module).__module__
    if _is_fake(module):
        return _of_fake(module, grids)
    if home.startswith(_HOME) and hasattr(module, "weight_fake_quant") and hasattr(module, "to_float"):
        return _trained(module, grids)
    is_float = "FloatFunctional" in type(module).__name__ or ".reference." in home
    return _converted(module, grids) if home.startswith(_HOME) and ".quantized." in home and not is_float else None


def _per_tensor(grids: list[Grid], input: Any, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
    return _clipped(grids, input, scale, zero_point, quant_min, quant_max)


def _per_channel(
    grids: list[Grid], input: Any, scale: Any, zero_point: Any, axis: int, quant_min: int, quant_max: int
) -> Any:
    return _clipped(grids, input, _along(scale, input, axis), _along(zero_point, input, axis), quant_min, quant_max)


def _quantise(grids: list[Grid], input: Any, scale: Any, zero_point: Any, dtype: Any) -> Any:
    return _clipped(grids, input, scale, zero_point, *_ends(dtype))


def _requantising(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(grids: list[Grid], *args: Any, **named: Any) -> Any:
        *operands, scale, zero = *args, *(named[key] for key in ("dim", "scale", "zero_point") if key in named)
        return _quantise(grids, function(*operands), scale, zero, torch.quint8)

    return call


_CALLS: dict[Any, Callable[..., Any]] = {
    torch.fake_quantize_per_tensor_affine: _per_tensor,
    torch.fake_quantize_per_channel_affine: _per_channel,
    torch.quantize_per_tensor: _quantise,
    **dict.fromkeys((torch.dequantize, torch.Tensor.dequantize), lambda _, x: x.dequantize() if x.is_quantized else x),
    torch.ops.quantized.add: _requantising(operator.add),
    torch.ops.quantized.add_relu: _requantising(lambda a, b: (a + b).relu()),
    torch.ops.quantized.mul: _requantising(operator.mul),
    torch.ops.quantized.matmul: _requantising(operator.matmul),
    torch.ops.quantized.cat: _requantising(torch.cat),
}


def in_float(function: Any) -> Callable[..., Any] | None:
    """What stands for a quantising function. It takes the list of grids first."""
    return _CALLS.get(function)
