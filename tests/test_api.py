"""`enginesmith.deploy`"""

import subprocess
import sys

import enginesmith
import numpy as np
import pytest
import torch
from enginesmith.core.errors import ConfigError

NOTEBOOK = """
    import enginesmith, numpy as np, torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(9, 4)
        def forward(self, x, ids, gain=1):
            return {"sum": (x + self.table(ids)) * gain}

    net, x, ids = Net().train(), torch.randn(2, 4), torch.tensor([0, 8])
    keys = {"dims": {"batch": {"min": 1, "max": 4}}, "targets": [{"backend": "onnxruntime"}], "benchmark": False}
    report = enginesmith.deploy(net, "out", example_inputs=(x, ids, 3), **keys)
    assert net.training and report.name == "Net" and report.inputs[1].range == (0, 8)
    np.savez("case.npz", x=x[:1], ids=ids[1:], want=net(x[:1], ids[1:], 3)["sum"].detach())
"""


def test_a_live_module_whose_class_has_no_file_to_import(project):
    done = subprocess.run([sys.executable, project.write("run.py", NOTEBOOK)], cwd=project.folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    case = np.load(project.folder / "case.npz")
    got = enginesmith.load(project.out)({"x": case["x"], "ids": case["ids"]})["sum"]
    np.testing.assert_allclose(got, case["want"], atol=1e-5)


@pytest.mark.parametrize(
    ("args", "keys", "message"),
    [
        ((), {}, "needs example_inputs"),
        (((torch.ones(1, 2),),), {}, "second argument is the output folder"),
        ((), {"example_inputs": torch.ones(1, 2), "target": []}, "did you mean 'targets'"),
    ],
)
def test_wrong_calls(args, keys, message):
    with pytest.raises(ConfigError, match=message):
        enginesmith.deploy(torch.nn.Linear(2, 2), *args, **keys)
