"""The real cuda-bindings on a driver of CUDA 12.2, as R535 and JetPack 6 have. It is a stub, and no GPU run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import re
from pathlib import Path
import numpy as np
import pytest
from enginesmith import cuda
from enginesmith.cuda import bindings_device
from enginesmith.cuda.tensors import Pool

call, called = bindings_device._call, {"cuEventElapsedTime"}
bindings_device._call = lambda name, *args: called.add(name) or call(name, *args)
pool = Pool(device := cuda.open_device())
assert device.card.kind == "Old Card (SM88)"
with pool.stream() as stream:
    start, stop, unused = (device.create_event() for _ in range(3))
    device.record(start, stream)
    twin = pool.copy_of(pool.upload(np.arange(5))._block.pointer, (5,), "int64", stream)
    device.record(stop, stream)
    assert device.elapsed_ms(start, stop) == 2.5
    with pytest.raises(cuda.CudaError, match="cuEventElapsedTime failed with CUDA_ERROR_NOT_READY"):
        device.elapsed_ms(start, unused)
    device.launch(graph := device.capture(stream, lambda: True), stream)
    device.destroy_graph(graph)
    assert twin.__dlpack__() and twin.__dlpack__(stream=1) and twin.numpy().tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(cuda.CudaError, match="driver lacks cuMemBatchDecompressAsync; update it"):
        call("cuMemBatchDecompressAsync", bindings_device.driver.CUmemDecompressParams(), 0, 0, stream)
del twin
pool.close()
assert called >= set(re.findall(r'_call\\("(\\w+)"', Path(bindings_device.__file__).read_text())), called
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_every_call_and_timing_work_on_cuda_12_2(tmp_path):
    source, library = Path(__file__).with_name("old_driver.c"), tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | {"LD_LIBRARY_PATH": tmp_path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
