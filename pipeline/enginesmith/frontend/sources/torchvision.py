"""torchvision:NAME, or torchvision:NAME.WEIGHTS"""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from torchvision import models

from enginesmith.config.schema import Blueprint, Input, Preprocess
from enginesmith.core.errors import ConfigError, suggest
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, corner
from enginesmith.frontend.sources import recipes
from enginesmith.frontend.sources.base import DEFAULT_BATCH, Preprocessor, Source, from_hub, normalised_range

# By the sub-package that a builder lives in: the shape of each input where the weights' transform does not say.
_SHAPES: dict[str, list[int | str]] = {
    "segmentation": ["batch", 3, 520, 520],
    "optical_flow": ["batch", 3, 256, 320],
    "detection": [1, 3, 480, 640],  # detectors loop over their images in Python and return one dictionary for each
    "video": ["batch", 3, 16, 112, 112],
}


def load(name: str, config: Blueprint) -> Source:
    name, _, tag = name.partition(".")
    if name.lower() not in models.list_models():
        raise ConfigError(f"model.source: torchvision has no model '{name}'; {suggest(name, models.list_models())}")
    builder, choices = models.get_model_builder(name), models.get_model_weights(name).__members__
    if tag and tag.upper() not in choices:
        raise ConfigError(f"model.source: {name} has no weights '{tag}'; {suggest(tag, choices)}")
    weights = choices.get(tag.upper() or "DEFAULT")
    args = dict(config.model.args)
    if "weights_backbone" in inspect.signature(builder).parameters:
        args.setdefault("weights_backbone", None)  # or random weights would still download a backbone
    source = from_hub(config, lambda trained: builder(**{"weights": weights if trained else None} | args))

    task, transform = builder.__module__.split(".")[2], weights and weights.transforms()
    shape = _SHAPES.get(task, ["batch", 3, 224, 224])
    if crop := getattr(transform, "crop_size", None):
        shape = [*shape[:-2], crop[0], crop[-1]]
    bounds = (-1.0, 1.0) if task == "optical_flow" else (0.0, 1.0)
    if hasattr(transform, "mean"):
        bounds = normalised_range(transform.mean, transform.std)
    parameters = inspect.signature(source.module.forward).parameters.values()
    source.inputs = {p.name: Input(shape=shape, range=bounds) for p in parameters if p.default is p.empty}
    source.dims = {"batch": DEFAULT_BATCH}

    def convert(images: list[Any], signature: Signature) -> Arrays:
        from torchvision.transforms.functional import resize

        spec = signature.inputs[0]
        sides = list(spec.at(corner(signature.dims, "opt"))[-2:])
        return {spec.name: np.stack([resize(transform(image), sides) for image in images])}

    if transform and task not in ("optical_flow", "video"):
        settings = {key: value for key, value in vars(transform).items() if key[0] != "_" and key != "training"}
        described = {"transform": type(transform).__name__, **settings}
        source.preprocessor = Preprocessor("images", convert, described, _recipe(source.module, transform))
    if weights and not config.model.checkpoint and not args.keys() & {"num_classes", "weights"}:
        source.classes = list(weights.meta.get("categories", ()))
    return source


def _recipe(module: Any, preset: Any) -> Preprocess | None:
    """Segmenters and most detectors have none, since they take photographs of any shape as they are."""
    if hasattr(preset, "crop_size"):
        return recipes.of_preset(preset, resize=preset.resize_size, crop=preset.crop_size)
    if fixed := getattr(getattr(module, "transform", None), "fixed_size", None):
        return Preprocess(resize=list(fixed[::-1]), antialias=False)
    return None
