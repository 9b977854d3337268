"""What stages hand to each other, and what report.json holds."""

from __future__ import annotations

import datetime
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import Self

from enginesmith.core import formulas
from enginesmith.core.errors import EnginesmithError, brief, location
from enginesmith.core.generation import Generation
from enginesmith.core.targets import Dim

Point = dict[str, int]  # a value for each named size


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Stored(Record):
    """A record that is a file of its own, and so has a format version."""

    format: int = 1
    NEWEST: ClassVar[int] = 1

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = path.read_bytes()
            version = Stored.model_validate_json(content).format
            if version > cls.NEWEST:
                raise EnginesmithError(f"{path} has format {version}, from a later release; upgrade Enginesmith")
            return cls.model_validate_json(content, context={"stored": True})
        except (OSError, ValidationError) as error:
            raise EnginesmithError(f"{path} cannot be read ({brief(error, 160)}); deploy again") from error


class TensorSpec(Record):
    name: str
    dtype: str
    shape: list[int | str]
    range: tuple[int | float, int | float] | None = None
    noise: bool = Field(default=False, exclude_if=lambda noise: not noise)
    """It stands for the model's random numbers, and takes values from the standard normal distribution."""

    def at(self, point: Point) -> tuple[int, ...]:
        return tuple(formulas.value(size, point) for size in self.shape)


class Steps(Record):
    """What an engine does around its model, as far as its callers and its judges need to know."""

    frames: bool = False
    """It takes `image`: uint8 RGB frames."""
    after: str | None = None
    """detections, top_k, segments or embedding."""
    classes: int | None = None
    """How many the model tells apart."""
    min_score: float | None = None
    iou: float | None = None


class Signature(Record):
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    dims: dict[str, Dim] = {}
    steps: Steps = Steps()
    state: dict[str, str] = {}
    """By input, the output whose last value it takes in a session."""
    generation: Generation | None = None

    def narrowed(self, dims: Mapping[str, Dim]) -> Signature:
        return self.model_copy(update={"dims": {**self.dims, **dims}})

    @property
    def source(self) -> list[str]:
        """The inputs of a generating model's encoder."""
        return self.generation.source if self.generation else []

    @property
    def batch(self) -> str | None:
        """The size that counts samples: one called batch, or else one that leads every input."""
        leading = {spec.shape[0] if spec.shape else None for spec in self.inputs}
        only = leading.pop() if len(leading) == 1 else None
        return "batch" if "batch" in self.dims else only if isinstance(only, str) and only.isidentifier() else None

    @property
    def has_formulas(self) -> bool:
        return any(formulas.is_derived(size) for spec in self.inputs for size in spec.shape)

    def count(self, point: Point) -> int:
        """How many samples a call at these sizes holds."""
        if self.batch:
            return point[self.batch]
        leading = {spec.at(point)[0] if len(spec.shape) > 1 else 1 for spec in self.inputs}
        return leading.pop() if len(leading) == 1 else 1


class Repair(Record):
    name: str
    detail: str
    source: str | None = None


class Finding(Record):
    """A gap: the backend would refuse the node, or compute it wrongly."""

    backend: str
    op: str
    node: str
    module: str | None = None
    source: str | None = None
    reason: str
    resolution: Literal["rewritten", "plugin", "unresolved", "unknown"]
    rewrite: str | None = None
    advice: str | None = None

    def __str__(self) -> str:
        where = location(self.module, self.source) or f" (node {self.node})"
        return f"{self.op}{where}: {self.reason}" + (f". {self.advice}" if self.advice else "")


class Part(Record):
    """Values of an output that share a scale: all of them, or those at some positions along an axis."""

    axis: int | None = None
    positions: list[int] = []
    low: float
    high: float
    """The extremes that the reference gave there, without fill values."""
    noise: float
    """How far rounding alone moves them."""


class Grid(Record):
    """The values that a quantised tensor can take."""

    low: float
    high: float
    step: float


class Exported(Record):
    """The model as every later stage knows it."""

    signature: Signature
    route: str
    repairs: list[Repair] = []
    noise: dict[str, float] = {}
    """How far each output of the model moves under rounding alone."""
    parts: dict[str, list[Part]] = {}
    quantiser: str | None = None
    """The first node that quantises, in a model that came quantised."""
    learnt: list[Grid] = []
    """Where a model was quantised in PyTorch. Its graph clips to the ends of each, and does not round."""
    classes: list[str] = []
    """Their names, where the model's source knows them."""
    stand_ins: list[str] = []
    warnings: list[str] = []
    weights_hash: str = ""
    created: float = Field(default_factory=time.time)


class Skeleton(Stored):
    """bundle/skeleton.json, which goes with the exporter's graph without its weights."""

    weights: dict[str, str] = {}
    """By initializer, the model's tensor that fills it."""
    baked: dict[str, str] = {}
    """By source line, a hash of the tensors' values that became constants there."""
    points: list[Point] = []
    """The sizes at which the export had cause to test the graph."""
    counters: dict[str, int] = {}
    """Where the numbering of new nodes and values goes on."""
    unfit: str | None = None
    """Why there is no graph."""


class Prepared(Record):
    """The data stage's sets."""

    counts: dict[str, int] = {}
    labelled: bool = False
    parts: dict[str, list[Part]] = {}
    """The export's, widened by what the model gives on this data."""
    preprocess: dict[str, Any] = {}
    stand_ins: list[str] = []
    warnings: list[str] = []


class Origin(Record):
    """The photograph that a sample was made from."""

    path: str
    spans: list[list[int]] = []
    """Where it lies in the engine's input, down and across, if that is known."""


class PreparedSet(Prepared):
    origins: dict[str, Origin] = {}
    """Of the evaluation samples, by their digests."""
    digests: list[str] = []
    """Of each sample, to find those that two sets share."""
    white: int = 0
    """The value taken for white in images of more than 8 bits, if there are any."""


class Lowered(Record):
    """A graph that a backend can take, unless a finding is unresolved."""

    findings: list[Finding] = []
    replaceable: list[str] = []
    """The built-in rewrites that acted, where their operator has another."""
    passes: dict[str, int] = {}
    added_bytes: int = 0
    unfit: str | None = None
    """Why the graph with the speed passes will not do."""


class Survey(Record):
    """What running a float graph has shown of its nodes."""

    work: dict[str, int] = {}
    """Each product's multiply-adds."""
    unsafe: list[str] = []
    """The nodes whose values FP16 cannot hold."""


class Reduced(Record):
    """How a graph came to its precision."""

    recipe: str
    keep_fp32: list[str] = []
    """The layers left in float, in the form that a target's `keep_fp32` takes."""
    share: float | None = None
    """Of the multiply-adds that are quantised, or of the weights where only those are."""
    int8_share: float | None = None
    """The same, for INT8 alone."""
    error: float | None = None
    most_sensitive: list[str] = []
    tried: list[dict[str, Any]] = []
    seconds: float = 0
    cut_short: bool = False
    """The time limit ended the search, so another run may make another graph."""


class Capability(Record):
    """What this host can do for a target."""

    version: str | None = None
    build: bool = False
    run: bool = False
    reason: str | None = None
    hardware: str | None = None


class Built(Record):
    file: str
    reason: str | None = None
    """Why this host's card cannot run it."""


class OutputParity(Record):
    error: float | None
    """None where there is no finite figure: another shape, or NaN."""
    limit: float | None
    """None where the task metric decides."""
    dims: Point = {}


class Parity(Record):
    measure: str = ""
    error: float | None = None
    outputs: dict[str, OutputParity] = {}
    shapes: list[Point] = []
    samples: int = 0
    ran_on: str = ""
    notes: list[str] = []


class TaskAccuracy(Record):
    metric: str = ""
    samples: int = 0
    reference: float | None = None
    engine: float | None = None
    drop: float | None = None
    drop_interval: tuple[float, float] | None = None
    """95% confidence."""
    max_drop: float | None = None


class Example(Record):
    """An evaluation sample with two answers, each an .npz file in base64."""

    digest: str
    kind: str
    disagreement: float
    reference: str
    engine: str


class Photograph(Record):
    """A picture of the reference's answer beside a target's."""

    target: str
    name: str
    file: str
    disagreement: float


class Verdict(Record):
    examples: list[Example] = []
    failure: str | None = None
    parity: Parity = Parity()
    accuracy: TaskAccuracy = TaskAccuracy()
    runtime: dict[str, Any] = {}


class Percentiles(Record):
    p50: float
    p90: float
    p99: float
    min: float
    max: float
    mean: float
    std: float


class Timing(Record):
    dims: Point
    concurrency: int = 1
    iterations: int
    latency_ms: Percentiles | None
    """None for concurrent calls, which wait for each other."""
    compute_ms: Percentiles | None = None
    throughput_per_s: float
    first_token_ms: Percentiles | None = None
    """In generation. `latency_ms` is then the time for each further token, and throughput counts tokens."""
    notes: list[str] = []


class Measured(Record):
    timings: list[Timing] = []
    load_ms: float | None = None
    first_call_ms: float | None = None
    peak_memory_bytes: int | None = None
    conditions: dict[str, Any] = {}


class Layer(Record):
    op: str
    module: str | None
    source: str | None
    value: float


class Explanation(Record):
    ran_on: str
    compared: int = 0
    first_miss: Layer | None = None
    """With its error."""
    times: list[Layer] = []
    """With their milliseconds, slowest first."""


class Trial(Record):
    change: str
    gain: float
    """The default's time over this one's."""
    won: bool


class Tuning(Record):
    options: dict[str, Any] = {}
    """The winners. They hold on the processor that they were raced on."""
    cpu: dict[str, Any] = {}
    trials: list[Trial] = []


class TargetReport(Record):
    name: str
    backend: str
    precision: str
    device: str
    optional: bool = False
    gpu: str | None = None
    max_latency_ms: float | None = None
    tune: bool | float | None = None
    status: Literal["verified", "built", "skipped", "failed"]
    reason: str | None = None
    artifact: str | None = None
    graph: str | None = None
    stand_ins: list[str] = []
    dims: dict[str, Dim] = {}
    options: dict[str, Any] = {}
    version: str | None = None
    hardware: str | None = None
    node: dict[str, Any] = {}
    """The node of a fleet that made it, where that was not the report's `host`."""
    files: dict[str, str] = {}
    """The SHA-256 of each file of the artifact."""
    graph_files: dict[str, str] = {}
    size_bytes: int | None = None
    passes: dict[str, int] = {}
    added_bytes: int = 0
    """What the speed passes add to the FP32 graph's weights."""
    refit: Literal["refitted", "rebuilt"] | None = None
    refit_reason: str | None = None
    """Why it was rebuilt."""
    reduction: Reduced | None = None
    tuning: Tuning | None = None
    runtime: dict[str, Any] = {}
    parity: Parity = Parity()
    accuracy: TaskAccuracy = TaskAccuracy()
    benchmarks: list[Timing] = []
    load_ms: float | None = None
    first_call_ms: float | None = None
    peak_memory_bytes: int | None = None
    conditions: dict[str, Any] = {}


class Report(Stored):
    """Format 2 has the same fields. It marks a folder that a release which knows only format 1 would misread."""

    NEWEST: ClassVar[int] = 2
    name: str
    status: Literal["passed", "failed"] = "failed"
    reason: str | None = None
    stand_ins: list[str] = []
    recommended: str | None = None
    recommended_for_throughput: str | None = None
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    dims: dict[str, Dim] = {}
    steps: Steps = Steps()
    state: dict[str, str] = {}
    generation: Generation | None = None
    classes: list[str] = []
    """The name of each label, where known."""
    photographs: list[Photograph] = []
    route: str | None = None
    repairs: list[Repair] = []
    findings: list[Finding] = []
    targets: list[TargetReport] = []
    baselines: dict[str, list[Timing]] = {}
    """Eager PyTorch, by device."""
    preprocess: dict[str, Any] = {}
    warnings: list[str] = []
    host: dict[str, Any] = {}
    model_hash: str | None = None
    created: str = Field(
        default_factory=lambda: datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    )
    seconds: float = 0
    files: list[str] = []
    """Everything that the run wrote beside this file. Nothing else is ever deleted."""

    @property
    def signature(self) -> Signature:
        return Signature(**{name: getattr(self, name) for name in Signature.model_fields})
