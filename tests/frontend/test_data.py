"""Photographs, labels and the other kinds of data set."""

import struct
import zlib

import numpy as np
import onnx
import pytest
import torch
from enginesmith.config.reading import read_config
from enginesmith.config.schema import DataSet, Preprocess
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.frontend.data import datasets, images, job, labels
from enginesmith.frontend.data.classes import Marking
from enginesmith.frontend.data.writer import Writer
from enginesmith.frontend.export.from_onnx import OnnxSubject
from PIL import Image
from torchvision import transforms

from tests.stages.test_output_folder import save_scaler

KEYS = ["a.jpg", "cats/B.PNG"]


def signature(**shapes):
    specs = [TensorSpec(name=name, dtype="float32", shape=shape) for name, shape in shapes.items()]
    return Signature(inputs=specs, dims={"batch": {"min": 1, "max": 4}})


def photograph(width=30, height=20, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def test_photographs_of_every_kind_are_found_and_come_out_upright_in_rgb(tmp_path):
    picture, exif = photograph(), Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.PNG", exif=exif)
    for mode, name in (("L", "grey.jpg"), ("RGBA", "clear.png"), ("CMYK", "print.JPEG"), ("P", "palette.gif")):
        picture.convert(mode).save(tmp_path / name)
    for stray in ("notes.txt", "Thumbs.db", "._grey.jpg"):
        (tmp_path / stray).write_text("stray")
    read = {path.stem: np.asarray(images.read(path)) for path in images.find(tmp_path)}
    assert len(read) == 5 and {array.shape for array in read.values()} == {(20, 30, 3)}
    np.testing.assert_array_equal(read["turned"], picture)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "grey.jpg").read_bytes()[:400])
    with pytest.raises(EnginesmithError, match=r"cut\.jpg is not a readable image"):
        images.read(tmp_path / "cut.jpg")


@pytest.mark.parametrize("size", [(37, 21), (20, 45)])
def test_preprocessing_is_torchvisions(size):
    recipe = Preprocess(resize=16, crop=13, interpolation="bicubic", mean=[0.4, 0.5, 0.6], std=[0.2, 0.3, 0.4])
    steps = [
        transforms.Resize(16, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(13),
        transforms.ToTensor(),
    ]
    want = transforms.Compose([*steps, transforms.Normalize(recipe.mean, recipe.std)])(photograph(*size))
    np.testing.assert_allclose(
        images.convert(recipe, [photograph(*size)], signature(x=["batch", 3, 13, 13]))["x"][0], want, atol=1e-5
    )


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.jpg,3\ncats/B.PNG,7\n",
        "\ufeffFile;Label\r\n\r\na.jpg;3\r\n;\r\ncats\\b.png; 7\r\n",
        "Validation set, March\n\nLabel\tFile Name\tnote\n3.0\tval/a.jpg\tx\n7\tB.PNG\t\nTotal\t2\n",
        "file,label\na.jpg,3E+00\ncats/B.PNG,0.7e1\n",
        '"a.jpg","3"\nother.jpg,1\nB.PNG,7',
    ],
)
def test_label_files_as_people_save_them(tmp_path, text):
    (path := tmp_path / "labels.csv").write_bytes(text.encode())
    assert labels.from_csv(path, KEYS) == [3, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,label\na.jpg,3\n", "no label for cats/B.PNG"),
        (b"file,label\na.jpg,3\nB.PNG,1\na.jpg,4\n", r"labels.csv:4: .*another label on line 2"),
        (b"file,label\na.jpg,\n", r"labels.csv:2: .*has no label"),
        (b"one,two\n1,2\n", "no header row"),
        (b"file,label\n\xe9.jpg,3\n", r"labels.csv:2: .*UTF-8"),
    ],
)
def test_label_files_that_are_ambiguous(tmp_path, content, message):
    (path := tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(EnginesmithError, match=message):
        labels.from_csv(path, KEYS)


def test_accents_and_spaces_match_in_either_form(tmp_path):
    (path := tmp_path / "labels.csv").write_text("file;label\ncaf\u00e9\u00a01.jpg;1\u00a0200\nb.jpg;1.200", "utf-8")
    assert labels.from_csv(path, ["cafe\u0301 1.jpg", "b.jpg"]) == [1200, "1.200"]


def test_class_folders_count_by_number_or_by_order():
    assert labels.from_folders(["10/a.jpg", "9/b.jpg"]) == ([10, 9], None)
    assert labels.from_folders(["dog/a.jpg", "cat/b.jpg"]) == ([1, 0], 2)
    assert labels.from_folders(["a.jpg", "cat/b.jpg"]) is None


def test_npz_files_and_factories_give_the_same_samples(tmp_path):
    x, mask = np.arange(12.0).reshape(4, 3), np.ones((4, 2))
    np.savez_compressed(tmp_path / "set.npz", x=x, mask=mask, labels=np.arange(4))
    torch.save(
        [
            ({"x": torch.tensor(x[:3]), "mask": torch.tensor(mask[:3])}, torch.arange(3)),
            ({"x": torch.tensor(x[3]), "mask": torch.tensor(mask[3])}, 3),
        ],
        tmp_path / "set.pt",
    )
    (tmp_path / "loader.py").write_text(
        f"import torch\ndef batches():\n    yield from torch.load({str(tmp_path / 'set.pt')!r})\n"
    )
    for dataset in (DataSet(npz=tmp_path / "set.npz"), DataSet(factory=f"{tmp_path}/loader.py:batches")):
        items = list(datasets.items(dataset, signature(x=["batch", 3], mask=["batch", 2])))
        np.testing.assert_array_equal(np.concatenate([item.content["x"] for item in items]), x)
        assert [int(item.label) for item in items] == [0, 1, 2, 3]


def test_the_data_stage_reports_its_preprocessing_and_warns(project):
    project.model("def Model():\n    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 36, 2))")
    for index in range(12):
        (folder := project.folder / "photos" / ("cat", "dog")[index % 2]).mkdir(parents=True, exist_ok=True)
        photograph(seed=index).save(folder / f"{index}.png")
    data = {
        "calibration": {"images": "photos"},
        "evaluation": {"images": "photos"},
        "preprocess": {"resize": 8, "mean": 0.5, "std": 0.25},
    }
    report = project.deploy(
        precision="int8", inputs={"input": {"shape": ["batch", 3, 8, 8], "range": [0, 1]}}, data=data
    )
    assert (report.preprocess["std"], report.targets[0].accuracy.samples) == ([0.25], 12)
    assert "12 evaluation samples are also" in report.warnings[0] and "outside its range" in report.warnings[1]


def test_texts_go_through_the_models_own_tokenizer(project):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    settings = transformers.BertConfig(vocab_size=8, initializer_range=0.2, max_position_embeddings=16, **sizes)
    transformers.BertForSequenceClassification(settings).save_pretrained(project.folder / "hub")
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(project.folder / "hub")
    rng = np.random.default_rng(0)
    lines = [" ".join(rng.choice(words[5:], 1 + index % 20)) for index in range(60)]
    (project.folder / "texts.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    data = {"calibration": {"texts": "texts.txt"}}
    report = project.deploy(precision="int8", model={"source": "hf:hub"}, inputs=None, dims=None, data=data)
    assert report.status == "passed" and report.preprocess["tokenizer"] == "BertTokenizer", report.reason
    held_out = np.load(project.out / "bundle/data/held_out/000000.npz")
    (ids,) = (held_out[key] for key in held_out if key.endswith("input_ids"))
    assert ids[0, :5].tolist() == [2, *map(words.index, lines[1].split()), 3, 0] and ids.shape[1] == 16


def test_one_changed_photograph_rebuilds_int8_alone(project):
    project.model("def Model():\n    return nn.Conv2d(3, 8, 3)")
    (photos := project.folder / "photos").mkdir()
    for index in range(10):
        photograph(seed=index).save(photos / f"{index}.png")
    keys = {
        "inputs": {"input": {"shape": ["batch", 3, 8, 8]}},
        "data": {"calibration": {"images": "photos"}, "preprocess": {"resize": 8}},
        "targets": [{"backend": "openvino"}, {"backend": "onnxruntime", "precision": "int8"}],
    }
    project.deploy(**keys)
    photograph(seed=99).save(photos / "0.png")
    project.deploy(**keys)
    assert project.rebuilt() == {
        "calibration data",
        *(f"onnxruntime-int8: {step}" for step in ("resize data", "calibrate", "int8 graph", "verify")),
    }


def from_rows(tmp_path, header, row, keys=("0.png", "1.png", "2.png"), **options):
    """Sample `at` has the label 5 + at, and lies in fold 2 - at."""
    rows = [row.format(at=at, key=key, label=5 + at, fold=2 - at) for at, key in enumerate(keys)]
    (path := tmp_path / "labels.csv").write_text("\n".join([header, *rows]))
    return labels.from_csv(path, list(keys), **options)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,fold,labels", "{key},{fold},{label}"),
        ("image_name,fold,label", "{key},{fold},{label}"),
        ("file,category,label", "{key},{fold},{label}"),
        ("id,scan,ClassId", "{fold},{key},{label}"),
        (",id,image_id,class_name,target", "{fold},{fold},{at},cat,{label}"),
        ("id,label", "{at},{label}"),
        ("# file label\n#old/0.png 9", "{key} {label}"),
        ("", "{at};{label};"),
    ],
)
def test_the_label_column_is_found_among_others(tmp_path, header, row):
    assert from_rows(tmp_path, header, row) == [5, 6, 7]


@pytest.mark.parametrize(
    "header",
    ["", "file,fold,digit", "file,class,target", "file,label,label", "file,fold,predicted_class", "file,label"],
)
def test_an_unclear_label_column_is_refused(tmp_path, header):
    with pytest.raises(EnginesmithError, match=r"labels\.csv.*label"):
        from_rows(tmp_path, header, "{key},{fold},{label}")


def test_an_unknown_heading_is_named_and_a_hash_starts_no_comment(tmp_path):
    said = []
    assert from_rows(tmp_path, "file,digit", "{key},{label}", warn=said.append) == [5, 6, 7] and "'digit'" in said[0]
    assert from_rows(tmp_path, "file,label", "{key},{label}", ["#1.png", "1.png"]) == [5, 6]
    assert from_rows(tmp_path, "id,review,label", "{at},{key},{label}", ["#1 film", "bad"], are_files=False) == [5, 6]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0/a.png", "1/b.png", "preview.png"], "preview.png"),
        (["val/0/a.png", "val/1/b.png"], "val/"),
        ([f"{part}/{kind}/a.png" for part in ("train", "val") for kind in ("cat", "dog")], "cat, dog"),
        (["1/a.png", "2/b.png", "unsorted/c.png"], "sorted order"),
    ],
)
def test_doubtful_class_folders_are_warned_of(names, message):
    labels.from_folders(names, (said := []).append)
    assert len(said) == 1 and "label" in said[0] and message in said[0]


@pytest.mark.parametrize(
    ("dtype", "white", "warned"),
    [
        (np.uint16, 255, False),
        (np.uint16, 65535, False),
        (np.uint16, 1023, True),
        (np.uint16, 4095, True),
        (np.int32, 255, False),
        (np.int32, 2**31 - 1, False),
        (np.float32, 1, False),
        (np.float32, 255, False),
    ],
)
def test_deep_images_share_one_white_level(tmp_path, dtype, white, warned):
    pictures = [np.arange(64).reshape(8, 8) + 60 * index for index in range(4)]
    paths = [tmp_path / f"{index}.tif" for index in range(4)]
    for path, picture in zip(paths, pictures):
        Image.fromarray((picture * (white / 255)).astype(dtype)).save(path)
    assert images.white_level(paths, (said := []).append) == white and bool(said) == warned
    np.testing.assert_array_equal([np.asarray(images.read(path, white))[..., 0] for path in paths], pictures)


def test_deep_images_on_no_one_scale_are_warned_of_or_refused(tmp_path):
    def survey(*tops):
        for top in tops:
            Image.fromarray(np.full((4, 4), top, np.float32)).save(tmp_path / f"{top}.tif")
        images.white_level([tmp_path / f"{top}.tif" for top in tops], (said := []).append)
        return said[0]

    assert "200.tif nearly black" in survey(200, 60000) and "1.tif nearly black" in survey(1, 200)
    assert "255 is taken for white" in survey(3)
    for top in (-5, np.nan, 1e6):
        with pytest.raises(EnginesmithError, match="no known scale"):
            survey(top)


def test_sixteen_bit_colour_that_reads_as_black_is_warned_of(tmp_path):
    from PIL.PngImagePlugin import putchunk

    with (path := tmp_path / "colour.png").open("wb") as file:  # Pillow cannot write this kind
        file.write(b"\x89PNG\r\n\x1a\n")
        putchunk(file, b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
        putchunk(file, b"IDAT", zlib.compress(struct.pack(">BHHH", 0, 200, 100, 50)))
        putchunk(file, b"IEND", b"")
    images.white_level([path], (said := []).append)
    assert "colour.png nearly black" in said[0]


ROWS = np.random.default_rng(0).random((30, 16), np.float32)
CLASSES = ROWS.argmax(1)


@pytest.fixture
def prepare(project):
    """The data stage alone, for a model whose scores are its input."""
    graph = '<ir_version: 9, opset_import: ["" : 20]> g (float[batch,16] x) => (float[batch,16] s) { s = Relu(x) }'
    onnx.save(onnx.parser.parse_model(graph), project.folder / "net.onnx")

    def run(role="evaluation", files=(), **dataset):
        for name, arrays in dict(files).items():
            np.savez(project.write(f"set/{name}.npz", ""), **arrays)
        project.write("set/._a.npz", "left by macOS")
        data = {role: dataset if "factory" in dataset else {"npz": "set"} | dataset}
        config = read_config(project.config(model={"source": "net.onnx"}, inputs=None, data=data))
        subject = OnnxSubject(config)
        writer = Writer(subject, subject.signature, project.folder / "prepared", config.data.preprocess, Marking())
        return job.prepare(writer, role, getattr(config.data, role), {}, 0)

    return run


def test_labels_that_are_not_read_are_warned_of(project, prepare):
    result = prepare(files={"a": {"x": ROWS, "labels": CLASSES}})
    assert (result.labelled, result.counts, result.warnings) == (True, {"evaluation": 30}, [])
    (warning,) = prepare(files={"a": {"x": ROWS, "y": CLASSES}}).warnings
    assert "max_drop could not be applied" in warning and "Nothing reads y" in warning
    assert "answers.csv is not read" in prepare(labels=project.write("answers.csv", "file,label").name).warnings[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": {"x": ROWS[1:], "labels": CLASSES}}, "29 samples and 30 labels"),
        ({"a": {"x": ROWS, "labels": CLASSES[1:]}}, "30 samples and 29 labels"),
        ({"a": {"x": ROWS, "labels": CLASSES + 0.5}}, "no class number"),
        ({"a": {"x": ROWS[:3], "labels": CLASSES[:3]}, "b": {"x": ROWS}}, r"b\.npz: some .* labels"),
        ({"a": {"x": ROWS[:3]}, "b": {"x": ROWS, "labels": CLASSES}}, r"a\.npz: some .* labels"),
    ],
)
def test_labels_that_do_not_fit_the_samples_are_refused(prepare, files, message):
    with pytest.raises(EnginesmithError, match=message):
        prepare(files=files, limit=10)


def test_a_factorys_dictionaries_may_hold_the_labels(project):
    path = project.write("rows.py", "def rows():\n    yield {'x': [[1.0], [2.0]], 'labels': [4, 9]}")
    items = datasets.items(DataSet(factory=f"{path}:rows"), signature(x=["batch", 1]))
    assert [item.label for item in items] == [4, 9]


@pytest.mark.parametrize(
    ("x", "fault"),
    [(ROWS, ""), (np.eye(16), ""), (ROWS[0] + ROWS / 100, "near copies of 1"), (ROWS[:, :1] + 0 * ROWS, "flat")],
)
def test_calibration_data_that_hardly_varies_is_warned_of(prepare, x, fault):
    warnings = prepare("calibration", {"a": {"x": x}}).warnings
    assert [fault in warning for warning in warnings] == [True] * bool(fault)


def test_accuracy_settings_without_an_evaluation_set_are_warned_of(project):
    keys = save_scaler(project, 2.0)
    assert project.deploy(**keys).warnings == []
    (warning,) = project.deploy(accuracy={"max_drop": 0.01}, **keys).warnings
    assert warning.startswith("accuracy.max_drop could not be applied")
