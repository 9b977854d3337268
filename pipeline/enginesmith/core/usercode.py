"""Importing users' code, and finding the line of it to blame."""

from __future__ import annotations

import importlib
import importlib.util
import operator
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from enginesmith.core.errors import ConfigError, EnginesmithError, brief, short_source, suggest
from enginesmith.core.storage import PACKAGE

_MACHINERY = re.compile(r"[/\\](?:site|dist)-packages[/\\](?:torch|numpy|scipy|sympy|onnxscript|onnx_ir)[/\\]|^<")
_OURS = str(PACKAGE) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def is_user_file(filename: str) -> bool:
    """Whether a file can be a model's own source, as timm's and a repository's are and torch's is not."""
    standard = filename.startswith(_STANDARD) and "-packages" not in filename
    return not (standard or filename.startswith(_OURS) or _MACHINERY.search(filename))


def innermost(frames: Iterable[tuple[str, int | str | None]]) -> str | None:
    """The last of the user's lines in a stack of (file, line), outermost first."""
    lines = [f"{file}:{line}" for file, line in frames if is_user_file(file)]
    return lines[-1] if lines else None


def line_in_trace(trace: str) -> str | None:
    return innermost(re.findall(r'File "([^"]+)", line (\d+)', trace))


def current_line() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error


def line_of(error: BaseException) -> str | None:
    return innermost((frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__))


def blamed(error: BaseException) -> str:
    """An error of a user's code in one line, with the place."""
    line = line_of(error)
    return brief(error) + (f" (at {short_source(line)})" if line else "")


def resolve(reference: str) -> Any:
    """The object that `file.py:name` or `package.module:name` names."""
    where, _, name = reference.rpartition(":")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError):
            advice = "install it, or add its folder to model.python_path"
            if f"{where}.".startswith(f"{error.name}."):
                hub = f" For a hub model, {suggest(where, ['timm', 'torchvision', 'hf'])}" if "." not in where else ""
                raise ConfigError(f"{reference}: there is no module '{error.name}'; {advice}.{hub}") from error
            raise EnginesmithError(f"cannot import {where}: {blamed(error)}; {advice}") from error
        raise EnginesmithError(f"cannot import {where}: {blamed(error)}") from error
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        public = [key for key in vars(module) if not key.startswith("_")]
        raise ConfigError(f"{where} has no '{name}'; {suggest(name, public)}") from None


def _import_file(path: Path) -> ModuleType:
    """Import a file as Python would from its project's root, so that sibling and relative imports work."""
    root = path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    if root != path.parent:
        return importlib.import_module(name)
    while (known := sys.modules.get(name)) is not None:
        if getattr(known, "__file__", None) == str(path):
            return known
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
