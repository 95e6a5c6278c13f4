"""Finding the labels that the other labels contradict, which may be mistakes."""

from typing import Any, NotRequired

import numpy as np
from typing_extensions import TypedDict

from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import RANKING, SUCCESS, TIE, Preferences

SUSPECT_BELOW = 0.25
"""A label is suspect if a reward fitted without it gives it less than this probability."""
GRADE_SUSPECT_BELOW = 0.4
"""A grade is suspect if its comparisons with other clips get less than this on average."""


class Suspect(TypedDict):
    """A pair whose answer the other labels contradict."""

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
    """The line in `file`, counted from 1. Scripted labels have neither."""


class SuspectGrade(TypedDict):
    """A rating, success flag or rank that the other labels contradict."""

    index: int
    episode: int | float | str
    start: int
    length: int
    kind: str
    """`rating`, `success` or `rank`."""
    given: float
    too: str
    """`high` or `low`: whether the clip seems to be graded too well or too badly."""
    probability: float
    file: NotRequired[str]
    line: NotRequired[int]


def _support(probabilities: np.ndarray, preferences: Preferences) -> np.ndarray:
    """Return the probability [2, Q] of each comparison's answer.

    It is NaN for ties, and for clips of different lengths, where the person may have judged by
    length.
    """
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
    """List the pairs that the other labels contradict, worst first.

    `probabilities` [2, Q] come from the fits without each comparison's first clip, and without its
    second.
    """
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
    """List the contradicted grades, among clips that are compared with at least three others."""
    if (grades := preferences.grades) is None:
        return []
    first, second, labels = preferences.comparisons()
    support = _support(probabilities, preferences)
    known = ~np.isnan(support)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(np.stack([first, second])[known], values[known], len(preferences))

    compared = total(known)
    overrated = total((1 - support) * np.stack([1 - 2 * labels, 2 * labels - 1]))
    means = np.where(
        preferences.graded & (compared >= 3), total(support) / np.maximum(compared, 1), 1
    )
    suspects = []
    for index in _worst_first(means, GRADE_SUSPECT_BELOW):
        row: Any = _where(preferences, index)
        scale = preferences.label_scales[index]
        grade = float(grades[index])
        row["episode"], row["start"] = data.place(preferences.first[index, 0])
        row["kind"] = "rank" if scale >= RANKING else "success" if scale == SUCCESS else "rating"
        row["length"] = int(preferences.lengths[index])
        row["given"] = -grade if scale >= RANKING else grade
        row["too"] = "high" if overrated[index] > 0 else "low"
        suspects.append(row | {"probability": float(means[index])})
    return suspects
