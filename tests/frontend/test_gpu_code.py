"""Code that is written for a GPU gives the same graph on a host with one as on a host without."""

import pytest
from enginesmith.config.reading import read_config
from enginesmith.config.schema import Benchmark
from enginesmith.core import nvidia
from enginesmith.jobs.run import Progress, started
from enginesmith.stages.model import TimeEager

from tests.wrap import detector

MODELS = {
    "everywhere": """
        device = torch.device("cuda")

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(6, 2).cuda()
            def forward(self, x):
                return self.layer(x.to(device)) + torch.ones(2, device="cuda:0")
    """,
    "only in forward": """
        class Model(nn.Module):
            def forward(self, x):
                return x.cuda().sin()
    """,
    "there and back": """
        class Model(nn.Module):
            def forward(self, x):
                return (x.cuda() + torch.ones(6, device="cuda")).sin().cpu()
    """,
    "where there is one": """
        device = "cuda" if torch.cuda.is_available() else "cpu"

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(6, 2).to(device)
                self.offset = torch.ones(2, device=device)
            def forward(self, x):
                return self.layer(x.to(device)) + self.offset
    """,
    "chooses its card": """
        import os

        os.environ["CUDA_VISIBLE_DEVICES"] = "0"

        class Model(nn.Module):
            def forward(self, x):
                return x.cuda().sin().cpu()
    """,
    "asks and does not use it": """
        FAST = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)

        class Model(nn.Module):
            def forward(self, x):
                return x.sin()
    """,
}


@pytest.fixture(params=["no card", pytest.param("card", marks=pytest.mark.gpu)])
def host(request):
    if (request.param == "card") != bool(nvidia.driver()):
        pytest.skip(f"needs a host with {'an' if request.param == 'card' else 'no'} NVIDIA driver")


@pytest.mark.parametrize("kind", MODELS)
def test_the_reference_and_the_export_are_made_on_the_cpu(project, host, kind):
    project.model(MODELS[kind])
    report = project.deploy()
    assert (report.status, report.route) == ("passed", "plain"), report.reason
    assert ("cuda" in {repair.name for repair in report.repairs}) == ("is_available" not in MODELS[kind])


def assert_timed_on_the_card(project, **keys):
    if not nvidia.driver():
        pytest.skip("needs an NVIDIA GPU and its driver")
    report = project.deploy(**keys)
    assert report.status == "passed", report.reason
    config, bundle = read_config(project.config(**keys)), project.result.bundles[report.targets[0].name]
    with started(Progress(), config.name, config.timeout, False, project.pool) as run:
        timings = run.do(TimeEager(config.blueprint, bundle, "cuda", Benchmark(seconds=0.05))).result
    assert timings and all(one.latency_ms.p50 > 0 for one in timings)
    return timings


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODELS)
def test_pytorch_is_timed_on_the_card(project, kind):
    project.model(MODELS[kind])
    assert all(one.compute_ms.p50 > 0 for one in assert_timed_on_the_card(project))


@pytest.mark.gpu
def test_pytorch_is_timed_on_the_card_beside_an_engine_that_takes_frames(project):
    project.model(detector.NET)
    assert_timed_on_the_card(project, **detector.KEYS)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "bart", "whisper"])
def test_generation_in_pytorch_is_timed_on_the_card(project, kind):
    from tests.runtime import test_generation

    _, keys = test_generation.saved(getattr(test_generation, kind), project.folder / "model")
    assert_timed_on_the_card(project, inputs=None, dims={"batch": {"min": 1, "max": 3}}, **keys)
