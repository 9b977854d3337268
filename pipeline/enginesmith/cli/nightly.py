"""`enginesmith nightly` and `enginesmith history`"""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path

from enginesmith.cli import console
from enginesmith.core.errors import ConfigError, listing
from enginesmith.nightly import summaries
from enginesmith.nightly.history import History, Result, differences
from enginesmith.nightly.night import read_plan, run_night
from enginesmith.report import tables


def nightly(plan: Path, force: bool, accept: bool, verbose: bool) -> int:
    results, folder = run_night(plan, console.LiveProgress(verbose), force, accept)
    console.table(summaries.COLUMNS, map(summaries.cells, results))
    failed = [result for result in results if result.outcome == "failed"]
    for result in failed:
        console.say(f"{result.config} {result.target}: {result.reason}", "red")
    console.say(f"{'failed' if failed else 'passed'}. Summaries: {folder}", "bold")
    return int(bool(failed))


def history(where: Path, config: str | None, compare: tuple[int, int] | None, csv: Path | None) -> None:
    with contextlib.closing(History(read_plan(where).store if where.is_file() else where)) as record:
        results, dates = record.results(config=config), record.dates()
    for night in set(compare or ()) - dates.keys():
        raise ConfigError(f"--compare: there is no night {night}; the last is {max(dates, default=0)}")
    if compare:
        results = sorted(
            (r for r in results if r.night in compare), key=lambda r: (r.config, r.target, compare.index(r.night))
        )
    console.table(("date", *summaries.COLUMNS), ([dates[r.night][:10], *summaries.cells(r)] for r in results))
    for old, new in itertools.pairwise(results) if compare else ():
        if (old.config, old.target) == (new.config, new.target):
            changed = differences(old, new) + (["the hardware"] if old.hardware != new.hardware else [])
            console.say(f"{new.config} {new.target}: changed: {listing(changed, 12) or 'nothing'}")
    if csv:
        columns = [name for name in Result.model_fields if name != "makings"]
        rows = ([dates[r.night], r.makings.get("commit"), *(getattr(r, name) for name in columns)] for r in results)
        tables.write_csv(csv, ["date", "commit", *columns], rows)
