"""Parsing the rows of a label file: which clips they name, and what they say of them."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lease_envs.base.errors import LeaseError, LeaseWarning, warn
from lease_envs.data.transitions import Transitions
from lease_envs.feedback import fingerprints
from lease_envs.feedback.csv_table import COLUMNS, Kind, Table, read_table
from lease_envs.feedback.numbering import Clip, Numbering
from lease_envs.feedback.preferences import (
    LABEL_WORDS,
    MAX_LABELS,
    RANKING,
    RATING,
    SUCCESS,
    Preferences,
)

ANSWERS = (*LABEL_WORDS, "skip")
MAX_RANKED = 30
_UNANSWERED = ("", "na", "n/a", "#n/a", "nan", "null")
"""How people and programs write that there is no answer."""
_MAX_SKIPS = 40_000
_BY_ORDER = (
    "do not fit the logs' own numbers, so they are counted from 0 in the order of loading. If they "
    "are meant as the logs' numbers, correct those that the logs lack."
)
_BY_SOURCE = (
    "are taken as the logs' own numbers. If the file counts from 0 in the order of loading, "
    "convert them."
)
_NUMBER = re.compile(r"[+-]?[0-9]{1,12}([.,][0-9]{0,30})?([eE][+-]?[0-9]{1,2})?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FLAGS = dict.fromkeys(["true", "yes", "y", "success"], 1.0) | dict.fromkeys(
    ["false", "no", "n", "failure", "fail"], 0.0
)


@dataclass(frozen=True)
class Pair:
    """Two equally long clips."""

    first_episode: int
    first_start: int
    second_episode: int
    second_start: int
    length: int

    @property
    def places(self) -> list[tuple[int, int]]:
        return [(self.first_episode, self.first_start), (self.second_episode, self.second_start)]

    @property
    def clips(self) -> list[Clip]:
        return [Clip(*place, self.length) for place in self.places]

    @property
    def segments(self) -> set[Clip]:
        """The two clips, regardless of which side each is on."""
        return {*self.clips}


@dataclass(frozen=True)
class UnequalPair(Pair):
    second_length: int

    @property
    def clips(self) -> list[Clip]:
        first, second = super().clips
        return [first, replace(second, length=self.second_length)]


@dataclass(frozen=True)
class Row:
    pair: Pair
    preferred: str
    predicted: str = ""
    """The labelling page's guess before it was answered. Nothing is learned from it."""
    line: int = field(default=0, compare=False)
    """The line in its file, counted from 1."""

    @property
    def skipped(self) -> bool:
        return self.preferred == "skip"


@dataclass(frozen=True)
class Rating:
    """A row with one clip and its rating, success flag or rank."""

    clip: Clip
    rating: float | None
    """None means that the clip was skipped."""
    predicted: str = ""
    line: int = field(default=0, compare=False)
    ranking: str = ""
    """The name of the ranking that a rank is in."""
    whole: bool = field(default=False, compare=False)
    """Whether it is of a whole episode that is cut, of which `clip` is only one piece."""

    @property
    def skipped(self) -> bool:
        return self.rating is None


class _Gone(Exception):
    """The data lacks a clip that has a fingerprint."""


def _number(column: str, text: str, points_are_decimal: bool = False) -> Decimal | None:
    if _THOUSANDS_OR_DECIMAL.fullmatch(text) and not (points_are_decimal and "." in text):
        raise ValueError(
            f"{column} is {text!r}, which could be thousands or a decimal. Write plain digits."
        )
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _whole_number(column: str, text: str) -> int:
    value = _number(column, text)
    if value is None or value < 0 or value != int(value):
        raise ValueError(f"{column} is {text[:40]!r}. Write a whole number, 0 or more.")
    return int(value)


def _grade(kind: Kind, text: str, delimiter: str) -> float | None:
    if text.lower() in ("skip", *_UNANSWERED):
        return None
    if kind == "success":
        flag = _FLAGS.get(text.lower(), _number(kind, text, True))
        if flag is None or flag not in (0, 1):
            raise ValueError(f"success is {text[:40]!r}. Write 1 or 0, yes or no, or skip.")
        return float(flag)
    if (value := _number(kind, text, delimiter == ",")) is None:
        better = "higher" if kind == "rating" else "lower"
        raise ValueError(f"{kind} is {text[:40]!r}. Write a number ({better} is better), or skip.")
    return float(value)


class _RowParser:
    """Converts named cells to clips of `data`. A ValueError says what is wrong with the cells."""

    def __init__(self, data: Transitions, numbering: Numbering) -> None:
        self._data = data
        self._numbering = numbering
        self._by_order = Numbering.by_order(data)
        self._finder = fingerprints.ClipFinder(data)
        self.found = 0
        self.moved = 0
        """How many clips with fingerprints were found, and how many of those had moved."""

    def _clip(self, cells: Mapping[str, str], side: str = "") -> Clip:
        name = cells[f"{side}episode"]
        if spelled := self._numbering.spelled(name):
            name = spelled
        elif not self._numbering.is_text:
            name = str(_whole_number(f"{side}episode", name))
        own = f"{side}length"
        column = own if cells.get(own) or "length" not in cells else "length"
        start = length = None
        if cells.get(f"{side}start") or cells.get(column):
            start = _whole_number(f"{side}start", cells[f"{side}start"])
            if not (length := _whole_number(column, cells[column])):
                raise ValueError(f"{column} is 0. A segment needs at least one step.")
        column = f"{side}fingerprint"
        wanted = fingerprints.from_text(column, cells.get(column, ""))
        if wanted == fingerprints.UNKNOWN:
            return self._numbering.clip(name, start, length)
        clip = self._in_place(wanted, name, start, length) or self._search(wanted, length)
        self.found += 1
        return clip

    def _in_place(
        self, wanted: int, name: str, start: int | None, length: int | None
    ) -> Clip | None:
        for numbering in (self._numbering, self._by_order):
            with suppress(ValueError):
                clip = numbering.clip(name, start, length)
                if self._finder.holds(wanted, clip.rows(self._data)):
                    return clip
        return None

    def _search(self, wanted: int, length: int | None) -> Clip:
        lengths = self._data.episode_lengths
        if (length or 0) > lengths.max():
            raise _Gone
        if (row := self._finder.first_row(wanted, np.arange(length) if length else None)) is None:
            raise _Gone
        episode, start = self._data.locate(row)
        self.moved += 1
        return Clip(episode, start, length or int(lengths[episode]))

    def pair(self, cells: Mapping[str, str], line: int = 0) -> Row:
        first, second = self._clip(cells, "first_"), self._clip(cells, "second_")
        word = cells["preferred"].lower()
        word = "skip" if word and word in _UNANSWERED else word
        if word not in ANSWERS:
            why = " Libraries disagree on what digits mean." if _NUMBER.fullmatch(word) else ""
            raise ValueError(
                f"preferred is {cells['preferred'][:40]!r}.{why} Write first, second, tie or skip."
            )
        numbers = first.episode, first.start, second.episode, second.start, first.length
        equal = first.length == second.length
        pair = Pair(*numbers) if equal else UnequalPair(*numbers, second.length)
        return Row(pair, word, cells.get("predicted", ""), line)

    def rating(
        self, cells: Mapping[str, str], line: int = 0, kind: Kind = "rating", delimiter: str = ","
    ) -> Rating:
        if cells.get("ranking") == "":
            raise ValueError("ranking is empty. Name the ranking on each of its rows.")
        clip = self._clip(cells)
        grade = _grade(kind, cells[kind], delimiter)
        ranking = unicodedata.normalize("NFKC", cells.get("ranking", "")).casefold()
        pieces = self._numbering.pieces(str(self._data.episode_names[clip.episode]).strip())
        whole = not cells.get("start") and len(pieces) > 1
        if whole and kind == "success":  # An episode's outcome is that of its last piece.
            clip = Clip(pieces[-1], 0, int(self._data.episode_lengths[pieces[-1]]))
        return Rating(clip, grade, cells.get("predicted", ""), line, ranking, whole)


def parse_row(cells: Mapping[str, str], data: Transitions) -> Row:
    """Parse a pair whose episodes count in the order of loading, or raise a ValueError."""
    named = {column: cells[column] for column in COLUMNS}
    named["second_length"] = cells.get("second_length", "")
    return _RowParser(data, Numbering.by_order(data)).pair(named)


def parse_rating(cells: Mapping[str, str], data: Transitions) -> Rating:
    """Parse the cells `episode`, `rating`, `start` and `length`, as `parse_row` does."""
    return _RowParser(data, Numbering.by_order(data)).rating(cells)


class Rows(NamedTuple):
    by_lines: dict[range, Row | Rating]
    """Each row, skips included, with its clips where they now are in the data."""
    gone: list[int]
    """The lines whose clips the data lacks."""
    found: int
    moved: int
    bare: list[int]
    """The lines that have no fingerprints."""
    note: str = ""

    def report(self, path: Path) -> None:
        if self.note:
            warn(f"Episodes and steps in {path} {self.note}")
        fingerprints.report_gone(f" in {path}", [f"line {line}" for line in self.gone], self.found)
        if self.bare and (self.gone or self.moved):
            warnings.warn(
                f"The episodes have changed since {path} was written, and the labels on lines "
                f"{fingerprints.name_some(self.bare)} have no fingerprints to follow their "
                "clips by. Check their episode numbers, or remove them.",
                LeaseWarning,
                stacklevel=2,
            )


def _may_count_by_order(table: Table, data: Transitions) -> bool:
    """Return whether a file that does not fit the source's numbers may count in the loading order.

    One mistake, or one episode that was left out, must not move all later labels onto other
    episodes. So the two numberings must agree on the episodes, or the file must name some that the
    source cannot have had.
    """
    cells = (cell for _, row in table.records() for name, cell in row.items() if "episode" in name)
    named = {int(number) for cell in cells if (number := _number("episode", cell)) is not None}
    names = data.episode_names
    if names.dtype.kind == "U" or all(n < len(names) and names[n] == n for n in named):
        return True
    absent = named - {*names.tolist()}
    is_outside = any(number > names.max() or number == 0 for number in absent)
    return is_outside or 2 * len(absent) > len(named)


def read_rows(table: Table, data: Transitions) -> Rows:
    """Read a table by the source's own numbering, or if that does not fit, by the order of loading.

    Label files of the first release always counted by the order of loading.
    """
    by_order = partial(_read_rows, table, data, Numbering.by_order(data))
    try:
        rows = _read_rows(table, data, Numbering.of_source(data))
    except LeaseError:
        with suppress(LeaseError, ValueError):
            if data.numbering is not None and _may_count_by_order(table, data):
                return by_order()._replace(note=_BY_ORDER)
        raise
    with suppress(LeaseError):
        if data.numbering is not None and rows.bare and by_order().by_lines != rows.by_lines:
            return rows._replace(note=_BY_SOURCE)
    return rows


def _read_rows(table: Table, data: Transitions, numbering: Numbering) -> Rows:
    parser = _RowParser(data, numbering)
    rows = {}
    gone = []
    bare = []
    skips = 0
    for span, cells in table.records():
        row: Row | Rating
        line = span.start + 1
        found = parser.found
        try:
            if table.kind == "preferred":
                row = parser.pair(cells, line)
            else:
                row = parser.rating(cells, line, table.kind, table.delimiter)
            rows[span] = row
            skips += row.skipped
            bare += [line] * (parser.found == found and not row.skipped)
        except _Gone:
            gone.append(line)
        except ValueError as error:
            raise table.refusal(span.start, error) from None
        if len(rows) + len(gone) - skips > MAX_LABELS or skips > _MAX_SKIPS:
            limit = f"{MAX_LABELS:,} labels and {_MAX_SKIPS:,} skips"
            raise table.refusal(span.start, f"this is past the limit of {limit}. Use fewer rows.")
    return Rows(rows, gone, parser.found, parser.moved, bare)


def to_preferences(
    rows: Iterable[Row | Rating], data: Transitions, kind: Kind = "rating", file: str = ""
) -> Preferences:
    """Convert the answers in `rows`, pairs first. `kind` says what the numbers of a `Rating`
    are."""
    answered = [row for row in rows if not row.skipped]
    pairs = [row for row in answered if isinstance(row, Row)]
    ratings = [row for row in answered if isinstance(row, Rating)]

    def spans(clips: Iterable[Clip]) -> np.ndarray:
        found = [(data.episode_starts[clip.episode] + clip.start, clip.length) for clip in clips]
        return np.array(found, np.int64).reshape(-1, 2).T

    first, second = (spans(row.pair.clips[side] for row in pairs) for side in (0, 1))
    labels = np.array([LABEL_WORDS[row.preferred] for row in pairs])
    grades = np.array([row.rating for row in ratings], float)
    scales: np.ndarray | int = SUCCESS if kind == "success" else RATING
    if kind == "rank":
        numbers = np.unique([row.ranking for row in ratings], return_inverse=True)[1]
        grades = -grades
        scales = RANKING + numbers
    starts, lengths = spans(row.clip for row in ratings)
    parts = [
        Preferences.from_starts(first[0], second[0], first[1], labels, second[1]),
        Preferences.from_grades(starts, lengths, grades, scales),
    ]
    lines = [row.line for row in pairs] + [row.line for row in ratings]
    joined = Preferences.joined(parts).given_on(data)
    if any(row.whole for row in ratings):
        whole = [False] * len(pairs) + [row.whole for row in ratings]
        joined = replace(joined, whole=np.array(whole))
    return joined.from_file(file, lines) if file else joined


def _check_rankings(table: Table, rows: Rows) -> None:
    rankings: dict[str, dict[Clip, int]] = defaultdict(dict)
    for row in (row for row in rows.by_lines.values() if isinstance(row, Rating)):
        if row.clip in (lines := rankings[row.ranking]):
            cause = "this clip is in its ranking twice. Name each ranking in the column ranking."
            raise table.refusal(row.line - 1, cause)
        if len(lines) == MAX_RANKED:
            cause = f"a ranking is past the limit of {MAX_RANKED} clips. Split it, or rate them."
            raise table.refusal(row.line - 1, cause)
        lines[row.clip] = row.line
    for name, lines in rankings.items():
        if len(lines) == 1 and not rows.gone:
            cause = f"the ranking {name[:40]!r} has one clip. Spell its name alike on all its rows."
            raise table.refusal(min(lines.values()) - 1, cause)


def read_file(path: Path, data: Transitions) -> Preferences:
    rows = read_rows(table := read_table(path), data)
    rows.report(path)
    if table.kind == "rank":
        _check_rankings(table, rows)
    return to_preferences(rows.by_lines.values(), data, table.kind, path.name)
