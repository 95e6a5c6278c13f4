"""Logged steps in memory, and the limits on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.arrays import moments
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.base.options import check_choice
from lease_envs.data.channels import Channels
from lease_envs.data.features import Features
from lease_envs.data.memory import Memory

MAX_STEPS = 20_000_000
MAX_OBSERVATION_SIZE = 512
MAX_ACTION_SIZE = 128
MAX_VALUES = 2_500_000_000
"""Observations, actions and next observations together: 10 GB as float32."""

STORED_FIELDS = (
    "observations",
    "actions",
    "next_observations",
    "terminations",
    "truncations",
    "has_next",
    "action_low",
    "action_high",
)
"""All that a build learns from. The source's rewards are not among them."""

SUCCEEDED = 1
FAILED = -1

Act = Callable[[np.ndarray], np.ndarray]
"""Observations [N, O] to actions [N, A]."""
Frames = Callable[[np.ndarray], np.ndarray]
"""A camera: T rows to their pictures, as uint8 [T, H, W, 3]."""


@dataclass(frozen=True, eq=False)
class Numbering:
    """Where each of E episodes stands in its source."""

    episodes: np.ndarray
    """[E]: the source's own number or name. The pieces of a cut episode share it."""
    first_steps: np.ndarray
    """[E]: the source's number for the episode's first step."""
    files: np.ndarray | None = None
    """[E]: the file's name, where the dataset joins several."""


@dataclass(frozen=True, eq=False)
class Transitions:
    """N steps, episode after episode, as raw float32 values. Every episode ends with a flag."""

    observations: np.ndarray
    """[N, O]: the readings. After `with_past`, the recent past follows them."""
    actions: np.ndarray
    """[N, A]. Discrete actions are one-hot, with bounds 0 and 1."""
    next_observations: np.ndarray
    """[N, O]. Repeats the observation where `has_next` is false."""
    terminations: np.ndarray
    truncations: np.ndarray
    has_next: np.ndarray
    """[N]. False on an episode's last step if the source does not say what followed it."""
    channels: Channels
    outcomes: np.ndarray | None = None
    """[N]: `SUCCEEDED` or `FAILED` where a termination's reason is known, and 0 elsewhere."""
    rewards: np.ndarray | None = None
    """[N]: the source's own, or None. Only scripted teachers and evaluation may read them."""
    file: Path | None = None
    rate: float | None = None
    """Steps a second."""
    numbering: Numbering | None = None
    """None if the source counts episodes and steps as we do. See `source_numbers`."""
    videos: Mapping[str, Frames] = field(default_factory=dict)
    """See `cameras` and `frames`."""
    format: str = "arrays"
    unused: Sequence[str] = ()
    """The source's columns or keys that were not read."""
    simulator: Mapping[str, str | float] = field(default_factory=dict)
    """A Minari source's `eval_env_spec` and reference scores, to pass on to an export."""

    @property
    def has_past(self) -> bool:
        return self.observations.shape[1] > len(self.channels.readings)

    @property
    def readings(self) -> np.ndarray:
        """[N, O]: the observations without their past."""
        return self.observations[:, : len(self.channels.readings)]

    @property
    def observation_names(self) -> tuple[str, ...]:
        return Memory(self.channels).names if self.has_past else self.channels.reading_names

    @property
    def action_names(self) -> tuple[str, ...]:
        return self.channels.action_names

    @property
    def input_names(self) -> tuple[str, ...]:
        """[O + A]: the names of the columns of `inputs`."""
        return (*self.observation_names, *self.action_names)

    @property
    def action_low(self) -> np.ndarray:
        return self.channels.action_low

    @property
    def action_high(self) -> np.ndarray:
        return self.channels.action_high

    @property
    def discrete(self) -> bool:
        return self.channels.discrete

    @property
    def is_one_hot(self) -> bool:
        """Discrete actions are, once they are loaded. A reader gives their numbers."""
        return self.discrete and self.actions.shape[1] > 1 and bool(self.action_high.max() == 1)

    @property
    def cameras(self) -> tuple[str, ...]:
        return tuple(self.videos)

    def frames(self, camera: str, rows: ArrayLike) -> np.ndarray:
        """Exactly these rows' pictures, as uint8 [T, H, W, 3]. Nothing else is decoded.

        Where the video is missing, a `LeaseError` gives the reason.
        """
        check_choice("camera", camera, self.videos)
        asked = np.ravel(np.asarray(rows, np.int64))
        if not asked.size or asked.min() < 0 or asked.max() >= len(self):
            raise LeaseError(f"Ask for the frames of one or more rows from 0 to {len(self) - 1}.")
        return self.videos[camera](asked)

    def source_numbers(self, rows: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The source's own episode (a number or a name) and step number of each row."""
        episodes = np.searchsorted(self.episode_ends, np.asarray(rows), side="right")
        steps = np.asarray(rows) - self.episode_starts[episodes]
        if self.numbering is None:
            return episodes, steps
        return self.numbering.episodes[episodes], self.numbering.first_steps[episodes] + steps

    def source_columns(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the table columns that identify these rows in the source.

        They are `episode` and `step`, after `file` if the dataset joins several files.
        """
        episodes, steps = self.source_numbers(rows)
        columns = {"episode": episodes, "step": steps}
        if self.numbering is None or self.numbering.files is None:
            return columns
        return {"file": self.numbering.files[self.episode_of_row[rows]], **columns}

    @cached_property
    def episode_names(self) -> np.ndarray:
        """[E]: what label files and messages call each episode. That is the source's own number
        or name. Joined files that reuse their numbers are counted through from 0."""
        own, steps = self.source_numbers(self.episode_starts)
        if self.numbering is None or self.numbering.files is None:
            return own
        files = self.numbering.files
        begins = np.append(True, (own[1:] != own[:-1]) | (files[1:] != files[:-1]))
        begins[1:] |= steps[1:] <= steps[:-1]
        return own if len(np.unique(own)) == begins.sum() else np.cumsum(begins) - 1

    def place(self, row: int) -> tuple[int | float | str, int]:
        """A row's episode, as in `episode_names`, and its step in the source."""
        return self.episode_names[self.episode_of_row[row]].item(), int(self.source_numbers(row)[1])

    def __len__(self) -> int:
        return len(self.observations)

    @cached_property
    def episode_ends(self) -> np.ndarray:
        """One past each episode's last row."""
        return np.flatnonzero(self.terminations | self.truncations) + 1

    @cached_property
    def episode_starts(self) -> np.ndarray:
        return np.concatenate([[0], self.episode_ends[:-1]])

    @cached_property
    def episode_lengths(self) -> np.ndarray:
        return self.episode_ends - self.episode_starts

    @cached_property
    def episode_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.episode_ends)), self.episode_lengths)

    @property
    def end_reasons(self) -> np.ndarray:
        """[E]: `cut off`, `failed`, `succeeded` or `unknown`."""
        last = self.episode_ends - 1
        outcomes = np.zeros(len(last), int) if self.outcomes is None else self.outcomes[last]
        reasons = np.array(["unknown", "succeeded", "failed"])[outcomes]
        return np.where(self.terminations[last], reasons, "cut off")

    def ending_in(self, outcome: int) -> Self:
        """These steps, with one reason for every termination."""
        return replace(self, outcomes=(self.terminations * outcome).astype(np.int8))

    @cached_property
    def ages(self) -> np.ndarray:
        """[N]: how many steps of its run came before each. A run goes on across a cut that
        lost no step."""
        last = self.episode_ends[:-1] - 1
        joined = (self.next_observations[last] == self.observations[last + 1]).all(axis=1)
        joined &= self.has_next[last] & ~self.terminations[last]
        begins = np.zeros(len(self), np.int64)
        begins[last[~joined] + 1] = last[~joined] + 1
        return np.arange(len(self)) - np.maximum.accumulate(begins)

    def without_past(self) -> Self:
        if not self.has_past:
            return self
        width = len(self.channels.readings)
        return replace(
            self, observations=self.readings, next_observations=self.next_observations[:, :width]
        )

    def with_past(self, steps: int | None = None) -> Self:
        """These steps as the env gives them: the readings, then the past `steps` steps. By
        default that is the channels' own memory."""
        if steps is None or steps == self.channels.memory:
            return self if self.has_past or not self.channels.memory else self._remembered
        bare = self.without_past()
        return replace(bare, channels=replace(self.channels, memory=steps)).with_past()

    def holds_past(self, steps: int) -> bool:
        """Whether these steps stay within the limits of size with such a past."""
        width = Memory(replace(self.channels, memory=steps)).width
        fits = len(self) <= _most_steps(width, self.actions.shape[1])
        return fits and width <= MAX_OBSERVATION_SIZE

    @cached_property
    def _remembered(self) -> Self:
        memory = Memory(self.channels)
        check_size(len(self), memory.width, self.actions.shape[1], remembered=True)
        observations = memory.of_runs(self.observations, self.actions, self.ages)
        successors = memory.advance(observations, self.actions, self.next_observations)
        # To the last bit, an observation within an episode is the successor of the one before.
        inner = np.flatnonzero(~(self.terminations | self.truncations))
        successors[inner] = observations[inner + 1]
        successors[~self.has_next] = observations[~self.has_next]
        return replace(self, observations=observations, next_observations=successors)

    def only(self, rows: np.ndarray | slice) -> Self:
        """These rows' steps alone. An episode that loses its end is cut off."""
        kept = np.arange(len(self))[rows]
        terminations = self.terminations[kept]
        last = np.append(np.diff(self.episode_of_row[kept]) > 0, True)
        return replace(
            self,
            observations=self.observations[kept],
            actions=self.actions[kept],
            next_observations=self.next_observations[kept],
            terminations=terminations,
            truncations=last & ~terminations,
            has_next=self.has_next[kept],
            outcomes=None if self.outcomes is None else self.outcomes[kept],
            rewards=None if self.rewards is None else self.rewards[kept],
            numbering=None,
            videos={},
            file=None,
        )

    def cut(self, length: int) -> Self:
        """Episodes of at most `length` steps. Each cut keeps its next observation."""
        steps = np.arange(len(self)) - self.episode_starts[self.episode_of_row]
        truncations = self.truncations | ((steps % length == length - 1) & ~self.terminations)
        starts = np.flatnonzero(steps % length == 0)
        files = self.numbering.files if self.numbering else None
        if files is not None:
            files = files[self.episode_of_row[starts]]
        numbering = Numbering(*self.source_numbers(starts), files)
        return replace(self, truncations=truncations, numbering=numbering)

    @property
    def complete(self) -> np.ndarray:
        """[N]: the steps that an agent can learn from. A cut-off step needs its successor."""
        return self.has_next | self.terminations

    def locate(self, row: int) -> tuple[int, int]:
        """The episode that holds `row`, and the step within it, both from 0."""
        episode = int(np.searchsorted(self.episode_ends, row, side="right"))
        return episode, int(row - self.episode_starts[episode])

    def inputs(self, rows: np.ndarray | slice) -> np.ndarray:
        """What the models take: observation and action side by side, [..., O + A]."""
        return np.concatenate([self.observations[rows], self.actions[rows]], axis=-1)

    def spread_rows(self, count: int) -> np.ndarray:
        """At most `count` rows from all over the data, the same at every call, for statistics."""
        return spread(len(self), count)

    @cached_property
    def observation_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and deviation of each value of an observation."""
        mean, std = moments(self.observations[self.spread_rows(1_000_000)])
        if self.has_past:
            std[-1] = 1  # As in `Features.moments`.
        return mean, std

    @cached_property
    def features(self) -> Features:
        """What our policies derive from an observation, and take in its place."""
        return Features.for_policy(self.channels)

    @cached_property
    def feature_moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.features.moments(self.with_past().observations[self.spread_rows(1_000_000)])

    def standardised(self, observations: np.ndarray) -> np.ndarray:
        """The input of our policies' networks, from observations with their past."""
        mean, std = self.feature_moments
        return (self.features(observations) - mean) / std

    @cached_property
    def fingerprint(self) -> str:
        arrays = [getattr(self, name) for name in STORED_FIELDS]
        return fingerprint(*arrays, *(["discrete"] if self.discrete else []))


def spread(total: int, count: int) -> np.ndarray:
    if total <= count:
        return np.arange(total)
    # Steps of the golden ratio cannot fall in phase with episodes or a gait.
    return np.sort((np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * total).astype(int))


def one_hot(choices: ArrayLike, count: int) -> np.ndarray:
    """Whole numbers [...] from 0 to `count` - 1, as float32 [..., count]. `argmax` undoes it."""
    values = np.asarray(choices)
    hot = values[..., None] == np.arange(count)
    if not (valid := hot.any(axis=-1)).all():
        raise LeaseError(
            f"{values[~valid].flat[0]} is not one of the {count} discrete actions. Use a whole "
            f"number from 0 to {count - 1}."
        )
    return hot.astype(np.float32)


def _most_steps(observation_size: int, action_size: int) -> int:
    return min(MAX_STEPS, MAX_VALUES // (2 * observation_size + action_size))


def check_size(
    steps: int, observation_size: int, action_size: int, remembered: bool = False
) -> None:
    """Refuse from shapes alone, before any value is read."""
    if steps == 0 or observation_size == 0 or action_size == 0:
        raise LeaseError("The dataset is empty. Pass one with at least one episode of steps.")
    if remembered and observation_size > MAX_OBSERVATION_SIZE:
        raise LeaseError(
            f"With its past, an observation would hold {observation_size} values; the limit is "
            f"{MAX_OBSERVATION_SIZE}. Lower --memory, or keep fewer channels."
        )
    if observation_size > MAX_OBSERVATION_SIZE or action_size > MAX_ACTION_SIZE:
        raise LeaseError(
            f"A step holds {observation_size} observation and {action_size} action values; the "
            f"limits are {MAX_OBSERVATION_SIZE} and {MAX_ACTION_SIZE}. Keep fewer, or encode "
            "them as a shorter vector."
        )
    if steps > (limit := _most_steps(observation_size, action_size)):
        raise LeaseError(
            f"The dataset has {steps:,} steps; the limit at this width is {limit:,}. "
            "Keep fewer episodes."
        )
