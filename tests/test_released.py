"""What earlier releases stored still opens. Each archive holds a config, a plan and the store that they left."""

import tarfile
from pathlib import Path

import pytest

from tests.stages.test_output_folder import factor_of


@pytest.mark.parametrize("archive", sorted(Path(__file__).with_name("released").glob("*.tar.gz")), ids=lambda a: a.name)
def test_a_store_of_an_earlier_release_opens_and_goes_on(project, cli, archive):
    with tarfile.open(archive) as stored:
        stored.extractall(project.folder, filter="data")
    out = "store/nights/1/net"
    assert factor_of(project.folder / out) == factor_of(project.folder / "store/latest/net/onnxruntime-fp32") == 2
    assert "amd-epyc" in cli("bench", out, "--compare").stdout
    for command in (["bench", out], ["explain", out], ["package", out], ["deploy", "net.yaml", "--out", out]):
        assert (done := cli(*command)).returncode == 0, done.stdout + done.stderr
    assert cli("nightly", "plan.yaml").returncode == 0
    assert cli("history", "plan.yaml", "--compare", 1, 2).stdout.count(" promoted ") == 3  # with the column's title
