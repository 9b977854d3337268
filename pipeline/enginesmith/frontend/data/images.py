"""Folders of photographs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from enginesmith.config.schema import Preprocess
from enginesmith.core.errors import ConfigError, EnginesmithError, brief, listing
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, corner

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
_FULL = 2**16 - 1
_WHITES = (255, 2**10 - 1, 2**12 - 1, 2**14 - 1, _FULL, 2**31 - 1)


def find(folder: Path) -> list[Path]:
    """The images in a folder and below it. Other files, hidden ones and archivers' leftovers are passed over."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    linked = (path for link in folder.glob("*") if link.is_symlink() and link.is_dir() for path in find(link))
    return sorted(path for path in {*paths, *linked} if not is_hidden(path.relative_to(folder)))


def is_hidden(relative: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in relative.parts)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with Image.open(path) as file:
            yield file
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise EnginesmithError(f"{path} is not a readable image ({brief(error, 80)}); replace or remove it") from error


def white_level(paths: Iterable[Path], warn: Callable[[str], object]) -> int:
    """The one value that stands for white in all those images that have more than 8 bits, or 0 with none."""
    grey, colour, floats = {}, {}, True
    for path in paths:
        with _opened(path) as file:
            if file.mode.startswith(("I", "F")):
                pixels, floats = np.asarray(file), floats and file.mode == "F"
                grey[path] = float(pixels.max()) if pixels.min() >= 0 else np.inf
            elif any(re.search(r";16[BLN]", str(tile[3])) for tile in file.tile):
                colour[path] = int(np.asarray(file.convert("RGB")).max())
    advice = "save the images with 8 bits, or give the model's inputs as `npz`"
    peak = max(colour.values(), default=0)
    if dark := [path for path, top in colour.items() if top <= 1 or peak < 64]:
        warn(f"of 16-bit colour only the upper 8 bits are read, which leaves {listing(dark, 2)} nearly black; {advice}")
    if not grey:
        return 0
    brightest = max(grey, key=grey.__getitem__)
    top = grey[brightest]
    white = next((level for level in (1, *_WHITES)[not floats :] if top <= level), None)
    if white is None or (white > _FULL and top < white / 4):
        raise ConfigError(f"{brightest}: its values are negative, not finite or on no known scale; {advice}")
    dark = [path for path, own in grey.items() if 0 < own <= white / 15]
    if white not in (1, 255, _FULL, _WHITES[-1]) or top < white / 8:
        warn(f"the images with more than 8 bits reach {top:g}, so {white} is taken for white; if it is not, {advice}")
    elif 4 * len(dark) > len(grey) or any(grey[path] <= (white + 1) // 256 for path in dark):
        warn(f"{white} is taken for white, as in {brightest}, which leaves {listing(dark, 2)} nearly black; {advice}")
    return white


def read(path: Path, white: int = _FULL) -> Image.Image:
    """The photograph upright, in 8-bit RGB."""
    with _opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # convert() would clip these
            pixels = np.asarray(image, np.float64)
            pixels = pixels * 256 // (white + 1) if white > 255 else (pixels * 255 / white).round()
            image = Image.fromarray(pixels.astype(np.uint8))
        return image.convert("RGB")


def is_blank(image: Image.Image) -> bool:
    return bool(np.ptp(np.array(image.getextrema()), axis=-1).max() <= 4)


def convert(recipe: Preprocess, images: list[Any], signature: Signature) -> Arrays:
    spec = next((spec for spec in signature.inputs if len(spec.shape) >= 3), None)
    if spec is None:
        raise ConfigError("data.preprocess: no input has the shape of an image; give data.preprocess.factory")
    shape = spec.at(corner(signature.dims, "opt"))
    height, width = shape[-2:] if recipe.layout == "nchw" else shape[-3:-1]
    arrays = []
    for image in images:
        image = _sized(image.convert("RGB" if recipe.channels in ("rgb", "bgr") else "L"), recipe, height, width)
        pixels = np.atleast_3d(np.asarray(image, np.float32))[..., :: -1 if recipe.channels == "bgr" else 1]
        if "float" in spec.dtype:
            scale, mean, std = (np.array(one, np.float32) for one in (recipe.scale, recipe.mean, recipe.std))
            pixels = ((pixels * scale - mean) / std).astype(np.float32)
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
