"""The exporter's graph before any weight is folded, kept without the weights so that `refit` can put in others."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from enginesmith.core.errors import EnginesmithError, brief, listing
from enginesmith.core.records import Skeleton
from enginesmith.core.storage import SKELETON, SKELETON_GRAPH, value_hash
from enginesmith.frontend.export.probe import Observed

_ROOT = "subject.model."  # how the exporters reach the user's model
_OF_EVERY_MODULE = set(vars(torch.nn.Module()))


def save(graph: Callable[[], ir.Model], tensors: dict[str, Any], notes: Skeleton, folder: Path) -> None:
    """The graph stays as it is. No deploy fails for the sake of a later refit, so trouble is only written down."""
    (folder / SKELETON_GRAPH).unlink(missing_ok=True)
    held: list[tuple[ir.Value, Any]] = []
    try:
        model = graph()
        notes.counters = {name: number for name, number in _naming(model).items() if isinstance(number, int)}
        places = {_place(tensor): name for name, tensor in reversed(tensors.items())}
        for value in model.graph.initializers.values():
            name, weight = value.name.removeprefix(_ROOT), value.const_value
            if name not in tensors:  # a tensor that `forward` took from a list or a dictionary has lost its name
                name = places.get(_place(weight.raw)) if torch.is_tensor(getattr(weight, "raw", None)) else None
            if name and _alike(_stored(tensors[name]), weight):
                notes.weights[value.name] = name
                held.append((value, weight))
                value.const_value = ir.ExternalTensor(
                    "checkpoint", None, None, weight.dtype, shape=weight.shape, name=value.name
                )
        (folder / SKELETON_GRAPH).write_bytes(gzip.compress(ir.to_proto(model).SerializeToString(), 3, mtime=0))
    except Exception as error:
        notes.unfit = brief(error, 200)
    finally:
        for value, weight in held:
            value.const_value = weight
    notes.write(folder / SKELETON)


def filled(path: Path, notes: Skeleton, tensors: dict[str, Any]) -> ir.Model:
    try:
        model = ir.from_proto(onnx.load_model_from_string(gzip.decompress(path.read_bytes())))
    except (OSError, EOFError, zlib.error) as error:
        raise EnginesmithError(f"bundle/{path.name} is damaged ({brief(error, 120)}); deploy again") from error
    _naming(model).update({name: number for name, number in notes.counters.items() if name in _naming(model)})
    faults = []
    for key, name in notes.weights.items():
        value, new = model.graph.initializers[key], _stored(tensors[name]) if name in tensors else None
        if new is None or not _alike(new, old := value.const_value):
            faults.append(f"{name} is missing" if new is None else f"{name} is {_kind(new)}, not {_kind(old)}")
        else:
            value.const_value, new.name = new, key
    if faults:
        raise EnginesmithError(f"this is not the model that was deployed: {listing(faults)}. Deploy it instead")
    return model


def _naming(model: ir.Model) -> dict[str, Any]:
    """onnx-ir numbers new nodes and values with counters that no file keeps, and TensorRT refits weights by name."""
    return getattr(getattr(model.graph, "_name_authority", None), "__dict__", {})


def tensors_of(module: torch.nn.Module) -> dict[str, Any]:
    """Parameters and buffers, then the tensors in plain attributes, which the model may have computed from those."""
    found = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    for path, part in module.named_modules():
        for key in sorted(vars(part).keys() - _OF_EVERY_MODULE):
            for name, tensor in _within(f"{path}.{key}".lstrip("."), vars(part)[key], depth=3):
                found.setdefault(name, tensor)
    return {
        name: one
        for name, one in found.items()
        if not (torch.nn.parameter.is_lazy(one) or one.layout != torch.strided or one.is_quantized or one.is_nested)
    }


def _within(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if torch.is_tensor(value):
        yield name, value
    elif depth and isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(f"{name}.{key}", item, depth - 1)


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _stored(tensor: Any) -> ir.TensorProtocol:
    """As the exporters store it, without a copy."""
    tensor = tensor.detach()
    return ir.tensor(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def _kind(tensor: ir.TensorProtocol) -> str:
    return f"{tensor.dtype.numpy()} {list(tensor.shape)}"


def _alike(one: ir.TensorProtocol, other: ir.TensorProtocol) -> bool:
    return bool(one.dtype == other.dtype and one.shape == other.shape)


def numbers_read(seen: Observed) -> dict[str, str]:
    """By line, a hash of the Python values that `forward` takes from tensors that do not depend on its inputs."""
    return {line: value_hash(values)[:16] for line, values in seen.constants.items()}
