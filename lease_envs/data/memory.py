"""The recent history of readings and actions, as part of the observation.

With a memory of K steps, an observation holds, in this order:

    the O readings
    each of the P measured channels minus its value 1, 2, ... K steps ago    [K x P]
    the A actions of 1, 2, ... K steps ago                                   [K x A]
    the share of those K steps that lie within the episode                   [1]

Before an episode began, readings count as unchanged and actions as midway between their limits. All
of this runs on arrays, on tensors, and on the symbols from which the ONNX file is written.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lease_envs.base.arrays import Array, namespace, take
from lease_envs.data.channels import Channels

MAX_MEMORY = 64


def wrapped(angles: Array, low: float, high: float) -> Array:
    turn = high - low
    return angles - turn * namespace(angles).floor((angles - low) / turn)


def shortest(differences: Array, turn: tuple[float, float] | None) -> Array:
    """Wrap differences of angles to within half a turn. Other differences stay as they are."""
    if turn is None:
        return differences
    half = (turn[1] - turn[0]) / 2
    return wrapped(differences, -half, half)


@dataclass(frozen=True)
class Memory:
    """The layout of an observation with history, and how it advances."""

    channels: Channels

    @cached_property
    def steps(self) -> int:
        return self.channels.memory or 0

    @cached_property
    def first_difference(self) -> int:
        return len(self.channels.readings)

    @cached_property
    def first_action(self) -> int:
        return self.first_difference + self.steps * len(self.channels.measured)

    @cached_property
    def width(self) -> int:
        """The number of values in an observation."""
        return self.first_action + self.steps * len(self.channels.actions) + bool(self.steps)

    @cached_property
    def names(self) -> tuple[str, ...]:
        channels = self.channels
        lags = range(1, self.steps + 1)
        measured = [channels.readings[column].name for column in channels.measured]
        return (
            *channels.reading_names,
            *(f"{name}, change over {lag}" for lag in lags for name in measured),
            *(f"{name}, {lag} ago" for lag in lags for name in channels.action_names),
            *(["share of the past known"] if self.steps else []),
        )

    @cached_property
    def blank(self) -> np.ndarray:
        """The history at an episode's first step."""
        middle = (self.channels.action_low + self.channels.action_high) / 2
        unchanged = np.zeros(self.first_action - self.first_difference)
        known = np.zeros(int(bool(self.steps)))
        return np.concatenate([unchanged, np.tile(middle, self.steps), known], dtype=np.float32)

    def begin(self, readings: np.ndarray) -> np.ndarray:
        """Turn readings [..., O] into the observations of an episode's first step."""
        blank = np.broadcast_to(self.blank, (*readings.shape[:-1], len(self.blank)))
        return np.concatenate([readings, blank], axis=-1)

    def changes(self, before: Array, after: Array) -> Array:
        """Return how the measured channels changed between two batches of readings [N, P]."""
        measured = self.channels.measured
        changes = take(after, measured) - take(before, measured)
        if not self.channels.turns:
            return changes
        turns = [self.channels.turns.get(column) for column in measured]
        columns = [shortest(changes[:, i : i + 1], turn) for i, turn in enumerate(turns)]
        return namespace(changes).concatenate(columns, axis=1)

    def advance(self, observations: Array, actions: Array, readings: Array) -> Array:
        """Return the next observations, once `actions` have led to the new `readings`."""
        if not self.steps:
            return readings
        count = len(self.channels.measured)
        changes = self.changes(observations, readings)
        older_differences = observations[:, self.first_difference : self.first_action - count]
        older_actions = observations[
            :, self.first_action : self.width - 1 - len(self.channels.actions)
        ]
        known = (observations[:, self.width - 1 :] + 1 / self.steps).clip(0, 1)
        parts = [readings, changes, actions, known]
        if self.steps > 1:
            longer = older_differences + namespace(changes).tile(changes, (1, self.steps - 1))
            parts = [readings, changes, longer, actions, older_actions, known]
        return namespace(readings).concatenate(parts, axis=1)

    def last_actions(self, observations: Array) -> Array:
        return observations[:, self.first_action : self.first_action + len(self.channels.actions)]

    def with_last_actions(self, observations: Array, actions: Array) -> Array:
        """Put `actions` [N, A] in the place of the last ones, and count the episode as begun."""
        older = observations[:, self.first_action + len(self.channels.actions) : self.width - 1]
        known = observations[:, self.width - 1 :].clip(1 / self.steps, 1)
        parts = [observations[:, : self.first_action], actions, older, known]
        return namespace(observations).concatenate(parts, axis=1)

    def has_begun(self, observations: Array) -> Array:
        """Return whether each observation has a previous action [N, 1]."""
        return observations[:, self.width - 1 : self.width] > 0.5 / self.steps

    def of_runs(self, readings: np.ndarray, actions: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Compute for whole runs at once what `advance` gives step by step.

        `ages` [N] say how many of the rows before each one belong to the same run.
        """
        if not self.steps:
            return readings
        rows = np.arange(len(readings))
        blank = self.last_actions(self.begin(readings[:1]))
        changes = self.changes(readings[np.maximum(rows - 1, 0)], readings) * (ages > 0)[:, None]
        total = np.zeros_like(changes)
        differences = []
        earlier_actions = []
        for lag in range(self.steps):
            inside = (ages > lag)[:, None]
            total = total + changes[np.maximum(rows - lag, 0)] * inside
            differences.append(total)
            earlier_actions.append(np.where(inside, actions[np.maximum(rows - lag - 1, 0)], blank))
        known = np.minimum(ages / self.steps, 1)[:, None]
        return np.hstack([readings, *differences, *earlier_actions, known], dtype=np.float32)
