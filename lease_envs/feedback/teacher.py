"""Scripted teachers: they prefer the segment with the higher return, and sometimes err."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.errors import LeaseError
from lease_envs.data.channels import Channels
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import Preferences, check_label_count

Teacher = Callable[[np.ndarray, np.ndarray], ArrayLike]
"""Maps one segment's observations [L, O] and actions [L, A] to its rewards [L], or to one score.
Discrete actions come as whole numbers [L]."""


def random_starts(
    data: Transitions,
    count: int,
    length: int,
    rng: np.random.Generator,
    chosen: np.ndarray | bool = True,
) -> np.ndarray:
    """Draw the first rows of segments, uniformly over all that fit in the `chosen` [E] episodes."""
    lengths = data.episode_lengths * chosen
    room = np.maximum(lengths - length + 1, 0)
    if room.sum() < 2:
        raise LeaseError(
            f"The episodes are too short for two segments of {length} steps: the longest has "
            f"{lengths.max()}. Lower --segment-length, or log longer episodes."
        )
    ends = np.cumsum(room)
    draws = rng.integers(ends[-1], size=count)
    episodes = np.searchsorted(ends, draws, side="right")
    return data.episode_starts[episodes] + draws - (ends - room)[episodes]


def segment_returns(data: Transitions, rows: np.ndarray, teacher: Teacher | None) -> np.ndarray:
    """Map rows [P, L] to returns [P], under `teacher` or else the source's own rewards."""
    if teacher is None:
        if data.rewards is None:
            raise LeaseError(
                "The dataset has no rewards, so no scripted teacher can label it. Pass --labels "
                "with your comparisons, or a teacher function."
            )
        return data.rewards[rows].sum(axis=1, dtype=np.float64)
    return np.array([clip_return(teacher, data.inputs(clip), data.channels) for clip in rows])


def clip_return(teacher: Teacher, steps: np.ndarray, channels: Channels) -> float:
    """Return the teacher's score for observations and actions side by side [L, O + A]."""
    observations, actions = np.split(steps.copy(), [-len(channels.actions)], axis=1)
    try:
        given = teacher(observations, actions.argmax(axis=1) if channels.discrete else actions)
        scores = np.asarray(given, float)
    except Exception as error:  # The user's function can raise anything.
        raise LeaseError(
            f"The teacher failed: {error!r}. It is called with a segment's observations [L, O] and "
            f"actions {'[L]' if channels.discrete else '[L, A]'}, and must return numbers."
        ) from error
    if scores.size not in (1, len(steps)) or not np.isfinite(scores).all():
        raise LeaseError(
            "The teacher must return finite numbers: one reward for each step of the segment "
            "that it is given, or one score for all of it."
        )
    return float(scores.sum())


def answer(
    data: Transitions, starts: np.ndarray, length: int, teacher: Teacher | None, wrong: np.ndarray
) -> np.ndarray:
    """Label the pairs that begin at `starts` [2, P], and reverse the answers that are `wrong`."""
    first, second = (segment_returns(data, s[:, None] + np.arange(length), teacher) for s in starts)
    labels = (np.sign(second - first) + 1) / 2
    return np.where(wrong, 1 - labels, labels)


def draw_mistakes(count: int, mistake_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Choose exactly this share of the answers to reverse, whatever the scale of the reward."""
    return rng.permutation(count) < round(mistake_rate * count)


def scripted_preferences(
    data: Transitions,
    count: int,
    length: int,
    rng: np.random.Generator,
    teacher: Teacher | None = None,
    mistake_rate: float = 0.0,
) -> Preferences:
    """Label random pairs by their returns. Equal returns are ties."""
    check_label_count(count, length)
    starts = random_starts(data, 2 * count, length, rng).reshape(2, count)
    labels = answer(data, starts, length, teacher, draw_mistakes(count, mistake_rate, rng))
    return Preferences.from_starts(starts[0], starts[1], length, labels).given_on(data)
