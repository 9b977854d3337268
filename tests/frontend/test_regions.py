"""Boxes and masks as people's tools write them, and the metrics that are taken on them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from enginesmith.config.schema import Accuracy, DataSet, Preprocess
from enginesmith.core.errors import ConfigError
from enginesmith.core.precisions import FP32, INT8
from enginesmith.core.records import Exported, Signature, Steps, TensorSpec
from enginesmith.core.samples import Sample, SampleSet
from enginesmith.frontend.data import classes, images, job
from enginesmith.frontend.data.writer import Writer
from enginesmith.measure import accuracy, metrics
from enginesmith.measure.bundle import Bundle
from enginesmith.measure.verify import verify
from enginesmith.stages.bench import samples_in
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

NAMES, IDS = ["cat", "traffic light", "dog"], [1, 4, 9]
DIMS = {"batch": {"min": 1, "max": 4}, "height": {"min": 16, "max": 64}, "width": {"min": 16, "max": 96}}
FRAMES = TensorSpec(name="image", dtype="uint8", shape=["batch", "height", "width", 3])
FLOATS = TensorSpec(name="x", dtype="float32", shape=["batch", 3, 32, 32])


def planes(inputs):
    (x,) = inputs.values()
    return x.transpose(0, 3, 1, 2) / 255 if x.dtype == np.uint8 else x


def detect(inputs):
    """A box around what is bright in each channel, whose number is its class."""
    x = planes(inputs)
    found = {"boxes": np.zeros((len(x), 3, 4), np.float32), "scores": np.zeros((len(x), 3), np.float32)}
    found |= {"labels": np.zeros((len(x), 3), int), "count": np.zeros(len(x), int)}
    for row, channel in np.argwhere(x.max((2, 3)) > 0.6):
        (ys, xs), at = np.nonzero(x[row, channel] > 0.5), (row, found["count"][row])
        found["boxes"][at] = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
        found["scores"][at], found["labels"][at] = x[row, channel].max(), channel
        found["count"][row] += 1
    return found


def segment(inputs):
    x = planes(inputs)
    return {"labels": np.where(x[:, 0] > 0.5, 1, np.where(x[:, 1] > 0.5, 2, 0))}


class Set:
    """Photographs of red, green and blue rectangles, and the data stage on them."""

    def __init__(self, folder):
        self.folder, self.truth, self.runs, rng = folder, {}, 0, np.random.default_rng(0)
        (folder / "images").mkdir()
        for index in range(12):
            pixels, rows = np.zeros((48, (64, 80)[index > 5], 3), np.uint8), []
            for channel in range(3 if index else 0):
                x, y, w, h = (4 * rng.integers([0, 0, 4, 4], [8, 4, 8, 8])).tolist()
                pixels[y : y + h, x : x + w, channel] = rng.integers(200, 256)
                rows.append((channel, x, y, w, h))
            Image.fromarray(pixels).save(folder / f"images/{index}.png")
            self.truth[index] = rows, pixels

    def coco(self):
        sizes = {index: pixels.shape for index, (_, pixels) in self.truth.items()}
        boxes = [(index, row) for index, (rows, _) in self.truth.items() for row in rows]
        return {
            "images": [
                {"id": 7 * i, "file_name": f"{i}.png", "height": h, "width": w} for i, (h, w, _) in sizes.items()
            ],
            "categories": [{"id": number, "name": name} for number, name in zip(IDS, NAMES)],
            "annotations": [
                {"id": n, "image_id": 7 * i, "category_id": IDS[c], "bbox": box, "area": 1, "iscrowd": 0}
                for n, (i, (c, *box)) in enumerate(boxes, 1)
            ],
        }

    def write(self, name, content):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    def yolo(self, line="{c} {x} {y} {w} {h}\n", folder="labels/val"):
        for index, (rows, pixels) in self.truth.items():
            text = ""
            for c, *box in rows:
                left, top, w, h = np.divide(box, pixels.shape[1::-1] * 2)
                text += line.format(c=c, x=left + w / 2, y=top + h / 2, w=w, h=h, l=left, t=top, r=left + w, b=top + h)
            path = self.write(f"{folder}/{index}.txt", text)
        return path.parent

    def masks(self, change=lambda mask: mask, ending=".png"):
        (self.folder / "masks").mkdir(exist_ok=True)
        for index, (_, pixels) in self.truth.items():
            mask = change(segment({"image": pixels[None]})["labels"][0].astype(np.uint8))
            (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(
                self.folder / f"masks/{index}{ending}"
            )
        return self.folder / "masks"

    def prepare(self, labels, run=detect, names=(), count=3, recipe=None, metric=None, dims=DIMS):
        steps = Steps(frames=not recipe, after="segments" if run is segment else "detections", classes=count)
        signature = Signature(inputs=[FLOATS if recipe else FRAMES], steps=steps)
        signature = signature.model_validate(
            signature.model_dump() | {"dims": {"batch": DIMS["batch"]} if recipe else dims}
        )
        settings, self.runs = Accuracy(metric=metric), self.runs + 1
        beside = classes.names_beside(labels) if labels.is_dir() else {}
        marking = classes.Marking(accuracy.metric_of(settings, steps), names, beside)
        subject = SimpleNamespace(run=run, source=SimpleNamespace(preprocessor=None))
        self.out = self.folder / f"prepared/{self.runs}"
        writer = Writer(subject, signature, self.out, recipe, marking)
        prepared = job.prepare(writer, "evaluation", DataSet(images=self.folder / "images", labels=labels), {}, 0)
        self.bundle = Bundle.of(Exported(signature=signature, route=""), prepared, settings, samples_in(self.out))
        self.warnings = " ".join(prepared.warnings)
        return verify(run, self.bundle, FP32).accuracy.reference


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "set").mkdir()
    return Set(tmp_path / "set")


@pytest.mark.parametrize(("metric", "index"), [("map", 0), ("map50", 1)])
def test_map_is_pycocotools_with_crowds_and_gaps_in_the_ids(photos, metric, index):
    coco, rng = photos.coco(), np.random.default_rng(1)
    for one in coco["annotations"]:
        one |= {"bbox": (one["bbox"] + rng.uniform(0, 5, 4)).tolist(), "iscrowd": int(rng.random() < 0.2)}
    del coco["annotations"][5:9]
    truth, rows = COCO(path := photos.write("instances.json", coco)), []
    for number, (_, pixels) in photos.truth.items():
        found = {name: x[0] for name, x in detect({"image": pixels[None]}).items()}
        for box, score, label in zip(found["boxes"][: found["count"]], found["scores"], found["labels"]):
            rows.append([7 * number, *box[:2], *(box[2:] - box[:2]), score, IDS[label]])
    direct = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
    for step in (direct.evaluate, direct.accumulate, direct.summarize):
        step()
    assert 0.1 < direct.stats[index] < 0.9
    assert photos.prepare(path, metric=metric) == pytest.approx(direct.stats[index], abs=1e-12)


@pytest.mark.parametrize(
    "line",
    [
        "{c} {x} {y} {w} {h}\n",
        "\r\n{c}.0\t{x}\t{y}\t{w}\t{h} \r\n",
        "{c},{x},{y},{w},{h}\n",
        "{c} {l} {t} {r} {t} {x} {b}\n",
    ],
)
def test_yolo_files_of_boxes_or_polygons_and_empty_or_missing_ones(photos, line):
    folder = photos.yolo(line)
    assert photos.prepare(folder) == pytest.approx(1) and not photos.warnings
    (folder / "3.txt").unlink()
    assert photos.prepare(folder) < 0.995 and "3.png, which are taken to show no objects" in photos.warnings


def test_names_with_folders_and_other_extensions_and_a_larger_set(photos):
    coco = photos.coco()
    for one in coco["images"]:
        one["file_name"] = "C:\\data\\val\\" + one["file_name"].replace("png", "JPG")
    coco["images"][3]["file_name"] = "another.jpg"
    assert photos.prepare(photos.write("a.JSON", "\ufeff" + json.dumps(coco))) == pytest.approx(1)
    assert "no entry for 3.png, which are left out" in photos.warnings
    photos.yolo("2 {x} {y} {w} {h}\n", "all/train")
    assert photos.prepare(photos.yolo(folder="all/images").parent) == pytest.approx(1)


@pytest.mark.parametrize("turn", range(2, 9))
def test_turning_is_pillows(turn):
    image = Image.fromarray(pixels := np.arange(6, dtype=np.uint8).reshape(2, 3))
    image.getexif()[0x0112] = turn
    np.testing.assert_array_equal(upright := images.turned(pixels, turn), ImageOps.exif_transpose(image))
    x, y = images.turned_points(np.array([0.5 / 3, 1.5 / 2]), turn) * upright.shape[::-1]
    assert upright[int(y), int(x)] == pixels[1, 0]


def test_labels_follow_a_photograph_that_exif_turns_whether_or_not_their_tool_did(photos):
    exif = Image.Exif()
    exif[0x0112] = 6
    for index, (_, pixels) in photos.truth.items():  # the labels are of the stored pixels
        Image.fromarray(pixels).save(photos.folder / f"images/{index}.png", exif=exif)
    dims = DIMS | {"height": DIMS["width"]}
    for labels, run in ((photos.write("a.json", photos.coco()), detect), (photos.masks(), segment)):
        assert photos.prepare(labels, run, dims=dims) == pytest.approx(1)
    for index, (_, pixels) in photos.truth.items():  # they are of the upright photograph
        Image.fromarray(np.rot90(pixels)).save(photos.folder / f"images/{index}.png", exif=exif)
    for labels, run in ((photos.folder / "a.json", detect), (photos.yolo(), detect), (photos.masks(), segment)):
        assert photos.prepare(labels, run) == pytest.approx(1)


@pytest.mark.parametrize(
    "recipe",
    [
        {"letterbox": 32, "fill": 9, "antialias": False},
        {"resize": 48, "crop": 32},
        {"interpolation": "nearest"},
    ],
)
def test_labels_follow_the_hosts_preprocessing(photos, recipe):
    assert photos.prepare(photos.yolo(), recipe=Preprocess(**recipe), metric="map50") == pytest.approx(1)
    assert photos.prepare(photos.masks(), segment, recipe=Preprocess(**recipe)) > 0.88


def test_a_letterbox_and_a_longest_side():
    white, signature = Image.new("RGB", (80, 40), "white"), Signature(inputs=[FLOATS], dims={"batch": DIMS["batch"]})
    boxed = images.convert(Preprocess(letterbox=32, fill=7, scale=1), [white], signature)["x"][0]
    assert (boxed[:, 8:24] == 255).all() and (boxed[:, :8] == 7).all() and (boxed[:, 24:] == 7).all()
    assert images.convert(Preprocess(resize=30, max_size=50), [white], signature)["x"].shape == (1, 3, 25, 50)


def test_frames_go_in_as_they_are_and_those_outside_dims_are_scaled_with_their_labels(photos):
    assert photos.prepare(photos.yolo(), dims=DIMS | {"width": {"min": 16, "max": 64}}, metric="map50") > 0.999
    assert photos.warnings.count("scaled to fit") == 1 and "10.png, 11.png and 4 more" in photos.warnings
    frames = [sample.inputs["image"] for sample in SampleSet(photos.out / "evaluation")]
    assert {x.shape[1:3] for x in frames} == {(48, 64), (38, 64)} and max(map(len, frames)) > 1
    assert any(np.array_equal(row, photos.truth[2][1]) for x in frames for row in x)


SLOTS = ["N/A", "cat", "N/A", "Traffic_Light", "dog"]


def in_slots(inputs):
    found = detect(inputs)
    return found | {"labels": np.array([1, 3, 4])[found["labels"]]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/val/classes.txt", "\ufeffcat\r\ntraffic light\r\ndog\r\n\r\n"),
        ("data.yaml", "nc: 3\nnames: [cat, traffic light, dog]"),
        ("labels/any.yml", "names: {0: cat, 2: dog, 1: traffic light}"),
    ],
)
def test_classes_are_matched_by_the_names_beside_the_labels(photos, name, text):
    with pytest.raises(ConfigError, match=r"class 0, which the model calls 'N/A'.*classes\.txt"):
        photos.prepare(photos.yolo(), in_slots, SLOTS, 5)
    photos.write(name, text)
    photos.write("chart.yaml", "{{ not: [ours")
    assert photos.prepare(photos.yolo(), in_slots, SLOTS, 5) == pytest.approx(1) and not photos.warnings


@pytest.mark.parametrize(
    ("declared", "names", "count", "want", "warning"),
    [
        ({1: "a", 4: "b"}, [], 2, {1: 0, 4: 1}, ""),
        ({0: "all", 1: "a", 2: "b"}, [], 2, {1: 0, 2: 1}, ""),
        ({1: "a", 4: "b"}, ["LABEL_0"] * 5, 5, {1: 1, 4: 4}, ""),
        ({1: "a", 4: "b"}, [], 80, {1: 1, 4: 4}, "numbers are taken for the model's"),
        ({1: "a", 2: "sofa", 3: "c"}, ["a", "couch", "c"], 3, {1: 0, 2: 1, 3: 2}, ""),
        ({1: "a", 2: "b"}, ["c", "a"], 2, {1: 1}, "no class called b"),
    ],
)
def test_numbering(tmp_path, declared, names, count, want, warning):
    said = []
    assert classes.numbering(tmp_path, declared.keys() - {0}, declared, names, count, said.append) == want
    assert warning in "".join(said) and bool(said) == bool(warning)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 30 20 16 16", r"3\.txt:1: 30 is no fraction from 0 to 1, and may be in pixels"),
        ("\ncat 0.5 0.5 0.1 0.1", r"3\.txt:2: 'cat 0.5 0.5 0.1 0.1' is not all numbers"),
        ("0 0.5 0.5 0.1 0.1 0.93", "it has 6 numbers"),
        ("0.5 0.5 0.1 0.1 1", "0.5 is no class number"),
        ("3 0.5 0.5 0.1 0.1", "class numbers up to 3, and the model's run from 0 to 2"),
    ],
)
def test_a_wrong_yolo_file_is_named(photos, text, message):
    folder = photos.yolo()
    photos.write("labels/val/3.txt", text)
    with pytest.raises(ConfigError, match=message):
        photos.prepare(folder)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("annotations", lambda one: {"bbox": None}, r"annotations\.0\.bbox: Input should be"),
        ("annotations", lambda one: {"bbox": [x / 80 for x in one["bbox"]]}, "its boxes are in fractions"),
        ("annotations", lambda one: {"bbox": [40, 30, 60, 46]}, "reach far outside.*top left corner"),
        ("annotations", lambda one: {"category_id": 2}, "uses class 2, which its own list"),
        ("annotations", lambda one: {"image_id": -1}, "has no box for any of the 12"),
        ("images", lambda one: {"file_name": f"x{one['id']}.jpg"}, r"no entry for any photograph.*it has x0\.jpg"),
        ("images", lambda one: {"width": 48}, r"is 48 x 48, and .*0\.png is 64 x 48"),
        ("categories", lambda one: {"name": f"n{one['id']}"}, "are none of the model's"),
    ],
)
def test_a_wrong_coco_file_is_named(photos, key, change, message):
    coco = photos.coco()
    coco[key] = [one | change(one) for one in coco[key]]
    with pytest.raises(ConfigError, match=message):
        photos.prepare(photos.write("a.json", coco), names=NAMES)


def test_labels_of_another_kind_are_refused(photos):
    for labels, run, message in (
        (photos.write("a.csv", "file,label\n0.png,1"), detect, "gives no labels for map"),
        (photos.masks(), detect, "has no YOLO text file at all"),
        (photos.yolo(), segment, "has no PNG mask at all"),
        (photos.write("a.json", [{"bbox": []}]), detect, "COCO JSON for boxes has"),
        (photos.folder / "a.json", segment, "miou needs a folder of masks"),
    ):
        with pytest.raises(ConfigError, match=message):
            photos.prepare(labels, run)
    with pytest.raises(ConfigError, match=r"map reads the outputs boxes.*add detections to wrap\.after"):
        accuracy.check_outputs(Accuracy(metric="map"), Signature(outputs=[FLOATS]))


def palette(mask):
    image = Image.fromarray(mask)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [224] * 759)
    return image


def test_miou_is_over_the_whole_set_and_ignores_255(photos):
    def spoilt(mask):
        mask[:8], mask[-12:] = 255, 1
        return mask

    found = np.concatenate([segment({"image": x[None]})["labels"][0] for _, x in photos.truth.values()], 1)
    truth, found = spoilt(found.copy())[8:], found[8:]
    want = np.mean([((truth == c) & (found == c)).sum() / ((truth == c) | (found == c)).sum() for c in range(3)])
    for saved in (lambda x: x, palette, lambda x: np.dstack([x] * 3), lambda x: x.astype(np.uint16)):
        assert photos.prepare(photos.masks(lambda x, saved=saved: saved(spoilt(x))), segment) == pytest.approx(want)
    for change, message in (
        (lambda x: palette(x).convert("RGB"), "is in colour"),
        (lambda x: x[:20], "a mask has its photograph's size"),
        (lambda x: 100 * x, "class numbers up to 200"),
    ):
        with pytest.raises(ConfigError, match=message):
            photos.prepare(photos.masks(change), segment)


def test_black_and_white_masks_are_two_classes(photos):
    photos.prepare(photos.masks(lambda x: 255 * (x == 1).astype(np.uint8), "_mask.png"), segment, count=2)
    assert "255 is taken for class 1" in photos.warnings
    assert all(np.array_equal(one.labels, one.outputs["labels"] == 1) for one in SampleSet(photos.out / "evaluation"))


def scores_of(run, bundle):
    scores = bundle.scores()
    for sample in bundle.data("evaluation"):
        scores.add(run(sample.inputs), sample, bundle.count(sample))
    return scores


def test_a_drop_in_map_fails_an_engine_and_a_map_near_nothing_decides_nothing(photos):
    def shifted(inputs):
        return detect(inputs) | {"boxes": detect(inputs)["boxes"] + 2}

    photos.prepare(photos.yolo())
    assert verify(detect, photos.bundle, INT8).failure is None
    verdict = verify(shifted, photos.bundle, INT8)
    assert verdict.failure.startswith("map falls from 1 to 0.")
    assert 0 < verdict.accuracy.drop_interval[0] < verdict.accuracy.drop < verdict.accuracy.drop_interval[1]
    assert (
        scores_of(
            shifted,
            photos.bundle.narrowed({"batch": photos.bundle.signature.dims["batch"].model_copy(update={"max": 1})}),
        )
        .result()
        .engine
        == verdict.accuracy.engine
    )

    def other_classes(inputs):
        return detect(inputs) | {"labels": detect(inputs)["labels"] + 3}

    assert photos.prepare(photos.yolo(), other_classes, count=6) == 0
    assert "gates nothing. Its boxes are in the right places" in photos.warnings
    assert not scores_of(other_classes, photos.bundle).can_decide()


def test_a_host_without_the_evaluator_holds_an_engine_to_its_errors(photos, monkeypatch):
    photos.prepare(photos.yolo())
    bundle = photos.bundle.without_metric("int8", verify(detect, photos.bundle, INT8).parity)
    assert verify(detect, bundle, INT8).accuracy.metric == "map"
    monkeypatch.setattr(metrics, "EVALUATOR", "not_installed")
    verdict = verify(detect, bundle, INT8)
    assert verdict.failure is None and "mAP was not taken" in verdict.parity.notes[0]
    assert verify(lambda inputs: detect(inputs) | {"boxes": detect(inputs)["boxes"] * 2}, bundle, INT8).failure


def test_top_1_reads_the_first_label_of_top_k():
    scores = accuracy.scores_for(Accuracy(metric="top1"), Steps(after="top_k", classes=10))
    want = {"scores": np.tile([0.6, 0.3], (4, 1)), "labels": np.array([[3, 1], [5, 1], [7, 1], [2, 1]])}
    scores.add(want | {"labels": want["labels"][:, ::-1]}, Sample({}, want, np.array([3, 5, 0, 1])), 4)
    assert (scores.result().reference, scores.result().engine, scores.can_decide()) == (0.5, 0.25, True)
