"""Measure the operator matrix on the installed runtimes, score the checker, and write docs/operator-matrix.md.

python scripts/measure_operators.py [BACKEND ...] [--operators OP ...]

For an older release, install it with `pip install --target FOLDER`, and put that folder first on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import gc
import importlib
import json
from pathlib import Path

import operator_table
import parser_readings
from enginesmith import backends
from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.support import matrix
from enginesmith.compiler.support.checker import Checker
from enginesmith.compiler.support.matrix import ANY_OP, Entry, Matrix, Status
from enginesmith.compiler.support.ranges import LIMITS
from enginesmith.compiler.support.trial import NEEDS_A_CARD, Inconclusive, attempt
from enginesmith.config.targets import Target
from enginesmith.jobs import workers
from integer_cases import large_integers
from operator_cases import Case, other_versions, probes, retyped, standard_cases

MEASURABLE = ("onnxruntime", "openvino", "tensorrt-rtx")
# The release of classic TensorRT that each TensorRT-RTX is built from. They share the parser.
CLASSIC = {"1.4": "10.16", "1.5": "11.0", "1.6": "11.2", "1.7": "11.4"}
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
                outcomes[case.name], note = _outcome(case, target)
                print(json.dumps([case.name, outcomes[case.name], note]), file=sink)
    return outcomes


def _outcome(case: Case, target: Target) -> tuple[Status, str]:
    """A vendor that twice crashes on a case, or loses a port's name, does not support it. Other trouble is fatal."""
    causes = []
    for _ in range(2):
        try:
            return attempt(case.load()[0], target, case.inputs, case.expected)
        except Inconclusive as error:
            causes.append(str(error))
    if NEEDS_A_CARD in causes[0]:
        return "supported", "the parser takes it, and this release builds it only on a card"
    if "decides a size" in causes[0]:  # the case gives no range, without which no build is possible
        return "unsupported", causes[0]
    if causes[0] != causes[1] or not causes[0].startswith(("the worker crashed", "ValueError", "KeyError")):
        raise SystemExit(f"{case.name}: {causes[1]}")
    return "unsupported", causes[0]


def misreadings(backend: str, cases: list[Case]) -> dict[str, str]:
    """The cases that TensorRT's parser takes, and reads as something else."""
    trt, found = importlib.import_module(backend.replace("-", "_")), {}
    for case in cases:
        layers, _alive = parser_readings.parsed(trt, case.proto.SerializeToString())
        if words := "; ".join(parser_readings.misread(trt, layers, case.load()[1], case.opset)):
            found[case.name] = words
    return found


def derive(backend: str, version: str, cases: list[Case], outcomes: dict[str, Status]) -> Matrix:
    results: dict[str, list[Result]] = collections.defaultdict(list)
    opsets = collections.defaultdict(list)
    moved: dict[str, dict[int, list[Result]]] = collections.defaultdict(dict)
    excused: dict[tuple[str, int], bool] = collections.defaultdict(lambda: True)  # its cases fail in any version
    for case in cases:
        op, found = case.key()
        if not case.origin:
            results[op].append((found, outcomes[case.name]))
            opsets[op].append(case.opset)
        else:
            excused[op, case.opset] &= "supported" not in (outcomes[case.origin], outcomes[case.name])
            moved[op].setdefault(case.opset, []).append((found, outcomes[case.name]))
    entries = general_entries(results)
    for op in sorted(results):
        first = min(nodes.schema_of(op, opset).since_version for opset in opsets[op])
        entries += entries_for(op, results[op], (first, max(opsets[op])))
        for opset, seen in sorted(moved[op].items()):
            if excused[op, opset] and any(status == "supported" for _, status in results[op]):
                continue
            since = nodes.schema_of(op, opset).since_version
            for entry in entries_for(op, seen, (since, opset)):
                last = entries[-1]
                adjoins = last.opsets[0] < since and last.covers(op, opset - 1)
                if adjoins and (last.op, last.status, last.when) == (op, entry.status, entry.when):
                    entries[-1] = dataclasses.replace(
                        last, opsets=(last.opsets[0], opset), cases=last.cases + len(seen)
                    )
                else:
                    entries.append(entry)
    return Matrix(backend, version, entries)


def with_values(table: Matrix, cases: list[tuple[str, Case]], outcomes: dict[str, Status]) -> Matrix:
    """Add the first limit past which each operator errs. One that breaks nearly all is taken to break all."""
    entries, broken = list(table.entries), set[str]()
    for past in LIMITS:
        seen = collections.defaultdict(list)
        for case in (case for limit, case in cases if limit == past and outcomes[case.name] != "unsupported"):
            seen[case.proto.graph.node[-1].op_type].append(outcomes[case.name])
        wrong = {op: statuses.count("wrong results") for op, statuses in seen.items()}
        if sum(map(bool, wrong.values())) > 0.9 * len(seen):
            entries.insert(
                0, Entry(ANY_OP, "wrong results", (past,), "measured", (13, 24), sum(map(len, seen.values())))
            )
            break
        for op in sorted(seen.keys() - broken):
            at, entry = next((at, e) for at, e in enumerate(entries) if (e.op, e.status) == (op, "supported"))
            if wrong[op]:
                entries.insert(at, Entry(op, "wrong results", (past,), "measured", entry.opsets, wrong[op]))
                broken.add(op)
            else:
                entries[at] = dataclasses.replace(entry, when=(*entry.when, past), cases=entry.cases + len(seen[op]))
    return Matrix(table.backend, table.version, entries)


def merged(old: Matrix, new: Matrix, operators: list[str]) -> Matrix:
    entries = [e for e in old.entries if e.op not in operators] + [e for e in new.entries if e.op in operators]
    return Matrix(old.backend, old.version, sorted(entries, key=lambda entry: (entry.op != ANY_OP, entry.op)))


def note_fixes(backend: str) -> None:
    """Mark each wrong result of an older release with the first release that gets it right."""
    tables = [matrix.load(backend, version) for version in matrix.versions(backend)]
    for index, table in enumerate(tables):
        for at, entry in enumerate(table.entries):
            form = entry.op, frozenset(entry.when), entry.opsets[1]
            right = (
                later.version for later in tables[index + 1 :] if later.vouches_for(*form) and not later.gap(*form)
            )
            if entry.status == "wrong results":
                table.entries[at] = dataclasses.replace(entry, fixed_in=next(right, ""))
        table.write()


def lacking_in_classic() -> list[str]:
    """Wrong results of TensorRT-RTX that the matrix of the classic release behind it, kept by hand, does not have."""
    return [
        f"tensorrt {CLASSIC[version]}: {entry.op} {entry.reason}"
        for version in CLASSIC.keys() & matrix.versions("tensorrt-rtx")
        for entry in matrix.load("tensorrt-rtx", version).entries
        if entry.status == "wrong results"
        and not matrix.load("tensorrt", CLASSIC[version]).gap(entry.op, frozenset(entry.when), entry.opsets[1])
    ]


def score(backend: str, release: str, cases: list[Case], outcomes: dict[str, Status], trials: bool) -> str:
    missed, alarms = list[str](), list[str]()
    for case in cases:
        model, node = case.load()
        gap = Checker(Target.model_validate({"backend": backend}), release, trials).gap(node, model)
        if (gap is not None and gap.certain) != (outcomes[case.name] != "supported"):
            (alarms if outcomes[case.name] == "supported" else missed).append(case.name)
    share = 1 - (len(missed) + len(alarms)) / len(cases)
    return f"{share:.1%} of {len(cases)} agree; {len(missed)} missed {missed}; {len(alarms)} false alarms {alarms}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="*", default=MEASURABLE)
    parser.add_argument("--work", type=Path, default=Path("build/operators"), help="where outcomes are kept")
    parser.add_argument("--operators", nargs="+", help="measure only these, and keep the other entries")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    standard = standard_cases()
    cases = [*standard, *retyped(standard), *probes()]
    cases = [case for case in cases if not args.operators or case.key()[0] in args.operators]
    importlib.import_module("onnxruntime")
    cases += other_versions(list(cases))
    gc.freeze()  # each trial's fork collects garbage first
    for backend in args.backends:
        if (full := backends.named(backend).version()) is None:
            raise SystemExit(f"{backend} is not installed")
        runs = "cpu" in backends.named(backend).devices
        large = list(large_integers()) if runs else []
        large = [one for one in large if not args.operators or one[1].proto.graph.node[-1].op_type in args.operators]
        outcomes = measure(backend, [*cases, *(case for _, case in large)], args.work / f"{backend}-{full}.jsonl")
        built = [] if runs else [case for case in cases if outcomes[case.name] == "supported"]
        for name, words in workers.forked(functools.partial(misreadings, backend, built)).items():
            print(f"{backend} {full} misreads {name}: {words}")
            outcomes[name] = "wrong results"
        release = ".".join(full.split(".")[:2])
        table = with_values(derive(backend, release, cases, outcomes), large, outcomes)
        (merged(matrix.load(backend, release), table, args.operators) if args.operators else table).write()
        matrix.load.cache_clear()
        note_fixes(backend)
        matrix.load.cache_clear()
        for trials in () if args.operators else (False, True):
            agreement = score(backend, release, standard, outcomes, trials)
            print(f"{backend} {full}, trials {'on' if trials else 'off'}: {agreement}")
    for line in lacking_in_classic():
        print(f"not carried over to {line}")
    operator_table.PAGE.write_text(operator_table.render(), encoding="utf-8")


if __name__ == "__main__":
    main()
