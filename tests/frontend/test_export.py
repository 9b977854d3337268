"""Each kind of code that stock export fails on or gets wrong, on a small model of our own."""

import enginesmith
import numpy as np
import pytest
from enginesmith.core.records import Signature
from enginesmith.frontend.export import probe, refusals
from enginesmith.measure.comparison import Comparison, Limits
from enginesmith.stages.bench import stored_bundle

from tests.conftest import CPU_AND_RTX

SEQUENCE = {
    "inputs": {"x": {"shape": ["batch", "time", 6]}},
    "dims": {"batch": {"min": 1, "opt": 2, "max": 4}, "time": {"min": 1, "opt": 4, "max": 13}},
}


def repairs(report):
    return {(repair.name, (repair.source or "").rpartition("/")[2]) for repair in report.repairs}


def test_reversible_blocks_checkpointing_and_writes_through_data(project):
    project.model("""
        from torch.utils.checkpoint import checkpoint

        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, layers, gains, x, carry):
                ctx.seen = x.data_ptr()  # address
                ctx.save_for_backward(x)
                return layers[0](x) + gains[0] * (1.0 if type(carry) == int else carry)
        reverse = Reverse.apply

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.gain = nn.Linear(6, 6), nn.Parameter(torch.linspace(-1, 1, 6))
            def forward(self, x):
                self.gain.data.clamp_(min=0.25)  # write
                y = reverse([self.layer], [self.gain], x, 0)  # first
                return checkpoint(self.layer, reverse([self.layer], [self.gain], x, y), use_reentrant=True)  # again
    """)
    project.assert_faithful(report := project.deploy())
    expected = {
        (".data", "# write"),
        ("autograd function", "# first"),
        ("data_ptr", "# address"),
        ("activation checkpoint", "# again"),
    }
    assert {(name, project.line(marker)) for name, marker in expected} <= repairs(report)


def test_caches_and_frozen_sizes(project):
    project.model("""
        import math

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("ramp", torch.arange(5.0), persistent=False)
                self.tables = {}
            def forward(self, x):
                n, t = len(x), int(x.shape[1])  # sizes
                if t > len(self.ramp):
                    self.ramp = torch.arange(t).float()
                if t not in self.tables:
                    self.tables[t] = torch.linspace(0, 1, t)
                first, second = torch.cat([x, 2 * x]).chunk(2)
                if t % 4:
                    second = F.pad(second, (0, 0, 0, 4 - t % 4))
                pooled = F.adaptive_avg_pool2d(x, (None, 4)).sum(2) + F.adaptive_max_pool2d(x, (None, 1))[..., 0]
                extra = torch.FloatTensor(n, 1).fill_(2) + second.sum((1, 2))[:, None]  # legacy
                return first.sum(2) * self.ramp[:t] / math.sqrt(t) + self.tables[t] + pooled + extra
    """)
    project.assert_faithful(report := project.deploy(**SEQUENCE))
    assert report.route == "repaired"
    assert {("dynamic size", project.line("# sizes")), ("legacy constructor", project.line("# legacy"))} <= repairs(
        report
    )
    assert "cache" in {repair.name for repair in report.repairs}


def test_recurrent_layers_of_any_length_packed_or_not(project):
    project.model("""
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.gru = nn.GRU(6, 3, 2, batch_first=True, bidirectional=True)
                self.rnn = nn.RNN(6, 4, batch_first=True)
                self.lstm = nn.LSTM(6, 2, batch_first=True, bidirectional=True)
            def forward(self, x):
                y, h = self.gru(x)
                lengths = (x[:, :, 0] > 0).sum(1).clamp(min=1)
                packed, (_, cell) = self.lstm(pack_padded_sequence(y, lengths, True, False))
                return self.rnn(y)[0], h, pad_packed_sequence(packed, True, total_length=x.shape[1])[0], cell
    """)
    project.assert_faithful(project.deploy(CPU_AND_RTX, **SEQUENCE))


def test_attention_rows_that_see_nothing_and_the_encoders_fast_path(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)
            def forward(self, x):
                q, t = x[:, None], x.shape[1]
                attended = F.scaled_dot_product_attention(q, q, q, (x[:, None, :, :1] > 0).expand(-1, 1, t, t))
                padding = torch.arange(t) > (x[:, :, 1] > 0).sum(1, keepdim=True)
                return attended, self.encoder(x, src_key_padding_mask=padding)
    """)
    project.assert_faithful(project.deploy(**SEQUENCE))


def test_nested_outputs_are_named_selected_and_renamed(project):
    project.model("""
        import dataclasses

        @dataclasses.dataclass
        class Result:
            scores: torch.Tensor
            loss: None
            extras: dict

        class Model(nn.Module):
            def forward(self, x, unused, scale=1.0):
                return Result(x * scale, None, {"x": x, "parts": [x.sum(1), None, x.argmax(1)]})
    """)
    keys = {
        "inputs": {"x": {"shape": ["batch", 6]}, "unused": {"shape": [2]}},
        "model": {"source": "net.py:build", "call_args": {"scale": 3.0}},
    }
    report = project.deploy(CPU_AND_RTX, **keys)
    assert report.status == "passed", report.reason
    assert [(s.name, s.dtype, s.shape) for s in report.outputs] == [
        ("scores", "float32", ["batch", 6]), ("extras.x", "float32", ["batch", 6]),
        ("extras.parts.0", "float32", ["batch"]), ("extras.parts.2", "int64", ["batch"]),
    ]  # fmt: skip
    assert [spec.name for spec in project.deploy(**keys, outputs={"extras.parts.2": "best"}).outputs] == ["best"]


def test_branches_loops_and_numpy_on_values(project):
    project.model("""
        class Gate(nn.Module):
            def forward(self, x):
                assert torch.isfinite(x).all()
                if x.max() > 0.999:  # rare
                    return -x
                return x.tanh()

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.gates = nn.Sequential(*(Gate() for _ in range(6)))
                self.register_buffer("ready", torch.tensor(1))
            def forward(self, x):
                y = self.gates(x) / max(x.abs().sum().item(), 1.0) if self.ready else x
                for _ in range(min(int((x > 0.5).sum()), 3)):
                    y = y * 2 + 1
                return y + torch.from_numpy(np.maximum(np.exp(x.numpy()), 1.0).astype(np.float32))
    """)
    project.assert_faithful(report := project.deploy(CPU_AND_RTX))
    assert ("branch", project.line("# rare")) in repairs(report)


def test_a_greedy_loop_over_each_sample_is_padded_and_says_so(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                return torch.stack([row.cumsum(0) * row.argmax() for row in x])
    """)
    project.assert_faithful(report := project.deploy())
    assert report.route == "padded" and any("every call computes 5 samples" in warning for warning in report.warnings)


def test_operators_that_onnx_or_a_backend_lacks(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.filter = nn.Parameter(torch.randn(4, dtype=torch.cfloat))
            def forward(self, x):
                n, t, _ = x.shape
                spectrum = torch.zeros(n, t, 4, dtype=torch.cfloat)
                spectrum[..., :3] = (torch.fft.rfft(x) * self.filter)[..., :3]
                cells, picked, mask = (x > 0).long(), x.clone(), x[..., 1] > 0
                picked[mask] = x[mask].softmax(-1) * 2
                square = x[:, 0, :4].reshape(n, 2, 2) + 3 * torch.eye(2)
                ids = (x * 1000).long()
                return (
                    torch.fft.irfft(spectrum), spectrum.abs(), x.cumprod(1), x.cummax(1).values, x.median(1).values,
                    x.new_zeros(n, 2, 6).scatter_reduce(1, cells, x, "mean", include_self=False),
                    picked, x[mask].sum(0), torch.cdist(x, x + 1, p=1), square.inverse(), square.det(),
                    torch.bucketize(x, torch.tensor([-0.5, 0.1])), (ids ^ (ids >> 2)) | 5,
                    F.adaptive_avg_pool1d(x.mT, 3),
                    F.pad(x, (2, 1), mode="circular"),
                    F.interpolate(x[:, None], (3, 4), mode="bilinear", antialias=True),
                )
    """)
    project.assert_faithful(report := project.deploy(CPU_AND_RTX, **SEQUENCE))
    assert {"complex numbers", "cumprod", "median", "cdist", "bucketize"} <= {repair.name for repair in report.repairs}
    assert {"DFT", "NonZero", "Det", "Resize"} <= {
        finding.op for finding in report.findings if finding.resolution == "rewritten"
    }


def test_two_clamps_of_one_tensor_keep_their_own_bounds(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("bounds", torch.tensor([-0.5, 0.5, -0.2, 0.1]))
            def forward(self, x):
                a, b, c, d = self.bounds
                return x.clamp(a, b) + 2 * x.clamp(c, d)
    """)
    project.assert_faithful(report := project.deploy())
    assert report.route == "plain"


def test_a_crash_in_one_route_does_not_end_the_run(project):
    project.model("""
        import os

        class Model(nn.Module):
            def forward(self, x):
                if torch.compiler.is_exporting():
                    os.abort()
                return x.relu()
    """)
    project.assert_faithful(report := project.deploy())
    assert report.route == "legacy"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x = x + torch.rand_like(x)", "random"),
        ("x = x * self.generator.random()", "random"),
        ("self.memory.append(x.sum()); x = x + sum(self.memory)", "Model.memory"),
        ("self.calls += 1; x = x * (2 if self.calls > 500 else 1)", "Model.calls"),
        ("x = torch.tensor(__import__('scipy.stats').stats.rankdata(x.numpy(), axis=1))", "NumPy"),
        ("x = torch.tensor([sorted(row) for row in x.tolist()])", "Python value"),
        ("x = x.flip(0) if x.shape[0] == 4 else x", "'batch' cannot be dynamic"),
        ("x = sum(x[i] * x[-1] for i in range(x.shape[0]))", "'batch' cannot be dynamic"),
    ],
    ids=[
        "torch random",
        "numpy generator",
        "list",
        "late counter",
        "scipy",
        "tolist",
        "one odd size",
        "loop over the batch",
    ],
)
def test_what_no_graph_can_hold_is_refused_with_its_line(project, line, words):
    project.model(f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.memory, self.calls, self.generator = [], 0, np.random.default_rng()
            def forward(self, x):
                x = x.tanh()
                {line}  # here
                return x + 1
    """)
    report = project.deploy()
    assert project.result.exit_status == 1 and not any(target.artifact for target in report.targets)
    assert project.line("# here") in report.reason.partition("\n")[0] and words in report.reason


def test_a_noisy_model_widens_its_limit_up_to_the_cap_and_says_so(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                return (x * 6000).sin()
    """)
    report = project.deploy(inputs={"x": {"shape": ["batch", 64]}})
    assert 1e-3 < report.targets[0].parity.outputs["output_0"].limit <= 1e-2
    assert any("rounding alone" in warning for warning in report.warnings)


def test_a_noisy_sample_of_the_data_widens_the_limit_for_itself_alone(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                return (x * 200).sin()
    """)
    x = np.random.default_rng(0).uniform(-1, 1, (3, 64)).astype(np.float32)
    np.savez(project.folder / "data.npz", x=x * np.float32([[1], [200], [1]]))
    report = project.deploy(inputs={"x": {"shape": [1, 64]}}, dims=None, data={"evaluation": {"npz": "data.npz"}})
    assert report.status == "passed" and sum("rounding alone" in warning for warning in report.warnings) == 1
    bundle = stored_bundle(project.out)

    def passes(sample, off):
        comparison = Comparison(Limits(), bundle.signature)
        comparison.add({"output_0": sample.outputs["output_0"] + off}, sample)
        return not comparison.misses()

    samples = list(bundle.data("evaluation"))
    assert [passes(sample, 0.005) for sample in samples] == [False, True, False]
    assert not passes(samples[1], 0.011)


def test_repairs_are_undone():
    import torch
    from enginesmith.frontend.export import repairs
    from enginesmith.frontend.export.probe import Observed
    from enginesmith.frontend.export.repairs.session import Session

    def watched():
        return (
            torch.nn.LSTM.forward,
            torch.SymInt.__hash__,
            torch.SymBool.__bool__,
            torch.nn.Module.__setattr__,
            watched.__code__,
        )

    before, session = (
        watched(),
        Session(
            type("Subject", (), {"model": torch.nn.ReLU(), "signature": Signature()}),
            Observed(files={__file__}),
            repairs.ALL,
        ),
    )
    during = []
    session.call(lambda x: during.append(watched()) or x, [torch.ones(1)])
    assert watched() == before and all(a is not b for a, b in zip(during[0], before))


def test_a_refusal_names_an_installed_packages_line_as_people_know_it():
    line = "/home/me/my work/.venv/lib/python3.11/site-packages/timm/models/net.py:7"
    failures = {route: enginesmith.EnginesmithError(f"{line}: it fails as {route}") for route in ("plain", "repaired")}
    text = str(refusals.refusal(failures, probe.Observed(), []))
    assert text.count(" timm/models/net.py:7: it fails") == 2 and "site-packages" not in text


def test_torch_cond_keeps_both_branches(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x.tanh(), (x,))
    """)
    assert project.deploy().status == "passed"
    with enginesmith.load(project.out) as engine:
        for x in (np.ones((2, 6), np.float32), -np.ones((3, 6), np.float32)):
            np.testing.assert_allclose(engine({"x": x})["output_0"], 2 * x if x.sum() > 0 else np.tanh(x), rtol=1e-5)
