"""What each channel of the logs is: its name, unit, limits and role.

One `Channels` value travels with the logs, the build, its dataset and the policy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from lease_envs.base.options import adapter

Role = Literal["measured", "exogenous", "computed", "action"]


@dataclass(frozen=True)
class Channel:
    """Other channels are referred to by their column among the readings."""

    name: str
    unit: str = ""
    role: Role = "measured"
    """A measured channel answers to the actions. An exogenous one does not, so the model replays
    it from the logs. A computed one is a weighted sum of others."""
    setpoint: int | None = None
    """The channel that this one is meant to follow."""
    turn: tuple[float, float] | None = None
    """For an angle, the range within which it wraps."""
    terms: tuple[tuple[int, float], ...] = ()
    """A computed channel is `offset` plus these channels, each times its weight."""
    offset: float = 0.0
    idle: bool = False
    """Whether it only jitters, so that the reward must not see it."""
    found: tuple[str, ...] = ()
    """The fields above that were inferred from the logs, and not stated."""
    low: float | None = None
    high: float | None = None
    """An action's limits, or the range that a reading is to be kept in."""
    max_change: float | None = None
    """How far an action may move in one step."""

    def as_stated(self) -> Self:
        """Without what was inferred."""
        plain = vars(Channel(self.name))
        return replace(self, found=(), **{name: plain[name] for name in self.found})


@dataclass(frozen=True)
class Channels:
    readings: tuple[Channel, ...]
    """What the plant reports at each step."""
    actions: tuple[Channel, ...]
    keys: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Each part's shape, in flattened order, if the readings come as dicts. `a/b` is nested."""
    discrete: bool = False
    """Whether the actions are one one-hot choice."""
    memory: int | None = None
    """How many past steps an observation holds beside the readings. None leaves it to a build."""
    settled: tuple[str, ...] = ()
    """The options that were stated, such as `setpoints`, and `found` once the rest have been."""

    @classmethod
    def named(cls, readings: Sequence[str], actions: Sequence[str]) -> Self:
        return cls(
            readings=tuple(Channel(name) for name in readings),
            actions=tuple(Channel(name, role="action") for name in actions),
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return adapter(cls).validate_python(record)  # type: ignore[arg-type]

    def record(self) -> dict[str, Any]:
        """As JSON values."""
        return adapter(Channels).dump_python(self, mode="json", exclude_defaults=True)

    def behaviour(self) -> dict[str, Any]:
        """The part of `record` that models depend on."""

        def bare(channels: Sequence[Channel]) -> tuple[Channel, ...]:
            return tuple(replace(channel, name="", unit="", found=()) for channel in channels)

        unnamed = replace(self, readings=bare(self.readings), actions=bare(self.actions))
        return replace(unnamed, keys={}, settled=(), memory=self.memory or None).record()

    def as_stated(self) -> Self:
        return replace(
            self,
            readings=tuple(channel.as_stated() for channel in self.readings),
            actions=tuple(channel.as_stated() for channel in self.actions),
            memory=self.memory if "memory" in self.settled else None,
            settled=tuple(name for name in self.settled if name != "found"),
        )

    def renamed(self, readings: Sequence[str] = (), actions: Sequence[str] = ()) -> Self:
        """An empty list keeps the names."""

        def named(channels: Sequence[Channel], names: Sequence[str]) -> tuple[Channel, ...]:
            pairs = zip(channels, names or [channel.name for channel in channels], strict=True)
            return tuple(replace(channel, name=name) for channel, name in pairs)

        return replace(
            self, readings=named(self.readings, readings), actions=named(self.actions, actions)
        )

    def with_action_limits(self, low: np.ndarray, high: np.ndarray) -> Self:
        limits = zip(self.actions, low.tolist(), high.tolist(), strict=True)
        actions = (replace(action, low=least, high=most) for action, least, most in limits)
        return replace(self, actions=tuple(actions))

    def with_reading(self, column: int, **changes: Any) -> Self:
        readings = [*self.readings]
        readings[column] = replace(readings[column], **changes)
        return replace(self, readings=tuple(readings))

    def columns(self, role: Role) -> list[int]:
        return [column for column, channel in enumerate(self.readings) if channel.role == role]

    @cached_property
    def measured(self) -> list[int]:
        return self.columns("measured")

    @cached_property
    def exogenous(self) -> list[int]:
        return self.columns("exogenous")

    @cached_property
    def computed(self) -> list[int]:
        return self.columns("computed")

    @cached_property
    def setpoints(self) -> dict[int, int]:
        """From each channel that follows a set point to that set point."""
        columns = enumerate(channel.setpoint for channel in self.readings)
        return {column: setpoint for column, setpoint in columns if setpoint is not None}

    @cached_property
    def turns(self) -> dict[int, tuple[float, float]]:
        """From each angle to the range within which it wraps."""
        return {column: c.turn for column, c in enumerate(self.readings) if c.turn is not None}

    @cached_property
    def kept(self) -> list[int]:
        """The readings that are to be kept within limits."""
        return [i for i, c in enumerate(self.readings) if (c.low, c.high) != (None, None)]

    @cached_property
    def limits_changes(self) -> bool:
        return any(action.max_change is not None for action in self.actions)

    @property
    def reading_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.readings)

    @property
    def action_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.actions)

    @cached_property
    def action_low(self) -> np.ndarray:
        return np.array([-np.inf if c.low is None else c.low for c in self.actions], np.float32)

    @cached_property
    def action_high(self) -> np.ndarray:
        return np.array([np.inf if c.high is None else c.high for c in self.actions], np.float32)


def numbered(key: str, count: int) -> tuple[str, ...]:
    return tuple(f"{key}[{index}]" for index in range(count))


def are_unnamed(names: Sequence[str]) -> bool:
    """Whether these are only the numbers that plain arrays get."""
    return all(name.startswith(("observation[", "action[")) for name in names)
