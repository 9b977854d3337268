"""A library's own preprocessing in the keys of `data.preprocess`, where those can say the same."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from enginesmith.config.steps import Preprocess
from enginesmith.frontend.wrap import framing, pixels

# Upright, wide, and wider than any limit on the long side allows.
_PROBES = ((157, 113), (120, 161), (64, 256))
_LEVELS = 2.5  # of 255: the processors round to 8 bits after each direction of a resize


def _valid(**keys: Any) -> Preprocess | None:
    try:
        return Preprocess.model_validate(keys)
    except ValueError:  # such as an interpolation that has no name here
        return None


def _floats(values: Any) -> list[float]:
    return [float(str(value)) for value in np.asarray(values, np.float32).ravel()]


def of_compose(transform: Any, channels: int = 3) -> Preprocess | None:
    """For torchvision's usual chain: Resize, CenterCrop, ToTensor and Normalize."""
    steps: Any = getattr(transform, "transforms", ())
    kinds = [type(step).__name__.removeprefix("Maybe") for step in steps]
    if kinds != ["Resize", "CenterCrop", "ToTensor", "Normalize"] or steps[0].max_size or channels not in (1, 3):
        return None
    resize, crop, _, normalize = steps
    return _valid(
        resize=resize.size,
        crop=crop.size,
        interpolation=resize.interpolation.value,
        channels="rgb" if channels == 3 else "grey",
        mean=_floats(normalize.mean),
        std=_floats(normalize.std),
    )


def of_preset(preset: Any, **sizing: Any) -> Preprocess | None:
    """For the transform that comes with torchvision's weights."""
    return _valid(**sizing, interpolation=preset.interpolation.value, mean=preset.mean, std=preset.std)


def _colours(processor: Any) -> dict[str, Any]:
    keys = {"scale": processor.rescale_factor if getattr(processor, "do_rescale", False) else 1}
    if getattr(processor, "do_normalize", False):
        keys |= {"mean": _floats(processor.image_mean), "std": _floats(processor.image_std)}
    if getattr(processor, "do_flip_channel_order", False):
        keys["channels"] = "bgr"
    if (resample := getattr(processor, "resample", None)) in list(Image.Resampling):
        keys["interpolation"] = Image.Resampling(resample).name
    return keys


def of_processor(processor: Any) -> Preprocess | None:
    """For an image processor of transformers. Each class reads its settings in its own way, so it is tried out.

    One that crops after resizing the short side has none: it rounds the crop's corner down, and we to the nearest.
    """
    size, crop = (dict(getattr(processor, key, None) or {}) for key in ("size", "crop_size"))
    if size.get("height"):
        sizing = {"resize": [size["height"], size.get("width")]}
        if getattr(processor, "do_center_crop", False):
            sizing["crop"] = [crop.get("height"), crop.get("width")]
    elif short := size.get("shortest_edge"):
        long = size.get("longest_edge")
        sizing = {"resize": short, "max_size": long} if long else {"resize": [short, short]}
    else:
        return None
    recipe, rng = _valid(**sizing, **_colours(processor)), np.random.default_rng(0)
    probes = (rng.integers(0, 256, (*sides, 3), dtype=np.uint8) for sides in _PROBES)
    return recipe if recipe and all(_agrees(recipe, processor, frame) for frame in probes) else None


def near_processor(processor: Any, sides: list[int], whole: bool) -> Preprocess | None:
    """Its colours at one fixed size, which a photograph is fitted into `whole`, or else stretched to."""
    if not (recipe := _valid(resize=sides, **_colours(processor))):
        return None
    if not _agrees(recipe, processor, np.full((*sides, 3), (30, 120, 220), np.uint8), corner=1):
        return None
    return recipe.model_copy(update={"resize": None, "letterbox": sides}) if whole else recipe


def _agrees(recipe: Preprocess, processor: Any, frame: Any, corner: int | None = None) -> bool:
    try:
        theirs = processor(Image.fromarray(frame), return_tensors="np")["pixel_values"][..., :corner, :corner]
    except Exception:  # it does not take every photograph, as a recipe would
        return False
    ours = pixels.prepared(frame[None], framing.settled(recipe, 0, 0), "float32")[..., :corner, :corner]
    return ours.shape == theirs.shape and np.abs(ours - theirs).max() <= _LEVELS * recipe.scale / min(recipe.std)
