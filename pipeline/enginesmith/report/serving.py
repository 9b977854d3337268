"""Layouts for Triton and for OpenVINO Model Server. They hold the engine and nothing of the user's data."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from enginesmith import backends
from enginesmith.core import storage
from enginesmith.core.errors import ConfigError, EnginesmithError, suggest
from enginesmith.core.records import Report, Signature, Stored, TargetReport, TensorSpec
from enginesmith.runtime import ranking
from enginesmith.runtime.engine import check_files, host_reports, read_report, settings_of

SERVERS = ("triton", "ovms")


class Manifest(Stored):
    name: str
    server: str
    target: str
    precision: str
    stand_ins: list[str]
    hardware: str | None
    versions: dict[str, str | None]
    signature: Signature
    files: dict[str, str]


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode())
    return '"' + "".join(escaped) + '"'


def triton_config(name: str, target: TargetReport, signature: Signature) -> str:
    batch = signature.dims.get(str(signature.batch))
    specs = (*signature.inputs, *signature.outputs)
    # Triton makes batches of any size up to the largest, so the engine must take them all.
    takes_all = batch is not None and batch.sizes == range(1, batch.max + 1)
    batched = takes_all and all(spec.shape[:1] == [signature.batch] for spec in specs)

    def port(side: str, spec: TensorSpec) -> str:
        fixed = {key: dim.min for key, dim in signature.dims.items() if dim.min == dim.max}
        dims = [fixed.get(size, -1) if isinstance(size, str) else size for size in spec.shape[batched:]]
        if not dims and not batched:
            raise EnginesmithError(f"Triton has no form for the scalar '{spec.name}'; give it the shape [1]")
        kind = f"TYPE_{spec.dtype.replace('float', 'fp').upper()}"
        return f"{side} {{ name: {_quoted(spec.name)} data_type: {kind} dims: {dims or '[1] reshape { shape: [] }'} }}"

    lines = [
        f"name: {_quoted(name)}",
        backends.named(target.backend).servers["triton"],
        f"max_batch_size: {batch.max if batch and batched else 0}",
    ]
    lines += [port("input", spec) for spec in signature.inputs] + [port("output", spec) for spec in signature.outputs]
    lines += ["dynamic_batching {}"] if batched else []
    lines.append(f"instance_group {{ kind: {'KIND_GPU' if target.device.startswith('cuda') else 'KIND_CPU'} }}")
    return "\n".join(lines) + "\n"


def _choose(folder: Path, report: Report, server: str, name: str | None, allow_stand_ins: bool) -> TargetReport:
    if server not in SERVERS:
        raise ConfigError(f"--server {server}: {suggest(server, SERVERS)}")
    if name is not None and name not in (names := [target.name for target in report.targets]):
        raise ConfigError(f"{folder} has no target '{name}'; {suggest(name, names)}")
    every = [*(target for _, added in host_reports(folder, report) for target in added.targets), *report.targets]
    served = [one for one in backends.names() if server in backends.named(one).servers]
    fitting = [t for t in ranking.by_latency(every) if t.backend in served and name in (None, t.name)]
    if not fitting:
        raise EnginesmithError(
            f"{name or folder} has no verified engine of {' or '.join(served)}, which is what {server} serves"
        )
    if fitting[0].stand_ins and not allow_stand_ins:
        raise EnginesmithError(
            f"{fitting[0].name} was built on stand-ins and is not fit to ship; --allow-stand-ins packages it anyway"
        )
    return fitting[0]


def package(folder: Path, out: Path, server: str, name: str | None = None, allow_stand_ins: bool = False) -> Manifest:
    report = read_report(folder)
    target = _choose(folder, report, server, name, allow_stand_ins)
    check_files(folder, target.files)
    home, signature = out / report.name, report.signature.narrowed(settings_of(target).dims)
    if home.exists():
        raise ConfigError(f"{home} exists already; remove it, or choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
        staging = Path(scratch) / report.name
        # With a side file of weights, Triton wants model.onnx to be a folder.
        is_split = backends.named(target.backend).runs_graphs and len(target.files) > 1
        version = staging / ("1/model.onnx" if is_split else "1")
        version.mkdir(parents=True)
        for file in target.files:
            shutil.copyfile(folder / file, version / Path(file).name.replace(".engine", ".plan"))
        if server == "triton":
            (staging / "config.pbtxt").write_text(triton_config(report.name, target, signature), encoding="utf-8")
        release = report.host.get("versions", {}).get("enginesmith")
        manifest = Manifest(
            name=report.name,
            server=server,
            target=target.name,
            precision=target.precision,
            stand_ins=target.stand_ins,
            hardware=target.hardware,
            versions={target.backend: target.version, "enginesmith": release},
            signature=signature,
            files={file: storage.file_hash(staging / file) for file in storage.files_in(staging)},
        )
        manifest.write(staging / "manifest.json")
        if server == "ovms":
            _register(out / "config.json", report.name, target)
        staging.rename(home)
    return manifest


def _register(path: Path, name: str, target: TargetReport) -> None:
    """Add the model to the server's list. Left alone, it prefers a GPU, and BF16 on a CPU that has it."""
    entry = {"name": name, "base_path": name, "target_device": target.device.upper().replace(":", ".")}
    hint = {"plugin_config": {"INFERENCE_PRECISION_HINT": target.runtime.get("computes_in", "f32")}}
    try:
        settings: Any = json.loads(path.read_bytes()) if path.exists() else {}
        others = [one for one in settings.get("model_config_list", []) if one["config"]["name"] != name]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is not a model server's config; move it, or choose another --out") from error
    settings["model_config_list"] = [*others, {"config": entry | hint}]
    path.write_text(json.dumps(settings, indent=1), encoding="utf-8")
