"""Features that are derived from an observation. They are computed here, and never predicted.

The reward, the transition model, the policy and the ONNX file all take their inputs from
`Features`. A new kind of feature is a function and a row of `KINDS`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from lease_envs.base.arrays import Array, moments, namespace, take
from lease_envs.data.channels import TARGET, Channels
from lease_envs.data.memory import Memory, shortest, wrapped

Turn = tuple[float, float] | None


class Feature(NamedTuple):
    kind: str
    column: int
    """A column of the observation, or of the actions if the kind is about an action."""
    other: int = 0
    """The second reading of a gap, a distance or a product, or `TARGET`."""


class _Group(NamedTuple):
    """Adjacent features of one kind, which are computed together."""

    memory: Memory
    columns: list[int]
    others: list[int]
    turn: Turn


def _value(steps: Array, group: _Group) -> Array:
    return take(steps, group.columns)


def _radians(steps: Array, group: _Group) -> Array:
    assert group.turn is not None
    low, high = group.turn
    return take(steps, group.columns) * (2 * math.pi / (high - low))


def _sine(steps: Array, group: _Group) -> Array:
    return namespace(steps).sin(_radians(steps, group))


def _cosine(steps: Array, group: _Group) -> Array:
    return namespace(steps).cos(_radians(steps, group))


def _gap(steps: Array, group: _Group) -> Array:
    target = group.memory.channels.readings[group.columns[0]].target
    others = target if group.others == [TARGET] else take(steps, group.others)
    return shortest(take(steps, group.columns) - others, group.turn)


def _distance(steps: Array, group: _Group) -> Array:
    return abs(_gap(steps, group))


def _change(steps: Array, group: _Group) -> Array:
    memory = group.memory
    places = map(memory.channels.measured.index, group.columns)
    return steps[:, [memory.first_difference + place for place in places]]


def _action(steps: Array, group: _Group) -> Array:
    return take(steps, [group.memory.width + column for column in group.columns])


def _product(steps: Array, group: _Group) -> Array:
    return _value(steps, group) * take(steps, group.others)


def _action_product(steps: Array, group: _Group) -> Array:
    return _action(steps, group) * take(steps, group.others)


def _travel(steps: Array, group: _Group) -> Array:
    moves = _action(steps, group) - group.memory.last_actions(steps)[:, group.columns]
    return abs(moves) * group.memory.has_begun(steps)


class Kind(NamedTuple):
    compute: Callable[[Array, _Group], Array]
    title: str
    of_action: bool = False
    needs_past: bool = False


KINDS = {
    "value": Kind(_value, "{name}"),
    "sine": Kind(_sine, "sine of {name}"),
    "cosine": Kind(_cosine, "cosine of {name}"),
    "gap": Kind(_gap, "{name} minus {other}"),
    "distance": Kind(_distance, "distance of {name} from {other}"),
    "change": Kind(_change, "change of {name}", needs_past=True),
    "product": Kind(_product, "{other} times {name}"),
    "action": Kind(_action, "{name}", of_action=True),
    "action product": Kind(_action_product, "{other} times {name}", of_action=True),
    "travel": Kind(_travel, "travel of {name}", of_action=True, needs_past=True),
}


@dataclass(frozen=True)
class Features:
    """A list of features. Calling it computes them."""

    channels: Channels
    listed: tuple[Feature, ...]

    @classmethod
    def plain(cls, channels: Channels) -> Self:
        """List the raw readings and actions."""
        values = [Feature("value", column) for column in range(len(channels.readings))]
        return cls(channels, (*values, *action_features(channels)))

    @classmethod
    def for_policy(cls, channels: Channels) -> Self:
        """List the observation's values, each angle's sine and cosine, and each set point error."""
        columns = [i for i in range(Memory(channels).width) if i not in channels.computed]
        gaps = [Feature("gap", *loop) for loop in channels.loops]
        return cls(channels, (*value_features(channels, columns), *gaps))

    @classmethod
    def of_readings(cls, channels: Channels) -> Self:
        """List a policy's features without the history."""
        return cls.for_policy(replace(channels, memory=0))

    @classmethod
    def for_dynamics(cls, channels: Channels) -> Self:
        """List the transition model's inputs, which leave out the set points.

        A set point moves a plant only through the actions. A model that saw it would learn that the
        plant goes there by itself, as it seems to in closed-loop logs.
        """
        hidden = {*channels.computed} | ({*channels.setpoints.values()} & {*channels.exogenous})
        columns = [i for i in range(Memory(channels).width) if i not in hidden]
        return cls(channels, (*value_features(channels, columns), *action_features(channels)))

    def __len__(self) -> int:
        return len(self.listed)

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.channels)

    @cached_property
    def needs_past(self) -> bool:
        return any(KINDS[feature.kind].needs_past for feature in self.listed)

    @cached_property
    def changes_nothing(self) -> bool:
        """Whether the features are the observation itself, with or without the action."""
        values = tuple(Feature("value", column) for column in range(self.memory.width))
        return self.listed in (values, (*values, *action_features(self.channels)))

    @cached_property
    def names(self) -> tuple[str, ...]:
        def title(feature: Feature) -> str:
            kind = KINDS[feature.kind]
            names = self.channels.action_names if kind.of_action else self.memory.names
            other = self.memory.names[feature.other]
            if feature.other == TARGET:
                other = f"{self.channels.readings[feature.column].target:g}"
            return kind.title.format(name=names[feature.column], other=other)

        return tuple(map(title, self.listed))

    def label(self, place: int) -> str:
        """Return a feature's name on a page, with the unit of its channel if it has that unit."""
        kind, column, _ = self.listed[place]
        channels = self.channels.actions if KINDS[kind].of_action else self.channels.readings
        if column >= len(channels) or kind in ("sine", "cosine", "product", "action product"):
            return self.names[place]
        return replace(channels[column], name=self.names[place]).label

    @cached_property
    def _groups(self) -> list[tuple[Kind, _Group]]:
        def likeness(numbered: tuple[int, Feature]) -> tuple[str, Turn, int]:
            place, (kind, column, other) = numbered
            # Values are split into runs of adjacent columns, which can be sliced.
            run = (column - place) * (kind == "value") + (place + 1) * (other == TARGET)
            return kind, self.channels.turns.get(column), run

        groups = []
        for (kind, turn, _run), alike in groupby(enumerate(self.listed), likeness):
            _, columns, others = zip(*(feature for _, feature in alike), strict=True)
            groups.append((KINDS[kind], _Group(self.memory, [*columns], [*others], turn)))
        return groups

    def moments(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation that standardise the features.

        The share of the history that is filled is not scaled. In long runs it is nearly always 1,
        so an episode's first steps would become extreme outliers.
        """
        mean, std = moments(self(steps))
        known = Feature("value", self.memory.width - 1)
        if self.memory.steps and known in self.listed:
            std[self.listed.index(known)] = 1
        return mean, std

    def inverted(self, values: np.ndarray) -> np.ndarray:
        """Recover the observations [N, O] from the features [N, F] that `for_policy` lists."""
        channels = self.channels
        by_feature = dict(zip(self.listed, values.T, strict=True))

        def recovered(column: int) -> np.ndarray:
            if (turn := channels.turns.get(column)) is None:
                return by_feature.get(Feature("value", column), 0 * values[:, 0])
            sine, cosine = (by_feature[Feature(kind, column)] for kind in ("sine", "cosine"))
            return wrapped(np.arctan2(sine, cosine) / (2 * math.pi) * (turn[1] - turn[0]), *turn)

        found = np.column_stack([*map(recovered, range(self.memory.width))])
        measured, exogenous = found[:, channels.measured], found[:, channels.exogenous]
        found[:, : len(channels.readings)] = completed(channels, measured, exogenous)
        return found

    def __call__(self, steps: Array) -> Array:
        """Compute the features [..., F] of observations, with their actions appended if needed."""
        if self.changes_nothing:
            return steps
        if steps.ndim != 2:
            return self(steps.reshape(-1, steps.shape[-1])).reshape(*steps.shape[:-1], len(self))
        parts = [kind.compute(steps, group) for kind, group in self._groups]
        return namespace(steps).concatenate(parts, axis=1)


def value_features(channels: Channels, columns: Sequence[int]) -> list[Feature]:
    """List these columns of an observation, with each angle replaced by its sine and cosine."""
    angles = [column for column in columns if column in channels.turns]
    return [
        *(Feature("value", column) for column in columns if column not in angles),
        *(Feature("sine", column) for column in angles),
        *(Feature("cosine", column) for column in angles),
    ]


def action_features(channels: Channels) -> list[Feature]:
    return [Feature("action", column) for column in range(len(channels.actions))]


def completed(channels: Channels, measured: Array, exogenous: Array) -> Array:
    """Assemble all readings [N, O] from the measured and the exogenous ones."""
    xp = namespace(measured)
    known = xp.concatenate([measured, exogenous], axis=1)
    order = [*channels.measured, *channels.exogenous, *channels.computed]
    sums = [
        channel.offset + sum(take(known, [order.index(i)]) * weight for i, weight in channel.terms)
        for channel in (channels.readings[column] for column in channels.computed)
    ]
    every = xp.concatenate([known, *sums], axis=1) if sums else known
    return take(every, [*map(order.index, range(len(order)))])
