"""The steps around a model that its own library would take, as keys for `enginesmith init` to write."""

from __future__ import annotations

import math
from typing import Any

from enginesmith.config.schema import Blueprint, Preprocess
from enginesmith.core.errors import listing
from enginesmith.core.records import Record
from enginesmith.core.targets import Dim
from enginesmith.frontend.sources import recipes
from enginesmith.frontend.sources.base import Source

_FRAMES = {"height": Dim(min=64, opt=[480], max=1080), "width": Dim(min=64, opt=[640], max=1920)}
_FEW = Dim(min=1, max=2)  # every corner of `dims` is verified, and a frame is large
_METRICS = {"detections": "map", "segments": "miou", "top_k": "top1"}
# transformers' detectors, by how each one's post_process_object_detection scores a query.
_DECODERS = dict.fromkeys(("detr", "table-transformer", "yolos"), "detr") | dict.fromkeys(
    (
        "conditional_detr",
        "dab-detr",
        "deformable_detr",
        "rt_detr",
        "rt_detr_v2",
        "d_fine",
        "deimv2",
        "lw_detr",
        "rf_detr",
    ),
    "detr_sigmoid",
)


class Recognised(Record):
    wrap: dict[str, Any] = {}
    preprocess: dict[str, Any] = {}
    metric: str | None = None
    notes: list[str] = []
    """Where the engine will differ from what the model's library gives."""


def recognise(source: Source, config: Blueprint) -> Recognised:
    """It also sets the source's `inputs` and `dims` to what the steps need."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(source.module).__mro__}
    if config.model.kind == "hf":
        return _hugging_face(source, config.model.source.partition(":")[2])
    if config.model.kind == "torchvision":
        return _torchvision(source)
    return _ultralytics(source) if config.model.kind == "script" and "ultralytics" in libraries else Recognised()


def _framed(source: Source, recipe: Preprocess, after: dict[str, Any], *notes: str) -> Recognised:
    source.dims |= {"batch": _FEW, **_FRAMES}
    return Recognised(
        wrap={"before": "image", "after": after},
        preprocess=recipe.model_dump(mode="json", exclude_defaults=True),
        metric=_METRICS[next(iter(after))],
        notes=list(notes),
    )


def _ultralytics(source: Source) -> Recognised:
    from enginesmith.frontend.sources import ultralytics

    task, recipe = ultralytics.task(source.module), source.preprocessor and source.preprocessor.recipe
    if not recipe:
        return Recognised(notes=["the model does not take plain photographs, so no steps are put around it"])
    if task == "classify":
        return _framed(source, recipe, {"top_k": min(5, len(source.classes) or 5)})
    if ultralytics.gives_candidates(source.module):  # with its predictor's thresholds
        return _framed(source, recipe, {"detections": {"decode": "yolo", "min_score": 0.25, "iou": 0.7, "limit": 300}})
    lost = {"segment": "masks", "pose": "keypoints", "obb": "rotated boxes"}.get(task, "results")
    head = type(source.module.model[-1]).__name__
    return Recognised(
        notes=[
            f"no step decodes the {lost} of Ultralytics' {head} head (task: {task}), so the engine takes the network's "
            "own input and gives the head's tensors. Decode them yourself, or in a wrap.after function"
        ]
    )


def _torchvision(source: Source) -> Recognised:
    module, own = source.module, source.preprocessor
    family = type(module).__module__.split(".")[2]
    if not own or family not in ("detection", "segmentation"):
        return Recognised()
    if family == "segmentation":
        short, colours = own.description["resize_size"][0], {key: own.description[key] for key in ("mean", "std")}
        note = "a photograph more than twice as long as it is wide is made smaller than torchvision would make it"
        return _framed(source, Preprocess(resize=[short], max_size=2 * short, **colours), {"segments": True}, note)
    heads, notes = getattr(module, "roi_heads", module), []
    if extra := [part for part in ("mask", "keypoint") if getattr(heads, f"{part}_head", None)]:
        notes.append(f"the engine gives the boxes alone: no step carries the model's {extra[0]}s")
    if not (recipe := own.recipe):
        # At this size the model's own resizing changes nothing.
        short, long = module.transform.min_size[-1], module.transform.max_size
        recipe = Preprocess(letterbox=[short, min(32 * math.ceil(short / 24), long)], antialias=False)
        notes.append(
            "torchvision gives each photograph a size of its own, and the engine fits them all into "
            f"{recipe.letterbox}, so upright ones come out smaller. Set data.preprocess.letterbox to your frames' shape"
        )
    step = {"decode": "torchvision", "min_score": 0.25, "iou": 1, "limit": heads.detections_per_img}
    return _framed(source, recipe, {"detections": step}, *notes)


def _hugging_face(source: Source, name: str) -> Recognised:
    from enginesmith.frontend.sources import hf

    kind, settings = type(source.module).__name__, source.module.config
    if "input_ids" in source.inputs and "pixel_values" not in source.inputs:
        return _embedder(source, name)
    if kind.endswith("ForSemanticSegmentation"):
        after: dict[str, Any] = {"segments": True}
    elif kind.endswith("ForObjectDetection") and settings.model_type in _DECODERS:
        decode = _DECODERS[settings.model_type]
        queries = getattr(settings, "num_queries", None) or getattr(settings, "num_detection_tokens", 100)
        after = {"detections": {"decode": decode, "min_score": 0.5, "iou": 1, "limit": min(queries, 300)}}
    elif kind.endswith(("Detection", "Segmentation")):
        return Recognised(notes=[f"no step decodes the results of {kind}, so the engine gives its tensors"])
    else:
        return Recognised()
    notes = []
    if after.get("detections", {}).get("decode") == "detr_sigmoid":
        notes.append("each box keeps its best class alone, where transformers may list it once for each likely class")
    recipe = source.preprocessor and source.preprocessor.recipe
    if not recipe or recipe.crop:  # the answers must cover the whole frame
        processor = source.preprocessor and hf.image_processor(name, {})
        sides: Any = source.inputs["pixel_values"].shape[-2:] if processor else ()
        if not processor or not (recipe := recipes.near_processor(processor, sides, whole="detections" in after)):
            advice = "Give data.preprocess, `before: image` in wrap, and a height and a width in dims"
            return Recognised(wrap={"after": after}, notes=[f"its preprocessing is not known. {advice}", *notes])
        notes.append(
            f"data.preprocess has the colours of {type(processor).__name__}, but cannot size photographs as it does"
        )
    return _framed(source, recipe, after, *notes)


def _embedder(source: Source, name: str) -> Recognised:
    from enginesmith.frontend.sources import hf, sentences

    if not (found := sentences.read(name, {})):
        return Recognised()
    if found.beyond:
        why = f"wrap.after.embedding cannot follow {listing(found.beyond)}"
        return Recognised(notes=[f"{why}, so the engine gives the network's tensors, and NOT the library's embeddings"])
    notes, longest = [], found.longest or hf.longest_text(source.module.config, hf.tokenizer_of(name, {}))
    source.inputs.pop("decoder_input_ids", None)
    source.dims["length"] = hf.lengths(min(longest, hf.LONGEST_EMBEDDED))
    if longest > hf.LONGEST_EMBEDDED:
        notes.append(f"the library reads up to {longest} tokens of a text; raise dims.length.max if yours are so long")
    if found.prompt:
        notes.append(f"the library puts {found.prompt!r} before each text. Do the same before you call the tokenizer")
    if found.lower_case:
        notes.append("the library turns each text to lower case. Do the same before you call the tokenizer")
    return Recognised(wrap={"after": {"embedding": found.step.model_dump()}}, notes=notes)
