"""Parsing a table, wide or long, into records: stamped rows of numbers, still in the file's order.

A wide table has a column for each channel. A long one has rows of time, tag and value.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import listing, matching
from lease_envs.data.account import Account
from lease_envs.data.assembly import cells
from lease_envs.data.assembly.filters import Filter, read_filter
from lease_envs.data.assembly.selection import Selection, scalar_key, select
from lease_envs.data.assembly.stamps import Stamps
from lease_envs.data.assembly.time_columns import find_stamps, time_columns
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers.log import FLAGS, SECTION, STATES, Cells, Column, Log, conventional
from lease_envs.data.readers.tables import AGAIN, long_columns, require_one, unit_in
from lease_envs.data.transitions import check_size

EPISODE = "\0episode"
_VALUE = "\0value"
_EVERYDAY_WORDS = ("timeout", "done", "terminal")
"""Names of end flags that a plant's own columns can have too."""
_BAD = re.compile(r"(?i)\W*(bad|uncertain|questionable|invalid|error|(comm\W*)?fail|fault|stale)")
_GOOD = re.compile(r"(?i)\W*(good|ok|valid|normal)")
_OPC_GOOD = 192


@dataclass(frozen=True)
class Records:
    """R stamped rows."""

    rows: np.ndarray
    """[R]: the positions in the source."""
    times: np.ndarray
    """[R], in seconds."""
    series: np.ndarray
    """[R]: the index of a long table's tag. It is 0 in a wide table."""
    runs: np.ndarray
    """[R]: rows of different runs are on different time axes."""
    labels: np.ndarray
    """[R]: the index of the episode's name, or -1."""
    values: Mapping[str, np.ndarray]
    """Each [R, ...]. An empty cell is NaN, and a failed reading is `FAILED_READING`."""

    def take(self, index: np.ndarray) -> Self:
        """Return the records at these positions, or under this mask."""
        if index.all() if index.dtype == bool else np.array_equal(index, np.arange(len(self.rows))):
            return self
        arrays = {name: array[index] for name, array in vars(self).items() if name != "values"}
        values = {key: column[index] for key, column in self.values.items()}
        return replace(self, **arrays, values=values)


class Signal(NamedTuple):
    """Where the values of one channel, condition or other part are among the records."""

    name: str
    column: str
    series: int | None
    """None for a column that belongs to the rows of every tag."""


@dataclass(frozen=True, kw_only=True)
class Table:
    log: Log
    """The table as if it were wide, with the units that its cells carry."""
    chosen: Selection
    stamps: Stamps
    records: Records
    signals: dict[str, Signal]
    """By the channel's or the part's key, or by the keys of `filters`."""
    filters: dict[str, Filter]
    names: np.ndarray | None
    """The names of the episodes, if the table has any."""
    tags: list[str] = field(default_factory=list)
    """A long table's tags that are in use."""
    other_columns: Callable[[], Iterator[tuple[str, Cells]]]
    """Reads the columns that might tell runs apart. Those of --where come first."""


def read_table(log: Log, options: ReadOptions, account: Account) -> Table:
    """Choose the table's columns or tags, and parse them."""
    if found := find_tags(log, options):
        return _long(log, *found, options, account)
    return _wide(log, options, account)


def holds_all(log: Log, options: ReadOptions) -> bool:
    """Return whether the table has a column for each of the channels that the options name."""
    asked = [*options.observations, *options.actions]
    return bool(asked) and all(matching(log.columns, name.strip()) for name in asked)


def find_tags(log: Log, options: ReadOptions) -> tuple[list[str], str] | None:
    """Return the columns that may hold a long table's tags, and its values. A wide one has none."""
    if holds_all(log, options) and not options.tag:
        return None
    tags, values = (
        [scalar_key(log.columns, name, f"--{part}")] if name else long_columns(log.columns, part)
        for part, name in (("tag", options.tag), ("value", options.value))
    )
    if not (tags and values) and (options.tag or options.value):
        raise LeaseError(
            f"A long table needs both --tag and --value. Its columns are {listing(log.columns)}."
        )
    require_one([*tags[:1], *values[:1]] * bool(tags and values), log.columns)
    return (tags, values[0]) if tags and values else None


def _others(log: Log, chosen: Selection, used: set[str]) -> Iterator[tuple[str, Cells]]:
    plain = [key for key, column in log.columns.items() if not column.shape]
    unused = [k for k in plain if k not in used and AGAIN not in k and k + AGAIN not in plain]
    tested = [key for key, _ in chosen.conditions if key in plain]
    sections = [SECTION] if log.parts.get("episode") == SECTION else []
    for keys in (sections + tested, unused):
        with suppress(LeaseError):  # A column that is not used never matters.
            read = log.read(keys) if keys else {}
            yield from ((key, read[key]) for key in keys)


def _failed(key: str, column: Cells, is_certain: bool) -> np.ndarray:
    """Mark the rows [N] whose quality is not good. `is_certain` says that this is a quality."""
    codes, texts = cells.distinct(column)
    words = texts.to_pylist()
    amounts = pd.to_numeric(pd.Series(words, dtype=object), errors="coerce").to_numpy(float)
    bad = np.array([bool(_BAD.match(word)) for word in words], bool)
    states = np.where(np.isnan(amounts), [STATES.get(w.lower(), np.nan) for w in words], amounts)
    if key.lower() in ("validity", "good", "isgood"):  # As Siemens' panels and PI write them.
        bad |= states != 1
    elif key.lower() == "questionable":
        bad |= states == 1
    elif (amounts == _OPC_GOOD).any():
        bad |= amounts < _OPC_GOOD
    elif is_certain and sum(not _BAD.match(word) for word in words) > 1:
        good = np.array([bool(_GOOD.match(word)) for word in words])
        if not (good | bad).all():
            raise LeaseError(
                f"{key!r} holds {listing(words, 8)}, and it is unknown which of these mean a good "
                f'value. Name them, as in --where "{key}={words[good.argmax()]}".'
            )
    return np.append(bad, False)[codes]


def _with_units(log: Log, units: Mapping[str, str]) -> Log:
    changed = {key: replace(log.columns[key], unit=unit) for key, unit in units.items() if unit}
    return replace(log, columns={**log.columns, **changed})


def _floats(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.kind == "f" else values.astype(float)


def _own_qualities(keys: list[str], others: list[str]) -> dict[str, str]:
    """Find the columns such as `PV_quality`, which describe another column's values."""

    def bare(key: str) -> str:
        return re.sub(r"[\W_]+", "", key.lower())

    described = {re.sub("(quality|status(code)?)$", "\0", bare(key)): key for key in others}
    return {key: described[bare(key) + "\0"] for key in keys if bare(key) + "\0" in described}


def _wide(log: Log, options: ReadOptions, account: Account) -> Table:
    chosen = select(log, options)
    unused = [key for key in log.columns if key not in chosen.keys]
    qualities = _own_qualities(chosen.number_keys, unused)
    of_rows = [key for key in unused if key.lower() == "quality"]
    read = log.read([*dict.fromkeys([*chosen.keys, *qualities.values(), *of_rows])])
    for key in of_rows:
        if bad := int(_failed(key, read[key], is_certain=False).sum()):
            warn(
                f"{key!r} marks {bad:,} rows as bad, and they are used. If it is the quality of "
                f"the readings, keep only the good rows, as in --where {key}=Good."
            )
    count = len(read[chosen.observed[0].key])
    check_size(count, len(chosen.observed), len(chosen.acted))
    account.rows += count
    commas = cells.has_decimal_commas(read[key] for key in chosen.number_keys)
    values = {}
    for key in chosen.number_keys:
        values[key] = _floats(cells.numbers(key, read[key], commas, failed=cells.FAILED_READING))
        if key in qualities and values[key].ndim == 1:
            failed = _failed(qualities[key], read[qualities[key]], is_certain=False)
            values[key] = np.where(failed, cells.FAILED_READING, values[key])
    parts = dict(chosen.parts)
    for part, key in chosen.parts.items():
        if part != "episode" and (found := _part(part, key, read[key], commas)) is not None:
            values[key] = found
        elif part != "episode":
            del parts[part]
    signals = {key: Signal(key, key, 0) for key in values}
    filters: dict[str, Filter] = {}
    for key, condition in chosen.conditions:
        name = f"\0{len(filters)}"
        filters[name], tested_values = read_filter(key, read[key], condition, commas)
        values[name] = _floats(tested_values)
        signals[name] = Signal(key, name, 0)

    candidates = {key: read[key] for key in chosen.time_keys}
    stamps = find_stamps(candidates, log.columns, chosen.time, options.time_format)
    stamps = stamps or Stamps.of_rows(count)
    zeros = runs = np.zeros(count, np.int64)
    labels = zeros
    names = None
    if "episode" in parts:
        labels, names = cells.episode_names(read[parts["episode"]])
        carried = pd.Series(labels).where(labels >= 0).ffill().fillna(-1).to_numpy(np.int64)
        is_on_change = (labels < 0).mean() > 0.5
        labels = carried if is_on_change else labels
        # Joined exports may overlap, so a repeated header does not separate dated rows.
        is_one_axis = stamps.kind == "rows" or (parts["episode"] == SECTION and stamps.has_dates)
        runs = zeros if is_one_axis else carried.clip(0)
    return Table(
        log=_with_units(log, {key: cells.unit_of(read[key]) for key in chosen.number_keys}),
        chosen=replace(chosen, parts=parts),
        stamps=stamps,
        records=Records(np.arange(count), stamps.seconds, zeros, runs, labels, values),
        signals=signals,
        filters=filters,
        names=names,
        other_columns=lambda: _others(log, chosen, {*chosen.keys}),
    )


def _part(part: str, key: str, column: Cells, commas: bool) -> np.ndarray | None:
    """Parse an end flag, the rewards or the successes. None means that the column is not used."""
    is_everyday = key.lower() in _EVERYDAY_WORDS
    try:
        values = _floats(cells.numbers(key, column, commas).ravel())
    except LeaseError as error:
        if part in FLAGS and not is_everyday:
            raise
        if part not in FLAGS:
            warn(f"{error} It is not used.")
        return None
    is_flag = np.isin(values[~np.isnan(values)], (0, 1)).all()
    return None if is_everyday and not is_flag else values


def _tags(
    read: Mapping[str, Cells], keys: list[str], options: ReadOptions
) -> tuple[str, np.ndarray, list[str]]:
    """Return the column that holds most of the asked tags, each row's index, and the tags."""
    asked = [name.strip() for name in (*options.observations, *options.actions)]
    found = [
        (key, codes, tags.to_pylist())
        for key in keys
        for codes, tags in [cells.distinct(read[key])]
    ]
    return max(found, key=lambda one: sum(bool(matching(one[2], name)) for name in asked))


def _long(
    log: Log, tag_keys: list[str], value_key: str, options: ReadOptions, account: Account
) -> Table:
    quality_keys = [key for key in long_columns(log.columns, "quality") if key != value_key]
    unit_keys = [key for key in long_columns(log.columns, "unit") if key != value_key][:1]
    usual_keys = [*tag_keys, value_key, *time_columns(log.columns), *quality_keys, *unit_keys]
    read = dict(log.read([*dict.fromkeys(usual_keys)]))
    check_size(min(len(read[value_key]), 1), 1, 1)  # A header alone is an empty dataset.
    tag_key, codes, every_tag = _tags(read, tag_keys, options)
    columns = {tag: Column((), np.dtype(float), unit=unit_in(tag)) for tag in every_tag}
    known = conventional(columns)
    if log.parts.get("episode", SECTION) != SECTION:
        known["parts"]["episode"] = log.parts["episode"]
    as_wide = replace(log, format=f"long {log.format}", steps=None, columns=columns, **known)
    attributes = {key: c for key, c in log.columns.items() if key not in (tag_key, value_key)}
    chosen = select(as_wide, options, attributes)
    tags = [key for key in chosen.keys if key in columns]
    by_case = {tag.lower(): tag for tag in tags}
    for tag in (tag for tag in every_tag if tag.lower() in by_case and tag not in tags):
        warn(f"The tag {tag!r} is not used. If it is {by_case[tag.lower()]!r}, spell both alike.")
    own_keys = [key for key in chosen.keys if key not in columns]
    if unread := [key for key in own_keys if key not in read]:
        read |= log.read(unread)

    # The rows in use are grouped by tag. A small integer type makes that a radix sort.
    places = pd.Index(tags).get_indexer(pd.Index(every_tag))
    series = np.append(places, -1).astype(np.min_scalar_type(-len(tags) - 1))[codes]
    in_use = np.flatnonzero(series >= 0)
    account.rows += len(series)
    account.dropped["of tags that are not used"] += len(series) - len(in_use)
    by_tag = np.argsort(series[in_use], kind="stable")
    rows = in_use[by_tag]
    bounds = np.searchsorted(series[rows], np.arange(len(tags) + 1))
    spans = {tag: slice(*bounds[place : place + 2]) for place, tag in enumerate(tags)}

    candidates = {key: cells.taken(read[key], in_use) for key in chosen.time_keys}
    stamps = find_stamps(candidates, attributes, chosen.time, options.time_format)
    if stamps is None:
        raise LeaseError(
            f"The table lists {tag_key!r} and {value_key!r}, but has no column of changing times. "
            "Name it with --time."
        )
    stamps = stamps._replace(seconds=stamps.seconds[by_tag])

    written = cells.taken(read[value_key], rows)
    commas = cells.has_decimal_commas([written])
    failed = np.zeros(len(rows), bool)
    for key in quality_keys:
        if all(key != tested for tested, _ in chosen.conditions):
            failed |= _failed(key, cells.taken(read[key], rows), "qual" in key.lower())
    values = {_VALUE: np.zeros(len(rows))}
    signals = {}
    units = {}
    for tag in filter(spans.__contains__, (*chosen.number_keys, *chosen.parts.values())):
        if tag != chosen.parts.get("episode"):
            own = written[spans[tag]]
            values[_VALUE][spans[tag]] = cells.numbers(tag, own, commas, rows=rows[spans[tag]])
            signals[tag] = Signal(tag, _VALUE, tags.index(tag))
            units[tag] = cells.unit_of(own)

    def add_tag(name: str, tag: str, numbers: np.ndarray) -> None:
        values[name] = np.zeros(len(rows))
        values[name][spans[tag]] = numbers
        signals[name] = Signal(tag, name, tags.index(tag))

    filters: dict[str, Filter] = {}
    for key, condition in chosen.conditions:
        name = f"\0{len(filters)}"
        column = written[spans[key]] if key in spans else cells.taken(read[key], rows)
        found, tested_values = read_filter(key, column, condition, commas)
        if key in quality_keys and key.lower() != "status":
            failed |= ~found.meets(tested_values)
            continue
        filters[name] = found
        if key in spans:
            add_tag(name, key, tested_values)
        else:
            values[name] = _floats(tested_values)
            signals[name] = Signal(key, name, None)

    labels = np.zeros(len(rows), np.int64)
    names = None
    if (key := chosen.parts.get("episode", "")) in spans:
        indices, names = cells.episode_names(written[spans[key]])
        add_tag(EPISODE, key, np.where(indices < 0, np.nan, indices))
    elif key:
        indices, names = cells.episode_names(cells.taken(read[key], in_use))
        labels = indices[by_tag].astype(np.int64)
    for column in {signal.column for signal in signals.values() if signal.series is not None}:
        values[column][failed | np.isnan(values[column])] = cells.FAILED_READING
    for key in {*unit_keys} - {*own_keys}:
        units |= _engineering_units(key, cells.taken(read[key], rows), spans)

    used = {tag_key, value_key, *own_keys, *quality_keys}
    return Table(
        log=_with_units(as_wide, units),
        chosen=chosen,
        stamps=stamps,
        records=Records(rows, stamps.seconds, series[rows].astype(int), labels, labels, values),
        signals=signals,
        filters=filters,
        names=names,
        tags=tags,
        other_columns=lambda: _others(replace(log, parts={}), chosen, used),
    )


def _engineering_units(key: str, column: Cells, spans: Mapping[str, slice]) -> dict[str, str]:
    """Return each tag's unit. If all tags share their units, those are parts of the plant."""
    codes, texts = cells.distinct(column)
    names = texts.to_pylist()
    found = {
        tag: [names[i] for i in np.unique(codes[span]) if i >= 0] for tag, span in spans.items()
    }
    if len({tuple(own) for own in found.values()}) == 1:
        return {}
    for tag, own in found.items():
        if len(own) > 1:
            raise LeaseError(
                f"{key!r} gives {tag!r} the units {listing(own, 5)}. Convert its values to one. If "
                f"these are parts of the plant, pass --episode {key} or --where {key}={own[0]}."
            )
    return {tag: own[0] for tag, own in found.items() if own}
