"""The header of a table in a text file, of logs or of labels.

Nothing is guessed from how lines look. The header is the line that holds the columns which are
asked for, and the delimiter is the one under which it does.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

DELIMITERS = ",;\t| "
MAX_TITLE_LINES = 100
_MAX_LINE = 100_000
_FIGURES = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ eE]*")


class Header(NamedTuple):
    line: int
    """From 0."""
    delimiter: str
    names: list[str]


def decoded(content: bytes) -> str:
    """UTF-8. Any other byte is kept as it is, so a note in an unused column does no harm."""
    return content.decode(errors="surrogateescape")


def cells_of(line: str, delimiter: str) -> list[str]:
    """Spaces as the delimiter may come in runs."""
    line = line[:_MAX_LINE].lstrip("\ufeff").rstrip("\r\n")
    line = line.strip() if delimiter == " " else line
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def is_figure(cell: str) -> bool:
    """Whether it is a number or a time."""
    return _FIGURES.fullmatch(cell) is not None


def _candidates(lines: Sequence[str]) -> Iterator[Header]:
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        uncommented = re.sub(r"^\ufeff?#\s+", "", line)  # As NumPy writes a header.
        for delimiter in DELIMITERS:
            yield Header(number, delimiter, cells_of(uncommented, delimiter))


def find_header(lines: Sequence[str], count_wanted: Callable[[list[str]], int]) -> Header:
    """The line with most of the wanted names. A title can mention them too, so of several it is
    the one that is as wide as the rows, and then the one that has a row right under it."""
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
    """The commonest number of cells in the lines that hold figures."""
    rows = (cells_of(line, delimiter) for line in lines)
    widths = [len(cells) for cells in rows if any(map(is_figure, cells))]
    return max(widths, key=widths.count, default=0)
