"""Stacking parts of one history into one long table: files, or columns with their own times."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import matching
from lease_envs.data.assembly import cells
from lease_envs.data.assembly.layouts import find_tags, holds_all
from lease_envs.data.assembly.selection import scalar_key, select
from lease_envs.data.assembly.stamps import Stamps, as_spreadsheet_days
from lease_envs.data.assembly.time_columns import find_stamps, is_certain_time, time_columns
from lease_envs.data.options import ReadOptions, conditions
from lease_envs.data.readers.log import Cells, Log
from lease_envs.data.readers.tables import long_columns, read_frame

_TIME = "time (s)"


def by_own_times(log: Log, options: ReadOptions) -> dict[Path, Log]:
    """Split a wide table in which the channels follow different columns of times.

    That is how a spreadsheet lists several trends side by side. Other tables give no parts.
    """
    times = [key for key in log.columns if is_certain_time(key, log.columns[key])]
    if len(times) < 2 or options.time == "none" or not holds_all(log, options):
        return {}
    groups: dict[str, list[str]] = {}
    for key in log.columns:
        if key in times or groups:
            groups.setdefault(key if key in times else [*groups][-1], []).append(key)
    used = select(log, options).number_keys
    groups = {time: keys for time, keys in groups.items() if {*keys} & {*used}}
    if len(groups) < 2:
        return {}
    read = log.read([*groups])
    first, *others = (
        _stamps(log, {time: read[time]}, replace(options, time=time)) for time in groups
    )
    if all(_are_same_instants(first.seconds, other.seconds) for other in others):
        return {}
    columns = {time: {key: log.columns[key] for key in keys} for time, keys in groups.items()}
    return {Path(time): replace(log, columns=own) for time, own in columns.items()}


def _are_same_instants(main: np.ndarray, other: np.ndarray) -> bool:
    """Return whether a second column of times is the first in another zone, or only a note."""
    if any(pd.Series(stamps).dropna().duplicated().mean() > 0.5 for stamps in (main, other)):
        return True
    offsets = np.unique(other - main)
    return len(offsets) <= 2 and not (offsets % 900).any()


def stacked(
    logs: Mapping[Path, Log], options: ReadOptions, needs_dates: bool = False
) -> tuple[Log, ReadOptions]:
    """Return one long table of all files' rows, and the options with which to read it."""
    reads = {}
    times = {}
    for path, log in logs.items():
        with _naming(path):
            reads[path] = log.read([key for key, column in log.columns.items() if not column.shape])
            times[path] = _stamps(log, reads[path], options)
    # The few stamps of a slow tag cannot show that they count days.
    has_dates = any(stamps.has_dates for stamps in times.values())
    tables: list[pa.Table] = []
    kinds = {}
    for path, log in logs.items():
        stamps = as_spreadsheet_days(times[path]) if has_dates else times[path]
        with _naming(path):
            tables += _long_tables(path.stem, log, reads[path], stamps, options)
        kinds[stamps.kind if stamps.has_dates else "elapsed"] = path.name
    if len(kinds) > 1 or (needs_dates and "elapsed" in kinds):
        raise LeaseError(
            f"{' and '.join(kinds.values())} count time differently, such as with a zone and "
            "without. Write the stamps of all files in the same way."
        )
    table = pa.concat_tables(tables, promote_options="default")
    if "local" in kinds:
        moments = (table[_TIME].to_numpy() * 1e6).round().astype("datetime64[us]")
        table = table.set_column(0, _TIME, pa.array(moments))
    formats = " or ".join(dict.fromkeys(log.format for log in logs.values()))
    log = replace(read_frame(table), format=f"table from {len(logs)} x {formats}")
    return log, replace(options, time=_TIME, time_format=None, tag="tag", value="value")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except LeaseError as error:
        raise LeaseError(f"{path.name}: {error}") from error


def _stamps(log: Log, read: Mapping[str, Cells], options: ReadOptions) -> Stamps:
    keys = [key for key in time_columns(log.columns) if key in read]
    named = scalar_key(log.columns, options.time, "--time") if options.time else None
    named = named or (keys[0] if len(keys) == 1 else None)  # A lone row's stamp never changes.
    candidates = {key: read[key] for key in ([named, *keys] if named else keys)}
    stamps = find_stamps(candidates, log.columns, named, options.time_format)
    if stamps is None:
        raise LeaseError(
            "It holds only some of the channels, and no times by which to join it to the other "
            "files. Name their column with --time."
        )
    return stamps


def _long_tables(
    stem: str, log: Log, read: Mapping[str, Cells], stamps: Stamps, options: ReadOptions
) -> Iterator[pa.Table]:
    """Yield a file's rows as time, tag and value, with the columns that describe them."""
    count = len(stamps.seconds)
    asked = [*options.observations, *options.actions, *(c.name for c in conditions(options))]
    asked += [options.episode] if options.episode else []
    describing = [*long_columns(log.columns, "quality"), *long_columns(log.columns, "unit")]

    def is_asked(name: str) -> bool:
        return any(matching([name], pattern.strip()) for pattern in asked)

    times = {key for key in time_columns(log.columns) if not is_asked(key)} | {stamps.key}
    others = [key for key in read if key not in times]

    def table(tags: Cells, value_key: str, attributes: list[str]) -> pa.Table:
        columns = {key: cells.as_text(read[key]) for key in attributes}
        if unit := log.columns[value_key].unit:
            columns.setdefault("unit", pa.repeat(unit, count))
        values = cells.as_text(read[value_key])
        return pa.table({_TIME: stamps.seconds, "tag": tags, "value": values, **columns})

    named_columns = options.tag or any(map(is_asked, others)) or not is_asked(stem)
    if named_columns and (
        found := find_tags(log, replace(options, value=options.tag and options.value))
    ):
        tag_key, value_key = found[0][0], found[1]
        attributes = [key for key in others if key not in (tag_key, value_key)]
        yield table(cells.as_text(read[tag_key]), value_key, attributes)
        return
    plain = [key for key in others if key not in describing]
    own = matching(plain, options.value) if options.value else long_columns(plain, "value")
    if not own and len(plain) == 1 and not is_asked(plain[0]):
        own = plain
    if own:  # The file's name is the tag.
        yield table(pa.repeat(stem, count), own[0], [key for key in others if key != own[0]])
        return
    for key in plain:
        rows = table(pa.repeat(key, count), key, describing)
        yield rows.filter(np.asarray(rows["value"].is_valid()))
