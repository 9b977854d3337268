"""timm:NAME"""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import timm

from enginesmith.config.schema import Blueprint, Input
from enginesmith.core.errors import ConfigError, suggest
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, corner
from enginesmith.frontend.sources import recipes
from enginesmith.frontend.sources.base import DEFAULT_BATCH, Preprocessor, Source, from_hub, normalised_range


def load(name: str, config: Blueprint) -> Source:
    if ":" not in name:  # hf-hub:ID is timm's own form
        if not timm.is_model(name):
            raise ConfigError(f"model.source: timm has no model '{name}'; {suggest(name, timm.list_models())}")
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        if "." in name and name not in tagged:
            raise ConfigError(f"model.source: timm has no weights '{name}'; {suggest(name, tagged)}")
    args = config.model.args
    source = from_hub(config, lambda pretrained: timm.create_model(name, pretrained=pretrained, **args))
    recipe = timm.data.resolve_data_config({key: args.get(key) for key in ("in_chans",)}, model=source.module)
    size = args.get("img_size", recipe["input_size"][1:])
    channels, (height, width) = recipe["input_size"][0], (size, size) if isinstance(size, int) else size
    if channels != len(recipe["mean"]):
        recipe |= {key: [float(np.mean(recipe[key]))] * channels for key in ("mean", "std")}

    def convert(images: list[Any], signature: Signature) -> Arrays:
        spec = signature.inputs[0]
        sides = list(spec.at(corner(signature.dims, "opt"))[-2:])
        recipe["input_size"] = (channels, *sides)
        transform = timm.data.create_transform(**recipe)
        return {spec.name: np.stack([transform(image.convert("L" if channels == 1 else "RGB")) for image in images])}

    bounds = normalised_range(recipe["mean"], recipe["std"])
    parameter = next(iter(inspect.signature(source.module.forward).parameters))
    source.inputs = {parameter: Input(shape=["batch", channels, height, width], range=bounds)}
    source.dims = {"batch": DEFAULT_BATCH}
    sides = config.inputs.get(parameter, source.inputs[parameter]).shape[-2:]
    fixed = sides if len(sides) == 2 and all(isinstance(side, int) for side in sides) else (height, width)
    own = timm.data.create_transform(**recipe | {"input_size": (channels, *fixed)})
    source.preprocessor = Preprocessor("images", convert, recipe, recipes.of_compose(own, channels))
    if not config.model.checkpoint:  # which may have been trained on other classes
        source.classes = _classes(source.module)
    return source


def _classes(module: Any) -> list[str]:
    settings, count = module.pretrained_cfg, getattr(module, "num_classes", None)
    if count != settings.get("num_classes"):
        return []
    if isinstance(names := settings.get("label_names"), list):
        return list(map(str, names))
    if not (subset := timm.data.infer_imagenet_subset(settings)):
        return []
    known = timm.data.ImageNetInfo(subset)
    return [known.index_to_description(index).partition(",")[0] for index in range(known.num_classes())]
