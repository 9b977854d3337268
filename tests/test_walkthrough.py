"""docs/walkthrough.md, from its own listings. Only its `docker` command is left out."""

import contextlib
import json
import re
import shlex
import socket
import subprocess

from tests.manual import DOCS, environment, file_name, listings, shell


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextlib.contextmanager
def serving(command, folder):
    with subprocess.Popen(shlex.split(command), cwd=folder, env=environment(), stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"serving\n"  # so the port is its own
            yield
        finally:
            server.kill()


def test_from_a_checkpoint_to_an_answered_request(tmp_path):
    port, said, shown = free_port(), {}, []
    with contextlib.ExitStack() as servers:
        for language, text in listings(DOCS / "walkthrough.md"):
            if name := file_name(text):
                (tmp_path / name).write_text(text.replace("8000", str(port)))
            elif language == "text":
                shown.append(text)
            else:
                assert language == "sh"
                for command in text.splitlines():
                    if command.endswith("&"):
                        servers.enter_context(serving(command[:-1], tmp_path))
                    elif not command.startswith("docker"):
                        said[command.split()[1]] = shell(command, tmp_path)

    gaps, table, classified, packaged, answer = shown
    assert "Fill in inputs.image.shape" in said["init"]
    assert (said["check"], said["classify.py"], said["ask.py"]) == (gaps, classified, answer)
    assert table.split()[:9] == said["deploy"].split()[:9]  # the headings
    assert not [row for row in re.findall(r"^(openvino-\w+ +verified)", table, re.M) if row not in said["deploy"]]
    written = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("models/**/*") if path.is_file()}
    assert written == set(packaged.split())

    report = json.loads((tmp_path / "build/digits/report.json").read_text())
    int8 = next(target for target in report["targets"] if target["name"] == "openvino-int8")
    assert int8["status"] == "verified" and int8["accuracy"]["engine"] > 0.9 and not report["stand_ins"]
    manifest = json.loads((tmp_path / "models/digits/manifest.json").read_text())
    assert set(manifest["files"].values()) == set(int8["files"].values())
