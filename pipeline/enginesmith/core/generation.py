"""What is known of a model that generates tokens, and the settings that choose them. Their names are transformers'."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from enginesmith.core.fields import OrOne, Section

Tokens = Annotated[list[NonNegativeInt], OrOne]
LOGITS, MASK, PROMPT = "logits", "attention_mask", "decoder_input_ids"


class Decoding(Section):
    """A setting that is not given follows the model's own generation config."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens that one call makes (default: 32)."""
    min_new_tokens: NonNegativeInt | None = None
    """A row cannot end before it has this many new tokens."""
    min_length: NonNegativeInt | None = None
    """The same, with the prompt counted."""
    eos_token_id: Tokens | None = None
    """The tokens that end a row."""
    pad_token_id: NonNegativeInt | None = None
    """Fills a row after its end (default: the first of `eos_token_id`)."""
    decoder_start_token_id: NonNegativeInt | None = None
    """What the decoder of an encoder-decoder model starts from."""
    forced_bos_token_id: NonNegativeInt | None = None
    """The token that must follow that one."""
    forced_eos_token_id: Tokens | None = None
    """The last token of a row that reaches the limit."""
    suppress_tokens: Tokens | None = None
    """Tokens that are never chosen."""
    begin_suppress_tokens: Tokens | None = None
    """Tokens that are not chosen first."""
    bad_words_ids: list[Annotated[Tokens, Field(min_length=1)]] | None = None
    """Runs of tokens that are never completed."""
    repetition_penalty: PositiveFloat | None = None
    """Above 1, it makes the tokens that a row already has less likely."""
    no_repeat_ngram_size: NonNegativeInt | None = None
    """No run of this many tokens comes twice in a row's sequence."""
    language: str | None = None
    """For a speech model, a code such as `en` (default: the model detects it)."""
    task: str | None = None
    """For a speech model, `transcribe` or `translate`."""
    num_beams: PositiveInt | None = None
    """Only 1 is followed. Give it for a model whose own config asks for beam search."""
    do_sample: bool | None = None
    """Draw each token at random, and not the likeliest (default: false, whatever the model's config has)."""
    temperature: PositiveFloat | None = None
    """When sampling, the logits are divided by this."""
    top_k: NonNegativeInt | None = None
    """When sampling, only this many of the likeliest tokens are kept. 0 keeps all (default: 50)."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """When sampling, only the likeliest tokens that add up to this probability are kept."""


class Generation(BaseModel):
    model_config = ConfigDict(defer_build=True)

    max_length: int
    vocabulary: int
    tokens: str
    """The input that takes the decoder's new tokens."""
    source: list[str] = []
    """The inputs of the encoder, if there is one. They stay the same through a sequence."""
    settings: dict[str, Any] = {}
    """The model's generation config with the user's on top, less what changes no token."""
