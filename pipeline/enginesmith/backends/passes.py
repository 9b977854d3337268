"""What a backend tells of the speed passes that pay for one target."""

from __future__ import annotations

import dataclasses
from typing import Any

from enginesmith.core import host

_BETWEEN_CACHES = 2.5  # what moving data costs where it passes from one last-level cache to another


@dataclasses.dataclass(frozen=True)
class Costs:
    """Nanoseconds that a runtime spends on a 3x3 convolution. scripts/winograd_costs.py fits them."""

    direct: float
    """For each multiply-add of its own convolution."""
    direct_weight: float
    product: float
    """For each multiply-add of Winograd's main product."""
    weight: float
    spread: float
    """For each element of the input's tiles, to gather and transform it."""
    collect: float
    """For each element of the result's tiles, to transform it back."""
    layer: float
    """To start the kernels of one layer."""
    crossing: float
    """For each element that goes between the runtime's layout and ours."""
    by_channels_last: bool = False
    """It crosses faster with a step through [batch, height, width, channels]."""
    few_tiles: int = 0
    """With at most this many tiles, the weights should be the product's first operand."""
    border: float = 0
    """For each tensor that crosses. Only whole models show it, so it is set from the race and is not fitted."""
    least_tiles: int = 16
    """With fewer, the product leaves lanes of its kernel idle, which the costs above do not count."""
    first_weight: float = 0
    """In place of `weight`, where the weights are the product's first operand."""
    steps: tuple[int, ...] = (4, 2)
    """The sides that a tile of results may have. A layer gets the first that gives it enough tiles."""
    fuses_products: bool = False
    """A bias for each channel costs nothing after the main product."""

    def here(self) -> Costs | None:
        """They were fitted with vectors of 256 bits, on cores that share a cache.

        Vectors of 512 bits are taken to halve arithmetic and nothing else.
        """
        features, factors = host.cpu()["features"], dict[str, float]()
        if "avx512f" in features and not host.splits_avx512():
            factors |= dict.fromkeys(("direct", "product"), 0.5)
        if not host.shares_cache():
            factors |= dict.fromkeys(("spread", "collect", "crossing"), _BETWEEN_CACHES)
        changed: dict[str, Any] = {name: factor * getattr(self, name) for name, factor in factors.items()}
        return dataclasses.replace(self, **changed) if "avx2" in features else None


@dataclasses.dataclass(frozen=True)
class Passes:
    asked: tuple[str, ...] = ()
    """Of those that a target gets only by asking."""
    without: tuple[str, ...] = ()
    """It goes without these, even if they are asked for, unless `tune` finds that one pays."""
    costs: Costs | None = None
    """With them it gets Winograd's convolution, which needs all of FP32's digits."""
