"""Which jobs may run at the same time."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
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
        self._cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
        self._changed, self._order = threading.Condition(), itertools.count()
        self._waiting: set[tuple[int, int]] = set()
        self._running: dict[tuple[int, int], float] = {}
        self._shares: dict[tuple[int, int], int] = {}
        self.shares = 1
        """Into how many the cores are divided. Runtimes' threads that compete for a core waste a third of its time."""

    @contextlib.contextmanager
    def turn(self, rank: int, memory: float = math.inf) -> Iterator[list[int]]:
        """Wait for room, and give the cores to keep to, if any. With no `memory`, the job has the host to itself."""
        ticket = rank, next(self._order)
        shares = 1 if memory == math.inf else min(self.shares, self.width, len(self._cores) or 1)

        def due() -> bool:
            fits = len(self._running) < self.width and memory + sum(self._running.values()) <= self._room
            return ticket == min(self._waiting) and (fits or not self._running)

        try:
            with self._changed:
                self._waiting.add(ticket)
                self._changed.wait_for(due)
                self._waiting.remove(ticket)
                self._running[ticket] = memory
                self._shares[ticket] = share = min(range(shares), key=list(self._shares.values()).count)
                self._changed.notify_all()
            size = len(self._cores) // shares  # always the same, since a thread count can change the last digits
            yield self._cores[share * size :][:size] if shares > 1 else []
        finally:
            with self._changed:
                self._waiting.discard(ticket)
                self._running.pop(ticket, None)
                self._shares.pop(ticket, None)
                self._changed.notify_all()
