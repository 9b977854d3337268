"""A finished output folder whose report can be edited into another host's."""

import json

import pytest

from tests.test_released import EVERY_KIND, unpack


class Folder:
    def __init__(self, path):
        self.path = path

    def edit(self, target, **fields):
        report = json.loads((self.path / "report.json").read_text())
        next(one for one in report["targets"] if one["name"] == target).update(fields)
        (self.path / "report.json").write_text(json.dumps(report))


@pytest.fixture
def folder(tmp_path):
    unpack(EVERY_KIND, tmp_path, "out", without="hosts")
    return Folder(tmp_path / "out")
