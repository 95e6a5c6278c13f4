"""Parsing a column of time stamps as seconds."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lease_envs.base.errors import LeaseError
from lease_envs.data.assembly import cells
from lease_envs.data.assembly.daylight_saving import HOUR, may_change_clock, zone_offset
from lease_envs.data.readers.log import Cells, Column

DAY = 86_400
UNITS = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|millis(?:econds?)?": 1e-3,
    r"[uµμ]s|micros(?:econds?)?": 1e-6,
    r"ns|nanos(?:econds?)?": 1e-9,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": float(HOUR),
    r"d|days?": float(DAY),
}
_COMPACT = r"^((?:19|20)\d\d)([01]\d)([0-3]\d)[T_ ]?([0-2]\d)([0-5]\d)(?:([0-5]\d)(Z?))?$"
_SPREADSHEET_EPOCH = 25_569
"""A spreadsheet's number for 1 January 1970."""

_CLOCK = (
    r"(?P<hour>\d{1,3}):(?P<minute>\d\d?)(?::(?P<second>\d\d?))?(?:[.,:](?P<fraction>\d+))?"
    r"\s*(?P<half>[AaPp]\.?[Mm]\.?)?"
)
_STAMP = rf"^(?:(?P<date>[^:]*\d)[ T_,-]+)?{_CLOCK}\s*(?P<zone>.*)$"
_ZONE_NAME = r"\s+(?P<zone>[A-Z][A-Za-z/_]{2,})$"
_MIDNIGHT = r"[ T](00:00(:00(\.0+)?)?|12:00(:00)? AM)$"
_NUMERIC_DATE = r"^(\d\d?)[-/. ]+(\d\d?)[-/. ]+(\d\d|\d{4})$"

Kind = Literal["local", "absolute", "clock", "elapsed", "unitless", "rows"]
"""What stamps count: a wall clock with dates, which daylight saving can move; true time since 1970;
a clock without dates; time since some start; that in an unknown unit; or only the rows."""


class Stamps(NamedTuple):
    key: str
    seconds: np.ndarray
    """[N]. A row with no stamp has NaN."""
    kind: Kind
    zone: str | None = None
    """The time zone that the stamps name, such as Europe/Berlin."""

    @classmethod
    def of_rows(cls, count: int) -> "Stamps":
        """Count the rows in place of a time."""
        return cls("", np.arange(count, dtype=float), "rows")

    @property
    def has_dates(self) -> bool:
        return self.kind in ("local", "absolute")


def parse_stamps(key: str, values: Cells, column: Column, spelling: str | None) -> Stamps:
    """Parse dates, clock times, durations or numbers. `spelling` is the user's --time-format."""
    if not cells.is_text(values) and values.dtype.kind in "mM":
        dated: Kind = "absolute" if column.unit == "UTC" else "local"
        return Stamps(key, in_seconds(values), dated if values.dtype.kind == "M" else "elapsed")
    head = _written(values[:100])
    if spelling:
        return _from_text(key, _written(values), spelling)
    if pc.all(pc.match_substring_regex(head, _COMPACT)).as_py():
        spelled = pc.replace_substring_regex(_written(values), _COMPACT, r"\1-\2-\3 \4:\5:\6\7")
        return _from_text(key, pc.utf8_rtrim(spelled, ":"), None)
    if pc.all(pc.match_substring_regex(head, r"^\d+ days? \d")).as_py():  # As pandas writes them.
        durations = pd.to_timedelta(_written(values).to_pylist(), errors="coerce")
        return Stamps(key, in_seconds(durations.to_numpy()), "elapsed")
    if cells.is_text(values) and column.dtype.kind in "mM":
        return _from_text(key, values, None)
    return _from_numbers(key, values, column.unit)


def _written(values: Cells) -> pa.ChunkedArray:
    """Return the cells as text, with a large whole number in full and not with an exponent."""
    if not cells.is_text(values) and values.dtype.kind == "f":
        with suppress(pa.ArrowInvalid):
            whole = pa.array(values.ravel(), from_pandas=True).cast(pa.int64())
            return pa.chunked_array([whole.cast(pa.string())])
    return cells.as_text(values)


def form_of(values: Cells) -> str:
    """Tell whether a column holds a `date` alone, a `clock` alone, or `both`."""
    if not cells.is_text(values) and values.dtype.kind == "m":
        return "clock"
    sample = cells.taken(values, np.arange(0, len(values), len(values) // 1000 + 1))
    text = cells.as_text(sample).drop_null()
    if pc.all(pc.match_substring_regex(text, f"^{_CLOCK}")).as_py():
        return "clock"
    bare = pc.replace_substring_regex(text, _MIDNIGHT, "")
    return "both" if pc.any(pc.match_substring(bare, ":")).as_py() else "date"


def joined(dates: Cells, clocks: Cells) -> pa.ChunkedArray:
    """Join dates and clock times. A date that is written once a day holds."""
    if not cells.is_text(clocks):
        moments = cells.as_text(np.datetime64(0, "us") + clocks)
        clocks = pc.utf8_slice_codeunits(moments, len("1970-01-01 "))
    codes, days = cells.distinct(dates)
    days = pc.replace_substring_regex(days, _MIDNIGHT, "").take(pa.array(codes, mask=codes < 0))
    return pc.binary_join_element_wise(pc.fill_null_forward(days), cells.as_text(clocks), " ")


def in_seconds(moments: np.ndarray) -> np.ndarray:
    zero = np.datetime64(0, "s") if moments.dtype.kind == "M" else np.timedelta64(0, "s")
    return (moments - zero) / np.timedelta64(1, "s")


def _from_numbers(key: str, values: Cells, unit: str) -> Stamps:
    """Scale by the stated unit, or by the size of Unix or spreadsheet stamps."""
    unit = unit or cells.unit_of(values) or re.split("[ _.]", key)[-1]
    unit = "ns" if key == "%time" else unit  # As ROS writes it.
    stamps = cells.numbers(key, values, cells.has_decimal_commas([values])).ravel().astype(float)
    stamps[~np.isfinite(stamps)] = np.nan
    some = np.unique(stamps[~np.isnan(stamps)][:100_000])
    middle = float(np.median(some)) if some.size else 0.0
    stated = [size for pattern, size in UNITS.items() if re.fullmatch(pattern, unit.lower())]
    for size in stated or (1.0, 1e-3, 1e-6, 1e-9):
        if 3e8 < middle * size < 5e9:
            return Stamps(key, stamps * size, "absolute")
    if stated:
        return Stamps(key, stamps * stated[0], "elapsed")
    step = float(np.median(np.diff(some))) if some.size > 1 else 0.0
    is_round = abs(step * 1000 - round(step * 1000)) < 1e-3 and step > 5e-4
    is_tenths = abs(step * DAY - round(step * DAY, 1)) < 0.01 * step * DAY
    is_frame_rate = np.isclose(step * np.array([30, 60, 90, 120, 240]), 1, rtol=0.01).any()
    found = Stamps(key, stamps, "unitless")
    is_days = step < 0.05 and is_tenths and not (is_round or is_frame_rate)
    return as_spreadsheet_days(found) if is_days else found


def as_spreadsheet_days(stamps: Stamps) -> Stamps:
    """Take numbers of no known unit as a spreadsheet's dates, if they are of that size."""
    days = stamps.seconds
    if stamps.kind != "unitless" or not ((days > 25_000) & (days < 75_000)).mean() > 0.5:
        return stamps
    return Stamps(stamps.key, ((days - _SPREADSHEET_EPOCH) * DAY).round(3), "local")


def _decoded(stamps: pa.RunEndEncodedArray, kind: pa.DataType) -> np.ndarray:
    moments = pc.cast(stamps.values, kind).to_numpy(zero_copy_only=False)
    return in_seconds(moments).repeat(np.diff(stamps.run_ends, prepend=0))


def _from_text(key: str, values: Cells, spelling: str | None) -> Stamps:
    written = values if isinstance(values, pa.ChunkedArray) else cells.as_text(values)
    for zone in () if spelling else (None, "UTC"):
        with suppress(pa.ArrowInvalid):  # ISO 8601, which Arrow parses quickest.
            pc.cast(written[:100], kind := pa.timestamp("ns", zone))
            runs = pc.run_end_encode(written).chunks  # A long table repeats each stamp.
            seconds = np.concatenate([_decoded(run, kind) for run in runs])
            return Stamps(key, seconds, "absolute" if zone else "local")

    codes, text = cells.distinct(written)
    # A word in place of a stamp, as in a line of comment, is no stamp.
    text = pc.if_else(pc.match_substring_regex(text, r"\d"), text, None)
    parsed = _as_spelled(key, text, spelling) if spelling else _as_found(key, text)
    unread = np.isnan(parsed.seconds) & text.is_valid().to_numpy(zero_copy_only=False)
    if unread.any():
        raise LeaseError(
            f"Cannot read all of {key!r} as times: row {np.argmax(codes == unread.argmax())} holds "
            f"{text[unread.argmax()].as_py()!r}. Use one format for all, and pass it as in "
            "--time-format '%d/%m/%Y %H:%M:%S'. If this is not the time, pass --time."
        )
    seconds = np.append(parsed.seconds, np.nan)[codes]
    if parsed.kind == "clock":  # It starts again at midnight, or each hour if it has no hours.
        known = ~np.isnan(seconds)
        has_hours = pc.any(pc.match_substring_regex(text, r":.*:|:\d+(\D\D|$)")).as_py()
        period = DAY if has_hours else HOUR
        if seconds[known].max(initial=0) < period:
            seconds[known] = np.unwrap(seconds[known], period=period).round(6)
    return parsed._replace(seconds=seconds)


def _as_spelled(key: str, text: pa.Array, spelling: str) -> Stamps:
    """Parse stamps in the format that the user states. It need not mention a zone's name."""
    zones = pc.struct_field(pc.extract_regex(text, _ZONE_NAME), "zone").fill_null("")
    bare = pc.replace_substring_regex(text, _ZONE_NAME, "").to_pandas()
    spelling = re.sub(r"\s*%Z", "", spelling)
    try:
        moments = pd.to_datetime(bare, format=spelling, errors="coerce", utc=True)
        if "%f" not in spelling:
            precise = spelling.replace("%S", "%S.%f")
            rest = bare[moments.isna()]
            moments = moments.combine_first(
                pd.to_datetime(rest, format=precise, errors="coerce", utc=True)
            )
    except (ValueError, re.error) as error:
        raise LeaseError(
            f"--time-format {spelling!r} is not understood ({error}). Write it as in "
            "'%d/%m/%Y %H:%M:%S'."
        ) from error
    seconds = in_seconds(moments.dt.tz_localize(None).to_numpy())
    if not re.search("%[djcx]", spelling):
        return Stamps(key, seconds % DAY, "clock")
    return Stamps(key, seconds, "absolute") if "%z" in spelling else _in_zones(key, seconds, zones)


def _as_found(key: str, text: pa.Array) -> Stamps:
    """Split the stamps into dates, clock times and zones, and parse each distinct date once."""
    # A date without a clock stands for its midnight, and `ctime` puts the year last.
    has_clock = pc.match_substring(text, ":")
    text = pc.if_else(has_clock, text, pc.binary_join_element_wise(text, "00:00", " "))
    if pc.any(pc.match_substring_regex(text[:100], r":.* \d{4}$")).as_py():
        text = pc.replace_substring_regex(text, r"^(.*) (\d+:.*) (\d{4})$", r"\1 \3 \2")
    parts = pc.extract_regex(text, _STAMP)

    def field(name: str) -> pa.Array:
        return pc.struct_field(parts, name).fill_null("")

    def number(name: str, prefix: str = "0") -> np.ndarray:
        return pc.binary_join_element_wise(prefix, field(name), "").cast(pa.float64()).to_numpy()

    def is_filled(name: str) -> np.ndarray:
        return pc.not_equal(field(name), "").to_numpy(zero_copy_only=False)

    afternoon = pc.starts_with(field("half"), "p", ignore_case=True).to_numpy(zero_copy_only=False)
    hours = np.where(is_filled("half"), number("hour") % 12 + 12 * afternoon, number("hour"))
    clock = np.where(is_filled("hour"), hours * HOUR + number("minute") * 60, np.nan)
    if (
        not is_filled("date").any()
        and is_filled("fraction").any()
        and not is_filled("second").any()
    ):
        clock /= 60  # A spreadsheet shows minutes and seconds alone, as in 05:07.4.
    clock += number("second") + number("fraction", "0.")
    if not is_filled("date").any():
        return Stamps(key, clock, "clock")
    codes, dates = cells.distinct(pa.chunked_array([field("date")]))
    readings = {
        spelling: np.append(days, np.nan)[codes] + clock
        for spelling, days in _readings_of(pd.Series(dates.to_pylist()))
    }
    return _in_zones(key, _only_reading(key, readings), field("zone"))


def _readings_of(dates: pd.Series) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each possible order of day, month and year, with the dates' seconds under it."""
    if not dates.str.match(_NUMERIC_DATE).any():
        moments = pd.to_datetime(dates, format="mixed", errors="coerce")
        yield "", in_seconds(moments.to_numpy())
        return
    marks = re.findall(r"\D+", dates[dates.str.match(_NUMERIC_DATE)].iloc[0])
    plain = dates.str.replace(_NUMERIC_DATE, r"\1 \2 \3", regex=True)
    year = "%Y" if plain.str.contains(r"\d{4}").any() else "%y"
    orders = [("%d", "%m", year), ("%m", "%d", year), ("%y", "%m", "%d")]
    for first, second, third in orders:
        moments = pd.to_datetime(plain, format=f"{first} {second} {third}", errors="coerce")
        if first != "%m" or marks[0] != ".":  # Nobody writes the month first with points.
            yield f"{first}{marks[0]}{second}{marks[1]}{third}", in_seconds(moments.to_numpy())


def _only_reading(key: str, readings: dict[str, np.ndarray]) -> np.ndarray:
    """Choose the order of day, month and year.

    Within one day it makes no difference, unless the clock changes on that day. Across midnight,
    only one order continues without a jump. The year is taken to come first only if that alone
    avoids a jump.
    """
    most = max(np.isfinite(times).sum() for times in readings.values())
    readings = {name: times for name, times in readings.items() if np.isfinite(times).sum() == most}
    ordered = {name: np.sort(times[np.isfinite(times)]) for name, times in readings.items()}
    unbroken = [name for name in readings if np.diff(ordered[name]).max(initial=0) < DAY / 2]
    names = unbroken or [name for name in readings if name[:2] != "%y"] or [*readings]
    first, *others = (readings[name] - ordered[name][:1].sum() for name in names)
    if all(np.allclose(first, times, rtol=0, atol=1e-3, equal_nan=True) for times in others):
        return max((readings[name] for name in names), key=may_change_clock)
    raise LeaseError(
        f"In {key!r}, the day and the month could be either way round. Pass --time-format with "
        f"{' or '.join(names)} for the date, and the clock's format after it, such as %H:%M:%S."
    )


def _in_zones(key: str, seconds: np.ndarray, zones: pa.Array) -> Stamps:
    """Apply each stamp's zone. One name on all stamps says nothing about daylight saving."""
    codes, distinct = cells.distinct(pa.chunked_array([zones]))
    names = distinct.to_pylist()
    if not names or (len(names) == 1 and not re.search(r"\d|^(Z|UTC|GMT)$", names[0])):
        is_place = bool(names) and "/" in names[0]
        return Stamps(key, seconds, "local", names[0].strip("[]") if is_place else None)
    offsets = [zone_offset(name) for name in names]
    if None in offsets:
        raise LeaseError(
            f"{key!r} names the time zone {names[offsets.index(None)]!r}, which is unknown. Write "
            "offsets such as -05:00, or remove the names and pass --time-zone."
        )
    return Stamps(key, seconds - np.array([*offsets, np.nan])[codes], "absolute")
