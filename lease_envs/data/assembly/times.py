"""A table's time column: finding it, parsing it as seconds, and finding its gaps."""

import re
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.assembly.cells import as_text, is_text, numbers
from lease_envs.data.readers.log import Cells, Column, Log
from lease_envs.data.transitions import spread

GAP = 1.75
"""A step that takes this many times the usual one has missed a sample."""
DAY = 86_400
_NAME = re.compile(r"(?i)(time|timestamp|time[ _]stamp|datetime|date[ _]time)([ _(\[].*)?")
_UNITS = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|millis(econds?)?": 1e-3,
    r"[uµμ]s|micros(econds?)?": 1e-6,
    r"ns|nanos(econds?)?": 1e-9,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"d|days?": float(DAY),
}
_DATES = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    *(f"%d{mark}%m{mark}{year}" for mark in "/.-" for year in ("%y", "%Y")),
    *(f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%y", "%Y")),
    *(f"%d{mark}%b{mark}{year}" for mark in "- /" for year in ("%y", "%Y")),
)
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_FORMATS = (*map(" ".join, product(_DATES, _CLOCKS)), *_DATES, *_CLOCKS)


def time_columns(log: Log) -> list[str]:
    """List the columns that may hold the time: dates first, then numbers with a time-like name."""
    scalars = {key: column for key, column in log.columns.items() if not column.shape}
    dates = [key for key, column in scalars.items() if column.dtype.kind in "mM"]
    return dates + [key for key in scalars if _NAME.fullmatch(key) and key not in dates]


def rises(times: np.ndarray) -> bool:
    """Return whether these can be the times of steps. Several steps may share a whole second."""
    steps = np.diff(times[np.isfinite(times)])
    ticks = steps[steps > 0]
    if not ticks.size or (steps < 0).mean() > 0.3:
        return False
    return bool((steps > 0).mean() > 0.5 or np.median(ticks) in (1, 60))


def seconds(key: str, cells: Cells, column: Column, spelling: str | None) -> np.ndarray:
    """Parse a time column as seconds. An empty cell is NaN."""
    if is_text(cells) and (spelling or column.dtype.kind == "M"):
        return _from_text(key, as_text(cells), spelling)
    if not is_text(cells) and cells.dtype.kind in "mM":
        return (cells - cells[np.isnat(cells).argmin()]) / np.timedelta64(1, "s")
    commas = is_text(cells) and pc.any(pc.match_substring(as_text(cells[:5000]), ",")).as_py()
    values = numbers(key, cells, commas).ravel().astype(float)
    return values * _seconds_a_unit(key, column.unit, values)


def _seconds_a_unit(key: str, unit: str, values: np.ndarray) -> float:
    """Return the seconds in one unit, by the stated unit or by the size of Unix or spreadsheet
    stamps."""
    for pattern, size in _UNITS.items():
        if re.fullmatch(pattern, (unit or key.rpartition("_")[2]).lower()):
            return size
    finite = values[np.isfinite(values)]
    if len(finite) < 2:
        return 1.0
    for size in (1.0, 1e-3, 1e-6, 1e-9):
        if 3e8 < finite[0] * size < 5e9:
            return size
    step = float(np.median(np.diff(finite[:1000])))
    is_round = abs(step * 1000 - round(step * 1000)) < 1e-3 and step > 5e-4
    if 25_000 < finite[0] < 75_000 and 0 < step < 0.05 and not is_round:
        in_days = step * DAY
        if abs(in_days - round(in_days, 1)) < 0.01 * in_days:
            return float(DAY)
    if step >= 5 and step % 1 == 0:
        warn(
            f"{key!r} rises by {step:g} a step, which is taken as seconds. If it is in another "
            f"unit, pass --rate, or put the unit in its name, as in '{key} (ms)'."
        )
    return 1.0


def _from_text(key: str, text: pa.ChunkedArray, spelling: str | None) -> np.ndarray:
    for kind in () if spelling else (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            stamps = pc.cast(text, kind).to_numpy()
        except pa.ArrowInvalid:
            continue
        return (stamps - stamps[np.isnat(stamps).argmin()]) / np.timedelta64(1, "s")

    # strptime knows no fractions of a second.
    fractions = pc.struct_field(pc.extract_regex(text, r":\d\d[.,](?P<digits>\d+)"), "digits")
    fractions = pc.cast(
        pc.binary_join_element_wise("0.", fractions.fill_null("0"), ""), pa.float64()
    )
    whole = pc.replace_substring_regex(text, r"(:\d\d)[.,]\d+", r"\1")
    spellings = [re.sub("[.,]%f", "", spelling)] if spelling else _fitting_formats(whole)
    readings = {found: _parsed(whole, found) + fractions.to_numpy() for found in spellings}
    filled = text.is_valid().to_numpy()
    readings = {
        found: times for found, times in readings.items() if np.isfinite(times[filled]).all()
    }
    if not readings:
        raise LeaseError(
            f"Cannot read all of {key!r} as times; its first is {text.drop_null()[0].as_py()!r}. "
            "Use one format for all, and pass it as in --time-format '%d/%m/%Y %H:%M:%S'."
        )
    return _only_reading(key, readings)


def _fitting_formats(text: pa.ChunkedArray) -> list[str]:
    sample = text.drop_null()[:100]
    fitting = [found for found in _FORMATS if np.isfinite(_parsed(sample, found)).all()]
    return [
        found for found in fitting if "%Y" not in found or np.all(_parsed(sample, found) > -3e9)
    ]


def _parsed(text: pa.ChunkedArray, spelling: str) -> np.ndarray:
    stamps = pc.strptime(text, spelling, "s", error_is_null=True)
    times = pc.cast(stamps, pa.int64()).to_numpy().astype(float)
    if "%d" in spelling:
        return times
    known = np.isfinite(times)  # A clock alone starts again at midnight.
    times[known] += DAY * np.cumsum(np.diff(times[known], prepend=-np.inf) < -DAY / 2)
    return times


def _only_reading(key: str, readings: dict[str, np.ndarray]) -> np.ndarray:
    """Choose between day-first and month-first dates.

    Within one day it makes no difference, and across midnight only one of them continues without a
    jump.
    """
    first, *others = readings.values()
    if all(np.allclose(np.diff(first), np.diff(times), equal_nan=True) for times in others):
        return first
    unbroken = [times for times in readings.values() if np.nanmax(abs(np.diff(times))) < DAY / 2]
    if len(unbroken) == 1:
        return unbroken[0]
    choices = " or ".join(f"--time-format '{spelling}'" for spelling in readings)
    raise LeaseError(
        f"In {key!r}, the day and the month could be either way round. Pass {choices}."
    )


class Timing(NamedTuple):
    gaps: np.ndarray
    """[N]: true on the rows after which time jumps or runs back."""
    rate: float | None


def timing(key: str, times: np.ndarray, last: np.ndarray) -> Timing:
    """Find the sampling rate and the gaps. `last` [N] marks the rows that end an episode anyway."""
    steps = np.diff(times)
    inner = steps[~last[:-1]]
    if not inner.size:
        return Timing(np.zeros_like(last), None)
    sample = inner[spread(len(inner), 100_000)]
    usual = np.median(sample)
    longest = GAP * usual
    # Stamps in whole seconds take a second more now and then, though no sample was missed.
    if (sample % 1 == 0).all() and (
        usual == 0 or (sample == usual + 1).sum() >= max(2, len(sample) / 200)
    ):
        longest = max(longest, usual + 1, np.min(sample[sample > 0], initial=60) * (usual == 0))
    regular = inner[(inner >= 0) & (inner <= longest)]
    if not regular.any():
        raise LeaseError(
            f"The time {key!r} does not rise from row to row. Sort the rows by episode and time, "
            "or pass --time none and --rate."
        )
    gaps = np.append((steps > longest) | (steps < 0), False) & ~last
    if gaps.any():
        warn(
            f"{key!r} skips or runs back after {gaps.sum():,} rows (first: row {gaps.argmax()}), "
            f"where a step usually takes {regular.mean():.4g} s. Episodes are cut there."
        )
    return Timing(gaps, float(f"{1 / regular.mean():.4g}"))
