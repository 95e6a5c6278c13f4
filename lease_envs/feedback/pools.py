"""The pool of clips to ask about: how long they are, and where they begin."""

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
"""After this many time constants, a step response is 95% complete."""
JUMP = 0.25
"""A set point change is a move of more than this many of its standard deviations in one step."""
ENDINGS = 6


def clip_length(data: Transitions) -> int:
    """Choose a clip length that fits most episodes, and shows what an action costs and earns.

    It covers the slowest loop's step response, and a whole cycle of each disturbance that has one,
    such as a day's tariff.
    """
    response = -(-TIME_CONSTANTS * loop_time(data) // 10) * 10
    disturbances = {*data.channels.exogenous} - {*data.channels.setpoints.values()}
    cycles = (_period(data.readings[:200_000, column]) for column in disturbances)
    wanted = np.clip(max(response, 0, *cycles), SEGMENT_LENGTH, MAX_SEGMENT_LENGTH)
    usual = int(np.median(data.episode_lengths[data.episode_of_row[data.spread_rows(10_000)]]))
    return int(min(wanted, usual if len(data.episode_lengths) > 1 else max(usual // 4, 1)))


def loop_time(data: Transitions) -> int:
    """Return the time constant of the slowest loop's error, in steps, or 0 without a loop."""
    return max(map(_time_constant, _gaps(data)), default=0)


def _period(values: np.ndarray) -> int:
    """Return the lag of a signal's first high autocorrelation after a negative one, or else 0."""
    centred = values - values.mean(dtype=float)
    lags = range(1, min(MAX_SEGMENT_LENGTH + 1, len(values) // 3))
    products = np.array([centred @ centred, *(centred[lag:] @ centred[:-lag] for lag in lags)])
    has_fallen = np.logical_or.accumulate(products < 0)
    peaks = has_fallen & (products > products[0] / 2) & (products >= np.roll(products, -1))
    return int(peaks.argmax())


def _gaps(data: Transitions) -> list[np.ndarray]:
    pairs = data.channels.loops
    readings = data.readings[:200_000]
    return [Features(data.channels, (Feature("gap", *pair),))(readings)[:, 0] for pair in pairs]


def _time_constant(gaps: np.ndarray) -> int:
    """Return the lag at which the set point error's autocorrelation has fallen to 1 / e."""
    centred = gaps - gaps.mean(dtype=float)
    lags = range(1, min(MAX_SEGMENT_LENGTH, len(gaps)))
    least = centred @ centred / np.e
    return next((lag for lag in lags if centred[lag:] @ centred[:-lag] <= least), len(lags))


@dataclass(frozen=True)
class Pool:
    starts: np.ndarray
    """The clips' first rows, in ascending order."""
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
        """Draw clips from the `chosen` [E] episodes. Up to half begin just before a set point
        change."""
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

    def overlapping(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Mark the pool's clips that share a step with any of these."""
        return ((self.starts[:, None] < starts + lengths) & (starts < self.ends[:, None])).any(1)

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
    """Choose a few terminating episodes, so that a rare kind of ending is among them.

    The first is the most typical, and each further one is the farthest from those before it.
    """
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
