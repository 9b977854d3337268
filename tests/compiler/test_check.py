"""The matrix, the checker and `enginesmith check`."""

import json

import onnx
import onnx_ir as ir
import operator_table
import pytest
from enginesmith.compiler.graphs import tidying
from enginesmith.compiler.rewrites import driver
from enginesmith.compiler.support import matrix
from enginesmith.compiler.support.checker import Checker
from enginesmith.core.targets import Target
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
    from enginesmith.backends.tensorrt import driver as tensorrt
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
