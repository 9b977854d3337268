"""Layouts for Triton and for OpenVINO Model Server. They hold the engine and nothing of the user's data."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginesmith import backends
from enginesmith.backends import triton
from enginesmith.core import formulas, storage
from enginesmith.core.errors import ConfigError, EnginesmithError, suggest
from enginesmith.core.records import Report, Signature, Stored, TargetReport, TensorSpec
from enginesmith.runtime import ranking
from enginesmith.runtime.engine import check_files, host_reports, read_report, settings_of

SERVERS = ("triton", "ovms")
CLASSES = "classes.txt"


class Manifest(Stored):
    name: str
    server: str
    target: str
    precision: str
    stand_ins: list[str]
    hardware: str | None
    versions: dict[str, str | None]
    signature: Signature
    classes: list[str] = []
    """The name of each label."""
    files: dict[str, str]
    plugins: list[str] = []
    """Those of the files that the server must load first."""
    server_flags: list[str] = []
    """What the server must be started with. A path in them is where the package was written."""
    notes: list[str] = []
    """What the package cannot see to."""


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode())
    return '"' + "".join(escaped) + '"'


def _scores_by_class(signature: Signature, classes: Sequence[str]) -> str | None:
    """The output whose positions are classes, which is what Triton's label files name. Those of a step are ranks."""
    fitting = [spec.name for spec in signature.outputs if spec.shape[1:] == [len(classes)] and "float" in spec.dtype]
    return fitting[0] if len(fitting) == 1 and not signature.steps.after else None


def triton_config(name: str, target: TargetReport, signature: Signature, classes: Sequence[str] = ()) -> str:
    """`signature` is the model's. The target's `runtime` has what the engine's own file said of its tensors."""
    settings, told = settings_of(target), target.runtime
    ranges = signature.narrowed(settings.dims)
    terms, batch = triton.terms(target, settings, ranges), ranges.dims.get(str(signature.batch))
    inputs = [spec for spec in signature.inputs if spec.name in told.get("types", [spec.name])]  # some are dropped
    # Triton makes batches of any size up to the largest, so the engine must take them all.
    takes_all = batch is not None and batch.max > 1 and batch.sizes == range(1, batch.max + 1)
    by_row = all(spec.shape[:1] == [signature.batch] for spec in (*inputs, *signature.outputs))
    batched = terms.batches and takes_all and by_row

    def port(side: str, spec: TensorSpec, sizes: Signature) -> str:
        fixed = {key: dim.min for key, dim in sizes.dims.items() if dim.min == dim.max}
        shape = [fixed.get(size, -1) if isinstance(size, str) else size for size in spec.shape]
        dims = told.get("output_shapes", {}).get(spec.name, shape)[batched:]
        if not dims and not batched:
            raise EnginesmithError(f"Triton has no form for the scalar '{spec.name}'; give it the shape [1]")
        dtype = told.get("types", {}).get(spec.name) or terms.narrowed.get(spec.dtype, spec.dtype)
        kind = f"TYPE_{dtype.replace('bfloat', 'bf').replace('float', 'fp').upper()}"
        rest = f"dims: {dims or '[1] reshape { shape: [] }'}"
        rest += " is_shape_tensor: true" if spec.name in told.get("shape_tensors", ()) else ""
        rest += f' label_filename: "{CLASSES}"' if spec.name == _scores_by_class(signature, classes) else ""
        return f"{side} {{ name: {_quoted(spec.name)} data_type: {kind} {rest} }}"

    lines = [
        f"name: {_quoted(name)}",
        backends.named(target.backend).servers["triton"],
        f"max_batch_size: {batch.max if batch and batched else 0}",
        *(port("input", spec, ranges) for spec in inputs),
        # An output must have the sizes of the file, which a target's narrower dims do not change.
        *(port("output", spec, signature) for spec in signature.outputs),
    ]
    lines += ["dynamic_batching {}"] if batched else []
    profiles = f" profile: {json.dumps([str(index) for index in range(terms.profiles)])}" * (terms.profiles > 1)
    lines.append(f"instance_group {{ kind: {'KIND_GPU' if settings.device_kind == 'cuda' else 'KIND_CPU'}{profiles} }}")
    if classes:  # back ends pass over a parameter that they do not know, and clients read it with the model's config
        names = _quoted(json.dumps(list(classes), ensure_ascii=False))
        lines.append(f'parameters {{ key: "classes" value {{ string_value: {names} }} }}')
    return "\n".join([*lines, *terms.lines]) + "\n"


def _copy_plugins(libraries: list[Path], target: str, staging: Path) -> list[str]:
    names: list[str] = []
    for index, library in enumerate(dict.fromkeys(libraries)):
        if not library.is_file():
            raise EnginesmithError(f"{target} needs the plugin library {library}, which this host lacks; copy it there")
        names.append(f"plugins/{index}/{library.name}" if len(libraries) > 1 else f"plugins/{library.name}")
        (staging / names[-1]).parent.mkdir(parents=True)
        shutil.copyfile(library, staging / names[-1])
    return names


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
    if report.generation:
        raise EnginesmithError(
            f"{folder} generates tokens, and a model server would run only one step of its loop. Copy the folder to "
            "your own server, and call engine.generate there"
        )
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
        terms = triton.terms(target, settings_of(target), signature) if server == "triton" else triton.Terms()
        if server == "triton":
            config = triton_config(report.name, target, report.signature, report.classes)
            (staging / "config.pbtxt").write_text(config, encoding="utf-8")
        if report.classes:
            lines = "".join(" ".join(one.split()) + "\n" for one in report.classes)
            (staging / CLASSES).write_text(lines, encoding="utf-8")
        if plugins := _copy_plugins(terms.plugins, target.name, staging):
            terms.flags.append(triton.plugins_flag([home.absolute() / plugin for plugin in plugins]))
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
            classes=report.classes,
            files={file: storage.file_hash(staging / file) for file in storage.files_in(staging)},
            plugins=plugins,
            server_flags=terms.flags,
            notes=terms.notes + _frame_notes(signature, server),
        )
        manifest.write(staging / "manifest.json")
        if server == "ovms":
            _register(out / "config.json", report.name, target)
        staging.rename(home)
    return manifest


def _frame_notes(signature: Signature, server: str) -> list[str]:
    if not signature.steps.frames:
        return []
    shape = signature.inputs[0].shape
    sizes = ", ".join(f"{size} {signature.dims[size]}" for size in formulas.names(*shape))
    notes = [f"the server does not refuse frames outside the sizes that were verified ({sizes})"] if sizes else []
    if server == "ovms":
        notes.append("send frames as RGB tensors: the server decodes JPEG and PNG to BGR, which gives wrong answers")
    return notes


def _register(path: Path, name: str, target: TargetReport) -> None:
    """Add the model to the server's list. Left alone, it prefers a GPU, and BF16 on a CPU that has it."""
    entry = {"name": name, "base_path": name, "target_device": target.device.upper().replace(":", ".")}
    properties = {"INFERENCE_PRECISION_HINT": target.runtime.get("computes_in", "f32")}
    verified = settings_of(target).with_options(target.tuning.options if target.tuning else {})
    if target.device == "cpu" and (threads := verified.options.threads):
        properties["INFERENCE_NUM_THREADS"] = str(threads)
    hint = {} if target.device == "npu" else {"plugin_config": properties}  # which was verified with none
    try:
        settings: Any = json.loads(path.read_bytes()) if path.exists() else {}
        others = [one for one in settings.get("model_config_list", []) if one["config"]["name"] != name]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is not a model server's config; move it, or choose another --out") from error
    settings["model_config_list"] = [*others, {"config": entry | hint}]
    path.write_text(json.dumps(settings, indent=1), encoding="utf-8")
