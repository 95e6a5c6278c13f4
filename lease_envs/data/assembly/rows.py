"""The rows that are used: parsed as numbers, filtered, and with short gaps filled."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow.compute as pc

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import listing
from lease_envs.data.assembly import cells, times
from lease_envs.data.assembly.selection import Selection, gather
from lease_envs.data.assembly.validation import all_finite
from lease_envs.data.options import Condition, ReadOptions
from lease_envs.data.readers.log import Cells, Log
from lease_envs.data.transitions import check_size

FLAGS = ("terminations", "truncations", "dones", "ends", "starts")
MAX_BRIDGED = 3
"""A longer run of missing values ends an episode."""
_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Rows:
    observations: np.ndarray
    actions: np.ndarray
    successors: np.ndarray | None
    """The next observations, if the logs store them."""
    parts: Mapping[str, np.ndarray]
    """One value a row, for each part in `Log.parts`. `time` is in seconds. `row` is the position in
    the source, and `step` that within the source's episode."""
    keys: Mapping[str, str]
    """The column that each part came from."""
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


def read_rows(log: Log, chosen: Selection, options: ReadOptions) -> Rows:
    values = log.read(chosen.keys)
    count = len(values[chosen.observed[0].key])
    check_size(count, len(chosen.observed), len(chosen.acted))
    commas = cells.has_decimal_commas(values[key] for key in chosen.number_keys)
    numbers = {key: cells.numbers(key, values[key], commas) for key in chosen.number_keys}

    keys = dict(chosen.parts)
    parts = {"row": np.arange(count)}
    parts |= {
        part: values[keys[part]].ravel() for part in ("step", "padding", "finals") if part in keys
    }
    if "episode" in keys:
        parts["episode"] = cells.names(values[keys["episode"]])
    parts.setdefault("step", _steps_within(parts.get("episode"), count))
    for key in chosen.time_keys:
        found = times.seconds(key, values[key], log.columns[key], options.time_format)
        if options.time or times.rises(found):
            keys["time"] = key
            parts["time"] = found
            break
    rows = Rows(
        observations=gather(numbers, chosen.observed),
        actions=gather(numbers, chosen.acted),
        successors=gather(numbers, chosen.following, check=False) if chosen.following else None,
        parts=parts,
        keys=keys,
        half_precision=any(column.dtype == np.float16 for column in numbers.values()),
    )

    wanted = np.ones(count, bool)
    for key, condition in chosen.conditions:
        wanted &= _meets(key, values[key], condition, commas)
    filled = np.isfinite(rows.observations).all(axis=1) & wanted & ~parts.get("padding", ~wanted)
    for part in filter(keys.__contains__, FLAGS):
        parts[part] = cells.flags(keys[part], values[keys[part]], filled)
    for part in filter(keys.__contains__, ("rewards", "success")):
        try:
            parts[part] = cells.numbers(keys[part], values[keys[part]], commas).ravel()
        except LeaseError as error:  # Both are optional.
            warn(f"{error} It is not used.")
    if len(parts.get("success", wanted)) != count:
        parts["success"] = _on_last_rows(keys["success"], parts["success"], _ends_episode(rows))
    if log.is_table:
        parts["finals"] = _final_rows(rows)
        _bridge(rows, chosen, wanted)
    return rows.only(wanted & _usable(rows, log, chosen, wanted))


def _steps_within(episodes: np.ndarray | None, count: int) -> np.ndarray:
    """Number each row within its episode. A row without an episode belongs to the one before."""
    rows = np.arange(count)
    if episodes is None:
        return rows
    named = np.flatnonzero((episodes == episodes) & (episodes != ""))
    begins = np.zeros(count, np.int64)
    changes = named[1:][episodes[named[1:]] != episodes[named[:-1]]]
    begins[changes] = changes
    return rows - np.maximum.accumulate(begins)


def _meets(key: str, values: Cells, condition: Condition, commas: bool) -> np.ndarray:
    compare = _COMPARISONS[condition.sign]
    word = condition.value.strip("'\"").lower()
    try:
        number = float({"true": "1", "false": "0"}.get(word, word))
    except ValueError:
        if condition.sign not in ("=", "!="):
            raise LeaseError(f"--where compares {key!r} with {word!r}. Give a number.") from None
        same = pc.equal(pc.utf8_lower(cells.as_text(values)), word)
        met = compare(same.fill_null(False).to_numpy(), True)
    else:
        met = compare(cells.numbers(key, values, commas).ravel(), number)
    if not met.any():
        held = pc.unique(cells.as_text(values[:100_000])).drop_null().to_pylist()
        raise LeaseError(
            f"No row meets --where {''.join(condition)}: {key!r} holds {listing(held, 8)}."
        )
    return met


def _ends_episode(rows: Rows) -> np.ndarray:
    """Mark the rows [N] that a flag or the episode column makes an episode's last."""
    parts = rows.parts
    last = np.append(parts["step"][1:] == 0, True)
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
    finals = _ends_episode(rows)
    finals[finals] = np.isnan(rows.actions[finals]).all(axis=1)
    finals[finals] = np.isfinite(rows.observations[finals]).all(axis=1)
    return finals


def _bridge(rows: Rows, chosen: Selection, wanted: np.ndarray) -> None:
    """Fill short gaps in place: a reading is interpolated, and an action holds its last value."""
    if all_finite(rows.observations) and all_finite(rows.actions):
        return
    breaks = _ends_episode(rows) | ~wanted
    if "time" in rows.parts:
        steps = np.diff(rows.parts["time"], append=np.inf)
        breaks |= (steps < 0) | (steps > times.GAP * max(np.nanmedian(steps), 1))
    stretch = np.cumsum(np.append(False, breaks[:-1]))
    counts = {}
    for values, sources in ((rows.observations, chosen.observed), (rows.actions, chosen.acted)):
        for column, source in zip(values.T, sources, strict=True):
            known = np.flatnonzero(np.isfinite(column))
            missing = np.flatnonzero(~np.isfinite(column) & wanted)
            missing = missing[
                (missing > known.min(initial=len(column))) & (missing < known.max(initial=0))
            ]
            after = known[np.searchsorted(known, missing)]
            before = known[np.searchsorted(known, missing) - 1]
            short = (after - before <= MAX_BRIDGED + 1) & (stretch[before] == stretch[after])
            if short.any():
                missing = missing[short]
                straight = np.interp(missing, known, column[known])
                column[missing] = column[before[short]] if values is rows.actions else straight
                counts[source.name] = len(missing)
    if counts:
        each = ", ".join(f"{count:,} in {name!r}" for name, count in counts.items())
        warn(
            f"Bridged {sum(counts.values()):,} missing values, in gaps of up to {MAX_BRIDGED} "
            f"steps: {each}."
        )


def _usable(rows: Rows, log: Log, chosen: Selection, wanted: np.ndarray) -> np.ndarray:
    """Mark the rows [N] that are not padding and lack no value, and warn of the wanted ones that
    do."""
    usable = ~rows.parts.get("padding", np.zeros(len(rows), bool))
    if "time" in rows.parts:
        usable &= np.isfinite(rows.parts["time"])
    if log.skips_gaps:
        for values in (rows.observations, rows.actions, rows.successors):
            if values is not None and not all_finite(values):
                finite = np.isfinite(values).all(axis=1)
                usable &= finite | (rows.parts.get("finals", False) & (values is rows.actions))
    left_out = wanted & ~usable
    if not left_out.any():
        return usable
    row = int(left_out.argmax())
    pairs = zip(
        (*chosen.observed, *chosen.acted),
        (*rows.observations[row], *rows.actions[row]),
        strict=True,
    )
    empty = [source.name for source, value in pairs if not np.isfinite(value)]
    first = f"first: row {row}" + (f", in {empty[0]!r}" if empty else "")
    if not (wanted & usable).any():
        raise LeaseError(f"Every row lacks a value ({first}). Fill in or leave out such channels.")
    warn(
        f"Left out {left_out.sum():,} of {len(rows):,} rows that are padding or lack a value "
        f"({first}). An episode ends at each such place."
    )
    return usable
