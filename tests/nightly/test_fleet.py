"""A night on a real Ray cluster of two nodes on loopback. Its GPU types are made up, so no GPU runs anything."""

import ipaddress
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time

import psutil
import pytest
from enginesmith.runtime.engine import read_report

from tests.stages.test_output_folder import factor_of, save_scaler

pytest.importorskip("ray")

# Even with no dashboard and no usage statistics, Ray's API server asks the clouds' metadata addresses where it is.
CLUSTER = """
import json, sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

Node.start_api_server = lambda *_, **__: None
cluster, common = Cluster(), {"node_ip_address": "127.0.0.1", "num_cpus": 1, "include_log_monitor": False}
head = {"include_dashboard": False, "no_monitor": True}
nodes = {
    "ALPHA": cluster.add_node(num_gpus=1, resources={"accelerator_type:ALPHA-1": 1}, **head, **common),
    "BETA": cluster.add_node(num_gpus=1, resources={"accelerator_type:BETA": 1, "bench": 1}, **common),
}
print(json.dumps([cluster.address, {name: node.node_id for name, node in nodes.items()}]), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or Ray swaps 127.0.0.1 for the host's address
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a limit
        monkeypatch.setenv("RAY_TMPDIR", short)
        environment = os.environ | {"ENGINESMITH_CACHE": str(tmp_path / "nodes' cache")}
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment, "cwd": short, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], **options) as process:
            address, nodes = json.loads(next(line for line in process.stdout if line.startswith('["127.0.0.1')))
            yield address, nodes, psutil.Process(process.pid)


def kill_first_worker(root, killed):
    for _ in range(2400):
        for process in root.children(recursive=True):
            try:
                if "ray::_answer" in process.cmdline()[0] and process.children():
                    process.kill()
                    return killed.append(process.pid)
            except (psutil.Error, IndexError):
                continue
        time.sleep(0.05)


def test_each_job_goes_to_its_node_and_survives_a_killed_worker(project, cli, cluster):
    address, nodes, root = cluster
    targets = [{"name": gpu, "backend": "tensorrt-rtx", "gpu": gpu.lower()} for gpu in (*nodes, "GAMMA")]
    project.config(
        **save_scaler(project, 2.0), targets=[*targets, {"backend": "openvino"}], benchmark={"seconds": 0.01}
    )
    ray = f"ray: {{address: '{address}', cpu_resource: bench}}"
    project.write("plan.yaml", f"configs: config.yaml\ngates: {{race_seconds: 0.01, max_slowdown: 1000}}\n{ray}")
    (killer := threading.Thread(target=kill_first_worker, args=(root, killed := []), daemon=True)).start()
    done = cli("nightly", "plan.yaml")
    killer.join(1)
    assert done.returncode == 1 and "GPU of type gamma; it has ALPHA-1, BETA" in done.stdout, done.stdout + done.stderr
    assert killed
    report = read_report(project.folder / "nightly/nights/1/config")
    placed = {target.name: (target.status, target.node.get("id")) for target in report.targets}
    assert placed == {
        "ALPHA": ("built", nodes["ALPHA"]),
        "BETA": ("built", nodes["BETA"]),
        "GAMMA": ("failed", None),
        "openvino-fp32": ("verified", nodes["BETA"]),
    }, [target.reason for target in report.targets]
    assert report.targets[-1].benchmarks and factor_of(project.folder / "nightly/latest/config/openvino-fp32") == 2

    project.config(**save_scaler(project, 3.0), targets=[{"backend": "openvino"}])  # raced on the node, too
    assert cli("nightly", "plan.yaml").returncode == 0
    assert factor_of(project.folder / "nightly/latest/config/openvino-fp32") == 3
    family = {process.pid for process in (root, *root.children(recursive=True))}
    sockets = [one for one in psutil.net_connections("inet") if one.pid in family]
    ends = {ipaddress.ip_address(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end}
    assert ends and all((getattr(end, "ipv4_mapped", None) or end).is_loopback for end in ends), sockets


def test_a_cluster_that_does_not_answer(project, cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        project.config(**save_scaler(project, 2.0))
        project.write("plan.yaml", f"configs: config.yaml\nray: {{address: '127.0.0.1:{closed.getsockname()[1]}'}}")
        done = cli("nightly", "plan.yaml")
    assert done.returncode == 1 and "no Ray cluster answers" in done.stderr
