"""Label files in CSV, as people and spreadsheets write them."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.pairs import LABEL_WORDS, Preferences

COLUMNS = ("first_episode", "first_start", "second_episode", "second_start", "length", "preferred")
ANSWERS = (*LABEL_WORDS, "skip")
MAX_FILE_BYTES = 10_000_000
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES, _MAX_HEADER_LENGTH = 100, 100_000
_NUMBER = re.compile(r"[+-]?[0-9]{1,12}([.,][0-9]{0,30})?([eE][+-]?[0-9]{1,2})?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class Pair:
    """Two segments. Episodes and steps count from 0."""

    first_episode: int
    first_start: int
    second_episode: int
    second_start: int
    length: int

    @property
    def places(self) -> list[tuple[int, int]]:
        return [(self.first_episode, self.first_start), (self.second_episode, self.second_start)]

    @property
    def segments(self) -> set[tuple[int, int, int]]:
        """The same whichever side each segment is on."""
        return {(*place, self.length) for place in self.places}


@dataclass(frozen=True)
class Row:
    pair: Pair
    preferred: str
    predicted: str = ""
    """The labelling page's guess before it was answered. Nothing is learned from it."""


@dataclass(frozen=True)
class Table:
    """A label file: its rows, skips included, and its text, which encodes to the same bytes."""

    lines: list[str]
    delimiter: str
    names: list[str]
    rows: dict[range, Row]
    """By the indices of their lines."""

    def encode(self) -> bytes:
        return "".join(self.lines).encode(errors="surrogateescape")


def read_table(path: Path, data: Transitions) -> Table:
    """Read the file, and check each row against the data's episodes."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LeaseError(f"{path} is over the limit of 10 MB for a label file. Use fewer rows.")
    # The six columns are ASCII, so a byte that is not UTF-8 can only be in a column we ignore.
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        lines = file.readlines()
    start, delimiter, names = _find_header(path, lines)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    rows, index = {}, start + 1
    try:
        for cells in reader:
            span = range(index, start + 1 + reader.line_num)
            if len(span) > 1 and _quote_runs_on(lines[span.start : span.stop], cells, delimiter):
                raise ValueError("a quotation mark is never closed. Close or remove it.")
            named = dict(zip(names, map(str.strip, cells), strict=False))
            wanted = [named.get(name, "") for name in COLUMNS]
            if any(wanted) and _column_names(wanted) != list(COLUMNS):
                row = parse_row(wanted, data)
                rows[span] = Row(row.pair, row.preferred, named.get("predicted", ""))
            index = span.stop
    except (ValueError, csv.Error) as error:
        raise LeaseError(f"{path}, line {index + 1}: {error}") from None
    return Table(lines, delimiter, names, rows)


def to_preferences(rows: Iterable[Row], data: Transitions) -> Preferences:
    answered = [row for row in rows if row.preferred != "skip"]
    places = np.array([row.pair.places for row in answered], int).reshape(-1, 2, 2)
    first, second = (data.episode_starts[places[..., 0]] + places[..., 1]).T
    lengths = np.array([row.pair.length for row in answered])
    labels = np.array([LABEL_WORDS[row.preferred] for row in answered])
    return Preferences.from_starts(first, second, lengths, labels)


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().strip('\ufeff" ').lower()) for cell in cells]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, its delimiter and its names. Whatever stands above it is a title."""
    candidates = []
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            text = [line[:_MAX_HEADER_LENGTH].lstrip("\ufeff")]
            cells = next(csv.reader(text, delimiter=delimiter, skipinitialspace=True), [])
            candidates.append((index, delimiter, _column_names(cells)))
    best = max(candidates, key=lambda found: len({*found[2]} & {*COLUMNS}), default=(0, ",", []))
    place, names = f"{path}, line {best[0] + 1}", best[2]
    missing = [name for name in COLUMNS if name not in names]
    if len(missing) == len(COLUMNS):
        raise LeaseError(
            f"{path} has no header line, or is not UTF-8 text. Save it as CSV (UTF-8) with the "
            f"header {','.join(COLUMNS)}."
        )
    if missing:
        raise LeaseError(
            f"{place}: the header lacks {', '.join(missing)}. It needs {','.join(COLUMNS)}."
        )
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise LeaseError(f"{place}: name the column {twice[0]} exactly once.")
    return best


def _quote_runs_on(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Whether a record of several lines comes from a stray quotation mark, not from a long note:
    the mark is never closed, or it has swallowed a line that is a row in its own right."""
    inner = (line.split(delimiter) for cell in cells for line in cell.splitlines()[1:])
    return "".join(lines).count('"') % 2 == 1 or any(
        len(parts) >= len(COLUMNS) and {*_column_names(parts)} & {*ANSWERS} for parts in inner
    )


def _whole_number(column: str, text: str) -> int:
    if _THOUSANDS_OR_DECIMAL.fullmatch(text):
        raise ValueError(
            f"{column} is {text!r}, which could be thousands or a decimal. Write plain digits."
        )
    value = Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    if value is None or value < 0 or value != int(value):
        raise ValueError(f"{column} is {text[:40]!r}. Write a whole number, 0 or more.")
    return int(value)


def parse_row(cells: list[str], data: Transitions) -> Row:
    """From cells in the order of `COLUMNS`. A ValueError says what is wrong with them."""
    pair = Pair(*map(_whole_number, COLUMNS[:5], cells[:5]))
    word, length = cells[5].lower(), pair.length
    if word not in ANSWERS:
        why = " Libraries disagree on what digits mean." if _NUMBER.fullmatch(word) else ""
        raise ValueError(f"preferred is {cells[5][:40]!r}.{why} Write first, second, tie or skip.")
    if length == 0:
        raise ValueError("length is 0. A segment needs at least one step.")
    lengths = data.episode_lengths
    for episode, start in pair.places:
        if episode >= len(lengths):
            raise ValueError(
                f"there is no episode {episode}; the data has episodes 0 to {len(lengths) - 1}. "
                "Count from 0, and check that the labels were given on this dataset."
            )
        if start + length > lengths[episode]:
            raise ValueError(
                f"steps {start} to {start + length - 1} lie outside episode {episode}, whose last "
                f"step is {lengths[episode] - 1}. Start earlier or shorten the segment."
            )
    return Row(pair, word)
