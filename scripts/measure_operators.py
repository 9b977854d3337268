"""Measure the operator matrix on the installed runtimes, score the checker, and write docs/operator-matrix.md.

python scripts/measure_operators.py [BACKEND ...]
"""

from __future__ import annotations

import argparse
import collections
import importlib
import json
from pathlib import Path

import operator_table
from enginesmith import backends
from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.support import matrix
from enginesmith.compiler.support.checker import Checker
from enginesmith.compiler.support.matrix import ANY_OP, Entry, Matrix, Status
from enginesmith.compiler.support.trial import attempt
from enginesmith.core.targets import Target
from operator_cases import Case, probes, retyped, standard_cases

MEASURABLE = ("onnxruntime", "openvino", "tensorrt-rtx")
Result = tuple[frozenset[str], Status]


def entries_for(op: str, results: list[Result], opsets: tuple[int, int]) -> list[Entry]:
    """Blame each failure on the traits that no passing case has; failing that, on a pair or on all of them."""
    passing = [found for found, status in results if status == "supported"]
    works = frozenset().union(*passing)
    blamed: dict[frozenset[str], list[Status]] = {}
    unexplained = 0
    for found, status in sorted(results, key=lambda result: (len(result[0] - works), sorted(result[0]))):
        if status == "supported":
            continue
        when = (found - works or found) if passing else frozenset()
        when = next((known for known in blamed if known <= found), when)
        # Narrow integers pass on small values and fail where they wrap round; an empty input, on some axes only.
        by_chance = status == "wrong results" and (when == {"input is uint8"} or "empty input" in when)
        if any(when <= other for other in passing) and not by_chance:
            unexplained += 1
        else:
            blamed.setdefault(when, []).append(status)
    entries = [
        Entry(
            op,
            "wrong results" if "wrong results" in seen else "unsupported",
            tuple(sorted(when)),
            "measured",
            opsets,
            len(seen),
        )
        for when, seen in blamed.items()
    ]
    if passing:
        entries.append(Entry(op, "supported", tuple(sorted(works)), "measured", opsets, len(passing), unexplained))
    return entries


def general_entries(results: dict[str, list[Result]]) -> list[Entry]:
    """A type or rank that nearly no operator takes is taken to fail on the operators that were not tried with it."""
    outcomes = collections.defaultdict(list)
    for cases in results.values():
        for found, status in cases:
            for trait in found:
                if trait.startswith("input is") or trait == "rank over 8":
                    outcomes[trait].append(status == "supported")
    return [
        Entry(ANY_OP, "unsupported", (trait,), "measured", (13, 24), len(passed))
        for trait, passed in sorted(outcomes.items())
        if sum(passed) <= 0.1 * len(passed) and (len(passed) >= 5 or trait == "rank over 8")
    ]


def measure(backend: str, cases: list[Case], notes: Path) -> dict[str, Status]:
    """Try every case. `notes` keeps each outcome with the vendor's words, so that a stopped run resumes."""
    importlib.import_module(backend.replace("-", "_"))  # once here, not once in each forked trial
    target = Target.model_validate({"backend": backend})
    rows = map(json.loads, notes.read_text().splitlines()) if notes.exists() else []
    outcomes: dict[str, Status] = {name: status for name, status, _ in rows}
    with notes.open("a", buffering=1) as sink:
        for case in cases:
            if case.name not in outcomes:
                outcomes[case.name], note = attempt(case.load()[0], target, case.inputs, case.expected)
                print(json.dumps([case.name, outcomes[case.name], note]), file=sink)
    return outcomes


def derive(backend: str, version: str, cases: list[Case], outcomes: dict[str, Status]) -> Matrix:
    results: dict[str, list[Result]] = collections.defaultdict(list)
    opsets = collections.defaultdict(list)
    for case in cases:
        op, found = case.key()
        results[op].append((found, outcomes[case.name]))
        opsets[op].append(case.proto.opset_import[0].version)
    entries = general_entries(results)
    for op in sorted(results):
        first = min(nodes.schema_of(op, opset).since_version for opset in opsets[op])
        entries += entries_for(op, results[op], (first, max(opsets[op])))
    return Matrix(backend, version, entries)


def score(backend: str, cases: list[Case], outcomes: dict[str, Status], trials: bool) -> str:
    missed, alarms = list[str](), list[str]()
    for case in cases:
        model, node = case.load()
        gap = Checker(Target.model_validate({"backend": backend}), trials=trials).gap(node, model)
        if (gap is not None and gap.certain) != (outcomes[case.name] != "supported"):
            (alarms if outcomes[case.name] == "supported" else missed).append(case.name)
    share = 1 - (len(missed) + len(alarms)) / len(cases)
    return f"{share:.1%} of {len(cases)} agree; {len(missed)} missed {missed}; {len(alarms)} false alarms {alarms}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="*", default=MEASURABLE)
    parser.add_argument("--work", type=Path, default=Path("build/operators"), help="where outcomes are kept")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    standard = standard_cases()
    cases = [*standard, *retyped(standard), *probes()]
    for backend in args.backends:
        if (full := backends.version(backend)) is None:
            raise SystemExit(f"{backend} is not installed")
        outcomes = measure(backend, cases, args.work / f"{backend}-{full}.jsonl")
        derive(backend, ".".join(full.split(".")[:2]), cases, outcomes).write()
        matrix.load.cache_clear()
        for trials in (False, True):
            print(f"{backend} {full}, trials {'on' if trials else 'off'}: {score(backend, standard, outcomes, trials)}")
    operator_table.PAGE.write_text(operator_table.render(), encoding="utf-8")


if __name__ == "__main__":
    main()
