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
        return constant(name.replace("-", "_"), "__init__.py", "__version__")


def constant(package: str, file: str, name: str) -> str | None:
    """The number, written as a string, that a file of a package assigns to a name."""
    spec = importlib.machinery.PathFinder.find_spec(package)
    if spec is None or spec.origin is None or not spec.submodule_search_locations:
        return None
    try:
        text = (Path(spec.origin).parent / file).read_text(encoding="utf-8", errors="replace")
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
