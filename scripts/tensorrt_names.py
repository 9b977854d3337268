"""Check that each release of TensorRT that we claim has every call, enum and attribute that the package uses.

    python scripts/tensorrt_names.py [--keep FOLDER] [WHEEL==VERSION ...]

It downloads each release's bindings, and imports them against empty libraries, so it needs pip and a C compiler but no
GPU. It exits 1 if a name is missing.

The names come from the source. A chain that starts at `trt` is looked up as it is written. A variable counts as one
of TensorRT's objects if its file reads from it an attribute that only TensorRT has; all that one function reads from it
must then belong to one class. Arguments are not checked.
"""

from __future__ import annotations

import argparse
import ast
import collections
import importlib
import inspect
import io
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from enginesmith.backends.tensorrt import Compatibility
from enginesmith.core.storage import PACKAGE
from enginesmith.cuda.buffers import TYPES

CLASSIC, RTX = "tensorrt-cu12-bindings", "tensorrt-rtx-cu13-bindings"
RELEASES = [
    *(f"{CLASSIC}==10.{minor}.*" for minor in range(3, 17)),
    *(f"{CLASSIC}==11.{minor}.*" for minor in range(5)),
    *(f"{RTX}==1.{minor}.*" for minor in range(4, 8)),
]
SOURCES = sorted([*PACKAGE.glob("backends/tensorrt/**/*.py"), *PACKAGE.glob("cuda/**/*.py")])
# Names that the code uses only with one product, and from which of its releases on.
ONLY: dict[str, dict[str, tuple[int, ...]]] = {
    **{
        name: {RTX: ()}
        for name in (
            "ComputeCapability", "num_compute_capabilities", "set_compute_capability",
            "EngineInvalidityDiagnostics", "EngineValidity", "get_engine_validity", "engine_header_size",
            "create_runtime_config", "dynamic_shapes_kernel_specialization_strategy", "EAGER",
        )
    },
    "SAME_COMPUTE_CAPABILITY": {CLASSIC: (10, 9), RTX: ()},
}  # fmt: skip
# Names that the code puts together as it runs.
COMPUTED = [
    *(f"HardwareCompatibilityLevel.{word.upper()}" for word in get_args(Compatibility)),
    *(f"DataType.{kind}" for kind in TYPES),
    *(f"InterpolationMode.{mode}" for mode in ("LINEAR", "CUBIC")),
]
_COMMON = (str, bytes, list, dict, set, memoryview, Path, io.BufferedReader, np.ndarray, np.dtype, re.Match, Exception)

Members = Mapping[str, set[str]]  # of the module, under "", and of each class, by its dotted name


class Use(NamedTuple):
    place: str
    owner: str
    """A class's dotted name, where that is known, or else a variable's."""
    names: frozenset[str]
    known: bool


def members_of(module: Any) -> dict[str, set[str]]:
    found, waiting = {}, [("", module)]
    for path, owner in waiting:
        found[path] = {
            *dir(owner),
            *re.findall(r"def (\w+)", owner.__doc__ or ""),
        }  # methods to override are only there
        inner = (item for item in vars(owner).items() if inspect.isclass(item[1]) and not item[0].startswith("_"))
        waiting += [(f"{path}.{name}".lstrip("."), one) for name, one in inner if "." not in path]
    return found


def _chain(node: ast.expr) -> list[str] | None:
    """The attributes that follow the module."""
    if _variable(node) in ("trt", "library()"):
        return []
    before = _chain(node.value) if isinstance(node, ast.Attribute) else None
    return [*before, node.attr] if before is not None and isinstance(node, ast.Attribute) else None


def _variable(node: ast.expr) -> str:
    """`self._engine` and `engine` are the same thing."""
    if isinstance(node, ast.Call):
        return f"{_variable(node.func)}()"
    return (node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")).lstrip("_")


def _attributes(scope: ast.AST) -> Iterator[ast.Attribute]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Attribute):
            yield node
        if not isinstance(node, ast.FunctionDef):
            yield from _attributes(node)


def uses(sources: Mapping[str, str], vocabulary: set[str]) -> list[Use]:
    trees = {file: ast.parse(text) for file, text in sources.items() if re.search(r"\btrt\b|(?i:tensorrt)", text)}
    texts = [*sources.values(), *(path.read_text(encoding="utf-8") for path in PACKAGE.glob("core/*.py"))]
    own = re.findall(r"(?:^    def |self\.(?=\w+ = )|^    (?=\w+: ))(\w+)", "\n".join(texts), re.MULTILINE)
    vocabulary = vocabulary - {*own, *(name for kind in _COMMON for name in dir(kind))}
    found = [Use("COMPUTED", owner, frozenset([name]), True) for owner, name in (one.split(".") for one in COMPUTED)]
    for file, tree in trees.items():
        theirs = {_variable(n.value) for n in ast.walk(tree) if isinstance(n, ast.Attribute) and n.attr in vocabulary}
        for scope in ast.walk(tree):
            if isinstance(scope, ast.ClassDef) and scope.bases and (base := _chain(scope.bases[0])):
                logger_only = {"__init__", "why"}  # its own helpers; every other method overrides one
                methods = {one.name for one in scope.body if isinstance(one, ast.FunctionDef)} - logger_only
                found.append(Use(f"{file}:{scope.lineno}", ".".join(base), frozenset(methods), True))
            read = collections.defaultdict[str, list[ast.Attribute]](list)
            for node in _attributes(scope) if isinstance(scope, ast.FunctionDef | ast.Module) else ():
                if (chain := _chain(node.value)) is not None:
                    found.append(Use(f"{file}:{node.lineno}", ".".join(chain), frozenset([node.attr]), True))
                elif _variable(node.value) in theirs:
                    read[_variable(node.value)].append(node)
            for variable, nodes in read.items():
                found.append(Use(f"{file}:{nodes[0].lineno}", variable, frozenset(n.attr for n in nodes), False))
    return found


def missing(found: list[Use], members: Members, wheel: str, version: str) -> list[str]:
    number = tuple(int(part) for part in re.findall(r"\d+", version))

    def used(name: str) -> bool:
        return name not in ONLY or (wheel in ONLY[name] and number >= ONLY[name][wheel])

    faults = []
    for use in (use for use in found if all(map(used, use.owner.split(".")))):
        classes = [members.get(use.owner, set())] if use.known else [one for name, one in members.items() if name]
        wanted = set(filter(used, use.names))
        if lacking := min((wanted - one for one in classes), key=len):
            faults.append(f"{use.place}: {use.owner or 'the module'} has no {', '.join(sorted(lacking))}")
    return faults


def sources() -> dict[str, str]:
    return {str(path.relative_to(PACKAGE)): path.read_text(encoding="utf-8") for path in SOURCES}


def download(release: str, folder: Path) -> tuple[str, Members]:
    """The release's version and members."""
    if not list(folder.glob("*.whl")):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        if (done := subprocess.run([*pip, "--dest", folder, release], capture_output=True, text=True)).returncode:
            sys.exit(f"{release} cannot be downloaded: {done.stderr.strip().splitlines()[-1]}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    (library,) = folder.glob("*/tensorrt*.so")
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", library], text=True)
    empty = "".join(f"long {name}(void) {{ return 0; }}" for name in re.findall(r"U (?!_?Py)(\w+)$", symbols, re.M))
    for name in set(re.findall(rb"lib(?:nv|tensorrt)\w+\.so\.\d+", library.read_bytes())):
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", folder / name.decode()], input=empty.encode(), check=True)
    said = subprocess.check_output(
        [sys.executable, "-I", "-S", "-c", _DUMP, folder, library.parent.name], env={"LD_LIBRARY_PATH": str(folder)}
    )
    version, members = json.loads(said)
    return version, {name: set(one) for name, one in members.items()}


_DUMP = f"""
from __future__ import annotations
import importlib, inspect, json, re, sys
{inspect.getsource(members_of)}
sys.path.insert(0, sys.argv[1])
module = importlib.import_module(sys.argv[2])
print(json.dumps([module.__version__, members_of(module)], default=sorted))
"""


def installed() -> tuple[str, Members]:
    module = importlib.import_module("tensorrt_rtx")
    return module.__version__, members_of(module)


def vocabulary_of(*releases: Members) -> set[str]:
    return {name for members in releases for owner, names in members.items() if owner for name in names}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("releases", nargs="*", default=RELEASES)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the wheels for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(args.keep or scratch).absolute()
        releases = {one: download(one, home / re.sub(r"[^\w.-]+", "-", one)) for one in args.releases}
    found = uses(sources(), vocabulary_of(*(members for _, members in releases.values())))
    print(f"{len({name for use in found for name in use.names})} names in {len(SOURCES)} files")
    status = 0
    for release, (version, members) in releases.items():
        faults = missing(found, members, wheel := release.partition("==")[0], version)
        print(f"{wheel} {version}: {f'{len(faults)} missing' if faults else 'all there'}", *faults, sep="\n  ")
        status |= bool(faults)
    return status


if __name__ == "__main__":
    sys.exit(main())
