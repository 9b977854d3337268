"""`predict` and the report's photographs, on deployed folders."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from enginesmith.cli import predict
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Signature, Steps, TensorSpec
from enginesmith.core.samples import Sample
from enginesmith.frontend.data import kept
from enginesmith.measure import readings
from enginesmith.measure.examples import Worst, unpacked
from enginesmith.report import drawing
from PIL import Image

from tests.conftest import Project

NAMES = ["red", "<b>green</b>", "blue"]
HEAD = '<ir_version: 9, opset_import: ["" : 20]> g (float[batch,3,32,32] x) => '
FRAMES = {"height": {"min": 16, "opt": 32, "max": 64}, "width": {"min": 16, "opt": 64, "max": 96}}
LETTERBOX = {"letterbox": 32, "fill": 0, "interpolation": "nearest"}


def save(project, kind):
    """The detector has a box for each square of 8 pixels, whose colour gives its scores."""
    cells = "cells = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(x)"
    body = {
        "detector": f"""(float[batch,7,16] y)
            <int64[3] shape = {{0, 3, 16}}, int64[1] axis = {{1}}, float zero = {{0}}> {{
            {cells}  scores = Reshape(cells, shape)  sum = ReduceSum(scores, axis)  none = Mul(sum, zero)
            boxes = Add(none, grid)  y = Concat<axis = 1>(boxes, scores) }}""",
        "segmenter": "(float[batch,3,32,32] y) { y = Relu(x) }",
        "classifier": "(float[batch,3] y) { mean = GlobalAveragePool(x)  y = Flatten(mean) }",
    }
    model = onnx.parser.parse_model(HEAD + body[kind])
    if kind == "detector":
        grid = [[8 * column + 4, 8 * row + 4, 8, 8] for row in range(4) for column in range(4)]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(grid, np.float32).T, "grid"))
    onnx.save(model, project.folder / "net.onnx")
    for index in range(4):  # a square of 16 pixels in the lower half
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[16:, 16 * index : 16 * index + 16, index % 3] = 250 - index
        Image.fromarray(pixels).save(project.write(f"photos/{index}.png", ""))
        project.write(f"labels/{index}.txt", f"{index % 3} {index / 4 + 0.125} 0.75 0.25 0.5")
        Image.fromarray(np.where(pixels.any(2), index % 3, 255).astype(np.uint8)).save(
            project.write(f"masks/{index}.png", "")
        )


def deployed(project, kind, labels=None, preprocess=LETTERBOX, **keys):
    save(project, kind)
    evaluation = {"images": "photos"} | ({"labels": labels} if labels else {})
    data = {"preprocess": preprocess, "classes": NAMES, "evaluation": evaluation if preprocess else None}
    report = project.deploy(model={"source": "net.onnx"}, inputs=None, data=data, **keys)
    assert report.status == "passed", report.reason
    return report


def answers(project, capsys, *files, out=None):
    predict.run(project.out, [str(project.folder / file) for file in files], out, True, None, False)
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def detector(tmp_path_factory, pool):
    project = Project(tmp_path_factory.mktemp("detector"), pool)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINESMITH_CACHE", str(project.folder / "cache"))
        wrap = {"before": "image", "after": {"detections": {"decode": "yolo"}}}
        deployed(project, "detector", "labels", wrap=wrap, dims={"batch": {"min": 2, "max": 3}} | FRAMES)
    return project


def test_a_deploy_takes_map_and_shows_photographs(detector):
    report = detector.result.report
    found = report.targets[0].accuracy
    assert (found.metric, found.samples, found.reference, found.engine) == ("map", 4, pytest.approx(1), found.reference)
    assert report.classes == NAMES and len(report.photographs) == 3
    assert (detector.out / "report.html").read_text().count('<img src="data:image/jpeg') == 3
    for one in report.photographs:
        pixels = np.asarray(Image.open(detector.out / one.file), int)
        frame = np.abs(pixels - drawing.colour(int(one.name[0]) % 3)).max(2) < 40
        assert all(half.sum() > 300 for half in np.array_split(frame, 2, 1))


def test_boxes_are_named_and_drawn_in_the_photographs_own_pixels_without_torch(detector, tmp_path):
    Image.open(detector.folder / "photos/1.png").resize((192, 96), 0).save(large := tmp_path / "1.png")
    code = "import sys; sys.modules['torch'] = None; from enginesmith.cli.app import main; main()"
    command = [sys.executable, "-c", code, "predict", detector.out, detector.folder / "photos/1.png", large]
    small, scaled = json.loads(subprocess.check_output([*command, "--json", "--out", tmp_path]))
    assert small["detections"] == [
        {"label": 1, "name": NAMES[1], "score": pytest.approx(249 / 255), "box": [16, 16, 32, 32]}
    ]
    assert scaled["detections"][0]["box"] == [48, 48, 96, 96] and small["drawn"] != scaled["drawn"]
    assert np.abs(np.subtract(Image.open(small["drawn"]).getpixel((80, 130)), drawing.colour(1))).max() < 60


def test_lines_for_people_and_wrong_files(detector, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    predict.run(detector.out, [str(detector.folder / "photos")], None, False, None, False)
    assert "2.png: blue 97% -> predictions/2-predicted.jpg" in capsys.readouterr().out
    for file, message in (
        ("a.jpg", "does not exist"),
        ("labels/0.txt", "not a readable"),
        ("labels", "no photographs"),
    ):
        with pytest.raises(EnginesmithError, match=message):
            answers(detector, capsys, file)


def test_a_mask_comes_back_through_the_hosts_letterbox(project, capsys):
    found = deployed(project, "segmenter", "masks", wrap={"after": "segments"}).targets[0].accuracy
    assert (found.metric, found.engine) == ("miou", 1)
    (answer,) = answers(project, capsys, "photos/2.png", out=project.folder / "drawn")
    assert [(one["name"], one["share"]) for one in answer["segments"]] == [("red", 7 / 8), ("blue", 1 / 8)]
    np.testing.assert_array_equal(Image.open(answer["mask"]), 2 * (np.array(Image.open(answer["file"]))[..., 2] > 0))


def test_a_bare_classifier_needs_only_its_preprocessing(project, capsys):
    deployed(project, "classifier")
    best = answers(project, capsys, "photos/2.png")[0]["classes"][0]
    logit = np.exp(248 / 255 / 16)
    assert (best["name"], best["score"]) == ("blue", pytest.approx(logit / (logit + 2)))
    deployed(project, "classifier", preprocess=None)
    with pytest.raises(EnginesmithError, match="does not say how photographs or texts become its inputs"):
        answers(project, capsys, "photos/2.png")


def test_the_worst_disagreements_are_kept_in_order():
    specs = [TensorSpec(name=name, dtype="float32", shape=[]) for name in ("boxes", "scores", "labels", "count")]
    image = TensorSpec(name="image", dtype="uint8", shape=[5, 2, 2, 3])
    worst = Worst(Signature(inputs=[image], outputs=specs, steps=Steps(after="detections")), False)
    want = {"boxes": np.tile([0.0, 0, 10, 10], (5, 1, 1)), "scores": np.ones((5, 1))}
    want |= {"labels": np.zeros((5, 1), int), "count": np.ones(5, int)}
    got = want | {
        "boxes": want["boxes"] * np.reshape([1, 0.5, 1, 0.9, 1], (5, 1, 1)),
        "count": np.array([1, 1, 1, 1, 0]),
    }
    sample = Sample({"image": np.arange(60, dtype=np.uint8).reshape(image.shape)}, want, kind="evaluation")
    worst.watching(lambda _: got, sample)(sample.inputs)
    assert [one.disagreement for one in worst.examples()] == pytest.approx([1, 0.75, 0.19])
    assert readings.read("detections", unpacked(worst.examples()[1].engine)).found[0].box == [0, 0, 5, 5]


def test_a_hub_models_tokenizer_and_image_processor_are_kept(tmp_path):
    import transformers
    from enginesmith.frontend.sources import hf
    from enginesmith.frontend.sources.base import Source

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "long", "text"]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path / "hub")
    source = Source(SimpleNamespace(config=transformers.BertConfig(vocab_size=8)))
    hf._text(source, str(tmp_path / "hub"), {}, ["attention_mask"], None)
    ids = TensorSpec(name="input_ids", dtype="int64", shape=[1, "length"])
    signature = Signature(inputs=[ids], dims={"length": {"min": 4, "max": 8, "multiple_of": 4}})
    kept.write(source.preprocessor, signature, tmp_path)
    texts = kept.Texts(tmp_path, kept.Kept.read(tmp_path / kept.FILE).texts, signature)
    inputs, cut = texts.inputs("A long text")
    assert inputs["input_ids"].tolist() == [[2, 5, 6, 7, 3, 0, 0, 0]] and inputs["attention_mask"].sum() == 5
    assert not cut and texts.inputs("a " * 7)[1]

    own = hf.image_preprocessor(transformers.ConvNextImageProcessor(size={"shortest_edge": 16}))
    signature = Signature(inputs=[TensorSpec(name="pixel_values", dtype="float32", shape=[1, 3, 16, 16])])
    kept.write(own, signature, tmp_path)
    photograph = [Image.effect_noise((40, 30), 50).convert("RGB")]
    got, want = (one.convert(photograph, signature)["pixel_values"] for one in (kept.processor_in(tmp_path), own))
    assert kept.Kept.read(tmp_path / kept.FILE).processor and np.array_equal(got, want)
