"""Tables with one row a step: CSV and Parquet files, and data frames."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.arrow import arrow, describe, values
from lease_envs.data.episodes import warn
from lease_envs.data.log import Log, conventional

_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_TOTAL = re.compile(r"(?i)\s*(grand )?(totals?|sum|mean|average):?\s*")


def _names(header: list[str]) -> list[str]:
    names = [name.strip() or f"column {place + 1}" for place, name in enumerate(header)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise LeaseError(f"Two columns are named {twice[0]!r}. Rename one.")
    return names


def _log(format: str, table: Any) -> Log:
    table = table.rename_columns(_names(table.column_names))
    columns = describe(table[:1000])
    return Log(
        format, len(table), columns, partial(values, table, columns), **conventional(columns)
    )


def read_frame(frame: Any) -> Log:
    """A pandas, Polars or Arrow table."""
    try:
        return _log("data frame", arrow().table(frame))
    except (ValueError, TypeError) as error:
        raise LeaseError(
            f"Cannot read the data frame ({error}). Give each column one type."
        ) from error


def read_parquet(path: Path) -> Log:
    file = arrow("parquet").ParquetFile(path)
    schema = file.schema_arrow
    stored = dict(zip(_names(schema.names), schema.names, strict=True))
    lists = [field.name for field in schema if field.type.num_fields]
    columns = describe(schema.empty_table())
    for head in islice(file.iter_batches(100, columns=lists), 1 if lists else 0):
        columns |= describe(arrow().table(head))
    columns = {name: columns[key] for name, key in stored.items()}

    def read(keys: Collection[str]) -> dict[str, np.ndarray]:
        table = arrow("parquet").read_table(path, columns=[stored[key] for key in keys])
        return values(table.rename_columns(list(keys)), columns, keys)

    return Log("Parquet", file.metadata.num_rows, columns, read, **conventional(columns))


def _layout(lines: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines before the first step, and the header."""
    for delimiter in "\t;,| ":
        reader = csv.reader(lines, delimiter=delimiter)
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
        counts = [sum(bool(_NUMBER.fullmatch(cell)) for cell in row) for _, row in rows]
        steps = [i for i, count in enumerate(counts) if count >= max(2, (max(counts) + 1) // 2)]
        if not steps:
            continue
        if steps[0] == 0:
            width = len(rows[0][1])
            return delimiter, 0, [""] * width
        width = Counter(len(rows[i][1]) for i in steps).most_common(1)[0][0]
        # The header is the fullest line of words; titles above it and units below it are shorter.
        words = [i for i in range(steps[0]) if counts[i] == 0] or [steps[0] - 1]
        best = max(words, key=lambda i: sum(bool(cell.strip()) for cell in rows[i][1]))
        header = [re.sub(r"^#\s*", "", rows[best][1][0]), *rows[best][1][1:]]
        header = header[1:] if len(header) > width and not header[0] else header
        return delimiter, rows[max(words)][0], header + [""] * (width - len(header))
    raise LeaseError(
        "Found no rows of numbers in the table. It needs a header, and then one row a step with "
        "at least an observation and an action, separated by commas, semicolons or tabs."
    )


def read_csv(path: Path) -> Log:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(iter(partial(file.readline, 1 << 17), ""), 200))
        delimiter, skipped, header = _layout(lines)
    except (UnicodeError, csv.Error) as error:
        raise LeaseError(
            f"{path} is not a table in UTF-8 ({error}). Save it as CSV UTF-8."
        ) from None
    commas = delimiter != "," and re.search(r"\d,\d", "".join(lines[skipped:]))
    if commas and not re.search(
        r",(\d{1,2}|\d{4,})(?!\d)|(?<!\d)(0|\d{4,}),", "".join(lines[skipped:])
    ):
        commas = None  # 1,234 may be a thousand or a one, so it stays text and is named if used.
    options = arrow("csv")
    try:
        table = options.read_csv(
            path,
            options.ReadOptions(skip_rows=skipped, column_names=_names(header)),
            options.ParseOptions(delimiter=delimiter, invalid_row_handler=_skip_if_blank),
            options.ConvertOptions(decimal_point="," if commas else ".", strings_can_be_null=True),
        )
    except ValueError as error:
        raise LeaseError(
            f"Cannot read the table {path} ({error}). Give every row one cell for each column."
        ) from error
    if len(table) and _TOTAL.fullmatch(str(last := table[0][-1].as_py())):
        warn(f"Left out the table's last row, {last!r}.")
        table = table[:-1]
    log = _log("CSV", table)
    return replace(log, read=partial(_without_points, log.read)) if commas else log


def _without_points(
    read: Callable[[Collection[str]], Mapping[str, np.ndarray]], keys: Collection[str]
) -> Mapping[str, np.ndarray]:
    """Beside decimal commas, 1.234 may well be a thousand."""
    for key, cells in (found := read(keys)).items():
        for row, cell in enumerate(cells if cells.dtype == object else ()):
            if cell and "." in str(cell) and _NUMBER.fullmatch(str(cell)):
                raise LeaseError(
                    f"The table has decimal commas, but row {row} of {key!r}, counted from 0, "
                    f"holds {cell!r}. Use one decimal mark, and no thousands separators."
                )
    return found


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() and not row.text.startswith("#") else "skip"
