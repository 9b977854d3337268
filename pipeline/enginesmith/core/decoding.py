"""The loop that turns logits into tokens, by the rules of transformers' `generate`, with NumPy alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from enginesmith.core.errors import ConfigError, listing, suggest
from enginesmith.core.generation import MASK, PROMPT, Decoding, Generation
from enginesmith.core.samples import Arrays

Step = Callable[[Arrays], np.ndarray]  # from a call's inputs, without the cache, to the next token's logits
SPEECH = ("forced_decoder_ids", "lang_to_id", "task_to_id", "no_timestamps_token_id")  # they make a speech prompt
_WHEN_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
NEW_TOKENS, _TOP_K = 32, 50


def unfollowed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that would change transformers' tokens, and that this loop does not have."""
    known = {*Decoding.model_fields, *SPEECH, *(() if settings.get("do_sample") else _WHEN_SAMPLING)}
    found = {
        key: value for key, value in settings.items() if key not in known and value is not None and value is not False
    }
    return found | ({"num_beams": settings["num_beams"]} if settings.get("num_beams") not in (None, 1) else {})


def greedy(model: Generation) -> dict[str, Any]:
    """The changes that leave plain greedy search, which proofs and benchmarks use."""
    return dict.fromkeys(unfollowed(model.settings)) | {"do_sample": False}


def rules_of(model: Generation, changes: Mapping[str, Any]) -> Decoding:
    settings = {**model.settings, **changes}
    for key, value in unfollowed(settings).items():
        if key == "num_beams":
            advice = "beam search is not supported; pass num_beams=1, or deploy with generate: {num_beams: 1}"
        elif key in changes:
            advice = f"this setting is not supported; {suggest(key, [*Decoding.model_fields, 'seed', 'on_token'])}"
        else:
            advice = f"this setting is not supported; pass {key}=None to go without it"
        origin = "" if key in changes else " in the model's generation config"
        raise ConfigError(f"{key}={str(value)[:40]}{origin}: {advice}")
    try:
        return Decoding.model_validate({key: settings.get(key) for key in Decoding.model_fields})
    except ValidationError as error:
        raise ConfigError(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg'].lower()}") from None


def padded_on_the_left(tokens: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row goes on from its last real token, on whichever side the tokenizer has padded it."""
    width = tokens.shape[1]
    order = (np.arange(width) - mask[:, ::-1].argmax(1)[:, None]) % width
    return np.take_along_axis(tokens, order, 1), np.take_along_axis(mask, order, 1)


def prompt_length(model: Generation, rules: Decoding, inputs: Arrays) -> int:
    """How many of the decoder's tokens come before the first new one."""
    tokens, opening = _opening(model, rules, inputs) if model.source else (inputs[model.tokens], [])
    return int(tokens.shape[1]) + len(opening)


def generate(
    step: Step,
    model: Generation,
    inputs: Arrays,
    rules: Decoding,
    seed: int | None = None,
    on_token: Callable[[np.ndarray], object] | None = None,
) -> np.ndarray:
    """The new tokens. `inputs` are the encoder's with any `decoder_input_ids`, or a prompt with its mask."""
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise ConfigError(f"seed={seed!r}: give a whole number of 0 or more")
    pending = {name: inputs[name] for name in model.source}
    if model.source:
        tokens, opening = _opening(model, rules, inputs)
        mask = np.ones_like(tokens)
    else:
        (tokens, mask), opening = padded_on_the_left(inputs[model.tokens], inputs[MASK]), []
    start = tokens.shape[1] + len(opening)
    if start >= model.max_length:
        raise ConfigError(
            f"the prompt has {start} tokens, which leaves no room within this engine's max_length of "
            f"{model.max_length}; shorten it, or deploy with a larger generate.max_length"
        )
    end, fed, padding = min(start + (rules.max_new_tokens or NEW_TOKENS), model.max_length), 0, mask.argmax(1)

    def logits() -> np.ndarray:
        nonlocal fed, pending, mask
        new = tokens[:, fed:]
        call = {model.tokens: np.where(new < model.vocabulary, new, 0)} | ({} if model.source else {MASK: mask})
        found = step(pending | call)
        fed, pending, mask = tokens.shape[1], {}, np.ones_like(new[:, :1])
        return found

    for allowed in opening:
        picked = logits()[:, allowed].argmax(1) if len(allowed) > 1 else np.zeros(len(tokens), int)
        tokens = np.column_stack([tokens, np.asarray(allowed)[picked]])
    ends, rng, done = rules.eos_token_id or [], np.random.default_rng(seed), np.zeros(len(tokens), bool)
    filler = next(token for token in (rules.pad_token_id, *ends, 0) if token is not None)
    while tokens.shape[1] < end and not done.all():
        scores = _scores(logits(), tokens, padding, rules, start, end)
        chosen = np.where(done, filler, _draw(scores, rules, rng) if rules.do_sample else scores.argmax(1))
        done |= np.isin(chosen, ends)
        if is_speech(model) and done.all() and tokens.shape[1] > start:  # transformers leaves out their last token
            break
        tokens = np.column_stack([tokens, chosen])
        if on_token:
            on_token(chosen)
    return tokens[:, start:]


def is_speech(model: Generation) -> bool:
    return "no_timestamps_token_id" in model.settings


def _opening(model: Generation, rules: Decoding, inputs: Arrays) -> tuple[np.ndarray, list[list[int]]]:
    """What the decoder starts from, and then for each further place of its prompt the tokens that it may choose."""
    known, first = model.settings, rules.decoder_start_token_id
    if first is None:
        raise ConfigError("decoder_start_token_id: the model's generation config has none, so give it")
    tokens = np.full((len(inputs[model.source[0]]), 1), first, np.int64)
    if PROMPT in inputs:
        lacks_start = not is_speech(model) and (inputs[PROMPT][:, 0] != first).all()
        return np.column_stack([tokens, inputs[PROMPT]]) if lacks_start else inputs[PROMPT], []
    languages, tasks = known.get("lang_to_id") or {}, known.get("task_to_id") or {}
    forced = [token for _, token in known.get("forced_decoder_ids") or () if not (rules.language or rules.task)]
    places = [[token] for token in forced if token is not None]
    if rules.language:
        codes = {name.strip("<|>"): token for name, token in languages.items()}
        places.append([_named("language", rules.language.strip("<|>"), codes)])
    elif languages and (not forced or forced[0] is None):
        places.insert(0, sorted(languages.values()))
    if rules.task or (rules.language and tasks):
        places.append([_named("task", rules.task or "transcribe", tasks)])
    if is_speech(model) and places[-1:] != [[known["no_timestamps_token_id"]]]:
        places.append([known["no_timestamps_token_id"]])
    return tokens, places


def _named(key: str, word: str, tokens: Mapping[str, int]) -> int:
    if word.lower() not in tokens:
        raise ConfigError(f"{key}={word}: the model has {listing(tokens, 8) or 'no choice of that'}")
    return tokens[word.lower()]


def _scores(
    scores: np.ndarray, tokens: np.ndarray, padding: np.ndarray, rules: Decoding, start: int, end: int
) -> np.ndarray:
    """The logits, changed in place by each rule in transformers' order."""
    length, ends = tokens.shape[1], rules.eos_token_id or []

    def known(ids: Any) -> np.ndarray:
        ids = np.asarray(ids, np.int64)
        within: np.ndarray = ids[ids < scores.shape[1]]
        return within

    for row, past, skipped in zip(scores, tokens, padding):
        if (penalty := rules.repetition_penalty or 1) != 1:
            seen = known(past[skipped:])
            row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        if 0 < (size := rules.no_repeat_ngram_size or 0) <= length:
            runs = np.lib.stride_tricks.sliding_window_view(past, size)
            row[known(runs[(runs[:, :-1] == past[length - size + 1 :]).all(1), -1])] = -np.inf
        for *head, last in rules.bad_words_ids or ():
            if (head or last not in ends) and len(head) < length and past[length - len(head) :].tolist() == head:
                row[known([last])] = -np.inf
    if length < ((rules.min_length or 0) if rules.min_new_tokens is None else start + rules.min_new_tokens):
        scores[:, known(ends)] = -np.inf
    first = [] if rules.forced_bos_token_id is None else [rules.forced_bos_token_id]
    for place, forced in ((1, first), (end - 1, rules.forced_eos_token_id)):
        if length == place and forced:
            scores[:] = -np.inf
            scores[:, known(forced)] = 0
    scores[:, known(rules.suppress_tokens or ())] = -np.inf
    if length == start + (start == 1 and bool(first)):
        scores[:, known(rules.begin_suppress_tokens or ())] = -np.inf
    return scores


def _draw(scores: np.ndarray, rules: Decoding, rng: np.random.Generator) -> np.ndarray:
    count, chosen = min((_TOP_K if rules.top_k is None else rules.top_k) or scores.shape[1], scores.shape[1]), []
    for row in scores:
        best = np.argpartition(-row, count - 1)[:count]
        best = best[np.argsort(-row[best], kind="stable")]
        weights = np.exp((row[best].astype(float) - row[best[0]]) / (rules.temperature or 1))
        totals = np.cumsum(weights / weights.sum())
        totals = totals[: np.searchsorted(totals, rules.top_p or 1) + 1]
        chosen.append(best[np.searchsorted(totals[:-1], rng.random() * totals[-1], "right")])
    return np.array(chosen, np.int64)
