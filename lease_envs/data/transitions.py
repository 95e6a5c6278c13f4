"""Logged steps in memory, and the limits on them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.base.arrays import chunks, column_range, moments
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import fingerprint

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


@dataclass(frozen=True, eq=False)
class Transitions:
    """N steps, episode after episode, as raw float32 values. Every episode ends with a flag."""

    observations: np.ndarray
    """[N, O]"""
    actions: np.ndarray
    """[N, A]"""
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
        if len(self) <= count:
            return np.arange(len(self))
        # Steps of the golden ratio cannot fall in phase with episodes or a gait.
        return np.sort((np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * len(self)).astype(int))

    @cached_property
    def observation_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and deviation by which policies standardise observations."""
        return moments(self.observations[self.spread_rows(1_000_000)])

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(*(getattr(self, name) for name in STORED_FIELDS))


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


def observation_size(shape: tuple[int, ...], dtype: np.dtype | None) -> int:
    """The number of values in one step's observation of this shape, unless it is an image."""
    if len(shape) > 2 or (len(shape) == 2 and (dtype == np.uint8 or min(shape) >= 16)):
        raise LeaseError(
            f"Observations of shape {shape} look like images, which are not supported. "
            "Encode each as a vector of numbers first."
        )
    return math.prod(shape)


def discrete_actions(found: object) -> LeaseError:
    return LeaseError(
        f"The actions are {found}, but only vectors of continuous actions are supported, not "
        "discrete ones. If they are continuous, store them as floats (a Box in Minari)."
    )


def check_finite(data: Transitions) -> None:
    for name in ("observations", "actions", "next_observations", "rewards"):
        values = getattr(data, name)
        for rows in chunks(len(data), 65536) if values is not None else ():
            if not (finite := np.isfinite(values[rows])).all():
                episode, step = data.locate(rows.start + np.argwhere(~finite)[0, 0])
                raise LeaseError(
                    f"The {name} of episode {episode} hold NaN, infinity or a value too large "
                    f"for float32 at step {step}. Repair or remove that episode."
                )


def action_bounds(
    actions: np.ndarray, low: np.ndarray | float = np.inf, high: np.ndarray | float = -np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """The declared bounds where they are finite, widened to hold every logged action."""
    least, greatest = column_range(actions)
    low = np.minimum(np.where(np.isfinite(low), low, np.inf), least)
    high = np.maximum(np.where(np.isfinite(high), high, -np.inf), greatest)
    # An action that never varied still needs a range to be scaled by.
    margin = np.where(low == high, 1e-3 * (1 + np.abs(actions[0])), 0)
    return (low - margin).astype(np.float32), (high + margin).astype(np.float32)


def flatten(observations: Any, leading: tuple[int, ...] = ()) -> np.ndarray:
    """An array or a dict of them to float32 [*leading, O]: keys sorted, each part row by row."""
    if isinstance(observations, Mapping):
        parts = [flatten(observations[key], leading) for key in sorted(observations)]
        return np.concatenate(parts, axis=-1)
    return np.asarray(observations, np.float32).reshape(*leading, -1)


Act = Callable[[np.ndarray], np.ndarray]
