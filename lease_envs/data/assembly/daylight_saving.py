"""Converting a wall clock's stamps to true time, across changes of daylight saving."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from lease_envs.base.errors import LeaseError

HOUR = 3600
_RULES = (
    "America/New_York",
    "Europe/Berlin",
    "Europe/London",
    "Europe/Helsinki",
    "Australia/Sydney",
    "Pacific/Auckland",
)
"""One zone for each widespread rule of when clocks change. Only differences of time matter."""
_NAMED = (
    *_RULES,
    "America/Halifax",
    "America/Chicago",
    "America/Denver",
    "America/Los_Angeles",
    "America/Anchorage",
    "Europe/Lisbon",
    "Australia/Adelaide",
)
"""The zones whose abbreviations, such as CST and CDT, are known."""


@cache
def _abbreviations() -> dict[str | None, float]:
    seasons = [datetime(2024, month, 1, tzinfo=ZoneInfo(z)) for z in _NAMED for month in (1, 7)]
    known = {day.tzname(): pd.Timedelta(day.utcoffset()).total_seconds() for day in seasons}
    return known | {"Z": 0.0, "UTC": 0.0}


def zone_offset(name: str) -> float | None:
    """Return the seconds by which a zone such as `CDT` or `+01:00` is ahead of UTC, if known."""
    if match := re.match(r"(?:UTC|GMT)?\s*([-+])(\d\d?):?(\d\d)?\b", name):
        return int(f"{match[1]}1") * (int(match[2]) * HOUR + int(match[3] or 0) * 60)
    return _abbreviations().get(name.upper())


class TrueTime(NamedTuple):
    seconds: np.ndarray
    undecided: np.ndarray
    """[N]: the rows in an hour that the clock repeated, for which it is unknown which pass is
    theirs."""
    zone: str


def _changes(hours: np.ndarray, zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return those of the `hours`, given by their starts, that the zone skips, and that it
    repeats."""
    middles = pd.to_datetime(hours + HOUR * 3 // 4, unit="s")
    first_pass = np.ones(len(hours), bool)
    skipped = middles.tz_localize(zone, ambiguous=first_pass, nonexistent="NaT").isna()
    repeated = middles.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna()
    return hours[skipped], hours[repeated]


def _hours_around(seconds: np.ndarray) -> np.ndarray:
    hours = np.floor(seconds[np.isfinite(seconds)] / HOUR) * HOUR
    logged = np.unique(hours[np.diff(hours, prepend=np.nan) != 0]).astype(np.int64)
    return np.unique(logged[:, None] + HOUR * np.arange(-1, 5))


def may_change_clock(seconds: np.ndarray) -> bool:
    """Return whether some usual rule changes the clock during these stamps."""
    hours = _hours_around(seconds)
    return any(changed.size for zone in _RULES for changed in _changes(hours, zone))


def _jumps_over(start: float, seconds: np.ndarray) -> bool:
    """Return whether the stamps jump an hour further than usual over the hour at `start`."""
    before = np.unique(seconds[(seconds < start) & (seconds > start - 48 * HOUR)])[-50:]
    after = np.unique(seconds[(seconds > start) & (seconds < start + 48 * HOUR)])[:50]
    waits = np.r_[np.diff(before), np.diff(after)]
    if not (before.size and after.size and waits.size):
        return False
    usual = np.quantile(waits, 0.9)
    return bool(usual + HOUR / 2 < after[0] - before[-1] <= HOUR + 3 * usual)


def _is_doubled(start: float, seconds: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether the hour at `start` was logged twice. No row may be a copy of another."""
    is_near = abs(seconds - start) < 12 * HOUR
    stamps = pd.DataFrame({"group": groups[is_near], "second": seconds[is_near]})
    hours = stamps.second // HOUR * HOUR
    within = hours == start
    if (twice := stamps.duplicated()).any() and within[twice].all():
        return True
    waits = stamps.groupby("group").second.diff()
    backs = waits < 0
    if backs.any() and within[backs].all() and stamps.group[backs].is_unique:
        return bool(HOUR + waits.min() <= 3 * waits[waits > 0].quantile(0.9))
    # Sorted by their stamps, two passes with jitter are twice as dense as any other hour.
    spans = stamps.second.groupby(hours).agg(["min", "max", "nunique"])
    paces = ((spans["max"] - spans["min"]) / (spans["nunique"] - 1)).dropna()
    return start in paces.index and bool(1.5 * paces[start] <= paces.drop(start).min())


def true_time(
    seconds: np.ndarray,
    groups: np.ndarray,
    order: np.ndarray,
    originals: Callable[[], np.ndarray],
    zone: str | None,
) -> TrueTime | None:
    """Convert a wall clock's stamps, or return None if they show no change of the clock.

    Without a `zone`, a change is recognised where the stamps skip or repeat the very hour that one
    of the usual rules does.

    Args:
        seconds: [N]: the stamps, group after group, and in the file's order within a group.
        groups: [N]: which series of which run each stamp belongs to.
        order: [N]: each stamp's position in the file.
        originals: Returns the positions of the rows that are no copy of an earlier one.
        zone: The clock's time zone, if the user or the file states it.
    """
    own_hours = np.floor(seconds / HOUR) * HOUR
    hours = _hours_around(seconds)
    for candidate in [zone] if zone else _RULES:
        try:
            skipped, repeated = _changes(hours, ZoneInfo(candidate).key)
        except (KeyError, ValueError, OSError) as error:
            raise LeaseError(
                f"There is no time zone {zone!r}. Name one as in --time-zone Europe/Berlin."
            ) from error
        impossible = skipped[np.isin(skipped, own_hours)]
        if zone and impossible.size:
            raise LeaseError(
                f"The logs have stamps in the hour from {pd.Timestamp(impossible[0], unit='s')}, "
                f"which clocks in {zone} skipped. Pass their own --time-zone, or UTC."
            )
        is_shown = not impossible.size and (
            any(_jumps_over(start, seconds) for start in skipped)
            or any(_is_doubled(at, seconds[originals()], groups[originals()]) for at in repeated)
        )
        if zone or is_shown:
            break
    else:
        return None

    second_pass = np.zeros(len(seconds), bool)
    undecided = np.isin(own_hours, repeated)
    others = originals()[~undecided[originals()]] if undecided.any() else order[:0]
    # In an unsorted file, the order tells nothing.
    if not ((np.diff(seconds[others]) < 0) & (np.diff(groups[others]) == 0)).any():
        is_chronological = (np.diff(seconds[others[np.argsort(order[others])]]) >= 0).all()
        for start in repeated:
            rows = np.flatnonzero(own_hours == start)
            parts = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
            everything = [rows[np.argsort(order[rows])]] if is_chronological else []
            for part in (*everything, *parts):
                if (turn := _turn(seconds[part])) and undecided[part].all():
                    second_pass[part[turn:]] = True
                    undecided[part] = False
    wall = pd.to_datetime(np.floor(seconds).astype(np.int64), unit="s")
    true = wall.tz_localize(candidate, ambiguous=~second_pass, nonexistent="shift_forward")
    offsets = (wall - true.tz_convert(None)).total_seconds().to_numpy()
    return TrueTime(seconds - offsets, undecided, candidate)


def _turn(seconds: np.ndarray) -> int | None:
    """Return where the second pass through a repeated hour begins, if the stamps show it."""
    steps = np.diff(seconds)
    turns = np.flatnonzero(steps < 0 if len(steps) > 1 else steps <= 0)
    return int(turns[0]) + 1 if len(turns) == 1 else None
