"""Tensors that pass between our memory and other libraries on a real card. No runtime is needed: a copy is the work."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from enginesmith.core.errors import ConfigError
from enginesmith.cuda import CudaError, dlpack
from enginesmith.cuda.tensors import Pool

pytestmark = pytest.mark.gpu
PAUSE = 2_000_000  # cycles, which is about a millisecond

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes three quarters of the card


@pytest.fixture
def pool(device):
    yield (made := Pool(device))
    made.close()


@pytest.fixture
def torch(device):
    if not (module := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    return module


def copied(pool, given):
    with pool.stream() as stream:
        found = dlpack.borrow("x", given, 0, stream)
        return pool.copy_of(found.pointer, found.shape, found.dtype, stream)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool"])
def test_pytorch_gets_back_what_it_gave(pool, torch, dtype):
    for shape in ((2, 3, 4), (), (0, 3)):
        whole = (torch.arange(99, device="cuda") % 3).to(getattr(torch, dtype))
        given = whole[5:][: np.prod(shape, dtype=int)].reshape(shape)
        ours = copied(pool, given)
        back = torch.from_dlpack(ours)
        assert (back.device, back.dtype) == (given.device, given.dtype) and torch.equal(back, given)
        assert ours.numpy().tolist() == given.tolist()


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8", "bool"])
def test_cupy_and_jax_get_back_what_they_gave(pool, library, dtype):
    arrays, values = pytest.importorskip(library), (np.arange(24).reshape(4, 6) % 3).astype(dtype)
    if not dlpack.on_gpu(given := arrays.asarray(values)):
        pytest.skip(f"needs a {library} with CUDA")
    back = arrays.from_dlpack(copied(pool, given))
    assert dlpack.on_gpu(back) and back.dtype == dtype and back.tolist() == values.tolist()


@pytest.mark.parametrize("own_stream", [False, True])
def test_we_wait_for_a_busy_caller(pool, torch, own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        x, sums = torch.zeros(6, device="cuda"), []
        for step in range(150):
            torch.cuda._sleep(PAUSE)
            x.fill_(step)
            sums.append(copied(pool, x).numpy().sum())
        assert sums == [6 * step for step in range(150)]


def test_dropped_memory_waits_for_its_last_reader(pool, torch):
    x, sums = torch.arange(300.0, device="cuda"), []
    x.sum().item()  # loading a kernel waits for the card
    with pool.stream() as stream:
        for step in range(300):
            ours = torch.from_dlpack(pool.copy_of(x[step].data_ptr(), (1,), "float32", stream))
            torch.cuda._sleep(PAUSE)
            sums.append(ours.sum())
    assert [one.item() for one in sums] == list(range(300))


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_caller_waits_for_a_result_that_is_still_being_written(pool, torch, own_stream):
    x = torch.arange(40.0, device="cuda")
    torch.cuda.synchronize()
    with pool.stream() as stream, torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for step in range(40):
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                torch.cuda._sleep(5 * PAUSE)
            assert torch.from_dlpack(pool.copy_of(x[step].data_ptr(), (), "float32", stream)).item() == step


def test_threads_with_streams_of_their_own(pool, torch):
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [
                torch.from_dlpack(copied(pool, torch.full((step,), number, device="cuda"))).sum() for step in range(100)
            ]
            return [one.item() for one in results]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [[number * step for step in range(100)] for number in range(4)]


def test_a_result_outlives_its_pool(pool, torch):
    kept = torch.from_dlpack(ours := pool.upload(np.arange(6, dtype=np.float32)))
    pool.close()
    assert torch.from_dlpack(ours.__dlpack__(copy=True)).tolist() == ours.numpy().tolist()
    del ours
    gc.collect()
    assert kept.tolist() == [0, 1, 2, 3, 4, 5] and not pool._released
    del kept
    assert pool._released and torch.ones(3, device="cuda").sum().item() == 3


def test_refusals_leave_the_card_usable(pool, torch):
    x = torch.ones(2, 3, 4, 4, device="cuda")
    with pytest.raises(ConfigError, match="not contiguous"):
        copied(pool, x.to(memory_format=torch.channels_last))
    with pytest.raises(ConfigError, match="detach"):
        copied(pool, x.clone().requires_grad_())
    with pytest.raises(CudaError, match=r"(?i)out.of.memory"), pool.stream() as stream:
        pool.copy_of(x.data_ptr(), (1 << 42,), "uint8", stream)
    assert not dlpack.on_gpu(x.cpu().pin_memory()) and copied(pool, x).numpy().sum() == 96
