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
TARGET = -1
"""It stands for a constant target, where the column of a set point is expected."""


@dataclass(frozen=True)
class Channel:
    """One logged signal. It refers to other channels by their column among the readings."""

    name: str
    unit: str = ""
    role: Role = "measured"
    """A measured channel responds to the actions. An exogenous one does not, so the model replays
    it from the logs. A computed one is a weighted sum of others."""
    setpoint: int | None = None
    """The column of this channel's set point."""
    target: float | None = None
    """A constant set point that the logs do not hold."""
    turn: tuple[float, float] | None = None
    """For an angle, the range within which it wraps around."""
    terms: tuple[tuple[int, float], ...] = ()
    """A computed channel is `offset` plus these readings, each times its weight. A linked action
    follows another action in the same way."""
    offset: float = 0.0
    excludes: int | None = None
    """The action that is never above its lower limit at the same time as this one."""
    effects: tuple[tuple[int, int], ...] = ()
    """The readings on which this action has a known effect, each with its sign: 1 or -1."""
    idle: bool = False
    """Whether it is constant but for noise, in which case the reward does not see it."""
    found: tuple[str, ...] = ()
    """The names of the fields that were inferred from the logs rather than stated by the user."""
    low: float | None = None
    high: float | None = None
    """An action's limits, or the range that a reading is to be kept in."""
    max_change: float | None = None
    """How far an action may move in one step."""

    @property
    def label(self) -> str:
        """Its name on a page, with its unit unless the name ends in that already."""
        has_unit = self.name.endswith((f"[{self.unit}]", f"({self.unit})"))
        return f"{self.name} ({self.unit})" if self.unit and not has_unit else self.name

    def as_stated(self) -> Self:
        """Return the channel with its inferred fields reset to their defaults."""
        plain = vars(Channel(self.name))
        return replace(self, found=(), **{name: plain[name] for name in self.found})


@dataclass(frozen=True)
class Rule:
    """A linear condition: these readings and actions, with their weights, sum to `most` at most."""

    readings: tuple[tuple[int, float], ...]
    actions: tuple[tuple[int, float], ...]
    most: float


@dataclass(frozen=True)
class Channels:
    """The names, units, roles and limits of a plant's readings and actions.

    Each channel has a `name`, a `unit`, a `role`, and any limits in `low`, `high` and `max_change`.
    Other channels are referred to by their column among the readings.

    Attributes:
        readings: The O channels that the plant reports at each step.
        actions: The A channels that a policy sets.
        keys: If readings come as dicts, each entry's shape in flattened order. `a/b` is nested.
        discrete: Whether the actions are a single one-hot choice.
        memory: How many past steps an observation holds. None leaves that for a build to find.
        settled: The options that the user stated, such as `setpoints`, and `found` once the other
            roles have been inferred.
        rules: The conditions of `--keep` that are on several channels.
        safe_actions: [A]: actions that meet every rule on actions alone, if there is such a rule.

    Examples:
        >>> channels = lease_envs.load_build("tank").channels
        >>> channels.reading_names, channels.setpoints
        (('PV', 'SP'), {0: 1})
    """

    readings: tuple[Channel, ...]
    actions: tuple[Channel, ...]
    keys: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    discrete: bool = False
    memory: int | None = None
    settled: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    safe_actions: tuple[float, ...] = ()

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
        """Return the channels as JSON values."""
        return adapter(Channels).dump_python(self, mode="json", exclude_defaults=True)

    def behaviour(self) -> dict[str, Any]:
        """Return the part of `record` that models depend on, which leaves out names and units."""

        def bare(channels: Sequence[Channel]) -> tuple[Channel, ...]:
            return tuple(replace(channel, name="", unit="", found=()) for channel in channels)

        unnamed = replace(self, readings=bare(self.readings), actions=bare(self.actions))
        return replace(unnamed, keys={}, settled=(), memory=self.memory or None).record()

    def as_stated(self) -> Self:
        """Return the channels without anything that was inferred from the logs."""
        return replace(
            self,
            readings=tuple(channel.as_stated() for channel in self.readings),
            actions=tuple(channel.as_stated() for channel in self.actions),
            memory=self.memory if "memory" in self.settled else None,
            settled=tuple(name for name in self.settled if name != "found"),
        )

    def renamed(self, readings: Sequence[str] = (), actions: Sequence[str] = ()) -> Self:
        """Return the channels under new names. An empty list keeps the present ones."""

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

    def with_action(self, column: int, **changes: Any) -> Self:
        actions = [*self.actions]
        actions[column] = replace(actions[column], **changes)
        return replace(self, actions=tuple(actions))

    def columns(self, role: Role) -> list[int]:
        return [column for column, channel in enumerate(self.readings) if channel.role == role]

    @cached_property
    def measured(self) -> list[int]:
        """The columns that respond to the actions, which the transition model predicts."""
        return self.columns("measured")

    @cached_property
    def exogenous(self) -> list[int]:
        """The columns that no action moves, such as set points and disturbances."""
        return self.columns("exogenous")

    @cached_property
    def computed(self) -> list[int]:
        """The columns that are weighted sums of other columns."""
        return self.columns("computed")

    @cached_property
    def setpoints(self) -> dict[int, int]:
        """The column of each controlled variable, mapped to the column of its set point."""
        columns = enumerate(channel.setpoint for channel in self.readings)
        return {column: setpoint for column, setpoint in columns if setpoint is not None}

    @cached_property
    def loops(self) -> list[tuple[int, int]]:
        """The column of each controlled variable, with that of its set point or with `TARGET`."""
        targets = {i: TARGET for i, c in enumerate(self.readings) if c.target is not None}
        return sorted((self.setpoints | targets).items())

    @cached_property
    def is_plant(self) -> bool:
        """Whether these are a plant's channels: there is a set point, a disturbance or a memory."""
        return bool(self.loops or self.exogenous or self.memory)

    @cached_property
    def turns(self) -> dict[int, tuple[float, float]]:
        """The column of each angle, mapped to the range within which it wraps around."""
        return {column: c.turn for column, c in enumerate(self.readings) if c.turn is not None}

    @cached_property
    def kept(self) -> list[int]:
        """The columns that `--keep` gives limits."""
        return [i for i, c in enumerate(self.readings) if (c.low, c.high) != (None, None)]

    @cached_property
    def limits_changes(self) -> bool:
        """Whether any action has a rate limit."""
        return any(action.max_change is not None for action in self.actions)

    @property
    def reading_names(self) -> tuple[str, ...]:
        """The names of the O readings."""
        return tuple(channel.name for channel in self.readings)

    @property
    def action_names(self) -> tuple[str, ...]:
        """The names of the A actions."""
        return tuple(channel.name for channel in self.actions)

    @cached_property
    def action_low(self) -> np.ndarray:
        """[A]: the actions' lower limits."""
        return np.array([-np.inf if c.low is None else c.low for c in self.actions], np.float32)

    @cached_property
    def action_high(self) -> np.ndarray:
        """[A]: the actions' upper limits."""
        return np.array([np.inf if c.high is None else c.high for c in self.actions], np.float32)


def numbered(key: str, count: int) -> tuple[str, ...]:
    return tuple(f"{key}[{index}]" for index in range(count))


def are_unnamed(names: Sequence[str]) -> bool:
    """Return whether these are only the default names that plain arrays get."""
    return all(name.startswith(("observation[", "action[")) for name in names)
