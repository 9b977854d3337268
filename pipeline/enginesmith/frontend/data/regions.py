"""Labels that have a place in a photograph: boxes from COCO JSON or YOLO text files, and masks."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np
from PIL import Image
from pydantic import BaseModel, FiniteFloat, ValidationError

from enginesmith.core.errors import ConfigError, listing
from enginesmith.frontend.data import classes, images, labels
from enginesmith.frontend.data.classes import Marking, Names
from enginesmith.frontend.data.labels import Warn
from enginesmith.frontend.wrap.framing import Span

T = TypeVar("T")

IGNORED = -1
_MASKS = (".png", ".bmp", ".tif", ".tiff", ".gif", ".pgm")
_MASK_ENDING = re.compile(r"[_.-](mask|label|seg|gt)s?$", re.IGNORECASE)
_YOLO_LINE = "a line is `class x y width height`, or a class and a polygon's points, in fractions of the photograph"


@dataclass(frozen=True)
class Boxes:
    rows: np.ndarray
    """x1, y1, x2, y2 in the upright photograph's pixels, the class, and 1 for a crowd."""

    def placed(self, down: Span, across: Span) -> np.ndarray:
        rows, seen = self.rows.copy(), np.ones(len(self.rows), bool)
        for first, span in enumerate((across, down)):
            ends = rows[:, first:4:2]
            ends[:] = ends * (span.resized / span.original) + span.offset
            if span.resized > span.canvas:
                seen &= (ends[:, 1] > 0) & (ends[:, 0] < span.canvas)
                ends[:] = ends.clip(0, span.canvas)
        return rows[seen]


@dataclass(frozen=True)
class Mask:
    """Read only when it is placed, so that a set's masks are never all in memory."""

    path: Path
    turn: int
    table: np.ndarray
    """The model's class for each value, or IGNORED."""

    def placed(self, down: Span, across: Span) -> np.ndarray:
        values = Image.fromarray(self.table[images.turned(_values(self.path), self.turn)].astype(np.int32))
        canvas = Image.new("I", (across.canvas, down.canvas), IGNORED)
        resized = values.resize((across.resized, down.resized), Image.Resampling.NEAREST)
        canvas.paste(resized, (across.offset, down.offset))
        return np.asarray(canvas).astype(np.int16)


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = None


class _Category(BaseModel):
    id: int
    name: str = ""


class _Coco(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


def are_placed(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".json"


@dataclass(frozen=True)
class Reader:
    path: Path
    folder: Path
    photographs: list[Path]
    most: int | None
    marking: Marking
    count: int | None
    """Of the model's classes."""
    warn: Warn

    def read(self) -> Mapping[Path, Boxes | Mask]:
        """The photographs to evaluate, with their labels."""
        metric = self.marking.metric
        if not self.path.is_dir():
            if metric == "miou":
                raise ConfigError(f"{self.path}: miou needs a folder of masks, one for each photograph")
            return self._coco()
        texts = self._files(".txt")
        if metric == "miou" or (metric is None and not self._matched(texts)):
            return self._masks()
        return self._yolo(texts)

    def _files(self, *suffixes: str) -> list[tuple[str, Path]]:
        files = {path.relative_to(self.path): path for path in images.find(self.path, suffixes)}
        return [(name.with_suffix("").as_posix(), path) for name, path in files.items()]

    def _matched(self, named: Iterable[tuple[str, T]]) -> dict[Path, T]:
        """Each photograph's entry. A name may have other folders before it, and another extension or none."""
        match = labels.matcher([path.relative_to(self.folder).as_posix() for path in self.photographs], True)
        found = collections.defaultdict(list)
        for name, entry in named:
            stem = name.rpartition(".")[0] if labels.is_image(name) else _MASK_ENDING.sub("", name)
            meant = [self.photographs[index] for index in match(name) or match(stem)]
            if len(meant) > 1:
                raise ConfigError(f"{self.path}: '{name}' could be {listing(meant)}; give its whole path")
            for photograph in meant:
                found[photograph].append((name, entry))
        for photograph, entries in found.items():
            home = [one for one in entries if _parent(one[0]) == photograph.parent.name]
            if len(entries) > 1 and len(home) != 1:
                raise ConfigError(f"{self.path} labels {photograph} as {listing(one[0] for one in entries)}; keep one")
            found[photograph] = home or entries
        return {path: found[path][0][1] for path in self.photographs if path in found}

    def _required(self, named: list[tuple[str, T]], what: str, otherwise: str) -> dict[Path, T]:
        if not (found := self._matched(named)):
            held = f"it has {listing((name for name, _ in named), 2)}" if named else f"it has no {what} at all"
            raise ConfigError(
                f"{self.path} has no {what} for any photograph in {self.folder}, such as {self.photographs[0].name} "
                f"({held}); give the labels of these photographs"
            )
        if absent := [path.name for path in self.photographs if path not in found]:
            self.warn(f"{self.path} has no {what} for {listing(absent, 2)}, which are {otherwise}")
        return found

    def _coco(self) -> dict[Path, Boxes]:
        try:
            coco = _Coco.model_validate_json(labels.read_text(self.path))
        except ValidationError as error:
            first = error.errors()[0]
            raise ConfigError(
                f"{self.path}: {'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}. COCO JSON for boxes "
                "has `images`, `categories`, and `annotations` with a `bbox` each"
            ) from None
        if len({str(image.id) for image in coco.images}) < len(coco.images):
            raise ConfigError(f"{self.path}: several `images` have the same id; give each its own")
        rows = collections.defaultdict(list)
        for index, one in enumerate(coco.annotations):
            x, y, width, height = one.bbox
            if min(width, height) < 0:
                raise ConfigError(f"{self.path}: annotations.{index}.bbox has a negative width or height")
            rows[str(one.image_id)].append((x, y, x + width, y + height, one.category_id, bool(one.iscrowd)))
        listed = self._required([(image.file_name, image) for image in coco.images], "entry", "left out")
        by_id = sorted(listed, key=lambda path: f"{listed[path].id:>24}")  # COCO's order for boxes of equal scores
        found = {path: np.array(rows[str(listed[path].id)], float).reshape(-1, 6) for path in spread(by_id, self.most)}
        if 0 < max(boxes[:, :4].max(initial=0) for boxes in found.values()) <= 2:
            raise ConfigError(f"{self.path}: its boxes are in fractions; a COCO bbox is x, y, width, height in pixels")
        for path, boxes in found.items():
            self._upright(boxes[:, :4].reshape(-1, 2, 2), listed[path], path)
        declared = {category.id: category.name for category in coco.categories}
        return self._boxes(found, declared, "a COCO bbox is the top left corner's x and y, then width and height")

    def _upright(self, corners: np.ndarray, entry: _Image, photograph: Path) -> None:
        """In place. The size in the file shows whether the labelling tool heeded EXIF, and saw a larger copy."""
        (height, width), turn = images.measure(photograph)
        seen = (entry.width or width, entry.height or height)
        if _alike(seen, (width, height)):
            corners *= np.divide((width, height), seen)
        elif turn >= 5 and _alike(seen, (height, width)):
            corners[:] = np.sort(images.turned_points(corners / seen, turn), 1) * (width, height)
        else:
            raise ConfigError(
                f"{self.path} says that {entry.file_name} is {seen[0]:g} x {seen[1]:g}, and {photograph} is "
                f"{width} x {height}; give the photographs that were labelled"
            )

    def _yolo(self, texts: list[tuple[str, Path]]) -> dict[Path, Boxes]:
        files, found = self._required(texts, "YOLO text file", "taken to show no objects"), {}
        for path in spread(self.photographs, self.most):
            lines = labels.read_text(files[path]).split("\n") if path in files else []
            numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")]
            (height, width), _ = images.measure(path)
            rows = [_yolo_row(line, f"{files[path]}:{number}") for number, line in numbered]
            found[path] = np.array(rows, float).reshape(-1, 6) * (width, height, width, height, 1, 1)
        return self._boxes(found, self.marking.label_names, "in YOLO's files, x and y are the box's centre")

    def _boxes(self, found: dict[Path, np.ndarray], declared: Names, form: str) -> dict[Path, Boxes]:
        every = np.concatenate(list(found.values()))
        if every[:, 5].all():
            raise ConfigError(f"{self.path} has no box for any of the {len(found)} photographs, so nothing is measured")
        sides = np.concatenate([np.tile(images.measure(p)[0][::-1], (len(rows), 2)) for p, rows in found.items()])
        outside = int((np.abs(every[:, :4] / sides - 0.5) > 0.55).any(1).sum())
        if outside > max(len(every) / 4, 2):
            raise ConfigError(f"{self.path}: {outside} of {len(every)} boxes reach far outside the photograph; {form}")
        used, names = set(every[:, 4].astype(int).tolist()), self.marking.names
        numbering = classes.numbering(self.path, used, declared, names, self.count, self.warn)
        classes.check_objects(self.path, {numbering[number] for number in used & numbering.keys()}, names)
        for rows in found.values():
            rows[:, 4] = [numbering.get(int(number), IGNORED) for number in rows[:, 4]]
        return {path: Boxes(rows[rows[:, 4] != IGNORED]) for path, rows in found.items()}

    def _masks(self) -> dict[Path, Mask]:
        photographs = set(self.photographs)
        named = [(name, path) for name, path in self._files(*_MASKS) if path not in photographs]
        files, turns, used = self._required(named, "PNG mask", "left out"), {}, set[int]()
        for path in spread(files, self.most):
            values, (size, turn) = _values(files[path]), images.measure(path)
            if values.shape != size and (turn < 5 or values.shape != size[::-1]):
                raise ConfigError(
                    f"{files[path]} is {values.shape[1]} x {values.shape[0]}, and {path} is {size[1]} x {size[0]}; "
                    "a mask has its photograph's size"
                )
            turns[path] = 1 if values.shape == size else turn
            used |= set(np.flatnonzero(np.bincount(values.ravel())).tolist())
        table, count = np.full(max(used) + 1, IGNORED, np.int16), self.count or len(self.marking.names)
        if count == 2 and used == {0, 255}:
            self.warn(f"{self.path}: the masks are black and white, so 255 is taken for class 1, and not ignored")
            numbering = {0: 0, 255: 1}
        else:
            void = {2**16 - 1} if count > 255 else {255, 2**16 - 1}
            if not used - void:
                raise ConfigError(f"{self.path}: every pixel is {max(used)}, which means 'ignore'")
            declared = {number: name for number, name in self.marking.label_names.items() if number not in void}
            numbering = classes.numbering(self.path, used - void, declared, self.marking.names, self.count, self.warn)
        for number in used & numbering.keys():
            table[number] = numbering[number]
        return {path: Mask(files[path], turn, table) for path, turn in turns.items()}


def spread(items: Iterable[T], limit: int | None) -> list[T]:
    """At most `limit` of them, from first to last, since files are often sorted by class."""
    listed = list(items)
    keep = np.unique(np.linspace(0, len(listed) - 1, min(limit or len(listed), len(listed))).round())
    return [listed[int(index)] for index in keep]


def _parent(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).parent.name


def _alike(one: tuple[float, float], other: tuple[float, float]) -> bool:
    """Whether two sizes have the same proportions, but for rounding."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)


def _yolo_row(line: str, where: str) -> list[float]:
    cells = line.replace(";", " ").split()
    cells = [cell.strip(",").replace(",", ".") for cell in cells] if len(cells) > 1 else cells[0].split(",")
    try:
        number, *values = map(float, filter(None, cells))
    except ValueError:
        raise ConfigError(f"{where}: '{line.strip()[:40]}' is not all numbers; {_YOLO_LINE}") from None
    if len(values) < 4 or len(values) % 2:
        raise ConfigError(f"{where}: it has {len(values) + 1} numbers; {_YOLO_LINE}")
    if not number.is_integer() or not 0 <= number < 2**31:
        raise ConfigError(f"{where}: {number:g} is no class number; {_YOLO_LINE}")
    if wild := [value for value in values if not -0.5 <= value <= 1.5]:
        raise ConfigError(f"{where}: {wild[0]:g} is no fraction from 0 to 1, and may be in pixels; {_YOLO_LINE}")
    points = np.reshape(values, (-1, 2))
    if len(points) == 2:
        if points[1].min() < 0:
            raise ConfigError(f"{where}: the box has a negative width or height; {_YOLO_LINE}")
        points = points[0] + np.outer((-0.5, 0.5), points[1])
    return [*points.min(0), *points.max(0), number, 0]


def _values(path: Path) -> np.ndarray:
    """A palette's indices, or grey levels."""
    with images.opened(path) as file:
        values = images.turned(np.asarray(file), images.turn_of(file))
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise ConfigError(f"{path} is in colour; save masks as grey or palette PNG, with a class number a pixel")
        values = values[..., 0]
    if values.dtype.kind == "f" or values.min() < 0 or values.max() >= 2**16:
        raise ConfigError(f"{path}: its values are not class numbers; save masks as grey or palette PNG")
    return values.astype(np.uint16)
