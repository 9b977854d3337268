"""A server that loads an engine and then forks. Every child ends by itself."""

import subprocess
import sys

import pytest

SERVER = """
import os, signal, sys, threading
import enginesmith, numpy as np
from enginesmith import backends
from enginesmith.runtime.engine import read_report
from pathlib import Path

folder, target = Path(sys.argv[1]), sys.argv[2]
x = {"x": np.ones((4, 16), np.float32)}

def child(work):
    if not (pid := os.fork()):
        signal.alarm(20)
        try:
            work()
            print("worked", flush=True)
        except enginesmith.EnginesmithError as error:
            print(error, flush=True)
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def call(engine):
    assert np.array_equal(engine(x)["y"], want)

def call_and_close(engine):
    with engine:
        call(engine)

engine = enginesmith.load(folder, target)
want = engine(x)["y"]
child(lambda: call(engine))
child(lambda: call_and_close(engine))
call_and_close(engine)
child(lambda: call_and_close(enginesmith.load(folder, target)))

class Waiting(backends.Runner):
    entered, go = threading.Event(), threading.Event()
    def __call__(self, inputs):
        self.entered.set()
        self.go.wait()
        return {"y": want}

report = read_report(folder)
busy, on_gpu = (enginesmith.Engine(Waiting(), report.signature, report.targets[index]) for index in (0, -1))
threading.Thread(target=call, args=(busy,), daemon=True).start()
Waiting.entered.wait()
child(lambda: call_and_close(busy))
child(lambda: call_and_close(on_gpu))
Waiting.go.set()
call(on_gpu)
"""


@pytest.mark.parametrize("target", ["onnxruntime-fp32", "openvino-fp32"])
def test_a_forked_child_calls_or_is_refused_and_ends(folder, target):
    folder.edit(target, options={"threads": 2})
    done = subprocess.run([sys.executable, "-c", SERVER, folder.path, target], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    *worked, busy, on_gpu = done.stdout.splitlines()
    assert worked == ["worked"] * 3
    assert "another thread was calling it" in busy and "it runs on cuda. Load it only after forking" in on_gpu
