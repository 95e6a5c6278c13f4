"""The one time axis of a table: evenly spaced steps, and each channel's value at each of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import matching
from lease_envs.data.account import Account
from lease_envs.data.assembly import holding
from lease_envs.data.assembly.cells import FAILED_READING
from lease_envs.data.assembly.layouts import EPISODE, Signal, Table
from lease_envs.data.assembly.selection import unknown_name
from lease_envs.data.assembly.spacing import GAP, find_gaps, on_steps, other_rate, rate_of, spacing
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers.log import FLAGS
from lease_envs.data.transitions import check_size

SILENCE = 10
"""When resampling, it is a gap if nothing is written for this many times the usual interval."""
_SHORTEST_HELD_RUN = 10
"""In a shorter run of a wide table, empty cells cannot show that a reading is written slowly."""


class Steps(NamedTuple):
    """A table's S steps, run after run."""

    values: dict[str, np.ndarray]
    """Each [S, ...], by the keys of `Table.signals`. A missing value is not finite."""
    held: dict[str, np.ndarray]
    """For the keys that have any, the steps [S] that keep an earlier value."""
    labels: np.ndarray
    """[S]: the index of the episode's name, or -1."""
    numbers: np.ndarray
    """[S]: the step's number within its episode."""
    rows: np.ndarray
    """[S]: the step's row in the source, or the last row before it."""
    weights: np.ndarray
    """[S]: how many of the source's rows the step uses."""
    gaps: np.ndarray
    """[S]: true on the steps after which time jumps or starts again."""
    rate: float | None


@dataclass(frozen=True)
class _Axis:
    """All runs laid end to end on one line of time, well apart."""

    starts: np.ndarray
    """Where each run begins."""
    is_one_history: bool
    """Whether the runs follow one another in time, so that a value holds from one to the next."""
    steps: np.ndarray
    period: float

    def run_at(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, places, side="right") - 1

    def intervals(self, places: np.ndarray) -> np.ndarray:
        """Return the intervals between sorted places, with NaN between runs."""
        intervals = np.diff(places)
        firsts = np.searchsorted(places, self.starts[1:])
        intervals[firsts[(firsts > 0) & (firsts < len(places))] - 1] = np.nan
        return intervals

    @cached_property
    def runs(self) -> np.ndarray:
        return self.run_at(self.steps)

    @cached_property
    def index(self) -> pd.Index:
        return pd.Index(self.steps)

    def step_of(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first step that sees each write, or S, and the write's place in steps.

        A write counts from the next step on. But a logger scans its channels one after another, so
        a channel that is always written close to the steps counts at the nearest.
        """
        slack = 1e-3 * self.period
        found = self.index.get_indexer(pd.Index(places - slack), method="backfill")
        found = np.where(found < 0, len(self.steps), found)
        is_exact = abs(self.steps.take(found, mode="clip") - places) <= slack
        if is_exact.mean() < 0.75:
            nearest = self.index.get_indexer(pd.Index(places), method="nearest")
            distances = abs(self.steps[nearest] - places) / self.period
            own_period, share = spacing(self.intervals(places))
            is_scanned = share >= 0.75 and abs(own_period / self.period - 1) < 0.05
            if is_scanned or (distances < 0.1).all():
                is_exact = distances <= 0.5
                found = np.where(is_exact, nearest, found)
        between = found - (self.steps.take(found, mode="clip") - places) / self.period
        return found, np.where(is_exact | (found == len(self.steps)), found, between)


def _laid_out(table: Table, rate: float | None) -> tuple[_Axis, np.ndarray]:
    """Return an axis that has no steps yet, and each record's place on it."""
    records = table.records
    if not records.runs.any():
        start = records.times.min()
        return _Axis(np.array([-np.inf]), True, np.zeros(0), np.nan), records.times - start
    spans = pd.Series(records.times).groupby(records.runs).agg(["min", "max"])
    by_time = spans.sort_values("min")
    is_one_history = bool((by_time["min"].to_numpy()[1:] > by_time["max"].to_numpy()[:-1]).all())
    spans = by_time if is_one_history else spans
    lengths = (spans["max"] - spans["min"]).to_numpy()
    margin = np.ceil(np.median(lengths) + 1 + 2 / (rate or 1))
    offsets = np.cumsum(np.append(0, np.ceil(lengths[:-1]) + 2 * margin))
    position = spans.index.get_indexer(pd.Index(records.runs))
    places = records.times - spans["min"].to_numpy()[position] + offsets[position]
    return _Axis(offsets - margin, is_one_history, np.zeros(0), np.nan), places


class _Writes:
    """Finds the records in which each signal has a value, in order of their places."""

    def __init__(self, table: Table, places: np.ndarray) -> None:
        self._records = table.records
        self._places = places
        self._bounds = np.searchsorted(table.records.series, np.arange(len(table.tags) + 2))

    def of(self, signal: Signal) -> np.ndarray | slice:
        if signal.series is None:
            return np.argsort(self._places, kind="stable")
        start, stop = self._bounds[signal.series : signal.series + 2]
        values = self._records.values[signal.column][start:stop]
        empty = (
            np.isnan(values.reshape(len(values), -1)).all(axis=1)
            if values.ndim > 1
            else np.isnan(values)
        )
        return start + np.flatnonzero(~empty) if empty.any() else slice(start, stop)


def _uneven(table: Table, problem: str) -> LeaseError:
    if table.stamps.kind == "rows":
        return LeaseError("The rows are not evenly filled. Name their --time column.")
    return LeaseError(
        f"The stamps in {table.stamps.key!r} are not evenly spaced: {problem}. Pass --rate, the "
        "steps a second to resample them to, or keep a part that is even."
    )


def _logged_steps(table: Table, axis: _Axis, every: np.ndarray, fastest: np.ndarray) -> _Axis:
    """Take the steps from the instants at which the fastest channel was sampled."""
    period, share = spacing(axis.intervals(fastest))
    is_paced = share >= 0.75 and len(fastest) > (not table.tags) * 3
    if table.stamps.kind == "rows" and not (is_paced and (every[-1] - fastest[-1]) < 2 * period):
        return replace(axis, steps=every, period=spacing(axis.intervals(every)).period)
    is_even = not (axis.intervals(every) < period / GAP).any()
    instants = fastest if is_paced and not is_even else every
    intervals = axis.intervals(instants)
    period, share = spacing(intervals)
    if np.isnan(period):
        return replace(axis, steps=every, period=1.0)
    if share < 1 and (other := other_rate(intervals, period)):
        row = f"from about step {other[0]:,} they take {other[1]:.4g} s"
        raise _uneven(table, f"most steps take {period:.4g} s, but {row}")
    kept = on_steps(instants, period)
    intervals = axis.intervals(instants[kept])
    short_gaps = find_gaps(intervals, period) & (intervals < SILENCE * period)
    is_ragged = short_gaps.sum() > max(len(intervals) / 5, 5) or (~kept).sum() > max(
        kept.sum() / 4, 1
    )
    if is_ragged or (share < 0.4 and len(intervals) > 2):
        low, high = np.nanquantile(axis.intervals(instants), [0.1, 0.9])
        raise _uneven(table, f"they are from {low:.4g} to {high:.4g} s apart")
    steps = instants[kept]
    if instants is not every:  # Where the fastest channel lacks a sample, others may have one.
        before = (np.searchsorted(steps, every, side="right") - 1).clip(0)
        counts = (every - steps[before]) / period
        next_step = np.append(steps[1:], np.inf)[before]
        fills = (abs(counts - counts.round()) < 0.1) & (counts.round() != 0)
        fills &= (next_step - every > period / GAP) & (
            axis.run_at(every) == axis.run_at(steps[before])
        )
        extra = every[fills]
        steps = np.union1d(steps, extra[np.diff(extra, prepend=-np.inf) > period / GAP])
    return replace(axis, steps=steps, period=period)


def _resampled_steps(
    table: Table, axis: _Axis, every: np.ndarray, firsts: np.ndarray, rate: float
) -> _Axis:
    """Lay a grid over each stretch of the logs, in phase with the last channel's first value."""
    period = 1 / rate
    waits = axis.intervals(every)
    usual = np.nanquantile(waits, 0.9) if np.isfinite(waits).any() else 0
    breaks = np.flatnonzero(~(waits <= SILENCE * max(period, usual))) + 1
    begins = every[np.append(0, breaks)]
    ends = every[np.append(breaks, len(every)) - 1]
    anchors = begins.copy()
    np.maximum.at(anchors, np.searchsorted(begins, firsts, side="right") - 1, firsts)
    begins = anchors - np.floor((anchors - begins) * rate + 1e-3) * period
    counts = np.floor((ends - begins) * rate + 1e-3).astype(np.int64) + 1
    check_size(int(counts.sum()), len(table.chosen.observed), len(table.chosen.acted))
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return replace(axis, steps=np.repeat(begins, counts) + within * period, period=period)


def _with_steps(
    table: Table, axis: _Axis, places: np.ndarray, writes: list[np.ndarray], options: ReadOptions
) -> _Axis:
    """Find the steps. `writes` holds the places at which each channel has a value."""
    every = np.sort(pd.unique(places)) if table.tags else places
    fastest = max(writes, key=len)
    # Rows with end flags or next observations are steps already.
    are_steps = bool(table.chosen.following or table.chosen.parts.keys() & {*FLAGS})
    if options.rate is None or table.stamps.kind == "rows" or (are_steps and not table.tags):
        return _logged_steps(table, axis, every, fastest)
    if not table.tags:
        try:
            logged = _logged_steps(table, axis, every, fastest)
        except LeaseError:
            pass
        else:
            if table.stamps.kind == "unitless" or abs(logged.period * options.rate - 1) < 0.1:
                return logged
    firsts = [own[np.diff(axis.run_at(own), prepend=-1) > 0] for own in writes]
    return _resampled_steps(table, axis, every, np.concatenate(firsts), options.rate)


def _last_of_each(found: np.ndarray, count: int) -> np.ndarray:
    """Return the last write [S] that each step is the first to see, or -1."""
    latest = np.full(count + 1, -1)
    latest[found] = np.arange(len(found))
    return latest[:count]


def _value_at_steps(
    axis: _Axis, places: np.ndarray, values: np.ndarray, pieces: np.ndarray, holds: bool | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a signal's value at each step and, if it holds, the steps that keep an earlier one.

    `pieces` [S] numbers the stretches in which no episode ends. `holds` is None to infer it.
    """
    count = len(axis.steps)
    if not len(places):
        return np.full((count, *values.shape[1:]), np.nan), None
    if np.array_equal(places, axis.steps):
        return values, None
    found, in_steps = axis.step_of(places)
    fresh = _last_of_each(found, count)
    latest = np.maximum.accumulate(fresh)
    runs = axis.run_at(places) * (not axis.is_one_history)
    known = (latest >= 0) & (runs[latest] == axis.runs * (not axis.is_one_history))
    ages = np.arange(count) - in_steps[latest]
    is_fresh = known & (fresh >= 0) & (ages < 1)
    if is_fresh.all():
        return values[latest], None

    lifetimes = np.full(len(places), np.inf) if holds else None
    if holds is None and values.ndim == 1:
        own_pieces = pieces.take(found, mode="clip")
        ends = np.searchsorted(axis.runs * (not axis.is_one_history), runs, side="right")
        until = np.minimum(np.append(found[1:], count), ends)
        silences = np.maximum(until - found, 0)
        # How often a failure is reported says nothing about how often values are.
        is_value = np.isfinite(values)
        joined = (np.diff(own_pieces) == 0) & is_value[:-1] & is_value[1:]
        coverage = (is_fresh & is_value[latest]).mean()
        lifetimes = holding.lifetimes(in_steps, values, joined, silences, coverage)
    aligned = values[latest]
    if lifetimes is None:
        aligned[~is_fresh] = np.nan
        return aligned, None
    if np.isfinite(lifetimes).any() or holds is None:
        known &= is_fresh | (ages < lifetimes[latest])
    aligned[~known] = FAILED_READING
    return aligned, known & ~is_fresh & np.isfinite(aligned)


def _stated_holds(table: Table, options: ReadOptions) -> dict[str, bool | None]:
    """Return whether each signal holds, as far as its kind or `--hold` says."""
    names = [signal.name for signal in table.signals.values()]
    is_none = [*options.hold] == ["none"]
    stated = set()
    for pattern in () if is_none else options.hold:
        if not (found := matching(names, pattern.strip())):
            raise unknown_name(dict.fromkeys(names), pattern, "--hold")
        stated.update(found)
    of_one_step = {*table.chosen.parts.values(), *(s.key for s in table.chosen.following)}
    holds: dict[str, bool | None] = {}
    for key, signal in table.signals.items():
        if signal.name in stated or signal.series is None or key == EPISODE:
            holds[key] = True
        else:
            holds[key] = False if is_none or key in of_one_step else None
    return holds


def _without_single_failures(table: Table, places: np.ndarray) -> Table:
    """Turn a condition on a long table's column into missing values, if it differs between tags.

    It is then about single values, as a quality is, and not about the state of the plant.
    """
    for key, own in table.filters.items():
        if table.signals[key].series is None:
            records = table.records
            meets = own.meets(records.values[key])
            if pd.Index(places[~meets]).isin(places[meets]).any():
                values = {k: np.where(meets, v, FAILED_READING) for k, v in records.values.items()}
                table = replace(
                    table,
                    records=replace(records, values=values),
                    filters={name: other for name, other in table.filters.items() if name != key},
                )
    return table


def on_time_axis(table: Table, options: ReadOptions, account: Account) -> tuple[Table, Steps]:
    """Give each signal of a table that is `in_order` one value at each step."""
    axis, places = _laid_out(table, options.rate)
    if axis.is_one_history and len(axis.starts) > 1:
        order = np.lexsort((places, table.records.series))
        table = replace(table, records=table.records.take(order))
        places = places[order]
    if account.dropped["no episode"]:  # A value may have changed in those rows.
        axis = replace(axis, is_one_history=False)
    table = _without_single_failures(table, places)
    records = table.records
    finder = _Writes(table, places)
    writes = {key: finder.of(signal) for key, signal in table.signals.items()}
    channels = [
        places[writes[source.key]] for source in (*table.chosen.observed, *table.chosen.acted)
    ]
    axis = _with_steps(table, axis, places, channels, options)
    count = len(axis.steps)
    are_rows = not table.tags and np.array_equal(axis.steps, places)

    own_records, weights = _records_of_steps(table, axis, places, are_rows, account)
    labels = records.labels[own_records]
    intervals = axis.intervals(axis.steps)
    gaps = np.append(find_gaps(intervals, axis.period) | np.isnan(intervals), False)
    ends = gaps | np.append(labels[1:] != labels[:-1], True)
    for part in () if table.tags else filter(table.chosen.parts.__contains__, FLAGS):
        flag = records.values[table.chosen.parts[part]][own_records] == 1
        ends |= np.roll(flag, -1) if part == "starts" else flag
    pieces = np.cumsum(ends) - ends

    is_short = not table.tags and np.bincount(pieces).max() < _SHORTEST_HELD_RUN
    values = {}
    held = {}
    for key, holds in _stated_holds(table, options).items():
        written = records.values[table.signals[key].column][writes[key]]
        if are_rows and len(written) == count:
            values[key] = written
            continue
        own = table.filters.get(key)
        if holds is None and is_short and are_rows and not (own or holding.is_two_state(written)):
            holds = False
        if holds is None and own and own.words and len(own.words) == 1 and not table.tags:
            holds = None if places[writes[key]][0] == places[0] else False  # It marks events.
        values[key], kept = _value_at_steps(axis, places[writes[key]], written, pieces, holds)
        if kept is not None:
            held[key] = kept
    if EPISODE in values:
        labels = np.nan_to_num(values.pop(EPISODE), nan=-1, posinf=-1).astype(np.int64)

    rate = None if table.stamps.kind == "rows" else rate_of(intervals[~ends[:-1]])
    _warn_of_unit(table, rate, options)
    rows = records.rows[own_records]
    numbers = np.arange(count)
    if labels.any():
        numbers = pd.Series(labels).groupby(labels).cumcount().to_numpy()
    steps = Steps(values, held, labels, numbers, rows, weights, gaps, rate)
    is_by_row = not table.tags and (np.diff(rows)[~gaps[:-1]] == 1).all() and weights.all()
    return table, _numbered_by_row(steps) if is_by_row else steps


def _records_of_steps(
    table: Table, axis: _Axis, places: np.ndarray, are_rows: bool, account: Account
) -> tuple[np.ndarray, np.ndarray]:
    """Return a record [S] of each step, and how many records [S] each step uses."""
    count = len(axis.steps)
    if are_rows:
        return np.arange(count), np.ones(count, np.int64)
    weights = np.zeros(count, np.int64)
    own = np.full(count, -1)
    bounds = np.searchsorted(table.records.series, np.arange(max(len(table.tags), 1) + 1))
    for start, stop in pairwise(bounds):
        if np.array_equal(places[start:stop], axis.steps):
            weights += 1
            own = np.where(own < 0, np.arange(start, stop), own)
            continue
        found, _ = axis.step_of(places[start:stop])
        seen = found < count
        if not axis.is_one_history:
            seen &= axis.runs.take(found, mode="clip") == axis.run_at(places[start:stop])
        latest = _last_of_each(np.where(seen, found, count), count)
        weights += latest >= 0
        in_run = axis.run_at(places[start + latest]) == axis.runs
        own = np.where((own < 0) & (latest >= 0) & in_run, start + latest, own)
        account.dropped["after the last step"] += int((~seen).sum())
        account.merged["between two steps"] += int(seen.sum() - (latest >= 0).sum())
    filled = pd.Series(own).where(own >= 0).ffill().fillna(0)
    return filled.to_numpy(np.int64), weights


def _numbered_by_row(steps: Steps) -> Steps:
    """Number the steps as the rows of their file, and keep the episodes in the file's order."""
    if (np.diff(steps.rows) < 0).any():
        order = np.argsort(steps.rows)
        steps = Steps(
            values={key: values[order] for key, values in steps.values.items()},
            held={key: kept[order] for key, kept in steps.held.items()},
            labels=steps.labels[order],
            numbers=steps.numbers,
            rows=steps.rows[order],
            weights=steps.weights[order],
            gaps=np.append(steps.gaps[:-1], True)[order],
            rate=steps.rate,
        )
    firsts = pd.Series(steps.rows).groupby(steps.labels).transform("min").to_numpy()
    return steps._replace(numbers=steps.rows - firsts * steps.labels.any())


def _warn_of_unit(table: Table, rate: float | None, options: ReadOptions) -> None:
    key = table.stamps.key
    if table.stamps.kind != "unitless" or options.rate or not rate:
        return
    step = float(f"{1 / rate:.3g}")
    if (step >= 5 and step % 1 == 0) or rate >= 1e3:
        warn(
            f"{key!r} rises by {step:g} a step, which is taken as seconds. If it is in another "
            f"unit, pass --rate, or put the unit in its name, as in '{key} (ms)'."
        )
