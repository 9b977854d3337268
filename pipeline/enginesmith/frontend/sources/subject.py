"""The thing to deploy: a loaded model, called with named inputs and giving named tensors."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import importlib
import operator
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from enginesmith.config.schema import HUBS, Blueprint
from enginesmith.core import host, usercode
from enginesmith.core.errors import ConfigError, EnginesmithError, suggest
from enginesmith.core.samples import Arrays, corner, generate
from enginesmith.frontend.sources import (
    checkpoints,
    factory,
    random_weights,
    ranges,
    saved,
    shaking,
    tables,
    ultralytics,
)
from enginesmith.frontend.sources.base import Source
from enginesmith.frontend.sources.calling import Call
from enginesmith.frontend.sources.noise import Noise
from enginesmith.frontend.sources.on_cpu import OnCpu
from enginesmith.frontend.sources.widening import Widening
from enginesmith.frontend.wrap import functions, plan


class Stop(BaseException):
    """Not an Exception, so that the model's own handlers let it pass."""


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def load_source(config: Blueprint, on_cpu: OnCpu) -> Source:
    model = config.model
    sys.path[:0] = map(str, model.python_path)
    seed(0)
    torch.compiler.set_stance("force_eager")  # the reference is eager, whatever the model compiles
    try:
        if model.kind in HUBS:
            source = importlib.import_module(f"enginesmith.frontend.sources.{model.kind}").load(
                model.source.partition(":")[2], config
            )
        elif model.kind == "factory":
            with on_cpu.active():
                source = factory.load(model.source, config)
        elif model.kind == "script" and ultralytics.is_checkpoint(model.source):
            source = ultralytics.load(model.source, config)
        else:
            source = (saved.load_program if model.kind == "pt2" else saved.load_script)(model.source)
    except EnginesmithError:
        raise
    except (Exception, SystemExit) as error:
        raise EnginesmithError(f"cannot build the model {model.source}: {usercode.blamed(error)}") from error
    while isinstance(source.module, torch.nn.DataParallel) or hasattr(source.module, "_orig_mod"):
        source.module = getattr(source.module, "_orig_mod", None) or source.module.module
    if model.checkpoint and model.checkpoint.is_file():
        source.warnings += checkpoints.load_into(source.module, model.checkpoint, model)
        source.random_weights = False
    elif model.checkpoint:
        source.random_weights, source.stand_in = True, f"the checkpoint {model.checkpoint} does not exist"
    source.module.eval()
    if model.task:
        source = importlib.import_module("enginesmith.frontend.sources.generating").stepped(source, config)
    return source


class Subject(torch.nn.Module):
    """Tracers call it with tensors in the signature's order; `run` takes and gives named arrays."""

    def __init__(self, config: Blueprint) -> None:
        super().__init__()
        self.on_cpu = OnCpu()
        self.source: Source = load_source(config, self.on_cpu)
        self.plan = plan.make(config, self.source)
        self.signature, wrap = self.plan.exported, config.wrap
        self.wrap_before, self.wrap_after = None, functions.after(wrap)
        parameters = [spec.name for spec in self.signature.inputs if not spec.noise]
        if wrap.before not in (None, "image"):
            wanted, spatial = config.inputs or self.source.inputs, bool(wrap.step and wrap.step.is_spatial)
            if not wanted:
                raise ConfigError("inputs: give each parameter of forward(), which is what wrap.before returns")
            self.wrap_before, parameters = functions.Before(str(wrap.before), wanted, spatial), list(wanted)
        self.model = self.source.module
        self.method, self.until = config.model.method, config.model.until
        self.selection = config.outputs
        self.widening = Widening(self.model)
        self.call = Call(self.entry(), parameters, self.source.call_args | config.model.call_args, self.model)
        self.training = False
        self.output_names: list[str] = []
        if ranges.unbounded(self.signature):
            self._find_ranges()
        if self.source.random_weights:
            random_weights.liven(self)

    def _find_ranges(self) -> None:
        """On a copy, since the export must see what the model's first call does to it."""
        model, rows = self.model, {}
        inputs = generate(self.signature, corner(self.signature.dims, "min"), np.random.default_rng(0))
        with contextlib.suppress(Exception):  # the export stage explains a model that cannot run
            self.model = copy.deepcopy(model)
            self.run(inputs)
            rows = tables.rows_indexed(self, dict(zip(inputs, self.tensors(inputs))), self.model)
        self.source.warnings += ranges.widen(self.signature, rows, self.run)
        self.model = model

    def entry(self) -> Any:
        if not self.method or self.method == "forward":
            return self.source.entry or self.model
        try:
            return operator.attrgetter(self.method)(self.model)
        except AttributeError:
            known = [name for name, _ in self.model.named_modules()] + [n for n in dir(self.model) if "forward_" in n]
            raise ConfigError(
                f"model.method: the model has no '{self.method}'; {suggest(self.method, known)}"
            ) from None

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        noise = None
        if self.signature.inputs[-1].noise:
            tensors, noise = tensors[:-1], Noise(tensors[-1])
        if self.wrap_before:
            tensors = self.wrap_before({spec.name: x for spec, x in zip(self.signature.inputs, tensors)})
        on_cpu = self.on_cpu.active() if self.on_cpu.line else contextlib.nullcontext()
        with noise or contextlib.nullcontext(), self.widening.active(), on_cpu, self._stopping() as stopped:
            result = self.call(self.entry(), tensors)
        result = stopped[0] if stopped else result
        named = self._named(self.wrap_after(result) if self.wrap_after else result)
        self.output_names[:] = named
        return tuple(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in named.values())

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[list[Any]]:
        """Ends the call after the submodule `until`, whose result goes into the list."""
        stopped: list[Any] = []
        if self.until is None:
            yield stopped
            return
        known = dict(self.model.named_modules())
        if self.until not in known:
            raise ConfigError(f"model.until: the model has no submodule '{self.until}'; {suggest(self.until, known)}")

        def stop(module: Any, args: Any, result: Any) -> None:
            stopped.append(result)
            raise Stop

        with known[self.until].register_forward_hook(stop), contextlib.suppress(Stop):
            yield stopped
        if not stopped:
            raise ConfigError(f"model.until: forward() never calls '{self.until}'")

    def _named(self, result: Any) -> dict[str, Any]:
        taken = {spec.name for spec in self.signature.inputs}
        named = {}
        for index, (path, tensor) in enumerate(tensors_in(result)):
            name = ".".join(map(str, path)) if any(isinstance(key, str) for key in path) else f"output_{index}"
            named[f"{name}_out" if name in taken else name] = tensor
        if not named:
            raise EnginesmithError(f"the model returns a {type(result).__name__} with no tensor in it")
        for name in self.selection.keys() - named.keys():
            raise ConfigError(f"outputs.{name}: the model has no such output; {suggest(name, named)}")
        return {new: named[old] for old, new in self.selection.items()} or named

    def tensors(self, inputs: Arrays) -> tuple[Any, ...]:
        return tuple(torch.from_numpy(inputs[spec.name].copy()) for spec in self.signature.inputs)

    def run(self, inputs: Arrays) -> Arrays:
        if not self.widening.tried:  # that first call goes without PyTorch's fused paths, so it is no reference
            with contextlib.suppress(Exception):
                self._run(generate(self.signature, corner(self.signature.dims, "min"), np.random.default_rng(0)))
        return self._run(inputs)

    def _run(self, inputs: Arrays) -> Arrays:
        with torch.no_grad():
            try:
                results = self(*self.tensors(inputs))
            except (AssertionError, RuntimeError, TypeError) as error:
                if self.on_cpu.line or not any(word in str(error) for word in ("CUDA", "NVIDIA", "cuda")):
                    raise
                self.on_cpu.line = usercode.line_of(error) or "forward"
                results = self(*self.tensors(inputs))
        arrays = (x.detach().float() if x.dtype == torch.bfloat16 else x.detach() for x in results)
        return {name: np.array(x.numpy(), order="C") for name, x in zip(self.output_names, arrays)}

    def shaken(self, inputs: Arrays) -> Arrays:
        with shaking.shaken(self.model):
            return self.run(inputs)

    def weight_count(self) -> int:
        return sum(one.numel() for one in self.model.parameters())

    def weights_hash(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            if torch.is_tensor(tensor) and not tensor.is_quantized and tensor.layout == torch.strided:
                digest.update(tensor.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()


_BEQUEATHED: list[tuple[Subject, int]] = []


def bequeath(config: Blueprint) -> None:
    """Build the model for forked processes. OpenMP's threads do not survive a fork, so none may start before it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    subject = Subject(config)
    _BEQUEATHED[:] = [(subject, threads if torch.get_num_threads() == 1 else 1)]


def inherited(config: Blueprint) -> Subject:
    subject, threads = _BEQUEATHED[0] if _BEQUEATHED else (Subject(config), torch.get_num_threads())
    torch.set_num_threads(min(threads, host.cores()))
    return subject


def tensors_in(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """The tensors of a nested result in order, each with the keys that lead to it."""
    items: Any = ()
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        items = ((str(key), item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif hasattr(value, "__dict__") and not callable(value) and len(path) < 4:
        items = ((key, item) for key, item in vars(value).items() if not key.startswith("_"))
    for key, item in items:
        yield from tensors_in(item, (*path, key))
