"""Reading tables from text files, such as CSV. Label files use its header search too.

The header is the line that holds the columns which are asked for, and the delimiter is the one
under which it does.
"""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import matching
from lease_envs.data.options import ReadOptions, conditions
from lease_envs.data.readers.log import CONVENTIONS, Cells, Column, Log, conventional
from lease_envs.data.readers.tables import (
    LONG_COLUMNS,
    column_names,
    require_one,
    text_type,
    unit_in,
)

DELIMITERS = ",;\t| "
MAX_TITLE_LINES = 100
_MAX_LINE = 100_000
_FIGURES = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ eE]*")

HEAD_LINES = 300
HEAD_BYTES = 1 << 20
_RUN = "\0run"
_TOTAL = re.compile(rb'(?i)"?(grand )?(totals?|sum|mean|average):?"?\s*[,;\t|]')
_USUAL = [name for names in (*CONVENTIONS.values(), *LONG_COLUMNS.values()) for name in names]


class Header(NamedTuple):
    line: int
    """The header's line, counted from 0."""
    delimiter: str
    names: list[str]


def decoded(content: bytes) -> str:
    """Decode UTF-8. Any other byte is kept as it is, so a note in an unused column does no harm."""
    return content.decode(errors="surrogateescape")


def cells_of(line: str, delimiter: str) -> list[str]:
    """Split a line into cells. If the delimiter is a space, a run of them counts as one."""
    line = line[:_MAX_LINE].lstrip("\ufeff").rstrip("\r\n")
    line = line.strip() if delimiter == " " else line
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def is_figure(cell: str) -> bool:
    """Return whether a cell is a number or a time."""
    return _FIGURES.fullmatch(cell) is not None


def _candidates(lines: Sequence[str]) -> Iterator[Header]:
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        uncommented = re.sub(r"^\ufeff?#\s+", "", line)  # As NumPy writes a header.
        for delimiter in DELIMITERS:
            yield Header(number, delimiter, cells_of(uncommented, delimiter))


def find_header(lines: Sequence[str], count_wanted: Callable[[list[str]], int]) -> Header:
    """Find the line with most of the wanted names.

    A title can mention them too. So among several lines it is the one that is as wide as the rows,
    and then the one that has a row right under it.
    """
    widths = {delimiter: row_width(lines, delimiter) for delimiter in DELIMITERS}

    def fit(header: Header) -> tuple[int, ...]:
        below = (cells_of(line, header.delimiter) for line in lines[header.line + 1 :])
        next_row = next(filter(any, below), [])
        return (
            count_wanted(header.names) if len(header.names) > 1 else 0,
            widths[header.delimiter] > 1 and sum(map(bool, header.names)) > 1,
            sum(map(is_figure, header.names)) < len(header.names) / 2,
            header.delimiter != " ",  # Any sentence is a row of cells between spaces.
            abs(len(header.names) - widths[header.delimiter]) <= 1,
            any(map(is_figure, next_row)),
        )

    return max(_candidates(lines or [""]), key=fit)


def row_width(lines: Sequence[str], delimiter: str) -> int:
    """Return the commonest number of cells in the lines that hold numbers."""
    rows = (cells_of(line, delimiter) for line in lines)
    widths = [len(cells) for cells in rows if any(map(is_figure, cells))]
    return max(widths, key=widths.count, default=0)


def _header(path: Path, lines: list[str], options: ReadOptions) -> Header:
    """Find a log's header. Its `line` is -1 if the table has none."""
    asked = [*options.observations, *options.actions, *(c.name for c in conditions(options))]
    asked += filter(None, [options.episode, options.time, options.tag, options.value])

    def count_wanted(names: list[str]) -> int:
        words = [name for name in names if name and not is_figure(name)]
        usual = {word.lower() for word in words}.intersection(_USUAL)
        found = sum(bool(matching(words, name.strip())) for name in asked)
        # Each row of a long table holds one of the names, so its header must count for more.
        is_long = all(usual.intersection(known) for known in LONG_COLUMNS.values())
        return 2 * (found + is_long) + (len(usual) > 1)

    header = find_header(lines, count_wanted)
    if len(header.names) < 2 or "\0" in "".join(lines):
        raise LeaseError(
            f"Found no rows of numbers in {path}. It needs a header, and then one row a step with "
            "at least an observation and an action. Save it as CSV in UTF-8."
        )
    if all(map(is_figure, filter(None, header.names))):
        return Header(header.line - 1, header.delimiter, [""] * len(header.names))
    return header


def _names(path: Path, header: Header, rows: list[str]) -> list[str]:
    """Return a name for each cell of a row."""
    names = header.names
    extra = row_width(rows, header.delimiter) - len(names)
    cells = [cells_of(row, header.delimiter) for row in rows if row.strip()]
    if extra < 0 and not any(names[extra:]):
        return names[:extra]
    if extra <= 0 or not any(any(row[len(names) :]) for row in cells):
        return names + [""] * extra
    if extra == 1 and all(row.startswith('"') for row in rows if row.strip()):
        return ["", *names]  # R writes row names, and gives their column no name.
    raise LeaseError(
        f"The header of {path} has {len(names)} names, and its rows {len(names) + extra} cells. "
        "Name every column, with no delimiter within a name or a number."
    )


def _units(header: Header, rows: list[str]) -> list[str]:
    """Return the row of units under the header, if there is one."""
    first, *others = [cells_of(row, header.delimiter) for row in rows[:5]] or [[]]
    has_figures = any(re.match(r"[-+.]?\d", cell) and cell[:2] != "1/" for cell in first)
    above_figures = any(is_figure(cell) for row in others for cell in row)
    return first if any(first) and not has_figures and above_figures else []


@dataclass(frozen=True)
class _Body:
    path: Path
    runs: list[bytes]
    """The rows that follow each occurrence of the header."""
    delimiter: str
    names: list[str]

    def read(self, keys: Collection[str]) -> dict[str, Cells]:
        wanted = [key for key in keys if key != _RUN]
        require_one(wanted, self.names)
        tables = [self._table(run, wanted) for run in self.runs]
        table = _without_cut_number(pa.concat_tables(tables), self.runs[-1], self.names)
        runs = np.repeat(np.arange(len(tables)), [*map(len, tables)])[: len(table)]
        return {_RUN: runs, **{key: table[key] for key in wanted}}

    def _table(self, run: bytes, keys: list[str]) -> pa.Table:
        """Parse one run of rows, without letting an unclosed quotation mark swallow the rows after
        it."""
        table, odd_rows = self._parse(run, keys)
        lines = run.count(b"\n") + run.count(b"\r") - run.count(b"\r\n") if b'"' in run else 0
        if len(table) + len(odd_rows) < lines:
            table, odd_rows = self._parse(self._closing_strays(run), keys)
        last_line = decoded(run[-HEAD_BYTES:]).rstrip().splitlines()[-1:]
        for row in odd_rows:
            if row.text.startswith("#") or not row.text.strip(self.delimiter + " "):
                continue
            if [row.text.rstrip()] != last_line or row.actual_columns > row.expected_columns:
                raise LeaseError(
                    f"A row of {self.path} has {row.actual_columns} cells, where the others have "
                    f"{row.expected_columns}: {row.text[:80]!r}. Give it one cell for each column."
                )
            warn(f"Left out the table's last line, which is incomplete: {row.text[:80]!r}.")
        return table

    def _closing_strays(self, run: bytes) -> bytes:
        """Remove the quotation marks of each complete row that leaves one open.

        If a row really continues on the next line, then it or that line is short of cells.
        """
        lines = run.splitlines(keepends=True)
        separator = self.delimiter.encode()
        is_open = False
        for number, line in enumerate(lines):
            if line.count(b'"') % 2:
                whole = (
                    x.count(separator) >= len(self.names) - 1 for x in lines[number : number + 2]
                )
                if not is_open and all(whole):
                    lines[number] = b"".join(line.rsplit(b'"', 1))
                else:
                    is_open = not is_open
        return b"".join(lines)

    def _parse(self, run: bytes, keys: list[str]) -> tuple[pa.Table, list]:
        odd_rows: list = []
        table = arrow_csv.read_csv(
            pa.py_buffer(run or b"\n"),
            arrow_csv.ReadOptions(column_names=self.names),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=b'"' in run,
                invalid_row_handler=lambda row: odd_rows.append(row) or "skip",  # type: ignore[func-returns-value]
            ),
            arrow_csv.ConvertOptions(
                include_columns=keys,
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return table, odd_rows


def _without_cut_number(table: pa.Table, run: bytes, names: list[str]) -> pa.Table:
    """Drop the last row if the file was truncated within its last number.

    That shows as a last value which is shorter than those before it, and far from them.
    """
    if run.endswith((b"\n", b"\r")) or names[-1] not in table.column_names or len(table) < 4:
        return table
    *earlier, last = [(cell or "").strip() for cell in table[names[-1]][-50:].to_pylist()]
    try:
        values = np.array([cell.replace(",", ".") for cell in (*earlier, last)], float)
    except ValueError:
        return table
    moves = abs(np.diff(values))
    digits = [len(re.split("[.,]", cell)[0]) for cell in (*earlier, last)]
    if digits[-1] >= min(digits[:-1]) or moves[-1] <= 3 * moves[:-1].max():
        return table
    warn(f"Left out the table's last line, which seems to be cut short at {last!r}.")
    return table[:-1]


def read_csv(path: Path, options: ReadOptions) -> Log:
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    head = content[:HEAD_BYTES].splitlines(keepends=True)[:HEAD_LINES]
    lines = [*map(decoded, head)]
    header = _header(path, lines, options)
    units = _units(header, lines[header.line + 1 :])
    first_row = header.line + 1 + bool(units)
    names = _names(path, header, lines[first_row:])
    units = [""] * (len(names) - len(header.names)) * (names[:1] != header.names[:1]) + units
    rows = [cells_of(line, header.delimiter) for line in lines[first_row:]]
    rows = [row for row in rows if len(row) == len(names)]
    columns = {}
    for place, name in enumerate(column_names(names)):
        unit = units[place].strip("[]()") if place < len(units) else ""
        dtype = text_type([row[place] for row in rows])
        columns[name] = Column((), dtype, unit=unit or unit_in(name))

    body = content[sum(map(len, head[:first_row])) :]
    end = len(body.rstrip(b" \r\n" + header.delimiter.encode()))
    if ending := re.compile(rb"[\r\n]").search(body, end):  # Spreadsheets add rows of empty cells.
        body = body[: ending.end()]
    last_line = max(body.rfind(b"\n", 0, end), body.rfind(b"\r", 0, end)) + 1
    if _TOTAL.match(body, last_line):
        warn(f"Left out the table's last row, {decoded(body[last_line:end])[:80]!r}.")
        body = body[:last_line]
    runs = [body]
    if any(header.names):  # Files that were joined repeat their header, with or without a title.
        for top in (head[:first_row], head[header.line : first_row]):
            runs = [part for run in runs for part in run.split(b"".join(top))]
        runs = [run.removesuffix(b"\xef\xbb\xbf") for run in runs if run.strip()] or [b""]
    if header.delimiter == " ":
        runs = [re.sub(rb"(?m)^ +| +(?=\r?$)|(?<= ) +", b"", run) for run in runs]

    known = conventional(columns)
    if len(runs) > 1:
        known["parts"].setdefault("episode", _RUN)
    read = _Body(path, runs, header.delimiter, column_names(names)).read
    return Log(format="CSV", steps=None, columns=columns, read=read, is_table=True, **known)
