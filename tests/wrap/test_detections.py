"""From frames to boxes: the engines, and the proof of them."""

import enginesmith
import numpy as np
import onnx
import pytest
import torch
from enginesmith.config.steps import Detections
from enginesmith.core.precisions import FP16, FP32, INT8
from enginesmith.core.records import Signature
from enginesmith.core.samples import Sample, SampleSet
from enginesmith.frontend.wrap import answers
from enginesmith.frontend.wrap.framing import Span
from enginesmith.frontend.wrapping.pictures import picture
from enginesmith.jobs.run import Progress
from enginesmith.measure.answers import visible
from enginesmith.measure.comparison import Comparison, Limits
from enginesmith.stages.refit import refit
from PIL import Image

from tests.conftest import Project
from tests.wrap.detector import KEYS, NET, STEP, by_hand

TARGETS = ["onnxruntime-fp32", "openvino-fp32", "tensorrt-rtx-fp32", "openvino-fp16", "tensorrt-rtx-fp16"]
TARGETS += ["openvino-int8", "onnxruntime-int8", "tensorrt-rtx-int8"]


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, pool):
    project = Project(tmp_path_factory.mktemp("detector"), pool)
    project.model(NET)
    (project.folder / "photos").mkdir()
    for seed in range(40):
        Image.fromarray(picture(100 + seed, 90 + seed % 2, 160)).save(project.folder / f"photos/{seed}.png")
    targets = [dict(zip(("backend", "precision"), name.rsplit("-", 1))) for name in TARGETS]
    data = KEYS["data"] | {"calibration": {"images": "photos"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINESMITH_CACHE", str(project.folder / "cache"))
        report = project.deploy(**KEYS | {"targets": targets, "data": data})
    assert report.status == "passed", [(target.name, target.reason) for target in report.targets] + [report.reason]
    return project


def assert_as_by_hand(project, target, folder=None):
    with enginesmith.load(folder or project.out, target) as engine:
        for size in [(90, 160), (149, 31), (48, 64)]:
            frames = np.stack([picture(seed, *size) for seed in (50, 51)])
            got = engine({"image": frames})
            for row, frame in enumerate(frames):
                boxes, scores, labels = by_hand(project, frame)
                assert got["count"][row] == len(boxes) > 0
                for name, want in (("boxes", boxes), ("scores", scores), ("labels", labels)):
                    np.testing.assert_allclose(got[name][row, : len(want)], want, atol=1e-3)
                    assert not got[name][row, len(want) :].any()


def test_frames_become_the_boxes_that_a_user_would_get_by_hand(deployed):
    report = deployed.result.report
    assert [(one.name, one.dtype, one.shape) for one in report.inputs] == [
        ("image", "uint8", ["batch", "height", "width", 3])
    ]
    assert [(one.name, one.shape[1:]) for one in report.outputs] == [
        ("boxes", [20, 4]),
        ("scores", [20]),
        ("labels", [20]),
        ("count", []),
    ]
    assert {one.status for one in report.targets if one.backend == "tensorrt-rtx"} <= {"built", "verified"}
    for target in ("onnxruntime-fp32", "openvino-fp32"):
        assert_as_by_hand(deployed, target)

    # In lower precisions, the steps stay in float.
    for target in ("tensorrt-rtx-fp16", "tensorrt-rtx-int8"):
        graph = onnx.shape_inference.infer_shapes(onnx.load(deployed.out / target / "model.onnx")).graph
        narrow = {
            one.name
            for one in graph.value_info
            if one.type.tensor_type.elem_type in (onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8)
        }
        own = [node for node in graph.node if node.name.startswith("wrap.") and node.op_type != "Cast"]
        assert narrow and own and not narrow & {name for node in own for name in node.output}
    assert all(one.outputs["count"].any() for one in SampleSet(deployed.out / "bundle/samples") if one.kind == "random")


def test_a_decode_function_and_a_refit(project):
    project.model(NET)
    wrap = {"before": "image", "after": {"detections": STEP | {"decode": "net.py:decode"}}}
    assert project.deploy(**KEYS | {"wrap": wrap}).status == "passed", project.result.report.reason
    assert_as_by_hand(project, "onnxruntime-fp32")
    path = project.folder / "net.py"
    exec(path.read_text().replace("manual_seed(0)", "manual_seed(1)"), scope := {"__name__": __name__})
    torch.save(scope["build"]().state_dict(), project.folder / "new.pth")
    done = refit(project.out, project.folder / "new.pth", None, (), Progress(), project.pool)
    assert done.report.status == "passed", done.report.reason
    path.write_text(path.read_text().replace("manual_seed(0)", "manual_seed(1)"))
    assert_as_by_hand(project, "onnxruntime-fp32")


@pytest.mark.parametrize(
    ("body", "keys", "cause"),
    [
        ("return result", {}, "must return boxes [batch, n, 4] and scores [batch, n, classes], and returns a Tensor"),
        ("return result[:, :4], result[:, 4:]", {}, "returns the shapes [1, 4, 48] and [1, 3, 48]"),
        ("return result.mT[..., :4], decode(result)[1]", {}, "are they centres and sizes?"),
        ("return decode(result)[0] / 64, decode(result)[1]", {}, "multiply them by the input's width"),
        ("return decode(result)[0], decode(result)[1].logit()", {}, "apply the sigmoid or softmax"),
        ("return decode(result)[0], decode(result)[1] / 9", {}, "finds no box in any sample"),
        (
            "",
            {"wrap": {"after": {"detections": {"decode": "yolov5"}}}, "dims": {"batch": {"min": 1, "max": 2}}},
            "The model gives output_0 [1, 7, 48]",
        ),
        ("", {"data": {"preprocess": {"layout": "nhwc"}}}, "set data.preprocess.layout: nchw"),
        ("", {"data": {"preprocess": {"letterbox": 64}}}, "makes 64 x 64 pixels, and inputs.x.shape is"),
    ],
    ids=["no pair", "axes", "centres", "fractions", "logits", "blind", "decoder", "layout", "size"],
)
def test_a_wrong_step_is_named(project, body, keys, cause):
    project.model(f"{NET}\n\n    def wrong(result):\n        {body or 'pass'}\n")
    own = {"wrap": {"before": "image", "after": {"detections": STEP | {"decode": "net.py:wrong"}}}} if body else {}
    report = project.deploy(**KEYS | own | keys)
    assert report.status == "failed" and cause in report.reason and len(report.reason) < 400


def judged(change, precision, spoil=None):
    """The failure, and whether the answers differ. `change` acts on the candidates, and `spoil` on the answers."""
    rng, step, span = np.random.default_rng(0), Detections(**STEP | {"decode": "a:b", "limit": 6}), Span(99, 99, 0, 99)
    boxes = np.array(
        [[0, 0, 20, 20], [2, 0, 22, 20], [40, 40, 60, 60], [50.7693, 40, 70.7693, 60], [0, 70, 9, 90], [70, 0, 99, 9]]
    )
    scores = np.array([[0.9, 0], [0.89999, 0], [0.8, 0], [0.7, 0], [0.50001, 0], [0.6, 0.59999]])
    steps = {"after": "detections", "classes": 2, "min_score": step.min_score, "iou": step.iou}
    signature = Signature(inputs=[{"name": "image", "dtype": "uint8", "shape": [1, 99, 99, 3]}], steps=steps)
    want = answers.detections(step, {"boxes": boxes[None], "scores": scores[None]}, span, span)
    step = change(boxes, scores, step) or step
    got = visible(answers.detections(step, {"boxes": boxes[None], "scores": scores[None]}, span, span))
    if spoil:
        spoil(got)
    comparison = Comparison(Limits(precision), signature)
    comparison.add(got, Sample({"image": rng.integers(0, 9, (1, 99, 99, 3))}, want, kind="held_out"))
    return comparison.verdict().failure, any(not np.allclose(got[name], want[name], atol=0.01) for name in got)


def nudged(name, index, by):
    def change(boxes, scores, step):
        {"boxes": boxes, "scores": scores}[name][index] += by

    return change


@pytest.mark.parametrize(
    "change",
    [
        nudged("scores", (1, 0), 2e-5),
        nudged("scores", (4, 0), -2e-5),
        nudged("scores", (5, 1), 2e-5),
        nudged("boxes", (3, 0), -1e-3),
    ],
    ids=["a neighbour wins", "the score threshold", "another class", "the overlap threshold"],
)
def test_a_close_call_may_go_either_way(change):
    assert judged(change, FP32) == (None, True)


@pytest.mark.parametrize("precision", [FP32, FP16, INT8], ids=lambda one: one.name)
@pytest.mark.parametrize(
    ("change", "spoil", "cause"),
    [
        (nudged("boxes", (slice(None), slice(0, 4, 2)), 14), None, "'boxes'"),
        (nudged("scores", (slice(2, 4), 0), -0.7), None, "a box is missing"),
        (lambda b, s, step: step.model_copy(update={"iou": 1}), None, "one too many"),
        (lambda b, s, step: step.model_copy(update={"min_score": 0.85}), None, "a box is missing"),
        (None, lambda got: got["labels"][0, :3].fill(1), "'labels'"),
        (None, lambda got: got["labels"][0, :1].fill(2), "a class that the model does not have"),
        (None, lambda got: got["count"].fill(6), "is not the number of rows"),
        (None, lambda got: got["boxes"][0, -1].fill(1), "is not zero after"),
        (None, lambda got: got["scores"][0, :1].fill(0.6), "not best first"),
    ],
    ids=["shifted", "lost", "unsuppressed", "threshold", "relabelled", "unknown class", "count", "padding", "order"],
)
def test_a_planted_fault_is_caught(change, spoil, cause, precision):
    assert cause in judged(change or (lambda *_: None), precision, spoil)[0]


def test_in_fp32_a_box_that_has_moved_is_no_close_call():
    assert "'boxes' is off by" in judged(nudged("boxes", (2, 1), 0.5), FP32)[0]
