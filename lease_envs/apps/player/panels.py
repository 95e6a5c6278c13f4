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
from lease_envs.data.channels import TARGET, Channels
from lease_envs.data.transitions import Transitions
from lease_envs.identify.pairing import actuators, heading, planar_pairs

# Shells take brackets for patterns, so observation5 and plain 5 are accepted too.
_NUMBERED = re.compile(r"(observation|action)?s?\[?([0-9]{1,9})\]?")

USUAL_PANELS = 4
MAX_PANELS = 6


@dataclass(frozen=True)
class Channel:
    """One reading or action, as the player plots it."""

    key: str
    """Its name, or the user's title for it, with its unit."""
    unit: str
    span: float
    """The width of its usual range in the data."""
    ends: tuple[float, float]
    """Its least and its greatest value in the data."""
    limits: list[float]
    """The bounds that it is to be kept within."""
    target: float | None
    """A constant set point."""
    turn: float | None
    """An angle's full turn."""


def channels(data: Transitions, titled: Channels) -> list[Channel]:
    sample = data.inputs(data.spread_rows(20_000))
    least, low, high, greatest = np.quantile(sample, [0, 0.01, 0.99, 1], axis=0).tolist()
    return [
        Channel(
            key=channel.label,
            unit=channel.unit,
            span=high[column] - low[column],
            ends=(least[column], greatest[column]),
            limits=[
                limit
                for limit in (channel.low, channel.high)
                if limit is not None and channel.role != "action"
            ],
            target=channel.target,
            turn=channel.turn and channel.turn[1] - channel.turn[0],
        )
        for column, channel in enumerate((*titled.readings, *titled.actions))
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
class UsualEnd:
    """Where the logged episodes usually end. Half of them end within `radius` of it."""

    x: float
    y: float
    radius: float
    heading: float | None


@dataclass(frozen=True)
class Mover:
    """One thing on a path: the columns of its position and its heading."""

    x: int
    y: int
    heading: int | None
    end: UsualEnd | None
    """None if it ends about anywhere that it goes."""


def _centre(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the median of some points [N, 2], and their median distance from it."""
    centre = np.median(points, axis=0)
    return centre, float(np.median(np.linalg.norm(points - centre, axis=1)))


def _gathering(ends: np.ndarray, visited: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Return the `_centre` of the ends, if they lie at most half as far apart as all points do."""
    centre, radius = _centre(ends)
    return (centre, radius) if len(ends) > 2 and radius <= _centre(visited)[1] / 2 else None


def mover(data: Transitions, x: int, y: int) -> Mover:
    angle = heading(data.channels, x, y)
    ends, visited = data.inputs(data.episode_ends - 1), data.inputs(data.spread_rows(20_000))
    if (place := _gathering(ends[:, [x, y]], visited[:, [x, y]])) is None:
        return Mover(x, y, angle, None)
    facing = None
    if angle is not None:
        radians = 2 * np.pi / np.ptp(data.channels.turns[angle])
        turned = (radians * steps[:, angle] for steps in (ends, visited))
        if found := _gathering(*(np.c_[np.cos(each), np.sin(each)] for each in turned)):
            facing = float(np.arctan2(found[0][1], found[0][0]) / radians)
    (end_x, end_y), radius = place
    return Mover(x, y, angle, UsualEnd(float(end_x), float(end_y), radius, facing))


@dataclass(frozen=True)
class Panel:
    kind: Literal["trend", "gap", "path"]
    """A gap panel has a measurement, and its set point unless that is constant. A path has the x
    and y of one or more things."""
    columns: tuple[int, ...]
    title: str = ""
    """The title. By default it is made of the channels' names."""
    shown: bool = False
    movers: tuple[Mover, ...] = ()
    """The things on a path."""


def titled(channels: Channels, found: Sequence[Panel]) -> Channels:
    """Rename each channel whose own plot has a title, so that the title is used everywhere."""
    names = [*channels.reading_names, *channels.action_names]
    for panel in found:
        if panel.title and (panel.kind == "gap" or len(panel.columns) == 1):
            if panel.title in names and names[panel.columns[0]] != panel.title:
                raise LeaseError(f"Two channels would be called {panel.title!r}. Retitle one.")
            names[panel.columns[0]] = panel.title
    return channels.renamed(names[: len(channels.readings)], names[len(channels.readings) :])


def _trend(data: Transitions, columns: Sequence[int]) -> Panel:
    """Make the panel of some channels. A controlled variable is plotted with its set point."""
    for loop in data.channels.loops:
        if {*columns} in ({loop[0]}, {*loop}):
            return Panel("gap", tuple(column for column in loop if column != TARGET))
    return Panel("trend", tuple(columns))


def _path(data: Transitions, pairs: Sequence[tuple[int, int]]) -> Panel:
    columns = tuple(column for pair in pairs for column in pair)
    return Panel("path", columns, movers=tuple(mover(data, *pair) for pair in pairs))


def _together(data: Transitions, text: str) -> Panel | None:
    """Parse a panel of several channels, written as A+B, X:Y or X:Y+U:V."""
    parts = [part.strip() for part in re.split("[+,]", text)]
    if all(named := [columns_named(data, part) for part in parts]):
        return _trend(data, [column for columns in named for column in columns])
    axes = [[columns_named(data, axis.strip()) for axis in part.split(":")] for part in parts]
    if all([*map(len, pair)] == [1, 1] for pair in axes):
        return _path(data, [(x[0], y[0]) for x, y in axes])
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
    for action in range(len(channels.actions) if loops else 0):
        yield Panel("trend", (len(channels.readings) + action,))
    if pairs := planar_pairs(data):
        yield _path(data, pairs)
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
    hidden = []
    loops = dict(data.channels.loops)
    actions = range(len(data.channels.readings), len(data.input_names)) if loops else ()
    for column in (*loops, *actions, *range(len(data.input_names))):
        if column not in plotted:
            hidden.append(_trend(data, [column]))
            plotted |= {*hidden[-1].columns}
    return [*(replace(panel, shown=True) for panel in shown), *hidden]
