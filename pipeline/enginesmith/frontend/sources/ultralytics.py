"""x.pt, where it is a checkpoint of Ultralytics. That library is the user's own install."""

from __future__ import annotations

import inspect
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from enginesmith.config.schema import Blueprint, Input, Preprocess
from enginesmith.core.errors import ConfigError, EnginesmithError, brief
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, corner
from enginesmith.frontend.sources import recipes
from enginesmith.frontend.sources.base import DEFAULT_BATCH, Preprocessor, Source

# Read when it is imported. Its telemetry and its downloads both need it to think itself online.
QUIET = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


def is_checkpoint(path: str) -> bool:
    """By the classes that the file names, with none of them loaded."""
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (ValueError, RuntimeError, pickle.UnpicklingError):  # TorchScript, or nothing that torch.save wrote
        return False
    if any(name.startswith("models.yolo.") for name in named):
        raise ConfigError(
            f"{path} is a checkpoint of the yolov5 repository, and only that code can build it. Give a file.py:factory "
            "that does as model.source, with `decode: yolov5`"
        )
    return any(name.startswith("ultralytics.") for name in named)


def load(path: str, config: Blueprint) -> Source:
    held = _read(path, config.model.trust_checkpoint)
    module = held.get("ema") or held.get("model")
    if not isinstance(module, torch.nn.Module) or not isinstance(getattr(module, "model", None), torch.nn.Sequential):
        raise ConfigError(f"{path} holds no whole model of Ultralytics; save it with YOLO.save")
    source = Source(module.float(), dims={"batch": DEFAULT_BATCH})
    if held.get("modelopt"):
        source.warnings.append(f"{path} was trained with quantisation, whose scales are not used")
    _for_inference(module)
    names = getattr(module, "names", None) or {}
    names = names if isinstance(names, dict) else dict(enumerate(names))
    source.classes = [str(names.get(index, index)) for index in range(max(names, default=-1) + 1)]

    classifies, stride = task(module) == "classify", int(max(getattr(module, "stride", [32])))
    size = (held.get("train_args") or {}).get("imgsz") or (224 if classifies else 640)
    size = [size] if isinstance(size, int) else size
    height, width = (-(-side // stride) * stride for side in (size[0], size[-1]))
    channels = next(weight.shape[1] for weight in module.parameters() if weight.ndim == 4)
    source.inputs = {"x": Input(shape=["batch", channels, height, width], range=(0, 1))}
    if channels in (1, 3):
        source.preprocessor = (_cropping if classifies else _letterboxing)(module, channels, height, width)
    return source


def task(module: Any) -> str:
    from ultralytics.nn.tasks import guess_model_task

    return str(guess_model_task(module))


def gives_candidates(module: Any) -> bool:
    """Whether its output is what `decode: yolo` reads."""
    from ultralytics.nn.modules import Detect

    head = module.model[-1]
    return task(module) == "detect" and isinstance(head, Detect) and not getattr(head, "end2end", False)


def _read(path: str, trusted: bool) -> Any:
    """Unless it is trusted, PyTorch's restricted unpickler reads it, and admits only the layers' classes."""
    os.environ.update(QUIET)
    try:
        from ultralytics.nn.tasks import torch_safe_load
    except ImportError as error:
        raise EnginesmithError(
            f"{path} is a checkpoint of Ultralytics, which cannot be imported ({brief(error, 100)}). Enginesmith does "
            "not bring that library: run `pip install ultralytics`, or add its folder to model.python_path"
        ) from error
    advice = "If you trust the file, set model.trust_checkpoint: true, or give init --trust-checkpoint"
    # Only releases with this switch are known to mean the restricted unpickler by `safe_only`.
    restricts = "SAFE_LOAD" in vars(inspect.getmodule(torch_safe_load))
    if not trusted and not restricts:
        raise EnginesmithError(f"{path} holds Python objects, and loading those can run code. {advice}")
    admitted, here = torch.serialization.get_safe_globals(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        # It drops quotes from a path, and takes only .pt for a suffix.
        Path(folder, "checkpoint.pt").symlink_to(path)
        try:
            os.chdir(folder)
            return torch_safe_load("checkpoint.pt", **({"safe_only": not trusted} if restricts else {}))[0]
        except Exception as error:
            cause = error.__cause__ or error
            if not trusted and isinstance(cause, pickle.UnpicklingError):
                raise EnginesmithError(
                    f"{path} holds Python objects other than Ultralytics' own layers, and loading those can run code. "
                    f"{advice}"
                ) from error
            raise EnginesmithError(f"Ultralytics cannot load {path} ({brief(cause, 160)})") from error
        finally:
            os.chdir(here)
            torch.serialization.clear_safe_globals()  # or its classes would be admitted in every later checkpoint
            torch.serialization.add_safe_globals(admitted)


def _for_inference(module: Any) -> None:
    """The head gives one result, and keeps no grid of anchors from an earlier call."""
    head = module.model[-1]
    if task(module) == "classify":
        head.register_forward_hook(_logits)
        return
    head.export, head.format, head.dynamic = True, "onnx", True
    if getattr(head, "end2end", False) and getattr(head, "cv2", None) is not None:
        head.end2end = False  # as its predictor does, where the head that needs suppression is still there


def _logits(head: Any, args: Any, result: Any) -> Any:
    """Older releases give only the probabilities."""
    return result[1] if isinstance(result, tuple) else result.log()


def _letterboxing(module: Any, channels: int, height: int, width: int) -> Preprocessor:
    from ultralytics.data.augment import LetterBox

    stretches = type(module.model[-1]).__name__ == "RTDETRDecoder"

    def convert(images: list[Any], signature: Signature) -> Arrays:
        spec = signature.inputs[0]
        *_, rows, columns = spec.at(corner(signature.dims, "opt"))
        fit: Any = LetterBox((rows, columns), **({"scale_fill": True} if stretches else {}))
        frames = [np.atleast_3d(fit(image=np.array(one.convert("RGB" if channels == 3 else "L")))) for one in images]
        return {spec.name: np.stack(frames).transpose(0, 3, 1, 2).astype(np.float32) / 255}

    keys = {"resize" if stretches else "letterbox": [height, width], "antialias": False}
    recipe = Preprocess.model_validate(keys | {"channels": "rgb" if channels == 3 else "grey"})
    return Preprocessor("images", convert, recipe.model_dump(exclude_defaults=True), recipe)


def _cropping(module: Any, channels: int, height: int, width: int) -> Preprocessor | None:
    from ultralytics.data.augment import classify_transforms

    transform: Any = getattr(module, "transforms", None)
    if not (recipe := recipes.of_compose(transform)) or recipe.resize not in ([height], [height, width]):
        recipe = recipes.of_compose(transform := classify_transforms((height, width)))  # as its predictor does

    def convert(images: list[Any], signature: Signature) -> Arrays:
        return {signature.inputs[0].name: np.stack([transform(image) for image in images])}

    if not recipe or channels != 3:
        return None
    return Preprocessor("images", convert, recipe.model_dump(exclude_defaults=True), recipe)
