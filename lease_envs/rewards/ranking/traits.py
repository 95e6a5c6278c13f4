"""Features of how an episode was performed, such as its pauses, its shaking and its length.

A trait has a value at each step, which is never negative. Its mean over an episode is compared with
that of the other episodes. A new trait is a function and a row of `TRAITS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from lease_envs.base.arrays import chunks, moments, ridge, squared_distances
from lease_envs.data.features import Features, value_features
from lease_envs.data.memory import Memory
from lease_envs.data.transitions import Transitions, spread

WINDOW = 4
"""Speed is measured over this many steps, so that a tremor does not count as motion."""
STILL = 0.1
"""A step is still if its speed is under this share of the mean."""
NEIGHBOURS = 5
LANDMARKS = 2048
MAX_PLACED = 50_000
LEAST_SPREAD = 0.1
"""The floor on the spread of a trait's logarithm. Episodes within 10% of each other are alike."""
USUAL = 0.75
"""A trait is ignored within this many standard deviations of the median episode."""


def _sizes(values: np.ndarray) -> np.ndarray:
    """Reduce [N, C] to [N], with each column divided by its mean size so that units do not
    matter."""
    usual = abs(values).mean(axis=0)
    return abs(values) @ (1 / np.where(usual > 0, usual, 1) / max(len(usual), 1))


def _of_others(distances: np.ndarray, own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the mean distance to the nearest neighbours in other episodes."""
    distances = np.where(own[:, None] == others, distances.max(), distances)
    count = min(NEIGHBOURS, distances.shape[1])
    return np.sqrt(np.partition(distances, count - 1)[:, :count]).mean(axis=1)


@dataclass(frozen=True)
class _Motion:
    data: Transitions

    def shifted(self, steps: int) -> np.ndarray:
        """Return the row `steps` after each row, clipped to its episode."""
        data = self.data
        episodes = data.episode_of_row
        rows = np.arange(len(data)) + steps
        return rows.clip(data.episode_starts[episodes], data.episode_ends[episodes] - 1)

    def changes(self, start: int, stop: int) -> np.ndarray:
        """Return how the measured channels change [N, P] between two offsets from each row."""
        channels = self.data.channels
        before, after = (self.data.readings[self.shifted(steps)] for steps in (start, stop))
        active = [not channels.readings[column].idle for column in channels.measured]
        return Memory(channels).changes(before, after)[:, active]

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.data.episode_lengths[self.data.episode_of_row]

    @cached_property
    def speeds(self) -> np.ndarray:
        return _sizes(self.changes(-WINDOW // 2, WINDOW // 2))

    @cached_property
    def inner(self) -> np.ndarray:
        """[N]: the steps with a neighbour on both sides."""
        return self.shifted(1) - self.shifted(-1) == 2

    @cached_property
    def places(self) -> np.ndarray:
        """[N, D]: the readings, standardised."""
        channels = self.data.channels
        active = [column for column, channel in enumerate(channels.readings) if not channel.idle]
        values = Features(channels, tuple(value_features(channels, active)))(self.data.readings)
        mean, std = moments(values)
        return (values - mean) / std


def _standing(motion: _Motion) -> np.ndarray:
    return motion.speeds < STILL * motion.speeds.mean()


def _pausing(motion: _Motion) -> np.ndarray:
    """Return at each still step the length of its pause, so one long pause outweighs many short
    ones."""
    still = _standing(motion)
    begins = np.diff(still, prepend=False) | (motion.shifted(-1) == np.arange(len(still)))
    runs = np.cumsum(begins)
    return still * np.bincount(runs)[runs]


def _shaking(motion: _Motion) -> np.ndarray:
    data = motion.data
    actions = data.actions[:, [not action.idle for action in data.channels.actions]]
    accelerations = actions[motion.shifted(1)] - 2 * actions + actions[motion.shifted(-1)]
    return _sizes(accelerations * motion.inner[:, None])


def _jolting(motion: _Motion) -> np.ndarray:
    """Return the squared acceleration of the readings, so that a few large jolts count."""
    accelerations = motion.changes(0, 1) - motion.changes(-1, 0)
    return _sizes(accelerations * motion.inner[:, None]) ** 2


def _speed(motion: _Motion) -> np.ndarray:
    return motion.speeds


def _length(motion: _Motion) -> np.ndarray:
    return motion.lengths


def _path(motion: _Motion) -> np.ndarray:
    return motion.speeds * motion.lengths


def _straying(motion: _Motion) -> np.ndarray:
    episodes = motion.data.episode_of_row
    marks = motion.data.spread_rows(LANDMARKS)
    rows = motion.data.spread_rows(MAX_PLACED)
    found = [
        _of_others(
            squared_distances(motion.places[rows[part]], motion.places[marks]),
            episodes[rows[part]],
            episodes[marks],
        )
        for part in chunks(len(rows), 2048)
    ]
    return np.interp(np.arange(len(episodes)), rows, np.concatenate(found))


def _ending(motion: _Motion) -> np.ndarray:
    """Return how unusual the final state is. Channels in which most episodes end alike weigh
    most."""
    finals = motion.places[motion.data.episode_ends - 1]
    finals = finals - np.median(finals, axis=0)
    finals = finals / np.maximum(np.median(abs(finals), axis=0), 0.05)
    episodes = np.arange(len(finals))
    marks = spread(len(finals), LANDMARKS)
    distances = _of_others(squared_distances(finals, finals[marks]), episodes, marks)
    return distances[motion.data.episode_of_row]


def _slipping(motion: _Motion) -> np.ndarray:
    """Return the residual of a linear model of the readings' change."""
    actions = motion.data.actions
    mean, std = moments(actions)
    causes = np.column_stack([motion.places, (actions - mean) / std, np.ones(len(actions), "f")])
    moves = motion.changes(0, 1)
    rows = motion.data.spread_rows(MAX_PLACED)
    residuals = moves - causes @ ridge(causes[rows].astype(float), moves[rows], 1e-6)
    return _sizes(residuals * motion.inner[:, None])


class Trait(NamedTuple):
    compute: Callable[[_Motion], np.ndarray]
    more: str
    """What is said of an episode that has more of it than usual."""
    less: str
    floor: float = 1e-3
    """Added to an episode's mean, since many have none."""
    either_way: bool = False
    """Whether too little is as suspect as too much."""


TRAITS = (
    Trait(_standing, "It stands still often", "It seldom stands still", floor=0.03),
    Trait(_pausing, "It stalls", "It never stalls", floor=0.5),
    Trait(_shaking, "Its actions shake", "Its actions are very steady"),
    Trait(_jolting, "Its readings jump", "Its readings are very smooth"),
    Trait(_speed, "It moves fast", "It moves slowly", either_way=True),
    Trait(_length, "It takes long", "It is short", either_way=True),
    Trait(_path, "It goes a long way round", "It goes a short way"),
    Trait(_straying, "It wanders where the others do not", "It keeps to the usual way"),
    Trait(_ending, "It ends unlike the others", "It ends as the others do"),
    Trait(_slipping, "Its readings do not follow its actions", "It follows its actions closely"),
)

SUSPECT = np.array([[True, trait.either_way] for trait in TRAITS]).ravel()
"""[2 x traits]: which excesses and deficits most people would count as faults."""


@dataclass(frozen=True)
class Traits:
    episode_of_row: np.ndarray
    shares: np.ndarray
    """[N, traits]: each step's value, divided by its episode's mean."""
    excesses: np.ndarray
    """[E, traits, 2]: how far an episode lies above the usual, and how far below."""

    @classmethod
    def of(cls, data: Transitions) -> Self:
        motion = _Motion(data)
        values = np.column_stack([trait.compute(motion) + trait.floor for trait in TRAITS])
        means = np.add.reduceat(values, data.episode_starts) / data.episode_lengths[:, None]
        levels = np.log(means) - np.median(np.log(means), axis=0)
        deviations = levels / np.maximum(1.48 * np.median(abs(levels), axis=0), LEAST_SPREAD)
        beyond = np.stack([deviations, -deviations], axis=2) - USUAL
        return cls(
            episode_of_row=data.episode_of_row,
            shares=(values / means[data.episode_of_row]).astype(np.float32),
            excesses=np.log1p(np.maximum(beyond, 0)).astype(np.float32),
        )

    def at(self, rows: np.ndarray) -> np.ndarray:
        """Return [n, 2 x traits], whose mean over an episode is its `excesses`.

        An excess is attributed to the steps that have the trait, and a deficit to all steps
        equally.
        """
        excesses = self.excesses[self.episode_of_row[rows]]
        excesses[:, :, 0] *= self.shares[rows]
        return excesses.reshape(len(rows), -1)
