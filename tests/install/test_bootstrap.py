"""What `make` and pip install on each host. scripts/installs.py really does it."""

import subprocess
import sys

import bootstrap
import pytest
from enginesmith.backends.stack import BUILDS, NEWEST_TORCH, OLDEST_TORCH, Stack
from enginesmith.core import packages
from packaging.requirements import Requirement

from tests.install.hosts import A100, CONTAINER, JETSON, V100, WITH_12, WITH_13, changed

PLAIN = {"torch<2.15,>=2.9.0a0", "cuda-bindings<14,>=12.9", "tensorrt-rtx<2,>=1.7"}
FOR_12 = {"torch==2.9.1", "cuda-bindings<13,>=12.9", "tensorrt-rtx-cu12<2,>=1.7"}
GPU_12 = "onnxruntime-gpu[cuda,cudnn]<1.27,>=1.23.2"
# What is asked for, the packages that are not, and whether constraints.txt applies.
HOSTS = {
    "no driver": (Stack(), PLAIN, {"tensorrt", "tensorrt-cu13"}, True),
    "CUDA 13": (Stack((13, 0), A100), {*PLAIN, "tensorrt<12,>=10.3"}, {"tensorrt-cu12"}, True),
    "CUDA 13, again": (WITH_13, {"torch==2.14.1", "tensorrt-rtx<2,>=1.7"}, {"tensorrt"}, True),
    "CUDA 12": (Stack((12, 2), A100), {*FOR_12, GPU_12, "tensorrt-cu12<12,>=10.3"}, {"tensorrt-rtx"}, False),
    "CUDA 12, then a new driver": (changed(WITH_12, driver=(13, 0)), FOR_12, {"tensorrt", "tensorrt-rtx"}, False),
    "CUDA 13 and Python 3.10": (Stack((13, 0), A100, python=(3, 10)), {*FOR_12, GPU_12}, {"tensorrt"}, False),
    "Volta": (Stack((13, 0), V100), {*FOR_12, "tensorrt-cu12<10.5,>=10.3"}, {"tensorrt"}, False),
    "a container": (
        CONTAINER,
        {"torch==2.14.0a0+4fdf77b.nv26.8", "torchvision==0.28.0a0", "numpy<2"},
        {"tensorrt", "tensorrt-cu13"},
        False,
    ),
    "torch alone": (
        Stack(versions={"torch": "2.11.0"}),
        {"torch==2.11.0", "torchvision==0.26.*"},
        set(),
        False,
    ),
    "torch that is too old": (Stack(versions={"torch": "2.5.0"}), PLAIN, set(), True),
    "torch for CUDA 13 on a CUDA 12 driver": (
        changed(WITH_13, driver=(12, 4)),
        {"torch==2.14.1", "cuda-bindings<14,>=12.9", "onnxruntime-gpu<1.27,>=1.23.2"},
        {"tensorrt-cu12", "tensorrt-rtx-cu12"},
        False,
    ),
    "a Jetson with a GPU build of ONNX Runtime": (
        changed(JETSON, {"onnxruntime-gpu": "1.24.0"}),
        {"numpy<2", "cuda-bindings<13,>=12.9"},
        {"tensorrt", "tensorrt-cu12", "tensorrt-rtx-cu12", "onnxruntime"},
        False,
    ),
}


def on(stack, lines):
    marks = {
        "sys_platform": "linux",
        "platform_machine": stack.machine,
        "python_version": "{}.{}".format(*stack.python),
    }
    applying = (line for line in lines if not (marker := Requirement(line).marker) or marker.evaluate(marks))
    return {str(Requirement(line.partition(";")[0])) for line in applying}


@pytest.mark.parametrize(("stack", "asked", "absent", "pinned"), HOSTS.values(), ids=HOSTS)
def test_the_wheels_follow_the_host(stack, asked, absent, pinned):
    found = on(stack, bootstrap.for_building(stack))
    assert asked <= found and not absent & set(map(packages.name_in, found))
    assert bootstrap.is_tested_set(stack) == pinned


@pytest.mark.parametrize(
    ("stack", "added"),
    [
        (JETSON, {"cuda-bindings", "nvidia-ml-py"}),
        (Stack((12, 2), A100), {"cuda-bindings", "nvidia-ml-py", "tensorrt-cu12"}),
        (Stack(), {"openvino", "openvino-telemetry", "onnxruntime"}),
    ],
)
def test_a_serving_install_adds_only_a_runtime(stack, added):
    short = set(map(packages.name_in, bootstrap.listed("requirements-serving.txt")))
    assert set(map(packages.name_in, bootstrap.for_serving(stack))) == short | added


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("major", BUILDS)
def test_pips_extras_agree_with_make(major, machine):
    stack = Stack(driver=(major, 0), machine=machine)
    names = ["tensorrt", "cuda-bindings", *(["onnxruntime-gpu"] if machine == "x86_64" else [])]
    assert on(stack, bootstrap.declared()[1][f"cu{major}"]) == on(stack, map(stack.requirement, names))


def test_pip_accepts_every_torch_that_is_claimed_and_every_pin():
    ranges = {packages.name_in(line): Requirement(line).specifier for line in bootstrap.declared()[0]}
    for minor in range(OLDEST_TORCH[1], NEWEST_TORCH[1] + 1):
        assert all(f"2.{minor}.{rest}" in ranges["torch"] for rest in ("0a0+50eac811a6.nv25.9", "1", "1+cu126"))
    assert "2.8.0" not in ranges["torch"] and f"2.{NEWEST_TORCH[1] + 1}.0" not in ranges["torch"]
    pins = {packages.name_in(line): line.partition("==")[2] for line in bootstrap.listed("constraints.txt")}
    assert all(pins[name] in ranges[name] for name in pins.keys() & ranges.keys())
    assert BUILDS[13]["torch"] == f"torch=={pins['torch']}"


@pytest.mark.parametrize("borrow", [True, False])
def test_a_new_environment_sees_the_torch_of_its_parent(tmp_path, monkeypatch, borrow):
    monkeypatch.setattr(bootstrap, "run", lambda command: subprocess.run([*command, "--without-pip"], check=True))
    bootstrap.create(tmp_path / "my env", borrow)
    code = "import importlib.util as u; print(getattr(u.find_spec('torch'), 'origin', None))"
    ours, theirs = (
        subprocess.check_output([one, "-c", code]) for one in (sys.executable, tmp_path / "my env/bin/python")
    )
    assert b"torch" in ours and theirs == (ours if borrow else b"None\n")


def test_a_torch_from_elsewhere_does_not_get_pypis_torchvision():
    with pytest.raises(SystemExit, match=r"2\.13\.0\+cpu has no torchvision\. Install 'torchvision==0\.28\.\*'"):
        bootstrap.for_building(Stack(versions={"torch": "2.13.0+cpu"}))


def test_the_installer_needs_only_the_standard_library():
    bare = ["-I", *(["-S"] if sys.version_info >= (3, 11) else [])]  # 3.10 reads TOML with pip
    assert b"--serving" in subprocess.check_output([sys.executable, *bare, bootstrap.__file__, "--help"])
