"""Logged steps in memory, and the limits on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lease_envs.base.arrays import moments
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint
from lease_envs.base.options import check_choice

MAX_STEPS = 20_000_000
MAX_OBSERVATION_SIZE = 512
MAX_ACTION_SIZE = 128
MAX_VALUES = 2_500_000_000
"""Observations, actions and next observations together: 10 GB as float32."""

STORED_FIELDS = (
    "observations", "actions", "next_observations", "terminations", "truncations", "has_next",
    "action_low", "action_high",
)  # fmt: skip
"""All that a build learns from. The source's rewards are not among them."""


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
    """[N, O]"""
    actions: np.ndarray
    """[N, A]. Discrete actions are one-hot, with bounds 0 and 1."""
    next_observations: np.ndarray
    """[N, O]. Repeats the observation where `has_next` is false."""
    terminations: np.ndarray
    truncations: np.ndarray
    has_next: np.ndarray
    """[N]. False on an episode's last step if the source does not say what followed it."""
    action_low: np.ndarray
    action_high: np.ndarray
    rewards: np.ndarray | None = None
    """[N]: the source's own, or None. Only scripted teachers and evaluation may read them."""
    file: Path | None = None
    observation_names: Sequence[str] = ()
    """[O]. By default `observation[0]` and so on."""
    action_names: Sequence[str] = ()
    """[A]"""
    observation_keys: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Each part's shape, in flattened order, if observations are dicts. `a/b` is a nested key."""
    discrete: bool = False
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

    def __post_init__(self) -> None:
        for kind, values in (("observation", self.observations), ("action", self.actions)):
            names = tuple(getattr(self, f"{kind}_names"))
            if len(names) != values.shape[-1]:
                names = numbered(kind, values.shape[-1])
            object.__setattr__(self, f"{kind}_names", names)

    @property
    def input_names(self) -> tuple[str, ...]:
        """[O + A]: the names of the columns of `inputs`."""
        return (*self.observation_names, *self.action_names)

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
        """The mean and deviation by which policies standardise observations."""
        return moments(self.observations[self.spread_rows(1_000_000)])

    @cached_property
    def fingerprint(self) -> str:
        arrays = [getattr(self, name) for name in STORED_FIELDS]
        return fingerprint(*arrays, *(["discrete"] if self.discrete else []))


def spread(total: int, count: int) -> np.ndarray:
    if total <= count:
        return np.arange(total)
    # Steps of the golden ratio cannot fall in phase with episodes or a gait.
    return np.sort((np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * total).astype(int))


def numbered(key: str, count: int) -> tuple[str, ...]:
    return tuple(f"{key}[{index}]" for index in range(count))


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


def check_size(steps: int, observation_size: int, action_size: int) -> None:
    """Refuse from shapes alone, before any value is read."""
    if steps == 0 or observation_size == 0 or action_size == 0:
        raise LeaseError("The dataset is empty. Pass one with at least one episode of steps.")
    if observation_size > MAX_OBSERVATION_SIZE or action_size > MAX_ACTION_SIZE:
        raise LeaseError(
            f"A step holds {observation_size} observation and {action_size} action values; the "
            f"limits are {MAX_OBSERVATION_SIZE} and {MAX_ACTION_SIZE}. Keep fewer, or encode "
            "them as a shorter vector."
        )
    limit = min(MAX_STEPS, MAX_VALUES // (2 * observation_size + action_size))
    if steps > limit:
        raise LeaseError(
            f"The dataset has {steps:,} steps; the limit at this width is {limit:,}. "
            "Keep fewer episodes."
        )


def flatten(observations: Any, leading: tuple[int, ...] = ()) -> np.ndarray:
    """An array, a dict of them or a list of dicts, to float32 [*leading, O].

    Keys are sorted, whatever order they come in, and each part is read row by row.
    """
    if isinstance(observations, Mapping):
        parts = [flatten(observations[key], leading) for key in sorted(observations)]
        return np.concatenate(parts, axis=-1)
    listed = isinstance(observations, list | tuple) or getattr(observations, "dtype", 0) == "O"
    if listed and len(observations) and isinstance(observations[0], Mapping):
        if any(one.keys() != observations[0].keys() for one in observations):
            raise LeaseError("The observations of a batch have different keys. Give all the same.")
        rows = np.stack([flatten(one) for one in observations])
        return rows.reshape(*leading, -1) if leading else rows
    return np.asarray(observations, np.float32).reshape(*leading, -1)


Act = Callable[[np.ndarray], np.ndarray]
