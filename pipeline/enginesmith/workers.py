"""Worker processes. Vendors' and users' code can abort, hang or eat memory; here that fails one job."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import pkgutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from enginesmith.errors import EnginesmithError, WorkerLost, brief

T = TypeVar("T")
Listener = Callable[[str, float | None], None]

_PR_SET_PDEATHSIG = 1
_parent: Connection | None = None


def progress(text: str, share: float | None = None) -> None:
    """Tell the user what this worker is doing, and how much of it is done."""
    if _parent is not None:
        _parent.send(("progress", (text, share)))


def spawned(job: str, *args: Any, log: Path, scratch: Path, timeout: float, listener: Listener) -> Any:
    """Call `module:function` in a new interpreter, whose output goes to the log."""
    ours, theirs = Pipe()
    # -P keeps the current folder off the import path, where a user's onnx.py or pipeline.py would get in the way.
    command = [sys.executable, "-P", "-c", "from enginesmith.workers import serve; serve()", str(theirs.fileno())]
    with ours, log.open("ab") as sink:
        sink.write(f"\n==== {job}\n".encode())
        sink.flush()
        with theirs:
            process = subprocess.Popen(
                [*command, str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"},  # a killed worker cannot tidy up
            )
        try:
            with contextlib.suppress(ConnectionError):
                ours.send((job, args))
            return _answer(ours, process.wait, listener, timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def forked(function: Callable[[], T]) -> T:
    """Call a function in a copy of this process, so that neither a crash nor a change reaches the original."""
    ours, theirs = Pipe()
    parent = os.getpid()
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


def serve() -> NoReturn:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    parent, sys.argv = int(sys.argv[2]), ["enginesmith"]  # research code parses the command line at import
    faulthandler.enable()

    def job() -> Any:
        name, args = connection.recv()
        return pkgutil.resolve_name(name)(*args)

    _work(connection, parent, job)


def _work(connection: Connection, parent: int, function: Callable[[], Any]) -> NoReturn:
    global _parent
    _parent = connection
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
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
