"""How well a reward predicts labels, and how far to trust it without a true one."""

from collections.abc import Iterator
from typing import Any, NotRequired

import numpy as np
from typing_extensions import TypedDict

from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import TIE, Preferences
from lease_envs.learning.rewards.reward import Reward


def accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float | None:
    """The share of decided pairs predicted rightly. Ties are left out; None if all are."""
    decided = labels != TIE
    right = (probabilities > 0.5) == (labels > TIE)
    return float(right[decided].mean()) if decided.any() else None


def log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Cross-entropy in nats, ties as 0.5, with probabilities kept 1e-6 from certainty."""
    p = np.clip(probabilities, 1e-6, 1 - 1e-6)
    return float(-np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p)))


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% interval for a share of `count` trials."""
    z2 = 1.96**2 / count
    half = (z2 * share * (1 - share) + z2**2 / 4) ** 0.5
    return (share + z2 / 2 - half) / (1 + z2), (share + z2 / 2 + half) / (1 + z2)


def correlation(reward: Reward, data: Transitions, true_rewards: np.ndarray) -> float | None:
    """Pearson's, step by step. None if either reward is constant."""
    rows = data.spread_rows(50_000)
    learned, true = reward(data.observations[rows], data.actions[rows]), true_rewards[rows]
    return float(np.corrcoef(learned, true)[0, 1]) if np.ptp(learned) and np.ptp(true) else None


SUSPECT_BELOW = 0.25
"""A label is suspect if a reward fitted without it gives it less than this probability."""
LISTED = 10


class Score(TypedDict):
    """How well rewards that were fitted without a label predict it."""

    accuracy: float
    interval: list[float]
    decided: int
    log_loss: float
    better_than_chance: bool


class Suspect(TypedDict):
    index: int
    first_episode: int
    first_start: int
    second_episode: int
    second_start: int
    preferred: str
    probability: float
    length: NotRequired[int]
    second_length: NotRequired[int]
    file: NotRequired[str]
    line: NotRequired[int]
    """In `file`, from 1. Scripted labels have neither."""


class InputShare(TypedDict):
    input: str
    share: float


def folds(labels: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Masks of held-out labels. Decided labels are dealt evenly, so each fit has some."""
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order] == TIE, kind="stable")]
    decided = int((labels != TIE).sum())
    count = min(count, decided) if decided > 1 else 0
    for fold in range(count):
        yield np.isin(np.arange(len(labels)), order[fold::count])


def cross_validation_record(probabilities: np.ndarray, labels: np.ndarray) -> Score:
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
) -> list[Suspect]:
    """The labels that the others contradict most, worst first, as rows of a label file."""
    labels = preferences.labels
    support = np.where(labels == TIE, 1, np.where(labels > TIE, probabilities, 1 - probabilities))
    suspects = []
    for index in np.argsort(support, kind="stable")[: (support < SUSPECT_BELOW).sum()]:
        row: Any = {"index": int(index)}
        for side, rows in (("first", preferences.first), ("second", preferences.second)):
            row[f"{side}_episode"], row[f"{side}_start"] = data.locate(rows[index, 0])
        row["preferred"] = "second" if labels[index] > TIE else "first"
        row["length"], row["second_length"] = preferences.side_lengths[:, index].tolist()
        if place := preferences.place(index):
            row["file"], row["line"] = place
        suspects.append(row | {"probability": float(support[index])})
    return suspects


def main_inputs(reward: Reward, data: Transitions, rng: np.random.Generator) -> list[InputShare]:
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
