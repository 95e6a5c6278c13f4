"""Choosing a log's columns by name, and laying their channels side by side as float32."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import listing, matching, suggestion
from lease_envs.data.assembly.filters import refuse_contradictions
from lease_envs.data.assembly.time_columns import time_columns
from lease_envs.data.options import Condition, ReadOptions, conditions
from lease_envs.data.readers.log import Column, Log
from lease_envs.data.readers.tables import require_one
from lease_envs.data.transitions import MAX_OBSERVATION_SIZE, check_size, spread


class UnknownName(LeaseError):
    """The logs have no column or tag of a name that was asked for."""


class Source(NamedTuple):
    """Where a channel's values are."""

    key: str
    place: int
    """The index among the values of one step of its column."""
    name: str


@dataclass(frozen=True)
class Selection:
    observed: list[Source]
    acted: list[Source]
    following: list[Source]
    """The next observation's channels, if the logs store all of them."""
    parts: Mapping[str, str]
    """The key of each other part, as in `Log.parts`."""
    time_keys: list[str]
    """The columns that may hold the time, or a part of it."""
    time: str | None
    """The one that the user names."""
    conditions: list[tuple[str, Condition]]

    @property
    def number_keys(self) -> list[str]:
        sources = (*self.observed, *self.acted, *self.following)
        return [*dict.fromkeys(source.key for source in sources)]

    @property
    def keys(self) -> list[str]:
        tested = (key for key, _ in self.conditions)
        return [*dict.fromkeys([*self.number_keys, *self.parts.values(), *self.time_keys, *tested])]


def select(
    log: Log, options: ReadOptions, attributes: Mapping[str, Column] | None = None
) -> Selection:
    """Find the columns that the options name. `attributes` are a long table's own columns."""
    observed = _choose(log, "observations", options.observations)
    acted = _choose(log, "actions", options.actions)
    if both := [source.name for source in acted if source in observed]:
        raise LeaseError(f"--observations and --actions both match {listing(both)}. Narrow one.")
    check_size(1 if log.steps is None else log.steps, len(observed), len(acted))
    if options.memory:  # At least one reading responds to the actions, and has a history.
        check_size(1, len(observed) + options.memory * (len(acted) + 1), 1, remembered=True)
    named = {**(attributes or {}), **log.columns}
    following = []
    if all(source.key in log.successors for source in observed):
        following = [source._replace(key=log.successors[source.key]) for source in observed]
    parts = dict(log.parts)
    if options.episode is not None:
        parts["episode"] = scalar_key(named, options.episode, "--episode")
    stamped = log.columns if attributes is None else attributes
    time = None
    time_keys = []
    if options.time not in (None, "none"):
        time = scalar_key(stamped, str(options.time), "--time")
        time_keys = [time]
    if options.time != "none" and log.is_table:
        taken = {source.key for source in (*observed, *acted)} | {parts.get("episode"), time}
        time_keys += [key for key in time_columns(stamped) if key not in taken]
    tested = [(scalar_key(named, c.name, "--where"), c) for c in conditions(options)]
    refuse_contradictions(tested)
    used = [*(source.key for source in (*observed, *acted)), *parts.values(), *dict(tested)]
    require_one(used, named)
    return Selection(
        observed=observed,
        acted=acted,
        following=following,
        parts=parts,
        time_keys=time_keys,
        time=time,
        conditions=tested,
    )


def unknown_name(names: Collection[str], name: str, flag: str) -> UnknownName:
    return UnknownName(
        f"Nothing matches {flag} {name!r}. {suggestion(name, names)}The logs hold {listing(names)}."
    )


def scalar_key(columns: Mapping[str, Column], name: str, flag: str) -> str:
    if not (keys := matching(columns, name.strip())):
        raise unknown_name(columns, name, flag)
    if len(keys) > 1 or np.prod(columns[keys[0]].shape) != 1:
        raise LeaseError(f"{flag} {name!r} holds several values a step. Name a column with one.")
    return keys[0]


def _choose(log: Log, role: str, patterns: Sequence[str]) -> list[Source]:
    """List the channels of the `observations` or the `actions`: those named, or else the
    format's."""
    if not (patterns := patterns or getattr(log, role)):
        raise LeaseError(
            f"The logs have no column or array named {role!r}. Name them with --observations and "
            f"--actions (in Python, `observations=` and `actions=`). They hold "
            f"{listing(log.columns)}."
        )
    vectors = {key: column for key, column in log.columns.items() if not column.is_image}
    chosen: list[Source] = []
    for pattern in map(str.strip, patterns):
        if pattern in log.videos or (pattern in log.columns and pattern not in vectors):
            raise LeaseError(
                f"{pattern!r} looks like images, which can be shown but not learned from. Name "
                "other --observations, or encode each picture as a vector of numbers first."
            )
        keys = matching(vectors, pattern)
        # Counted before they are named, so that a huge column is refused at once.
        sizes = {key: math.prod(vectors[key].shape) for key in keys or vectors}
        if keys and sum(sizes.values()) > 100 * MAX_OBSERVATION_SIZE:
            check_size(1, sum(sizes.values()), 1)
        found = [
            Source(key, place, name)
            for key, size in sizes.items()
            if size <= 100 * MAX_OBSERVATION_SIZE
            for place, name in enumerate(vectors[key].channels(key))
        ]
        if not keys:
            names = set(matching((channel.name for channel in found), pattern))
            found = [channel for channel in found if channel.name in names]
        if not found and not keys:
            raise unknown_name(log.columns, pattern, f"--{role}")
        chosen += found
    chosen = list(dict.fromkeys(chosen))
    if log.keyed and role == "observations":  # The order in which a dict is flattened.
        chosen.sort(key=lambda channel: (channel.key.split("/"), channel.place))
    return chosen


def _check_precision(values: np.ndarray, names: Sequence[str]) -> None:
    """Refuse a channel whose variation is too small for float32's seven digits."""
    if values.dtype.itemsize <= (4 if values.dtype.kind == "f" else 2) or len(values) < 2:
        return
    rows = spread(len(values) - 1, 2048)
    for name, now, then in zip(names, values[rows].T, values[rows + 1].T, strict=True):
        usable = (abs(now) < 1e30) & (abs(then) < 1e30)
        now = now[usable].astype(float)
        then = then[usable].astype(float)
        if not (error := abs(now - now.astype(np.float32)).mean() if len(now) else 0):
            continue
        step = abs(then - now).mean()
        if error < 0.02 * step or step < 1e-12 * abs(middle := np.median(now)):
            continue
        problem = (
            f"{name!r} lies near {middle:.9g} and moves by about {step:.2g} a step, but as "
            f"float32 it is rounded by about {error:.2g}. Subtract {middle:.9g} from it, in the "
            "logs and on the robot, or leave it out."
        )
        if error > 0.1 * step and abs(middle) > 1000:
            raise LeaseError(problem)
        if (
            np.ptp(now) > 1e-7 * abs(middle) or abs(middle) > 10
        ):  # Otherwise it is a constant with rounding noise.
            warn(problem)


def gather(
    values: Mapping[str, np.ndarray], channels: Sequence[Source], check: bool = True
) -> np.ndarray:
    """Stack the channels as [N, len(channels)]. A whole float32 column is not copied."""
    parts = []
    for key, group in groupby(channels, lambda channel: channel.key):
        _, places, names = zip(*group, strict=True)
        part = values[key].reshape(len(values[key]), -1)
        parts.append(part if places == tuple(range(part.shape[1])) else part[:, places])
        if check:
            _check_precision(parts[-1], names)
    with np.errstate(over="ignore"):
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0], np.float32)
        joined = np.empty((len(parts[0]), len(channels)), np.float32)
        for rows in chunks(len(joined), 4096):  # A block that fits the cache is quick to transpose.
            joined[rows] = np.concatenate([part[rows].T for part in parts], dtype=np.float32).T
    return joined
