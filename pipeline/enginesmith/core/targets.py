"""The range of a size, and what a backend needs to know of a target."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import NonNegativeInt, PositiveInt, model_validator
from typing_extensions import Self

from enginesmith.core.fields import OrOne, Section, misfit


class Dim(Section):
    min: NonNegativeInt
    """The smallest size that engines accept. With 0, an input may be empty."""
    opt: Annotated[list[PositiveInt], OrOne] = []
    """The size to optimise for (default: the smallest above 0). A list gives TensorRT one profile for each."""
    max: PositiveInt
    """The largest size that engines accept."""
    multiple_of: PositiveInt = 1
    """Sizes must divide by this."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        self.opt = self.opt or [self.min or self.multiple_of]
        if not self.min <= min(self.opt) <= max(self.opt) <= self.max:
            raise misfit(f"needs min <= opt <= max, and has {self.min}, {self.opt[0]}, {self.max}")
        if any(size % self.multiple_of for size in (self.min, *self.opt, self.max)):
            raise misfit(f"min, opt and max must be multiples of {self.multiple_of}", "multiple_of")
        return self

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.multiple_of)

    def __str__(self) -> str:
        return f"{self.min} to {self.max}" + (f" in steps of {self.multiple_of}" if self.multiple_of > 1 else "")


class Setup(Section):
    """A target without its name, sizes and budgets, so that targets which differ only in those share their work."""

    backend: str
    precision: str = "fp32"
    device: str = ""
    gpu: str | None = None
    options: Any = None

    @property
    def device_kind(self) -> str:
        return re.split("[.:]", self.device)[0]

    @property
    def device_index(self) -> int:
        return int(self.device[len(self.device_kind) + 1 :] or 0)

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def with_options(self, options: dict[str, Any]) -> Self:
        return self.changed(options=self.options.model_copy(update=options))
