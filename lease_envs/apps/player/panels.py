"""The player's plots: which channels share one, and in which order.

The user's --channels decide that, or else the channels' roles.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import suggestion
from lease_envs.data.transitions import Transitions
from lease_envs.identify.pairing import actuators, planar_pairs

# Shells take brackets for patterns, so observation5 and plain 5 are accepted too.
_NUMBERED = re.compile(r"(observation|action)?s?\[?([0-9]{1,9})\]?")

USUAL_PANELS = 4
MAX_PANELS = 6


@dataclass(frozen=True)
class Channel:
    """One reading or action, as the player plots it."""

    key: str
    unit: str
    span: float
    """The width of its usual range in the data."""
    limits: list[float]
    """The bounds that it is to be kept within."""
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
    """List the columns that a name, a wildcard pattern or a number such as `action[0]` stands
    for."""
    names = data.input_names
    width = data.observations.shape[1]
    if text in names:
        return [column for column, name in enumerate(names) if name == text]
    if match := _NUMBERED.fullmatch(text.lower()):
        columns = range(width, len(names)) if match[1] == "action" else range(width)
        return list(columns[int(match[2]) :][:1])
    pattern = text.replace("[", "[[]")
    return [column for column, name in enumerate(names) if fnmatchcase(name, pattern)]


@dataclass(frozen=True)
class Panel:
    kind: Literal["trend", "gap", "path"]
    """A gap panel has a measurement and its set point. A path has the x and y of one or more
    things."""
    columns: tuple[int, ...]
    title: str = ""
    """The title. By default it is made of the channels' names."""
    shown: bool = False


def _trend(data: Transitions, columns: Sequence[int]) -> Panel:
    """Make the panel of some channels. A controlled variable is plotted with its set point."""
    for loop in data.channels.setpoints.items():
        if {*columns} in ({loop[0]}, {*loop}):
            return Panel("gap", loop)
    return Panel("trend", tuple(columns))


def _together(data: Transitions, text: str) -> Panel | None:
    """Parse a panel of several channels, written as A+B, X:Y or X:Y+U:V."""
    parts = [part.strip() for part in re.split("[+,]", text)]
    if all(named := [columns_named(data, part) for part in parts]):
        return _trend(data, [column for columns in named for column in columns])
    axes = [[columns_named(data, axis.strip()) for axis in part.split(":")] for part in parts]
    if all([*map(len, pair)] == [1, 1] for pair in axes):
        return Panel("path", tuple(axis[0] for pair in axes for axis in pair))
    return None


def _named(data: Transitions, text: str) -> list[Panel]:
    # A name can hold an equals sign of its own.
    for cut in [len(text), *(found.start() for found in re.finditer("=", text))]:
        name = text[:cut].strip()
        found = [_trend(data, [column]) for column in columns_named(data, name)]
        if found := found or [*filter(None, [_together(data, name)])]:
            return [replace(panel, title=text[cut + 1 :].strip()) for panel in found]
    name = text.partition("=")[0].strip()
    unknown = [part for part in re.split("[+,:]", name) if not columns_named(data, part.strip())]
    name = unknown[0] if unknown else name
    raise LeaseError(
        f"There is no channel {name!r}. {suggestion(name, data.input_names)}Write NAME, A+B or "
        f"X:Y, perhaps with =Title. A name is observation[N] with N up to "
        f"{data.observations.shape[1] - 1}, action[N] with N up to {data.actions.shape[1] - 1}, "
        f"or one of: {', '.join(data.input_names)}."
    )


def _chosen(data: Transitions, texts: Sequence[str]) -> list[Panel]:
    listed = [panel for text in texts for panel in _named(data, text)]
    under_a_gap = [panel.columns[1:] for panel in listed if panel.kind == "gap"]
    unique = {(panel.kind, panel.columns): panel for panel in listed}
    return [panel for panel in unique.values() if panel.title or panel.columns not in under_a_gap]


def _by_roles(data: Transitions, main: Sequence[int]) -> Iterator[Panel]:
    """Yield the panels that the roles call for, the most important first."""
    channels = data.channels
    loops = sorted(dict(channels.loops), key=lambda column: column not in main)
    driven = actuators(data)
    for column in loops:
        yield _trend(data, [column])
        if column in driven:
            yield Panel("trend", (len(channels.readings) + driven[column],))
    if pairs := planar_pairs(data):
        yield Panel("path", tuple(column for pair in pairs for column in pair))
    for column in (*channels.kept, *main, *channels.turns):
        yield _trend(data, [column])


def _widest_ranging(data: Transitions) -> list[int]:
    """Order the channels by their range, readings first, leaving out idle and computed ones."""
    described = (*data.channels.readings, *data.channels.actions)
    spans = np.ptp(np.quantile(data.inputs(data.spread_rows(20_000)), [0.01, 0.99], axis=0), axis=0)
    useful = [i for i, c in enumerate(described) if spans[i] and not (c.idle or c.terms)]
    return sorted(useful, key=lambda i: (described[i].role == "action", -spans[i]))


def _usual(data: Transitions, main: Sequence[int], count: int) -> list[Panel]:
    found: list[Panel] = []

    def is_new(column: int) -> bool:
        return all(column not in panel.columns for panel in found)

    for panel in _by_roles(data, main):
        found += [panel] * is_new(panel.columns[0])
    if data.channels.loops:
        return found[:MAX_PANELS]
    if found and found[0].kind == "path":
        return found[:count]
    others = [*filter(is_new, _widest_ranging(data))][: max(count - len(found), 0)]
    return (found + [_trend(data, [column]) for column in sorted(others)])[:count]


def panels(
    data: Transitions, chosen: Sequence[str], main: Sequence[int], count: int = USUAL_PANELS
) -> list[Panel]:
    """List the panels to show, and then a hidden one for each channel that has no plot of its own.

    Without `chosen`, about `count` panels follow from the roles and from the reward's `main`
    inputs.
    """
    shown = _chosen(data, chosen) if chosen else _usual(data, main, count)
    plotted = {column for panel in shown if panel.kind != "path" for column in panel.columns}
    hidden = [column for column in range(len(data.input_names)) if column not in plotted]
    return [*(replace(panel, shown=True) for panel in shown), *(_trend(data, [c]) for c in hidden)]
