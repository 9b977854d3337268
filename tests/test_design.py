"""Rules of the design that import-linter cannot see."""

import ast
import subprocess
import sys

import pytest
from enginesmith import backends
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.storage import PACKAGE

COUNTS = ("dataset", "step")  # whose `limit` is a number of samples or of boxes


def nodes_outside(*homes):
    for path in PACKAGE.rglob("*.py"):
        if not (name := path.relative_to(PACKAGE).as_posix()).startswith(homes):
            yield from (
                (f"{name}:{getattr(node, 'lineno', 0)}", node) for node in ast.walk(ast.parse(path.read_text()))
            )


def compared_or_looked_up(node):
    if isinstance(node, ast.Compare):
        return [node]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("get", "startswith", "named"):
        return node.args[:1]
    return [node.slice] if isinstance(node, ast.Subscript) else filter(None, getattr(node, "keys", ()))


@pytest.mark.parametrize(
    ("names", "homes"),
    [
        (backends.BUILT_IN, ("backends/",)),
        # Of these words, int8 is also an element type, which the last three name.
        (PRECISIONS, ("core/precisions.py", "backends/", "core/fields.py", "cuda/", "compiler/rewrites/element_types")),
    ],
    ids=["backend", "precision"],
)
def test_a_name_is_known_only_where_it_is_described(names, homes):
    words = (
        (place, word)
        for place, node in nodes_outside(*homes)
        for one in compared_or_looked_up(node)
        for word in ast.walk(one)
    )
    assert not [place for place, word in words if isinstance(word, ast.Constant) and word.value in names]


def test_only_the_comparison_reads_a_limit():
    readers = {
        place.partition(":")[0]
        for place, node in nodes_outside("measure/comparison.py")
        if isinstance(node, ast.Attribute) and node.attr == "limit" and ast.unparse(node.value) not in COUNTS
    }
    assert readers == {"nightly/gates.py"}  # which reads the limit that a report has stored


def test_reading_a_config_imports_no_numpy():
    code = "from enginesmith.config.reading import Config; Config(model={'source': 'timm:x'}); import sys; "
    code += "print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
