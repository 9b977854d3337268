"""The keys for models that remember: `state` and `generate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, create_model

from enginesmith.core.errors import suggest
from enginesmith.core.fields import Section, Text, misfit
from enginesmith.core.generation import Decoding

if TYPE_CHECKING:
    from enginesmith.config.schema import Config

OWN_SIZES = ("length", "past")  # of a generating model: a call's new tokens, and those in the cache
_FROM: dict[str, Any] = {"from": (Text, Field(description="The output whose last value this input takes."))}
if TYPE_CHECKING:
    State = Section
else:
    State = create_model("State", __base__=Section, **_FROM)  # `from` is Python's word


class Generate(Decoding):
    max_length: Annotated[int, Field(ge=4, le=8192)] | None = None
    """The longest sequence, prompt included, up to 8192 (default: 256, or what the model allows if that is less)."""


def check(config: Config) -> None:
    """Whether `state`, `model.task` and `generate` go with the rest of a config."""
    model, generates = config.model, config.model.task is not None
    if (generates or config.state) and (config.wrap.before or config.wrap.after):
        raise misfit(f"does not go with {'model.task' if generates else '`state`'}; do these steps outside", "wrap")
    if config.generate and not generates:
        raise misfit("needs model.task: generate", "generate")
    if generates and model.kind != "hf":
        raise misfit("needs a model of the transformers library: give model.source as hf:ID", "model", "task")
    given = {"state": config.state, "outputs": config.outputs}
    given |= {f"model.{key}": getattr(model, key) for key in ("method", "until", "call_args")}
    for key in (key for key, value in given.items() if value and generates):
        raise misfit("does not go with model.task: generate, which sets up the call itself", *key.split("."))
    for index, target in enumerate(config.targets if generates else ()):
        for name in target.dims.keys() & set(OWN_SIZES):
            raise misfit("follows from generate.max_length, so no target can narrow it", "targets", index, "dims", name)
    for name in (name for name in config.state if config.inputs and name not in config.inputs):
        raise misfit(f"the model has no such input; {suggest(name, config.inputs)}", "state", name)
