"""Accuracy settings that have no data to act on."""

from __future__ import annotations

from enginesmith.config.schema import Config


def unapplied(config: Config) -> list[str]:
    """Known from the config alone, since the data stage may not run, and its cache key does not hold these keys."""
    accuracy = config.accuracy
    given = {"accuracy.max_drop": "max_drop" in accuracy.model_fields_set, "accuracy.metric": accuracy.metric}
    keys = " and ".join(key for key, is_set in given.items() if is_set)
    if config.data.evaluation or not keys:
        return []
    return [f"{keys} could not be applied, because there is no data.evaluation; give one with labels"]
