"""Install Enginesmith with the wheels that suit this host's NVIDIA driver, and keep its torch and its TensorRT.

    python scripts/bootstrap.py                      into the Python that runs this
    python scripts/bootstrap.py --extras hf ray
    python scripts/bootstrap.py --serving tensorrt   only what `bench` and `load` need, with these runtimes
    python scripts/bootstrap.py --create .venv       make a virtual environment, and install nothing

It needs only the standard library and pip. `make` calls it.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import shlex
import site
import subprocess
import sys
import types
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("Enginesmith needs Python 3.10 or later. Name one, as in: make PYTHON=python3.10")
sys.path.insert(0, str(ROOT / "pipeline"))
if __name__ == "__main__":  # that package's __init__.py imports libraries that are not installed yet
    _bare = sys.modules["enginesmith.backends"] = types.ModuleType("enginesmith.backends")
    _bare.__path__ = [str(ROOT / "pipeline/enginesmith/backends")]

from enginesmith.backends.stack import BUILDS, OLDEST_TENSORRT, OLDEST_TORCH, Stack, torchvision_for  # noqa: E402
from enginesmith.core import packages  # noqa: E402

RUNTIMES = ("openvino", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx")


def declared() -> tuple[list[str], dict[str, list[str]]]:
    """The dependencies and the extras. Python 3.10 reads no TOML, but its pip does."""
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
    project = toml.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return project["dependencies"], project["optional-dependencies"]


def listed(file: str) -> list[str]:
    return [line for line in (ROOT / file).read_text(encoding="utf-8").splitlines() if line and line[0] != "#"]


def keeps_torch(stack: Stack) -> bool:
    return stack.release("torch") >= OLDEST_TORCH


def needs_own_torchvision(stack: Stack) -> bool:
    """PyPI's torchvision loads only beside PyPI's torch, and other builds have a + in their version."""
    return keeps_torch(stack) and "+" in stack.versions["torch"] and "torchvision" not in stack.versions


def has_system_tensorrt(stack: Stack) -> bool:
    return stack.providers("tensorrt") == ["tensorrt"] and stack.release("tensorrt") >= OLDEST_TENSORRT


def for_building(stack: Stack, extras: Sequence[str] = ()) -> list[str]:
    if needs_own_torchvision(stack):
        vision = torchvision_for(stack.release("torch"))
        sys.exit(f"torch {stack.versions['torch']} has no torchvision. Install '{vision}' from where that torch came")
    wanted, optional = declared()
    names = [*extras, *(["tensorrt"] if stack.driver else [])]
    return fitted(stack, [*wanted, *(line for name in dict.fromkeys(names) for line in optional[name])])


def for_serving(stack: Stack, runtimes: Sequence[str] = ()) -> list[str]:
    wanted, optional = declared()
    names = {*(runtimes or (["tensorrt"] if stack.driver else ["openvino", "onnxruntime"]))}
    names |= {"cuda-bindings", "nvidia-ml-py"} if names - {"openvino", "onnxruntime"} else set()
    names |= {"openvino-telemetry"} if "openvino" in names else set()
    lines = [line.partition(";")[0] for line in (*wanted, *optional["tensorrt"]) if packages.name_in(line) in names]
    return fitted(stack, [*listed("requirements-serving.txt"), *lines])


def fitted(stack: Stack, lines: Sequence[str]) -> list[str]:
    """The requirements, with this host's build of each package that has several, and without what is kept."""
    # None drops a line, and an empty text leaves it as it is.
    swaps: dict[str, str | None] = {name: stack.requirement(name) for name in BUILDS[12]} if stack.cuda == 12 else {}
    if stack.jetson or stack.release("tensorrt") >= OLDEST_TENSORRT:
        swaps["tensorrt"] = None  # pip has none for a Jetson
    if any("-cu" in name for name in stack.providers("tensorrt-rtx")):  # the other build would overwrite it
        swaps["tensorrt-rtx"] = BUILDS[12]["tensorrt-rtx"] if "tensorrt-rtx-cu12" in stack.versions else ""
    if keeps_torch(stack):
        swaps["torch"] = f"torch=={stack.versions['torch']}"
        vision = stack.versions.get("torchvision")
        swaps["torchvision"] = f"torchvision=={vision}" if vision else torchvision_for(stack.release("torch"))
    if keeps_torch(stack) and "torch" in stack.built_for:
        if stack.built_for["torch"] >= (13,):  # it may ask for the bindings of its own CUDA
            swaps["cuda-bindings"] = ""
    elif stack.driver:  # with no torch that is known to bring them, it needs CUDA's libraries and cuDNN
        swaps["onnxruntime-gpu"] = stack.requirement("onnxruntime-gpu").replace("-gpu", "-gpu[cuda,cudnn]")
    for there, other in (("onnxruntime", "onnxruntime-gpu"), ("onnxruntime-gpu", "onnxruntime")):
        if stack.providers("onnxruntime") == [there]:  # the other would overwrite it
            swaps[other] = next(line for line in declared()[0] if packages.name_in(line) == there).partition(";")[0]
    found = []
    for line in lines:
        requirement, *marker = line.split(";")
        if (swap := swaps.get(packages.name_in(line), "")) is not None:
            found.append(";".join([swap or requirement, *marker]))
    if (keeps_torch(stack) or has_system_tensorrt(stack)) and (1,) < stack.release("numpy") < (2,):
        found.append("numpy<2")  # the system's compiled packages were built for it
    return found


def is_tested_set(stack: Stack) -> bool:
    """constraints.txt holds one set of versions, which suits only a host that brings nothing else."""
    pins = {packages.name_in(line): line.partition("==")[2] for line in listed("constraints.txt")}
    own = has_system_tensorrt(stack) or (keeps_torch(stack) and stack.versions["torch"] != pins["torch"])
    own = own or (1,) < stack.release("numpy") < (2,) or stack.built_for.get("torch", (13,)) < (13,)
    return stack.python >= (3, 11) and stack.cuda == 13 and not own and "tensorrt-rtx-cu12" not in stack.versions


def create(folder: Path, borrow: bool) -> None:
    """It borrows by a .pth file, since --system-site-packages cannot see a parent that is itself a virtual one."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    borrowed = [path for path in sys.path if path in folders and folder.resolve() not in Path(path).resolve().parents]
    run([sys.executable, "-m", "venv", str(folder)])
    if borrow and borrowed:
        home = folder / "lib/python{}.{}/site-packages".format(*sys.version_info)
        (home / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed), encoding="utf-8")
        print(f"{folder} also sees the packages of {sys.executable}, to keep its torch or TensorRT.")


def run(command: Sequence[str]) -> None:
    print(shlex.join(command), flush=True)
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    kind = parser.add_mutually_exclusive_group()
    extras = [name for name in declared()[1] if name not in ("cu12", "cu13")]
    kind.add_argument("--extras", nargs="*", default=[], choices=extras)
    kind.add_argument("--serving", nargs="*", choices=RUNTIMES, help="default: tensorrt, or with no driver the CPU's")
    parser.add_argument("--cuda", type=int, choices=list(BUILDS), help="install for this driver, as in a Dockerfile")
    parser.add_argument("--editable", action="store_true", help="run from the checkout, and not from a copy")
    parser.add_argument("--create", type=Path, metavar="FOLDER")
    parser.add_argument("--isolated", action="store_true", help="with --create: borrow no package from this Python")
    args = parser.parse_args()
    stack = dataclasses.replace(Stack.here({}), driver=(args.cuda, 0)) if args.cuda else Stack.here()
    if args.create:
        usable = keeps_torch(stack) and not needs_own_torchvision(stack)
        return create(args.create, not args.isolated and (usable or has_system_tensorrt(stack)))
    wanted = for_building(stack, args.extras) if args.serving is None else for_serving(stack, args.serving)
    pip = [sys.executable, "-m", "pip", "install"]
    run([*pip, *(["--constraint", str(ROOT / "constraints.txt")] if is_tested_set(stack) else []), *wanted])
    run([*pip, "--no-deps", *(["--editable"] if args.editable else []), str(ROOT)])


if __name__ == "__main__":
    main()
