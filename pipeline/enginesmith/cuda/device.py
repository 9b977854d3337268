"""The few CUDA calls that the runner needs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from enginesmith.core.errors import EnginesmithError

NO_GPU = "needs an NVIDIA GPU and its driver"
ALIGNMENT = 256  # bytes; CUDA's own allocations have it, and runtimes count on it


class CudaError(EnginesmithError):
    pass


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    bus: str = ""

    @property
    def kind(self) -> str:
        """What a verified engine is tied to."""
        return f"{self.name} (SM{self.capability[0]}{self.capability[1]})"


class Device(Protocol):
    """One GPU, on its primary context. Pointers and handles are integers; every call needs `current()`."""

    card: Card
    index: int

    def current(self) -> AbstractContextManager[None]:
        """Make this the calling thread's device, and put the previous one back afterwards."""

    def allocate(self, size: int) -> int: ...

    def free(self, pointer: int) -> None: ...

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Page-locked host memory, as bytes."""

    def free_pinned(self, buffer: np.ndarray) -> None: ...

    def create_stream(self) -> int: ...

    def destroy_stream(self, stream: int) -> None: ...

    def synchronize(self, stream: int) -> None: ...

    def synchronize_all(self) -> None:
        """Wait for every stream of the context, other libraries' too."""

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """Within the card."""

    def upload(self, pointer: int, source: np.ndarray, stream: int) -> None: ...

    def download(self, destination: np.ndarray, pointer: int, stream: int) -> None: ...

    def create_event(self) -> int: ...

    def destroy_event(self, event: int) -> None: ...

    def record(self, event: int, stream: int) -> None: ...

    def wait(self, stream: int, event: int) -> None:
        """Hold back the later work of a stream, which may be another library's, until the event."""

    def synchronize_event(self, event: int) -> None: ...

    def elapsed_ms(self, start: int, stop: int) -> float: ...

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> int | None:
        """The work that `enqueue` issues as a CUDA graph, or None if it cannot be captured."""

    def launch(self, graph: int, stream: int) -> None: ...

    def destroy_graph(self, graph: int) -> None: ...

    def close(self) -> None: ...
