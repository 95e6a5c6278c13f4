"""Reading typed tables with one row a step: Parquet files and data frames."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lease_envs.base.errors import LeaseError
from lease_envs.data.readers.log import Cells, Column, Log, conventional

LONG_COLUMNS = {
    "tag": (
        *("tag", "tagname", "point", "pointname", "variable", "varname", "signal", "name"),
        *("field", "measurement", "sensor", "channel", "metric", "item", "entityid"),
    ),
    "value": ("value", "val", "varvalue", "presentvalue", "state"),
    "quality": (
        *("quality", "qual", "valuequality", "opcquality", "validity", "status", "statuscode"),
        *("good", "isgood", "questionable"),
    ),
    "unit": ("unit", "units", "uom"),
}
"""The usual names of a long table's columns, in order of preference and without punctuation."""
HEAD_ROWS = 100
AGAIN = " (again)"
DATE_OR_CLOCK = re.compile(
    r"(?i)(\d\d?|\d{4})[-/. ]+\w+[-/. ]+\d\d|\d{4}[-/.]\d\d?[-/.]\d|\d\d?:\d\d|\d{8}T\d{4}|"
    r"((mon|tue|wed|thu|fri|sat|sun)\w*,? )?(\d\d? )?"
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.? +\d.*\d\d"
)


def long_columns(names: Iterable[str], part: str) -> list[str]:
    """List those of `names` that are usual for one part of a long table."""
    bare = {re.sub(r"[\W_]+", "", name.lower()): name for name in names}
    return [bare[name] for name in LONG_COLUMNS[part] if name in bare]


def is_table(format: str) -> bool:
    """Return whether this is the name of a table's format, wide or long."""
    return format.endswith(("CSV", "Parquet", "data frame"))


def column_names(header: Sequence[object]) -> list[str]:
    """Give each column a unique name."""
    seen: Counter[str] = Counter()
    names = []
    for place, cell in enumerate(header):
        name = str(cell).strip() or f"column {place + 1}"
        names.append(name + AGAIN * seen[name])
        seen[name] += 1
    return names


def require_one(keys: Collection[str], names: Collection[str]) -> None:
    """Refuse a duplicated name that is used. Two unused columns may share one."""
    for key in keys:
        if key + AGAIN in names or key.endswith(AGAIN):
            raise LeaseError(f"Two columns are named {key.replace(AGAIN, '')!r}. Rename one.")


def unit_in(name: str) -> str:
    """Return the unit in a name, such as the `degC` of `Temperature (degC)` or `Temperature
    [degC]`."""
    match = re.search(r"[(\[]\s*([^\d()\[\]][^()\[\]]*)[)\]]$", name)
    return match[1] if match else ""


def text_type(cells: Sequence[str | None]) -> np.dtype:
    """Infer from a text column's first cells whether it holds dates."""
    filled = [cell.strip() for cell in cells if cell]
    dates = sum(DATE_OR_CLOCK.match(cell) is not None for cell in filled)
    return np.dtype("datetime64[us]" if dates > len(filled) / 2 else object)


def _plain(column: Any) -> Any:
    """Decode Arrow's dictionary and extension types, and give all text one type."""
    if getattr(column.type, "extension_name", "") == "pandas.period":
        return _from_pandas(pd.Series(pd.PeriodDtype(column.type.freq).__from_arrow__(column)))
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    if pa.types.is_dictionary(column.type):
        column = pa.chunked_array(
            [
                chunk.dictionary.cast(_storage(chunk.dictionary.type)).take(chunk.indices)
                for chunk in column.chunks
            ],
            _storage(column.type.value_type),
        )
    return column.cast(_storage(column.type))


def _storage(kind: Any) -> Any:
    is_text = pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
    if pa.types.is_decimal(kind):
        return pa.float64()
    return pa.string() if is_text or pa.types.is_time(kind) or pa.types.is_null(kind) else kind


def _is_list(kind: Any) -> bool:
    types = pa.types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def describe(name: str, head: Any) -> Column:
    """Describe a column from its first rows."""
    column = _plain(head).drop_null()
    if pa.types.is_string(column.type):
        return Column((), text_type(column.to_pylist()), unit=unit_in(name))
    shape = []
    while _is_list(column.type):
        column = pc.list_flatten(column[:1])
        shape.append(len(column))
    is_simple = pa.types.is_primitive(column.type)
    dtype = column[:0].to_numpy().dtype if is_simple else np.dtype(object)
    has_zone = getattr(column.type, "tz", None)
    return Column(tuple(shape), dtype, unit="UTC" if has_zone else unit_in(name))


def cells(key: str, column: Any, shape: tuple[int, ...]) -> Cells:
    column = _plain(column)
    if not shape:
        return column if pa.types.is_string(column.type) else column.to_numpy()
    rows = len(column)
    present = column.is_valid().to_numpy() if column.null_count else None
    for size in shape:
        if getattr(column.type, "list_size", None) != size:
            sizes = pc.min_max(pc.list_value_length(column)).as_py()
            if {*sizes.values()} != {size}:
                raise LeaseError(
                    f"The rows of {key!r} hold from {sizes['min']} to {sizes['max']} values. "
                    "Give all the same number, or leave it out."
                )
        column = pc.list_flatten(column)
    values = column.to_numpy().reshape(-1, *shape)
    if present is None:
        return np.require(values, requirements="W")
    whole = np.full((rows, *shape), np.nan)
    whole[present] = values
    return whole


def _from_pandas(series: Any) -> Any:
    """Convert a pandas column. One that mixes numbers with words such as `Bad` is read as text."""
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    if series.dtype == object and any(isinstance(cell, str) for cell in series):
        series = series.astype("string")
    return pa.chunked_array([pa.array(series, from_pandas=True)])


def read_frame(frame: Any) -> Log:
    """Read a pandas, Polars or Arrow table. Of pandas' columns, only those in use are converted."""
    if isinstance(frame, pd.DataFrame):
        unnamed_dates = isinstance(
            frame.index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex
        )
        frame = (
            frame.reset_index(allow_duplicates=True)
            if unnamed_dates or any(frame.index.names)
            else frame
        )
        names = column_names(frame.columns)
        sources = {name: frame.iloc[:, place] for place, name in enumerate(names)}
        convert: Callable[[Any], Any] = _from_pandas
    else:
        table = pa.table(frame)
        sources = dict(zip(column_names(table.column_names), table.columns, strict=True))
        convert = _plain

    def described(name: str) -> Column:
        try:
            return describe(name, convert(sources[name][:HEAD_ROWS]))
        except pa.ArrowException:
            return Column((), np.dtype(object))

    def read(keys: Collection[str]) -> dict[str, Cells]:
        try:
            return {key: cells(key, convert(sources[key]), columns[key].shape) for key in keys}
        except pa.ArrowException as error:
            raise LeaseError(
                f"Cannot read the data frame ({error}). Give each column in use one type."
            ) from error

    columns = {name: described(name) for name in sources}
    return Log(
        format="data frame",
        steps=len(frame),
        columns=columns,
        read=read,
        is_table=True,
        **conventional(columns),
    )


def _is_described(kind: Any) -> bool:
    """Return whether a column's type says all about it, without a look at its first rows."""
    return pa.types.is_primitive(kind) and not pa.types.is_time(kind)


def read_parquet(path: Path) -> Log:
    file = pq.ParquetFile(path)
    schema = file.schema_arrow
    stored = dict(zip(column_names(schema.names), schema.names, strict=True))
    heads = dict(zip(schema.names, schema.empty_table().columns, strict=True))
    varied = [field.name for field in schema if not _is_described(field.type)]
    for batch in islice(file.iter_batches(HEAD_ROWS, columns=varied), 1 if varied else 0):
        heads |= dict(zip(batch.schema.names, pa.table(batch).columns, strict=True))
    columns = {name: describe(name, heads[key]) for name, key in stored.items()}

    def read(keys: Collection[str]) -> dict[str, Cells]:
        require_one(keys, stored)
        table = pq.ParquetFile(path).read(columns=[stored[key] for key in keys])
        return {key: cells(key, table[stored[key]], columns[key].shape) for key in keys}

    return Log(
        format="Parquet",
        steps=file.metadata.num_rows,
        columns=columns,
        read=read,
        is_table=True,
        **conventional(columns),
    )
