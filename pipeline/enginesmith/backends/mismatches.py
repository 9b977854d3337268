"""Where a host's driver, wheels and cards do not fit each other. The diagnosis depends only on the `Stack`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from enginesmith import cuda
from enginesmith.backends.stack import (
    BUILDS,
    NEWEST_TORCH,
    OLDEST_TENSORRT,
    OLDEST_TORCH,
    TURING,
    Stack,
    torchvision_for,
)
from enginesmith.core.nvidia import Release
from enginesmith.core.targets import Setup

VOLTA, BLACKWELL = (7, 0), (10, 0)
# What TensorRT-RTX 1.7 can build for, besides Turing, which its default engine leaves out.
RTX_CARDS = {(8, 0), (8, 6), (8, 9), (12, 0), (12, 1)}
NEW_DRIVER = "sudo ubuntu-drivers install && sudo reboot"
_STATUS = {
    100: ("shows no GPU; a container must also be started with --gpus all", "unset CUDA_VISIBLE_DEVICES"),
    803: ("does not match the kernel's module, as after an upgrade", "sudo reboot"),
    804: ("is a cuda-compat library, which this card cannot use", "sudo apt remove 'cuda-compat-*'"),
}


@dataclass(frozen=True)
class Mismatch:
    package: str
    cause: str
    mend: str
    """A shell command."""
    stops: bool = True
    """The package cannot run on the GPU until then."""


def diagnose(stack: Stack) -> list[Mismatch]:
    found = [*_clashes(stack), *_releases(stack), *_driver(stack)]
    if stack.driver and stack.driver >= (12,):
        found += [*_too_new(stack), *_missing(stack)]
        for name, capability in stack.cards.items():
            found += _on_card(stack, f"the {name} (compute capability {_text(capability)})", capability)
    return found


def usable_card(setup: Setup) -> cuda.Card | str:
    """The card that a target would use, or why its backend cannot use it."""
    card = cuda.find_card(setup)
    if isinstance(card, str):
        return card
    found = diagnose(Stack.here({card.name: card.capability}, libraries=setup.backend == "onnxruntime"))
    own = (one for one in found if one.stops and one.package.removesuffix("-gpu") == setup.backend)
    return next((f"{one.cause}: {one.mend}" for one in own), card)


def _text(release: Release) -> str:
    return ".".join(map(str, release))


def _flavours(stack: Stack, package: str) -> list[int]:
    """The major releases of CUDA that the installed builds are for. A system's TensorRT does not tell."""
    if package in stack.built_for:
        return [stack.built_for[package][0]]
    if package == "cuda-bindings":
        return list(stack.release(package)[:1])
    return [major for major in BUILDS if any(f"-cu{major}" in name for name in stack.providers(package))]


def _clashes(stack: Stack) -> Iterator[Mismatch]:
    if len(stack.providers("onnxruntime")) > 1:
        cause = "onnxruntime and onnxruntime-gpu overwrite each other"
        plain = "pip uninstall -y onnxruntime-gpu onnxruntime && pip install onnxruntime"
        yield Mismatch("onnxruntime-gpu", cause, stack.install("onnxruntime-gpu") if _is_pc(stack) else plain)
    for package in ("tensorrt", "tensorrt-rtx"):
        if len(_flavours(stack, package)) > 1:
            cause = f"the builds of {package} for CUDA 12 and for CUDA 13 overwrite each other"
            yield Mismatch(package, cause, stack.install(package))
    if stack.jetson and _flavours(stack, "tensorrt"):
        yield Mismatch("tensorrt", "pip's tensorrt is not built for a Jetson", stack.install("tensorrt"), stops=False)


def _is_pc(stack: Stack) -> bool:
    return stack.machine == "x86_64"


def _releases(stack: Stack) -> Iterator[Mismatch]:
    torch, vision, tensorrt = map(stack.release, ("torch", "torchvision", "tensorrt"))
    if torch and not OLDEST_TORCH <= torch <= NEWEST_TORCH:
        how = "is too old to export with" if torch < OLDEST_TORCH else "is newer than any that was tested"
        cause = f"torch {stack.versions['torch']} {how}; {_text(OLDEST_TORCH)} to {_text(NEWEST_TORCH)} are supported"
        yield Mismatch("torch", cause, stack.install("torch", "torchvision"), stops=torch < OLDEST_TORCH)
    elif torch and vision and vision[1] != torch[1] + 15 and "a0" not in stack.versions["torch"]:  # NVIDIA pairs others
        cause = f"torchvision {stack.versions['torchvision']} was built for another torch than {_text(torch)}"
        yield Mismatch("torchvision", cause, shlex.join(["pip", "install", "--no-deps", torchvision_for(torch)]))
    if tensorrt and tensorrt < OLDEST_TENSORRT:
        cause = f"TensorRT {_text(tensorrt)} is older than {_text(OLDEST_TENSORRT)}"
        if stack.jetson:
            cause += ", which JetPack has from 6.1 on; point apt at that release first"
        yield Mismatch("tensorrt", cause, "sudo apt dist-upgrade" if stack.jetson else stack.install("tensorrt"))
    if () < (bindings := stack.release("cuda-bindings")) < (12, 9):
        cause = f"cuda-bindings {_text(bindings)} is older than 12.9"
        yield Mismatch("cuda-bindings", cause, stack.install("cuda-bindings"), stops=False)


def _driver(stack: Stack) -> Iterator[Mismatch]:
    if stack.driver and stack.driver < (12,):
        cause = f"the driver runs CUDA {_text(stack.driver)} at most, and CUDA 12 is needed"
        if stack.jetson:
            yield Mismatch("driver", f"{cause}, so flash JetPack 6.1 or later from a PC", "sdkmanager")
        else:
            yield Mismatch("driver", f"{cause}, which takes R535 or later", NEW_DRIVER)
    if stack.status:
        how, mend = _STATUS.get(stack.status, ("does not start", NEW_DRIVER))
        yield Mismatch("driver", f"the driver {how} (CUDA error {stack.status})", mend)


def _too_new(stack: Stack) -> Iterator[Mismatch]:
    """Within one major release, a wheel runs on an older driver too."""
    assert stack.driver
    for package in ("cuda-bindings", "tensorrt", "tensorrt-rtx", "onnxruntime-gpu", "torch"):
        if len(majors := _flavours(stack, package)) == 1 and majors[0] > stack.driver[0]:
            cause = f"{package} is built for CUDA {majors[0]}, and the driver runs CUDA {_text(stack.driver)} at most"
            yield _rebuilt(stack, package, cause)


def _rebuilt(stack: Stack, package: str, cause: str) -> Mismatch:
    if package != "torch":
        return Mismatch(package, cause, stack.install(package))
    cause += ". Models still export, but PyTorch cannot be timed on the GPU"
    return Mismatch(package, cause, stack.install("torch", "torchvision"), stops=False)


def _missing(stack: Stack) -> Iterator[Mismatch]:
    if not stack.release("cuda-bindings"):
        yield Mismatch("cuda-bindings", "GPU targets need cuda-bindings", stack.install("cuda-bindings"), stops=False)
    if not stack.release("tensorrt") and stack.oldest_card >= VOLTA:
        cause = "tensorrt targets need TensorRT"
        if stack.jetson:
            cause += ". If JetPack's is there, make the virtual environment with --system-site-packages"
        yield Mismatch("tensorrt", cause, stack.install("tensorrt"), stops=False)
    if stack.providers("onnxruntime") == ["onnxruntime"] and _is_pc(stack):
        cause = "onnxruntime is the build for CPUs, and its CUDA targets need onnxruntime-gpu"
        yield Mismatch("onnxruntime-gpu", cause, stack.install("onnxruntime-gpu"))
    if stack.lacks and stack.built_for["onnxruntime-gpu"][:1] <= (stack.driver or ()):
        if stack.built_for["onnxruntime-gpu"][0] > stack.cuda:  # torch has the libraries of CUDA 12
            mend = stack.install("onnxruntime-gpu")
        else:
            mend = shlex.join(["pip", "install", f"onnxruntime-gpu[cuda,cudnn]=={stack.versions['onnxruntime-gpu']}"])
        yield Mismatch("onnxruntime-gpu", f"onnxruntime-gpu cannot load {', '.join(stack.lacks)}", mend)


def _on_card(stack: Stack, card: str, capability: Release) -> Iterator[Mismatch]:
    tensorrt, torch = stack.release("tensorrt"), stack.built_for.get("torch", ())
    instead = "enginesmith deploy CONFIG --set 'targets=[{{backend: {}, device: cuda}}]'"
    if tensorrt and capability < VOLTA:
        yield Mismatch("tensorrt", f"no TensorRT from 10 on runs on {card}", instead.format("onnxruntime"))
    elif tensorrt >= (10, 5) and capability < TURING:
        yield Mismatch("tensorrt", f"TensorRT 10.4 is the last that runs on {card}", stack.install("tensorrt"))
    elif OLDEST_TENSORRT <= tensorrt < (10, 8) and capability >= BLACKWELL:
        yield Mismatch("tensorrt", f"TensorRT 10.8 is the first that runs on {card}", stack.install("tensorrt"))
    if stack.release("tensorrt-rtx") and capability not in RTX_CARDS:  # the engine itself has the last word
        if capability == TURING:
            cause = f"a default TensorRT-RTX engine does not cover {card}"
            mend = "enginesmith deploy CONFIG --set 'targets=[{backend: tensorrt-rtx, precision: fp16, "
            mend += "options: {compute_capabilities: [7.5]}}]'"
        else:
            cause = f"TensorRT-RTX does not cover {card}, so its engines are built here but not run"
            mend = instead.format("tensorrt" if capability >= VOLTA else "onnxruntime")
        yield Mismatch("tensorrt-rtx", cause, mend, stops=False)
    for package in ("onnxruntime-gpu", "torch"):
        if capability < TURING and _flavours(stack, package) == [13] and (stack.driver or ()) >= (13,):
            yield _rebuilt(stack, package, f"{package} is built for CUDA 13, which has dropped {card}")
    if () < torch < (12, 8) and capability >= BLACKWELL:
        yield _rebuilt(stack, "torch", f"torch is built for CUDA {_text(torch)}, which is older than {card}")
