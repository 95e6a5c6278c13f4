"""Reading tables from text files, such as CSV. Label files use its header search too.

The header is the line that holds the columns which are asked for, and the delimiter is the one
under which it does.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from lease_envs.base.arrays import chunks
from lease_envs.base.errors import LeaseError, warn
from lease_envs.base.text import as_utf8, listing, matching
from lease_envs.data.options import ReadOptions, conditions
from lease_envs.data.readers.log import (
    CONVENTIONS,
    SECTION,
    STATES,
    Cells,
    Column,
    Log,
    conventional,
)
from lease_envs.data.readers.tables import (
    DATE_OR_CLOCK,
    cells,
    column_names,
    long_columns,
    text_type,
    unit_in,
)

DELIMITERS = ",;\t| "
MAX_TITLE_LINES = 100
_MAX_LINE = 100_000
_FIGURES = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ eETZ]*|nan|NaN|NA")

HEAD_LINES = 300
HEAD_BYTES = 1 << 20
_MAX_SUBHEADERS = 4
_NUMBER = re.compile(r"(?!-?0\d)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|NaN")
_LINE_END = re.compile(rb"[\r\n]")
_FOOTER = re.compile(r'(?i)"?((grand )?(totals?|sum|mean|average):?|\$RT_\w+\$)"?\s*([,;\t|]|$)')
_USUAL = [name for names in CONVENTIONS.values() for name in names]


class Header(NamedTuple):
    line: int
    """The header's line, counted from 0."""
    delimiter: str
    names: list[str]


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
    """Find a log's header. Without one, it has empty names and the first row's line."""
    asked = [*options.observations, *options.actions, *(c.name for c in conditions(options))]
    asked += filter(None, [options.episode, options.time, options.tag, options.value])

    def count_wanted(names: list[str]) -> int:
        words = [name for name in names if name and not is_figure(name)]
        usual = {word.lower() for word in words}.intersection(_USUAL)
        found = sum(bool(matching(words, name.strip())) for name in asked)
        # Each row of a long table holds one of the names, so its header must count for more.
        is_long = all(long_columns(words, part) for part in ("tag", "value"))
        return 2 * (found + is_long) + (len(usual) > 1)

    header = find_header(lines, count_wanted)
    if len(header.names) < 2 or "".join(lines).count("\0") > len(lines) / 2:
        raise LeaseError(
            f"Found no rows of numbers in {path}. It needs a header, and then one row a step with "
            "at least an observation and an action. Save it as CSV in UTF-8."
        )
    if all(is_figure(name) or DATE_OR_CLOCK.match(name) for name in header.names if name):
        return header._replace(names=[""] * len(header.names))
    return header


def _names(path: Path, header: Header, rows: list[str]) -> list[str]:
    """Return a name for each cell of a row."""
    names = header.names
    width = row_width(rows, header.delimiter)
    extra = width - len(names)
    cells = [cells_of(row, header.delimiter) for row in rows if row.strip()]
    if extra < 0 and not any(names[extra:]):
        return names[:extra]
    if extra < 0 and width and all(len(row) < len(names) for row in cells):
        raise LeaseError(
            f"The header of {path} has {len(names)} names, and its rows only {width} cells. Give "
            "each row one cell for each name, and put no delimiter within a name."
        )
    if extra <= 0 or not any(any(row[len(names) :]) for row in cells):
        return names + [""] * extra
    if extra == 1 and all(row.startswith('"') for row in rows if row.strip()):
        return ["", *names]  # R writes row names, and gives their column no name.
    raise LeaseError(
        f"The header of {path} has {len(names)} names, and its rows {len(names) + extra} cells. "
        "Name every column, with no delimiter within a name or a number."
    )


def _is_data(cells: list[str]) -> bool:
    """Return whether a row holds values, and not units or descriptions of the columns."""
    filled = [cell.lower() for cell in cells if cell]
    values = [c for c in filled if re.match(r"(?!1/)[-+.]?\d", c) or c in STATES or c == "nan"]
    has_figure = any(_NUMBER.fullmatch(cell) or DATE_OR_CLOCK.match(cell) for cell in values)
    return has_figure or len(values) > len(filled) / 2 or any(map(DATE_OR_CLOCK.match, filled))


def _subheader(rows: list[str], delimiter: str) -> tuple[int, list[str]]:
    """Count the rows of units and descriptions under the header, and return the units."""
    cells = [cells_of(row, delimiter) for row in rows[: _MAX_SUBHEADERS + 1]]
    count = next((place for place, row in enumerate(cells) if _is_data(row)), 0)
    short = (row for row in cells[:count] if any(row) and all(len(c.split()) <= 2 for c in row))
    with_symbols = sorted(short, key=lambda row: not re.search(r"[%°/]", "".join(row)))
    return count, next(iter(with_symbols), [])


@dataclass(frozen=True)
class _Section:
    """A header, and the rows up to the next one."""

    top: bytes
    """The header's own lines."""
    names: list[str]
    units: list[str]
    body: memoryview
    has_quotes: bool = False


def _section(path: Path, header: Header, text: memoryview) -> _Section:
    """Split a text into its header's lines and its rows."""
    head = bytes(text[:HEAD_BYTES]).splitlines(keepends=True)[:HEAD_LINES]
    lines = [line.decode(errors="replace") for line in head]
    first_row = int(any(header.names))
    count, units = _subheader(lines[1:], header.delimiter) if first_row else (0, [])
    first_row += count
    names = _names(path, header, lines[first_row:] or [""])
    units = [""] * (len(names) - len(header.names)) * (names[:1] != header.names[:1]) + units
    units = [unit.strip("[]()") for unit in units] + [""] * len(names)
    top = b"".join(head[:first_row])
    return _Section(top, column_names(names), units[: len(names)], text[len(top) :])


def _header_cells(line: bytes, header: Header) -> list[str] | None:
    """Return a line's cells if it is a header again, perhaps with other columns."""
    cells = cells_of(re.sub(r"^\ufeff?#\s+", "", line.decode(errors="replace")), header.delimiter)
    filled = [cell for cell in cells if cell]
    shared = len({*filled} & {*header.names})
    return cells if shared > max(len(filled) / 2, 1) and not _is_data(cells) else None


def _later_headers(content: bytes, start: int, header: Header) -> Iterator[tuple[int, Header]]:
    """Find where the header comes again, as it does in joined files and in InfluxDB's exports."""
    head = content[start : start + _MAX_LINE].splitlines()[1:HEAD_LINES]
    rows = b"\n".join(line for line in head if not _header_cells(line, header))
    marks = sorted({name.encode() for name in header.names if name}, key=len, reverse=True)
    first_row = _LINE_END.search(content, start)
    found = {}
    for mark in [mark for mark in marks if mark not in rows][:2]:
        # A search for one byte is many times quicker, and rules most files out.
        rare = [byte for byte in mark if byte not in rows]
        place = first_row.end() if first_row else len(content)
        if rare and content.find(rare[0], place) < 0:
            continue
        while (place := content.find(mark, place)) >= 0:
            nearby = max(place - _MAX_LINE, 0)
            begin = content.rfind(b"\n", nearby, place) + 1
            begin = max(begin, content.rfind(b"\r", max(begin, nearby), place) + 1)
            ending = _LINE_END.search(content, place)
            place = ending.end() if ending else len(content)
            if begin > start and (cells := _header_cells(content[begin:place], header)):
                found[begin] = header._replace(names=cells)
    yield from sorted(found.items())


def _without_footer(
    body: memoryview, delimiter: str, titles: list[str], skipped: Counter[str]
) -> memoryview:
    """Remove what follows the rows: empty cells, a row of totals, and the next header's titles."""
    wording = {re.sub(r"[\d\ufeff]+", "", title).strip() for title in titles}
    has_comments = any(title.startswith("#") for title in titles)
    end = len(body)
    for line in reversed(bytes(body[-HEAD_BYTES:]).splitlines(keepends=True)):
        text = line.decode(errors="replace").strip("\ufeff \r\n")
        is_title = re.sub(r"\d+", "", text) in wording and not _is_data(cells_of(text, delimiter))
        if _FOOTER.match(text):
            skipped["a footer"] += 1
            if "$" not in text:
                warn(f"Left out the table's last row, {text[:80]!r}.")
        elif text.strip(delimiter) and not is_title and not (has_comments and text[0] == "#"):
            break
        end -= len(line)
    return body[:end]


def _sections(
    path: Path, content: bytes, header: Header, titles: list[str], skipped: Counter[str]
) -> list[_Section]:
    start = sum(len(title.encode()) for title in titles)
    headers = [(start, header), *_later_headers(content, start, header)]
    ends = [begin for begin, _ in headers[1:]] + [len(content)]
    sections: list[_Section] = []
    for (begin, own), end in zip(headers, ends, strict=True):
        text = memoryview(content)[begin:end]
        if sections and text[: len(sections[0].top)] == sections[0].top:
            section = replace(sections[0], body=text[len(sections[0].top) :])
        else:
            section = _section(path, own, text)
        body = _without_footer(section.body, header.delimiter, titles, skipped)
        has_quotes = content.find(b'"', begin + len(section.top), end) >= 0
        sections.append(replace(section, body=body, has_quotes=has_quotes))
    return [section for section in sections if len(section.body)] or sections[:1]


@dataclass(frozen=True)
class _Body:
    path: Path
    sections: list[_Section]
    delimiter: str
    numeric: set[str]
    """The columns that begin with plain numbers, and that are wanted as numbers."""
    skipped: Counter[str]

    def read(self, keys: Collection[str]) -> dict[str, Cells]:
        wanted = [key for key in keys if key != SECTION] or self.sections[0].names[:1]
        self._require_same_units(wanted)
        try:
            tables = [self._table(section, wanted, self.numeric) for section in self.sections]
        except pa.ArrowInvalid:  # Words come later among the numbers.
            tables = [self._table(section, wanted, set()) for section in self.sections]
        table = pa.concat_tables(tables)
        if cut := _cut_number(self.sections[-1], self.delimiter):
            self._skip_last_line(f"seems to be cut short at {cut!r}")
            table = table[:-1]
        values = {key: cells(key, table[key], ()) for key in wanted}
        if SECTION in keys:
            values[SECTION] = np.repeat(np.arange(len(tables)), [*map(len, tables)])[: len(table)]
        return values

    def _require_same_units(self, keys: list[str]) -> None:
        units = [dict(zip(s.names, s.units, strict=True)) for s in self.sections]
        for key in keys:
            if len(found := {own.get(key) or "" for own in units} - {""}) > 1:
                raise LeaseError(
                    f"{self.path} gives {key!r} the units {listing(sorted(found))}. Convert its "
                    "values to one."
                )

    def _skip_last_line(self, reason: str) -> None:
        if not self.skipped["an incomplete last line"]:
            self.skipped["an incomplete last line"] = 1
            warn(f"Left out the table's last line, which {reason}.")

    def _table(self, section: _Section, keys: list[str], numeric: set[str]) -> pa.Table:
        """Parse a section, without letting an unclosed quotation mark swallow the rows after it."""
        types = {key: pa.float64() if key in numeric else pa.string() for key in keys}
        table, odd_rows = self._parse(section, types)
        if section.has_quotes and len(table) + len(odd_rows) < _count_lines(section.body):
            closed = self._closing_strays(bytes(section.body), len(section.names))
            table, odd_rows = self._parse(replace(section, body=memoryview(closed)), types)
        for row in odd_rows:
            if row.text.startswith("#") or not row.text.strip(self.delimiter + " "):
                continue
            is_last = [row.text.rstrip()] == [line.rstrip() for line in _tail(section)[-1:]]
            if not is_last or row.actual_columns > row.expected_columns:
                raise LeaseError(
                    f"A row of {self.path} has {row.actual_columns} cells, where the others have "
                    f"{row.expected_columns}: {row.text[:80]!r}. Give it one cell for each column."
                )
            self._skip_last_line(f"is incomplete: {row.text[:80]!r}")
        return table

    def _closing_strays(self, text: bytes, width: int) -> bytes:
        """Remove the quotation marks of each complete row that leaves one open.

        If a row really continues on the next line, then it or that line is short of cells.
        """
        lines = text.splitlines(keepends=True)
        separator = self.delimiter.encode()
        is_open = False
        for number, line in enumerate(lines):
            if line.count(b'"') % 2:
                whole = (x.count(separator) >= width - 1 for x in lines[number : number + 2])
                if not is_open and all(whole):
                    lines[number] = b"".join(line.rsplit(b'"', 1))
                else:
                    is_open = not is_open
        return b"".join(lines)

    def _parse(self, section: _Section, types: dict) -> tuple[pa.Table, list]:
        body = section.body
        names = section.names
        odd_rows: list = []
        if self.delimiter == " ":
            body = memoryview(re.sub(rb"(?m)^ +| +(?=\r?$)|(?<= ) +", b"", body))
        table = arrow_csv.read_csv(
            pa.py_buffer(body if len(body) else b"\n"),
            arrow_csv.ReadOptions(column_names=names, block_size=max(16_384 * len(names), 1 << 20)),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=section.has_quotes,
                invalid_row_handler=lambda row: odd_rows.append(row) or "skip",  # type: ignore[func-returns-value]
            ),
            arrow_csv.ConvertOptions(
                include_columns=[*types],
                include_missing_columns=True,
                column_types=types,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return table, odd_rows


def _count_lines(body: memoryview) -> int:
    content = np.frombuffer(body, np.uint8)
    parts = [content[part] for part in chunks(len(content), HEAD_BYTES)]
    return max(sum(int(np.count_nonzero(part == end)) for part in parts) for end in b"\n\r")


def _tail(section: _Section) -> list[str]:
    return bytes(section.body[-HEAD_BYTES:]).decode(errors="replace").splitlines()[-50:]


def _cut_number(section: _Section, delimiter: str) -> str | None:
    """Return the file's last value, if the file was truncated within it.

    That shows as a value which is shorter than those before it, and far from them.
    """
    if bytes(section.body[-1:]) in b"\r\n":
        return None
    rows = [cells_of(line, delimiter) for line in _tail(section)]
    if len(rows) < 4 or any(len(row) != len(section.names) for row in rows):
        return None
    last_cells = [row[-1] for row in rows]
    try:
        values = np.array([cell.replace(",", ".") for cell in last_cells], float)
    except ValueError:
        return None
    moves = abs(np.diff(values))
    digits = [len(re.split("[.,]", cell)[0]) for cell in last_cells]
    is_cut = digits[-1] < min(digits[:-1]) and moves[-1] > 3 * moves[:-1].max()
    return last_cells[-1] if is_cut else None


def read_csv(path: Path, options: ReadOptions) -> Log:
    content = as_utf8(path.read_bytes())
    head = content[:HEAD_BYTES].splitlines(keepends=True)[:HEAD_LINES]
    lines = [line.decode(errors="replace") for line in head]
    header = _header(path, lines, options)
    separator = header.delimiter.encode()
    if separator != b" " and content.find(separator + b' "', 0, content.rfind(b'"') + 1) >= 0:
        content = content.replace(separator + b' "', separator + b'"')  # Arrow skips no space.
        lines = [line.replace(f'{header.delimiter} "', f'{header.delimiter}"') for line in lines]
    skipped: Counter[str] = Counter()
    sections = _sections(path, content, header, lines[: header.line], skipped)

    as_text = [c.name for c in conditions(options)] + [options.episode or "", options.tag or ""]
    columns: dict[str, Column] = {}
    numeric = set()
    has_commas = False
    for section in sections:
        if {*section.names} <= columns.keys():
            continue
        first_lines = bytes(section.body[:HEAD_BYTES]).splitlines()[:HEAD_LINES]
        rows = [cells_of(line.decode(errors="replace"), header.delimiter) for line in first_lines]
        rows = [row for row in rows if len(row) == len(section.names)]
        for place, (name, unit) in enumerate(zip(section.names, section.units, strict=True)):
            own = [row[place] for row in rows if row[place]]
            columns.setdefault(name, Column((), text_type(own), unit=unit or unit_in(name)))
            if own and all(map(_NUMBER.fullmatch, own)):
                numeric.add(name)
        has_commas |= any(re.match(r"[-+]?\d*,\d", cell) for row in rows for cell in row)
    known = conventional(columns)
    numeric = set() if has_commas else numeric  # Beside decimal commas, 1.200 may be 1200.
    # As numbers, names such as 1.10 and 1.1 would be one.
    numeric -= {key for name in as_text for key in matching(columns, name.strip())}
    numeric -= {known["parts"].get("episode"), *long_columns(columns, "tag")}
    if len(sections) > 1:
        known["parts"].setdefault("episode", SECTION)
    body = _Body(path, sections, header.delimiter, numeric, skipped)
    return Log(
        format="CSV",
        steps=None,
        columns=columns,
        read=body.read,
        is_table=True,
        skipped=skipped,
        **known,
    )
