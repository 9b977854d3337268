"""The matrix, the checker and `enginesmith check`."""

import json
import os
import signal

import numpy as np
import onnx
import onnx_ir as ir
import operator_table
import parser_readings
import pytest
import torch
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.backends.openvino import driver as openvino
from enginesmith.backends.tensorrt import driver as tensorrt
from enginesmith.compiler.graphs import files, tidying
from enginesmith.compiler.rewrites import driver
from enginesmith.compiler.support import matrix
from enginesmith.compiler.support.checker import Checker
from enginesmith.config.targets import Target
from enginesmith.jobs import workers
from enginesmith.stages import lowering
from measure_operators import entries_for

HEADER = '<ir_version: 10, opset_import: ["" : 20, "mine" : 1]>'
WRAP = 'g (float[2,4] x) => (float[2,6] y) <int64[4] p = {0,1,0,1}> { y = Pad<mode="wrap">(x, p) }'
CUSTOM = "g (float[2] x) => (float[2] y) { y = mine.Swishy(x) }"


@pytest.fixture
def findings(tmp_path):
    def check(text, backend, version=None, rewrites=True, trials=False):
        onnx.save(onnx.parser.parse_model(f"{HEADER} {text}"), path := tmp_path / "model.onnx")
        (found,) = lowering.check(path, [(Target(backend=backend), version)], rewrites, trials)
        return [(finding.op, finding.resolution) for finding in found], " ".join(map(str, found))

    return check


def test_the_docs_table_is_the_matrices():
    assert operator_table.PAGE.read_text() == operator_table.render()


def test_a_version_picks_its_matrix():
    assert [matrix.load("tensorrt", version).version for version in ("10", "10.16.1", "11.4", "8.6", None)] == [
        "10.15",
        "10.15",
        "11.0",
        "10.15",
        "11.0",
    ]
    assert {entry.evidence for entry in matrix.load("tensorrt").entries} == {"documented"}
    assert {entry.evidence for entry in matrix.load("openvino").entries} == {"measured"}


def test_a_failure_is_blamed_on_what_no_passing_case_has():
    results = [
        ({"mode=linear"}, "supported"),
        ({"mode=linear", "antialias=1"}, "wrong results"),
        ({"mode=cubic", "antialias=1"}, "wrong results"),
    ]
    gap, works = entries_for("Resize", [(frozenset(found), status) for found, status in results], (19, 20))
    assert (gap.status, gap.when, gap.cases, works.when) == ("wrong results", ("antialias=1",), 2, ("mode=linear",))


def test_gaps_hang_on_attributes_and_are_found_in_subgraphs_and_functions(findings):
    assert findings(WRAP, "openvino")[0] == [("Pad", "rewritten")] and "mode=wrap" in findings(WRAP, "openvino")[1]
    assert findings(WRAP.replace("wrap", "edge"), "openvino")[0] == findings(WRAP, "onnxruntime")[0] == []
    branch = (
        "g (float[2,2] x, bool c) => (float y) { y = If(c) <then_branch = a () => (float d) { d = "
        "Det(x) }, else_branch = b () => (float s) { s = ReduceSum<keepdims=0>(x) }> }"
    )
    function = (
        'g (float[2,2] x) => (float y) { y = mine.Volume(x) } <domain: "mine", '
        'opset_import: ["" : 20]> Volume (a) => (b) { b = Det(a) }'
    )
    assert findings(branch, "tensorrt")[0] == findings(function, "tensorrt")[0] == [("Det", "rewritten")]


def test_what_the_matrix_does_not_know_is_tried_or_called_unknown(findings):
    text = "g (float[1,1,4,4] x, float[1,5] r) => (float[1,1,2,2] y) { y = MaxRoiPool<pooled_shape=[2,2]>(x, r) }"
    assert findings(text, "tensorrt-rtx")[0] == [("MaxRoiPool", "unknown")]
    verdict, words = findings(text, "tensorrt-rtx", trials=True)
    assert verdict == [("MaxRoiPool", "unresolved")] and "tried here" in words
    assert findings(text, "onnxruntime", trials=True)[0] == []


@pytest.mark.parametrize(
    ("constants", "body", "words"),
    [
        ("uint8 z = {0}", "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", "uint8"),
        ("int8 z = {3}", "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", "zero point"),
        ("int32[2] b = {1, 2}", "d = DequantizeLinear(b, s) y = Add(x, d)", "quantised bias"),
        (
            "int8[2,2] w = {1,2,3,4}, float[2] c = {1, 2}",
            "d = DequantizeLinear<axis=0>(w, c) y = MatMul(x, d)",
            "output channels are on axis 1",
        ),
    ],
)
def test_quantisation_that_tensorrt_would_misread_is_refused(findings, constants, body, words):
    verdict, text = findings(
        f"g (float[2,2] x) => (float[2,2] y) <float s = {{0.1}}, {constants}> {{ {body} }}", "tensorrt-rtx"
    )
    assert {resolution for _, resolution in verdict} == {"unresolved"} and words in text


def test_users_close_a_gap_by_a_config_key_an_entry_point_or_a_plugin(findings, tmp_path, monkeypatch):
    (tmp_path / "swishy.py").write_text(
        'from enginesmith.rewrites import rewrite\n@rewrite("Swishy")\ndef rule(g, node):\n '
        "   return node.inputs[0] * g.Sigmoid(node.inputs[0])\n"
    )
    assert findings(CUSTOM, "openvino")[0] == [("Swishy", "unresolved")]
    assert findings(CUSTOM, "openvino", rewrites=[f"{tmp_path}/swishy.py:rule"])[0] == [("Swishy", "rewritten")]

    (info := tmp_path / "swishy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: swishy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[enginesmith.rewrites]\nswishy = swishy:rule\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert findings(CUSTOM, "openvino")[0] == [("Swishy", "rewritten")]
    (info / "entry_points.txt").unlink()

    model = ir.from_onnx_text(f"{HEADER} {CUSTOM}")
    tidying.infer_types(model)
    (finding,) = driver.close_gaps(model, Checker(Target(backend="tensorrt"), plugins={"Swishy"}), [])
    assert finding.resolution == "plugin"


def test_a_plugin_library_that_does_not_load_is_named(tmp_path):
    from enginesmith.core.errors import EnginesmithError

    (library := tmp_path / "libmine.so").write_text("not a library")
    with pytest.raises(EnginesmithError, match=r"cannot load the plugin library .*libmine"):
        tensorrt.plugin_names(Target(backend="tensorrt-rtx", options={"plugins": [library]}))


def test_check_names_a_5d_grid_sample_with_its_line_and_builds_nothing(project, cli):
    project.model("""
        class Model(nn.Module):
            def sample(self, x):
                return F.grid_sample(x, x.permute(0, 2, 3, 4, 1), align_corners=False)  # here
            def forward(self, x):
                return self.sample(x)
    """)
    config = project.config(["openvino", "tensorrt", "onnxruntime"], inputs={"x": {"shape": ["batch", 3, 2, 3, 4]}})
    done = cli("check", config, "--json")
    found = json.loads(done.stdout)["findings"]
    assert done.returncode == 0 and [(one["backend"], one["op"]) for one in found] == [
        ("openvino", "GridSample"),
        ("tensorrt", "GridSample"),
    ]
    assert all(one["source"].endswith(project.line("# here")) and "rank 5" in one["reason"] for one in found)
    assert cli("check", config, "--set", "rewrites=false").returncode == 1
    assert not [
        path for path in project.folder.parent.rglob("*") if path.suffix in (".xml", ".engine") or path.name == "build"
    ]


def test_check_on_a_bare_file(project, cli):
    onnx.save(onnx.parser.parse_model(f"{HEADER} {WRAP}"), project.folder / "m.onnx")
    project.write("junk.onnx", "not a model")
    calls = [
        ["m.onnx"],
        ["m.onnx", "--strict"],
        ["m.onnx", "--strict", "--backend", "TensorRT@10.16"],
        ["m.onnx", "--backend", "opnvino"],
        ["junk.onnx"],
    ]
    assert [cli("check", *call).returncode for call in calls] == [0, 1, 0, 2, 2]


def sampler(settings, opset=20):
    return ir.from_onnx_text(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g (float[1,2,5,6] x, float[1,3,4,2] at) => '
        f"(float[1,2,3,4] y) {{ [sample] y = GridSample<{settings}>(x, at) }}"
    )


def gaps(model, backend, version=None, trials=False):
    return driver.close_gaps(model, Checker(Target(backend=backend), version, trials), driver.built_in())


@pytest.mark.parametrize("opset", [20, 22])
@pytest.mark.parametrize(
    ("backend", "version", "misreads"),
    [
        ("tensorrt", "10.16", True),
        ("tensorrt", "11.1", True),
        ("tensorrt", "11.2", False),
        ("tensorrt", None, True),
        ("tensorrt-rtx", "1.4", True),
        ("tensorrt-rtx", "1.5", True),
        ("tensorrt-rtx", "1.7", False),
        ("tensorrt-rtx", None, True),
        ("openvino", None, False),
    ],
)
def test_sampling_modes_that_a_parser_misreads_are_gaps(backend, version, misreads, opset):
    for mode in ("linear", "cubic", "nearest"):
        found = gaps(sampler(f'mode="{mode}"', opset), backend, version)
        assert [finding.resolution for finding in found] == ["rewritten"] * (misreads and mode != "nearest")


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_graphs_for_tensorrt_name_no_mode_that_an_older_parser_lacks(backend, mode, padding, aligned):
    model = sampler(f'mode="{mode}", padding_mode="{padding}", align_corners={aligned}')
    gaps(model, backend)
    assert [node.attributes.get("mode") for node in model.graph if node.op_type == "GridSample"] == [None] * (
        mode == "linear"
    )
    rng = np.random.default_rng(0)
    x, at = (rng.uniform(-1.4, 1.4, shape).astype(np.float32) for shape in ((1, 2, 5, 6), (1, 3, 4, 2)))
    with files.temporary(model) as path:
        got = onnxruntime.open_graph(path)({"x": x, "at": at})["y"]
    want = torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(at), f"bi{mode}", padding, bool(aligned))
    np.testing.assert_allclose(got, want, atol=2e-5)


def test_a_misread_mode_is_seen_by_the_measurement_and_mended_by_the_build():
    def read():
        import tensorrt_rtx as trt

        model = sampler('mode="cubic"')
        (layer,), _alive = parser_readings.parsed(trt, ir.to_proto(model).SerializeToString())
        layer.__class__ = trt.IGridSampleLayer
        layer.interpolation_mode = trt.InterpolationMode.NEAREST  # as an older parser leaves it
        before = list(parser_readings.misread(trt, [layer], model.graph[0], 20))
        with files.temporary(model) as path:
            tensorrt._mend_sampling(trt, _alive[1], path)
        return before, list(parser_readings.misread(trt, [layer], model.graph[0], 20))

    assert workers.forked(read) == (["interpolation_mode is NEAREST, not CUBIC"], [])


def test_evidence_counts_only_for_the_operator_versions_that_it_covers(monkeypatch):
    entries = [
        matrix.Entry("GridSample", "unsupported", ("mode=nearest",), "measured", (20, 20)),
        matrix.Entry("GridSample", "supported", ("rank 4",), "measured", (20, 20)),
    ]
    monkeypatch.setattr(matrix, "load", lambda *_: matrix.Matrix("onnxruntime", "1", entries))

    def verdict(settings, opset, trials=False):
        model = sampler(settings, opset)
        gap = Checker(Target(backend="onnxruntime"), trials=trials).gap(model.graph[0], model)
        return gap and gap.certain

    opsets = (19, 20, 21, 22)  # GridSample changed in 20 and in 22
    assert [verdict("align_corners=0", opset) for opset in opsets] == [False, None, None, False]
    assert [verdict('mode="nearest"', opset) for opset in opsets] == [False, True, True, False]
    assert verdict('mode="nearest"', 19, trials=True) is None


@pytest.mark.parametrize(
    "trouble",
    [
        MemoryError(),
        OSError(28, "No space left on device"),
        ImportError("libopenvino.so: cannot open shared object file"),
        RuntimeError("Exception from src/inference/src/cpp/core.cpp:117: std::bad_alloc"),
        KeyError("y"),
        None,
    ],
)
def test_trouble_in_a_trial_is_no_verdict_and_is_not_kept(trouble, monkeypatch):
    def build(*_):
        if trouble is None:
            os.kill(os.getpid(), signal.SIGKILL)
        raise trouble

    model = ir.from_onnx_text(
        f"{HEADER} g (float[1,1,4,4] x, float[1,5] r) => (float[1,1,2,2] y) "
        "{ y = MaxRoiPool<pooled_shape=[2,2]>(x, r) }"
    )
    checker = Checker(Target(backend="openvino"))
    with monkeypatch.context() as patch:
        patch.setattr(openvino, "build", build)
        assert not checker.gap(model.graph[0], model).certain
    gap = checker.gap(model.graph[0], model)
    assert gap is None or "tried here" in gap.reason
