"""What the jobs of one run share: the cache, the log, worker processes and the user's view of progress."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, TypeVar

from enginesmith.core import storage
from enginesmith.core.errors import WorkerLost
from enginesmith.jobs import reads, workers
from enginesmith.jobs.cache import Cache, Entry
from enginesmith.jobs.job import Job, R, with_leaves
from enginesmith.jobs.scheduler import Scheduler

T = TypeVar("T")
Answer = tuple[R, reads.Reads | None]
_LEAST_MEMORY, _COPIES = 1 << 30, 12  # a job is taken to need this much, and this many times its largest file


class Progress:
    """Told of each step; several can be under way at once. This one keeps quiet, and the command line has its own."""

    def update(self, step: str, text: str = "", share: float | None = None) -> None: ...

    def finish(self, step: str, seconds: float, note: str, failed: bool) -> None: ...


@contextlib.contextmanager
def started(
    progress: Progress, name: str, timeout: float = 7200, force: bool = False, pool: workers.Pool | None = None
) -> Iterator[Run]:
    """A run with its own workers, or on a pool that the caller keeps for several."""
    with Cache(force=force) as cache, contextlib.nullcontext(pool) if pool else workers.Pool() as processes:
        run = Run(cache, processes, progress, name, timeout)
        with run.bases, run.stopped, run.stop:
            yield run


class Run:
    def __init__(self, cache: Cache, pool: workers.Pool, progress: Progress, name: str, timeout: float) -> None:
        self.cache, self.pool, self.progress, self.name, self.timeout = cache, pool, progress, name, timeout
        self.deadline = math.inf  # on the monotonic clock, for all steps together
        self.proves_anew = False
        self.bases = contextlib.ExitStack()
        """Closing it frees what `Job.base` has loaded."""
        self.stopped, self.stop = Pipe(duplex=False)
        self.log = cache.scratch / "deploy.log"
        self.log.write_bytes(b"")
        self.scheduler, self._lock, self._done = Scheduler(), threading.Lock(), dict[str, Future[Any]]()

    def note(self, text: str) -> None:
        with self._lock, self.log.open("a", encoding="utf-8") as log:
            print(text, file=log)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[list[str]]:
        """Notes added to the list are shown when the step ends."""
        notes: list[str] = []
        start, failed = time.monotonic(), True
        self.progress.update(title)
        try:
            yield notes
            failed = False
        finally:
            self.progress.finish(title, time.monotonic() - start, ", ".join(filter(None, notes)), failed)

    def together(self, functions: Iterable[Any]) -> list[Any]:
        """Call each in a thread of its own, so that their jobs run side by side."""
        with ThreadPoolExecutor(len(functions := list(functions)) or 1) as threads:
            try:
                return [future.result() for future in [threads.submit(function) for function in functions]]
            except KeyboardInterrupt:
                self.stop.send_bytes(b"")
                raise

    def do(self, job: Job[R], title: str = "") -> Entry[R]:
        """The job's result and files: from the cache, from an equal job of this run, or from a worker."""
        needs, waits, start, note = job.needs(), list[float](), time.monotonic(), None
        try:
            if needs.keeps is None:
                entry = Entry(self._perform(job, title, waits, self.cache.scratch)[0])
            else:
                entry = self._cached(job, title, waits, needs.keeps)
            note = entry.note
            return entry
        finally:
            if title:
                seconds = time.monotonic() - start - sum(waits) if waits else 0.0
                self.progress.finish(title, seconds, note or "", note is None)

    def _cached(self, job: Job[R], title: str, waits: list[float], kind: type[Any]) -> Entry[R]:
        parts, stage, mine = job.key(self.cache.hash), type(job).__name__.lower(), list[bool]()

        def look_up() -> Entry[R]:
            mine.append(True)
            produce = functools.partial(self._perform, job, title, waits)
            reusable = (lambda _: False) if self.proves_anew and job.needs().proof else job.reusable
            return self.cache.stage(stage, f"{self.name} {title}", parts, kind, produce, reusable)

        entry = self._once(storage.value_hash([stage, parts]), look_up)
        return entry if mine or entry.note == "cached" else dataclasses.replace(entry, note="shared")

    def _once(self, key: str, function: Callable[[], T]) -> T:
        if (future := self._done.setdefault(key, new := Future[T]())) is new:
            try:
                new.set_result(function())
            except BaseException as error:
                new.set_exception(error)
        result: T = future.result()
        return result

    def _perform(self, job: Job[R], title: str, waits: list[float], folder: Path) -> Answer[R]:
        needs, sizes = job.needs(), [0]
        if not needs.workers:
            return job.run(folder), None
        servers = [self.pool.server(preloads, self.log) for preloads in needs.workers]
        with_leaves(job, lambda leaf: sizes.append(leaf.largest) if isinstance(leaf, storage.Files) else leaf)
        memory, asked = math.inf if needs.alone else _LEAST_MEMORY + _COPIES * max(sizes), time.monotonic()
        while True:
            try:
                with self.scheduler.turn(needs.rank, memory) as cores:
                    waits.append(time.monotonic() - asked)
                    return self.call(job, title, folder, servers[0], cores)
            except WorkerLost as error:  # the memory that it lacked may have been a neighbour's
                if str(error) != workers.KILLED or memory == math.inf or self.scheduler.width == 1:
                    raise
                memory, asked = math.inf, time.monotonic()
                for stale in storage.files_in(folder) if needs.keeps else ():
                    (folder / stale).unlink()

    def call(self, job: Job[R], title: str, folder: Path, server: workers.Server, cores: list[int]) -> Answer[R]:
        if self.stopped.poll():
            raise KeyboardInterrupt
        log = self.cache.scratch / f"{threading.get_ident()}.log"
        log.write_bytes(b"")
        listener = functools.partial(self.progress.update, title) if title else lambda *_: None
        listener("", None)

        def call_of(one: Job[Any], cores: list[int] | None) -> workers.Call:
            function = functools.partial(reads.tracked, one.run, folder, one.needs().user_code)
            timeout = max(min(self.timeout, self.deadline - time.monotonic()), 0)
            return workers.Call(function, log, self.cache.scratch, timeout, listener, self.stopped, cores)

        try:
            if (base := job.base()) is not None:
                key = storage.value_hash(base.key(self.cache.hash))
                server = self._once(key, lambda: self.bases.enter_context(server.offshoot(call_of(base, []))))
            answer: Answer[R] = server.call(call_of(job, None if job.needs().alone else cores))
            return answer
        finally:
            self.note(f"\n==== {title} ({type(job).__name__})\n{log.read_text('utf-8', 'replace')}".rstrip())
