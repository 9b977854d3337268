"""Worker processes. Vendors' and users' code can abort, hang or eat memory; here that fails one job."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from enginesmith.core import host
from enginesmith.core.errors import EnginesmithError, WorkerLost, brief

T = TypeVar("T")
Listener = Callable[[str, float | None], None]

Kind = Literal["runtime", "graph", "torch"]

_GRAPH = ("enginesmith.stages.lowering", "onnxscript.optimizer")
_PRELOADS: dict[Kind, tuple[str, ...]] = {
    "runtime": ("enginesmith.measure.verify", "enginesmith.stages.engines"),
    "graph": _GRAPH,
    "torch": (*_GRAPH, "enginesmith.frontend.export.job", "torch._dynamo", "torch.onnx._internal.exporter._compat"),
}
_PR_SET_PDEATHSIG = 1
_parent: Connection | None = None


def progress(text: str, share: float | None = None) -> None:
    """Tell the user what this worker is doing, and how much of it is done."""
    if _parent is not None:
        _parent.send(("progress", (text, share)))


@dataclass(frozen=True)
class Job:
    function: str
    """module:name"""
    args: tuple[Any, ...]
    log: Path
    scratch: Path
    """Its temporary files go here, since a killed worker cannot tidy up."""


class Pool:
    """Each job gets a new process, forked from a server that has done the slow imports and nothing else.

    No server imports a vendor's runtime or runs users' code, so no job can leave a trace in the next.
    """

    def __init__(self) -> None:
        self._servers: dict[str, tuple[subprocess.Popen[bytes], Connection]] = {}

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        for kind in list(self._servers):
            self._stop(kind)

    def call(self, job: Job, kind: Kind, timeout: float, listener: Listener) -> Any:
        if kind in self._servers and self._servers[kind][0].poll() is not None:
            self._stop(kind)
        process, connection = self._servers.get(kind) or self._start(kind, job.log)
        try:
            with contextlib.suppress(ConnectionError):
                connection.send((job, dict(os.environ), os.getcwd()))
            return _answer(connection, process.wait, listener, timeout)
        except BaseException as error:
            if isinstance(error, WorkerLost) or not isinstance(error, EnginesmithError):
                self._stop(kind)
            raise

    def _start(self, kind: Kind, log: Path) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        # -P keeps the current folder off the import path, where a user's onnx.py would get in the way.
        command = [sys.executable, "-Puc", "from enginesmith.jobs.workers import serve; serve()"]
        with theirs, log.open("ab") as sink:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid()), *_PRELOADS[kind]],
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._servers[kind] = process, ours
        return process, ours

    def _stop(self, kind: str) -> None:
        process, connection = self._servers.pop(kind)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        connection.close()


def forked(function: Callable[[], T]) -> T:
    """Call a function in a copy of this process, so that neither a crash nor a change reaches the original."""
    ours, theirs = Pipe()
    parent = os.getpid()
    if gc.isenabled():
        gc.collect()  # or the child would, and a runtime's destructor there waits for threads that were not copied
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        _work(theirs, parent, function)
    theirs.close()

    def wait() -> int:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    try:
        with ours:
            return _answer(ours, wait, progress, None)
    finally:
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(child, os.WNOHANG)[0] == 0:
                os.kill(child, signal.SIGKILL)
                wait()


def serve() -> None:
    global _parent
    descriptor, parent, *preloads = sys.argv[1:]
    sys.argv = ["enginesmith"]  # research code parses the command line at import
    _die_with(int(parent))
    _parent = connection = Connection(int(descriptor))
    os.set_inheritable(connection.fileno(), False)
    gc.disable()  # importing torch makes a million objects, which the collector would rescan all the while
    for module in preloads:
        with contextlib.suppress(ImportError):  # a job that needs it will say so
            importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    while True:
        try:
            request = connection.recv_bytes()
        except (EOFError, ConnectionError):
            os._exit(0)
        try:
            connection.send(("result", forked(functools.partial(_perform, request))))
        except EnginesmithError as error:
            connection.send(("error", error))


def _perform(request: bytes) -> Any:
    job, environment, folder = pickle.loads(request)
    os.environ.clear()
    os.environ.update(environment, TMPDIR=str(job.scratch))
    os.chdir(folder)
    tempfile.tempdir = None
    with job.log.open("ab") as sink:
        for descriptor in (1, 2):
            os.dup2(sink.fileno(), descriptor)
    faulthandler.enable()
    try:
        return pkgutil.resolve_name(job.function)(*job.args)
    except ModuleNotFoundError as error:
        lacking = host.install_command(str(error.name).partition(".")[0])
        raise EnginesmithError(
            f"this step needs a full install of Enginesmith. The first package that it lacks: {lacking}"
        ) from error


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _work(connection: Connection, parent: int, function: Callable[[], Any]) -> NoReturn:
    global _parent
    _parent = connection
    try:
        _die_with(parent)
        answer: tuple[str, Any]
        try:
            answer = ("result", function())
        except BaseException as error:
            traceback.print_exc()
            answer = ("error", error if isinstance(error, EnginesmithError) else EnginesmithError(brief(error)))
        sys.stdout.flush()
        connection.send(answer)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # some runtimes hang or crash while the interpreter shuts down


def _answer(connection: Connection, wait: Callable[[], int], listener: Listener, timeout: float | None) -> Any:
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        if not connection.poll(None if deadline is None else max(deadline - time.monotonic(), 0)):
            raise WorkerLost(f"the worker gave no answer in {timeout:g} s and was stopped; `timeout` sets the limit")
        try:
            kind, content = connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerLost(_cause_of_death(wait())) from None
        if kind == "error":
            raise content
        if kind == "result":
            return content
        listener(*content)


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "the worker was killed (SIGKILL), most often for want of memory; lower `dims` or use a larger host"
    how = f"crashed ({signal.Signals(-status).name})" if status < 0 else f"exited with status {status}"
    return f"the worker {how}; its last words are in deploy.log"
