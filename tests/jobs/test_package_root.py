"""The cache's keys and the blame for a line both depend on knowing which files are ours."""

from pathlib import Path

import enginesmith
from enginesmith.core import storage, usercode
from enginesmith.jobs import cache


def test_every_file_of_the_package_counts_as_ours():
    assert Path(enginesmith.__file__).parent == storage.PACKAGE
    sources = list(storage.PACKAGE.rglob("*.py"))
    assert {storage.file_hash(path) for path in sources} <= set(cache._own_code())
    assert not [path for path in sources if usercode.is_user_file(str(path))] and usercode.is_user_file(__file__)
