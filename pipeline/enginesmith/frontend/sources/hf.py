"""hf:ID, a text, vision or audio model of the transformers library. What is deployed is one forward pass."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from enginesmith.config.schema import Blueprint, Input
from enginesmith.config.steps import Embedding
from enginesmith.core import formulas, host
from enginesmith.core.errors import EnginesmithError, listing
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays
from enginesmith.core.targets import Dim
from enginesmith.frontend.sources import recipes
from enginesmith.frontend.sources.base import DEFAULT_BATCH, Preprocessor, Source, from_hub, hub_cause, normalised_range

try:
    import transformers
except ImportError as error:
    raise EnginesmithError(f"hf: sources need the hf extra: {host.install_command('transformers')}") from error

LONGEST_EMBEDDED = 512  # tokens, unless `dims` asks for more: the longest text is verified, in a full batch


def load(name: str, config: Blueprint) -> Source:
    args = dict(config.model.args)
    location: dict[str, Any] = {key: args[key] for key in ("revision", "subfolder", "trust_remote_code") if key in args}
    try:
        settings = transformers.AutoConfig.from_pretrained(name, **{"trust_remote_code": False} | args)
    except Exception as error:
        advice = "model.source takes a model's id on the hub, or a folder that save_pretrained wrote"
        raise EnginesmithError(f"cannot read the configuration of hf:{name} ({hub_cause(error)}). {advice}") from error
    kind = getattr(transformers, (settings.architectures or ["AutoModel"])[0], transformers.AutoModel)
    embedding = config.wrap.step.embedding if config.wrap.step else None
    if embedding and not config.model.method and not config.model.until:
        # The tokens' vectors come from the network without its head, and from the encoder alone.
        encodes = type(settings) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = transformers.AutoModelForTextEncoding if encodes else transformers.AutoModel
    untrained: list[str] = []

    def create(pretrained: bool) -> Any:
        if not pretrained:
            return (getattr(kind, "from_config", None) or kind)(settings).float()
        module, loaded = kind.from_pretrained(
            name, config=settings, dtype=torch.float32, output_loading_info=True, **location
        )
        untrained.extend(sorted(key for key in loaded["missing_keys"] if not (embedding and "pooler." in key)))
        return module

    source = from_hub(config, create)
    if untrained:
        source.warnings.append(f"hf:{name} has no weights for {listing(untrained)}, which are therefore random")
    parameters = inspect.signature(source.module.forward).parameters
    if not config.model.method and ("use_cache" in parameters or getattr(settings, "use_cache", False)):
        source.call_args["use_cache"] = False
    source.dims["batch"] = DEFAULT_BATCH
    source.classes = _classes(settings)
    if "input_ids" in parameters:
        _text(source, name, location, parameters, embedding)
    if "pixel_values" in parameters:
        _vision(source, name, location)
    if "input_values" in parameters:
        source.inputs["input_values"] = Input(shape=["batch", "samples"])
        source.dims["samples"] = Dim(min=4000, opt=[16000], max=48000)
    bins, positions = getattr(settings, "num_mel_bins", None), getattr(settings, "max_source_positions", None)
    if "input_features" in parameters and bins and positions:
        source.inputs["input_features"] = Input(shape=["batch", bins, 2 * positions])
    if "decoder_input_ids" in parameters:
        source.inputs["decoder_input_ids"] = _tokens(settings.get_text_config(decoder=True), "decoder_length")
        source.dims["decoder_length"] = Dim(min=1, opt=[8], max=32)
    return source


def _classes(settings: Any) -> list[str]:
    """A model that names none has LABEL_0, LABEL_1 and so on."""
    named = getattr(settings, "id2label", None) or {}
    if all(name == f"LABEL_{index}" for index, name in named.items()):
        return []
    return [str(named.get(index, index)) for index in range(max(named) + 1)]


def _tokens(settings: Any, length: str) -> Input:
    return Input(shape=["batch", length], dtype="int64", range=(0, settings.vocab_size - 1))


def _companion(loader: Any, name: str, location: dict[str, Any]) -> Any:
    """A tokenizer or an image processor. A model may come without, and then needs data.preprocess."""
    try:
        return loader.from_pretrained(name, **{"trust_remote_code": False} | location)
    except (OSError, ValueError, ImportError, TypeError) as error:
        print(f"no {loader.__name__}: {error}")
        return None


def tokenizer_of(name: str, location: dict[str, Any]) -> Any:
    return _companion(transformers.AutoTokenizer, name, location)


def image_processor(name: str, location: dict[str, Any]) -> Any:
    return _companion(transformers.AutoImageProcessor, name, location)


def longest_text(settings: Any, tokenizer: Any) -> int:
    limits = getattr(settings, "max_position_embeddings", None), getattr(tokenizer, "model_max_length", None)
    return min((int(limit) for limit in limits if limit and 0 < limit < 2**31), default=LONGEST_EMBEDDED)


def lengths(longest: int) -> Dim:
    return Dim(min=1, opt=[min(32, longest)], max=longest)


def _embedder(source: Source, name: str, location: dict[str, Any], step: Embedding) -> Any:
    from enginesmith.frontend.sources import sentences

    found = sentences.read(name, location)
    if found and (found.beyond or found.step != step):
        theirs = listing(found.beyond) or f"pooling: {found.step.pooling}, normalize: {found.step.normalize}".lower()
        source.warnings.append(f"the embeddings are not those of sentence-transformers, whose hf:{name} has {theirs}")
    return found


def _text(source: Source, name: str, location: dict[str, Any], parameters: Any, embedding: Embedding | None) -> None:
    settings, tokenizer = source.module.config.get_text_config(), tokenizer_of(name, location)
    source.inputs["input_ids"] = _tokens(settings, "length")
    extras = {"attention_mask": 1, "token_type_ids": getattr(settings, "type_vocab_size", 1) - 1}
    for key, top in extras.items():
        if key in parameters and top > 0 and (tokenizer is None or key in tokenizer.model_input_names):
            source.inputs[key] = Input(shape=["batch", "length"], dtype="int64", range=(0, top))
    longest = min(getattr(settings, "max_position_embeddings", 128), 128)
    if embedder := embedding and _embedder(source, name, location, embedding):
        longest = min(embedder.longest or longest_text(settings, tokenizer), LONGEST_EMBEDDED)
    source.dims["length"] = lengths(longest)

    def convert(texts: list[Any], signature: Signature) -> Arrays:
        texts = [embedder.prepared(text) for text in texts] if embedder else texts
        size = next(spec for spec in signature.inputs if spec.name == "input_ids").shape[1]
        allowed = formulas.allowed(size, signature.dims)
        needed = max(map(len, tokenizer(texts, truncation=True, max_length=allowed[-1])["input_ids"]))
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        length = next(length for length in allowed if length >= needed)
        return dict(tokenizer(texts, truncation=True, padding="max_length", max_length=length, return_tensors="np"))

    if tokenizer is not None:
        described = {"tokenizer": type(tokenizer).__name__, "from": name}
        prepared = (embedder.prompt, embedder.lower_case) if embedder else ()
        source.preprocessor = Preprocessor("texts", convert, described, None, tokenizer, *prepared)


def _vision(source: Source, name: str, location: dict[str, Any]) -> None:
    from PIL import Image

    processor = image_processor(name, location)
    settings = getattr(source.module.config, "vision_config", source.module.config)
    if processor is None:
        if isinstance(side := getattr(settings, "image_size", None), int):
            source.inputs["pixel_values"] = Input(shape=["batch", getattr(settings, "num_channels", 3), side, side])
        return
    shape = processor(Image.new("RGB", (512, 512)), return_tensors="pt")["pixel_values"].shape[1:]
    normalises = getattr(processor, "do_normalize", False)
    bounds = normalised_range(processor.image_mean, processor.image_std) if normalises else None
    source.inputs["pixel_values"] = Input(shape=["batch", *shape], range=bounds)
    source.preprocessor = image_preprocessor(processor)


def image_preprocessor(processor: Any) -> Preprocessor:
    def convert(images: list[Any], signature: Signature) -> Arrays:
        pixels = processor(images, return_tensors="pt")["pixel_values"]
        sides = next(spec for spec in signature.inputs if spec.name == "pixel_values").shape[-2:]
        allowed = [formulas.allowed(side, signature.dims) for side in sides]
        fitted = [min(sizes, key=lambda size: abs(size - have)) for sizes, have in zip(allowed, pixels.shape[-2:])]
        if fitted != list(pixels.shape[-2:]):
            pixels = torch.nn.functional.interpolate(pixels, fitted, mode="bilinear", antialias=True)
        return {"pixel_values": pixels.numpy()}

    return Preprocessor("images", convert, processor.to_dict(), recipes.of_processor(processor), processor)
