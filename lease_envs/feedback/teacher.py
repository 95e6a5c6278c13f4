"""Scripted teachers: they prefer the segment with the higher return, and sometimes err."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import Preferences, check_label_count

Teacher = Callable[[np.ndarray, np.ndarray], ArrayLike]
"""One segment's observations [L, O] and actions [L, A] to its rewards [L], or to one score.
Discrete actions come as whole numbers [L]."""


def random_starts(
    data: Transitions, count: int, length: int, rng: np.random.Generator
) -> np.ndarray:
    """First rows of segments, uniform over all that lie within one episode."""
    room = np.maximum(data.episode_lengths - length + 1, 0)
    if room.sum() < 2:
        raise LeaseError(
            f"The episodes are too short for two segments of {length} steps: the longest has "
            f"{data.episode_lengths.max()}. Lower --segment-length, or log longer episodes."
        )
    ends = np.cumsum(room)
    draws = rng.integers(ends[-1], size=count)
    episodes = np.searchsorted(ends, draws, side="right")
    return data.episode_starts[episodes] + draws - (ends - room)[episodes]


def segment_returns(data: Transitions, rows: np.ndarray, teacher: Teacher | None) -> np.ndarray:
    """Rows [P, L] to returns [P], under `teacher` or else the source's own rewards."""
    if teacher is None:
        if data.rewards is None:
            raise LeaseError(
                "The dataset has no rewards, so no scripted teacher can label it. Pass --labels "
                "with your comparisons, or a teacher function."
            )
        return data.rewards[rows].sum(axis=1, dtype=np.float64)
    actions = data.actions[rows].argmax(axis=-1) if data.discrete else data.actions[rows]
    try:
        scores = [
            np.asarray(teacher(data.observations[r], a), float)
            for r, a in zip(rows, actions, strict=True)
        ]
    except Exception as error:  # The user's function can raise anything.
        raise LeaseError(
            f"The teacher failed: {error!r}. It is called with a segment's observations [L, O] and "
            f"actions {'[L]' if data.discrete else '[L, A]'}, and must return numbers."
        ) from error
    if any(s.size not in (1, rows.shape[1]) or not np.isfinite(s).all() for s in scores):
        raise LeaseError(
            "The teacher must return finite numbers: one reward for each step of the segment "
            "that it is given, or one score for all of it."
        )
    return np.array([score.sum() for score in scores])


def answer(
    data: Transitions, starts: np.ndarray, length: int, teacher: Teacher | None, wrong: np.ndarray
) -> np.ndarray:
    """Labels for the pairs that begin at `starts` [2, P], reversed where `wrong`."""
    first, second = (segment_returns(data, s[:, None] + np.arange(length), teacher) for s in starts)
    labels = (np.sign(second - first) + 1) / 2
    return np.where(wrong, 1 - labels, labels)


def draw_mistakes(count: int, mistake_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Which answers to reverse: that share exactly, whatever the scale of the reward."""
    return rng.permutation(count) < round(mistake_rate * count)


def scripted_preferences(
    data: Transitions,
    count: int,
    length: int,
    rng: np.random.Generator,
    teacher: Teacher | None = None,
    mistake_rate: float = 0.0,
) -> Preferences:
    """Random pairs, labelled by return. Equal returns are ties."""
    check_label_count(count, length)
    starts = random_starts(data, 2 * count, length, rng).reshape(2, count)
    labels = answer(data, starts, length, teacher, draw_mistakes(count, mistake_rate, rng))
    return Preferences.from_starts(starts[0], starts[1], length, labels).given_on(data)
