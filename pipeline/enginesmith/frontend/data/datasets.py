"""Calibration and evaluation sets of every kind, as one stream of samples."""

from __future__ import annotations

import functools
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.config.schema import DataSet, Preprocess
from enginesmith.core import usercode
from enginesmith.core.errors import ConfigError, EnginesmithError, brief, listing
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, joined
from enginesmith.frontend.data import images, labels, regions
from enginesmith.frontend.data.classes import Marking
from enginesmith.frontend.data.labels import Warn
from enginesmith.frontend.sources.base import Preprocessor
from enginesmith.measure.metrics import TALLIES

MOST_FROM_A_FACTORY = 100_000  # so that an endless generator ends
_PLACED = "COCO JSON or a folder of YOLO text files for boxes, or a folder of masks"
_LABELLING = "An npz file holds labels in an array named `labels`, and a factory yields (inputs, labels) pairs"


@dataclass
class Item:
    """One sample before preprocessing: an image's path, a text, or arrays."""

    content: Any
    origin: str
    label: Any = None
    classes: int | None = None
    """Where the label is a folder's place in sorted order: the number of folders."""
    unread: Sequence[str] = ()
    """What came with the inputs and might be labels."""


def preprocessor(recipe: Preprocess | None, own: Preprocessor | None) -> Preprocessor | None:
    if recipe is None:
        return own
    if recipe.factory is None:
        described = recipe.model_dump(exclude_none=True)
        return Preprocessor("images", functools.partial(images.convert, recipe), described, recipe)
    function = usercode.resolve(recipe.factory)

    def convert(contents: list[Any], signature: Signature) -> Arrays:
        return joined([_with_batch_axis(_named(function(content), signature), signature) for content in contents])

    return Preprocessor("either", convert, {"factory": recipe.factory})


def items(
    dataset: DataSet, signature: Signature, warn: Warn = print, labelled: bool = True, marking: Marking | None = None
) -> Iterator[Item]:
    """Without `labelled`, labels are not read, so that faults in them do not matter."""
    if dataset.images or dataset.texts:
        listed = _listed(dataset, signature, warn, (marking or Marking()) if labelled else None)
        return iter(regions.spread(listed, dataset.limit))
    if dataset.labels and labelled:
        warn(f"{dataset.labels} is not read: a labels file goes with images or texts. {_LABELLING}")
    if dataset.npz:
        return itertools.islice(_from_npz(dataset.npz, signature, labelled), dataset.limit)
    return itertools.islice(_from_factory(str(dataset.factory), signature, labelled), dataset.limit)


def advice(item: Item, metric: str | None) -> str:
    """How this sample could have had a label."""
    if metric in TALLIES and isinstance(item.content, Path):
        return f"Give {_PLACED} as `labels`"
    if not isinstance(item.content, dict):
        return "Give a `labels` file" + (", or a folder for each class" if isinstance(item.content, Path) else "")
    return (f"Nothing reads {listing(item.unread)} of {item.origin}. " if item.unread else "") + _LABELLING


def _listed(dataset: DataSet, signature: Signature, warn: Warn, marking: Marking | None) -> list[Item]:
    contents: list[Any]
    if dataset.images:
        contents = images.find(dataset.images)
        keys = [path.relative_to(dataset.images).as_posix() for path in contents]
    else:
        contents = keys = labels.read_lines(Path(str(dataset.texts)))
    if not contents:
        raise ConfigError(f"{dataset.images or dataset.texts} holds no {'images' if dataset.images else 'text'}")
    found: tuple[Any, int | None] | None = None
    if marking and dataset.labels and regions.are_placed(dataset.labels):
        if not dataset.images or marking.metric == "top1":
            raise ConfigError(
                f"{dataset.labels}: JSON and folders hold the boxes or masks of photographs, for detections or "
                "segments in wrap.after. For classes, give a CSV file with the columns file and label"
            )
        known = dataset.limit, marking, signature.steps.classes, warn
        placed = regions.Reader(dataset.labels, dataset.images, list(map(Path, contents)), *known).read()
        return [Item(path, str(path), label) for path, label in placed.items()]
    if marking and dataset.labels:
        if marking.metric in TALLIES:
            raise ConfigError(f"{dataset.labels} gives no labels for {marking.metric}; give {_PLACED}")
        found = labels.from_csv(dataset.labels, keys, bool(dataset.images), warn), None
    elif marking and dataset.images and (marking.metric is None or _classifies(marking, signature)):
        found = labels.from_folders(keys, lambda text: warn(f"{dataset.images}: {text}"))
    marks, classes = found or (itertools.repeat(None), None)
    origins = map(str, contents) if dataset.images else (f"{dataset.texts}: '{text[:30]}'" for text in keys)
    return [Item(*fields, classes) for fields in zip(contents, origins, marks)]


def _classifies(marking: Marking, signature: Signature) -> bool:
    return marking.metric == "top1" and signature.steps.after != "embedding"


def _from_npz(path: Path, signature: Signature, labelled: bool) -> Iterator[Item]:
    files = [path]
    if path.is_dir():
        files = sorted(p for p in path.iterdir() if p.suffix.lower() == ".npz" and not images.is_hidden(Path(p.name)))
    for file in files:
        try:
            with zipfile.ZipFile(file) as archive:
                names = [name.removesuffix(".npy") for name in archive.namelist()]
                marks = _label_keys(names, signature)
                keys = _named({name: name for name in names if name not in marks}, signature, convert=str)
                unread = [name for name in names if name not in (*keys.values(), *marks)]
                columns = [_npy_rows(archive, str(keys[one.name]), one.shape) for one in signature.inputs[: len(keys)]]
                answers = None
                if marks and labelled:
                    if len(marks) > 1:
                        raise ConfigError(f"{file}: the labels could be {listing(marks)}; keep one")
                    answers = np.atleast_1d(np.load(archive.open(f"{marks[0]}.npy")))
                    if len(answers) != (total := _npy_count(archive, keys[signature.inputs[0].name], signature)):
                        raise ConfigError(f"{file} has {total} samples and {len(answers)} labels; give one for each")
                position = 0
                for arrays in zip(*columns, strict=True):
                    inputs = dict(zip(keys, arrays))
                    count = len(arrays[0]) if splits_by_row(signature) else 1
                    own = None if answers is None else answers[position : position + count]
                    yield from _split(inputs, own, str(file), signature, unread)
                    position += count
        except ConfigError:
            raise
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise ConfigError(f"{file}: {brief(error, 200)}; save one array for each input with numpy.savez") from error


def _label_keys(names: Iterable[Any], signature: Signature) -> list[str]:
    taken = {spec.name for spec in signature.inputs}
    return [name for name in names if str(name).lower() in ("labels", "label") and name not in taken]


def _npy_header(file: Any) -> Any:
    major, _ = np.lib.format.read_magic(file)
    return (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)


def _npy_count(archive: zipfile.ZipFile, name: str, signature: Signature) -> int:
    """How many samples the first input's array holds."""
    with archive.open(f"{name}.npy") as file:
        shape, rank, by_row = _npy_header(file)[0], len(signature.inputs[0].shape), splits_by_row(signature)
    if len(shape) > rank:
        return int(np.prod(shape[: 1 + by_row]))
    return int(shape[0]) if len(shape) == rank and (by_row or rank > 1) else 1


def _npy_rows(archive: zipfile.ZipFile, name: str, declared: list[int | str]) -> Iterator[np.ndarray]:
    """An array of samples, one at a time from the file, so that a large one is never whole in memory."""
    with archive.open(f"{name}.npy") as file:
        shape, fortran, dtype = _npy_header(file)
        stacked = len(shape) > len(declared)
        if dtype.hasobject:
            raise ValueError(f"'{name}' holds Python objects")
        if not stacked and (len(shape) < len(declared) or len(declared) < 2):
            yield np.load(archive.open(f"{name}.npy")).reshape([1] * (len(declared) - len(shape)) + list(shape))
            return
        whole = np.load(archive.open(f"{name}.npy")) if fortran else None
        for index in range(shape[0]):
            size = int(np.prod(shape[1:])) * dtype.itemsize
            row = whole[index] if whole is not None else np.frombuffer(file.read(size), dtype).reshape(shape[1:])
            yield row if stacked else row[None]


def _from_factory(reference: str, signature: Signature, labelled: bool) -> Iterator[Item]:
    try:
        for index, value in enumerate(usercode.resolve(reference)()):
            if index == MOST_FROM_A_FACTORY:
                raise ConfigError(f"{reference} gave over {MOST_FROM_A_FACTORY} batches; set the data set's `limit`")
            is_two = isinstance(value, tuple | list) and len(value) == 2
            paired = is_two and (len(signature.inputs) == 1 or isinstance(value[0], Mapping))
            given, answers = value if paired else (value, None)
            unread = []
            if isinstance(given, Mapping):
                marks = _label_keys(given, signature)
                if labelled and answers is None and len(marks) == 1 and np.ndim(given[marks[0]]) < 2:
                    answers = given[marks[0]]
                if len(given) > len(signature.inputs):
                    unread = [str(key) for key in given if all(key != spec.name for spec in signature.inputs)]
                given = {key: array for key, array in given.items() if key not in marks}
            elif isinstance(given, tuple | list) and len(given) > len(signature.inputs) > 1:
                unread = ["the last item"]
            answers = answers if labelled else None
            named = _named(given, signature)
            inputs = _with_batch_axis(named, signature)
            first = signature.inputs[0].name
            if answers is not None:
                one_sample = inputs[first].ndim > named[first].ndim
                answers = _array(answers)[None] if one_sample else np.atleast_1d(_array(answers))
            yield from _split(inputs, answers, reference, signature, unread)
    except EnginesmithError:
        raise
    except Exception as error:
        raise EnginesmithError(f"the data factory failed: {usercode.blamed(error)}") from error


def splits_by_row(signature: Signature) -> bool:
    """Whether every input leads with the axis that counts samples."""
    leading = {spec.shape[0] if spec.shape else None for spec in signature.inputs}
    fixed = len(leading) == 1 and all(len(spec.shape) > 1 for spec in signature.inputs)
    return leading == {signature.batch} if signature.batch else fixed


def _split(
    inputs: Arrays, answers: np.ndarray | None, origin: str, signature: Signature, unread: list[str]
) -> Iterable[Item]:
    if not splits_by_row(signature):
        return [Item(inputs, origin, answers, unread=unread)]
    count = len(next(iter(inputs.values())))
    if any(len(array) != count for array in (*inputs.values(), *([] if answers is None else [answers]))):
        raise ConfigError(f"{origin}: the inputs and labels do not have the same number of samples")
    rows = ({name: array[row : row + 1] for name, array in inputs.items()} for row in range(count))
    marks = itertools.repeat(None) if answers is None else answers
    return [Item(row, origin, label, unread=unread) for row, label in zip(rows, marks)]


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value)


def _named(given: Any, signature: Signature, convert: Any = _array) -> dict[str, Any]:
    names = [spec.name for spec in signature.inputs if not spec.noise]
    if not isinstance(given, Mapping):
        given = dict(zip(names, given if isinstance(given, tuple | list) and len(names) > 1 else [given]))
    elif len(given) == len(names) == 1:
        given = {names[0]: next(iter(given.values()))}
    if absent := [name for name in names if name not in given]:
        raise ConfigError(
            f"data: the samples have {listing(given) or 'nothing'}, and the model also takes {listing(absent)}"
        )
    return {name: convert(given[name]) for name in names}


def _with_batch_axis(inputs: Arrays, signature: Signature) -> Arrays:
    ranks = {spec.name: len(spec.shape) for spec in signature.inputs}
    return {name: array[None] if array.ndim < ranks[name] else array for name, array in inputs.items()}
