"""Labels, from a CSV file as people save it or from class folders, and lines of text."""

from __future__ import annotations

import collections
import csv
import functools
import io
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from enginesmith.core.errors import ConfigError, listing
from enginesmith.frontend.data.images import SUFFIXES

Label = int | str
Row = tuple[int, list[str]]
"""A line's number and its cells."""
Matcher = Callable[[str], list[int]]
Warn = Callable[[str], object]

# Headings, in lower case and with letters and digits alone.
_KEY = re.compile(r"(image|img|photo|picture|file)(file)?(name|path|id)?s?|fname|path|texts?|sentences?")
_VAGUE_KEY = re.compile(r"(sample)?(id|name)s?|key|stem")
_LABEL = re.compile(r"(true|gt)?(label|class|target|category)(s|es|id|idx|index)?|y|gt|(ground)?truth")
_LIKE_A_LABEL = re.compile(r"label|class|target|categor|truth|answer|^y$|^gt$")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if "\0" in text:
        raise ConfigError(f"{path}: this is not UTF-8 text; save the file as UTF-8")
    return text


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def _label(text: str) -> Label:
    """A whole number in any form that a spreadsheet gives it. 1,200 and 1.200 may be fractions, so they stay text."""
    number = "".join(text.split()).replace(",", ".")
    if re.fullmatch(r"\+?\d{1,15}(\.0{1,2}|(\.\d+)?[eE]\+?0?\d)?", number) and float(number).is_integer():
        return int(float(number))
    return text


def from_csv(path: Path, keys: list[str], are_files: bool = True, warn: Warn = print) -> list[Label]:
    """The label of each key: a text, or an image's path."""
    match = matcher(keys, are_files)
    header, rows = _table(path, match)
    if header:
        label_at = _label_column(path, header, rows)
        key_at = _key_column(path, header, rows, label_at, match)
    else:
        key_at, label_at = _unnamed_columns(path, rows, match, warn)
    found: dict[int, tuple[Label, int]] = {}
    for line, cells in rows:
        key, text = cells[key_at], cells[label_at]
        if not (matches := match(key)):
            continue  # a label of a larger set, or a note under the table
        if len(matches) > 1 and are_files:
            meant = listing(keys[index] for index in matches)
            raise ConfigError(f"{path}:{line}: '{key}' could be {meant}; give its whole path")
        if header and any(isinstance(_label(cell), int) for cell in cells[len(header) :]):
            raise ConfigError(
                f"{path}:{line}: the label is unclear, as the row is longer than the header; name each column"
            )
        if not text:
            raise ConfigError(f"{path}:{line}: '{key}' has no label")
        for index in matches:
            if found.setdefault(index, (_label(text), line))[0] != _label(text):
                raise ConfigError(f"{path}:{line}: '{key}' has another label on line {found[index][1]}; keep one")
    if absent := [key for index, key in enumerate(keys) if index not in found]:
        raise ConfigError(
            f"{path} has no label for {listing(absent, 3)}; add rows for them, or remove them from the set"
        )
    return [found[index][0] for index in range(len(keys))]


def matcher(keys: list[str], are_files: bool) -> Matcher:
    """The keys that a cell may mean. It can give a path in part, in another case or without the extension."""

    def parts(name: str) -> tuple[str, ...]:
        name = unicodedata.normalize("NFKC", name)  # macOS stores an accent apart from its letter
        return (PurePosixPath(name.replace("\\", "/").lower()).parts or ("",)) if are_files else (name,)

    names, stems = collections.defaultdict(list), collections.defaultdict(list)
    for index, (*folders, name) in enumerate(map(parts, keys)):
        names[name].append((index, folders))
        if are_files:
            stems[PurePosixPath(name).stem].append((index, folders))

    @functools.cache
    def match(cell: str) -> list[int]:
        *given, name = parts(cell)
        matches = [
            index
            for index, own in names.get(name) or stems.get(name, [])
            if all(a == b for a, b in zip(own[::-1], given[::-1]))
            and not (cell.startswith("#") and len(given) > len(own))  # a row that is commented out
        ]
        return [index for index in matches if keys[index] == cell] or matches

    return match


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def is_image(cell: str) -> bool:
    return PurePosixPath(cell.lower()).suffix in SUFFIXES


def _table(path: Path, match: Matcher) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows below it, all of one length."""
    text, readings = read_text(path), []
    for separator in ",;\t| ":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(row)]
        except csv.Error as error:
            raise ConfigError(f"{path}:{reader.line_num}: {error}; is this a CSV file?") from None
        samples = [at for at, (_, cells) in enumerate(rows) if len(cells) > 1 and any(map(match, cells))]
        start = _header_row(rows, samples[0] if samples else len(rows))
        readings.append(((len(samples), start is not None), start, rows))
    _, start, rows = max(readings, key=lambda reading: reading[0])
    header, width = [] if start is None else rows[start][1], max((len(cells) for _, cells in rows), default=0)
    if header[:1] == ["#"] and all(len(cells) < len(header) for _, cells in rows if cells[0] != "#"):
        header = header[1:]  # as numpy.savetxt writes it
    below = rows if start is None else rows[start + 1 :]
    return header, [(line, cells + [""] * (width - len(cells))) for line, cells in below if cells != header]


def _header_row(rows: list[Row], first_sample: int) -> int | None:
    """The first row that names both columns, or else the last one above the samples that names the labels."""
    found = None
    for at, (_, cells) in enumerate(rows):
        names = [_heading(cell) for cell in cells]
        if len(names) > 1 and any(map(_LABEL.fullmatch, names)):
            if any(map(_KEY.fullmatch, names)):
                return at
            found = at if at < first_sample else found
    return found


def _label_column(path: Path, header: list[str], rows: list[Row]) -> int:
    names = [_heading(cell) for cell in header]
    columns = [at for at, name in enumerate(names) if name in ("label", "labels")]
    columns = columns or [at for at, name in enumerate(names) if _LIKE_A_LABEL.search(name)]
    values = {at: tuple(_label(cells[at]) for _, cells in rows) for at in columns}
    columns = [at for at in columns if any(isinstance(value, int) for value in values[at])] or columns
    if len({values[at] for at in columns}) > 1 or not any(_LABEL.fullmatch(names[at]) for at in columns):
        raise ConfigError(
            f"{path}: the labels could be in {listing(header[at] for at in columns)}; name the right column, and no "
            "other, 'label'"
        )
    return columns[0]


def _key_column(path: Path, header: list[str], rows: list[Row], label_at: int, match: Matcher) -> int:
    """A row number can pass for a file's name without its extension, so headings count before contents."""
    others = [at for at in range(len(header)) if at != label_at]
    meant = {at: [match(cells[at]) for _, cells in rows] for at in others}
    worded = [at for at in others if any(match(cells[at]) and not cells[at].isdecimal() for _, cells in rows)]
    named, vague = ([at for at in others if kind.fullmatch(_heading(header[at]))] for kind in (_KEY, _VAGUE_KEY))
    columns = [at for at in named if at in worded] or worded or named or vague or others
    columns = [at for at in columns if any(meant[at])] or columns[:1]
    if any(meant[at] != meant[columns[0]] for at in columns) or not (worded or named or vague or len(others) == 1):
        raise ConfigError(
            f"{path}: it is unclear which of {listing(header[at] for at in others)} says what each label belongs to; "
            "name the right column, and no other, 'file' or 'text'"
        )
    return columns[0]


def _unnamed_columns(path: Path, rows: list[Row], match: Matcher, warn: Warn) -> tuple[int, int]:
    samples = [at for at, (_, cells) in enumerate(rows) if match(cells[0]) or is_image(cells[0])]
    filled = {column for at in samples for column, cell in enumerate(rows[at][1]) if cell}
    if len(filled) != 2:
        raise ConfigError(
            f"{path}: found no header row that says which column holds the labels; name the columns in the first "
            "line, two of them file and label"
        )
    label_at = max(filled)
    heading = rows[samples[0] - 1][1][label_at] if samples[0] else ""
    if heading and isinstance(_label(heading), str):
        warn(f"{path}: the column '{heading}' is taken for the labels; if that is right, name it 'label'")
    return 0, label_at


def from_folders(names: list[str], warn: Warn = print) -> tuple[list[Label], int | None] | None:
    """Labels by each image's first folder: its number, or else its place in sorted order and their count."""
    paths = [PurePosixPath(name).parts for name in names]
    folders = [parts[0] for parts in paths if len(parts) > 1]
    order = {folder: index for index, folder in enumerate(sorted(set(folders)))}
    inner = collections.Counter(name for _, name in {parts[:2] for parts in paths if len(parts) > 2})
    if len(order) < 2:
        if len(inner) > 1:
            warn(f"the folders in {folders[0]}/ give no labels; if they are classes, point `images` at that folder")
        return None
    if strays := [name for name in names if "/" not in name]:
        warn(f"the folders give no labels, because {listing(strays, 3)} is in none of them; move or remove it")
        return None
    if sum(count > 1 for count in inner.values()) > 1:
        warn(
            f"the labels come from the folders {listing(order)}; if the classes are {listing(sorted(inner))} below "
            "them, point `images` at one folder, or give `labels`"
        )
    if all(folder.isdecimal() for folder in order):
        return [int(folder) for folder in folders], None
    if any(folder.isdecimal() for folder in order):
        warn(f"only some of the folders {listing(order)} are class numbers, so their sorted order gives the labels")
    return [order[folder] for folder in folders], len(order)
