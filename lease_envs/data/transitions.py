"""Logged steps in memory, and the limits on their size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.arrays import column_range, moments
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.base.options import check_choice
from lease_envs.data.account import Account
from lease_envs.data.channels import Channels
from lease_envs.data.features import Features
from lease_envs.data.memory import Memory

MAX_STEPS = 20_000_000
MAX_OBSERVATION_SIZE = 512
MAX_ACTION_SIZE = 128
MAX_VALUES = 2_500_000_000
"""The limit on observations, actions and next observations together: 10 GB as float32."""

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
"""Everything that a build learns from. The source's rewards are not among them."""

SUCCEEDED = 1
FAILED = -1

Act = Callable[[np.ndarray], np.ndarray]
"""A policy: it maps observations [N, O] to actions [N, A]."""
Frames = Callable[[np.ndarray], np.ndarray]
"""A camera: it maps T rows to their pictures, as uint8 [T, H, W, 3]."""


@dataclass(frozen=True, eq=False)
class Numbering:
    """How the source numbers each of E episodes."""

    episodes: np.ndarray
    """[E]: the source's own number or name. The pieces of a cut episode share it."""
    first_steps: np.ndarray
    """[E]: the source's number for the episode's first step."""
    files: np.ndarray | None = None
    """[E]: the file's name, where the dataset joins several."""


@dataclass(frozen=True, eq=False)
class Transitions:
    """N logged steps, episode after episode, as float32 in the data's own units.

    The last step of each of the E episodes has a termination or a truncation flag.

    Attributes:
        observations: [N, O]: the readings. After `with_past`, their history follows them.
        actions: [N, A]. Discrete actions are one-hot.
        next_observations: [N, O]. It repeats the observation where `has_next` is false.
        terminations: [N]: true where an episode ended by itself.
        truncations: [N]: true where an episode was cut off.
        has_next: [N]: false on an episode's last step if the source does not say what followed.
        channels: The names, roles and limits of the readings and the actions.
        outcomes: [N]: 1 at a known success, -1 at a known failure, and 0 elsewhere. Or None.
        rewards: [N]: the source's own, or None. Only scripted teachers and scoring may read them.
        file: The source, if it is a single file.
        rate: The number of steps a second, if it is known.
        numbering: The source's episode and step numbers, or None if both count from 0.
        videos: Each camera's decoder. Use `cameras` and `frames`.
        format: The name of the source's format.
        unused: The source's columns or keys that were not read.
        simulator: A Minari source's `eval_env_spec` and reference scores, for an export.
        account: What became of each row of the source. A build does not store it.
        taken_over: [N], in a trial: the steps at which operators had taken over. Otherwise None.
    """

    observations: np.ndarray
    actions: np.ndarray
    next_observations: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    has_next: np.ndarray
    channels: Channels
    outcomes: np.ndarray | None = None
    rewards: np.ndarray | None = None
    file: Path | None = None
    rate: float | None = None
    numbering: Numbering | None = None
    videos: Mapping[str, Frames] = field(default_factory=dict)
    format: str = "arrays"
    unused: Sequence[str] = ()
    simulator: Mapping[str, str | float] = field(default_factory=dict)
    account: Account | None = None
    taken_over: np.ndarray | None = None

    @property
    def has_past(self) -> bool:
        """Whether the observations include their history."""
        return self.observations.shape[1] > len(self.channels.readings)

    @property
    def readings(self) -> np.ndarray:
        """[N, O]: the observations without their history."""
        return self.observations[:, : len(self.channels.readings)]

    @property
    def observation_names(self) -> tuple[str, ...]:
        """The name of each column of `observations`."""
        return Memory(self.channels).names if self.has_past else self.channels.reading_names

    @property
    def action_names(self) -> tuple[str, ...]:
        """The name of each column of `actions`."""
        return self.channels.action_names

    @property
    def input_names(self) -> tuple[str, ...]:
        """[O + A]: the names of the columns of `inputs`."""
        return (*self.observation_names, *self.action_names)

    @property
    def action_low(self) -> np.ndarray:
        """[A]: the actions' lower limits."""
        return self.channels.action_low

    @property
    def action_high(self) -> np.ndarray:
        """[A]: the actions' upper limits."""
        return self.channels.action_high

    @property
    def discrete(self) -> bool:
        """Whether the actions are a single one-hot choice."""
        return self.channels.discrete

    @property
    def is_one_hot(self) -> bool:
        """Whether discrete actions have been encoded yet. A reader gives them as indices."""
        return self.discrete and self.actions.shape[1] > 1 and bool(self.action_high.max() == 1)

    @property
    def cameras(self) -> tuple[str, ...]:
        """The names of the logged cameras."""
        return tuple(self.videos)

    def frames(self, camera: str, rows: ArrayLike) -> np.ndarray:
        """Decode the pictures of some steps, and no others.

        Args:
            camera: One of `cameras`.
            rows: [T]: the steps.

        Returns:
            The pictures, as uint8 [T, H, W, 3].

        Raises:
            LeaseError: If there is no such camera or row, or the video is missing.
        """
        check_choice("camera", camera, self.videos)
        asked = np.ravel(np.asarray(rows, np.int64))
        if not asked.size or asked.min() < 0 or asked.max() >= len(self):
            raise LeaseError(f"Ask for the frames of one or more rows from 0 to {len(self) - 1}.")
        return self.videos[camera](asked)

    def source_numbers(self, rows: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's episode (a number or a name) and step, as the source numbers them."""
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
        """[E]: what label files and messages call each episode.

        That is the source's own number or name. If joined files reuse their numbers, their episodes
        are numbered consecutively from 0.
        """
        own, steps = self.source_numbers(self.episode_starts)
        if self.numbering is None or self.numbering.files is None:
            return own
        files = self.numbering.files
        begins = np.append(True, (own[1:] != own[:-1]) | (files[1:] != files[:-1]))
        begins[1:] |= steps[1:] <= steps[:-1]
        return own if len(np.unique(own)) == begins.sum() else np.cumsum(begins) - 1

    def place(self, row: int) -> tuple[int | float | str, int]:
        """Return a row's episode, as in `episode_names`, and its step in the source."""
        return self.episode_names[self.episode_of_row[row]].item(), int(self.source_numbers(row)[1])

    def __len__(self) -> int:
        return len(self.observations)

    @cached_property
    def episode_ends(self) -> np.ndarray:
        """[E]: one past each episode's last row."""
        return np.flatnonzero(self.terminations | self.truncations) + 1

    @cached_property
    def episode_starts(self) -> np.ndarray:
        """[E]: each episode's first row."""
        return np.concatenate([[0], self.episode_ends[:-1]])

    @cached_property
    def episode_lengths(self) -> np.ndarray:
        """[E]: each episode's number of steps."""
        return self.episode_ends - self.episode_starts

    @cached_property
    def episode_of_row(self) -> np.ndarray:
        """[N]: the index of each row's episode."""
        return np.repeat(np.arange(len(self.episode_ends)), self.episode_lengths)

    @property
    def end_reasons(self) -> np.ndarray:
        """[E]: `cut off`, `failed`, `succeeded` or `unknown`."""
        last = self.episode_ends - 1
        outcomes = np.zeros(len(last), int) if self.outcomes is None else self.outcomes[last]
        reasons = np.array(["unknown", "succeeded", "failed"])[outcomes]
        return np.where(self.terminations[last], reasons, "cut off")

    def ending_in(self, outcome: int) -> Self:
        """Return these steps with the same outcome for every termination."""
        return replace(self, outcomes=(self.terminations * outcome).astype(np.int8))

    @cached_property
    def ages(self) -> np.ndarray:
        """[N]: the number of earlier steps in each row's run.

        A run continues across an episode boundary at which no step was lost.
        """
        last = self.episode_ends[:-1] - 1
        joined = (self.next_observations[last] == self.observations[last + 1]).all(axis=1)
        joined &= self.has_next[last] & ~self.terminations[last]
        begins = np.zeros(len(self), np.int64)
        begins[last[~joined] + 1] = last[~joined] + 1
        return np.arange(len(self)) - np.maximum.accumulate(begins)

    def with_logged_limits(self) -> Self:
        """Widen the action limits to all logged actions. The logging controller was not bound by
        a limit that the user states."""
        least, greatest = column_range(self.actions)
        limits = np.minimum(least, self.action_low), np.maximum(greatest, self.action_high)
        channels = self.channels.with_action_limits(*limits)
        return self if channels == self.channels else replace(self, channels=channels)

    def without_past(self) -> Self:
        if not self.has_past:
            return self
        width = len(self.channels.readings)
        return replace(
            self, observations=self.readings, next_observations=self.next_observations[:, :width]
        )

    def with_past(self, steps: int | None = None) -> Self:
        """Append the recent history to each observation, as the env does.

        Args:
            steps: The length of the history. By default it is the channels' own memory.

        Returns:
            The same steps with wider observations. docs/channels.md describes their layout.

        Raises:
            LeaseError: If the observations would be too wide, or the data too large.
        """
        if steps is None or steps == self.channels.memory:
            return self if self.has_past or not self.channels.memory else self._remembered
        bare = self.without_past()
        return replace(bare, channels=replace(self.channels, memory=steps)).with_past()

    def holds_past(self, steps: int) -> bool:
        """Return whether the data stays within the size limits with a history of this length."""
        width = Memory(replace(self.channels, memory=steps)).width
        fits = len(self) <= _most_steps(width, self.actions.shape[1])
        return fits and width <= MAX_OBSERVATION_SIZE

    @cached_property
    def _remembered(self) -> Self:
        memory = Memory(self.channels)
        check_size(len(self), memory.width, self.actions.shape[1], remembered=True)
        observations = memory.of_runs(self.observations, self.actions, self.ages)
        successors = memory.advance(observations, self.actions, self.next_observations)
        # Within an episode, a next observation must equal the following observation exactly.
        inner = np.flatnonzero(~(self.terminations | self.truncations))
        successors[inner] = observations[inner + 1]
        successors[~self.has_next] = observations[~self.has_next]
        return replace(self, observations=observations, next_observations=successors)

    def only(self, rows: np.ndarray | slice) -> Self:
        """Return only these rows. An episode that loses its last step counts as truncated."""
        kept = np.arange(len(self))[rows]
        terminations = self.terminations[kept]
        last = np.append(np.diff(self.episode_of_row[kept]) > 0, True)
        last[:-1] |= np.diff(kept) > 1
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
            taken_over=None if self.taken_over is None else self.taken_over[kept],
            account=None,
            numbering=None,
            videos={},
            file=None,
        )

    def cut(self, length: int) -> Self:
        """Cut the episodes into pieces of at most `length` steps. No next observation is lost."""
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
        """[N]: the steps that an agent can learn from. A truncated step needs its next
        observation."""
        return self.has_next | self.terminations

    def locate(self, row: int) -> tuple[int, int]:
        """Return the episode that holds `row`, and the step within it, both counted from 0."""
        episode = int(np.searchsorted(self.episode_ends, row, side="right"))
        return episode, int(row - self.episode_starts[episode])

    def inputs(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return these rows' observations and actions side by side [..., O + A]."""
        return np.concatenate([self.observations[rows], self.actions[rows]], axis=-1)

    def spread_rows(self, count: int) -> np.ndarray:
        """Return a fixed sample of at most `count` rows, spread over the whole data."""
        return spread(len(self), count)

    @cached_property
    def observation_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each column of `observations`."""
        mean, std = moments(self.observations[self.spread_rows(1_000_000)])
        if self.has_past:
            std[-1] = 1  # As in `Features.moments`.
        return mean, std

    @cached_property
    def features(self) -> Features:
        """The features that the library's policies take in place of a raw observation."""
        return Features.for_policy(self.channels)

    @cached_property
    def feature_moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.features.moments(self.with_past().observations[self.spread_rows(1_000_000)])

    def standardised(self, observations: np.ndarray) -> np.ndarray:
        """Compute the input of the library's policy networks.

        Args:
            observations: [N, O]: observations with their history.

        Returns:
            [N, F]: their features, standardised on these logs.
        """
        mean, std = self.feature_moments
        return (self.features(observations) - mean) / std

    @cached_property
    def fingerprint(self) -> str:
        arrays = [getattr(self, name) for name in STORED_FIELDS]
        return fingerprint(*arrays, *(["discrete"] if self.discrete else []))


def spread(total: int, count: int) -> np.ndarray:
    """Return at most `count` sorted indices below `total`, as a low-discrepancy sequence."""
    if total <= count:
        return np.arange(total)
    # Steps of the golden ratio cannot fall in phase with episodes or a gait.
    return np.sort((np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * total).astype(int))


def one_hot(choices: ArrayLike, count: int) -> np.ndarray:
    """Encode whole numbers [...] below `count` as one-hot float32 [..., count]."""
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
    """Refuse data that is too large, from its shapes alone and before any value is read."""
    if steps == 0 or observation_size == 0 or action_size == 0:
        raise LeaseError("The dataset is empty. Pass one with at least one episode of steps.")
    if remembered and observation_size > MAX_OBSERVATION_SIZE:
        raise LeaseError(
            f"With its past, an observation would hold {observation_size} values or more; the "
            f"limit is {MAX_OBSERVATION_SIZE}. Lower --memory, or keep fewer channels."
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
