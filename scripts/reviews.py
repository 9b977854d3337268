"""Film reviews of 3 to about 80 words, put together from seeded parts. No text data set is needed for them."""

from __future__ import annotations

import random

_SUBJECTS = ["The film", "This sequel", "The script", "Her performance", "The last act", "The score", "His debut"]
_SUBJECTS += ["The whole cast", "The dialogue", "This remake", "The camera work", "The premise", "The editing"]
_PRAISE = ["is a delight", "never puts a foot wrong", "is funny and wise", "left me in tears", "crackles with energy"]
_PRAISE += ["earns every minute", "is better than it has any right to be", "has real charm", "stays with you for days"]
_BLAME = ["is a mess", "goes nowhere", "feels twice its length", "is dull beyond belief", "wastes a fine idea"]
_BLAME += ["has nothing to say", "is not half as clever as it thinks", "falls flat", "made me check my watch"]
_NEUTRAL = ["was shot in winter", "runs for two hours", "follows a novel", "is what you would expect", "is uneven"]
_ASIDES = ["", "", "", " from start to finish", " for the most part", " despite the budget", ", if you ask me"]
_JOINS = [". ", ". ", ", and ", ", but ", "; ", ", although "]


def sentences(count: int, seed: int = 0) -> list[str]:
    """All different. Each leans one way, and the longer ones hold praise and blame together."""
    rng, found = random.Random(seed), dict[str, None]()
    while len(found) < count:
        main, other = rng.sample([_PRAISE, _BLAME], 2)
        text = ""
        for _ in range(rng.choice([1, 1, 2, 2, 3, 4, 6, 9])):
            join, subject = rng.choice(_JOINS) if text else "", rng.choice(_SUBJECTS)
            verdict = rng.choice(rng.choices([main, other, _NEUTRAL], [6, 2, 2])[0])
            text += f"{join}{subject if join in ('', '. ') else subject.lower()} {verdict}{rng.choice(_ASIDES)}"
        found[f"{text}."] = None
    return list(found)
