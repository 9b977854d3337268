"""The user's own steps. They are exported with the model, as modules of their own, so that they can stay in float."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from enginesmith.config.schema import Input, Wrap
from enginesmith.config.steps import side_axes
from enginesmith.core import usercode
from enginesmith.core.errors import ConfigError, EnginesmithError, listing


class Function(torch.nn.Module):
    def __init__(self, key: str, reference: str) -> None:
        super().__init__()
        self.key, self.call = key, usercode.resolve(reference)
        self.training = False

    def _called(self, *args: Any, **named: Any) -> Any:
        try:
            return self.call(*args, **named)
        except Exception as error:
            if torch.compiler.is_exporting() or torch.jit.is_tracing():  # the exporter's own errors are explained later
                raise
            raise EnginesmithError(f"{self.key} fails: {usercode.blamed(error)}") from error

    def forward(self, result: Any) -> Any:
        return self._called(result)


class Before(Function):
    def __init__(self, reference: str, wanted: Mapping[str, Input], keeps_sides: bool) -> None:
        super().__init__("wrap.before", reference)
        self.wanted, self.keeps_sides = dict(wanted), keeps_sides

    def forward(self, given: dict[str, Any]) -> list[Any]:
        by_name = given.keys() <= inspect.signature(self.call).parameters.keys()
        made = self._called(**given) if by_name else self._called(*given.values())
        if not isinstance(made, Mapping):
            items = made if isinstance(made, tuple | list) else [made]
            made = dict(zip(self.wanted, items)) if len(items) == len(self.wanted) else {}
        if not all(torch.is_tensor(made.get(name)) for name in self.wanted):
            raise ConfigError(
                f"wrap.before must return a tensor for each of the model's inputs: {listing(self.wanted)}"
            )
        for name, spec in self.wanted.items() if _is_eager() else ():
            shape = list(made[name].shape)
            if len(shape) != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in zip(spec.shape, shape)):
                raise ConfigError(
                    f"wrap.before gives '{name}' the shape {shape}, and `inputs` says {spec.shape}; check its layout"
                )
        if self.keeps_sides and _is_eager() and _sides(made) != _sides(given):
            raise ConfigError(
                "wrap.before changes the image's size, so boxes and masks cannot be carried back to the engine's "
                "input; use before: image, which can, or your own function for wrap.after too"
            )
        return [made[name] for name in self.wanted]


class Decode(Function):
    def forward(self, result: Any) -> dict[str, Any]:
        made = self._called(result)
        items = [made.get("boxes"), made.get("scores")] if isinstance(made, Mapping) else made
        wanted = f"{self.key} must return boxes [batch, n, 4] and scores [batch, n, classes]"
        if not isinstance(items, tuple | list) or len(items) != 2 or not all(map(torch.is_tensor, items)):
            count = f" of {len(made)}" if isinstance(made, tuple | list | Mapping) else ""
            raise ConfigError(f"{wanted}, and returns a {type(made).__name__}{count}")
        boxes, scores = items
        if _is_eager() and (scores.ndim != 3 or boxes.shape != (*scores.shape[:2], 4)):
            raise ConfigError(f"{wanted}, and returns the shapes {list(boxes.shape)} and {list(scores.shape)}")
        return {"boxes": boxes.float(), "scores": scores.float()}


def after(wrap: Wrap) -> Function | None:
    if isinstance(wrap.after, str):
        return Function("wrap.after", wrap.after)
    found = wrap.step and wrap.step.detections
    return Decode("wrap.after.detections.decode", found.decode) if found and found.is_users else None


def _is_eager() -> bool:
    return not torch.compiler.is_exporting() and not torch.jit.is_tracing()


def _sides(tensors: Mapping[str, Any]) -> list[Any]:
    return [[x.shape[axis] for axis in side_axes(x.shape)] for x in tensors.values() if x.ndim == 4][:1]
