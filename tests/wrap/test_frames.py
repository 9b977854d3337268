"""`wrap.before: image` as a graph, against PIL and torch themselves."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from enginesmith import backends
from enginesmith.compiler import steps
from enginesmith.compiler.graphs import files
from enginesmith.compiler.graphs.builder import Builder
from enginesmith.config.steps import Preprocess
from enginesmith.frontend.wrap import framing, pixels
from PIL import Image
from torchvision.transforms import functional

SIZES = [(37, 53), (24, 32), (9, 7), (130, 41), (29, 64), (1, 1)]
COLOURS = {"channels": "bgr", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
RECIPES = [
    *(
        {"resize": [24, 32], "interpolation": method, "antialias": smooth}
        for method in ("nearest", "bilinear", "bicubic")
        for smooth in (True, False)
    ),
    {"resize": [24, 32], "interpolation": "lanczos", "layout": "nhwc", **COLOURS},
    {"letterbox": [24, 32], "fill": 7, "antialias": False, **COLOURS},
    {"letterbox": 32, "channels": "grey"},
    {"resize": 27, "crop": [24, 21], "interpolation": "bicubic"},
    {"resize": 20, "crop": [24, 31]},
    {"resize": 20, "max_size": 33},
]


def graph(recipe, first=lambda g, x: g.Neg(g.Neg(x))):
    shape = [recipe.channel_count, *(recipe.letterbox or recipe.crop or ["h", "w"])]
    x = ir.val(
        "x",
        ir.DataType.FLOAT,
        ir.Shape(["batch", *(shape if recipe.layout == "nchw" else np.roll(shape, -1).tolist())]),
    )
    model = ir.Model(ir.Graph([x], [], nodes=[], opset_imports={"": 20}), ir_version=10)
    y = first(g := Builder(model), x)
    model.graph.extend(g.nodes)
    y.name = "y"
    model.graph.outputs.append(y)
    frames = ir.val("image", ir.DataType.UINT8, ir.Shape(["batch", "height", "width", 3]))
    steps.attach(model, [frames], "x", recipe, None, [], None)
    return model


def opened(model, backend, folder):
    setup = backends.named(backend).setup()
    return backends.driver(setup).open_artifact(files.save(model, folder / "model.onnx"), setup)


def noise(height, width):
    return np.random.default_rng(height).integers(0, 256, (2, height, width, 3), np.uint8)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("keys", RECIPES, ids=lambda keys: "-".join(map(str, keys.values()))[:32])
def test_the_graph_does_what_the_host_does(keys, backend, tmp_path):
    recipe = framing.settled(Preprocess(**keys), 24, 32)
    run = opened(graph(recipe), backend, tmp_path)
    for frames in (noise(*size) for size in SIZES):
        np.testing.assert_allclose(run({"image": frames})["y"], pixels.prepared(frames, recipe, "float32"), atol=2e-5)


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos"])
def test_the_host_is_within_rounding_of_torchvisions_transforms_on_pil(method):
    recipe = Preprocess(resize=27, crop=[24, 21], interpolation=method, scale=1)
    for frames in (64 + noise(*size) // 2 for size in SIZES):  # releases of PIL clip an overshoot in different orders
        image = functional.resize(Image.fromarray(frames[0]), 27, functional.InterpolationMode(method))
        want = functional.pil_to_tensor(functional.center_crop(image, [24, 21])).numpy()
        assert np.abs(pixels.prepared(frames, recipe, "float32")[0] - want).max() < 1.3  # two roundings of half a level


@pytest.mark.parametrize("channels", ["rgb", "grey"])
def test_bilinear_gives_pils_own_pixels_nearly_everywhere(channels, tmp_path):
    recipe, frames = Preprocess(resize=[333, 416], crop=[333, 416], channels=channels, scale=1), noise(200, 1919)[:1]
    want = Image.fromarray(frames[0]).convert("RGB" if channels == "rgb" else "L").resize((416, 333), Image.BILINEAR)
    for backend in ("onnxruntime", "openvino"):
        got = opened(graph(recipe), backend, tmp_path)({"image": frames})["y"]
        np.testing.assert_array_equal(got, pixels.prepared(frames, recipe, "float32"))
        off = np.abs(got[0].transpose(1, 2, 0) - np.atleast_3d(want))
        assert off.max() <= 2 and off.mean() < 0.02  # one level for each direction


def test_a_letterbox_and_a_longest_side_round_as_their_makers_do():
    def placed(height, width, **keys):
        return [(span.resized, span.offset) for span in framing.spans(Preprocess(**keys), height, width)]

    assert placed(720, 1280, letterbox=[640, 640]) == [(360, 140), (640, 0)]
    assert placed(725, 1280, letterbox=[640, 640]) == [(362, 139), (640, 0)]
    assert placed(480, 640, resize=800, max_size=1333) == [(800, 0), (1066, 0)]
    assert placed(720, 1280, resize=800, max_size=1333) == [(750, 0), (1333, 0)]


@pytest.mark.parametrize(("padding", "left"), [(0, set()), (1, {"Sub"})])
def test_what_is_linear_goes_into_the_first_convolution(padding, left, tmp_path):
    recipe, weights = (
        Preprocess(**COLOURS),
        np.random.default_rng(0).normal(size=(4, 3, 3, 3)),
    )
    model = graph(recipe, lambda g, x: g.Conv(x, weights.astype(np.float32), pads=[padding] * 4))
    on_pixels = {node.op_type for node in model.graph if node.outputs[0].dtype == ir.DataType.FLOAT}
    assert on_pixels & {"Sub", "Mul", "Div", "Gather"} == left
    x = torch.from_numpy(pixels.prepared(frames := noise(8, 8), recipe, "float64"))
    want = torch.nn.functional.conv2d(x, torch.from_numpy(weights), padding=padding)
    np.testing.assert_allclose(opened(model, "onnxruntime", tmp_path)({"image": frames})["y"], want, atol=1e-4)
