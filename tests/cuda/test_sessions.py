"""A session's state on the stand-in GPU, through TensorRT's runner and ONNX Runtime's."""

import numpy as np
import pytest

from tests.cuda.test_gpu_tensors import Rig
from tests.cuda.test_runner import TWO_WAYS, rows


@pytest.mark.parametrize("kind", ["cuda-bindings", "pycuda", "onnxruntime"])
def test_the_state_never_leaves_the_card(kind, monkeypatch):
    rig = Rig(kind, monkeypatch)
    with rig.engine(TWO_WAYS) as engine:
        engine._signature.state = {"b": "total"}
        with engine.session() as one, engine.session() as other:
            for count in range(3):
                np.testing.assert_array_equal(one({"a": rows(2)})["gap"], (1 - count) * rows(2))
                other({"a": rows(5)})
            before = rig.gpus.host_copies
            (given := rig.caller.tensor(rows(2))).shape = (2, 3)
            results = [one({"a": given})["gap"] for _ in range(100)]
            assert rig.gpus.host_copies == before
            np.testing.assert_array_equal(rig.caller.read(results[-1]), -101 * rows(2))
