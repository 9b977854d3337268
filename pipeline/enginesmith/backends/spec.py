"""What a backend tells of itself. The rest of the code reads this, and never a backend's name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from typing_extensions import Self

from enginesmith.backends.passes import Passes
from enginesmith.backends.stack import install_command
from enginesmith.core import host, packages
from enginesmith.core.fields import Section
from enginesmith.core.records import Built, Capability, Signature
from enginesmith.core.targets import Setup

if TYPE_CHECKING:
    from enginesmith.core.samples import Arrays


@dataclass(frozen=True)
class Grids:
    """Where a runtime wants Q/DQ pairs. They always stand on the inputs and weights of products, and on skips."""

    symmetric: bool
    """int8 activations with no zero point, in place of uint8."""
    top: int
    """The largest weight. CPUs without VNNI add two products in 16 bits, and saturate with more than 63."""
    integer_results: bool = False
    """A pair after each convolution too, and int32 biases."""
    stationary: bool = False
    """For a runtime that fuses pairs only where they stand: one before a MaxPool, and no zero point on a lone skip."""
    as_images: bool = False
    """Linear layers are faster as 1x1 convolutions."""
    integer_scores: bool = False
    """Attention's product of queries and keys is faster in INT8."""
    floating: bool = False
    """The levels are those of FP8 (E4M3), and not whole numbers."""
    by_channel: bool = False
    """It can round an image with a step for each channel, inside the layer that makes the image."""


@dataclass(frozen=True)
class Form:
    """The graph that a backend takes for one precision on one kind of device."""

    graph: Literal["float", "rounded", "quantised", "blocks"] = "float"
    """As it is; computing in a narrow float; with Q/DQ pairs; or with only its weights quantised, block by block."""
    grids: Grids | None = None
    simulated: bool = False
    """Candidates are judged by a simulation on the CPU, and not by the backend's own runtime there."""
    in_ir: bool = False
    """The lower precision is in an OpenVINO file beside the float graph, and NNCF is tried first."""
    half_around: bool = False
    """What is not quantised may run in FP16."""
    element: str = "FLOAT16"
    """ONNX's name of the type that a rounded graph computes in."""
    wide: frozenset[str] = frozenset()
    """The operators that the backend lacks in that type."""
    opset: int = 0
    """The graph is raised to at least this one."""


@dataclass(frozen=True)
class Backend:
    name: str
    wheels: tuple[str, ...]
    """Any one of these distributions provides it."""
    driver: str
    """The module that is its `Driver`. It is imported on first use."""
    forms: Mapping[tuple[str, str], Form | str]
    """By kind of device, the default first, and precision. A text says why there is none."""
    options: type[Section] = Section
    run_time_options: frozenset[str] = frozenset()
    """The options that act when an engine is opened, and so need no new build."""
    relaxed: Callable[[Setup], bool] = lambda _: False
    """Whether its options let an FP32 engine compute in fewer bits."""
    objection: Callable[[Setup], str | None] = lambda _: None
    """Why a target's options do not go with its precision."""
    tied_to: Callable[[Any], set[str]] = lambda _: set()
    """With these options, whether an engine needs the `version` and the type of `card` that built it."""
    challengers: Callable[[Setup, bool], list[dict[str, Any]]] = lambda *_: []
    """Changes of options for `tune` to race: for latency, or with True for throughput."""
    matrices: Path | None = None
    """The folder of its operator matrices. Without one, the build finds the gaps."""
    without_passes: tuple[str, ...] = ()
    with_passes: tuple[str, ...] = ()
    """Speed passes that a backend gets only by asking."""
    passes: Callable[[Setup], Passes] = lambda _: Passes()
    """What one device and precision add to those."""
    domain: str | None = None
    """Of its own ONNX operators."""
    suffixes: tuple[str, ...] = ()
    """Of the bare files that `bench` gives to it."""
    servers: Mapping[str, str] = field(default_factory=dict)
    """The model servers that take its engines, each with the line that names it in that server's config."""
    needs_gpu: bool = False
    """Even to build."""
    runs_graphs: bool = False
    """The ONNX graph is the engine, and its runtime may compute FP16 in a wider type, which hides overflow."""
    strict_grids: bool = False
    """It computes something else for Q/DQ with zero points, uint8 or a quantised bias."""

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(device for device, _ in self.forms))

    def passes_for(self, setup: Setup) -> Passes:
        own = self.passes(setup)
        return Passes((*self.with_passes, *own.asked), (*self.without_passes, *own.without), own.costs)

    def installed(self) -> dict[str, str]:
        """The versions of its wheels, found without importing them."""
        return {wheel: version for wheel in self.wheels if (version := packages.version(wheel))}

    def version(self) -> str | None:
        return next(iter(self.installed().values()), None)

    def setup(self, **options: Any) -> Setup:
        """In FP32, on its default device."""
        return Setup(backend=self.name, device=self.devices[0], options=self.options.model_construct(**options))

    def missing(self) -> Capability:
        driver = "an NVIDIA GPU and " if self.needs_gpu and not host.has_driver() else ""
        return Capability(reason=f"needs {driver}the {self.wheels[0]} package: {install_command(self.wheels[0])}")


class Driver(Protocol):
    """With `runs_graphs` it needs no `build`. docs/architecture.md lists the functions that it may add."""

    def probe(self, setup: Setup) -> Capability: ...

    def build(self, graph: Path, folder: Path, setup: Setup, signature: Signature) -> Built: ...

    def open_artifact(self, artifact: Path, setup: Setup, throughput: bool = False) -> Runner: ...


class Runner:
    """An open engine: named arrays in, named arrays that the caller owns out. Calls are thread-safe."""

    concurrency = 1
    """How many calls can usefully run at once."""

    def __call__(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def details(self) -> dict[str, Any]:
        """What the runtime says that it really uses."""
        return {}

    def input_shapes(self) -> dict[str, tuple[str, list[int | None]]]:
        """Each input's type and shape as the file declares it, with None for a dynamic size."""
        raise NotImplementedError

    def device_times(self, inputs: Arrays) -> dict[str, float] | None:
        """Make one call and give the milliseconds of its parts on the GPU; None on a CPU."""
        return None

    def close(self) -> None:
        """Most runtimes free an engine with its last reference, which a call in another thread may still hold."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
