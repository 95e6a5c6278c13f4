"""How well a reward predicts labels, and how far to trust it without a true one."""

from typing import Any, NotRequired

import numpy as np
from typing_extensions import TypedDict

from lease_envs.data.features import Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import RANKING, SUCCESS, TIE, Preferences
from lease_envs.learning.rewards.folds import FOLD_DEPENDENCE, independent_count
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


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval for a share of `count` trials."""
    z2 = 1.96**2 / count
    half = (z2 * share * (1 - share) + z2**2 / 4) ** 0.5
    return (share + z2 / 2 - half) / (1 + z2), (share + z2 / 2 + half) / (1 + z2)


def correlation(reward: Reward, data: Transitions, true_rewards: np.ndarray) -> float | None:
    """Pearson's, step by step. None if either reward is constant."""
    rows = data.spread_rows(50_000)
    learned = reward(data.observations[rows], data.actions[rows])
    true = true_rewards[rows]
    return float(np.corrcoef(learned, true)[0, 1]) if np.ptp(learned) and np.ptp(true) else None


SUSPECT_BELOW = 0.25
"""A label is suspect if a reward fitted without it gives it less than this probability."""
GRADE_SUSPECT_BELOW = 0.4
"""A grade is suspect if its comparisons with the others get less than this on average."""
LISTED = 10


class Score(TypedDict):
    """How well rewards that were fitted without a label predict it."""

    accuracy: float
    interval: list[float]
    decided: int
    """The decided comparisons, stated or implied, that share no episode with their training."""
    independent: NotRequired[float]
    """How many independent ones those are worth. The interval is for this number."""
    log_loss: float
    """Of the answers as given, so with the rate of mistakes."""
    better_than_chance: bool


class Suspect(TypedDict):
    index: int
    first_episode: int | float | str
    first_start: int
    second_episode: int | float | str
    second_start: int
    preferred: str
    probability: float
    length: NotRequired[int]
    second_length: NotRequired[int]
    file: NotRequired[str]
    line: NotRequired[int]
    """In `file`, from 1. Scripted labels have neither."""


class SuspectGrade(TypedDict):
    """A rating, success flag or rank that the other labels contradict."""

    index: int
    episode: int | float | str
    start: int
    length: int
    kind: str
    """rating, success or rank."""
    given: float
    too: str
    """high or low: whether the clip seems to be graded too well or too badly."""
    probability: float
    file: NotRequired[str]
    line: NotRequired[int]


class InputShare(TypedDict):
    input: str
    column: NotRequired[int]
    """Among the reward's features."""
    share: float


def with_mistakes(probabilities: np.ndarray, mistake_rate: float) -> np.ndarray:
    """From the probability that the second clip is better, that of a person saying so."""
    return mistake_rate + (1 - 2 * mistake_rate) * probabilities


def cross_validation_record(
    answers: np.ndarray, labels: np.ndarray, ends: np.ndarray, apart: np.ndarray
) -> Score:
    """From the probability [Q] of each answer under a reward fitted without it, or NaN.

    `ends` [2, Q] are the clips' units, and `apart` says where that fit saw neither of them.
    """
    known = ~np.isnan(answers)
    tested = known & apart & (labels != TIE)
    share = accuracy(*(x[tested if tested.any() else known] for x in (answers, labels))) or 0.0
    count = 0.0
    (low, high) = (0.0, 1.0)
    if tested.any():
        count = (
            independent_count(ends[:, tested], labels[tested], answers[tested]) / FOLD_DEPENDENCE
        )
        low, high = wilson_interval(share, count)
    return {
        "accuracy": share,
        "interval": [low, high],
        "decided": int(tested.sum()),
        "independent": count,
        "log_loss": log_loss(answers[known], labels[known]),
        "better_than_chance": low > 0.5,
    }


def _support(probabilities: np.ndarray, preferences: Preferences) -> np.ndarray:
    """[2, Q]: the probability of each comparison's answer. It is NaN for ties, and for clips of
    unlike length, where the person may have judged by length as the reward does not."""
    first, second, labels = preferences.comparisons()
    lengths = preferences.side_lengths
    alike = abs(np.log(lengths[0, first] / lengths[1, second])) < 0.25
    support = np.where(labels > TIE, probabilities, 1 - probabilities)
    return np.where(alike & (labels != TIE), support, np.nan)


def _worst_first(support: np.ndarray, below: float) -> list[int]:
    return np.argsort(support, kind="stable")[: (support < below).sum()].tolist()


def _where(preferences: Preferences, index: int) -> dict[str, str | int]:
    place = preferences.place(index)
    return {"index": index, **({"file": place[0], "line": place[1]} if place else {})}


def suspected_mistakes(
    probabilities: np.ndarray, preferences: Preferences, data: Transitions
) -> list[Suspect]:
    """All pairs that the other labels contradict, worst first. `probabilities` [2, Q] are from the
    fits without each comparison's first clip, and without its second."""
    pairs = np.flatnonzero(~preferences.graded)
    support = np.fmax(*_support(probabilities, preferences))[: len(pairs)]
    suspects = []
    for position in _worst_first(support, SUSPECT_BELOW):
        row: Any = _where(preferences, index := int(pairs[position]))
        for side, rows in (("first", preferences.first), ("second", preferences.second)):
            row[f"{side}_episode"], row[f"{side}_start"] = data.place(rows[index, 0])
        row["preferred"] = "second" if preferences.labels[index] > TIE else "first"
        row["length"], row["second_length"] = preferences.side_lengths[:, index].tolist()
        suspects.append(row | {"probability": float(support[position])})
    return suspects


def suspected_grades(
    probabilities: np.ndarray, preferences: Preferences, data: Transitions
) -> list[SuspectGrade]:
    """As `suspected_mistakes`, for clips that are compared with at least three others."""
    if (grades := preferences.grades) is None:
        return []
    first, second, labels = preferences.comparisons()
    support = _support(probabilities, preferences)
    known = ~np.isnan(support)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(np.stack([first, second])[known], values[known], len(preferences))

    rivals = total(known)
    flattered = total((1 - support) * np.stack([1 - 2 * labels, 2 * labels - 1]))
    means = np.where(preferences.graded & (rivals >= 3), total(support) / np.maximum(rivals, 1), 1)
    suspects = []
    for index in _worst_first(means, GRADE_SUSPECT_BELOW):
        row: Any = _where(preferences, index)
        scale = preferences.label_scales[index]
        grade = float(grades[index])
        row["episode"], row["start"] = data.place(preferences.first[index, 0])
        row["kind"] = "rank" if scale >= RANKING else "success" if scale == SUCCESS else "rating"
        row["length"] = int(preferences.lengths[index])
        row["given"] = -grade if scale >= RANKING else grade
        row["too"] = "high" if flattered[index] > 0 else "low"
        suspects.append(row | {"probability": float(means[index])})
    return suspects


def feature_shares(reward: Reward, data: Transitions, rng: np.random.Generator) -> np.ndarray:
    """How much each of the model's inputs moves the reward when shuffled, as a share of all."""
    inputs = reward.seen(data.inputs(data.spread_rows(2000)))
    rewards = reward.model.mean(inputs)
    order = rng.permutation(len(inputs))
    effects = np.zeros(inputs.shape[1])
    for column in range(inputs.shape[1]):
        shuffled = inputs.copy()
        shuffled[:, column] = inputs[order, column]
        effects[column] = np.mean((reward.model.mean(shuffled) - rewards) ** 2)
    return effects / (effects.sum() or 1)


def main_inputs(reward: Reward, data: Transitions, rng: np.random.Generator) -> list[InputShare]:
    shares = feature_shares(reward, data, rng)
    names = (reward.features or Features.plain(data.channels)).names
    ranked = np.argsort(shares)[::-1][:LISTED].tolist()
    return [{"input": names[i], "column": i, "share": float(shares[i])} for i in ranked]
