"""Suppression against torchvision's, on every backend, and torchvision's detectors whole in TensorRT-RTX."""

import functools

import numpy as np
import pytest
import torch
from enginesmith import backends
from enginesmith.compiler.graphs import files, nodes
from enginesmith.compiler.rewrites.suppression import WINDOW, suppress
from enginesmith.config.targets import Target
from enginesmith.core.records import Signature
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import nms

from tests.compiler.test_bounded import FLOAT, INT64, build_in_rtx, fixed, graph_of, lowered, runner
from tests.conftest import CPU_AND_RTX

MIN_SCORE = 0.25
FAULT = """
    from unittest import mock

    from enginesmith.compiler.rewrites import suppression
    from enginesmith.rewrites import rewrite

    @rewrite("NonMaxSuppression")
    def too_lenient(g, node):
        exact = suppression._overlap
        with mock.patch.object(suppression, "_overlap", lambda g, a, b, threshold: exact(g, a, b, 0.5)):
            return suppression.suppress_in_rounds.lower(g, node)
"""
FASTER_R_CNN = """
    from torchvision.models.detection import FasterRCNN, faster_rcnn
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    class Levels(nn.Module):
        out_channels = 8

        def __init__(self):
            super().__init__()
            self.fine, self.coarse = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 2, 2)

        def forward(self, x):
            return {"0": (x := 20 * self.fine(x)), "1": self.coarse(x)}

    def Model():
        return FasterRCNN(
            Levels(), min_size=64, max_size=64, rpn_anchor_generator=AnchorGenerator(((8,), (32,)), ((1.0,),) * 2),
            box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=16),
            box_head=faster_rcnn.TwoMLPHead(32, 16), box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
            rpn_pre_nms_top_n_test=30, rpn_post_nms_top_n_test=20, box_detections_per_img=15,
        )
"""


def graph(iou, limit, batch="batch", length="n"):
    def make(g, *inputs):
        return dict(zip(("index", "kept"), suppress(g, *inputs, MIN_SCORE, iou, limit)))

    return graph_of(make, boxes=(FLOAT, batch, length, 4), scores=(FLOAT, batch, length), labels=(INT64, batch, length))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    @functools.cache
    def make(backend, iou, limit):
        model, gaps = lowered(graph(iou, limit), target := Target(backend=backend))
        assert not gaps
        if backend != "openvino":
            return runner(model)
        folder, driver = tmp_path_factory.mktemp("engine"), backends.driver(target.setup)
        with files.temporary(model) as path:
            built = driver.build(path, folder, target.setup, Signature())
        return driver.open_artifact(folder / built.file, target.setup)

    return make


def torchvisions(boxes, scores, labels, iou, limit):
    """Class by class, as `batched_nms` does for many boxes, with equal scores in the order of their positions."""
    kept = []
    for label in np.unique(labels):
        at = np.flatnonzero((labels == label) & (scores > MIN_SCORE))
        kept += at[nms(torch.from_numpy(boxes[at]), torch.from_numpy(scores[at]), iou).numpy()].tolist()
    return sorted(kept, key=lambda at: (-scores[at], at))[:limit]


def assert_as_torchvision(run, boxes, scores, labels, iou, limit):
    inputs = {"boxes": np.float32(boxes), "scores": np.float32(scores), "labels": np.int64(labels)}
    found = run(inputs)
    for image, (index, kept) in enumerate(zip(found["index"], found["kept"], strict=True)):
        wanted = torchvisions(*(x[image] for x in inputs.values()), iou, limit)
        assert index.tolist() == wanted + [0] * (limit - len(wanted))
        assert kept.tolist() == [row < len(wanted) for row in range(limit)]


@pytest.mark.parametrize("backend", CPU_AND_RTX)
@pytest.mark.parametrize(("iou", "limit"), [(0, 5), (0.5, 20), (0.25, 200), (1, 20)])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 3), st.sampled_from([1, 3, 30, 400]), st.sampled_from([2, 12]), st.integers(0, 999))
def test_it_equals_torchvision(engine, backend, iou, limit, batch, length, spread, seed):
    """Whole pixels give overlaps that equal the threshold. Some boxes are negative, empty or inverted."""
    rng = np.random.default_rng(seed)
    corner = rng.integers(-spread, spread, (batch, length, 2))
    boxes = np.concatenate([corner, corner + rng.integers(-1, 7, corner.shape)], 2)
    scores = rng.random((batch, length)) * rng.choice([0.2, 0.4, 1], (batch, 1))
    scores = np.round(scores * 8) / 8 if seed % 2 and iou < 1 else scores  # TopK alone leaves ties in any order
    assert_as_torchvision(engine(backend, iou, limit), boxes, scores, rng.choice([0, 1, 17], scores.shape), iou, limit)


@pytest.mark.parametrize("backend", CPU_AND_RTX)
def test_long_chains_and_crowds(engine, backend):
    """In the first image each box overlaps only the next. In the second, the best is followed by a crowd of copies."""
    length = 3 * WINDOW
    left = np.stack([np.arange(length) * 2, np.maximum(np.arange(length) - length + 9, 0) * 10])
    boxes, scores = np.stack([left, 0 * left, left + 5, 0 * left + 5], 2), [np.linspace(1, 0.5, length)] * 2
    assert_as_torchvision(engine(backend, 0.25, 200), boxes, scores, 0 * left, 0.25, 200)


@pytest.mark.parametrize("backend", CPU_AND_RTX)
def test_a_wild_box_that_scores_too_little_harms_no_other(engine, backend):
    boxes = [[[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6], [0, 0, np.inf, np.nan], [0, 0, 1, 1]]]
    assert_as_torchvision(engine(backend, 0.5, 20), boxes, [[0.9, 0.8, 0.7, 0.1, np.nan]], [[40] * 5], 0.5, 20)


@pytest.mark.parametrize(("batch", "length"), [(1, 8400), (2, 7), ("batch", "n")])
def test_it_builds_in_rtx(batch, length, tmp_path):
    dims = {"batch": 4, "n": 9000} if batch == "batch" else {}
    build_in_rtx(lowered(graph(0.45, 300, batch, length))[0], tmp_path, **dims)


@pytest.mark.parametrize(("centred", "limit", "length"), [(0, 3, 40), (1, 2**63 - 1, 40), (0, 2**63 - 1, "n")])
def test_the_operator_with_classes_of_its_own(centred, limit, length, tmp_path):
    def make(g, boxes, scores):
        found = g.NonMaxSuppression(boxes, scores, [limit], [0.3], [0.4] if centred else None, center_point_box=centred)
        return {"y": fixed(g, found, 800)}

    model, rng = graph_of(make, boxes=(FLOAT, 2, length, 4), scores=(FLOAT, 2, 3, length)), np.random.default_rng(0)
    plain, gaps = lowered(model)
    inputs = {"boxes": rng.random((2, 40, 4), np.float32), "scores": rng.random((2, 3, 40), np.float32)}
    assert not gaps and "NonMaxSuppression" not in {node.op_type for node in nodes.walk(plain)}
    assert runner(plain)(inputs)["y"].tolist() == runner(model)(inputs)["y"].tolist()
    build_in_rtx(plain, tmp_path, **({"n": 50} if length == "n" else {}))


def test_verification_catches_a_fault_in_the_rewrite(project):
    def make(g, corner, scores):
        boxes = g.Concat(corner, corner + 1, axis=2)
        return {"y": fixed(g, g.NonMaxSuppression(boxes, scores, [8], [0.4]), 24)}

    files.save(graph_of(make, corner=(FLOAT, 1, 30, 2), scores=(FLOAT, 1, 1, 30)), project.folder / "net.onnx")
    keys = {"model": {"source": "net.onnx"}, "inputs": None, "dims": None}
    assert project.deploy(["tensorrt-rtx"], **keys).status == "passed"
    project.write("rules.py", FAULT)
    report = project.deploy(["tensorrt-rtx"], rewrites=["rules.py:too_lenient"], **keys)
    assert "the rewrite too_lenient of NonMaxSuppression changes the result" in report.reason


def test_faster_r_cnn_is_built_whole(project):
    project.model(FASTER_R_CNN)
    step = {"decode": "torchvision", "min_score": 0, "iou": 1, "limit": 20}
    inputs = {"images": {"shape": [1, 3, 64, 64], "range": [0, 1]}}
    report = project.deploy(["tensorrt-rtx"], inputs=inputs, dims=None, wrap={"after": {"detections": step}})
    assert report.status == "passed", report.reason
    assert {"NonZero", "NonMaxSuppression", "RoiAlign"} <= {finding.op for finding in report.findings}
    images = {"images": np.random.default_rng(5).random((1, 3, 64, 64), np.float32)}
    (boxes, labels, scores), got = (
        project.eager(images),
        runner(files.load(project.out / report.targets[0].graph))(images),
    )
    assert 0 < got["count"][0] == len(boxes) < 20
    for name, want in (("boxes", boxes), ("labels", labels), ("scores", scores)):
        np.testing.assert_allclose(got[name][0, : len(want)], want, atol=1e-3)
