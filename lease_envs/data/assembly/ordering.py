"""Putting a table's records in order of time, with one value for each run, instant and channel.

Rows that repeat one another are merged. Rows that contradict one another need an explanation: a
change of the clock, a time that restarts with each run, a column that tells the runs apart, or
stamps that are coarser than the steps. Without one, the table is refused.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import listing
from lease_envs.data.account import FILTERED, Account
from lease_envs.data.assembly import cells
from lease_envs.data.assembly.daylight_saving import true_time
from lease_envs.data.assembly.layouts import Records, Table
from lease_envs.data.assembly.spacing import GAP, spacing
from lease_envs.data.assembly.stamps import DAY, Stamps
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers.log import FLAGS, SECTION, natural_order

_SAMPLE = 5000


class _Sorted(NamedTuple):
    records: Records
    """In order of series, run and time."""
    repeats: np.ndarray
    """[R]: true where a record is of the same instant as the one before."""
    clashes: np.ndarray
    """[R]: true where it contradicts an earlier one."""


def _groups(records: Records) -> np.ndarray:
    last_run = records.runs.max(initial=0)
    return records.series * (last_run + 1) + records.runs if last_run else records.series


def _grouped(records: Records) -> Records:
    """Sort by series and run, and keep the order within each."""
    groups = _groups(records)
    is_sorted = (np.diff(groups) >= 0).all()
    return records if is_sorted else records.take(np.argsort(groups, kind="stable"))


def _intervals(records: Records) -> np.ndarray:
    """Return the time [R] since the previous record of the same series and run, or NaN."""
    intervals = np.diff(records.times, prepend=np.nan)
    intervals[1:][np.diff(_groups(records)) != 0] = np.nan
    return intervals


def _busiest(records: Records) -> np.ndarray:
    """Mark the records [R] of the series that has most."""
    return records.series == np.bincount(records.series).argmax()


def _sorted(records: Records) -> _Sorted:
    records = _grouped(records)
    intervals = _intervals(records)
    crowded = np.zeros(len(intervals), bool)
    if (intervals < 0).any():
        period, share = spacing(intervals[_busiest(records)])
        stretches = np.cumsum(intervals < 0)
        order = np.lexsort((records.times, _groups(records)))
        records = records.take(order)
        intervals = _intervals(records)
        if share > 0.75:  # Stamps with jitter overlap without being equal.
            crowded = (intervals > 0) & (intervals < 0.75 * period) & _busiest(records)
            crowded[1:] &= np.diff(stretches[order]) != 0
    repeats = intervals == 0
    if repeats.any():
        starts = np.flatnonzero(~repeats)
        for values in records.values.values():
            crowded |= repeats & _differs(values, starts)[np.cumsum(~repeats) - 1]
    return _Sorted(records, repeats, crowded)


def _differs(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Mark the instants, which begin at `starts`, that have two different values."""
    known = np.where(np.isfinite(values), values, np.nan).reshape(len(values), -1)
    return np.any(np.fmin.reduceat(known, starts) < np.fmax.reduceat(known, starts), axis=1)


def in_order(table: Table, options: ReadOptions, account: Account) -> Table:
    """Return the table with its records sorted by series, run and time, and no instant twice."""
    table = _oriented(_with_stamps(table, account), account)
    if table.stamps.kind == "local":
        table = _in_true_time(table, options.time_zone or table.stamps.zone, account)
    elif options.time_zone and table.stamps.kind != "absolute":
        raise LeaseError("--time-zone needs a time column with dates. Name one, or leave it out.")
    found = _sorted(table.records)
    if found.clashes.any():
        table, found = _explained(table, found, options, account)
    elif _alternates(table, found.records) and (split := _by_column(table, found, account)):
        table, found = split
    elif count := _interleaved_series(table, found.records):
        warn(
            f"Every reading jumps from row to row, and returns after {count} rows. If the rows "
            f"are of {count} plants or zones in turn, add a column that tells them apart."
        )
    elif (_intervals(table.records) < 0).any():
        account.notes.append("The rows were not in order of time, and are sorted.")
    account.merged["the same instant again"] += int(found.repeats.sum())
    records = found.records.take(~found.repeats)
    if found.repeats.any():
        starts = np.flatnonzero(~found.repeats)
        values = {key: np.fmin.reduceat(v, starts) for key, v in found.records.values.items()}
        records = replace(records, values=values)
    return replace(table, records=records)


def _with_stamps(table: Table, account: Account) -> Table:
    """Drop the records that have no place: no stamp or, in a long table, no episode."""
    records = table.records
    for lacking, kept in (
        ("time", ~np.isnan(records.times)),
        ("episode", (records.runs >= 0) | np.isnan(records.times)),
    ):
        if count := int((~kept).sum()):
            account.dropped[f"no {lacking}"] += count
            first = records.rows[~kept].min()
            warn(f"Left out {count:,} rows with no {lacking} (first: row {first}).")
    records = records.take(~np.isnan(records.times) & (records.runs >= 0))
    counts = np.bincount(records.series, minlength=max(len(table.tags), 1))
    if not counts.all():
        whose = f" of {table.tags[counts.argmin()]!r}" if table.tags else ""
        raise LeaseError(
            f"No row{whose} has a time in {table.stamps.key!r}, and an episode if there are any. "
            "Fill them in, or leave it out."
        )
    return replace(table, records=_grouped(records))


def _oriented(table: Table, account: Account) -> Table:
    """Reverse a table that has its newest row first."""
    records = table.records
    intervals = _intervals(records)
    backs = (intervals < 0).sum()
    if backs > (intervals > 0).sum():
        records = records.take(np.arange(len(intervals))[::-1])
        if backs > 2 * (intervals > 0).sum():
            account.notes.append("The newest row came first, so the rows are reversed.")
    if backs > len(intervals) / 10 and table.names is not None and records.runs.any():
        # The order in which such a file first mentions its episodes means nothing.
        names = table.names.tolist()
        order = sorted(range(len(names)), key=lambda index: natural_order(names[index]))
        records = replace(records, runs=np.argsort(order)[records.runs])
    if table.tags and table.stamps.kind == "clock" and np.ptp(records.times) > DAY / 2:
        steps = np.diff(records.times[np.argsort(records.rows)])
        if (steps < 0).any() and (steps > 0).any() and not records.runs.any():
            raise LeaseError(
                f"{table.stamps.key!r} has no dates, so the day of each row is unknown. Add the "
                "dates, or sort the rows by time."
            )
    return replace(table, records=_grouped(records))


def _originals(records: Records) -> np.ndarray:
    """Return the positions of the records that are no copy of an earlier one."""
    instants = pd.DataFrame({"group": _groups(records), "time": records.times})
    shared = np.flatnonzero(instants.duplicated(keep=False))
    is_copy = np.zeros(len(instants), bool)
    if shared.size:
        rows = np.column_stack([instants.iloc[shared], *records.take(shared).values.values()])
        is_copy[shared] = pd.DataFrame(rows).duplicated()
    return np.flatnonzero(~is_copy)


def _in_true_time(table: Table, zone: str | None, account: Account) -> Table:
    records = table.records
    groups = _groups(records)
    is_reversed = (np.diff(records.rows)[np.diff(groups) == 0] < 0).any()
    order = -records.rows if is_reversed else records.rows
    found = true_time(records.times, groups, order, cache(lambda: _originals(records)), zone)
    if found is None:
        return table
    if not zone:
        account.notes.append(
            f"The clock changes for daylight saving as in {found.zone}, and is converted to true "
            "time (see --time-zone)."
        )
    values = records.values
    if found.undecided.any():
        warn(
            f"The clock repeats an hour for daylight saving, and the order of "
            f"{found.undecided.sum():,} rows does not show which pass is theirs. Their values "
            "count as missing."
        )
        values = {key: column.copy() for key, column in values.items()}
        for column in values.values():
            column[found.undecided] += cells.FAILED_READING  # An empty cell stays empty.
    return replace(table, records=replace(records, times=found.seconds, values=values))


def _explained(
    table: Table, found: _Sorted, options: ReadOptions, account: Account
) -> tuple[Table, _Sorted]:
    """Find why rows contradict one another, and separate them accordingly."""
    explanations = (
        [_by_column, _by_restart] if table.tags else [_by_restart, _by_coarse, _by_column]
    )
    if table.chosen.parts.get("episode") == SECTION:
        explanations.insert(0, _by_section)
    for explain in explanations:
        if explained := explain(table, found, account):
            return explained

    records = found.records
    place = int(found.clashes.argmax())
    pair = slice(place - 1, place + 1)
    differing = [
        signal.name
        for signal in table.signals.values()
        if signal.series in (None, records.series[place])
        and _differs(records.values[signal.column][pair], np.zeros(1, int)).any()
    ]
    first, second = sorted(records.rows[pair])
    what = listing(dict.fromkeys(differing), 3) if differing else "a channel"
    cause = "runs back, so that" if (_intervals(table.records) < 0).any() else "repeats, so that"
    hint = next((key for key, _ in _splitting_columns(table, found)), "COLUMN")
    dated = " If the clock was changed, pass --time-zone." * (table.stamps.kind == "local")
    coarse = " If the stamps are only coarse, pass --time none and --rate." * (not table.tags)
    raise LeaseError(
        f"The time {table.stamps.key!r} {cause} rows {first} and {second} give two different "
        f"values of {what} for the same instant. If they are of different runs or plants, name "
        f"the column that tells them apart with --episode {hint} or --where. Otherwise remove "
        f"one of each such pair.{dated * (not options.time_zone)}{coarse}"
    )


def _by_section(table: Table, found: _Sorted, account: Account) -> tuple[Table, _Sorted] | None:
    """Take each repetition of the header as a run, unless the sections mostly repeat rows."""
    separated = _sorted(replace(table.records, runs=table.records.labels))
    return None if separated.clashes.any() or _mostly_agree(found) else (table, separated)


def _mostly_agree(found: _Sorted) -> bool:
    """Return whether the rows of equal instants mostly agree, as overlapping exports do."""
    series = found.records.series
    clashes, repeats = (np.bincount(series, mask) for mask in (found.clashes, found.repeats))
    return bool(((clashes < repeats / 2) | (clashes == 0)).all())


def _by_restart(table: Table, found: _Sorted, account: Account) -> tuple[Table, _Sorted] | None:
    """Begin a new run wherever the time starts again."""
    records = table.records
    intervals = _intervals(records)
    flagged = np.zeros(len(intervals), bool)
    for part in () if table.tags else filter(table.chosen.parts.__contains__, FLAGS):
        flag = records.values[table.chosen.parts[part]] == 1
        flagged |= flag if part == "starts" else np.roll(flag, 1)
    restarts = (intervals < 0) | ((intervals == 0) & flagged)
    own = intervals[_busiest(records) & ~restarts]
    if not restarts.any() or spacing(own)[1] < 0.5 or (_mostly_agree(found) and not flagged.any()):
        return None
    groups = _groups(records)
    if table.stamps.has_dates:  # A date that goes only part of the way back is a faulty clock.
        start = pd.Series(records.times).groupby(groups).transform("min").to_numpy()
        is_at_start = records.times - start <= -intervals / 10
        if (restarts & ~is_at_start & ~flagged).any():
            return None
    numbers = pd.Series(restarts).groupby(groups).cumsum()
    counts = numbers.groupby([records.runs, records.series]).max()
    if counts.groupby(level=0).nunique().max() > 1:
        return None
    runs = np.unique(records.runs * len(numbers) + numbers.to_numpy(), return_inverse=True)[1]
    separated = _sorted(replace(records, runs=runs))
    return None if separated.clashes.any() else (table, separated)


def _readings(table: Table, records: Records) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the positions and the values of the first records of some readings."""
    for key in [*dict.fromkeys(source.key for source in table.chosen.observed)][:20]:
        signal = table.signals[key]
        start, stop = np.searchsorted(records.series, np.arange(2) + (signal.series or 0))
        places = np.arange(start, min(stop, start + _SAMPLE))
        values = records.values[signal.column][places].reshape(len(places), -1)[:, 0]
        yield places[np.isfinite(values)], values[np.isfinite(values)]


def _roughness(values: np.ndarray, lag: int) -> float:
    """Return the mean distance between values that are `lag` rows apart."""
    return float(abs(values[lag:] - values[:-lag]).mean()) if len(values) > 2 * lag else np.nan


def _alternates(table: Table, records: Records) -> bool:
    """Return whether a reading is much nearer to its value some rows ago than to its last one."""
    return any(
        _roughness(values, lag) < _roughness(values, 1) / 4
        for _, values in _readings(table, records)
        for lag in range(2, 13)
    )


def _interleaved_series(table: Table, records: Records) -> int | None:
    """Return the number of rows after which all readings come back, if they jump in between."""
    moving = [values for _, values in _readings(table, records) if _roughness(values, 1) > 0]
    for lag in range(2, 5) if moving and len(moving[0]) >= 100 else ():
        if all(_roughness(values, lag) < _roughness(values, 1) / 4 for values in moving):
            return lag
    return None


def _by_coarse(table: Table, found: _Sorted, account: Account) -> tuple[Table, _Sorted] | None:
    """Spread out rows that share a whole second or minute, if they continue one another."""
    records = table.records
    intervals = _intervals(records)
    shared = intervals == 0
    if shared.sum() < max(3, len(shared) / 200) or (intervals < 0).mean() > 0.1:
        return None
    tick = float(np.median(intervals[intervals > 0])) if (intervals > 0).any() else DAY
    per_stamp = max(round(len(shared) / (~shared).sum()), 2)
    if (tick not in (1, 60) and tick < DAY) or _mostly_agree(found):
        return None
    ratios = []
    for places, values in _readings(table, records):
        moves = abs(np.diff(values))
        within = shared[places[1:]]
        if moves.any() and within.any() and not within.all():
            if moves[within].mean() > 2 * moves[~within].mean():
                return None
            ratios.append(_roughness(values, 1) / (_roughness(values, per_stamp) or 1e-30))
    if not ratios or not np.max(ratios) < 1.1 or (min(ratios) > 0.9 and per_stamp < 10):
        return None
    if tick >= DAY:
        stamps = Stamps.of_rows(len(shared))
        table = replace(table, stamps=stamps)
        return table, _sorted(replace(records, times=stamps.seconds))
    period = intervals[(intervals >= 0) & (intervals <= tick)].mean()
    # A row that is stamped a second early or late makes a step of two seconds, next to one of none.
    next_to_shared = np.roll(shared, 1) | np.roll(shared, -1)
    longest = tick * np.where(next_to_shared & (period > tick / GAP), 2, 1)
    is_step = (intervals >= 0) & (intervals <= longest)
    # The first and the last stamp may have only some of their rows.
    changes = np.flatnonzero(intervals > 0)
    whole = slice(changes[0] + 1, changes[-1] + 1) if len(changes) > 1 else slice(None)
    period = intervals[whole][is_step[whole]].mean()
    times = np.cumsum(np.where(is_step, period, 2 * (tick + period)))
    account.notes.append(
        f"Several rows share each stamp, and are taken as steps of {period:.4g} s."
    )
    return table, _sorted(replace(records, times=times))


def _splitting_columns(table: Table, found: _Sorted) -> Iterator[tuple[str, Records]]:
    """Yield each other column that removes all contradictions, with the records split by it."""
    records = table.records
    place = int(found.clashes.argmax())
    for key, column in table.other_columns():
        pair = cells.as_text(cells.taken(column, found.records.rows[[place - 1, place]]))
        if found.clashes.any() and pair[0] == pair[1]:
            continue
        codes, names = cells.episode_names(cells.taken(column, records.rows))
        if not 1 < len(names) <= _busiest(records).sum() / 2 or (codes < 0).any():
            continue
        runs = np.unique(records.runs * len(names) + codes, return_inverse=True)[1]
        split = replace(records, runs=runs)
        tags_in_runs = np.bincount(np.unique(_groups(split)) % (runs.max() + 1))
        if tags_in_runs.max() >= len(table.tags) and not _sorted(split).clashes.any():
            yield key, split


def _by_column(table: Table, found: _Sorted, account: Account) -> tuple[Table, _Sorted] | None:
    """Separate the runs by a column that makes each of them evenly sampled."""
    for key, records in _splitting_columns(table, found):
        separated = _sorted(records).records
        tested = [name for name, own in table.filters.items() if own.key == key]
        is_smoother = found.clashes.any() or not _alternates(table, separated)
        if not is_smoother or not (tested or _is_evenly_sampled(separated)):
            continue
        for name in tested:
            wanted = table.filters[name].meets(records.values[name])
            account.dropped[f"other values of {key!r}, {FILTERED}"] += int((~wanted).sum())
            records = records.take(wanted)
        column = next(values for own, values in table.other_columns() if own == key)
        codes, names = cells.episode_names(cells.taken(column, records.rows))
        if len(names) > 1:
            warn(
                f"The rows belong to {len(names):,} series, which {key!r} tells apart. Each is "
                f"taken as its own episode. To use one alone, pass --where {key}=VALUE."
            )
            table, labels = _named_by(table, records.labels, codes, names, key)
            records = replace(records, labels=labels)
        records = replace(records, runs=np.unique(records.runs, return_inverse=True)[1])
        return _with_stamps(replace(table, records=records), account), _sorted(records)
    return None


def _is_evenly_sampled(records: Records) -> bool:
    own = _busiest(records)
    intervals = _intervals(records)[own]
    period, _ = spacing(intervals)
    runs = records.runs[own]
    even = np.bincount(runs, abs(intervals - period) < period / 4)
    counts = np.bincount(runs, intervals > 0)
    return bool(((even >= np.maximum(counts / 2, 1)) | (np.bincount(runs) == 0)).all())


def _named_by(
    table: Table, labels: np.ndarray, codes: np.ndarray, names: np.ndarray, key: str
) -> tuple[Table, np.ndarray]:
    """Name the episodes after a splitting column, and after their own names if they have any."""
    if table.names is not None:
        if labels.max() <= 0:
            return table, labels
        pairs, indices = np.unique(np.c_[codes, labels], axis=0, return_inverse=True)
        own, first = (
            [f"{n:g}" if isinstance(n, float) else n for n in x] for x in (table.names, names)
        )
        names = np.array([f"{first[code]}/{own[label]}" for code, label in pairs])
        codes = np.where(labels < 0, -1, indices.ravel())
    chosen = replace(table.chosen, parts={"episode": key, **table.chosen.parts})
    return replace(table, names=names, chosen=chosen), codes
