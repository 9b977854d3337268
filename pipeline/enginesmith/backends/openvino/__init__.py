"""OpenVINO, on the CPU and on Intel's GPUs and NPUs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PositiveInt

from enginesmith.backends.passes import Costs, Passes
from enginesmith.backends.spec import Backend, Form, Grids
from enginesmith.core import host
from enginesmith.core.fields import Section, one_of
from enginesmith.core.targets import Setup

ComputeType = Literal["f32", "bf16", "f16"]


class OpenVinoOptions(Section):
    threads: PositiveInt | None = None
    """CPU threads (default: OpenVINO's choice)."""
    streams: PositiveInt | None = None
    """Calls that run at once when throughput is measured (default: OpenVINO's choice)."""
    inference_precision: Annotated[ComputeType, one_of(ComputeType)] | None = None
    """What float layers compute in (default: f32, or f16 for FP16 and INT8 targets off the CPU)."""


def grids(device: str) -> Grids:
    """On a CPU, linear layers pay as convolutions only without VNNI, and attention's scores in INT8 only with it."""
    on_cpu, vnni = device == "cpu", host.has_int8_instructions()
    return Grids(
        False, top=63, stationary=True, as_images=on_cpu and not vnni, integer_scores=on_cpu and vnni, by_channel=on_cpu
    )


COSTS = Costs(0.00861, 0.00144, 0.00824, 0.108, 0.575, 0.204, 66_800, 0.598, fuses_products=True)


def _relaxed(setup: Setup) -> bool:
    return setup.options.inference_precision in ("bf16", "f16")


def _passes(setup: Setup) -> Passes:
    doubtful = ("layer norms", "parted convolutions", "sibling layers")  # the first two pay in FP32 on a CPU
    is_exact = setup.precision == "fp32" and not _relaxed(setup)
    if setup.device_kind != "cpu":
        return Passes((*doubtful, "uneven norms") if is_exact else doubtful, doubtful)
    asked = (*doubtful, "short softmax", "spare tokens")
    if is_exact:
        exact = ("uneven norms", "sparse boxes", "few queries")
        return Passes((*asked, *exact), ("sibling layers", "spare tokens"), COSTS.here())
    with_vnni = setup.precision == "int8" and host.has_int8_instructions()
    return Passes(asked, doubtful if with_vnni else (*doubtful, "spare tokens"))


def _challengers(setup: Setup, throughput: bool) -> list[dict[str, Any]]:
    """It starts from one thread on each physical core, so every count is a change."""
    return [{"streams" if throughput else "threads": count} for count in host.thread_counts() if setup.device == "cpu"]


OPENVINO = Backend(
    name="openvino",
    wheels=("openvino",),
    driver=f"{__name__}.driver",
    forms={
        (device, precision): form
        for device in ("cpu", "gpu", "npu")
        for precision, form in (
            ("fp32", Form()),
            ("fp16", Form("rounded", simulated=device != "cpu", in_ir=True)),
            ("int8", Form("quantised", grids(device), in_ir=True)),
        )
    }
    | {("cpu", "int4"): Form("blocks", opset=21)},
    options=OpenVinoOptions,
    run_time_options=frozenset(OpenVinoOptions.model_fields),
    relaxed=_relaxed,
    passes=_passes,
    challengers=_challengers,
    matrices=Path(__file__).with_name("matrices"),
    domain="org.openvinotoolkit",
    suffixes=(".xml",),
    servers={"triton": 'backend: "openvino"', "ovms": ""},
)
