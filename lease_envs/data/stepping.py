"""Advancing a state, once the change of its measured channels has been predicted.

A state is an observation and its row of the logs. The row supplies the exogenous channels, which
are replayed. Where there is no row, or its run has ended, they keep their values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from lease_envs.base.arrays import Array, clip, column_range, namespace, take
from lease_envs.data.channels import Channels
from lease_envs.data.features import Features, completed
from lease_envs.data.memory import Memory, wrapped
from lease_envs.data.transitions import Transitions

NO_ROW = -1
RANGE_MARGIN = 2.0
"""How far a predicted value may leave the data's range, in widths of that range."""


@dataclass(frozen=True, eq=False)
class Stepper:
    channels: Channels
    low: Array
    """[P]. The measured channels are clipped to between `low` and `high`."""
    high: Array
    exogenous: Array | None = None
    """[N, X]: the exogenous channels after each logged step."""
    next_rows: Array | None = None
    """[N]: the row after each, or `NO_ROW`."""

    @classmethod
    def of(cls, data: Transitions) -> Self:
        channels = data.channels
        low, high = reading_bounds(data)
        stepper = cls(channels, low[channels.measured], high[channels.measured])
        return stepper.replaying(data) if channels.exogenous else stepper

    def replaying(self, data: Transitions) -> Self:
        """Return a stepper that follows the rows of `data`, and replays its exogenous channels."""
        goes_on = np.append(data.ages[1:] > 0, False)
        return replace(
            self,
            exogenous=data.next_observations[:, self.channels.exogenous],
            next_rows=np.where(goes_on, np.arange(len(data)) + 1, NO_ROW),
        )

    def convert(self, convert: Callable[[Array], Array]) -> Self:
        arrays = {name: getattr(self, name) for name in ("low", "high", "exogenous", "next_rows")}
        return replace(self, **{k: convert(a) for k, a in arrays.items() if a is not None})

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.channels)

    @cached_property
    def features(self) -> Features:
        """The transition model's inputs."""
        return Features.for_dynamics(self.channels)

    @cached_property
    def is_plain(self) -> bool:
        """Whether an observation consists of the measured channels alone, none of which is an
        angle."""
        return self.memory.width == len(self.channels.measured) and not self.channels.turns

    def advance(
        self, observations: Array, actions: Array, change: Array, rows: Array | None
    ) -> Array:
        """Return the next observations [N, O], from the measured channels' raw `change` [N, P]."""
        if self.is_plain:
            return clip(observations + change, self.low, self.high)
        xp = namespace(observations)
        channels = self.channels
        measured = clip(take(observations, channels.measured) + change, self.low, self.high)
        if channels.turns:
            turns = [channels.turns.get(column) for column in channels.measured]
            parts = [
                wrapped(x, *turn) if turn else x for x, turn in zip(measured.T, turns, strict=True)
            ]
            measured = xp.stack(parts, axis=1)
        exogenous = take(observations, channels.exogenous)
        if rows is not None and self.exogenous is not None:
            exogenous = xp.where((rows == NO_ROW)[:, None], exogenous, self.exogenous[rows])
        return self.memory.advance(observations, actions, completed(channels, measured, exogenous))

    def following(self, rows: Array | None) -> Array | None:
        """Return the rows of the logs that follow `rows`."""
        if rows is None or self.next_rows is None:
            return rows
        return namespace(rows).where(rows == NO_ROW, rows, self.next_rows[rows])

    def observation_bounds(self, data: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of the env's observation space."""
        channels = self.channels
        low, high = reading_bounds(data)
        for column in channels.computed:
            channel = channels.readings[column]
            ends = np.array(
                [[low[term] * weight, high[term] * weight] for term, weight in channel.terms]
            )
            slack = 1e-3 * abs(ends).sum()
            low[column] = min(low[column], channel.offset + ends.min(axis=1).sum() - slack)
            high[column] = max(high[column], channel.offset + ends.max(axis=1).sum() + slack)
        steps = self.memory.steps
        if not steps:
            return low, high
        # An angle can go round many times within the memory.
        turns = [steps if column in channels.turns else 1 for column in channels.measured]
        widths = np.tile(1.01 * (self.high - self.low) * turns, steps)
        return (
            np.concatenate(
                [low, -widths, np.tile(channels.action_low, steps), [0]], dtype=np.float32
            ),
            np.concatenate(
                [high, widths, np.tile(channels.action_high, steps), [1]], dtype=np.float32
            ),
        )


def reading_bounds(data: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """Return bounds that lie well outside each reading's logged range."""
    width = len(data.channels.readings)
    extremes = [
        column_range(values[:, :width]) for values in (data.observations, data.next_observations)
    ]
    low, high = column_range(np.vstack(extremes))
    for column, turn in data.channels.turns.items():
        low[column], high[column] = turn
    room = np.where(low < high, RANGE_MARGIN * (high - low), 1e-3 * (1 + np.abs(high)))
    return low - room, high + room
