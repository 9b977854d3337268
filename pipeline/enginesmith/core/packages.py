"""What is installed, found without importing it."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import re
from pathlib import Path


def version(name: str) -> str | None:
    """From a wheel's metadata, or else from the module's source: a Debian package may bring no metadata."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        module = name.replace("-", "_")
    if (folder := _folder(module)) is None:
        return None
    records = (path.read_bytes() for path in folder.parent.glob(f"{module}*.dist-info/RECORD"))
    if any(f"\n{module}/__init__.py,".encode() in b"\n" + record for record in records):
        return None  # it is another wheel's, as onnxruntime-gpu's module is called onnxruntime
    return constant(module, "__init__.py", "__version__")


def _folder(package: str) -> Path | None:
    spec = importlib.machinery.PathFinder.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin and spec.submodule_search_locations else None


def constant(package: str, file: str, name: str) -> str | None:
    """The number, written as a string, that a file of a package assigns to a name."""
    if (folder := _folder(package)) is None:
        return None
    try:
        text = (folder / file).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    found = re.search(rf"""^{name}\b[^=\n]*= *["'](\d[^"']*)["']""", text, re.MULTILINE)
    return found[1] if found else None


def release(text: str | None) -> tuple[int, ...]:
    """The first two numbers of a version, so that 2.14.0a0+nv is (2, 14). With none it is below every other."""
    found = re.match(r"(\d+)(?:\.(\d+))?", text or "")
    return (int(found[1]), int(found[2] or 0)) if found else ()


def name_in(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0].lower().replace("_", "-")
