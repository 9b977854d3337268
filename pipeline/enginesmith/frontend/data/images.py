"""Folders of photographs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from enginesmith.config.schema import Preprocess
from enginesmith.core.errors import ConfigError, EnginesmithError, brief
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}


def find(folder: Path) -> list[Path]:
    """The images in a folder and below it. Other files, hidden ones and archivers' leftovers are passed over."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    linked = (path for link in folder.glob("*") if link.is_symlink() and link.is_dir() for path in find(link))
    visible = (
        p
        for p in {*paths, *linked}
        if not any(part.startswith((".", "__MACOSX")) for part in p.relative_to(folder).parts)
    )
    return sorted(visible)


def read(path: Path) -> Image.Image:
    """The photograph upright, in RGB."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise EnginesmithError(f"{path} is not a readable image ({brief(error, 80)}); replace or remove it") from error


def convert(recipe: Preprocess, images: list[Any], signature: Signature) -> Arrays:
    spec = next((spec for spec in signature.inputs if len(spec.shape) >= 3), None)
    if spec is None:
        raise ConfigError("data.preprocess: no input has the shape of an image; give data.preprocess.factory")
    sides = spec.shape[-2:] if recipe.layout == "nchw" else spec.shape[-3:-1]
    height, width = (side if isinstance(side, int) else signature.dims[side].opt[0] for side in sides)
    arrays = []
    for image in images:
        image = _sized(image.convert("RGB" if recipe.channels in ("rgb", "bgr") else "L"), recipe, height, width)
        pixels = np.atleast_3d(np.asarray(image, np.float32))[..., :: -1 if recipe.channels == "bgr" else 1]
        if "float" in spec.dtype:
            pixels = (pixels * np.float32(recipe.scale) - np.array(recipe.mean, np.float32)) / np.array(
                recipe.std, np.float32
            )
        arrays.append(pixels.transpose(2, 0, 1) if recipe.layout == "nchw" else pixels)
    return {spec.name: np.stack(arrays)}


def _sized(image: Image.Image, recipe: Preprocess, height: int, width: int) -> Image.Image:
    """As torchvision's Resize and CenterCrop do it."""
    resize = recipe.resize or recipe.crop or [height, width]
    crop = recipe.crop or ([height, width] if len(resize) == 1 else resize)
    size = (resize[-1], resize[0])
    if len(resize) == 1:
        size = (resize[0] * image.width // min(image.size), resize[0] * image.height // min(image.size))
    image = image.resize(size, Image.Resampling[recipe.interpolation.upper()])
    left, top = round((image.width - crop[-1]) / 2), round((image.height - crop[0]) / 2)
    return image.crop((left, top, left + crop[-1], top + crop[0]))
