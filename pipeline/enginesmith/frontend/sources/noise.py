"""With `model.noise`, PyTorch's random functions read an input, so that the model is a function of its inputs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TINY = 2.0**-24


def _shape(size: Any, named: dict[str, Any]) -> tuple[Any, ...]:
    size = named.get("size", size)
    return tuple(size[0] if len(size) == 1 and isinstance(size[0], tuple | list) else size)


class Noise(TorchFunctionMode):
    """Each draw takes the next values of `pool`, which are standard normal, and starts over at its end."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self._pool, self._used = pool, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(kwargs or {})
        if (draw := _DRAWS.get(func)) is None:
            return func(*args, **named)
        for key in ("generator", "device", "layout", "requires_grad", "memory_format", "pin_memory"):
            named.pop(key, None)
        dtype = named.pop("dtype", None)
        result = draw(self, *args, **named)
        return result.to(dtype) if dtype else result

    def normal(self, shape: Any) -> Any:
        count = math.prod(shape)
        start, self._used = self._used, self._used + count
        return self._pool.index_select(0, (torch.arange(count) + start) % self._pool.shape[0]).reshape(shape)

    def uniform(self, shape: Any) -> Any:
        return (0.5 + 0.5 * (self.normal(shape) * 0.5**0.5).erf()).clamp(_TINY, 1 - _TINY)


def _normal(noise: Noise, mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> Any:
    return mean + std * noise.normal((mean + std).shape if size is None else size)


def _integers(noise: Noise, *args: Any, **named: Any) -> Any:
    *ends, size = *args, *(named[key] for key in ("low", "high", "size") if key in named)
    low, high = [0, *ends][-2:]
    return (noise.uniform(size) * (high - low)).long() + low


def _bernoulli(noise: Noise, input: Any, p: Any = None) -> Any:
    return (noise.uniform(input.shape) < (input if p is None else p)).to(input.dtype)


def _multinomial(noise: Noise, input: Any, num_samples: int, replacement: bool = False) -> Any:
    """By an exponential race, as PyTorch does without replacement."""
    rows = input.unsqueeze(-2).expand(*input.shape[:-1], num_samples, -1) if replacement else input
    race = rows / -noise.uniform(rows.shape).log()
    return race.argmax(-1) if replacement else race.topk(num_samples).indices


def _dropout(noise: Noise, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or p == 0:
        return input
    kept = (noise.uniform(input.shape) >= p) / (1 - p or 1)
    return input.mul_(kept) if inplace else input * kept


def _gumbel(noise: Noise, logits: Any, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1) -> Any:
    soft = ((logits - (-noise.uniform(logits.shape).log()).log()) / tau).softmax(dim)
    return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) if hard else soft


_DRAWS: dict[Any, Any] = {
    torch.randn: lambda noise, *size, **named: noise.normal(_shape(size, named)),
    torch.rand: lambda noise, *size, **named: noise.uniform(_shape(size, named)),
    torch.randn_like: lambda noise, input: noise.normal(input.shape).to(input.dtype),
    torch.rand_like: lambda noise, input: noise.uniform(input.shape).to(input.dtype),
    torch.normal: _normal,
    torch.randint: _integers,
    torch.randperm: lambda noise, n: noise.normal([n]).argsort(),
    torch.Tensor.normal_: lambda noise, x, mean=0.0, std=1.0: x.copy_(_normal(noise, mean, std, x.shape)),
    torch.Tensor.uniform_: lambda noise, x, low=0.0, to=1.0: x.copy_(low + (to - low) * noise.uniform(x.shape)),
    torch.Tensor.exponential_: lambda noise, x, lambd=1.0: x.copy_(-noise.uniform(x.shape).log() / lambd),
    torch.Tensor.bernoulli_: lambda noise, x, p=0.5: x.copy_(_bernoulli(noise, x, p)),
    **dict.fromkeys((torch.bernoulli, torch.Tensor.bernoulli), _bernoulli),
    **dict.fromkeys((torch.multinomial, torch.Tensor.multinomial), _multinomial),
    functional.dropout: _dropout,
    functional.gumbel_softmax: _gumbel,
}
