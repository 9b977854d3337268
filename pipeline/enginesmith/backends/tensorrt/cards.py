"""Which cards compute in which precision. A builder may take a type that the card lacks, and compute in another."""

from __future__ import annotations

from enginesmith.core.targets import Setup

# Compute capabilities. For TensorRT-RTX they were found by building for one card at a time.
_LEAST = {"bf16": 80, "fp8": 89, "int4": 80}
_RTX_LEAST = _LEAST | {"int8": 80}
_RTX_ONLY = {"fp8": ["SM89", "SM120"]}
_EXAMPLES = {80: "an A100, an RTX 30 or a Jetson Orin", 89: "an L4, an RTX 40 or an H100"}


def lacks(setup: Setup, card: str) -> str | None:
    """Why a card, named like SM86, cannot compute in the target's precision."""
    rtx, name = setup.backend == "tensorrt-rtx", setup.precision.upper()
    if rtx and card not in (only := _RTX_ONLY.get(setup.precision, [card])):
        return f"TensorRT-RTX has {name} on {' and '.join(only)} alone, and not on {card}; use precision: fp16"
    if int(card[2:]) < (least := (_RTX_LEAST if rtx else _LEAST).get(setup.precision, 0)):
        return f"{name} needs SM{least} or later, such as {_EXAMPLES[least]}, and not {card}; use precision: fp16"
    return None


def objection(setup: Setup) -> str | None:
    """The options promise a card that lacks the precision."""
    cards = [card for card in getattr(setup.options, "compute_capabilities", ()) if card != "CURRENT"]
    if reason := next(filter(None, (lacks(setup, card) for card in cards)), None):
        return f"compute_capabilities: {reason}"
    if setup.options.hardware_compatibility == "ampere_plus" and (reason := lacks(setup, "SM80")):
        return f"hardware_compatibility: {reason}"
    return None


def covered(setup: Setup) -> list[str]:
    """The cards to build a TensorRT-RTX plan for. Its own default would claim cards that lack the precision."""
    given = getattr(setup.options, "compute_capabilities", None)
    return [] if given is None else given or _RTX_ONLY.get(setup.precision, [])
