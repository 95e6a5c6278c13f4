"""The channels that a player can plot: their names, units and ranges."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from lease_envs.data.transitions import Transitions

# Shells take brackets for patterns, so observation5 and plain 5 are accepted too.
_NUMBERED = re.compile(r"(observation|action)?s?\[?([0-9]{1,9})\]?")


@dataclass(frozen=True)
class Channel:
    """A column of readings and actions side by side."""

    key: str
    unit: str
    span: float
    """The width of its usual range in the data."""
    limits: list[float]
    """Those that it is to be kept within."""
    turn: float | None
    """An angle's full turn."""


def channels(data: Transitions) -> list[Channel]:
    low, high = np.quantile(data.inputs(data.spread_rows(20_000)), [0.01, 0.99], axis=0)
    described = (*data.channels.readings, *data.channels.actions)
    return [
        Channel(
            key=channel.name,
            unit=channel.unit,
            span=float(span),
            limits=[
                limit
                for limit in (channel.low, channel.high)
                if limit is not None and channel.role != "action"
            ],
            turn=channel.turn and channel.turn[1] - channel.turn[0],
        )
        for channel, span in zip(described, high - low, strict=True)
    ]


def columns_named(data: Transitions, text: str) -> list[int]:
    """The inputs that a name, a pattern of names or a number such as `action[0]` stands for."""
    names = data.input_names
    width = data.observations.shape[1]
    if text in names:
        return [column for column, name in enumerate(names) if name == text]
    if match := _NUMBERED.fullmatch(text.lower()):
        columns = range(width, len(names)) if match[1] == "action" else range(width)
        return list(columns[int(match[2]) :][:1])
    pattern = text.replace("[", "[[]")
    return [column for column, name in enumerate(names) if fnmatchcase(name, pattern)]
