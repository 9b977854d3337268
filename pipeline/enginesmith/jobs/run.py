"""What the stages of one run share: the cache, the log, worker processes and the user's view of progress."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from enginesmith.core import host
from enginesmith.jobs import workers
from enginesmith.jobs.cache import Cache, Entry, R
from enginesmith.jobs.reads import Reads

_MODEL_JOBS = "frontend."
_GRAPH_JOBS = ("stages.lowering", "compiler.", "stages.explain")
FOLDER = object()  # among a stage's arguments, stands for the folder that it writes


class Progress:
    """Told of each step. This one keeps quiet; the command line has its own."""

    def start(self, step: str) -> None: ...

    def update(self, text: str, share: float | None) -> None: ...

    def finish(self, step: str, seconds: float, note: str, failed: bool) -> None: ...


@contextlib.contextmanager
def started(
    progress: Progress, name: str, timeout: float = 7200, force: bool = False, pool: workers.Pool | None = None
) -> Iterator[Run]:
    """A run with its own workers, or on a pool that the caller keeps for several."""
    with Cache(force=force) as cache, contextlib.nullcontext(pool) if pool else workers.Pool() as processes:
        yield Run(cache, processes, progress, name, timeout)


class Run:
    def __init__(self, cache: Cache, pool: workers.Pool, progress: Progress, name: str, timeout: float) -> None:
        self.cache, self.pool, self.progress, self.name = cache, pool, progress, name
        self.timeout = timeout
        self.deadline: float | None = None  # on the monotonic clock, for all steps together
        self.log = cache.scratch / "deploy.log"
        self.log.write_bytes(b"")
        self._title = ""

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[list[str]]:
        """Notes added to the list are shown when the step ends."""
        notes: list[str] = []
        start, failed = time.monotonic(), True
        self._title = title
        self.progress.start(title)
        try:
            yield notes
            failed = False
        finally:
            self.progress.finish(title, time.monotonic() - start, ", ".join(filter(None, notes)), failed)

    def call(self, job: str, *args: Any, tracked: bool = False) -> Any:
        """Run `module:function` of this package in a worker process. A tracked job also gives what it read."""
        kind: workers.Kind = "graph" if job.startswith(_GRAPH_JOBS) else "runtime"
        if job.startswith(_MODEL_JOBS):
            kind = "graph" if args[0].model.kind == "onnx" else "torch"
        with self.log.open("a", encoding="utf-8") as log:
            print(f"\n==== {self._title} ({job})", file=log)
        function, args = ("jobs.reads:tracked", (f"enginesmith.{job}", *args)) if tracked else (job, args)
        timeout = self.timeout if self.deadline is None else max(min(self.timeout, self.deadline - time.monotonic()), 0)
        work = workers.Job(f"enginesmith.{function}", args, self.log, self.cache.scratch)
        return self.pool.call(work, kind, timeout, self.progress.update)

    def stage(
        self,
        title: str,
        parts: dict[str, Any],
        kind: type[R],
        job: str,
        *args: Any,
        libraries: tuple[str, ...] = (),
        runs_user_code: bool = False,
        reusable: Callable[[R], bool] = lambda _: True,
    ) -> Entry[R]:
        """A cached job. `parts` must hold all that its result depends on, apart from files that users' code reads."""

        def produce(folder: Path) -> tuple[R, Reads | None]:
            given = [folder if arg is FOLDER else arg for arg in args]
            if runs_user_code:
                return self.call(job, *given, tracked=True)
            return self.call(job, *given), None

        versions = {
            name: version for name, version in host.versions().items() if name.startswith(("numpy", "onnx", *libraries))
        }
        with self.step(title) as notes:
            stage = title.rpartition(": ")[2].split()[0]
            entry = self.cache.stage(
                stage, f"{self.name} {title}", parts | {"library versions": versions}, kind, produce, reusable
            )
            notes.append(entry.note)
        return entry
