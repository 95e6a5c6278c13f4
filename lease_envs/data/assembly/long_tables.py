"""Pivoting a historian's rows of time, tag and value into a table with a column for each tag."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import matching
from lease_envs.data.assembly import times
from lease_envs.data.assembly.cells import as_text, is_text
from lease_envs.data.assembly.selection import scalar_key
from lease_envs.data.options import ReadOptions
from lease_envs.data.readers.log import Cells, Column, Log, conventional
from lease_envs.data.readers.tables import LONG_COLUMNS, unit_in
from lease_envs.data.transitions import check_size

SILENCE = 10
"""It is a gap in the logs if no tag has a row for this many times the usual interval."""


def _column(log: Log, options: ReadOptions, part: str) -> str | None:
    if name := getattr(options, part):
        return scalar_key(log, name, f"--{part}")
    by_name = {key.lower(): key for key in log.columns}
    return next((by_name[name] for name in LONG_COLUMNS[part] if name in by_name), None)


def widened(log: Log, options: ReadOptions) -> Log:
    """Pivot a long table, holding each tag's value until its next. Any other log is returned as it
    is."""
    tag_key = _column(log, options, "tag")
    value_key = _column(log, options, "value")
    asked = [*options.observations, *options.actions]
    has_columns = asked and all(matching(log.columns, name.strip()) for name in asked)
    if (
        not log.is_table
        or tag_key is None
        or value_key is None
        or (has_columns and not options.tag)
    ):
        return log
    found = [scalar_key(log, options.time, "--time")] if options.time else times.time_columns(log)
    if not found:
        raise LeaseError(f"The table lists {tag_key!r} and {value_key!r}. Name its --time column.")
    time_key = found[0]
    stored = log.read([time_key, tag_key, value_key])
    moments = times.seconds(time_key, stored[time_key], log.columns[time_key], options.time_format)
    tags = as_text(stored[tag_key])
    columns = {
        tag: Column((), np.dtype(object), unit=unit_in(tag))
        for tag in pc.unique(tags).drop_null().to_pylist()
    }

    def read(keys: Collection[str]) -> dict[str, Cells]:
        rows = {}
        for tag in filter(columns.__contains__, keys):
            own = np.flatnonzero(
                pc.equal(tags, tag).fill_null(False).to_numpy() & np.isfinite(moments)
            )
            rows[tag] = own[np.argsort(moments[own], kind="stable")]
        grid = _grid([moments[own] for own in rows.values()], options.rate)
        values: dict[str, Cells] = {time_key: ((grid - grid[0]) * 1e6).round().astype("m8[us]")}
        for tag, own in rows.items():
            latest = own[np.searchsorted(moments[own], grid + 1e-6, side="right") - 1]
            cells = stored[value_key]
            values[tag] = as_text(cells).take(latest) if is_text(cells) else cells[latest]
        return values

    return replace(
        log,
        format=f"long {log.format}",
        steps=None,
        columns=columns | {time_key: Column((), np.dtype("m8[us]"))},
        read=read,
        **conventional(columns),
    )


def _grid(moments: list[np.ndarray], rate: float | None) -> np.ndarray:
    """Return the times of the steps, beginning when every tag has a value."""
    every = np.unique(np.concatenate(moments))
    every = every[every >= max(own[0] for own in moments)]
    if rate is None:
        if not any(len(np.intersect1d(own, every)) == len(every) for own in moments):
            raise LeaseError(
                "The table's tags are logged at different times. Pass --rate, the steps a second "
                "to resample them to."
            )
        return every
    waits = np.diff(every)
    silence = SILENCE * max(1 / rate, np.quantile(waits, 0.9) if waits.size else 0)
    stretches = np.split(every, np.flatnonzero(waits > silence) + 1)
    counts = [int((own[-1] - own[0]) * rate + 1e-6) + 1 for own in stretches]
    check_size(sum(counts), len(moments), 1)
    steps = zip(stretches, counts, strict=True)
    return np.concatenate([own[0] + np.arange(count) / rate for own, count in steps])
