"""Targets, the sizes that they cover, and each backend's options."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from enginesmith.core.fields import BackendName, Existing, Name, OrOne, Precision, Section, Text, misfit, one_of

Compatibility = Literal["none", "ampere_plus", "same_compute_capability"]
CudaBinding = Literal["cuda-bindings", "pycuda"]
GraphLevel = Literal["disable", "basic", "extended", "all"]
ComputeType = Literal["f32", "bf16", "f16"]

TUNE_SECONDS = 30
RESERVED_NAMES = {"bundle", "hosts", "failed", "stand-ins", "report.json", "report.html", "deploy.log"}


class Dim(Section):
    min: PositiveInt
    """The smallest size that engines accept."""
    opt: Annotated[list[PositiveInt], OrOne] = []
    """The size to optimise for (default: `min`). A list gives TensorRT one profile for each."""
    max: PositiveInt
    """The largest size that engines accept."""
    multiple_of: PositiveInt = 1
    """Sizes must divide by this."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        self.opt = self.opt or [self.min]
        if not self.min <= min(self.opt) <= max(self.opt) <= self.max:
            raise misfit(f"needs min <= opt <= max, and has {self.min}, {self.opt[0]}, {self.max}")
        if any(size % self.multiple_of for size in (self.min, *self.opt, self.max)):
            raise misfit(f"min, opt and max must be multiples of {self.multiple_of}", "multiple_of")
        return self

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.multiple_of)

    def __str__(self) -> str:
        return f"{self.min} to {self.max}" + (f" in steps of {self.multiple_of}" if self.multiple_of > 1 else "")


class OnnxRuntimeOptions(Section):
    threads: PositiveInt | None = None
    """Threads for one call (default: one for each core)."""
    optimization_level: Annotated[GraphLevel, one_of(GraphLevel)] = "all"
    """How far ONNX Runtime optimises the graph when it loads it."""
    tf32: bool = False
    """On CUDA, let FP32 products round their inputs to 10 bits."""


class OpenVinoOptions(Section):
    threads: PositiveInt | None = None
    """CPU threads (default: OpenVINO's choice)."""
    streams: PositiveInt | None = None
    """Calls that run at once when throughput is measured (default: OpenVINO's choice)."""
    inference_precision: Annotated[ComputeType, one_of(ComputeType)] | None = None
    """What float layers compute in (default: f32, or f16 for FP16 and INT8 targets off the CPU)."""


class TensorRtOptions(Section):
    workspace: ByteSize | None = None
    """The builder's scratch memory, such as `4GiB` (default: all of the GPU's)."""
    tf32: bool = False
    """Let FP32 products round their inputs to 10 bits."""
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    """0 to 5; higher levels search longer (default: 3)."""
    hardware_compatibility: Annotated[Compatibility, one_of(Compatibility)] = "none"
    """Which other GPUs can load the plan."""
    version_compatible: bool = False
    """Let later TensorRT releases load the plan."""
    plugins: Annotated[list[Existing], OrOne] = []
    """Plugin libraries, loaded for check, build and run."""
    streams: Annotated[int, Field(ge=1, le=16)] = 1
    """Calls that can run at once, each with its own context and stream."""
    cuda_graph: bool = True
    """Replay calls of one shape as a CUDA graph, where the engine can be captured."""
    cuda_binding: Annotated[CudaBinding, one_of(CudaBinding)] = "cuda-bindings"
    """The library that handles GPU memory and streams."""


class TensorRtRtxOptions(TensorRtOptions):
    compute_capabilities: Annotated[list[Text], OrOne] = []
    """The GPUs that the plan covers, such as `[8.6, 8.9]` or `[current]` (default: 8.6, 8.9 and 12.0)."""

    @field_validator("compute_capabilities")
    @classmethod
    def _enum_names(cls, given: list[str]) -> list[str]:
        names = [re.sub(r"^(?:SM_?)?(\d+)\.?(\d)$", r"SM\1\2", text.upper()) for text in given]
        for index, name in enumerate(names):
            if not re.fullmatch(r"SM\d{2,3}|CURRENT", name):
                raise misfit(f"'{given[index]}' is not a compute capability; write it like 8.6, or current", index)
        return names


OPTIONS: dict[str, type[Section]] = {
    "onnxruntime": OnnxRuntimeOptions,
    "openvino": OpenVinoOptions,
    "tensorrt": TensorRtOptions,
    "tensorrt-rtx": TensorRtRtxOptions,
}
DEVICES = {"onnxruntime": ("cpu", "cuda"), "openvino": ("cpu", "gpu", "npu")}


class Target(Section):
    backend: Annotated[BackendName, one_of(BackendName)]
    """onnxruntime, openvino, tensorrt or tensorrt-rtx."""
    precision: Annotated[Precision, one_of(Precision)] = "fp32"
    """fp32, fp16 or int8."""
    name: Name = ""
    """The target's folder (default: backend-precision, or backend-device-precision)."""
    device: str = ""
    """cpu, cuda[:N], or OpenVINO's gpu and npu (default: cuda for TensorRT, else cpu)."""
    gpu: Text | None = None
    """Build only on a card of this type, such as A100."""
    optional: bool = False
    """May be skipped on a host that can't build it. It may not fail."""
    dims: dict[str, Dim] = {}
    """Narrows the model's `dims`."""
    keep_fp32: Annotated[list[Text], OrOne] = []
    """PyTorch modules (with wildcards) or ONNX operator types that stay in FP32."""
    max_latency_ms: PositiveFloat | None = None
    """The target fails when its median latency at the `opt` sizes is higher."""
    tune: StrictBool | PositiveFloat | None = None
    """Replaces the config's `tune` for this target."""
    options: Any = Field(default={}, validate_default=True)
    """The backend's own options."""

    @field_validator("options", mode="before")
    @classmethod
    def _typed_options(cls, given: Any, info: ValidationInfo) -> Any:
        backend = info.data.get("backend")
        return OPTIONS[backend].model_validate(given, context=info.context) if backend else given

    @model_validator(mode="after")
    def _defaults(self) -> Self:
        kinds = DEVICES.get(self.backend, ("cuda",))
        self.device = self.device.strip().lower() or kinds[0]
        if not re.fullmatch(r"cpu|npu|gpu([.:]\d+)?|cuda(:\d+)?", self.device) or self.device_kind not in kinds:
            raise misfit(f"{self.backend} runs on {' or '.join(kinds)}, not on '{self.device}'", "device")
        if self.gpu and self.device_kind != "cuda":
            raise misfit("names a type of NVIDIA card, so it needs device: cuda", "gpu")
        if (self.backend, self.device_kind, self.precision) == ("onnxruntime", "cuda", "int8"):
            raise misfit("ONNX Runtime's CUDA provider would compute this in float; use tensorrt for INT8", "precision")
        device = [] if self.device == kinds[0] else [self.device.replace(":", "")]
        self.name = self.name or "-".join([self.backend, *device, self.precision])
        if self.name.lower() in RESERVED_NAMES:
            raise misfit(f"the output folder uses '{self.name}' itself; choose another name", "name")
        return self

    @property
    def device_kind(self) -> str:
        return re.split("[.:]", self.device)[0]

    @property
    def device_index(self) -> int:
        return int(self.device[len(self.device_kind) + 1 :] or 0)

    @property
    def tune_seconds(self) -> float:
        return TUNE_SECONDS if self.tune is True else float(self.tune or 0)

    @property
    def is_tensorrt(self) -> bool:
        return self.backend.startswith("tensorrt")
