"""`model.task: generate`: a transformers model as one step of its decoder, with the key-value cache as its state."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from transformers import cache_utils

from enginesmith.config.memory import OWN_SIZES
from enginesmith.config.schema import Blueprint, Input
from enginesmith.core import decoding, usercode
from enginesmith.core.errors import ConfigError, EnginesmithError, listing
from enginesmith.core.generation import LOGITS, MASK, PROMPT, Decoding, Generation
from enginesmith.core.records import Signature
from enginesmith.core.samples import Arrays, corner, generate
from enginesmith.core.targets import Dim
from enginesmith.frontend.sources import hf
from enginesmith.frontend.sources.base import Source

_LONGEST = 256  # the default max_length
_PAST_MASK = "past_mask"
# Keys of a generation config that change no token of greedy search or of sampling, by how they start.
_IDLE: tuple[str, ...] = ("_", "transformers_version", "bos_token_id", "max_length", "early_stopping", "length_penalty")
_IDLE += ("cache_", "max_cache_len", "output_", "return_dict", "renormalize", "compile_", "disable_compile", "prefill_")
_IDLE += ("assistant_", "num_assistant", "target_lookbehind", "use_cache", "do_sample")
_IDLE += ("alignment_heads", "is_multilingual", "max_initial_timestamp_index", "prev_sot_token_id")
_IDLE_AT_ONE = ("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_return_sequences", "num_beam_groups")


class _Layer(cache_utils.DynamicLayer):
    """Holds the graph's inputs as they are. Its parent would copy them, and ask whether they are empty."""

    def __init__(self, keys: Any, values: Any) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.dtype, self.device = keys.dtype, keys.device

    def get_seq_length(self) -> Any:
        return self.keys.shape[-2]


class Stepper:
    """What is exported. An encoder is part of every call here, and engines cut it off to run it once."""

    def __init__(self, model: Any, source: list[str]) -> None:
        self.model, self.source, self.tokens = model, source, PROMPT if source else "input_ids"
        self.parameters = inspect.signature(model.forward).parameters

    def __call__(self, **inputs: Any) -> dict[str, Any]:
        cache, results = transformers.DynamicCache(), {}
        while f"past_key_{(index := len(cache.layers))}" in inputs:
            cache.layers.append(_Layer(inputs[f"past_key_{index}"], inputs[f"past_value_{index}"]))
        if not self.source:
            results["present_mask"] = inputs[MASK] = torch.cat([inputs[_PAST_MASK], inputs[MASK]], 1)
        logits = self.logits(inputs, -1, cache)
        for index, layer in enumerate(cache.layers):
            results |= {f"present_key_{index}": layer.keys, f"present_value_{index}": layer.values}
        return {LOGITS: logits[:, 0]} | results

    def logits(self, inputs: dict[str, Any], places: int | list[int], cache: Any = None) -> Any:
        """After these places of the new tokens. With no cache it is the model's plain pass, which is the reference."""
        given = {name: inputs[name] for name in (*(self.source or [MASK]), self.tokens)}
        if not self.source and "position_ids" in self.parameters:
            positions = (inputs[MASK].cumsum(1) - 1) * inputs[MASK]
            given["position_ids"] = positions[:, positions.shape[1] - inputs[self.tokens].shape[1] :]
        if cache is not None:
            cache = transformers.EncoderDecoderCache(cache, transformers.DynamicCache()) if self.source else cache
            given["cache" if "cache" in self.parameters else "past_key_values"] = cache
        with self._only(places):
            return self.model(**given, use_cache=cache is not None).logits

    @contextlib.contextmanager
    def _only(self, places: int | list[int]) -> Iterator[None]:
        """The head sees just these places. On a matrix it exports as a Gemm, which shares the embedding's weights."""
        head = self.model.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, given: (given[0][:, places], *given[1:])),
            head.register_forward_hook(lambda _, __, result: result if result.ndim == 3 else result[:, None]),
        ):
            yield

    def continued(self, inputs: Arrays, **options: Any) -> np.ndarray:
        """transformers' own greedy tokens, after the prompt that it has used."""
        given = {
            name: torch.tensor(inputs[name], device=self.model.device) for name in self.source or (self.tokens, MASK)
        }
        with torch.no_grad():
            return np.array(self.model.generate(**given, **options, return_dict_in_generate=True).sequences.cpu())


@dataclasses.dataclass
class Generating(Source):
    generation: Generation | None = None
    tokenizer: Any = None
    """For `predict`, which turns tokens into text."""

    def signature(self, config: Blueprint) -> Signature:
        assert self.generation is not None
        for name in config.inputs.keys() - set(self.generation.source):  # a refit gives them all again
            if name not in self.inputs or config.inputs[name].shape != self.inputs[name].shape:
                raise ConfigError(f"inputs.{name}: with model.task: generate, only an encoder's inputs can be given")
        for name in (name for name in OWN_SIZES if config.dims.get(name, self.dims[name]) != self.dims[name]):
            raise ConfigError(f"dims.{name}: with model.task: generate, this follows from generate.max_length")
        signature = super().signature(config.model_copy(update={"inputs": self.inputs | config.inputs}))
        signature.state = {n: n.replace("past", "present", 1) for n in self.inputs if n.startswith("past_")}
        signature.generation = self.generation
        return signature


def stepped(loaded: Source, config: Blueprint) -> Generating:
    source, model, name = Generating(**vars(loaded)), loaded.module, config.model.source
    source.call_args = {}
    if not model.can_generate() or model.get_output_embeddings() is None:
        raise ConfigError(f"model.task: {name} is a {type(model).__name__}, which generates no tokens")
    limit = config.generate.max_length if config.generate else None
    positions = _positions(model.config.get_text_config(decoder=True), "max_target_positions")
    if limit and positions and limit > positions:
        raise ConfigError(f"generate.max_length: {name} has only {positions} positions")
    limit = limit or min(_LONGEST, positions or _LONGEST)
    source.inputs = _encoder_inputs(source, config, limit) if model.config.is_encoder_decoder else {}
    source.entry = stepper = Stepper(model, list(source.inputs))
    vocabulary, cache = _first_step(source, stepper, config)
    source.inputs[stepper.tokens] = Input(shape=["batch", "length"], dtype="int64", range=(0, vocabulary - 1))
    for key, size in () if stepper.source else ((MASK, "length"), (_PAST_MASK, "past")):
        source.inputs[key] = Input(shape=["batch", size], dtype="int64", range=(0, 1))
    for index, layer in enumerate(cache.layers):
        for key, held in (("key", layer.keys), ("value", layer.values)):
            source.inputs[f"past_{key}_{index}"] = Input(shape=["batch", held.shape[1], "past", held.shape[3]])
    source.dims |= {"length": Dim(min=1, max=limit), "past": Dim(min=0, opt=[limit // 2], max=limit - 1)}
    source.generation = Generation(
        max_length=limit,
        vocabulary=vocabulary,
        tokens=stepper.tokens,
        source=stepper.source,
        settings=_settings(model, config, source.warnings),
    )
    where = {key: value for key, value in config.model.args.items() if key in ("revision", "subfolder")}
    source.tokenizer = getattr(hf.tokenizer_of(name.partition(":")[2], where), "backend_tokenizer", None)
    return source


def _positions(settings: Any, own_key: str) -> int | None:
    return getattr(settings, own_key, None) or getattr(settings, "max_position_embeddings", None)


def _encoder_inputs(source: Source, config: Blueprint, limit: int) -> dict[str, Input]:
    encoder, main = getattr(source.module.config, "encoder", source.module.config), source.module.main_input_name
    if main not in source.inputs and isinstance(side := getattr(encoder, "image_size", None), int):
        source.inputs[main] = Input(shape=["batch", getattr(encoder, "num_channels", 3), side, side])
    if not (found := config.inputs.get(main) or source.inputs.get(main)):
        raise ConfigError(f"inputs: the model does not tell the shape of its encoder's input; give inputs.{main}")
    if "int" not in source.inputs.get(main, found).dtype:
        return {main: found}
    limit = min(limit, _positions(encoder, "max_source_positions") or limit)
    source.dims["source"] = Dim(min=1, opt=[min(32, limit)], max=limit)
    tokens = source.inputs.get(main, found).model_copy(update={"shape": ["batch", "source"]})
    return {main: tokens, MASK: Input(shape=tokens.shape, dtype="int64", range=(0, 1))}


def _first_step(source: Source, stepper: Stepper, config: Blueprint) -> tuple[int, Any]:
    """The size of the vocabulary, and the cache as the model fills it."""
    inputs, cache, rows = {}, transformers.DynamicCache(), 1
    if stepper.source:
        own = {name: config.inputs.get(name, one) for name, one in source.inputs.items()}
        dims = {name: dim for name, dim in config.dims.items() if any(name in one.shape for one in own.values())}
        encoder = Source.signature(source, config.model_copy(update={"inputs": own, "dims": dims}))
        inputs = generate(encoder, corner(encoder.dims, "min") | {"batch": rows}, np.random.default_rng(0), "high")
    inputs = {MASK: np.ones((rows, 2), np.int64), stepper.tokens: np.zeros((rows, 2), np.int64)} | inputs
    why = "its memory is not one key and one value for each layer and token"
    try:
        with torch.no_grad():
            logits = stepper.logits({name: torch.from_numpy(x) for name, x in inputs.items()}, -1, cache)
        shapes = [held.shape for layer in cache.layers for held in (layer.keys, layer.values)]
        if shapes and all(len(shape) == 4 and shape[::2] == (rows, 2) for shape in shapes):
            return logits.shape[-1], cache
    except Exception as error:
        why = f"it fails with a plain key-value cache ({usercode.blamed(error)})"
    raise EnginesmithError(f"{config.model.source} cannot be deployed to generate: {why}. Leave model.task out")


def _settings(model: Any, config: Blueprint, warnings: list[str]) -> dict[str, Any]:
    """The settings that engines start from. The model gets the same, less those that they do not follow."""
    own = model.generation_config = copy.deepcopy(model.generation_config)
    settings = {"forced_decoder_ids": getattr(model.config, "forced_decoder_ids", None)} | {
        key: value for key, value in own.to_dict().items() if value is not None
    }
    if "no_timestamps_token_id" not in settings:  # transformers reads it only for speech
        del settings["forced_decoder_ids"]
    if own.do_sample and not (config.generate and config.generate.do_sample is not None):
        warnings.append("the model's generation config samples, and generate does so only with do_sample=True")
    if settings.get("decoder_start_token_id") is None and model.config.is_encoder_decoder:
        settings["decoder_start_token_id"] = own.bos_token_id
    settings = {
        key: value
        for key, value in settings.items()
        if value is not None
        and not key.startswith(_IDLE)
        and (key in (*Decoding.model_fields, *decoding.SPEECH) or (value and not (key in _IDLE_AT_ONE and value == 1)))
    }
    asked = config.generate.model_dump(exclude={"max_length"}, exclude_none=True) if config.generate else {}
    settings |= asked
    if others := decoding.unfollowed(settings):
        words = listing(f"{key}={1 if key == 'num_beams' else None}" for key in others)
        warnings.append(
            f"the model's generation config sets {listing(others)}, which engines do not follow, so generate refuses "
            f"to run unless it is given {words}"
        )
    for key, value in (asked | dict.fromkeys(others) | {"num_beams": 1, "do_sample": False, "use_cache": True}).items():
        setattr(own, key, value)
    if "no_timestamps_token_id" in settings:
        own.force_unique_generate_call = True  # one window of speech is one sequence
    return settings
