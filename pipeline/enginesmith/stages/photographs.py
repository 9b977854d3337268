"""The report's photographs: the reference's answer beside an engine's, where they differ most."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Example, Photograph, PreparedSet, Report
from enginesmith.frontend.data import images
from enginesmith.measure import readings
from enginesmith.measure.examples import unpacked
from enginesmith.report import drawing

_LONGEST = 520


def add(report: Report, worst: Mapping[str, Sequence[Example]], data: PreparedSet, scratch: Path) -> dict[str, Path]:
    """Draw each target's examples, and give the files by their names in the output folder."""
    files, ranked = dict[str, Path](), [(name, one) for name, examples in worst.items() for one in examples]
    for name, example in sorted(ranked, key=lambda pair: -pair[1].disagreement):
        origin = data.origins.get(example.digest)
        if origin is None or (example.kind in readings.PLACED and not origin.spans):
            continue
        try:
            photograph = images.read(Path(origin.path), data.white)
        except EnginesmithError:  # it has been moved since it was read
            continue
        sides = (unpacked(side) for side in (example.reference, example.engine))
        both = (readings.read(example.kind, side, report.classes, origin.spans) for side in sides)
        file = f"bundle/photographs/{len(files)}.jpg"
        files[file] = scratch / f"photograph-{report.name}-{len(files)}.jpg"
        drawing.side_by_side(*(drawing.drawn(photograph, one, _LONGEST) for one in both)).save(files[file], quality=80)
        shown = Photograph(target=name, name=Path(origin.path).name, file=file, disagreement=example.disagreement)
        report.photographs.append(shown)
    return files
