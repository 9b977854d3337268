"""Top classes, masks, embeddings and the user's own functions."""

import enginesmith
import numpy as np
import onnx_ir as ir
import pytest
import torch
from enginesmith import backends
from enginesmith.compiler import steps
from enginesmith.compiler.graphs import files
from enginesmith.config.steps import After, Preprocess
from enginesmith.core.precisions import FP16, FP32
from enginesmith.core.records import Signature
from enginesmith.core.samples import Sample
from enginesmith.frontend.wrap import answers, framing
from enginesmith.frontend.wrap.framing import Span
from enginesmith.measure.answers import visible
from enginesmith.measure.comparison import Comparison, Limits

from tests.conftest import CPU_AND_RTX

RNG = np.random.default_rng(0)
TOKENS, MASK = RNG.normal(size=(4, 5, 6)), np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [0] * 5])
IMAGE, WHOLE = np.zeros((2, 3, 20, 30)), (Span(20, 20, 0, 20), Span(30, 30, 0, 30))


def in_the_graph(step, given, backend, folder, recipe=None, frames=None):
    """`given` stands for the model's inputs and its outputs at once."""
    given = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in given.items()}
    ports = [
        ir.val(name, ir.DataType.from_numpy(x.dtype), ir.Shape(["batch", *x.shape[1:]])) for name, x in given.items()
    ]
    made = [ir.node("Identity", [port], outputs=[ir.val(f"{port.name} out", port.dtype, port.shape)]) for port in ports]
    graph = ir.Graph(ports, [node.outputs[0] for node in made], nodes=made, opset_imports={"": 20})
    model, feed = ir.Model(graph, ir_version=10), given if frames is None else given | {"image": frames}
    ports += [] if frames is None else [ir.val("image", ir.DataType.UINT8, ir.Shape(["batch", "height", "width", 3]))]
    read = [f"{name} out" for name in given if name not in ("x", "mask")]
    steps.attach(model, ports, "x", recipe, step, read, "mask" if "mask" in given else None)
    setup = backends.named(backend).setup()
    return backends.driver(setup).open_artifact(files.save(model, folder / "model.onnx"), setup)(feed)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("pooling", ["mean", "max", "last", "cls"])
def test_pooling_honours_the_mask(pooling, backend, tmp_path):
    step = After(embedding={"pooling": pooling, "normalize": pooling == "mean"})
    rows = [tokens[kept > 0] for tokens, kept in zip(TOKENS[:3], MASK)]
    by_hand = {"mean": [row.mean(0) / np.linalg.norm(row.mean(0)) for row in rows], "max": [row.max(0) for row in rows]}
    by_hand |= {"last": [row[-1] for row in rows], "cls": TOKENS[:3, 0]}
    want = answers.embedding(step.embedding, TOKENS, MASK)["embedding"]
    np.testing.assert_allclose(want[:3], by_hand[pooling], atol=1e-6)
    np.testing.assert_allclose(
        in_the_graph(step, {"tokens": TOKENS, "mask": MASK}, backend, tmp_path)["embedding"], want, atol=1e-6
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("decode", ["yolov5", "detr", "detr_sigmoid"])
def test_each_decoder_gives_the_hosts_boxes(decode, backend, tmp_path):
    step, rng = After(detections={"decode": decode, "min_score": 0.3, "limit": 50}), np.random.default_rng(1)
    outputs = {"logits": 2 * rng.normal(size=(2, 30, 4)), "pred_boxes": rng.uniform(size=(2, 30, 4))}
    if decode == "yolov5":
        outputs = {"rows": rng.uniform(size=(2, 30, 8)) * [30, 20, 30, 20, 1, 1, 1, 1]}
    want, got = (
        answers.detections(step.detections, outputs, *WHOLE),
        in_the_graph(step, {"x": IMAGE} | outputs, backend, tmp_path),
    )
    assert (want["count"] > 3).all()
    for name, x in visible(want).items():
        np.testing.assert_allclose(got[name], x, atol=1e-4)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("classes", [1, 5])
def test_a_mask_is_carried_back_through_the_letterbox(classes, backend, tmp_path):
    logits, recipe = np.random.default_rng(2).normal(size=(2, classes, 10, 15)), Preprocess(letterbox=[20, 30])
    frames = np.zeros((2, 25, 75, 3), np.uint8)
    got = in_the_graph(After(segments=True), {"x": IMAGE, "logits": logits}, backend, tmp_path, recipe, frames)[
        "labels"
    ]
    band = torch.nn.functional.interpolate(torch.from_numpy(logits), (20, 30), mode="bilinear")[:, :, 5:15]
    wide = torch.nn.functional.interpolate(band, (25, 75), mode="bilinear")
    np.testing.assert_array_equal(got, wide.argmax(1) if classes > 1 else wide[:, 0] > 0)
    np.testing.assert_array_equal(got, answers.segments(logits, *framing.spans(recipe, 25, 75))["labels"])


def failure(after, want, precision=FP32, **got):
    comparison = Comparison(Limits(precision), Signature(steps={"after": after, "classes": 4}))
    comparison.add(visible(want) | {name: np.array(x) for name, x in got.items()}, Sample({}, want))
    return comparison.verdict().failure


@pytest.mark.parametrize("precision", [FP32, FP16], ids=lambda one: one.name)
def test_tied_classes_may_swap_and_faint_ones_may_not(precision):
    want = answers.top_k(3, np.array([[20, 20 - 1e-5, 1, -4]]))
    assert failure("top_k", want, precision, labels=[[1, 0, 2]]) is None
    assert "a label is not among the best" in failure("top_k", want, precision, labels=[[0, 1, 3]])
    assert "names a class twice" in failure("top_k", want, precision, labels=[[0, 0, 2]])


def test_a_pixel_may_differ_only_where_two_classes_tie():
    want = answers.segments(np.array([[[[1, 1]], [[1 - 1e-6, 0]]]]), Span(1, 1, 0, 1), Span(2, 2, 0, 2))
    assert failure("segments", want, labels=[[[1, 0]]]) is None
    assert "output 'labels' is off" in failure("segments", want, labels=[[[0, 1]]])


def test_an_onnx_classifier_takes_frames_and_gives_its_top_classes(project):
    project.model(
        "def Model():\n    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(128, 9))"
    )
    exec((project.folder / "net.py").read_text(), scope := {"__name__": __name__})
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False, "opset_version": 14}
    torch.onnx.export(scope["build"](), torch.zeros(2, 3, 16, 16), project.folder / "net.onnx", **options)
    dims = {"batch": {"min": 1, "max": 2}, "height": {"min": 16, "max": 40}, "width": {"min": 16, "max": 50}}
    keys = {"wrap": {"before": "image", "after": {"top_k": 3}}, "dims": dims, "inputs": None}
    data = {"preprocess": {"resize": 16, "interpolation": "bicubic", "mean": 0.5, "std": 0.25}}
    report = project.deploy(CPU_AND_RTX, model={"source": "net.onnx"}, data=data, **keys)
    assert report.status == "passed", report.reason
    frames = RNG.integers(0, 256, (2, 16, 20, 3), np.uint8)
    x = (frames[:, :, 2:18].transpose(0, 3, 1, 2) / np.float32(255) - 0.5) / 0.25
    scores, labels = torch.from_numpy(project.eager({"input": x})[0]).softmax(1).topk(3)
    got = enginesmith.load(project.out, "openvino-fp32")({"image": frames})
    assert got["labels"].tolist() == labels.tolist() and np.allclose(got["scores"], scores, atol=1e-5)


def test_the_users_functions_are_in_the_engine_and_stay_in_float(project):
    project.model("""
        def Model():
            return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 4))

        def before(counts):
            return (counts.float() - 40000) / 20000

        def after(result):
            return {"level": 1000 + result.exp()}
    """)
    counts = {"counts": {"shape": ["batch", 6], "dtype": "int32", "range": [20000, 60000]}}
    wrap = {"before": "net.py:before", "inputs": counts, "after": "net.py:after"}
    report = project.deploy(["onnxruntime"], "fp16", wrap=wrap)
    assert report.status == "passed", report.reason
    assert report.targets[0].reduction.keep_fp32 == ["wrap.before", "wrap.after"]
    x = RNG.integers(20000, 60000, (3, 6), np.int32)
    want = np.exp(project.eager({"input": ((x - 40000) / 20000).astype(np.float32)})[0])
    np.testing.assert_allclose(enginesmith.load(project.out)({"counts": x})["level"] - 1000, want, atol=5e-3)

    counts["counts"]["shape"] = ["batch", 7]
    assert "wrap.before gives 'x' the shape [1, 7], and `inputs` says" in project.deploy(wrap=wrap).reason
