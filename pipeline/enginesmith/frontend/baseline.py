"""Eager PyTorch, timed like an engine: NumPy arrays in and out."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from enginesmith.config.schema import Benchmark, Blueprint
from enginesmith.core.records import Timing
from enginesmith.core.samples import Arrays
from enginesmith.frontend.sources.subject import Subject
from enginesmith.measure import timing, tokens
from enginesmith.measure.bundle import Bundle


class Eager:
    def __init__(self, subject: Subject, device: str) -> None:
        self.subject, self.device = subject.to(device), torch.device(device)
        if self.device.type == "cuda":
            subject.on_cpu.line = None
            for module in subject.model.modules():  # `to` leaves tensors that are plain attributes behind
                held = vars(module)
                held.update({name: one.to(device) for name, one in held.items() if torch.is_tensor(one)})

    def _tensors(self, inputs: Arrays) -> list[Any]:
        return [torch.from_numpy(inputs[spec.name]).to(self.device) for spec in self.subject.signature.inputs]

    def __call__(self, inputs: Arrays) -> list[Any]:
        with torch.no_grad():
            return [result.cpu() for result in self.subject(*self._tensors(inputs))]  # the copy waits for the GPU

    def generate(self, prompt: Arrays, count: int, on_token: Callable[..., None]) -> object:
        """transformers' own. It asks its stopping criteria once after each token."""

        def never(ids: Any, *_: Any, **__: Any) -> Any:
            on_token(ids[:, -1].cpu())
            return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        return self.subject.source.entry.continued(prompt, **lengths, stopping_criteria=[never])

    def device_times(self, inputs: Arrays) -> dict[str, float] | None:
        if self.device.type != "cuda":
            return None
        tensors = self._tensors(inputs)
        torch.cuda.synchronize(self.device)
        start = time.perf_counter()
        with torch.no_grad():
            self.subject(*tensors)
        torch.cuda.synchronize(self.device)
        return {"compute": (time.perf_counter() - start) * 1e3}


def built_for(config: Blueprint, device: str) -> Subject:
    """The model is built on the CPU. It sees the card meanwhile, and its plain `cuda` means that one."""
    if device != "cpu":
        torch.cuda.init()
        torch.cuda.set_device(torch.device(device).index or 0)
    return Subject(config)


def benchmark(config: Blueprint, bundle: Bundle, device: str, options: Benchmark) -> list[Timing]:
    eager, signature = Eager(built_for(config, device), device), bundle.signature
    if signature.generation:
        return tokens.timings(eager.generate, signature, options)
    work = timing.workload(signature, bundle.samples(), options.batches)
    return [timing.latency(eager, point, inputs, signature.count(point), options) for point, inputs in work]
