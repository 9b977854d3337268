"""TensorRT 10 and 11, and TensorRT-RTX. Precision lives in the graph, so one strongly typed build serves all three."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from enginesmith import backends, cuda
from enginesmith.backends.mismatches import usable_card
from enginesmith.backends.streams import Halves
from enginesmith.backends.tensorrt import cards, halves
from enginesmith.backends.tensorrt.refit import refitted_plan
from enginesmith.core import storage
from enginesmith.core.errors import EnginesmithError, suggest
from enginesmith.core.records import Built, Capability, Signature
from enginesmith.core.samples import Arrays, corner
from enginesmith.core.targets import Setup
from enginesmith.cuda.runner import PlanRunner, load_plugins, logger_for

ARTIFACT, ENCODER = "model.engine", "encoder.engine"


class Refused(EnginesmithError):
    """The parser or the builder will not take a graph."""


def library(setup: Setup) -> Any:
    return importlib.import_module(setup.backend.replace("-", "_"))


def probe(setup: Setup) -> Capability:
    try:
        trt = library(setup)
    except ImportError:
        return backends.named(setup.backend).missing()
    version, card = trt.__version__, usable_card(setup)
    if not isinstance(card, str):
        if not (reason := cards.lacks(setup, "SM{}{}".format(*card.capability))):
            return Capability(version=version, build=True, run=True, hardware=card.kind)
        listed = getattr(setup.options, "compute_capabilities", ())
        for_others = bool(listed) and "CURRENT" not in listed
        return Capability(version=version, build=for_others, reason=f"{card.name}: {reason}")
    ahead_of_time = setup.backend == "tensorrt-rtx" and "CURRENT" not in setup.options.compute_capabilities
    if ahead_of_time and setup.options.refittable:  # its builder then calls the driver, and fails without one
        return Capability(version=version, reason=f"with `refittable`, the build {card}")
    return Capability(version=version, build=ahead_of_time and not setup.gpu, reason=card)


def build(graph: Path, folder: Path, setup: Setup, signature: Signature) -> Built:
    trt = library(setup)
    with _on_card(setup) as card, tempfile.TemporaryDirectory() as scratch:
        if signature.source:
            encoder, graph = halves.written(graph, signature, Path(scratch))
            its_own = signature.model_copy(update={"outputs": []})
            (folder / ENCODER).write_bytes(compile_plan(trt, encoder, setup, its_own, card)[0])
            with _parsed(trt, encoder, setup) as (_, network):
                signature = halves.of_step(signature, network)
        (folder / ARTIFACT).write_bytes(compile_plan(trt, graph, setup, signature, card)[0])
    return Built(file=ARTIFACT, reason=why_not_here(folder / ARTIFACT, setup))


def refit(plan: Path, old_graph: Path, graph: Path, folder: Path, setup: Setup) -> Built:
    if plan.with_name(ENCODER).exists():
        raise EnginesmithError("the two plans of an encoder-decoder model are built anew")
    with _on_card(setup):
        (folder / ARTIFACT).write_bytes(refitted_plan(library(setup), plan, old_graph, graph, setup.options))
    return Built(file=ARTIFACT, reason=why_not_here(folder / ARTIFACT, setup))


def why_not_here(plan: Path, setup: Setup) -> str | None:
    """An RTX plan is made ahead of time, for a list of cards that may leave out this host's."""
    trt = library(setup)
    with _on_card(setup) as card:
        if card is None or setup.backend != "tensorrt-rtx":
            return None
        runtime = trt.Runtime(logger_for(trt))
        with plan.open("rb") as file:
            _, causes = runtime.get_engine_validity(file.read(runtime.engine_header_size))
    if int(causes) & int(trt.EngineInvalidityDiagnostics.UNSUPPORTED_CC):
        covered = ", ".join(cards.covered(setup)) or "TensorRT-RTX's default cards"
        return f"the plan covers {covered}, and this card is {card.kind}; set options.compute_capabilities"
    return None


def open_artifact(artifact: Path, setup: Setup, throughput: bool = False) -> backends.Runner:
    with contextlib.ExitStack() as unless_opened:
        runner = unless_opened.enter_context(_open_plan(artifact, setup))
        if artifact.name == ARTIFACT and artifact.with_name(ENCODER).exists():
            runner = Halves(_open_plan(artifact.with_name(ENCODER), setup), runner)
        unless_opened.pop_all()
    return runner


def _open_plan(artifact: Path, setup: Setup) -> backends.Runner:
    options, trt, plan = setup.options, library(setup), artifact.read_bytes()
    runner = PlanRunner(
        trt,
        plan,
        cuda.open_device(setup.device_index, options.cuda_binding),
        plugins=options.plugins,
        streams=options.streams,
        cuda_graph=options.cuda_graph,
        host_code=options.version_compatible,
    )
    return cast(backends.Runner, runner)


def layer_times(artifact: Path, setup: Setup, inputs: Arrays) -> list[tuple[str, str, float]]:
    """Each layer's first node, its own name, and its median milliseconds. A fused layer lists its nodes with +."""
    with open_artifact(artifact, setup) as runner:
        plans: list[Any] = [runner.encoder, runner.step] if isinstance(runner, Halves) else [runner]
        inputs = inputs | runner.encoder(inputs) if isinstance(runner, Halves) else inputs
        times = {name: time for plan in plans for name, time in plan.layer_times(inputs).items()}
    return [(re.sub(r"^(PWN\()+", "", name).partition(" + ")[0], name[:60], time) for name, time in times.items()]


def output_shapes(graph: Path, setup: Setup, signature: Signature) -> dict[str, tuple[int, ...]]:
    """Build a graph for what TensorRT infers of it, which needs no card."""
    return compile_plan(library(setup), graph, setup.with_options({"refittable": False}), signature)[1]


def plugin_names(setup: Setup) -> set[str]:
    """The operators that the target's plugin libraries register."""
    trt = library(setup)
    load_plugins(trt, setup.options.plugins)
    return {creator.name for creator in trt.get_plugin_registry().all_creators}


def compile_plan(
    trt: Any, graph: Path, setup: Setup, signature: Signature, card: cuda.Card | None = None
) -> tuple[Any, dict[str, tuple[int, ...]]]:
    """The plan, and the output shapes that TensorRT inferred (-1 where dynamic)."""
    logger = logger_for(trt)
    with _parsed(trt, graph, setup) as (builder, network):
        shapes = {tensor.name: tuple(tensor.shape) for tensor in map(network.get_output, range(network.num_outputs))}
        _check_shapes(shapes, signature)
        config = builder.create_builder_config()
        _configure(trt, config, setup)
        _add_profiles(builder, network, config, signature, setup.options.streams)
        with _timing_cache(config, setup, trt.__version__, card):
            plan = builder.build_serialized_network(network, config)
    print(*logger.warnings, *logger.errors, sep="\n")  # into the log
    if plan is None:
        raise Refused(f"TensorRT cannot build the graph: {logger.why()}")
    return memoryview(plan), shapes


@contextlib.contextmanager
def _parsed(trt: Any, graph: Path, setup: Setup) -> Iterator[tuple[Any, Any]]:
    """The builder and its network, whose weights last only as long as the parser."""
    logger = logger_for(trt)
    load_plugins(trt, setup.options.plugins)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        error = parser.get_error(0) if parser.num_errors else None
        where = f" at node '{error.node_name()}' ({error.node_operator()})" if error else ""
        raise Refused(f"TensorRT cannot parse the graph{where}: {logger.why()}")
    _mend_sampling(trt, network, graph)
    yield builder, network


def _mend_sampling(trt: Any, network: Any, graph: Path) -> None:
    """Parsers before TensorRT 11.2 read GridSample's `linear` and `cubic` as nearest.

    Rewritten graphs name neither. This is for the others, on a host that has ONNX to read them with.
    """
    layers = [layer for layer in network if layer.type == trt.LayerType.GRID_SAMPLE]
    if not layers or importlib.util.find_spec("onnx") is None:
        return
    import onnx

    modes, graphs = dict[str, bytes](), [onnx.load(graph, load_external_data=False).graph]
    for node in (node for body in graphs for node in body.node):
        graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        if node.op_type == "GridSample":
            modes[node.name] = next((one.s for one in node.attribute if one.name == "mode"), b"")
    for layer in layers:
        if (mode := modes.get(layer.name, b"")) in (b"linear", b"cubic"):
            layer.__class__ = trt.IGridSampleLayer
            layer.interpolation_mode = getattr(trt.InterpolationMode, mode.decode().upper())


def _check_shapes(shapes: dict[str, tuple[int, ...]], signature: Signature) -> None:
    """Without a GPU this is all that shows a plan which builds and computes something else."""
    for spec in signature.outputs:
        got = shapes.get(spec.name)
        if got is None or len(got) != len(spec.shape):
            raise EnginesmithError(f"TensorRT gives output '{spec.name}' the shape {got}, not {spec.shape}")
        if any(isinstance(size, int) and made not in (-1, size) for made, size in zip(got, spec.shape)):
            raise EnginesmithError(f"TensorRT gives output '{spec.name}' the shape {list(got)}, not {spec.shape}")


def _configure(trt: Any, config: Any, setup: Setup) -> None:
    options = setup.options
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(options.workspace))
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if options.refittable:  # REFIT_IDENTICAL costs no speed, but is undefined for any other weights
        config.set_flag(trt.BuilderFlag.REFIT)
    if options.hardware_compatibility != "none":
        level = getattr(trt.HardwareCompatibilityLevel, options.hardware_compatibility.upper(), None)
        if level is None:
            raise EnginesmithError(
                f"TensorRT {trt.__version__} has no hardware_compatibility: {options.hardware_compatibility}; "
                "use ampere_plus, or TensorRT 10.9 or later"
            )
        config.hardware_compatibility_level = level
    if covered := cards.covered(setup):
        known = [name for name in trt.ComputeCapability.__members__ if name != "NONE"]
        config.num_compute_capabilities = len(covered)
        for index, name in enumerate(covered):
            if name not in known:
                raise EnginesmithError(
                    f"TensorRT-RTX cannot target {name}; it has {', '.join(known)}. Use tensorrt there"
                )
            if not config.set_compute_capability(getattr(trt.ComputeCapability, name), index):
                raise EnginesmithError(f"TensorRT-RTX refuses compute capability {name}: {logger_for(trt).why()}")


def _add_profiles(builder: Any, network: Any, config: Any, signature: Signature, streams: int) -> None:
    specs = {spec.name: spec for spec in signature.inputs}
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    for index in list(range(max((len(dim.opt) for dim in signature.dims.values()), default=1))) * streams:
        profile = builder.create_optimization_profile()
        points = [corner(signature.dims, "min"), corner(signature.dims, "opt", index), corner(signature.dims, "max")]
        for tensor in tensors:
            if tensor.name not in specs:
                raise EnginesmithError(f"the graph's input '{tensor.name}' is not known; {suggest(tensor.name, specs)}")
            spec = specs[tensor.name]
            if tensor.is_shape_tensor:  # its values decide sizes, so the profile bounds them
                if spec.range is None:
                    raise EnginesmithError(f"input '{spec.name}' decides a size, so TensorRT needs its `range`")
                count = spec.at(points[0])[0] if spec.shape else 1
                low, high = ([int(bound)] * count for bound in spec.range)
                profile.set_shape_input(spec.name, low, high, high)
            else:
                profile.set_shape(spec.name, *(spec.at(point) for point in points))
        config.add_optimization_profile(profile)


@contextlib.contextmanager
def _on_card(setup: Setup) -> Iterator[cuda.Card | None]:
    if isinstance(usable_card(setup), str):
        yield None
        return
    device = cuda.open_device(setup.device_index, setup.options.cuda_binding)
    with contextlib.closing(device), device.current():
        yield device.card


@contextlib.contextmanager
def _timing_cache(config: Any, setup: Setup, version: str, card: cuda.Card | None) -> Iterator[None]:
    """Keep kernel timings between builds on one type of card. RTX times nothing ahead of time."""
    if card is None or setup.backend != "tensorrt":
        yield
        return
    path = storage.cache_root() / "timing" / re.sub(r"\W+", "-", f"{card.kind} {version}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):  # also keeps two builds from spoiling each other's timings
        cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
        if cache is None or not config.set_timing_cache(cache, False):
            cache = config.create_timing_cache(b"")
            config.set_timing_cache(cache, False)
        yield
        path.with_suffix(".new").write_bytes(memoryview(config.get_timing_cache().serialize()))
        os.replace(path.with_suffix(".new"), path)
