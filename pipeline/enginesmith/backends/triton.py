"""What each of Triton's back ends must be told, to run an engine as it was verified. It rests on their sources."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from enginesmith.backends.onnxruntime import ONNXRUNTIME
from enginesmith.backends.openvino import OPENVINO
from enginesmith.backends.tensorrt import TENSORRT
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Signature, TargetReport
from enginesmith.core.targets import Setup

_LEVELS = {"basic": -1, "all": 0, "extended": 1, "disable": 2}


@dataclass
class Terms:
    lines: list[str] = field(default_factory=list)
    """For config.pbtxt."""
    batches: bool = True
    """Whether Triton may join requests along their first axis."""
    narrowed: dict[str, str] = field(default_factory=dict)
    """The types that the engine replaces, for a report that does not list the engine's own."""
    profiles: int = 1
    plugins: list[Path] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    """For the server's command line."""
    notes: list[str] = field(default_factory=list)
    """What the package cannot see to."""


def terms(target: TargetReport, setup: Setup, signature: Signature) -> Terms:
    known = {ONNXRUNTIME.name: _onnxruntime, OPENVINO.name: _openvino, TENSORRT.name: _tensorrt}
    setup = setup.with_options(target.tuning.options if target.tuning else {})  # the winners are what was verified
    return known[target.backend](target, setup, signature) if target.backend in known else Terms()


def plugins_flag(libraries: list[Path]) -> str:
    if odd := next((path for path in libraries if ";" in str(path)), None):
        raise EnginesmithError(f"Triton splits plugin paths at ';', so it cannot load {odd}; choose another path")
    return f"--backend-config=tensorrt,plugins={';'.join(map(str, libraries))}"


def _parameter(key: str, value: str) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def _threads(key: str, setup: Setup) -> list[str]:
    """With none chosen, the runtime counts the server's own cores."""
    return [_parameter(key, str(setup.options.threads))] if setup.options.threads and setup.device_kind == "cpu" else []


def _onnxruntime(target: TargetReport, setup: Setup, signature: Signature) -> Terms:
    parts = [f"graph {{ level: {level} }}"] if (level := _LEVELS[setup.options.optimization_level]) else []
    if setup.device_kind == "cuda":  # left alone, the provider rounds FP32 products to TF32
        tf32 = f'parameters {{ key: "use_tf32" value: "{int(setup.options.tf32)}" }}'
        parts.append(f'execution_accelerators {{ gpu_execution_accelerator {{ name: "cuda" {tf32} }} }}')
    lines = [f"optimization {{ {' '.join(parts)} }}"] if parts else []
    return Terms(lines + _threads("intra_op_thread_count", setup))


def _openvino(target: TargetReport, setup: Setup, signature: Signature) -> Terms:
    """With a max_batch_size, this back end fixes the model at that batch, and refuses or pads every smaller one."""
    found = Terms([_parameter("TARGET_DEVICE", setup.device.upper().replace(":", "."))], batches=False)
    found.lines += _threads("INFERENCE_NUM_THREADS", setup)
    verified = target.runtime.get("computes_in", "f32")
    if verified == "bf16":
        found.lines.append(_parameter("HINT_BF16", "YES"))
    elif setup.device_kind == "gpu" and verified != "f16":
        raise EnginesmithError(
            f"{target.name} was verified in {verified}, and Triton cannot keep an Intel GPU from computing in f16; "
            "use --server ovms, or a target with precision: fp16"
        )
    elif setup.device_kind == "cpu":
        found.notes.append(
            f"{target.name} was verified in {verified}, and Triton cannot ask OpenVINO for that. It leaves the type to "
            "the CPU: bf16 on one that has it, and f16 on Arm. Where that is another type, use --server ovms, an "
            "onnxruntime target, or one whose options.inference_precision is that type"
        )
    return found


def _tensorrt(target: TargetReport, setup: Setup, signature: Signature) -> Terms:
    """With batching, Triton would put the batch size in front of a shape tensor's values."""
    options, profiles = setup.options, max((len(dim.opt) for dim in signature.dims.values()), default=1)
    found = Terms(
        batches=not target.runtime.get("shape_tensors"),
        narrowed={"float64": "float32"},
        profiles=target.runtime.get("profiles", profiles),
        plugins=list(options.plugins),
    )
    release = f"TensorRT {target.version}{' or later' if options.version_compatible else ''}"
    found.notes.append(f"the plan needs a Triton that was built with {release}, and was verified on {target.hardware}")
    if options.version_compatible:
        found.flags.append("--backend-config=tensorrt,version-compatible=true")
    if options.plugins:
        found.notes.append("Triton only loads a plugin library, so each must register its own plugins when loaded")
    return found
