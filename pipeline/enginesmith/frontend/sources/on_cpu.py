"""Code that says `cuda` runs on the CPU, where the reference is taken."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # it lists torch's functions when first imported, which must not happen while they are patched
from torch.overrides import TorchFunctionMode

from enginesmith.core import usercode


def hide_gpus() -> None:
    """Make this process, and those forked from it, behave as on a host with no GPU.

    PyTorch counts the cards once, so neither a worker's variables nor a model that sets them brings one back.
    """
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTORCH_NVML_BASED_CUDA_CHECK="0")
    torch.cuda.is_available()


def _moved(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_cuda else value


class OnCpu(TorchFunctionMode):
    """Remembers the first line that asked for a GPU, because a mode is only worth its side effects if one did."""

    line: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        asked = func is torch.Tensor.cuda
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            moved = tuple(map(_moved, args))
            asked, args = any(a is not b for a, b in zip(args, moved)), moved
        if "device" in kwargs and (device := _moved(kwargs["device"])) is not kwargs["device"]:
            asked, kwargs["device"] = True, device
        if asked:
            self.line = self.line or usercode.current_line()
        return args[0] if func is torch.Tensor.cuda else func(*args, **kwargs)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        load = torch.load

        @functools.wraps(load)
        def load_on_cpu(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
            return load(file, "cpu", *args, **kwargs)

        legacy = {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in ("Float", "Long", "Byte", "Bool", "Int")}
        idle: dict[str, Any] = dict.fromkeys(("set_device", "synchronize", "empty_cache"), lambda *_, **__: None)
        with (
            mock.patch.object(torch, "load", load_on_cpu),
            mock.patch.multiple(torch.cuda, **legacy, **idle),
            mock.patch.object(torch.cuda, "_lazy_init", lambda: None),  # torch calls it before any mode sees `device`
            self,
        ):
            yield
