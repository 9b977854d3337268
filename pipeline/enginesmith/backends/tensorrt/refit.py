"""New weights for a plan, by TensorRT's own refitter. Each error here is a reason to build the plan instead."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from enginesmith.core.errors import EnginesmithError, listing
from enginesmith.cuda.runner import load_plugins, logger_for


def refitted_plan(trt: Any, plan: Path, old_graph: Path, graph: Path, options: Any) -> bytes:
    """`plan` was built from `old_graph`. The card's context must be current."""
    if not options.refittable:
        raise EnginesmithError("the plan was built without the option `refittable`")
    changed, logger = changed_weights(old_graph, graph), logger_for(trt)
    load_plugins(trt, options.plugins)
    runtime = trt.Runtime(logger)
    runtime.engine_host_code_allowed = options.version_compatible
    engine = refitter = parser = None
    try:
        if (engine := runtime.deserialize_cuda_engine(plan.read_bytes())) is None:
            raise EnginesmithError(f"TensorRT cannot load the old plan: {logger.why()}")
        if not engine.refittable:
            raise EnginesmithError("TensorRT says that the old plan is not refittable")
        refitter = trt.Refitter(engine, logger)
        # The parser passes over a weight that the plan does not list, and still reports success.
        if fixed := sorted(changed - set(refitter.get_all_weights())):
            raise EnginesmithError(f"the plan has fixed weights that are now different: {listing(fixed, 3)}")
        parser = trt.OnnxParserRefitter(refitter, logger)
        if not parser.refit_from_file(str(graph)):
            why = parser.get_error(0).desc() if parser.num_errors else logger.why()
            raise EnginesmithError(f"TensorRT cannot take the new weights: {why}")
        if not refitter.refit_cuda_engine():
            raise EnginesmithError(f"TensorRT cannot refit the plan: {logger.why()}")
        config = engine.create_serialization_config()
        config.clear_flag(trt.SerializationFlag.EXCLUDE_WEIGHTS)
        if (again := getattr(trt.SerializationFlag, "INCLUDE_REFIT", None)) is not None:  # from TensorRT 10.14
            config.set_flag(again)
        if (written := engine.serialize_with_config(config)) is None:
            raise EnginesmithError(f"TensorRT cannot save the refitted plan: {logger.why()}")
        return bytes(memoryview(written))
    finally:  # in this order, and while the context is current; a traceback would keep them alive
        del parser, refitter, engine, runtime


def changed_weights(old_graph: Path, graph: Path) -> set[str]:
    """Those that the plan must know by name. Nothing but the values of weights may differ."""
    (old_steps, old), (steps, new) = _read(old_graph), _read(graph)
    if old_steps != steps:
        name = next((a[0] for a, b in zip(steps, old_steps) if a != b), "its end")
        raise EnginesmithError(f"the new weights gave a graph of another structure, first at {name}")
    return {name for name in new if new[name] != old[name]}


def _read(path: Path) -> tuple[list[tuple[str, Any]], dict[str, bytes]]:
    """A graph's structure as named steps, and a hash of each weight that TensorRT takes as it is."""
    import onnx

    steps, hashes, read = list[tuple[str, Any]](), {}, set[str]()
    for body in list(_bodies(onnx.load(path, load_external_data=False).graph)):
        for node in body.node:
            settings = [one.SerializeToString() for one in node.attribute if not one.HasField("g")]
            steps.append((node.name, (node.domain, node.op_type, list(node.input), list(node.output), settings)))
            # The parser merges a batch norm's four weights into two of its own naming, and refits those itself.
            read.update(node.input[:1] if node.op_type == "BatchNormalization" else node.input)
        steps += [(port.name, port.type.SerializeToString()) for port in body.input]
        steps += [(port.name, port.type.tensor_type.elem_type) for port in body.output]
        for weight in sorted(body.initializer, key=lambda weight: weight.name):
            steps.append((weight.name, (weight.data_type, list(weight.dims))))
            copy = onnx.TensorProto()  # so that the graph never holds all of a side file
            copy.CopyFrom(weight)
            hashes[weight.name] = hashlib.sha256(onnx.numpy_helper.to_array(copy, str(path.parent)).tobytes()).digest()
    return steps, {name: digest for name, digest in hashes.items() if name in read}


def _bodies(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (one for node in graph.node for one in node.attribute if one.HasField("g")):
        yield from _bodies(attribute.g)
