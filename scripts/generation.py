"""Compare a generating engine with transformers: its tokens, or its speed beside optimum-intel's too.

    python scripts/generation.py tokens build/distilgpt2 [PHOTOGRAPH|WAV ...]
    python scripts/generation.py speed build/distilgpt2 [--optimum PYTHONPATH]

optimum-intel needs an older transformers, so every contestant runs in a process of its own. They take turns.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
import wave
from pathlib import Path
from typing import Any

import numpy as np

TEXTS = [
    "translate English to German: The house is wonderful, and the best thing about it is",
    "summarize: The committee met on Tuesday, and after a long debate it decided to put the vote off until",
    "Once upon a time",
]
PROMPT = [464, 3139, 286, 4881, 318, 257, 1748, 326]
NEW_TOKENS, ROUNDS = 64, 7


def model_name(folder: Path) -> str:
    return json.loads((folder / "bundle/bundle.json").read_text())["config"]["model"]["source"].removeprefix("hf:")


def inputs_of(name: str, files: list[Path]) -> dict[str, np.ndarray]:
    """A WAV file is 16 kHz, mono and 16 bits."""
    import transformers
    from PIL import Image

    if not files:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        side = "right" if transformers.AutoConfig.from_pretrained(name).is_encoder_decoder else "left"
        return dict(tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="np"))
    if files[0].suffix != ".wav":
        photographs = [Image.open(file).convert("RGB") for file in files]
        return {
            "pixel_values": transformers.AutoImageProcessor.from_pretrained(name)(photographs, return_tensors="pt")[
                "pixel_values"
            ].numpy()
        }
    sounds = []
    for file in files:
        with wave.open(str(file)) as sound:
            sounds.append(np.frombuffer(sound.readframes(-1), np.int16) / 32768)
    return dict(
        transformers.AutoFeatureExtractor.from_pretrained(name)(sounds, sampling_rate=16000, return_tensors="np")
    )


def tokens(folder: Path, files: list[Path]) -> bool:
    """The first input alone, and as many as the engine takes in one batch."""
    import enginesmith
    import torch
    import transformers

    report, name, same = json.loads((folder / "report.json").read_text()), model_name(folder), True
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model, inputs = kind.from_pretrained(name, dtype=torch.float32), inputs_of(name, files)
    batches = [{key: x[:rows] for key, x in inputs.items()} for rows in (1, report["dims"]["batch"]["max"])]
    wanted = [model.generate(**{k: torch.tensor(x) for k, x in one.items()}, max_new_tokens=24) for one in batches]
    for target in (target["name"] for target in report["targets"] if target["status"] == "verified"):
        with enginesmith.load(folder, target) as engine:
            for batch, theirs in zip(batches, wanted):
                ours = engine.generate(batch, max_new_tokens=24)
                speech = "input_features" in batch  # there transformers leaves out the prompt itself
                start = 0 if speech else 1 if model.config.is_encoder_decoder else batch["input_ids"].shape[1]
                same &= (equal := np.array_equal(ours, theirs[:, start:]))
                print(f"{target}, {list(ours.shape)}: {'equal' if equal else 'DIFFERENT'}, {ours[-1, :8].tolist()}")
    return same


def contestant(who: str, folder: Path) -> None:
    """For each count on stdin, print the moment of the start and of each token."""
    marks: list[float] = []
    if who in ("transformers", "optimum-intel"):
        import torch

        if who == "transformers":
            from transformers import AutoModelForCausalLM

            model = AutoModelForCausalLM.from_pretrained(model_name(folder), dtype=torch.float32)
        else:
            from optimum.intel import OVModelForCausalLM

            exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
            model = OVModelForCausalLM.from_pretrained(model_name(folder), load_in_8bit=False, ov_config=exact)

        def mark(*_: Any, **__: Any) -> Any:
            marks.append(time.perf_counter())
            return torch.zeros(1, dtype=torch.bool)

        def run(count: int) -> None:
            ids = torch.tensor([PROMPT])
            lengths = {"max_new_tokens": count, "min_new_tokens": count}
            model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, stopping_criteria=[mark])
    else:
        import enginesmith

        engine = enginesmith.load(folder, who)

        def run(count: int) -> None:
            note = lambda _: marks.append(time.perf_counter())  # noqa: E731
            engine.generate({"input_ids": [PROMPT]}, count, min_new_tokens=count, on_token=note)

    for line in sys.stdin:
        marks[:] = [time.perf_counter()]
        run(int(line))
        print("marks", json.dumps(marks), flush=True)


def speed(folder: Path, optimum: str | None) -> None:
    report = json.loads((folder / "report.json").read_text())
    engines = [target["name"] for target in report["targets"] if target["status"] == "verified"]
    field: dict[str, Any] = {}
    for who in [*engines, "transformers", *["optimum-intel"] * bool(optimum)]:
        env = os.environ | ({"PYTHONPATH": str(optimum)} if who == "optimum-intel" else {})
        command = [sys.executable, __file__, "contestant", str(folder), "--who", who]
        field[who] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)

    def turn(who: str, count: int) -> np.ndarray:
        time.sleep(0.3)  # the last contestant's threads spin for a moment
        print(count, file=field[who].stdin, flush=True)
        line = next(line for line in field[who].stdout if line.startswith("marks"))
        return np.diff(json.loads(line.removeprefix("marks"))) * 1e3

    for who in field:
        turn(who, NEW_TOKENS)
    rates, rng = {who: list[float]() for who in field}, np.random.default_rng(0)
    for who in (who for _ in range(ROUNDS) for who in rng.permutation(list(field))):
        rates[who].append(NEW_TOKENS * 1e3 / turn(who, NEW_TOKENS).sum())
    for who, own in rates.items():
        gain = np.median(np.divide(own, rates["transformers"]))
        print(f"{who}: {np.median(own):.1f} tokens/s ({min(own):.1f} to {max(own):.1f}), {gain:.2f}x transformers")
    for who in engines:
        times = np.array([turn(who, 256 - len(PROMPT)) for _ in range(4)])
        for which, runs in (("its first long text", times[:1]), ("later ones", times[1:])):
            early, late = (np.median(runs[:, at - len(PROMPT) - 1 :][:, :5]) for at in (10, 249))
            print(f"{who}, {which}: {early:.1f} ms at position 10, {late:.1f} ms at 250, {late / early:.2f} times")
    for process in field.values():
        process.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("tokens", "speed", "contestant"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--optimum", help="a folder that holds optimum-intel and its transformers")
    parser.add_argument("--who", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job == "tokens":
        sys.exit(not tokens(given.folder, given.files))
    speed(given.folder, given.optimum) if given.job == "speed" else contestant(given.who, given.folder)
