"""The clips that are worth a person's time: how long they are, and where they begin."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.features import Feature, Features
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.preferences import SEGMENT_LENGTH
from lease_envs.feedback.teacher import random_starts

POOL_SIZE = 1000
MAX_SEGMENT_LENGTH = 400
TIME_CONSTANTS = 3
"""After this many, a step response has come 95% of its way."""
JUMP = 0.25
"""A set point steps if it moves by this many of its deviations at once."""
ENDINGS = 6


def clip_length(data: Transitions) -> int:
    """Long enough for the slowest loop's step response, and short enough for most episodes."""
    slowest = max(map(_time_constant, _gaps(data)), default=0)
    wanted = np.clip(-(-TIME_CONSTANTS * slowest // 10) * 10, SEGMENT_LENGTH, MAX_SEGMENT_LENGTH)
    usual = int(np.median(data.episode_lengths[data.episode_of_row[data.spread_rows(10_000)]]))
    return int(min(wanted, usual if len(data.episode_lengths) > 1 else max(usual // 4, 1)))


def _gaps(data: Transitions) -> list[np.ndarray]:
    pairs = data.channels.setpoints.items()
    readings = data.readings[:200_000]
    return [Features(data.channels, (Feature("gap", *pair),))(readings)[:, 0] for pair in pairs]


def _time_constant(gaps: np.ndarray) -> int:
    """The lag at which their autocorrelation has fallen to 1 / e."""
    centred = gaps - gaps.mean(dtype=float)
    lags = range(1, min(MAX_SEGMENT_LENGTH, len(gaps)))
    least = centred @ centred / np.e
    return next((lag for lag in lags if centred[lag:] @ centred[:-lag] <= least), len(lags))


@dataclass(frozen=True)
class Pool:
    starts: np.ndarray
    """First rows, ascending."""
    lengths: np.ndarray
    whole: bool = False
    """Whether the clips are whole episodes."""

    @classmethod
    def of_clips(
        cls,
        data: Transitions,
        length: int,
        rng: np.random.Generator,
        chosen: np.ndarray | bool = True,
    ) -> Self:
        """Up to half begin just before a set point steps. `chosen` [E] says from which episodes."""
        starts = random_starts(data, POOL_SIZE, length, rng, chosen)
        if len(stepping := _before_steps(data, length, chosen)):
            stepping = rng.permutation(stepping)[: POOL_SIZE // 2]
            starts[: len(stepping)] = stepping
        starts = np.unique(starts)
        return cls(starts, np.full(len(starts), length))

    @classmethod
    def of_episodes(
        cls, data: Transitions, rng: np.random.Generator, chosen: np.ndarray | bool = True
    ) -> Self:
        episodes = np.flatnonzero(data.episode_lengths * chosen)
        if len(episodes) < 2:
            raise LeaseError(
                "One episode cannot be rated against others. Rate clips with --mode ratings, or "
                "cut it with --episode-length."
            )
        episodes = np.sort(rng.permutation(episodes)[:POOL_SIZE])
        return cls(data.episode_starts[episodes], data.episode_lengths[episodes], whole=True)

    @property
    def ends(self) -> np.ndarray:
        return self.starts + self.lengths

    def length_at(self, start: int) -> int:
        return int(self.lengths[np.searchsorted(self.starts, start)])


def _before_steps(data: Transitions, length: int, chosen: np.ndarray | bool) -> np.ndarray:
    setpoints = data.readings[:, [*data.channels.setpoints.values()]]
    steps = np.flatnonzero((abs(np.diff(setpoints, axis=0)) > JUMP * setpoints.std(0)).any(axis=1))
    episodes = data.episode_of_row[steps + 1]
    starts = steps - length // 10
    ends = (data.episode_ends * chosen)[episodes]
    return starts[(starts >= data.episode_starts[episodes]) & (starts + length <= ends)]


def unlike_endings(data: Transitions, chosen: np.ndarray | bool = True) -> list[int]:
    """A few episodes that terminate: the most usual, and then each as unlike those before as can
    be, so that a rare kind of end is among them."""
    episodes = np.flatnonzero(data.terminations[data.episode_ends - 1] & chosen)
    if not len(episodes):
        return []
    mean, std = data.observation_moments
    finals = (data.next_observations[data.episode_ends[episodes] - 1] - mean) / std
    picked = [np.linalg.norm(finals - np.median(finals, axis=0), axis=1).argmin()]
    while len(picked) < min(ENDINGS, len(episodes)):
        distances = np.linalg.norm(finals[:, None] - finals[picked], axis=2).min(axis=1)
        distances[picked] = -1
        picked.append(distances.argmax())
    return episodes[picked].tolist()
