"""Hosts that people have, as facts."""

import dataclasses

from enginesmith.backends.stack import Stack

A100, V100, T4, H100 = {"A100": (8, 0)}, {"V100": (7, 0)}, {"T4": (7, 5)}, {"H100": (9, 0)}
RTX_5090, GTX_1080 = {"RTX 5090": (12, 0)}, {"GTX 1080": (6, 1)}

WITH_13 = Stack(
    driver=(13, 0),
    cards=A100,
    versions={
        "torch": "2.14.1", "torchvision": "0.29.1", "numpy": "2.4.6", "cuda-bindings": "13.5.1",
        "onnxruntime-gpu": "1.32.0", "tensorrt": "11.4.0", "tensorrt-cu13": "11.4.0", "tensorrt-rtx-cu13": "1.7.1",
    },
    built_for={"torch": (13, 0), "onnxruntime-gpu": (13, 0)},
)  # fmt: skip
WITH_12 = Stack(
    driver=(12, 2),
    cards=A100,
    versions={
        "torch": "2.9.1", "torchvision": "0.24.1", "numpy": "2.4.6", "cuda-bindings": "12.9.11",
        "onnxruntime-gpu": "1.26.0", "tensorrt-cu12": "11.4.0", "tensorrt-rtx-cu12": "1.7.1",
    },
    built_for={"torch": (12, 8), "onnxruntime-gpu": (12, 8)},
)  # fmt: skip
JETSON = Stack(
    driver=(12, 6),
    cards={"Orin": (8, 7)},
    versions={"tensorrt": "10.3.0", "numpy": "1.21.5", "cuda-bindings": "12.9.10"},
    python=(3, 10),
    machine="aarch64",
    jetson=True,
)
CONTAINER = Stack(
    driver=(13, 0),
    cards=H100,
    versions={"torch": "2.14.0a0+4fdf77b.nv26.8", "torchvision": "0.28.0a0", "numpy": "1.26.4", "tensorrt": "11.2.1"},
    built_for={"torch": (13, 3)},
    python=(3, 12),
)


def changed(stack, versions=(), built_for=(), **fields):
    """A version of None removes the package."""
    merged = {name: version for name, version in (stack.versions | dict(versions)).items() if version}
    builds = {name: cuda for name, cuda in (stack.built_for | dict(built_for)).items() if name in merged and cuda}
    return dataclasses.replace(stack, versions=merged, built_for=builds, **fields)
