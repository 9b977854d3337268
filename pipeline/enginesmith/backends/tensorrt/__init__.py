"""TensorRT and TensorRT-RTX, which share a driver."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ByteSize, Field, field_validator

from enginesmith.backends.spec import Backend, Form, Grids
from enginesmith.backends.tensorrt import cards, passes
from enginesmith.core.fields import Existing, OrOne, Section, Text, misfit, one_of

Compatibility = Literal["none", "ampere_plus", "same_compute_capability"]
CudaBinding = Literal["cuda-bindings", "pycuda"]


class TensorRtOptions(Section):
    workspace: ByteSize | None = None
    """The builder's scratch memory, such as `4GiB` (default: all of the GPU's)."""
    tf32: bool = False
    """Let FP32 products round their inputs to 10 bits."""
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    """0 to 5; higher levels search longer (default: 3)."""
    hardware_compatibility: Annotated[Compatibility, one_of(Compatibility)] = "none"
    """Which other GPUs can load the engine."""
    version_compatible: bool = False
    """Let later TensorRT releases load the engine."""
    refittable: bool = False
    """Let `enginesmith refit` change the weights without a build. It needs a GPU to build, and may cost speed."""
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
    """The GPUs that the engine covers, such as `[8.6, 8.9]` or `[current]` (default: those that have the precision)."""

    @field_validator("compute_capabilities")
    @classmethod
    def _enum_names(cls, given: list[str]) -> list[str]:
        names = [re.sub(r"^(?:SM_?)?(\d+)\.?(\d)$", r"SM\1\2", text.upper()) for text in given]
        for index, name in enumerate(names):
            if not re.fullmatch(r"SM\d{2,3}|CURRENT", name):
                raise misfit(f"'{given[index]}' is not a compute capability; write it like 8.6, or current", index)
        return names


# From TensorRT's table of operators, and from scripts/bf16_operators.py.
_WITHOUT_BF16 = frozenset({"ConvTranspose", "DeformConv", "GlobalLpPool", "GridSample", "GRU", "HardSwish"})
_WITHOUT_BF16 |= {"LpNormalization", "Mish", "NonZero", "TensorScatter", "TopK"}
_FP8_GRIDS = Grids(symmetric=True, top=448, floating=True)

TENSORRT = Backend(
    name="tensorrt",
    wheels=("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
    driver=f"{__name__}.driver",
    forms={
        ("cuda", "fp32"): Form(),
        ("cuda", "fp16"): Form("rounded", simulated=True),
        ("cuda", "int8"): Form("quantised", Grids(symmetric=True, top=127), simulated=True, half_around=True),
        ("cuda", "bf16"): Form("rounded", simulated=True, element="BFLOAT16", wide=_WITHOUT_BF16, opset=22),
        ("cuda", "fp8"): Form("quantised", _FP8_GRIDS, simulated=True, half_around=True, opset=20),
        ("cuda", "int4"): Form("blocks", simulated=True, half_around=True, opset=21),
    },
    options=TensorRtOptions,
    run_time_options=frozenset({"cuda_graph"}),
    relaxed=lambda setup: setup.options.tf32,
    objection=cards.objection,
    tied_to=lambda options: {"card"} if options.version_compatible else {"card", "version"},
    challengers=lambda _, throughput: [] if throughput else [{"cuda_graph": False}, {"optimization_level": 5}],
    matrices=Path(__file__).with_name("matrices"),
    without_passes=passes.WITHOUT,
    with_passes=passes.WITH,
    domain="trt",
    suffixes=(".engine", ".plan"),
    servers={"triton": 'platform: "tensorrt_plan"'},
    needs_gpu=True,
    strict_grids=True,
)
TENSORRT_RTX = dataclasses.replace(
    TENSORRT,
    name="tensorrt-rtx",
    wheels=("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"),
    options=TensorRtRtxOptions,
    tied_to=lambda options: set() if options.version_compatible else {"version"},
    suffixes=(),
    servers={},
    needs_gpu=False,
)
