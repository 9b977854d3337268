"""ONNX Runtime, on the CPU or on CUDA."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PositiveInt

from enginesmith.backends.passes import Costs, Passes
from enginesmith.backends.spec import Backend, Form, Grids
from enginesmith.core import host
from enginesmith.core.fields import Section, one_of
from enginesmith.core.targets import Setup

GraphLevel = Literal["disable", "basic", "extended", "all"]


class OnnxRuntimeOptions(Section):
    threads: PositiveInt | None = None
    """Threads for one call (default: one for each core)."""
    optimization_level: Annotated[GraphLevel, one_of(GraphLevel)] = "all"
    """How far ONNX Runtime optimises the graph when it loads it."""
    tf32: bool = False
    """On CUDA, let FP32 products round their inputs to 10 bits."""


COSTS = Costs(
    0.00981, 0.0846, 0.00724, 0.289, 0.517, 0.612, 38_500, 0.654,
    first_weight=0.141, by_channels_last=True, few_tiles=20, border=2e5,
)  # fmt: skip


def _passes(setup: Setup) -> Passes:
    doubtful = ("parted convolutions", "sibling layers", "layer norms")  # the first pays in FP32 on a CPU
    if setup.precision != "fp32" or setup.device_kind != "cpu":
        return Passes(doubtful, doubtful)
    asked = (*doubtful, "uneven norms", "outer softmax", "lone norms", "few queries", "plain pools")
    return Passes(asked, doubtful[1:], COSTS.here())


def _challengers(setup: Setup, throughput: bool) -> list[dict[str, Any]]:
    fewer = host.thread_counts()[:-1] if setup.device_kind == "cpu" else []
    without_blocked_layout = {"optimization_level": "extended"}
    return [] if throughput else [*({"threads": count} for count in fewer), without_blocked_layout]


ONNXRUNTIME = Backend(
    name="onnxruntime",
    wheels=("onnxruntime-gpu", "onnxruntime"),
    driver=f"{__name__}.driver",
    forms={
        **{(device, "fp32"): Form() for device in ("cpu", "cuda")},
        **{(device, "fp16"): Form("rounded", simulated=True) for device in ("cpu", "cuda")},
        ("cpu", "int8"): Form("quantised", Grids(symmetric=False, top=63, integer_results=True)),
        ("cpu", "int4"): Form("blocks", opset=21),
        ("cuda", "int8"): "ONNX Runtime's CUDA provider would compute this in float; use tensorrt for INT8",
    },
    options=OnnxRuntimeOptions,
    relaxed=lambda setup: setup.options.tf32 and setup.device_kind == "cuda",
    challengers=_challengers,
    passes=_passes,
    matrices=Path(__file__).with_name("matrices"),
    domain="com.microsoft",
    suffixes=(".onnx",),
    servers={"triton": 'platform: "onnxruntime_onnx"'},
    runs_graphs=True,
)
