"""Choosing a log's channels by name, and laying them side by side as float32."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError, LeaseWarning
from lease_envs.data.log import Log
from lease_envs.data.transitions import spread


class Channel(NamedTuple):
    key: str
    place: int
    """Among the values of one step of its column."""
    name: str


def listing(names: Iterable[str], most: int = 60) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(repr, names[:most])) or "nothing") + more


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    """The name itself, or else what the wildcards match. Case counts only where it must."""
    if pattern in (names := list(names)):
        return [pattern]
    pattern = pattern.replace("[", "[[]")  # Brackets are part of many names.
    return [name for name in names if fnmatchcase(name, pattern)] or [
        name for name in names if fnmatchcase(name.lower(), pattern.lower())
    ]


def _unknown(log: Log, name: str, flag: str) -> LeaseError:
    near = get_close_matches(name, log.columns, n=1)
    hint = f"Did you mean {near[0]!r}? " if near else ""
    return LeaseError(
        f"Nothing matches {flag} {name!r}. {hint}The logs hold {listing(log.columns)}."
    )


def scalar_key(log: Log, name: str, flag: str) -> str:
    if not (keys := _matching(log.columns, name.strip())):
        raise _unknown(log, name, flag)
    if len(keys) > 1 or np.prod(log.columns[keys[0]].shape) != 1:
        raise LeaseError(f"{flag} {name!r} holds several values a step. Name a column with one.")
    return keys[0]


def choose(log: Log, role: str, patterns: Sequence[str]) -> list[Channel]:
    """The channels of the `observations` or `actions`: those named, or else the format's."""
    if not (patterns := patterns or getattr(log, role)):
        raise LeaseError(
            f"The logs have no column or array named {role!r}. Name them with --observations and "
            f"--actions (in Python, `observations=` and `actions=`). They hold "
            f"{listing(log.columns)}."
        )
    vectors = {key: column for key, column in log.columns.items() if not column.is_image}
    chosen: list[Channel] = []
    for pattern in map(str.strip, patterns):
        if pattern in log.videos or (pattern in log.columns and pattern not in vectors):
            raise LeaseError(
                f"{pattern!r} looks like images, which can be shown but not learned from. Name "
                "other --observations, or encode each picture as a vector of numbers first."
            )
        keys = _matching(vectors, pattern)
        found = [
            Channel(key, place, name)
            for key in keys or vectors
            for place, name in enumerate(vectors[key].channels(key))
        ]
        if not keys:
            names = set(_matching((channel.name for channel in found), pattern))
            found = [channel for channel in found if channel.name in names]
        if not found and not keys:
            raise _unknown(log, pattern, f"--{role}")
        chosen += found
    chosen = list(dict.fromkeys(chosen))
    if log.keyed and role == "observations":  # The order in which a dict is flattened.
        chosen.sort(key=lambda channel: (channel.key.split("/"), channel.place))
    return chosen


def numbers(key: str, values: np.ndarray) -> np.ndarray:
    """A column as numbers. Text is taken if every cell spells one, or is empty."""
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind not in "OU":
        raise LeaseError(f"{key!r} is not an array of numbers. Store it as one, or leave it out.")
    converted = np.empty(values.shape)
    for place, cell in np.ndenumerate(values):
        try:
            converted[place] = np.nan if cell is None or not str(cell).strip() else float(cell)
        except (ValueError, TypeError):
            raise LeaseError(
                f"{key!r} is not an array of numbers: row {place[0]}, counted from 0, holds "
                f"{cell!r}. Write plain numbers, with one decimal mark throughout and no units or "
                "thousands separators, or leave it out."
            ) from None
    return converted


def _check_precision(values: np.ndarray, names: Sequence[str]) -> None:
    """Float32 keeps seven digits, too few for a channel that moves little beside its size."""
    if values.dtype.itemsize <= (4 if values.dtype.kind == "f" else 2) or len(values) < 2:
        return
    rows = spread(len(values) - 1, 2048)
    for name, now, then in zip(names, values[rows].T, values[rows + 1].T, strict=True):
        usable = (abs(now) < 1e30) & (abs(then) < 1e30)
        now, then = now[usable].astype(float), then[usable].astype(float)
        if not (error := abs(now - now.astype(np.float32)).mean() if len(now) else 0):
            continue
        middle, step = np.median(now), abs(then - now).mean()
        if error < 0.02 * step or step < 1e-12 * abs(middle):
            continue
        problem = (
            f"{name!r} lies near {middle:.9g} and moves by about {step:.2g} a step, but as "
            f"float32 it is rounded by about {error:.2g}. Subtract {middle:.9g} from it, in the "
            "logs and on the robot, or leave it out."
        )
        if error > 0.1 * step and abs(middle) > 1000:
            raise LeaseError(problem)
        if np.ptp(now) > 1e-7 * abs(middle) or abs(middle) > 10:  # Else a constant's own noise.
            warnings.warn(problem, LeaseWarning, stacklevel=2)


def gather(
    values: Mapping[str, np.ndarray], channels: Sequence[Channel], check: bool = True
) -> np.ndarray:
    """[N, len(channels)]. A whole float32 column is not copied."""
    parts = []
    for key, group in groupby(channels, lambda channel: channel.key):
        _, places, names = zip(*group, strict=True)
        part = numbers(key, values[key]).reshape(len(values[key]), -1)
        parts.append(part if places == tuple(range(part.shape[1])) else part[:, places])
        if check:
            _check_precision(parts[-1], names)
    with np.errstate(over="ignore"):
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0], np.float32)
        joined = np.empty((len(parts[0]), len(channels)), np.float32)
        for rows in chunks(len(joined), 4096):  # A block that fits the cache is quick to turn.
            joined[rows] = np.concatenate([part[rows].T for part in parts], dtype=np.float32).T
    return joined
