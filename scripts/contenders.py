"""The models that the speed and accuracy tables cover, each as our engines and as the vendors' stock recipes make it.

Everything is built once, in WORK/<model>/. Stock routes get the same dynamic sizes and calibration samples as ours.
"""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import reviews
import torch
from enginesmith.cli.console import LiveProgress
from enginesmith.config.reading import Document
from enginesmith.config.schema import Config
from enginesmith.core.records import TargetReport
from enginesmith.core.samples import Arrays, corner, generate
from enginesmith.core.storage import GRAPH
from enginesmith.frontend.sources.subject import Subject
from enginesmith.jobs.run import started
from enginesmith.stages import deploy
from enginesmith.stages.data import Data
from enginesmith.stages.model import Export

_OWN = Path(__file__).with_name("race_models.py")
MODELS: dict[str, dict[str, Any]] = {
    "volo": {"source": "timm:volo_d1_224", "pretrained": False},
    "resnet50": {"source": "timm:resnet50.a1_in1k"},
    "vit": {"source": "hf:google/vit-base-patch16-224"},
    "swin": {"source": "timm:swin_tiny_patch4_window7_224", "pretrained": False},
    "distilbert": {"source": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"},
    "resnet18": {"source": "torchvision:resnet18", "pretrained": False},
    "vgg16": {"source": "torchvision:vgg16", "pretrained": False},
    "densenet121": {"source": "torchvision:densenet121", "pretrained": False},
    "repvgg": {"source": "timm:repvgg_a0", "pretrained": False},
    "mobilenetv3": {"source": "timm:mobilenetv3_large_100.ra_in1k"},
    "unet": {"source": f"{_OWN}:unet"},
    "yolo11n": {"source": f"{_OWN}:yolo11n"},
}
TRANSFORMERS = ("volo", "vit", "swin", "distilbert")
SIDES = {"unet": 128, "yolo11n": 640}  # of the images, where no hub gives them
CALIBRATION_BATCHES = 32
FEW_SAMPLES = 10


def arguments(description: str | None, models: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, help="holds calibration/, evaluation/ and evaluation/labels.csv")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--work", type=Path, default=Path("build/contenders"))
    return parser


class Contenders:
    def __init__(self, name: str, images: Path, work: Path, for_speed: bool = False) -> None:
        """Where only speed is measured, a few calibration samples and no evaluation set will do."""
        self.name, self.folder, self.out = name, (work / name).absolute(), (work / name / "ours").absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        forms = [("openvino", "fp32"), ("openvino", "int8"), ("onnxruntime", "fp32"), ("onnxruntime", "int8")]
        targets = [{"backend": backend, "precision": precision} for backend, precision in forms]
        targets += [{"backend": "tensorrt-rtx", "precision": name} for name in ("int8", "bf16", "fp8", "int4")]
        keys: dict[str, Any] = {"name": name, "model": MODELS[name], "targets": targets, "benchmark": False}
        keys["data"] = data = self._data(images.absolute())
        if for_speed:
            keys["data"] = {"calibration": data["calibration"] | {"limit": FEW_SAMPLES}}
            keys["targets"] = targets[:3]
        if for_speed and name == "distilbert":  # at one token, its INT8 error keeps half of its layers in float
            keys["dims"] = {"length": {"min": 8, "opt": 32, "max": 128}}
        if side := SIDES.get(name):
            keys |= {"inputs": {"x": {"shape": ["batch", 3, side, side]}}, "dims": {"batch": {"min": 1, "max": 8}}}
            keys["data"]["preprocess"] = {"resize": side, "crop": side, "mean": [0.45] * 3, "std": [0.225] * 3}
        self.config = Document(name, Path.cwd(), keys).validate(Config)
        with started(LiveProgress(), name) as run:
            stage = Data(run, self.config, run.do(Export.of(self.config), "export"))
            self.bundle = stage.whole(self.config.targets[0], sets := stage.sets(), stage.summary(sets))
            self.exported = stage.exported.files.folder / GRAPH
        self._subject: Subject | None = None

    def _data(self, images: Path) -> dict[str, Any]:
        if self.name == "distilbert":
            texts = reviews.sentences(600)
            for role, part in (("calibration", texts[:300]), ("evaluation", texts[300:])):
                (self.folder / f"{role}.txt").write_text("\n".join(part))
            return {role: {"texts": self.folder / f"{role}.txt"} for role in ("calibration", "evaluation")}
        evaluation = {"images": images / "evaluation", "labels": images / "evaluation/labels.csv"}
        return {"calibration": {"images": images / "calibration"}, "evaluation": evaluation}

    def ours(self, *names: str) -> list[TargetReport]:
        report = deploy.deploy(self.config, self.out, names, progress=LiveProgress()).report
        if report.status != "passed":
            raise SystemExit(f"{self.name}: {report.reason}")
        return [next(target for target in report.targets if target.name == name) for name in names]

    @property
    def subject(self) -> Subject:
        self._subject = self._subject or Subject(self.config).requires_grad_(False)
        return self._subject

    def example(self, batch: int) -> Arrays:
        signature = self.bundle.signature
        inputs = generate(signature, corner(signature.dims, "opt") | {"batch": batch}, np.random.default_rng(0))
        return {name: np.ones_like(array) if "mask" in name else array for name, array in inputs.items()}

    def calibration(self) -> Iterator[Arrays]:
        step = max(len(self.bundle.paths("calibration")) // CALIBRATION_BATCHES, 1)
        samples = itertools.islice(self.bundle.data("calibration"), 0, step * CALIBRATION_BATCHES, step)
        return (sample.inputs for sample in samples)

    def seconds(self, path: Path) -> float:
        """How long a stock file took to make."""
        return float(json.loads(path.with_suffix(".json").read_bytes()))

    def _made(self, name: str, make: Callable[[Path], Any]) -> Path:
        path, start = self.folder / name, time.monotonic()
        if not path.with_suffix(".json").exists():
            make(path)
            path.with_suffix(".json").write_text(str(time.monotonic() - start))
        return path

    def stock_onnx(self) -> Path:
        def export(path: Path) -> None:
            specs = self.bundle.signature.inputs
            sizes = tuple(
                {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(spec.shape) if isinstance(size, str)}
                for spec in specs
            )
            names = [spec.name for spec in specs]
            example = self.subject.tensors(self.example(2))
            torch.onnx.export(self.subject, example, path, input_names=names, dynamic_shapes=(sizes,), verbose=False)

        return self._made("stock.onnx", export)

    def stock_openvino(self, route: str) -> Path:
        """`route` is onnx or torch."""
        import openvino as ov

        def convert(path: Path) -> None:
            specs = self.bundle.signature.inputs
            shapes = [[-1 if isinstance(size, str) else size for size in spec.shape] for spec in specs]
            if route == "onnx":
                model = ov.convert_model(self.stock_onnx())
            else:
                model = ov.convert_model(
                    self.subject, example_input=self.subject.tensors(self.example(2)), input=shapes
                )
                for port, spec in zip(model.inputs, specs):
                    port.tensor.set_names({spec.name})
                model.output(0).tensor.set_names({"output"})
            ov.save_model(model, path, compress_to_fp16=False)

        return self._made(f"from_{route}.xml", convert)

    def stock_nncf(self, route: str) -> Path:
        import nncf
        import openvino as ov

        source = self.stock_openvino(route)

        def quantise(path: Path) -> None:
            nncf.set_log_level(logging.ERROR)
            kind = nncf.ModelType.TRANSFORMER if self.name in TRANSFORMERS else None
            model = nncf.quantize(ov.Core().read_model(source), nncf.Dataset(list(self.calibration())), model_type=kind)
            ov.save_model(model, path, compress_to_fp16=False)

        return self._made(f"nncf_from_{route}.xml", quantise)

    def stock_qdq(self) -> Path:
        """ONNX Runtime's quantiser, set to what TensorRT takes: symmetric, by channel, with float biases."""
        from onnxruntime import quantization

        source, samples = self.stock_onnx(), self.calibration()

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Arrays | None:
                return next(samples, None)

        products = ["Conv", "Gemm", "MatMul"]
        options = {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": products}
        settings = {"per_channel": True, "op_types_to_quantize": products, "extra_options": options}
        return self._made("qdq.onnx", lambda path: quantization.quantize_static(source, path, Reader(), **settings))
