"""What a repository of sentence-transformers says in its own files. That library is not needed."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from enginesmith.config.steps import Embedding
from enginesmith.core.errors import EnginesmithError, brief

# By the library's name for each, and by the key of the switch that older releases wrote.
_POOLINGS = {"mean": "mean", "cls": "cls", "max": "max", "lasttoken": "last"}
_SWITCHES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "weightedmean_tokens": "weightedmean"}
_OLD_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


@dataclass
class Embedder:
    step: Embedding = field(default_factory=Embedding)
    beyond: list[str] = field(default_factory=list)
    """What it does that the step cannot."""
    longest: int | None = None
    prompt: str = ""
    lower_case: bool = False

    def prepared(self, text: str) -> str:
        return (self.prompt + text).lower() if self.lower_case else self.prompt + text


def read(name: str, location: dict[str, Any]) -> Embedder | None:
    """None for a model that is not one of that library's."""

    def settings(file: str) -> Any:
        where = {key: location[key] for key in ("revision", "subfolder") if key in location}
        try:
            path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **where)
            return json.loads(Path(path).read_bytes()) if path else {}
        except (OSError, ValueError) as error:
            raise EnginesmithError(f"cannot read {file} of hf:{name} ({brief(error, 120)})") from error

    if not (modules := settings("modules.json")):
        return None
    found, whole = Embedder(), settings("config_sentence_transformers.json")
    if whole.get("model_type", "SentenceTransformer") == "CrossEncoder":
        return None
    prompts = whole.get("prompts") or {}
    found.prompt = prompts.get(whole.get("default_prompt_name")) or ""
    if whole.get("truncate_dim"):
        found.beyond.append(f"truncate_dim: {whole['truncate_dim']}")
    expected = iter(("Transformer", "Pooling", "Normalize"))
    wanted, pools = next(expected), False
    for module in modules:
        package, _, kind = module["type"].rpartition(".")
        folder = f"{module['path']}/".lstrip("/")
        if kind != wanted or package.partition(".")[0] != "sentence_transformers":
            found.beyond.append(f"the module {module['path'] or module['name']} ({module['type']})")
            continue
        wanted = next(expected, "")
        if kind == "Transformer":
            own: Any = next(filter(None, (settings(f"{folder}sentence_{old}_config.json") for old in _OLD_NAMES)), {})
            found.longest, found.lower_case = own.get("max_seq_length"), bool(own.get("do_lower_case"))
            found.beyond += [f"{key}: {own[key]}" for key in ("model_args", "config_args") if own.get(key)]
            if own.get("transformer_task", "feature-extraction") != "feature-extraction":
                found.beyond.append(f"transformer_task: {own['transformer_task']}")
        elif kind == "Pooling":
            own, pools = settings(f"{folder}config.json"), True
            if not own:
                raise EnginesmithError(f"hf:{name} lacks {folder}config.json, which says how it pools")
            if (mode := " and ".join(_modes(own))) in _POOLINGS:
                found.step = Embedding.model_validate({"pooling": _POOLINGS[mode]})
            else:
                found.beyond.append(f"pooling by {mode}")
            if not own.get("include_prompt", True) and any(prompts.values()):
                found.beyond.append("pooling that leaves out the prompt")
        else:
            found.step.normalize = True
    if not pools and not found.beyond:
        found.beyond.append("no Pooling module")
    return found


def _modes(pooling: dict[str, Any]) -> list[str]:
    if given := pooling.get("pooling_mode"):
        return [given] if isinstance(given, str) else list(given)
    switched = (
        key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_") and pooling[key]
    )
    return [_SWITCHES.get(key, key) for key in switched] or ["mean"]
