"""Reads the manual's listings, and runs them as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def listings(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for kind, text in listings(page) if kind == language]


def file_name(text):
    """A listing that is a file gives its name in a comment on the first line."""
    named = re.match(r"# (\S+\.(?:py|yaml))\b", text)
    return named and named[1]


def environment(*import_first):
    """As in an activated virtual environment. No request goes through a proxy."""
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    imports = os.pathsep.join(filter(None, [*map(str, import_first), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PATH": programs, "PYTHONPATH": imports, "no_proxy": "*"}


def shell(command, folder, *import_first):
    """The output of a command that has to succeed."""
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment(*import_first), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout
