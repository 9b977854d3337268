"""A model with the built-in steps around it, as the host does them. It shares no arithmetic with the engine's steps."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from enginesmith.config.steps import FRAME, After, side_axes
from enginesmith.core.errors import ConfigError
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays
from enginesmith.frontend.wrap import answers, framing, pixels
from enginesmith.frontend.wrap.framing import Span
from enginesmith.frontend.wrap.plan import Plan
from enginesmith.measure.parts import ROUNDING


class Wrapped:
    """Stands for `inner`, which is a PyTorch model's or an ONNX file's subject."""

    def __init__(self, inner: Any, step: After | None) -> None:
        self.inner, self.step = inner, step
        self.weight_count, self.weights_hash = inner.weight_count, inner.weights_hash
        self.plan: Plan = inner.plan
        self.signature: Signature = self.plan.engine
        self.source = dataclasses.replace(inner.source, preprocessor=None) if self.plan.recipe else inner.source
        specs = self.plan.exported.inputs
        self.image = self.plan.image or next((spec.name for spec in specs if len(spec.shape) == 4), None)
        masks = [spec.name for spec in specs if "mask" in spec.name.lower() and len(spec.shape) == 2]
        self.mask = "attention_mask" if "attention_mask" in masks else next(iter(masks), None)
        if step and step.is_spatial and not self.image:
            raise ConfigError(f"wrap.after.{step.kind} needs the size of the image, and no input has four axes")
        if step and step.embedding and len(masks) > 1 and self.mask != "attention_mask":
            raise ConfigError(f"wrap.after.embedding: the mask could be {' or '.join(masks)}; give a file.py:function")
        recipe = self.plan.recipe
        if step and step.segments and recipe and recipe.crop and recipe.crop != recipe.resize:
            raise ConfigError(
                "wrap.after.segments labels every pixel of the frame, and data.preprocess crops it; use `letterbox`, "
                "or `resize` with a height and a width"
            )

    def before(self, inputs: Arrays) -> Arrays:
        if self.plan.recipe is None:
            return inputs
        spec = next(spec for spec in self.plan.exported.inputs if spec.name == self.image)
        others = {name: x for name, x in inputs.items() if name != FRAME}
        return others | {spec.name: pixels.prepared(inputs[FRAME], self.plan.recipe, spec.dtype)}

    def after(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        if (step := self.step) is None:
            return outputs
        if step.detections:
            return answers.detections(step.detections, outputs, *self._spans(inputs))
        read = outputs[answers.reads(step, outputs)[0]]
        if step.embedding:
            return answers.embedding(step.embedding, read, inputs[self.mask] if self.mask else None)
        return answers.top_k(step.top_k, read) if step.top_k else answers.segments(read, *self._spans(inputs))

    def _spans(self, inputs: Arrays) -> tuple[Span, Span]:
        if self.plan.recipe:
            return framing.spans(self.plan.recipe, *inputs[FRAME].shape[1:3])
        declared = next(spec.shape for spec in self.signature.inputs if spec.name == self.image)
        height, width = (inputs[str(self.image)].shape[axis] for axis in side_axes(declared))
        return Span(height, height, 0, height), Span(width, width, 0, width)

    def run(self, inputs: Arrays) -> Arrays:
        return self.after(inputs, self.inner.run(self.before(inputs)))

    def shaken(self, inputs: Arrays) -> Arrays:
        prepared = self.before(inputs)
        if self.plan.recipe and (x := prepared[str(self.image)]).dtype.kind == "f":
            x += ROUNDING * np.abs(x).max() * np.random.default_rng(0).standard_normal(x.shape, np.float32)
        return self.after(inputs, self.inner.shaken(prepared))
