"""Programs that PyTorch saved: .pt2 and TorchScript."""

from __future__ import annotations

from typing import Any

import torch
import torch.export.passes

from enginesmith.config.schema import Input
from enginesmith.core.errors import ConfigError, brief
from enginesmith.core.targets import Dim
from enginesmith.frontend.sources.base import DEFAULT_BATCH, Source


def load_script(path: str) -> Source:
    try:
        return Source(torch.jit.load(path, map_location="cpu"))
    except (RuntimeError, ValueError) as error:
        raise ConfigError(
            f"{path} is not TorchScript ({brief(error, 100)}). If it holds weights, give it as model.checkpoint, and "
            "the model's code as model.source"
        ) from error


class Program(torch.nn.Module):
    """An exported program behind a plain `forward`, whose nodes keep their source lines when it is traced again."""

    def __init__(self, program: Any, names: list[str]) -> None:
        super().__init__()
        self.graph, self.names = program.module(check_guards=False), names
        self.spec = program.call_spec

    def train(self, mode: bool = True) -> Program:
        return self  # the mode was fixed when it was exported

    def forward(self, **inputs: Any) -> Any:
        tensors = (inputs[name] for name in self.names)
        with torch.fx.traceback.preserve_node_meta():
            flat = torch.fx.Interpreter(self.graph).run(*tensors, enable_io_processing=False)
        return torch.utils._pytree.tree_unflatten(list(flat), self.spec.out_spec)


def load_program(path: str) -> Source:
    try:
        program = torch.export.passes.move_to_device_pass(torch.export.load(path), "cpu")
    except Exception as error:
        raise ConfigError(
            f"{path} cannot be loaded ({brief(error, 160)}); save it again with torch.export.save"
        ) from error
    kinds = torch.export.graph_signature.InputKind
    arguments = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == kinds.USER_INPUT]
    examples = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    source = Source(Program(program, [argument.name for argument in arguments]))
    names: dict[Any, str] = {}
    for argument in arguments:
        example = examples[argument.name]
        if not isinstance(example, torch.Tensor):
            source.call_args[argument.name] = example
            continue
        shape: list[int | str] = []
        for axis, size in enumerate(example.shape):
            if isinstance(size, int):
                shape.append(size)
                continue
            leading = axis == 0 and "batch" not in names.values()
            shape.append(name := names.setdefault(size.node.expr, "batch" if leading else f"{argument.name}_{axis}"))
            span = program.range_constraints.get(size.node.expr)
            low = 1 if span is None or span.lower <= 2 else int(span.lower)  # export's ranges start at 2 but admit 1
            if span is not None and span.upper < 2**20:
                source.dims[name] = Dim(min=low, max=int(span.upper))
            elif name == "batch" and low == 1:
                source.dims[name] = DEFAULT_BATCH
        source.inputs[argument.name] = Input.model_validate({"shape": shape, "dtype": str(example.dtype)[6:]})
    return source
