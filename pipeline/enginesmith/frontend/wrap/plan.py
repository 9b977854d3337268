"""What the model takes, and what its engine takes, where `wrap.before` stands between them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from enginesmith.config.schema import Blueprint, Input
from enginesmith.config.steps import FRAME, SIDES, Preprocess
from enginesmith.core import formulas
from enginesmith.core.errors import ConfigError
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.core.targets import Dim
from enginesmith.frontend.sources.base import Source
from enginesmith.frontend.wrap import framing

_FRAME_DIMS = {"height": Dim(min=64, opt=[480], max=1080), "width": Dim(min=64, opt=[640], max=1920)}
_RESIZED = ("model_height", "model_width")


@dataclass(frozen=True)
class Plan:
    exported: Signature
    """Of what is exported: the model, with the user's own functions around it."""
    engine: Signature
    image: str | None = None
    """The model's input that frames become."""
    recipe: Preprocess | None = None


def make(config: Blueprint, source: Source) -> Plan:
    if config.wrap.before == "image":
        return _with_frames(config, source)
    inputs = config.inputs or source.inputs
    if config.wrap.before:
        unused = set(SIDES) <= config.dims.keys() - _named(inputs)
        inputs = config.wrap.inputs or ({FRAME: _frame(next(iter(inputs.values()), None))} if unused else inputs)
        dims = {name: dim for name, dim in config.dims.items() if name in _named(inputs)}
        config = config.model_copy(update={"inputs": inputs, "dims": dims})
    signature = source.signature(config)
    return Plan(signature, signature)


def _named(inputs: dict[str, Input]) -> set[str]:
    return {size for one in inputs.values() for size in formulas.names(*one.shape)}


def _frame(like: Input | None) -> Input:
    return Input(shape=[like.shape[0] if like else "batch", *SIDES, 3], dtype="uint8", range=(0, 255))


def _with_frames(config: Blueprint, source: Source) -> Plan:
    inputs = dict(config.inputs or source.inputs)
    name = next((name for name, one in inputs.items() if len(one.shape) == 4), None)
    if name is None:
        raise ConfigError(
            "wrap.before: image needs an input with four axes, such as inputs: {x: {shape: [batch, 3, 640, 640]}}"
        )
    image, recipe = inputs.pop(name), _recipe(config, source)
    if any(map(formulas.is_derived, image.shape)):
        raise ConfigError(f"inputs.{name}.shape: with wrap.before: image, give each size as a number or a plain name")
    if FRAME in inputs or set(SIDES) & _named(inputs):
        raise ConfigError(f"inputs: beside '{name}', none may be called {FRAME} or have the frame's height or width")
    first = 2 if recipe.layout == "nchw" else 1
    _check_layout(name, image, recipe)
    frame = {side: config.dims.get(side, _FRAME_DIMS[side]) for side in SIDES}
    recipe, sides, dims = _sizes(recipe, image.shape[first : first + 2], source.dims | config.dims | frame)
    if name in config.inputs and any(isinstance(a, int) and a != b for a, b in zip(image.shape[first:], sides)):
        made = "sides that vary" if recipe.max_size else f"{sides[0]} x {sides[1]} pixels"
        raise ConfigError(f"data.preprocess makes {made}, and inputs.{name}.shape is {image.shape}; make them agree")
    shape = [*image.shape[:first], *sides, *image.shape[first + 2 :]]
    inputs = (config.inputs or source.inputs) | {name: image.model_copy(update={"shape": shape})}
    own = {key: dim for key, dim in config.dims.items() if key not in (*SIDES, *image.shape[first : first + 2])}
    exported = source.signature(config.model_copy(update={"inputs": inputs, "dims": own | dims}))
    spec = next(spec for spec in exported.inputs if spec.name == name)
    if "float" in spec.dtype:
        ends = [(x - m) / s for x in (0, 255 * recipe.scale) for m, s in itertools.product(recipe.mean, recipe.std)]
        spec.range = min(ends), max(ends)
    taken = [TensorSpec(name=FRAME, **_frame(image).model_dump()), *(one for one in exported.inputs if one is not spec)]
    outer = {key: dim for key, dim in exported.dims.items() if key not in dims} | frame
    return Plan(exported, Signature(inputs=taken, dims=outer), name, recipe)


def _recipe(config: Blueprint, source: Source) -> Preprocess:
    recipe = config.data.preprocess or (source.preprocessor and source.preprocessor.recipe)
    if recipe is None and source.preprocessor:
        raise ConfigError(
            "wrap.before: image cannot follow this model's own preprocessing; describe it in data.preprocess"
        )
    if recipe and recipe.factory:
        raise ConfigError(
            "wrap.before: image cannot put data.preprocess.factory into an engine; use the other keys of "
            "data.preprocess, or give wrap.before a function on torch tensors"
        )
    return recipe or Preprocess()


def _check_layout(name: str, image: Input, recipe: Preprocess) -> None:
    found = {"nchw": image.shape[1], "nhwc": image.shape[3]}
    if found[recipe.layout] != recipe.channel_count:
        other = next((layout for layout, count in found.items() if count == recipe.channel_count), None)
        advice = f"set data.preprocess.layout: {other}" if other else "check data.preprocess.channels"
        raise ConfigError(
            f"inputs.{name}.shape is {image.shape}, and the layout {recipe.layout} with {recipe.channels} channels "
            f"needs {recipe.channel_count} where it has {found[recipe.layout]}; {advice}"
        )


def _sizes(
    recipe: Preprocess, declared: list[int | str], dims: dict[str, Dim]
) -> tuple[Preprocess, list[int | str], dict[str, Dim]]:
    """The settled recipe, the sides of the model's input, and the range of those that vary."""
    height, width = (dims[side] for side in SIDES)
    if recipe.max_size:
        ends = [framing.spans(recipe, h, w) for h in (height.min, height.max) for w in (width.min, width.max)]
        usual, ranges = framing.spans(recipe, height.opt[0], width.opt[0]), {}
        for axis, name in enumerate(_RESIZED):
            seen = [spans[axis].canvas for spans in (*ends, usual)]
            ranges[name] = Dim(min=min(seen), opt=[usual[axis].canvas], max=max(seen))
        return recipe, list(_RESIZED), ranges
    if tuple(declared) == SIDES and not (recipe.letterbox or recipe.crop or len(recipe.resize or ()) == 2):
        if recipe.resize:
            raise ConfigError("data.preprocess.resize: a short side leaves the long one open; add `max_size` or `crop`")
        return recipe, declared, dict(zip(SIDES, (height, width)))
    for side in (side for side in declared if isinstance(side, str) and side not in dims):
        raise ConfigError(f"dims: the model's size '{side}' needs a range, or a number in its place")
    recipe = framing.settled(recipe, *(dims[side].opt[0] if isinstance(side, str) else side for side in declared))
    return recipe, list(recipe.letterbox or recipe.crop or ()), {}
