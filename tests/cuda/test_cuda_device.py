"""The two device classes on a real card. This file needs only NumPy, pytest and a CUDA binding."""

import subprocess
import sys

import numpy as np
import pytest
from enginesmith import cuda
from enginesmith.core import nvidia
from enginesmith.cuda import clocks
from enginesmith.cuda.buffers import Buffer


@pytest.fixture
def device(device):
    with device.current():
        yield device


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["FLOAT", "HALF", "BF16", "INT64"])
def test_a_buffer_makes_the_round_trip_between_events(device, kind):
    values, buffer = np.arange(24).reshape(4, 6).T, Buffer(device, "x", kind)
    stream, start, stop = device.create_stream(), device.create_event(), device.create_event()
    buffer.write(values)
    device.record(start, stream)
    device.upload(buffer.reserve(buffer.nbytes), buffer.host, stream)
    device.synchronize(stream)
    buffer.host[:] = 0
    device.download(buffer.host, buffer.pointer, stream)
    device.record(stop, stream)
    device.synchronize(stream)
    np.testing.assert_array_equal(buffer.read(), values)
    assert buffer.pointer % 256 == 0
    assert device.elapsed_ms(start, stop) > 0
    buffer.close()


@pytest.mark.gpu
def test_a_captured_graph_replays(device):
    source, result, stream = Buffer(device, "x", "FLOAT"), Buffer(device, "y", "FLOAT"), device.create_stream()
    source.write(np.zeros(8))
    result.write(np.zeros(8))
    pointer = source.reserve(32)

    def enqueue():
        device.upload(pointer, source.host, stream)
        device.download(result.host, pointer, stream)
        return True

    if (graph := device.capture(stream, enqueue)) is None:
        pytest.skip("this binding has no stream capture")
    source.write(np.arange(8))
    device.launch(graph, stream)
    device.synchronize(stream)
    np.testing.assert_array_equal(result.read(), np.arange(8))
    device.destroy_graph(graph)


@pytest.mark.gpu
def test_the_driver_the_binding_and_nvml_describe_one_card(device):
    pytest.importorskip("pynvml")
    status, cards = nvidia.cards()
    assert not status and cards[device.card.name] == device.card.capability and nvidia.driver() >= (12, 0)
    readings = clocks.readings(device.card.bus)
    assert readings["sm_clock_mhz"] > 0 and readings["gpu_memory_used_bytes"] > 0


def test_the_cuda_package_imports_nothing_but_numpy():
    code = "import sys, enginesmith.cuda.runner; print({'pydantic', 'onnx', 'torch', 'yaml'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("card", "wanted", "matches"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100", True),
        ("NVIDIA A100-SXM4-80GB", "A10", False),
        ("NVIDIA L40S", "L4", False),
        ("NVIDIA GeForce RTX 4090", "RTX4090", True),
    ],
)
def test_card_types_match_by_whole_words(card, wanted, matches):
    assert cuda.is_of_type(card, wanted) is matches
