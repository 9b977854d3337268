"""Worker processes. Vendors' and users' code can abort, hang or eat memory; here that fails one job."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import gc
import os
import pickle
import pkgutil
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from enginesmith.core import host
from enginesmith.core.errors import EnginesmithError, WorkerLost, brief

T = TypeVar("T")
Listener = Callable[[str, float | None], None]
Preloads = tuple[str, ...]  # modules to import, module:function to call, or NAME=value to start with

KILLED = "the worker was killed (SIGKILL), most often for want of memory; lower `dims` or use a larger host"
_PR_SET_PDEATHSIG = 1
# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD: faulting in fresh pages takes a fifth of a large model's deploy.
_KEEP_MEMORY = {-1: 1 << 30, -2: 64 << 20, -3: 32 << 20}
_parent: Connection | None = None


def progress(text: str, share: float | None = None) -> None:
    """Tell the user what this worker is doing, and how much of it is done."""
    if _parent is not None:
        _parent.send(("progress", (text, share)))


@dataclass(frozen=True)
class Call:
    function: Callable[[], Any]
    log: Path
    scratch: Path
    """Its temporary files go here, since a killed worker cannot tidy up."""
    timeout: float
    listener: Listener
    stop: Connection
    """The call is given up once this can be read."""
    cores: list[int] | None
    """Those that it keeps to, if any. None marks work that is timed, whose process is left as a user's would be."""


class Server:
    """A process that forks a new one for each call, so that no call can leave a trace in the next."""

    def __init__(self, control: socket.socket, status: Callable[[], int] = lambda: 1) -> None:
        self._control, self._status = control, status

    def call(self, call: Call) -> Any:
        with self._answered(call) as result:
            return result

    @contextlib.contextmanager
    def offshoot(self, call: Call) -> Iterator[Server]:
        """A worker that stays after this call, as the server of others that start from what it has loaded."""
        ours, theirs = socket.socketpair()
        with ours, theirs, self._answered(call, theirs.fileno()):
            theirs.close()
            yield Server(ours)

    @contextlib.contextmanager
    def _answered(self, call: Call, *control: int) -> Iterator[Any]:
        (ours, theirs), groups = Pipe(), list[int]()
        try:
            with contextlib.suppress(ConnectionError):
                with theirs:
                    socket.send_fds(self._control, [b"."], [theirs.fileno(), *control])
                setting = call.log, call.scratch, dict(os.environ), os.getcwd(), call.cores
                ours.send((pickle.dumps(call.function), *setting))
            yield _answer(ours, self._status, call, groups)
        finally:
            for group in groups:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)
            ours.close()


class Pool:
    """Servers that have done the slow imports and nothing else. None imports a runtime or runs users' code."""

    def __init__(self) -> None:
        self._servers: dict[Preloads, tuple[subprocess.Popen[bytes], Server]] = {}
        self._keeper = ThreadPoolExecutor(1)  # a server dies with the thread that started it

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        for process, server in self._servers.values():
            process.kill()
            server._control.close()
        for process, _server in self._servers.values():
            process.wait()
        self._keeper.shutdown()

    def server(self, preloads: Preloads, log: Path) -> Server:
        return self._keeper.submit(self._server, preloads, log).result()

    def _server(self, preloads: Preloads, log: Path) -> Server:
        if preloads not in self._servers or self._servers[preloads][0].poll() is not None:
            ours, theirs = socket.socketpair()
            # The current folder leaves the import path, where a user's onnx.py would get in the way (3.10 has no -P).
            code = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import serve; serve()"
            command = [sys.executable, "-uc", code]
            with theirs, log.open("ab") as sink:
                process = subprocess.Popen(
                    [*command, str(theirs.fileno()), str(os.getpid()), *preloads],
                    env=dict(one.split("=", 1) for one in preloads if "=" in one) | dict(os.environ),
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._servers[preloads] = process, Server(ours, process.wait)
        return self._servers[preloads][1]


def forked(function: Callable[[], T]) -> T:
    """Call a function in a copy of this process, so that neither a crash nor a change reaches the original."""
    with meanwhile(function) as result:
        return result()


@contextlib.contextmanager
def meanwhile(function: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """`forked`, with the caller going on until it asks for the result."""
    ours, theirs = Pipe()
    if gc.isenabled():
        gc.collect()  # or the child would, and a runtime's destructor there waits for threads that were not copied
    child = _fork(lambda: _work(theirs, function))
    theirs.close()
    try:
        with ours:
            yield lambda: _answer(ours, functools.partial(_status, child))
    finally:
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(child, os.WNOHANG)[0] == 0:
                os.kill(child, signal.SIGKILL)
                _status(child)


def serve() -> None:
    descriptor, parent, *preloads = sys.argv[1:]
    sys.argv = ["enginesmith"]  # research code parses the command line at import
    _die_with(int(parent))
    gc.disable()  # importing torch makes a million objects, which the collector would rescan all the while
    for name in (name for name in preloads if "=" not in name):
        try:
            found = pkgutil.resolve_name(name if ":" in name else f"{name}:")
        except ModuleNotFoundError as error:  # a job that needs a missing library will say so
            if str(error.name).startswith("enginesmith"):
                raise
            continue
        if callable(found):
            found()
    gc.set_threshold(50_000)
    gc.enable()
    _serve(int(descriptor))


def _serve(descriptor: int) -> NoReturn:
    gc.freeze()
    control = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps them
    while descriptors := socket.recv_fds(control, 1, 2, socket.MSG_CMSG_CLOEXEC)[1]:
        _fork(functools.partial(_mind, control, *descriptors))
        for one in descriptors:
            os.close(one)
    os._exit(0)


def _mind(control: socket.socket, descriptor: int, offshoot: int | None = None) -> None:
    """Stands between a server and one worker, to lead its process group and to tell how it died."""
    control.close()
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection = Connection(descriptor)
    connection.send(("group", os.getpid()))

    def work() -> None:
        _work(connection, lambda: _perform(*connection.recv()))
        if offshoot is not None:
            _serve(offshoot)

    status = _status(_fork(work))
    with contextlib.suppress(ConnectionError):
        connection.send(("died", status))


def _perform(function: bytes, log: Path, scratch: Path, variables: Any, folder: str, cores: list[int] | None) -> Any:
    if cores:
        os.sched_setaffinity(0, cores)
    if cores is not None and platform.libc_ver()[0] == "glibc":
        for parameter, value in _KEEP_MEMORY.items():
            ctypes.CDLL(None).mallopt(parameter, value)
    os.environ.clear()
    os.environ.update(variables, TMPDIR=str(scratch))
    os.chdir(folder)
    tempfile.tempdir = None
    with log.open("ab") as sink:
        for descriptor in (1, 2):
            os.dup2(sink.fileno(), descriptor)
    faulthandler.enable()
    try:
        return pickle.loads(function)()
    except ModuleNotFoundError as error:
        lacking = host.install_command(str(error.name).partition(".")[0])
        raise EnginesmithError(
            f"this step needs a full install of Enginesmith. The first package that it lacks: {lacking}"
        ) from error
    finally:
        user, system, *children, _ = os.times()
        print(f"[processor time: {user + children[0]:.1f} s, and {system + children[1]:.1f} s in the kernel]")


def _fork(function: Callable[[], None]) -> int:
    parent = os.getpid()
    sys.stdout.flush()
    if child := os.fork():
        return child
    try:
        _die_with(parent)
        function()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # some runtimes hang or crash while the interpreter shuts down


def _status(child: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _work(connection: Connection, function: Callable[[], Any]) -> None:
    global _parent
    _parent = connection
    answer: tuple[str, Any]
    try:
        answer = ("result", function())
    except BaseException as error:
        traceback.print_exc()
        answer = ("error", error if isinstance(error, EnginesmithError) else EnginesmithError(brief(error)))
    sys.stdout.flush()
    connection.send(answer)


def _answer(
    connection: Connection, status: Callable[[], int], call: Call | None = None, groups: list[int] | None = None
) -> Any:
    start = time.monotonic()
    while True:
        if call and not (ready := wait([connection, call.stop], max(start + call.timeout - time.monotonic(), 0))):
            raise WorkerLost(
                f"the worker gave no answer in {call.timeout:g} s and was stopped; `timeout` sets the limit"
            )
        if call and connection not in ready:
            raise KeyboardInterrupt
        try:
            kind, content = connection.recv()
        except (EOFError, OSError):
            kind, content = "died", status()
        if kind == "result":
            return content
        if kind in ("error", "died"):
            raise content if kind == "error" else WorkerLost(_cause_of_death(content))
        if kind == "group" and groups is not None:
            groups.append(content)
        else:
            (call.listener if call else progress)(*content)


def _cause_of_death(status: int) -> str:
    how = f"crashed ({signal.Signals(-status).name})" if status < 0 else f"exited with status {status}"
    return KILLED if status == -signal.SIGKILL else f"the worker {how}; its last words are in deploy.log"
