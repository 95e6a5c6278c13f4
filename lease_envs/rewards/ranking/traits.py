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

NO_CHANNEL = -1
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


def _relative(values: np.ndarray) -> np.ndarray:
    """Divide the sizes in each column of [N, C] by their mean, so that units do not matter."""
    usual = abs(values).mean(axis=0)
    return abs(values) / np.where(usual > 0, usual, 1)


def _sizes(values: np.ndarray) -> np.ndarray:
    """Reduce [N, C] to [N], the mean relative size."""
    return _relative(values).sum(axis=1) / max(values.shape[1], 1)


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
        active = [column in self.moving for column in channels.measured]
        return Memory(channels).changes(before, after)[:, active]

    @cached_property
    def moving(self) -> list[int]:
        """The columns of the measured channels that are not idle."""
        channels = self.data.channels
        return [column for column in channels.measured if not channels.readings[column].idle]

    @cached_property
    def acting(self) -> list[int]:
        """The columns, among the actions, of those that are not idle."""
        return [column for column, a in enumerate(self.data.channels.actions) if not a.idle]

    @cached_property
    def velocities(self) -> np.ndarray:
        return self.changes(-WINDOW // 2, WINDOW // 2)

    @cached_property
    def shakes(self) -> np.ndarray:
        """[N, acting]: the actions' accelerations."""
        actions = self.data.actions[:, self.acting]
        accelerations = actions[self.shifted(1)] - 2 * actions + actions[self.shifted(-1)]
        return accelerations * self.inner[:, None]

    @cached_property
    def jolts(self) -> np.ndarray:
        """[N, moving]: the readings' accelerations."""
        return (self.changes(0, 1) - self.changes(-1, 0)) * self.inner[:, None]

    @cached_property
    def slips(self) -> np.ndarray:
        """[N, moving]: the residuals of a linear model of the readings' change."""
        actions = self.data.actions
        mean, std = moments(actions)
        causes = np.column_stack([self.places, (actions - mean) / std, np.ones(len(actions), "f")])
        moves = self.changes(0, 1)
        rows = self.data.spread_rows(MAX_PLACED)
        residuals = moves - causes @ ridge(causes[rows].astype(float), moves[rows], 1e-6)
        return residuals * self.inner[:, None]

    def means(self, values: np.ndarray) -> np.ndarray:
        """Average [N, C] over each episode's steps, to [E, C]."""
        data = self.data
        return np.add.reduceat(values, data.episode_starts) / data.episode_lengths[:, None]

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.data.episode_lengths[self.data.episode_of_row]

    @cached_property
    def speeds(self) -> np.ndarray:
        return _sizes(self.velocities)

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
    return _sizes(motion.shakes)


def _jolting(motion: _Motion) -> np.ndarray:
    """Return the squared acceleration of the readings, so that a few large jolts count."""
    return _sizes(motion.jolts) ** 2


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
    return _sizes(motion.slips)


def _most_unusual(values: np.ndarray, columns: list[int]) -> np.ndarray:
    """Return for each episode the column whose value [E, C] is farthest from the median one's."""
    if not columns:
        return np.full(len(values), NO_CHANNEL)
    return np.array(columns)[abs(values - np.median(values, axis=0)).argmax(axis=1)]


def _by_speed(motion: _Motion) -> np.ndarray:
    return _most_unusual(motion.means(_relative(motion.velocities)), motion.moving)


def _by_shaking(motion: _Motion) -> np.ndarray:
    columns = [len(motion.data.channels.readings) + column for column in motion.acting]
    return _most_unusual(motion.means(_relative(motion.shakes)), columns)


def _by_jolting(motion: _Motion) -> np.ndarray:
    return _most_unusual(motion.means(_relative(motion.jolts) ** 2), motion.moving)


def _by_slipping(motion: _Motion) -> np.ndarray:
    return _most_unusual(motion.means(_relative(motion.slips)), motion.moving)


def _by_straying(motion: _Motion) -> np.ndarray:
    readings = motion.data.readings[:, motion.moving]
    mean, std = moments(readings)
    return _most_unusual(motion.means(((readings - mean) / std) ** 2), motion.moving)


def _by_ending(motion: _Motion) -> np.ndarray:
    readings = motion.data.readings[:, motion.moving]
    finals = readings[motion.data.episode_ends - 1]
    usual = np.median(abs(finals - np.median(finals, axis=0)), axis=0)
    return _most_unusual(finals / np.maximum(usual, 0.05 * moments(readings)[1]), motion.moving)


class Trait(NamedTuple):
    compute: Callable[[_Motion], np.ndarray]
    more: str
    """What is said of an episode that has more of it than usual."""
    less: str
    blame: Callable[[_Motion], np.ndarray] | None = None
    """Gives each episode the column in which the trait shows most. None if all show it alike."""
    floor: float = 1e-3
    """Added to an episode's mean, since many have none."""
    either_way: bool = False
    """Whether too little is as suspect as too much."""


TRAITS = (
    Trait(_standing, "It stands still often", "It seldom stands still", floor=0.03),
    Trait(_pausing, "It stalls", "It never stalls", floor=0.5),
    Trait(_shaking, "Its actions shake", "Its actions are very steady", _by_shaking),
    Trait(_jolting, "Its readings jump", "Its readings are very smooth", _by_jolting),
    Trait(_speed, "It moves fast", "It moves slowly", _by_speed, either_way=True),
    Trait(_length, "It takes long", "It is short", either_way=True),
    Trait(_path, "It goes a long way round", "It goes a short way", _by_speed),
    Trait(
        _straying, "It wanders where the others do not", "It keeps to the usual way", _by_straying
    ),
    Trait(_ending, "It ends unlike the others", "It ends as the others do", _by_ending),
    Trait(
        _slipping,
        "Its readings do not follow its actions",
        "It follows its actions closely",
        _by_slipping,
    ),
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
    blamed: np.ndarray
    """[E, traits]: the column of the inputs in which each trait shows most, or `NO_CHANNEL`."""

    @classmethod
    def of(cls, data: Transitions) -> Self:
        motion = _Motion(data)
        values = np.column_stack([trait.compute(motion) + trait.floor for trait in TRAITS])
        means = motion.means(values)
        nowhere = np.full(len(means), NO_CHANNEL)
        levels = np.log(means) - np.median(np.log(means), axis=0)
        deviations = levels / np.maximum(1.48 * np.median(abs(levels), axis=0), LEAST_SPREAD)
        beyond = np.stack([deviations, -deviations], axis=2) - USUAL
        return cls(
            episode_of_row=data.episode_of_row,
            shares=(values / means[data.episode_of_row]).astype(np.float32),
            excesses=np.log1p(np.maximum(beyond, 0)).astype(np.float32),
            blamed=np.column_stack([t.blame(motion) if t.blame else nowhere for t in TRAITS]),
        )

    def at(self, rows: np.ndarray) -> np.ndarray:
        """Return [n, 2 x traits], whose mean over an episode is its `excesses`.

        An excess is attributed to the steps that have the trait, and a deficit to all steps
        equally.
        """
        excesses = self.excesses[self.episode_of_row[rows]]
        excesses[:, :, 0] *= self.shares[rows]
        return excesses.reshape(len(rows), -1)
