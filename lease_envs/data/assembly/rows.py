"""The steps that are used: parsed as numbers, filtered, and with short gaps filled."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from lease_envs.base.errors import LeaseError, warn
from lease_envs.data.account import FILTERED, Account, by_channel
from lease_envs.data.assembly import cells
from lease_envs.data.assembly.filters import Filter, read_filter
from lease_envs.data.assembly.holding import MAX_BRIDGED, is_two_state
from lease_envs.data.assembly.layouts import Table
from lease_envs.data.assembly.selection import Selection, gather
from lease_envs.data.assembly.spacing import find_gaps, rate_of, spacing
from lease_envs.data.assembly.time_axis import Steps
from lease_envs.data.assembly.time_columns import find_stamps
from lease_envs.data.assembly.validation import all_finite
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers.log import FLAGS, Log
from lease_envs.data.transitions import check_size


@dataclass(frozen=True)
class Rows:
    """One row for each step."""

    observations: np.ndarray
    actions: np.ndarray
    successors: np.ndarray | None
    """The next observations, if the logs store them."""
    parts: Mapping[str, np.ndarray]
    """One value a row, for each part in `Log.parts` and for these. `row` is the position in the
    source, and `step` that within the source's episode. `episode` is an index into `names`. `gaps`
    marks the rows after which time jumps. `selected` marks those of the episodes that --where asks
    for, and `wanted` those that meet all its conditions."""
    keys: Mapping[str, str]
    """The column that each part came from."""
    names: np.ndarray | None
    rate: float | None
    half_precision: bool

    def __len__(self) -> int:
        return len(self.observations)

    def only(self, kept: np.ndarray) -> Self:
        if kept.all():
            return self
        return replace(
            self,
            observations=self.observations[kept],
            actions=self.actions[kept],
            successors=None if self.successors is None else self.successors[kept],
            parts={part: values[kept] for part, values in self.parts.items()},
        )


def _gathered(
    numbers: Mapping[str, np.ndarray],
    chosen: Selection,
    tests: Iterable[tuple[Filter, np.ndarray]],
    parts: dict[str, np.ndarray],
) -> Rows:
    """Lay the channels side by side, and apply the conditions to their values."""
    count = len(parts["row"])
    check_size(count, len(chosen.observed), len(chosen.acted))
    parts["selected"] = np.ones(count, bool)
    parts["wanted"] = np.ones(count, bool)
    for test, values in tests:
        parts["wanted"] &= (meets := test.meets(values))
        if test.key == chosen.parts.get("episode"):
            parts["selected"] &= meets
    if not parts["wanted"].any():
        conditions = " ".join("".join(condition) for _, condition in chosen.conditions)
        raise LeaseError(f"No step meets all of --where {conditions}. Loosen the conditions.")
    return Rows(
        observations=gather(numbers, chosen.observed),
        actions=gather(numbers, chosen.acted),
        successors=gather(numbers, chosen.following, check=False) if chosen.following else None,
        parts=parts,
        keys=chosen.parts,
        names=None,
        rate=None,
        half_precision=any(numbers[key].dtype == np.float16 for key in chosen.number_keys),
    )


def _with_flags(rows: Rows, values: Mapping[str, np.ndarray]) -> Rows:
    parts = dict(rows.parts)
    if flags := [part for part in FLAGS if part in rows.keys]:
        filled = np.isfinite(rows.observations).all(axis=1) & parts["wanted"]
        filled &= ~parts.get("padding", ~filled)
    for part in flags:
        parts[part] = cells.flags(rows.keys[part], values[rows.keys[part]], filled)
    return replace(rows, parts=parts)


def rows_of_table(table: Table, steps: Steps) -> Rows:
    chosen = table.chosen
    parts = {"row": steps.rows, "step": steps.numbers, "gaps": steps.gaps, "weight": steps.weights}
    if table.names is not None:
        parts["episode"] = steps.labels
    for part in filter(chosen.parts.__contains__, ("rewards", "success")):
        values = steps.values[chosen.parts[part]]
        parts[part] = np.where(np.isinf(values), np.nan, values)
    tests = [(test, steps.values[key]) for key, test in table.filters.items()]
    rows = _gathered(steps.values, chosen, tests, parts)
    flag_keys = [chosen.parts[part] for part in FLAGS if part in chosen.parts]
    rows = _with_flags(rows, {key: np.nan_to_num(steps.values[key], posinf=0) for key in flag_keys})
    parts = {**rows.parts, "finals": _final_rows(rows)}
    parts |= {f"held {table.signals[key].name}": kept for key, kept in steps.held.items()}
    keys = {**rows.keys, "time": table.stamps.key} if table.stamps.key else rows.keys
    return replace(rows, parts=parts, keys=keys, names=table.names, rate=steps.rate)


def rows_of_arrays(log: Log, chosen: Selection, options: ReadOptions) -> Rows:
    """Read a format whose rows are steps, in order."""
    values = log.read(chosen.keys)
    count = len(values[chosen.observed[0].key])
    keys = chosen.parts
    parts = {"row": np.arange(count)}
    for part in filter(keys.__contains__, ("step", "padding", "finals")):
        parts[part] = values[keys[part]].ravel()
    names = None
    if "episode" in keys:
        parts["episode"], names = cells.episode_names(values[keys["episode"]])
    parts.setdefault("step", _steps_within(parts.get("episode"), count))
    for part in filter(keys.__contains__, ("rewards", "success")):
        try:
            parts[part] = cells.numbers(keys[part], values[keys[part]]).ravel()
        except LeaseError as error:  # Both are optional.
            warn(f"{error} It is not used.")
    numbers = {key: cells.numbers(key, values[key]) for key in chosen.number_keys}
    tests = [read_filter(key, values[key], test, False) for key, test in chosen.conditions]
    rows = replace(_with_flags(_gathered(numbers, chosen, tests, parts), values), names=names)
    parts = dict(rows.parts)
    last = ends_episode(rows)
    if len(parts.get("success", last)) != count:
        parts["success"] = _on_last_rows(keys["success"], parts["success"], last)
    if not chosen.time:
        return replace(rows, parts=parts)

    stamps = find_stamps(
        {chosen.time: values[chosen.time]}, log.columns, chosen.time, options.time_format
    )
    assert stamps is not None
    intervals = np.where(last[:-1], np.nan, np.diff(stamps.seconds))
    if (intervals <= 0).sum() > (intervals > 0).sum():
        raise LeaseError(
            f"The time {chosen.time!r} does not rise from step to step. Sort the steps by episode "
            "and time, or pass --rate in place of --time."
        )
    gaps = find_gaps(intervals, spacing(intervals).period) | (np.isnan(intervals) & ~last[:-1])
    parts["gaps"] = np.append(gaps, False)
    return replace(
        rows, parts=parts, keys={**keys, "time": chosen.time}, rate=rate_of(intervals[~gaps])
    )


def _steps_within(episodes: np.ndarray | None, count: int) -> np.ndarray:
    """Number each row within its episode. A row without an episode belongs to the one before."""
    rows = np.arange(count)
    if episodes is None:
        return rows
    named = np.flatnonzero(episodes >= 0)
    begins = np.zeros(count, np.int64)
    changes = named[1:][episodes[named[1:]] != episodes[named[:-1]]]
    begins[changes] = changes
    return rows - np.maximum.accumulate(begins)


def ends_episode(rows: Rows) -> np.ndarray:
    """Mark the rows [N] that a flag, a gap in time or the episode column makes an episode's
    last."""
    parts = rows.parts
    last = np.append(np.diff(parts["step"]) != 1, True) | parts.get("gaps", False)
    if "episode" in parts:
        last[:-1] |= np.diff(parts["episode"]) != 0
    for part in filter(parts.__contains__, FLAGS):
        last |= np.roll(parts[part], -1) if part == "starts" else parts[part]
    return last


def _on_last_rows(key: str, values: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Expand one value for each episode to one for each row."""
    if len(values) != last.sum():
        raise LeaseError(
            f"{key!r} has {len(values):,} values for {last.sum():,} episodes of {len(last):,} "
            "steps in all. Give one for each episode, or one for each step."
        )
    return values[np.cumsum(last) - last]


def _final_rows(rows: Rows) -> np.ndarray:
    """Mark each episode's last row [N], if it has an observation and no action."""
    finals = ends_episode(rows)
    finals[finals] = ~np.isfinite(rows.actions[finals]).any(axis=1)
    finals[finals] = np.isfinite(rows.observations[finals]).all(axis=1)
    return finals


def usable_rows(
    rows: Rows, log: Log, chosen: Selection, account: Account, keep_takeovers: bool
) -> Rows:
    """Bridge short gaps, drop the rows that are filtered or incomplete, and complete the account.

    With `keep_takeovers`, the rows that --where would leave out of an episode stay, and are marked
    as not `wanted`. What they lack is held from the row before.
    """
    parts = rows.parts
    wanted = parts["selected" if keep_takeovers else "wanted"]
    is_complete = not log.skips_gaps or (all_finite(rows.observations) and all_finite(rows.actions))
    if not is_complete:
        rows = replace(rows, observations=rows.observations.copy(), actions=rows.actions.copy())
        if log.is_table:
            account.bridged = _bridge(rows, chosen, wanted)
        for part_values in (rows.observations, rows.actions) if keep_takeovers else ():
            _carry_into(part_values, ~parts["wanted"])

    weights = parts.get("weight", np.ones(len(rows), int))
    kept = wanted & ~parts.get("padding", ~wanted)
    account.dropped[FILTERED] += int(weights[~wanted].sum())
    account.dropped["padding"] += int(weights[wanted & ~kept].sum())
    lacking: Counter[str] = Counter()
    for values, sources in (
        (rows.observations, chosen.observed),
        (rows.actions, chosen.acted),
        (rows.successors, chosen.following),
    ):
        if log.skips_gaps and values is not None and (values is rows.successors or not is_complete):
            missing = ~np.isfinite(values)
            missing[~kept | (parts.get("finals", False) & (values is rows.actions))] = False
            for column in np.flatnonzero(missing.any(axis=0)):
                own = missing[:, column] & kept
                lacking[sources[column].name] += int(missing[:, column].sum())
                account.dropped[f"no value of {sources[column].name!r}"] += int(weights[own].sum())
                kept &= ~own
    if (left_out := wanted & ~kept).any():
        first = f"first: row {parts['row'][left_out.argmax()]}"
        where = f"{first}; {by_channel(lacking, 5)}" if lacking else first
        advice = (
            " If a channel is written only when it changes, name it with --hold." * log.is_table
        )
        if not kept.any():
            raise LeaseError(
                f"Every row lacks a value ({where}). Fill in or leave out such channels.{advice}"
            )
        what = "rows" if (weights == 1).all() else "steps"
        warn(
            f"Left out {left_out.sum():,} of {len(rows):,} {what} that are padding or lack a value "
            f"({where}). An episode ends at each such place.{advice}"
        )
    account.used = int(weights[kept].sum())
    for part in parts:
        if part.startswith("held "):
            account.held[part.removeprefix("held ")] = int((parts[part] & kept).sum())
    return rows.only(kept)


def _carry_into(values: np.ndarray, rows: np.ndarray) -> None:
    """Fill what the rows under a mask lack, in place, from the last row that has it."""
    carried = pd.DataFrame(np.where(np.isfinite(values), values, np.nan)).ffill().bfill()
    values[rows] = carried.to_numpy()[rows]


def _bridge(rows: Rows, chosen: Selection, wanted: np.ndarray) -> Counter[str]:
    """Fill short gaps in place, and count them. A reading is interpolated, but an action or a
    state keeps its last value. Nothing is bridged across the end of an episode."""
    breaks = ends_episode(rows) | ~wanted
    stretch = np.cumsum(np.append(False, breaks[:-1]))
    counts: Counter[str] = Counter()
    for values, sources in ((rows.observations, chosen.observed), (rows.actions, chosen.acted)):
        for place in np.flatnonzero(~np.isfinite(values).all(axis=0)):
            column = values[:, place]
            known = np.flatnonzero(is_known := np.isfinite(column))
            missing = np.flatnonzero(~is_known & wanted)
            following = np.searchsorted(known, missing)
            inner = (following > 0) & (following < len(known))
            missing = missing[inner]
            before = known[following[inner] - 1]
            after = known[following[inner]]
            short = (after - before <= MAX_BRIDGED + 1) & (stretch[before] == stretch[after])
            if not short.any():
                continue
            if values is rows.actions or is_two_state(column):
                column[missing[short]] = column[before[short]]
            else:
                column[missing[short]] = np.interp(missing[short], known, column[known])
            counts[sources[place].name] = int(short.sum())
    if counts:
        warn(
            f"Bridged {counts.total():,} missing values, in gaps of up to {MAX_BRIDGED} steps: "
            f"{by_channel(counts)}."
        )
    return counts
