"""A target: one engine that a config asks for."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, StrictBool, ValidationInfo, field_validator, model_validator
from typing_extensions import Self

from enginesmith import backends
from enginesmith.core import host
from enginesmith.core.fields import Name, OrOne, Text, choose, misfit, one_of
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.records import TargetReport
from enginesmith.core.targets import Dim, Setup

TUNE_SECONDS = 30
RESERVED_NAMES = {"bundle", "hosts", "failed", "stand-ins", "report.json", "report.html", "deploy.log"}


def _backend(given: Any) -> str:
    return choose(given, backends.BUILT_IN if str(given) in backends.BUILT_IN else backends.names())


class Target(Setup):
    backend: Annotated[str, BeforeValidator(_backend)]
    """onnxruntime, openvino, tensorrt, tensorrt-rtx, or one that another package adds."""
    precision: Annotated[str, one_of(PRECISIONS)] = "fp32"
    """fp32, fp16, int8 or int4, and on TensorRT also bf16 and fp8."""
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
        return backends.named(backend).options.model_validate(given, context=info.context) if backend else given

    @model_validator(mode="after")
    def _defaults(self, info: ValidationInfo) -> Self:
        kinds, forms = backends.named(self.backend).devices, backends.named(self.backend).forms
        self.device = self.device.strip().lower() or kinds[0]
        if not re.fullmatch(r"cpu|npu|gpu([.:]\d+)?|cuda(:\d+)?", self.device) or self.device_kind not in kinds:
            raise misfit(f"{self.backend} runs on {' or '.join(kinds)}, not on '{self.device}'", "device")
        if self.gpu and self.device_kind != "cuda":
            raise misfit("names a type of NVIDIA card, so it needs device: cuda", "gpu")
        lacking = f"{self.backend} has no {self.precision} on {self.device_kind}"
        if isinstance(why := forms.get((self.device_kind, self.precision), lacking), str):
            raise misfit(why, "precision")
        if not (info.context or {}).get("stored") and (objection := backends.named(self.backend).objection(self)):
            raise misfit(objection, "options")
        device = [] if self.device == kinds[0] else [self.device.replace(":", "")]
        self.name = self.name or "-".join([self.backend, *device, self.precision])
        if self.name.lower() in RESERVED_NAMES:
            raise misfit(f"the output folder uses '{self.name}' itself; choose another name", "name")
        return self

    @classmethod
    def of(cls, record: TargetReport, tuned: bool = True) -> Self:
        """What a stored record was asked to be. Tuned options hold on the processor that they were raced on."""
        given = record.model_dump(include=set(cls.model_fields))
        if tuned and record.tuning and record.tuning.cpu == host.cpu():
            given["options"] |= record.tuning.options
        return cls.model_validate(given, context={"stored": True})

    @property
    def setup(self) -> Setup:
        return Setup.model_construct(**{name: getattr(self, name) for name in Setup.model_fields})

    @property
    def tune_seconds(self) -> float:
        return TUNE_SECONDS if self.tune is True else float(self.tune or 0)
