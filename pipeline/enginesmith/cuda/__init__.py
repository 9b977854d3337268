"""GPU memory, streams and the TensorRT runner. This package needs only NumPy and a CUDA binding."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from enginesmith.cuda.device import Card, CudaError, Device

if TYPE_CHECKING:
    from enginesmith.core.targets import Setup


def open_device(index: int = 0, binding: str = "cuda-bindings") -> Device:
    try:
        if binding == "pycuda":
            from enginesmith.cuda.pycuda_device import PyCudaDevice

            return PyCudaDevice(index)
        from enginesmith.cuda.bindings_device import BindingsDevice

        return BindingsDevice(index)
    except ImportError as error:
        raise CudaError(f"needs an NVIDIA driver and the {binding} package: pip install {binding}") from error


def find_card(setup: Setup) -> Card | str:
    """The card that a target would use, or what this host lacks."""
    try:
        device = open_device(setup.device_index, getattr(setup.options, "cuda_binding", "cuda-bindings"))
    except CudaError as error:
        return str(error)
    device.close()
    if setup.gpu and not is_of_type(device.card.name, setup.gpu):
        return f"needs a GPU of type {setup.gpu}, and {setup.device} is {device.card.name}"
    return device.card


def is_of_type(card: str, wanted: str) -> bool:
    """Match whole words, so that an A10 is not an A100 and an L4 is not an L40S."""
    words, parts = (re.findall(r"[a-z0-9]+", text.lower()) for text in (card, wanted))
    runs = ("".join(words[start:stop]) for start in range(len(words)) for stop in range(start + 1, len(words) + 1))
    return "".join(parts) in runs
