"""How far to trust a reward when there is no true one to compare it with."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lease_envs.data.transitions import Transitions
from lease_envs.preferences.pairs import TIE, Preferences
from lease_envs.rewards.metrics import accuracy, log_loss, wilson_interval
from lease_envs.rewards.reward import Reward

SUSPECT_BELOW = 0.25
"""A label is suspect if a reward fitted without it gives it less than this probability."""
LISTED = 10


def folds(labels: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Masks of held-out labels. Decided labels are dealt evenly, so each fit has some."""
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order] == TIE, kind="stable")]
    decided = int((labels != TIE).sum())
    count = min(count, decided) if decided > 1 else 0
    for fold in range(count):
        yield np.isin(np.arange(len(labels)), order[fold::count])


def cross_validation_record(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """From each label's probability under a reward that was fitted without it."""
    share, decided = accuracy(probabilities, labels) or 0.0, int((labels != TIE).sum())
    low, high = wilson_interval(share, decided)
    return {
        "accuracy": share,
        "interval": [low, high],
        "decided": decided,
        "log_loss": log_loss(probabilities, labels),
        "better_than_chance": low > 0.5,
    }


def suspected_mistakes(
    probabilities: np.ndarray, preferences: Preferences, data: Transitions
) -> list[dict[str, Any]]:
    """The labels that the others contradict most, worst first, as rows of a label file."""
    labels = preferences.labels
    support = np.where(labels == TIE, 1, np.where(labels > TIE, probabilities, 1 - probabilities))
    suspects = []
    for index in np.argsort(support, kind="stable")[: min(LISTED, (support < SUSPECT_BELOW).sum())]:
        row: dict[str, Any] = {"index": int(index)}
        for side, rows in (("first", preferences.first), ("second", preferences.second)):
            row[f"{side}_episode"], row[f"{side}_start"] = data.locate(rows[index, 0])
        row["preferred"] = "second" if labels[index] > TIE else "first"
        suspects.append(row | {"probability": float(support[index])})
    return suspects


def main_inputs(
    reward: Reward, data: Transitions, rng: np.random.Generator
) -> list[dict[str, Any]]:
    """The inputs that move the reward most when shuffled, each with its share of all movement."""
    inputs, width = data.inputs(data.spread_rows(2000)), data.observations.shape[1]
    rewards, order, effects = reward.of(inputs), rng.permutation(len(inputs)), []
    for column in range(inputs.shape[1]):
        shuffled = inputs.copy()
        shuffled[:, column] = inputs[order, column]
        effects.append(float(np.mean((reward.of(shuffled) - rewards) ** 2)))
    return [
        {
            "input": f"observation[{i}]" if i < width else f"action[{i - width}]",
            "share": effects[i] / (sum(effects) or 1),
        }
        for i in np.argsort(effects)[::-1][:LISTED].tolist()
    ]
