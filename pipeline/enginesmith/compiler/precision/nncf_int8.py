"""INT8 for OpenVINO, by NNCF."""

from __future__ import annotations

import itertools
import logging
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from enginesmith.backends import Runner
from enginesmith.backends.openvino import driver as openvino
from enginesmith.compiler.precision.search import Task
from enginesmith.compiler.steps.placement import is_step
from enginesmith.core.samples import Arrays
from enginesmith.measure.bundle import Bundle

MOST_BATCHES = 32
_PRODUCTS = {"Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData", "MatMul"}
_PRODUCTS |= {"LSTMSequence", "GRUSequence"}
_MOVES = {"Reshape", "Transpose", "Gather", "Squeeze", "Unsqueeze", "StridedSlice", "Slice", "Split", "VariadicSplit"}
_MOVES |= {"MaxPool", "Concat", "Pad", "Broadcast", "Interpolate", "ReduceMax"}
_MOVES |= {"ShuffleChannels", "DepthToSpace", "Convert"}


@dataclass(frozen=True)
class Recipe:
    name: str
    smoothing: float | None = None
    """SmoothQuant's alpha. With it, NNCF's transformer mode."""


TRANSFORMER, CONVOLUTIONAL = Recipe("NNCF transformer, SmoothQuant 0.5", 0.5), Recipe("NNCF symmetric")


class Nncf:
    def __init__(self, task: Task, model: ir.Model) -> None:
        self.graph, self.model, self.setup, self.bundle = task.graph, model, task.setup, task.data
        self._results = {node.name: node.outputs[0].name for node in model.graph}
        kinds = {node.op_type for node in model.graph if not is_step(node)}
        self.recipe = TRANSFORMER if "MatMul" in kinds and kinds & {"LayerNormalization", "Softmax"} else CONVOLUTIONAL

    def make(self, recipe: Recipe, kept: Collection[str]) -> Any:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # NNCF would spend seconds importing it
        import nncf
        from nncf.quantization import advanced_parameters as advanced

        nncf.set_log_level(logging.ERROR)
        model = openvino.read_graph(self.graph)
        # 7-bit weights: CPUs without VNNI add two products in 16 bits, and the file may be moved to one.
        overflow = (
            advanced.OverflowFix.ENABLE if self.setup and self.setup.device == "cpu" else advanced.OverflowFix.DISABLE
        )
        settings = advanced.AdvancedQuantizationParameters(overflow_fix=overflow, batchwise_statistics=False)
        settings.smooth_quant_alphas = advanced.AdvancedSmoothQuantParameters(matmul=recipe.smoothing or -1)
        located = self._locate(model, kept)
        return nncf.quantize(
            model,
            nncf.Dataset(_Batches(self.bundle, [port.names for port in model.inputs])),
            subset_size=MOST_BATCHES + len(self.bundle.paths("stretched")),
            model_type=nncf.ModelType.TRANSFORMER if recipe.smoothing else None,
            ignored_scope=nncf.IgnoredScope(
                names=[op.get_friendly_name() for ops in located.values() for op in ops], validate=False
            ),
            advanced_parameters=settings,
        )

    def _locate(self, model: Any, names: Collection[str]) -> dict[str, list[Any]]:
        """The operations that each ONNX node became: the one with its result, and the product behind its bias."""
        makers = {name: op for op in model.get_ops() for port in op.outputs() for name in port.names}
        found = {}
        for name in names:
            ops = [makers[self._results[name]]] if self._results[name] in makers else []
            while ops and len(ops) < 4 and ops[-1].get_type_name() in ("Add", "Multiply", "Transpose", "Reshape"):
                source = ops[-1].input_value(0)
                given = source.get_node().get_type_name() in ("Parameter", "Constant")
                if given or source.names & set(self._results.values()):
                    break
                ops.append(source.get_node())
            found[name] = ops
        return found

    def quantised(self, made: Any, names: Collection[str]) -> set[str]:
        """Of the ONNX products, those whose activation NNCF really quantised."""

        def is_quantised(op: Any) -> bool:
            source = op.input_value(0).get_node()
            return source.get_type_name() == "FakeQuantize" or (
                source.get_type_name() in _MOVES and is_quantised(source)
            )

        located = self._locate(openvino.read_graph(self.graph), names)
        ops = {op.get_friendly_name(): op for op in made.get_ops() if op.get_type_name() in _PRODUCTS}
        products = {
            name: [ops[op.get_friendly_name()] for op in group if op.get_friendly_name() in ops]
            for name, group in located.items()
        }
        return {name for name, group in products.items() if any(map(is_quantised, group))}

    def open(self, made: Any) -> Runner:
        assert self.setup is not None
        return openvino.open_artifact(made, self.setup.changed(device="cpu"))

    def save(self, made: Any, folder: Path) -> None:
        openvino.save_beside(self.graph, made, folder)

    def in_half(self, kept: Collection[str]) -> Any:
        """FP16 weights, but for the kept nodes, which a device that computes in FP16 is told to leave alone."""
        model = openvino.read_graph(self.graph)
        read = {value.name for node in self.model.graph if node.name in kept for value in node.inputs if value}
        openvino.store_in_half(model, list(itertools.chain(*self._locate(model, kept).values())), read)
        return model


class _Batches:
    """Read from disk on each of NNCF's passes, and spread over the whole set."""

    def __init__(self, bundle: Bundle, ports: list[set[str]]) -> None:
        self._bundle, self._ports = bundle, ports

    def __iter__(self) -> Iterator[Arrays]:
        step = max(len(self._bundle.paths("calibration")) // MOST_BATCHES, 1)
        spread = itertools.islice(self._bundle.data("calibration"), 0, step * MOST_BATCHES, step)
        for sample in itertools.chain(self._bundle.data("stretched"), spread):
            yield {name: sample.inputs[name] for names in self._ports for name in names & sample.inputs.keys()}
