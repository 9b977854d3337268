import pytest
from enginesmith import cuda


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def device(request):
    """A real card, through each binding."""
    try:
        opened = cuda.open_device(0, request.param)
    except cuda.CudaError as error:
        pytest.skip(str(error))
    yield opened
    opened.close()
