"""Finding the column or columns that hold a table's time."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pandas as pd

from lease_envs.base.errors import LeaseError
from lease_envs.data.assembly import cells
from lease_envs.data.assembly.spacing import spacing
from lease_envs.data.assembly.stamps import UNITS, Stamps, form_of, in_seconds, joined, parse_stamps
from lease_envs.data.readers.log import Cells, Column

_TIME = r"(?i)[%_]*(time|time[ _]?stamp|date[ _]?time)"
_UNIT = rf"(\s*[_(\[ .]\s*({'|'.join(UNITS)})[)\]]?)?"
_CERTAIN_NAME = re.compile(_TIME + _UNIT)
_POSSIBLE_NAME = re.compile(rf"{_TIME}[ _(\[].*")
"""A name such as `time left` is the time only if its values rise."""
_SHORT_NAME = re.compile(
    rf"(t|(?i:ts|secs?|seconds|(.*\.)?stamp|(sim|elapsed|epoch|unix)([ _]?time)?)){_UNIT}"
)
"""A name such as `t` is the time only if its values are evenly spaced."""
_COUNTER = re.compile(r"(?i)(time_?)?step|index|(frame|sample)(_index)?")
_CALENDAR = re.compile(r"(?i)year|month|day|(hour|minute|second)s?")
_FRACTIONS = {
    re.compile(r"(?i)millitm|milliseconds?"): 1e-3,
    re.compile(r"(?i)(.*[._])?n(ano)?secs?"): 1e-9,
}
"""The names of columns that count within the second of the stamp."""


def is_certain_time(key: str, column: Column) -> bool:
    """Return whether a column holds dates, or has a name that means the time and nothing else."""
    name = re.sub(r"( \(again\))+$|\.\d+$", "", key)
    return column.dtype.kind in "mM" or _CERTAIN_NAME.fullmatch(name) is not None


def time_columns(columns: Mapping[str, Column]) -> list[str]:
    """List the columns that may hold the time: dates first, then numbers with a time-like name."""
    scalars = {key: column for key, column in columns.items() if not column.shape}
    dates = [key for key, column in scalars.items() if column.dtype.kind in "mM"]
    dates.sort(key=lambda key: not _CERTAIN_NAME.fullmatch(key))
    patterns = (_CERTAIN_NAME, _POSSIBLE_NAME, _SHORT_NAME, _COUNTER, _CALENDAR, *_FRACTIONS)
    named = [key for pattern in patterns for key in filter(pattern.fullmatch, scalars)]
    return [*dict.fromkeys(dates + named)]


def find_stamps(
    candidates: Mapping[str, Cells],
    columns: Mapping[str, Column],
    named: str | None,
    spelling: str | None,
) -> Stamps | None:
    """Parse the time column, which is `named` or else chosen among the candidates.

    A column of dates is joined with one of clock times. A column that hardly changes, such as the
    start of the export, is passed over.
    """
    dated = {key for key in candidates if columns[key].dtype.kind in "mM"}
    choices = {key: (key, values) for key, values in candidates.items()}
    forms = {key: form_of(values) for key, values in candidates.items() if key in dated}
    pair = [_first_of(forms, form, named) for form in ("date", "clock")]
    if pair[0] and pair[1]:
        both = f"{pair[0]} + {pair[1]}", joined(candidates[pair[0]], candidates[pair[1]])
        choices |= {pair[0]: both, pair[1]: both}

    def parse(key: str) -> Stamps:
        title, values = choices[key]
        return _with_fraction(parse_stamps(title, values, columns[key], spelling), candidates)

    if named:
        return parse(named)
    if not dated and (calendar := _from_calendar(candidates)):
        return calendar
    for key in candidates.keys() - dated:
        if not _is_time(key, candidates[key]):
            del choices[key]
    counts = {key: _count_distinct(values) for key, (_, values) in choices.items()}
    finest = max(counts.values(), default=0)
    if finest > 1:
        return parse(next(key for key in counts if counts[key] > finest / 2))
    return _from_counter(candidates)


def _amounts(values: Cells) -> np.ndarray:
    """Parse a column that may have nothing to do with the time. One of words gives only NaN."""
    with suppress(LeaseError):
        return cells.numbers("", values, cells.has_decimal_commas([values])).astype(float)
    return np.full(len(values), np.nan)


def _moves(values: Cells) -> np.ndarray:
    """Return the changes between rows, without those of zero."""
    moves = np.diff(_amounts(values))
    return moves[abs(moves) > 0]


def _is_time(key: str, values: Cells) -> bool:
    """Return whether a column that holds no dates counts the time."""
    if _CERTAIN_NAME.fullmatch(key):
        return True
    if not (_POSSIBLE_NAME.fullmatch(key) or _SHORT_NAME.fullmatch(key)):
        return False
    moves = _moves(values)
    if _POSSIBLE_NAME.fullmatch(key):
        return bool((moves > 0).sum() > 2 * (moves < 0).sum())
    return len(moves) > 2 and max(spacing(moves).share, spacing(-moves).share) > 0.9


def _from_calendar(candidates: Mapping[str, Cells]) -> Stamps | None:
    """Join columns of the year, month, day, hour and so on."""
    keys = {key.lower().rstrip("s"): key for key in filter(_CALENDAR.fullmatch, candidates)}
    if not keys.keys() >= {"year", "month", "day", "hour"}:
        return None
    parts = pd.DataFrame({part: _amounts(candidates[key]) for part, key in keys.items()})
    seconds = in_seconds(pd.to_datetime(parts, errors="coerce").to_numpy())
    return Stamps(" + ".join(keys.values()), seconds, "local") if (seconds > 0).any() else None


def _from_counter(candidates: Mapping[str, Cells]) -> Stamps | None:
    """Count the rows backwards if a column such as `step` does."""
    for key in filter(_COUNTER.fullmatch, candidates):
        if (_moves(candidates[key]) == -1).sum() > len(candidates[key]) / 2:
            rows = Stamps.of_rows(len(candidates[key]))
            return rows._replace(seconds=rows.seconds[::-1])
    return None


def _with_fraction(stamps: Stamps, candidates: Mapping[str, Cells]) -> Stamps:
    """Add a column of milliseconds or nanoseconds to stamps of whole seconds."""
    for pattern, size in _FRACTIONS.items():
        for key in [key for key in candidates if pattern.fullmatch(key) and key != stamps.key]:
            fractions = _amounts(candidates[key]) * size
            if not (stamps.seconds % 1 > 0).any() and (fractions < 1).mean() > 0.99:
                seconds = stamps.seconds + fractions
                return stamps._replace(key=f"{stamps.key} + {key}", seconds=seconds)
    return stamps


def _first_of(forms: Mapping[str, str], form: str, preferred: str | None) -> str | None:
    keys = [key for key in forms if forms[key] == form]
    return preferred if preferred in keys else next(iter(keys), None)


def _count_distinct(values: Cells) -> int:
    """Count the distinct stamps in a sample from both ends of the column."""
    rows = np.r_[:20_000, len(values) - 20_000 : len(values)].clip(0, len(values) - 1)
    return len(cells.distinct(cells.taken(values, rows))[1]) if len(values) else 0
