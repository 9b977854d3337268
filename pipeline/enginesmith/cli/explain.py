"""`enginesmith explain`"""

from __future__ import annotations

from pathlib import Path

from enginesmith.cli import console
from enginesmith.core import host
from enginesmith.core.errors import ConfigError, EnginesmithError, location, short_source, suggest
from enginesmith.jobs.run import started
from enginesmith.runtime.engine import host_reports, read_report, settings_of
from enginesmith.stages.bench import stored_bundle
from enginesmith.stages.graphs import Explain


def run(folder: Path, name: str | None, most: int) -> int:
    report = read_report(folder)
    records = {target.name: target for target in report.targets}
    for _, added in host_reports(folder, report):  # an engine that `bench` built or verified on this kind of host
        if added.host.get("cpu") == host.cpu():
            records |= {target.name: target for target in added.targets if target.status == "verified"}
    name = name or report.recommended or next(iter(records), "")
    if name not in records:
        raise ConfigError(f"--target {name}: {folder} has no such target; {suggest(name, records)}")
    if records[name].graph is None:
        raise EnginesmithError(
            f"{name} failed, so its files were not kept. To look inside one that missed its limit, deploy it to "
            "another --out with --set accuracy.max_error=1e9 --set accuracy.max_drop=1, and explain that"
        )
    settings_of(records[name])  # refuses a target of a later release
    bundle = stored_bundle(folder.absolute())
    bundle.accuracy.max_error = None  # the usual limits, whatever the deploy allowed its outputs
    with started(console.LiveProgress(), report.name) as work:
        found = work.do(Explain(folder.absolute(), records[name], bundle), f"{name}: explain").result
    if miss := found.first_miss:
        place = location(miss.module, miss.source)
        outcome = f"first leaves the exported graph by {miss.value:.3g} at {miss.op}{place}"
    else:
        outcome = f"stays with the exported graph in all {found.compared} tensors compared"
    console.say(f"{name} {outcome} ({found.ran_on})", "red" if miss else "green")
    if total := sum(layer.value for layer in found.times):
        rows = (
            [f"{one.value:.3f}", f"{one.value / total:.0%}", one.op, one.module or "", short_source(one.source)]
            for one in found.times[:most]
        )
        console.table(("ms", "share", "kernel", "module", "source"), rows)
    else:
        console.say("Time by layer needs a target that is verified and runs on this host.")
    return int(miss is not None)
