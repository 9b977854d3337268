"""What sources know of their models' own pipelines, and the steps that `init` writes from it.

Ultralytics and sentence-transformers are the real ones, which `make test` puts in .venv/tools/peers. They run in
processes of their own, since importing Ultralytics patches PyTorch and Pillow.
"""

import json
import os
import pickle
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import enginesmith
import numpy as np
import pytest
import torch
import yaml
from enginesmith.cli.init import render
from enginesmith.config.reading import read_config
from enginesmith.config.schema import Blueprint
from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.description import describe
from enginesmith.frontend.export.state import Snapshot
from enginesmith.frontend.sources import recipes, ultralytics
from enginesmith.frontend.sources.subject import load_source
from enginesmith.frontend.wrap import framing, pixels
from enginesmith.report import serving
from PIL import Image

transformers = pytest.importorskip("transformers")

PEERS = Path(os.environ.get("ENGINESMITH_TEST_PEERS", Path(sys.prefix, "tools/peers")))
FRAMES = [np.random.default_rng(0).integers(0, 256, (*sides, 3), np.uint8) for sides in ((97, 131), (300, 171))]
QUICK = ["benchmark=false", "targets=[{backend: onnxruntime}]"]


def needs(package):
    return pytest.mark.skipif(not (PEERS / package).exists(), reason=f"needs {package}, which `make test` installs")


def run_peer(folder, code):
    env = os.environ | ultralytics.QUIET | {"YOLO_CONFIG_DIR": str(folder), "HF_HUB_OFFLINE": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(enginesmith.__file__).parents[1]), str(PEERS)])
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def blueprint(source, **keys):
    return Blueprint.model_validate({"model": {"source": source, "pretrained": source.startswith("hf:")}} | keys)


def written(folder, source):
    """What `init` writes, which must be a valid config, and its notes."""
    found = describe(blueprint(source))
    (folder / "init.yaml").write_text(render(source, found)[0])
    return read_config(folder / "init.yaml"), " ".join(found.steps.notes)


def assert_same_pixels(recipe, theirs):
    for frame in FRAMES:
        ours = pixels.prepared(frame[None], framing.settled(recipe, 0, 0), "float32")
        np.testing.assert_allclose(ours, theirs(Image.fromarray(frame)), atol=2 * recipe.scale / min(recipe.std))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("timm:resnet10t", {}),
        ("timm:resnet10t", {"inputs": {"x": {"shape": [1, 3, 64, 64]}}}),
        ("torchvision:squeezenet1_1", {}),
    ],
)
def test_a_classifiers_recipe_is_its_own_pipeline(name, keys):
    source = load_source(config := blueprint(name, **keys), None)
    own, signature = source.preprocessor, source.signature(config)
    assert_same_pixels(own.recipe, lambda image: own.convert([image], signature)["x"])
    assert len(source.classes) == 1000 and source.classes[1] == "goldfish"


def test_a_new_head_has_no_names():
    for name in ("timm:resnet10t", "torchvision:squeezenet1_1"):
        config = blueprint(name, model={"source": name, "pretrained": False, "args": {"num_classes": 3}})
        assert load_source(config, None).classes == []


@pytest.mark.parametrize(
    ("kind", "settings", "has_one"),
    [
        ("Detr", {"size": {"shortest_edge": 80, "longest_edge": 133}}, True),
        ("RTDetr", {"size": {"height": 64, "width": 96}}, True),
        ("DeiT", {}, True),
        ("Yolos", {"size": {"shortest_edge": 80, "longest_edge": 133}}, False),  # it rounds to multiples of 16
        ("CLIP", {}, False),
        ("ViT", {"resample": 4}, False),
    ],
)
def test_a_processor_has_a_recipe_only_if_it_gives_the_same(kind, settings, has_one):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    recipe = recipes.of_processor(processor)
    assert bool(recipe) == has_one
    if has_one:
        assert_same_pixels(recipe, lambda image: processor(image, return_tensors="np")["pixel_values"])


def test_torchvisions_detectors_and_segmenters(tmp_path):
    config, notes = written(tmp_path, "torchvision:lraspp_mobilenet_v3_large")
    assert config.wrap.step.segments and config.accuracy.metric == "miou" and config.data.preprocess.resize == [520]
    config, notes = written(tmp_path, "torchvision:ssdlite320_mobilenet_v3_large")
    assert config.wrap.step.detections.decode == "torchvision" and config.accuracy.metric == "map" and not notes
    assert config.data.preprocess.resize == [320, 320] and set(config.dims) == {"height", "width"}


def test_a_detector_of_transformers_whose_sizes_cannot_be_followed_says_so(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    settings = transformers.YolosConfig(**sizes, num_detection_tokens=7, id2label={0: "cat", 1: "dog"})
    transformers.YolosForObjectDetection(settings).save_pretrained(tmp_path)
    transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 100}).save_pretrained(tmp_path)
    config, notes = written(tmp_path, f"hf:{tmp_path}")
    assert config.wrap.step.detections.model_dump() == {"decode": "detr", "min_score": 0.5, "iou": 1, "limit": 7}
    assert config.data.preprocess.letterbox == [64, 64] and "cannot size photographs as it does" in notes
    assert load_source(config, None).classes == ["cat", "dog"]


def embedder(folder, *more, pooling=None):
    """A repository as sentence-transformers 2 wrote them. Like mpnet's, its config names a model with a head."""
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    settings = transformers.BertConfig(vocab_size=len(words), initializer_range=0.5, **sizes)
    transformers.BertForMaskedLM(settings).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    kinds = [("", "Transformer"), ("1_Pooling", "Pooling"), *((f"2_{kind}", kind) for kind in more)]
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds)
        ],
        "sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"query": "h "}, "default_prompt_name": "query"},
        "1_Pooling/config.json": {"word_embedding_dimension": 8} | (pooling or {"pooling_mode_max_tokens": True}),
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return f"hf:{folder}"


@needs("sentence_transformers")
def test_init_then_deploy_gives_the_embeddings_of_sentence_transformers(tmp_path):
    config, notes = written(tmp_path, embedder(tmp_path / "model", "Normalize"))
    assert config.dims["length"].max == 9 and "'h '" in notes and "lower case" in notes
    texts = ["a", "B c D", "a b c d e f g h a b c d"]
    run_peer(
        tmp_path,
        f"""
        import numpy, sentence_transformers
        numpy.save("theirs.npy", sentence_transformers.SentenceTransformer("model").encode({texts}))
        """,
    )
    enginesmith.deploy(tmp_path / "init.yaml", tmp_path / "out", overrides=QUICK)
    source = load_source(config, None)
    with enginesmith.load(tmp_path / "out") as engine:
        ours = engine(source.preprocessor.convert(texts, source.signature(config)))["embedding"]
    np.testing.assert_allclose(ours, np.load(tmp_path / "theirs.npy"), atol=1e-5)
    assert not source.warnings


@pytest.mark.parametrize(
    ("more", "pooling", "named"),
    [
        (["Dense"], None, "2_Dense (sentence_transformers.models.Dense)"),
        ([], {"pooling_mode": ["cls", "mean"]}, "pooling by cls and mean"),
        ([], {"pooling_mode_weightedmean_tokens": True}, "pooling by weightedmean"),
        ([], {"pooling_mode": "mean", "include_prompt": False}, "leaves out the prompt"),
    ],
)
def test_what_the_embedding_step_cannot_follow_is_named(tmp_path, more, pooling, named):
    config, notes = written(tmp_path, name := embedder(tmp_path / "model", *more, pooling=pooling))
    assert config.wrap.after is None and named in notes
    (warning,) = load_source(blueprint(name, wrap={"after": "embedding"}), None).warnings
    assert named in warning


def test_a_config_without_the_step_keeps_the_head_and_the_texts(tmp_path):
    source = load_source(config := blueprint(embedder(tmp_path)), None)
    assert type(source.module).__name__ == "BertForMaskedLM" and source.dims["length"].max == 128
    assert source.preprocessor.convert(["A b"], source.signature(config))["input_ids"].tolist() == [[2, 1, 6, 3]]


@pytest.mark.parametrize(
    ("module", "message"),
    [("ultralytics.nn.tasks", "run `pip install ultralytics`"), ("models.yolo", "of the yolov5 repository")],
)
def test_a_checkpoint_whose_library_is_absent(tmp_path, monkeypatch, module, message):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.partition(".")[0], types.ModuleType("package"))
        patch.setitem(sys.modules, module, types.SimpleNamespace(Net=type("Net", (), {"__module__": module})))
        torch.save({"model": sys.modules[module].Net()}, tmp_path / "best.pt", pickle_module=pickle)
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(EnginesmithError, match=message):
        load_source(blueprint(str(tmp_path / "best.pt")), None)


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    """Small checkpoints of each task, what `init` makes of each, and the answers of Ultralytics' own predictor."""
    folder = tmp_path_factory.mktemp("bob's models")
    layers = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(4)]
    heads = {"Detect": ["nc"], "Segment": ["nc", 8, 16], "Classify": ["nc"]}
    for name, args in heads.items():
        head = [[-1 if name == "Classify" else [2, 3], 1, name, args]]
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"nc": 3, "backbone": layers, "head": head}))
    np.save(folder / "frame.npy", FRAMES[0][:40, :64].repeat(2, 0).repeat(2, 1))  # halved without rounding
    run_peer(
        folder,
        """
        import fractions, json, numpy, PIL.Image, torch, ultralytics
        from enginesmith.cli.init import render
        from enginesmith.config.schema import Blueprint
        from enginesmith.frontend.description import describe
        from enginesmith.frontend.sources.subject import load_source

        frame, said = numpy.load("frame.npy")[..., ::-1].copy(), {}
        for name in ("Detect", "Segment", "Classify"):
            torch.manual_seed(0)
            whole = ultralytics.YOLO(f"{name}.yaml")
            for key, weight in whole.model.named_parameters():
                if "dfl" not in key and "bn" not in key:
                    torch.nn.init.normal_(weight, 0, 2 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.5)
            whole.model.names, whole.ckpt = {0: "cat", 1: "dog", 2: "owl"}, {"train_args": {"imgsz": 64}}
            whole.save(f"{name}.pt")
            result = ultralytics.YOLO(f"{name}.pt").predict(frame, rect=False)[0]
            numpy.save(name, (result.probs or result.boxes).data)
            config = Blueprint(model={"source": f"{name}.pt"})
            open(f"{name}.config", "w").write(render(f"{name}.pt", describe(config))[0])
        with torch.no_grad():
            own = load_source(config, None)
            x = own.preprocessor.convert([PIL.Image.fromarray(frame[..., ::-1])], own.signature(config))
            said["probabilities"] = own.module(torch.from_numpy(x["x"])).softmax(1)[0].tolist()
        whole.ckpt["more"] = fractions.Fraction(1, 3)
        whole.save("more.pt")
        for trust in (False, True):
            try:
                config = Blueprint(model={"source": "more.pt", "trust_checkpoint": trust})
                said[trust] = load_source(config, None).classes
            except Exception as error:
                said[trust] = str(error)
        json.dump(said, open("said.json", "w"))
        """,
    )
    return folder


@needs("ultralytics")
def test_a_checkpoint_with_other_objects_needs_trust(yolo):
    said = json.loads((yolo / "said.json").read_text())
    assert "model.trust_checkpoint: true" in said["false"] and said["true"] == ["cat", "dog", "owl"]


@needs("ultralytics")
def test_ultralytics_other_tasks(yolo):
    probabilities = json.loads((yolo / "said.json").read_text())["probabilities"]
    np.testing.assert_allclose(probabilities, np.load(yolo / "Classify.npy"), atol=1e-5)
    config = read_config(yolo / "Classify.config")
    assert config.wrap.step.top_k == 3 and config.data.preprocess.crop == [64, 64]
    assert read_config(yolo / "Segment.config").wrap.after is None
    assert "no step decodes the masks" in (yolo / "Segment.config").read_text()


@pytest.fixture(scope="module")
def detector(yolo):
    settings = [f"model.python_path={PEERS}", "dims.height={min: 32, max: 96}", "dims.width={min: 32, max: 128}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINESMITH_CACHE", str(yolo / "cache"))
        patch.setenv("YOLO_CONFIG_DIR", str(yolo))
        overrides = [*settings, "benchmark=false", "targets=[{backend: openvino}]"]
        report = enginesmith.deploy(yolo / "Detect.config", yolo / "out", overrides=overrides)
    assert report.targets[0].passes["sparse boxes"] == 6
    return yolo / "out"


@needs("ultralytics")
@pytest.mark.parametrize("server", serving.SERVERS)
def test_a_packaged_detector_finds_the_boxes_of_ultralytics_predictor(yolo, detector, tmp_path, server):
    import openvino

    manifest = serving.package(detector, tmp_path, server)
    home, theirs = tmp_path / manifest.name, np.load(yolo / "Detect.npy")
    served = openvino.compile_model(home / "1/model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    found = {port.any_name: x[0] for port, x in served(np.load(yolo / "frame.npy")[None]).items()}  # as both name them
    assert served.input().any_name == "image" and found["count"] == len(theirs) > 3
    ours = np.column_stack([found["boxes"], found["scores"], found["labels"]])
    np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=0.01)
    assert (home / serving.CLASSES).read_text().split() == manifest.classes == ["cat", "dog", "owl"]
    assert any("BGR" in note for note in manifest.notes) == (server == "ovms")
    if server == "triton":  # which takes a size that is fixed or has no upper bound
        config = (home / "config.pbtxt").read_text()
        assert '"image" data_type: TYPE_UINT8 dims: [-1, -1, -1, 3]' in config and "dims: [-1, 300, 4]" in config
        sizes = [size for port in served.outputs for size in port.partial_shape]
        assert all(size.is_static or size.max_length < 0 for size in sizes)


def test_a_model_that_is_put_back_does_not_keep_the_hooks_of_its_first_call():
    """transformers collects hidden states by hooks, and a segmenter's head reads them by position."""
    sizes = {"hidden_sizes": [4, 4, 8, 8], "depths": [1] * 4, "num_attention_heads": [1] * 4}
    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes)).eval()
    fresh, x = Snapshot(model), torch.rand(1, 3, 64, 64)
    first = model(x).logits
    fresh.restore()
    assert torch.equal(model(x).logits, first)
