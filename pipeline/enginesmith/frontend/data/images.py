"""Folders of photographs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from enginesmith.config.schema import Preprocess
from enginesmith.config.steps import FRAME
from enginesmith.core import formulas
from enginesmith.core.errors import ConfigError, EnginesmithError, brief, listing
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.core.samples import Arrays, corner
from enginesmith.frontend.wrap import framing
from enginesmith.frontend.wrap.framing import Span
from enginesmith.frontend.wrap.pixels import resized

Size = tuple[int, int]  # height and width

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
_FULL = 2**16 - 1
_WHITES = (255, 2**10 - 1, 2**12 - 1, 2**14 - 1, _FULL, 2**31 - 1)
# By EXIF orientation: whether x and y are mirrored, once those from 5 on have been transposed.
_MIRRORED = {2: (1, 0), 3: (1, 1), 4: (0, 1), 6: (1, 0), 7: (1, 1), 8: (0, 1)}


def find(folder: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """The images in a folder and below it. Other files, hidden ones and archivers' leftovers are passed over."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    links = (link for link in folder.glob("*") if link.is_symlink() and link.is_dir())
    linked = (path for link in links for path in find(link, suffixes))
    return sorted(path for path in {*paths, *linked} if not is_hidden(path.relative_to(folder)))


def is_hidden(relative: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in relative.parts)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with Image.open(path) as file:
            yield file
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise EnginesmithError(f"{path} is not a readable image ({brief(error, 80)}); replace or remove it") from error


def white_level(paths: Iterable[Path], warn: Callable[[str], object]) -> int:
    """The one value that stands for white in all those images that have more than 8 bits, or 0 with none."""
    grey, colour, floats = {}, {}, True
    for path in paths:
        with opened(path) as file:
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
    with opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # convert() would clip these
            pixels = np.asarray(image, np.float64)
            pixels = pixels * 256 // (white + 1) if white > 255 else (pixels * 255 / white).round()
            image = Image.fromarray(pixels.astype(np.uint8))
        return image.convert("RGB")


def turn_of(file: Any) -> int:
    """The EXIF orientation that is still to be applied. Pillow turns a TIFF by itself."""
    turn = file.getexif().get(ExifTags.Base.Orientation)
    return int(turn) if turn in range(2, 9) and file.format != "TIFF" else 1


def measure(path: Path) -> tuple[Size, int]:
    """The upright photograph's size and its EXIF orientation, mostly without decoding it."""
    with opened(path) as file:
        turn = turn_of(file)
        return file.size if turn >= 5 else file.size[::-1], turn


def turned(pixels: np.ndarray, turn: int) -> np.ndarray:
    x, y = _MIRRORED.get(turn, (0, 0))
    return (pixels.swapaxes(0, 1) if turn >= 5 else pixels)[:: -1 if y else 1, :: -1 if x else 1]


def turned_points(points: np.ndarray, turn: int) -> np.ndarray:
    """Pairs of x and y, in fractions of the sides."""
    points = points[..., ::-1] if turn >= 5 else points
    return np.where(_MIRRORED.get(turn, (0, 0)), 1 - points, points)


def is_blank(image: Image.Image) -> bool:
    return bool(np.ptp(np.array(image.getextrema()), axis=-1).max() <= 4)


def takes_frames(signature: Signature, recipe: Preprocess | None) -> bool:
    """Whether photographs go in as they are, for `wrap.before: image` or for a function in its place."""
    first = signature.inputs[0]
    alike = (first.name, first.dtype, first.shape[3:]) == (FRAME, "uint8", [3])
    return signature.steps.frames or (alike and recipe is None)


def frame_size(size: Size, signature: Signature) -> Size:
    """The nearest that an engine which takes frames accepts, in the same proportions as far as `dims` allows."""
    allowed = [formulas.allowed(side, signature.dims) for side in signature.inputs[0].shape[1:3]]
    least, most = ([sizes[end] / side for sizes, side in zip(allowed, size)] for end in (0, -1))
    scale = min(max(1, *least), *most)
    height, width = (min(sizes, key=lambda one: abs(one - side * scale)) for sizes, side in zip(allowed, size))
    return height, width


def frame(image: Image.Image, signature: Signature) -> np.ndarray:
    return np.asarray(image.resize(frame_size(image.size[::-1], signature)[::-1], Image.Resampling.BILINEAR))


def _image_input(signature: Signature) -> TensorSpec:
    spec = next((spec for spec in signature.inputs if len(spec.shape) >= 3), None)
    if spec is None:
        raise ConfigError("data.preprocess: no input has the shape of an image; give data.preprocess.factory")
    return spec


def spans(recipe: Preprocess | None, size: Size, signature: Signature) -> tuple[Span, Span]:
    """Where a photograph of this size lies in the engine's input. One that takes frames needs no recipe."""
    if recipe is None or signature.steps.frames:
        down, across = (Span(side, fit, 0, fit) for side, fit in zip(size, frame_size(size, signature)))
        return down, across
    shape = _image_input(signature).at(corner(signature.dims, "opt"))
    return framing.spans(framing.settled(recipe, *(shape[-2:] if recipe.layout == "nchw" else shape[-3:-1])), *size)


def convert(recipe: Preprocess, images: list[Any], signature: Signature) -> Arrays:
    spec, arrays = _image_input(signature), []
    for image in images:
        image = framed(image.convert("RGB" if recipe.channels in ("rgb", "bgr") else "L"), recipe, signature)
        pixels = np.atleast_3d(np.asarray(image, np.float32))[..., :: -1 if recipe.channels == "bgr" else 1]
        if "float" in spec.dtype:
            scale, mean, std = (np.array(one, np.float32) for one in (recipe.scale, recipe.mean, recipe.std))
            pixels = ((pixels * scale - mean) / std).astype(np.float32)
        arrays.append(pixels.transpose(2, 0, 1) if recipe.layout == "nchw" else pixels)
    return {spec.name: np.stack(arrays)}


def framed(image: Image.Image, recipe: Preprocess, signature: Signature) -> Image.Image:
    """Resized, and then cropped or letterboxed."""
    down, across = spans(recipe, image.size[::-1], signature)
    if recipe.antialias:
        scaled = image.resize((across.resized, down.resized), Image.Resampling[recipe.interpolation.upper()])
    else:
        given = np.atleast_3d(np.asarray(image, np.float32))
        values = resized(given, down.resized, across.resized, recipe.interpolation, antialias=False)
        values = np.floor(values + 0.5).clip(0, 255).astype(np.uint8)
        scaled = Image.fromarray(values if image.mode == "RGB" else values[..., 0])
    fill = (recipe.fill if recipe.letterbox else 0,) * len(image.getbands())
    canvas = Image.new(image.mode, (across.canvas, down.canvas), fill)
    canvas.paste(scaled, (across.offset, down.offset))
    return canvas
