"""Labels, from a CSV file as people save it or from class folders, and lines of text."""

from __future__ import annotations

import collections
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from enginesmith.core.errors import ConfigError, listing
from enginesmith.frontend.data.images import SUFFIXES

Label = int | str
_KEYS = {"file", "filename", "file_name", "path", "image", "text", "sentence"}
_LABELS = {"label", "class", "target", "class_id", "category"}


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


def _rows(path: Path) -> Iterator[tuple[int, str, str]]:
    """(line, key, label) below the header. Without a header, a row starts with an image's name."""
    text = read_text(path)
    for headed in (True, False):
        for separator in ",;\t| ":
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            try:
                rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
            except csv.Error as error:
                raise ConfigError(f"{path}:{reader.line_num}: {error}; is this a CSV file?") from None
            for start, (_, cells) in enumerate(rows):
                names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
                columns = [
                    next((at for at, name in enumerate(names) if name in known), None) for known in (_KEYS, _LABELS)
                ]
                if not headed:
                    columns = [0, 1] if len(cells) > 1 and PurePosixPath(names[0]).suffix in SUFFIXES else [None]
                if None not in columns:
                    for line, row in rows[start + headed :]:
                        key, label = (row[at] if at is not None and at < len(row) else "" for at in columns)
                        if (key or label) and not (headed and row == cells) and not key.startswith("#"):
                            yield line, key, label
                    return
    raise ConfigError(f"{path}: found no header row with the columns file and label; add the line file,label")


def _label(text: str) -> Label:
    """A whole number in any form that a spreadsheet gives it. 1,200 and 1.200 may be fractions, so they stay text."""
    number = "".join(text.split()).replace(",", ".")
    if re.fullmatch(r"\+?\d{1,15}(\.0{1,2}|(\.\d+)?[eE]\+?0?\d)?", number) and float(number).is_integer():
        return int(float(number))
    return text


def from_csv(path: Path, keys: list[str], are_files: bool = True) -> list[Label]:
    """The label of each key: a text, or an image's path, which a row may give in part or in another case."""

    def parts(name: str) -> tuple[str, ...]:
        name = unicodedata.normalize("NFKC", name)  # macOS stores an accent apart from its letter
        return PurePosixPath(name.replace("\\", "/").lower()).parts if are_files else (name,)

    by_name = collections.defaultdict(list)
    for index, key in enumerate(keys):
        by_name[parts(key)[-1]].append((index, parts(key)))
    found: dict[int, tuple[Label, int]] = {}
    for line, key, text in _rows(path):
        given = parts(key) or ("",)
        matches = [index for index, own in by_name.get(given[-1], []) if own[-len(given) :] == given[-len(own) :]]
        matches = [index for index in matches if keys[index] == key] or matches
        if not matches:
            continue  # a label of a larger set, or a note under the table
        if len(matches) > 1 and are_files:
            raise ConfigError(
                f"{path}:{line}: '{key}' could be {listing(keys[i] for i in matches)}; give its folder too"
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


def from_folders(names: list[str]) -> tuple[list[Label], int | None] | None:
    """Labels by each image's first folder: its number, or else its place in sorted order and their count."""
    folders = [PurePosixPath(name).parts[0] for name in names if "/" in name]
    if len(folders) < len(names) or len(set(folders)) < 2:
        return None
    if all(folder.isdecimal() for folder in folders):
        return [int(folder) for folder in folders], None
    order = {folder: index for index, folder in enumerate(sorted(set(folders)))}
    return [order[folder] for folder in folders], len(order)
