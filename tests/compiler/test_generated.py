"""Models that nobody chose give no wrong engine, and the comparison that says so can fail."""

import subprocess
import sys

import enginesmith
import fuzz
import numpy as np
from fuzz_models import Draft

from tests.conftest import CPU_AND_RTX


def test_generated_models_give_no_wrong_engine(tmp_path):
    seeds = "5-11,2004,2005,2015,2016,2027,2039,2047,3001,3008,4001,4003"
    done = subprocess.run([sys.executable, fuzz.__file__, tmp_path, "--seeds", seeds], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = fuzz.read(tmp_path).values()
    assert [(result.verdict, result.engines) for result in results] == [("fine", 3)] * 18, done.stdout
    assert {"pass", "rewrite"} <= {name.split()[0] for result in results for name in result.acted}
    algebra = ["parallel branches", "early pools", "late upsampling", "small kernels", "winograd", "outer softmax"]
    algebra += ["sibling layers", "parted convolutions", "batch norms", "uneven norms", "layer norms", "lone norms"]
    algebra += ["few queries", "plain pools", "short softmax", "spare tokens"]
    assert {f"pass {name}" for name in algebra} <= {name for result in results for name in result.acted}


def test_a_seed_always_gives_the_same_model():
    assert Draft(5).source() == Draft(5).source() != Draft(6).source()


def test_the_comparison_notices_one_wrong_element_at_one_size(tmp_path):
    (file := tmp_path / "net.py").write_text((draft := Draft(5)).source())
    judge = fuzz.Judge(draft, file)

    def faulty(inputs):
        outputs = judge.eager(inputs)
        if inputs is judge.samples[-1][1]:
            outputs["output_0"].flat[0] += 0.01 * np.abs(outputs["output_0"]).max()
        return outputs

    assert judge.miss(lambda: judge.eager) is None
    assert "output_0 differs" in judge.miss(lambda: faulty)


def test_what_the_exporter_gets_wrong_holds_at_every_size(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x, k):
                near, wide = F.interpolate(x, (2, 46)), F.interpolate(x, scale_factor=1.3, mode="bilinear")
                return near, wide, x.diagonal(1, 2, 3), k % x.shape[3], k.div(-7, rounding_mode="trunc")
    """)
    inputs = {"x": {"shape": [1, 1, 5, "width"]}, "k": {"shape": [9], "dtype": "int32", "range": [-(2**30), 2**30]}}
    report = project.deploy(CPU_AND_RTX, inputs=inputs, dims={"width": {"min": 2, "opt": 9, "max": 60}})
    project.assert_faithful(report)
    engines = {target.name: enginesmith.load(project.out, target.name) for target in report.targets[:2]}
    rng = np.random.default_rng(0)
    for width in range(2, 61):
        sample = {"x": rng.random((1, 1, 5, width), np.float32), "k": rng.integers(-(2**30), 2**30, 9, np.int32)}
        wanted = project.eager(sample)
        for name, engine in engines.items():
            got = engine(sample)
            assert not any(map(fuzz.difference, (got[spec.name] for spec in report.outputs), wanted)), (name, width)


def test_a_size_that_fp32_rounds_otherwise_is_refused_with_its_line(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                return F.interpolate(x, scale_factor=0.7, mode="linear")  # 0.7 * 90 is just under 63
    """)
    keys = {"inputs": {"x": {"shape": [1, 1, "width"]}}, "dims": {"width": {"min": 4, "opt": 9, "max": 99}}}
    reason = project.deploy(export={"routes": ["plain"]}, **keys).reason
    assert project.line("just under") in reason and "width other than 90" in reason


def test_masked_attention_that_is_read_at_one_token_compiles_on_openvino(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.qkv = nn.Linear(4, 12)
            def forward(self, x):
                q, k, v = self.qkv(x).reshape(-1, 35, 3, 2, 2).permute(2, 0, 3, 1, 4).unbind(0)
                seen = x[:, None, None, :, 0] > 0.3
                return F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)[:, 0].tanh()
    """)
    project.assert_faithful(project.deploy(["openvino"], inputs={"x": {"shape": ["batch", 35, 4]}}))


def test_what_openvino_gets_wrong_at_some_sizes_or_values_is_rewritten(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x, k, u):
                pooled = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)
                return pooled, torch.where((k > 9) & (k.flip(0) < 99), k - 7, k), u // 7
    """)
    large = {"shape": ["width"], "dtype": "int32", "range": [-(2**30), 2**30]}
    inputs = {"x": {"shape": [1, 2, 5, "width"]}, "k": large, "u": {"shape": [9], "dtype": "uint8"}}
    report = project.deploy(["openvino"], inputs=inputs, dims={"width": {"min": 3, "opt": 9, "max": 12}})
    project.assert_faithful(report)
    assert {finding.rewrite for finding in report.findings} == {
        "pool_by_gathering",
        "select_by_products",
        "uint8_as_int32",
    }


def test_a_size_from_a_ratio_is_refused_even_where_noise_shows_no_result(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                x = F.interpolate(x, int(x.shape[2] * (64 / x.shape[1])), mode="linear")
                return x[x > 5]
    """)
    side = {"min": 40, "opt": 50, "max": 200}
    report = project.deploy(
        inputs={"x": {"shape": [1, "rows", "width"]}}, dims={"rows": side, "width": side | {"opt": 55}}
    )
    assert report.status == "failed" and "cannot be dynamic" in report.reason
