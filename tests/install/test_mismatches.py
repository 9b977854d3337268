"""What `doctor` says of each host, and how it learns the facts."""

import re
import shlex
import shutil
import subprocess

import pytest
from enginesmith import backends, cuda
from enginesmith.backends.mismatches import RTX_CARDS, TURING, diagnose
from enginesmith.backends.stack import Stack
from enginesmith.config.targets import Target
from enginesmith.core import host, nvidia, packages

from tests.install.hosts import A100, CONTAINER, GTX_1080, H100, JETSON, RTX_5090, T4, V100, WITH_12, WITH_13, changed
from tests.manual import shell

NO_RTX = {"tensorrt-rtx-cu12": None, "tensorrt-rtx-cu13": None}
OLD_TORCH = "pip uninstall -y torch torchvision && pip install torch==2.9.1 torchvision==0.24.1"
# For each mismatch: its package, words of its cause, and the end of its command.
HOSTS = {
    "CUDA 13": (WITH_13, []),
    "CUDA 12": (WITH_12, []),
    "CUDA 12 wheels on a later driver": (changed(WITH_12, driver=(13, 1)), []),
    "JetPack 6": (JETSON, []),
    "NVIDIA's container": (changed(CONTAINER, {"cuda-bindings": "13.3.0"}), []),
    "no driver": (changed(WITH_13, driver=None, cards={}), []),
    "CUDA 13 wheels on a CUDA 12 driver": (
        changed(WITH_13, driver=(12, 4)),
        [
            ("cuda-bindings", "CUDA 13, and the driver runs CUDA 12.4", "install 'cuda-bindings>=12.9,<13'"),
            ("tensorrt", "for CUDA 13", "-y tensorrt tensorrt-cu13 && pip install 'tensorrt-cu12>=10.3,<12'"),
            ("tensorrt-rtx", "for CUDA 13", "install 'tensorrt-rtx-cu12>=1.7,<2'"),
            ("onnxruntime-gpu", "for CUDA 13", "install 'onnxruntime-gpu>=1.23.2,<1.27'"),
            ("torch", "Models still export", OLD_TORCH),
        ],
    ),
    "a CUDA 11 driver": (changed(WITH_12, driver=(11, 4)), [("driver", "R535", "sudo reboot")]),
    "a driver upgraded under the kernel": (changed(WITH_13, status=803, cards={}), [("driver", "803", "sudo reboot")]),
    "a hidden card": (changed(WITH_13, status=100, cards={}), [("driver", "--gpus all", "CUDA_VISIBLE_DEVICES")]),
    "Volta with CUDA 13": (
        changed(WITH_13, NO_RTX, cards=V100),
        [
            ("tensorrt", "10.4 is the last that runs on the V100", "install 'tensorrt-cu12>=10.3,<10.5'"),
            ("onnxruntime-gpu", "has dropped the V100", "<1.27'"),
            ("torch", "has dropped the V100", OLD_TORCH),
        ],
    ),
    "Volta with TensorRT 10.4": (changed(WITH_12, NO_RTX | {"tensorrt-cu12": "10.4.0"}, cards=V100), []),
    "Pascal": (
        changed(WITH_12, NO_RTX, {"torch": (12, 6)}, cards=GTX_1080),
        [("tensorrt", "no TensorRT", "{backend: onnxruntime, device: cuda}]'")],
    ),
    "Blackwell with old wheels": (
        changed(WITH_12, {"tensorrt-cu12": "10.7.0"}, {"torch": (12, 6)}, cards=RTX_5090, driver=(12, 8)),
        [("tensorrt", "10.8 is the first", "'tensorrt-cu12>=10.8,<12'"), ("torch", "older than the RTX", OLD_TORCH)],
    ),
    "Hopper": (changed(WITH_13, cards=H100), [("tensorrt-rtx", "not cover the H100", "tensorrt, device: cuda}]'")]),
    "Turing": (changed(WITH_13, cards=T4), [("tensorrt-rtx", "a default", "{compute_capabilities: [7.5]}}]'")]),
    "two builds of TensorRT": (
        changed(WITH_13, {"tensorrt-cu12-libs": "11.4.0"}),
        [("tensorrt", "overwrite", "tensorrt-cu12-libs tensorrt-cu13 && pip install 'tensorrt-cu13>=10.13,<12'")],
    ),
    "two builds of ONNX Runtime": (
        changed(WITH_13, {"onnxruntime": "1.32.0"}),
        [("onnxruntime-gpu", "overwrite", "onnxruntime-gpu onnxruntime && pip install 'onnxruntime-gpu>=1.28,<2'")],
    ),
    "ONNX Runtime for CPUs, on Python 3.10": (
        changed(WITH_13, {"onnxruntime": "1.23.2", "onnxruntime-gpu": None}, python=(3, 10)),
        [("onnxruntime-gpu", "build for CPUs", "-y onnxruntime && pip install 'onnxruntime-gpu>=1.23.2,<1.27'")],
    ),
    "no cuDNN": (
        changed(WITH_12, lacks=["libcudnn.so.9"]),
        [("onnxruntime-gpu", "libcudnn.so.9", "pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.0'")],
    ),
    "ONNX Runtime for CUDA 13 beside torch for 12": (
        changed(WITH_13, built_for={"torch": (12, 8)}, lacks=["libcublas.so.13"]),
        [("onnxruntime-gpu", "libcublas.so.13", "<1.27'")],
    ),
    "nothing for the GPU": (
        Stack(driver=(12, 2), cards=H100),
        [("cuda-bindings", "need", "<13'"), ("tensorrt", "need", "pip install 'tensorrt-cu12>=10.3,<12'")],
    ),
    "JetPack's TensorRT out of sight": (
        changed(JETSON, {"tensorrt": None}),
        [("tensorrt", "--system-site-packages", "sudo apt install python3-libnvinfer")],
    ),
    "pip's TensorRT on a Jetson": (
        changed(JETSON, {"tensorrt-cu12": "10.7.0"}),
        [("tensorrt", "not built for a Jetson", "tensorrt-cu12 tensorrt && sudo apt install python3-libnvinfer")],
    ),
    "JetPack 6.0": (changed(JETSON, {"tensorrt": "8.6.2"}), [("tensorrt", "8.6 is older than 10.3", "dist-upgrade")]),
    "old bindings": (changed(WITH_12, {"cuda-bindings": "12.8.0"}), [("cuda-bindings", "older than 12.9", "<13'")]),
    "torch 2.8": (changed(WITH_12, {"torch": "2.8.0"}), [("torch", "too old", OLD_TORCH)]),
    "torch 2.15": (changed(WITH_13, {"torch": "2.15.0a0+nv"}), [("torch", "newer than", "torchvision==0.29.1")]),
    "another torch's torchvision": (
        changed(WITH_12, {"torchvision": "0.29.1"}),
        [("torchvision", "another torch than 2.9", "--no-deps 'torchvision==0.24.*'")],
    ),
}
DRIVER = """
#include <string.h>
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = 10 + index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, device == 10 ? "L4" : "H100", size); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == MAJOR ? (device == 10 ? 8 : 9) : (device == 10 ? 9 : 0);
    return which != MAJOR && which != MINOR;
}
"""


@pytest.mark.parametrize(("stack", "expected"), HOSTS.values(), ids=HOSTS)
def test_each_mismatch_is_named_with_its_command(stack, expected):
    found = diagnose(stack)
    assert [one.package for one in found] == [package for package, *_ in expected]
    for one, (_, words, command) in zip(found, expected):
        assert words in one.cause and one.mend.endswith(command)


def test_the_targets_that_it_suggests_are_valid():
    import yaml

    mends = {one.mend for stack, _ in HOSTS.values() for one in diagnose(stack) if one.mend.startswith("enginesmith")}
    targets = [Target(**one) for mend in mends for one in yaml.safe_load(shlex.split(mend)[-1].partition("=")[2])]
    assert {target.backend for target in targets} == {"onnxruntime", "tensorrt", "tensorrt-rtx"}


def test_the_cards_of_tensorrt_rtx_are_those_of_its_bindings():
    names = pytest.importorskip("tensorrt_rtx").ComputeCapability.__members__
    assert {divmod(int(name[2:]), 10) for name in names if name.startswith("SM")} == {TURING, *RTX_CARDS}


def test_builds_are_read_as_the_libraries_tell_them():
    import onnxruntime
    import torch

    told = {"torch": torch.version.cuda, "onnxruntime-gpu": onnxruntime.cuda_version}
    assert Stack.here({}).built_for == {name: packages.release(cuda) for name, cuda in told.items() if cuda}


def test_this_install_has_one_onnx_runtime_and_suits_the_driver_that_it_was_made_for():
    stack = Stack.here({})
    assert len(stack.providers("onnxruntime")) == len(backends.JUDGE.installed()) == 1
    assert not [one for one in diagnose(changed(stack, driver=(13, 0), cards=A100)) if one.stops]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_doctor_asks_the_driver_itself(tmp_path):
    from cuda.bindings.driver import CUdevice_attribute

    (tmp_path / "driver.c").write_text(DRIVER)
    prefix = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"
    flags = [f"-D{part}={getattr(CUdevice_attribute, prefix + part).value}" for part in ("MAJOR", "MINOR")]
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "driver.c", "-o", "libcuda.so.1"], cwd=tmp_path, check=True)
    (info := tmp_path / "tensorrt_cu13-11.4.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tensorrt-cu13\nVersion: 11.4.0\n")
    code = "from enginesmith.cli import doctor; doctor.show_stack(doctor.Stack.here())"
    said = shell(f"LD_LIBRARY_PATH=. python -c '{code}'", tmp_path, tmp_path)
    assert "CUDA 12.4\nGPU: L4, compute capability 8.9\nGPU: H100, compute capability 9.0\n" in said
    assert re.search(r"Mismatch: .*tensorrt .*CUDA 13.*\n  pip uninstall .* && pip install 'tensorrt-cu12>", said)


def test_a_debian_package_with_no_metadata_is_found_and_not_imported(tmp_path, monkeypatch):
    if backends.TENSORRT.installed():
        pytest.skip("this host has a TensorRT of its own")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tensorrt").mkdir()
    assert backends.TENSORRT.version() is None  # a user's folder of that name
    (tmp_path / "tensorrt/__init__.py").write_text('from .tensorrt import *\n\n__version__ = "10.3.0"\n')
    assert backends.TENSORRT.version() == host.versions.__wrapped__()["tensorrt"] == "10.3.0"


@pytest.mark.parametrize(("driver", "runs"), [((12, 4), False), ((13, 0), True)])
def test_a_wheel_that_the_driver_cannot_run_only_builds(monkeypatch, driver, runs):
    if not packages.version("tensorrt-rtx-cu13"):
        pytest.skip("needs TensorRT-RTX for CUDA 13")
    monkeypatch.setattr(nvidia, "driver", lambda: driver)
    monkeypatch.setattr(cuda, "find_card", lambda _: cuda.Card("L4", (8, 9)))
    able = backends.driver(target := Target(backend="tensorrt-rtx")).probe(target)
    assert able.build and able.run == runs and (runs or able.reason.endswith("install 'tensorrt-rtx-cu12>=1.7,<2'"))
    assert f"'tensorrt-cu{driver[0]}>" in backends.TENSORRT.missing().reason
