"""Which jobs may run at the same time."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Iterator

from enginesmith.core import host
from enginesmith.core.errors import ConfigError


class Scheduler:
    """One job for each core, while their memory fits. A job that is too large for that runs by itself."""

    def __init__(self) -> None:
        given = os.environ.get("ENGINESMITH_JOBS") or str(host.cores())
        if not given.isdecimal() or not int(given):
            raise ConfigError(f"ENGINESMITH_JOBS is '{given}'; give the number of jobs that may run at once")
        self.width, self._room = int(given), 0.7 * host.free_memory()
        self._changed, self._order = threading.Condition(), itertools.count()
        self._waiting: set[tuple[int, int]] = set()
        self._running: dict[tuple[int, int], float] = {}

    @contextlib.contextmanager
    def turn(self, rank: int, memory: float = math.inf) -> Iterator[None]:
        """Wait for room. With no `memory`, the job has the host to itself."""
        ticket = rank, next(self._order)

        def due() -> bool:
            fits = len(self._running) < self.width and memory + sum(self._running.values()) <= self._room
            return ticket == min(self._waiting) and (fits or not self._running)

        try:
            with self._changed:
                self._waiting.add(ticket)
                self._changed.wait_for(due)
                self._waiting.remove(ticket)
                self._running[ticket] = memory
                self._changed.notify_all()
            yield
        finally:
            with self._changed:
                self._waiting.discard(ticket)
                self._running.pop(ticket, None)
                self._changed.notify_all()
