"""`tune`: the only choices made by the clock. A challenger must beat the default by more than the race's own doubt."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginesmith.core import host
from enginesmith.core.records import Trial, Tuning
from enginesmith.core.targets import Target
from enginesmith.jobs.run import Run
from enginesmith.measure.bundle import Bundle

Contestant = tuple[str, Path, Target]  # a name, a file that the backend opens, and the settings to open it with
Options = dict[str, Any]

# The passes whose gain depends most on the runtime and the processor. Each form leaves one of them out.
OPTIONAL_PASSES = ("selections", "token rows", "index maps")


def with_options(target: Target, options: Options) -> Target:
    return target.model_copy(update={"options": target.options.model_copy(update=options)})


def challengers(target: Target, throughput: bool = False) -> list[Options]:
    """One change each. What the config sets is left alone."""
    cores = host.cores()
    counts = sorted({1, max(cores // 4, 1), max(cores // 2, 1), cores})
    changes: list[Options] = []
    if throughput:
        changes = [{"streams": count} for count in counts if (target.backend, target.device) == ("openvino", "cpu")]
    elif target.is_tensorrt:
        changes = [{"cuda_graph": False}, {"optimization_level": 5}]
    elif target.device_kind == "cpu":
        # ONNX Runtime starts from every core, and OpenVINO from one thread on each physical core.
        changes = [{"threads": count} for count in counts if count < cores or target.backend == "openvino"]
    if target.backend == "onnxruntime" and not throughput:
        changes.append({"optimization_level": "extended"})  # without its blocked convolution layout
    return [change for change in changes if not change.keys() & target.options.model_fields_set]


def race(
    run: Run, what: str, field: Sequence[Contestant], bundle: Bundle, seconds: float, throughput: bool = False
) -> tuple[int, list[Trial]]:
    """The winner's place in a field that starts with the default, and each challenger's result."""
    if len(field) == 1:
        return 0, []
    target = field[0][2]
    parts = {
        "field": [(name, run.cache.content(path.parent), settings.options) for name, path, settings in field],
        "target": (target.backend, target.device, seconds, throughput, bundle.signature),
        "processor": host.cpu(),
    }
    job = ("measure.racing:challenge", field, bundle.signature, bundle.folder / "samples", seconds, throughput)
    trials = run.stage(
        f"{target.name}: tune {what}", parts, Tuning, *job, libraries=("openvino", "tensorrt")
    ).result.trials
    return next((index for index, trial in enumerate(trials, 1) if trial.won), 0), trials
