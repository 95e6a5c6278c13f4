"""Reading a label file's CSV text, as people and spreadsheets write it: its header and its
cells."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lease_envs.base.errors import LeaseError
from lease_envs.base.text import decode
from lease_envs.data.readers.text_table import MAX_TITLE_LINES, find_header

Kind = Literal["preferred", "rating", "success", "rank"]
"""A file's kind is the name of its column of answers."""

COLUMNS = ("first_episode", "first_start", "second_episode", "second_start", "length", "preferred")
_CLIP = ("episode", "start", "length", "fingerprint", "predicted")
KNOWN: dict[Kind, tuple[str, ...]] = {
    "preferred": (
        *COLUMNS,
        "first_length",
        "second_length",
        "first_fingerprint",
        "second_fingerprint",
        "predicted",
    ),
    "rating": ("rating", *_CLIP),
    "success": ("success", *_CLIP),
    "rank": ("rank", "ranking", *_CLIP),
}
_HEADERS = f"{','.join(COLUMNS)} or episode,rating or episode,success or ranking,episode,rank"
_ANSWER_WORDS = {"first", "second", "tie", "skip"}
_PLACE = re.compile(r"(^|_)(start|begin|end|stop|length|duration|steps?|frames?)$")

MAX_FILE_BYTES = 10_000_000
MAX_LINES = 1_100_000


@dataclass(frozen=True)
class Table:
    """A label file's text. Encoding it gives back the same bytes."""

    path: Path
    lines: list[str]
    header: int
    delimiter: str
    names: list[str]
    kind: Kind
    encoding: str
    mark: str
    """The byte-order mark, if the file begins with one."""

    def encode(self) -> bytes:
        try:
            return (self.mark + "".join(self.lines)).encode(self.encoding)
        except UnicodeEncodeError as error:
            raise LeaseError(
                f"The encoding of {self.path} cannot hold this episode's name. Save it as CSV in "
                "UTF-8."
            ) from error

    def refusal(self, index: int, cause: object) -> LeaseError:
        return LeaseError(f"{self.path}, line {index + 1}: {cause}")

    def records(self) -> Iterator[tuple[range, dict[str, str]]]:
        """Yield each row's lines, and its cells in the known columns that the file has."""
        columns = {name: i for i, name in enumerate(self.names) if name in KNOWN[self.kind]}
        index = first = self.header + 1
        reader = csv.reader(self.lines[first:], delimiter=self.delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                span = range(index, first + reader.line_num)
                if len(span) > 1 and self._quote_runs_on(span, cells):
                    raise csv.Error("a quotation mark is never closed. Close or remove it.")
                if any(cells):
                    named = {
                        n: cells[i].strip() if i < len(cells) else "" for n, i in columns.items()
                    }
                    if self.kind == "rating" and "".join(cells[len(self.names) :]).isdigit():
                        raise csv.Error("there are more cells than columns. Write 4.5, not 4,5.")
                    filled = any(cell for name, cell in named.items() if name != "predicted")
                    if filled and not self._repeats_header(named):
                        yield span, named
                index = span.stop
        except csv.Error as error:
            raise self.refusal(index, error) from None

    def _repeats_header(self, named: dict[str, str]) -> bool:
        return all(name == _column_name(cell) for name, cell in named.items())

    def _quote_runs_on(self, span: range, cells: list[str]) -> bool:
        """Return whether a record of several lines comes from a stray quotation mark, not a long
        note.

        That is so if the mark is never closed, or if it has swallowed a line that is itself a row.
        """
        inner = (line.split(self.delimiter) for cell in cells for line in cell.splitlines()[1:])
        return "".join(self.lines[span.start : span.stop]).count('"') % 2 == 1 or any(
            map(self._looks_like_a_row, inner)
        )

    def _looks_like_a_row(self, parts: list[str]) -> bool:
        named = dict(zip(self.names, map(_column_name, parts), strict=False))
        if self.kind == "preferred":
            return named.get("preferred") in _ANSWER_WORDS
        return self.kind in named and named.get("episode", "").isdigit()


def read_table(path: Path) -> Table:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LeaseError(f"{path} is over the limit of 10 MB for a label file. Use fewer rows.")
    text, encoding = decode(content := path.read_bytes())
    mark = "\ufeff" * content.startswith("\ufeff".encode(encoding, "ignore") or b"\0")
    lines = io.StringIO(text, newline="").readlines()
    if len(lines) > MAX_LINES:
        raise LeaseError(f"{path} is over the limit of {MAX_LINES:,} lines. Remove the empty ones.")
    header = find_header(lines[: 2 * MAX_TITLE_LINES], _count_wanted)
    names = [*map(_column_name, header.names)]
    kind = max(KNOWN, key=lambda kind: _known_count(names, kind))
    table = Table(path, lines, header.line, header.delimiter, names, kind, encoding, mark)
    _check_header(table)
    return table


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('\ufeff"# ').lower())


def _known_count(names: list[str], kind: Kind) -> tuple[bool, int]:
    known = {*names} & {*KNOWN[kind]}
    return kind in known and len(known) > 1, len(known)


def _count_wanted(cells: list[str]) -> int:
    names = [*map(_column_name, cells)]
    return max(_known_count(names, kind) for kind in KNOWN)[1]


def _required(table: Table) -> list[str]:
    """List the required columns. A file gives both the starts and the lengths of its clips, or
    neither."""
    names = {*table.names}
    if table.kind != "preferred":
        return ["episode", table.kind, *["start", "length"] * bool(names & {"start", "length"})]
    if not names & {"first_start", "second_start", "length", "first_length", "second_length"}:
        return ["first_episode", "second_episode", "preferred"]
    lengths = ["first_length", "second_length"] if "first_length" in names else ["length"]
    return [*COLUMNS[:4], *lengths, "preferred"]


def _check_header(table: Table) -> None:
    names = table.names
    known = KNOWN[table.kind]
    required = _required(table)
    if not {*names} & {*known}:
        raise LeaseError(
            f"{table.path} has no header line. Save it as CSV with the header {_HEADERS}."
        )
    answers = [kind for kind in KNOWN if kind in names]
    places = [name for name in names if _PLACE.search(name)]
    if not answers and table.kind != "preferred":
        cause = f"the header has no column of answers. It needs {_HEADERS}."
    elif missing := [name for name in required if name not in names]:
        cause = f"the header lacks {', '.join(missing)}. It needs {','.join(required)}."
    elif twice := [name for name in known if names.count(name) > 1 and name != "predicted"]:
        cause = f"name the column {twice[0]} exactly once."
    elif table.kind != "preferred" and len(answers) > 1:
        cause = f"it has both {' and '.join(answers)}. Keep one, or give each a file of its own."
    elif places and not {*places} & {*known}:
        cause = (
            f"the column {places[0]} seems to mark a part of an episode. Give starts and lengths "
            "in the columns named for them, or remove it to label whole episodes."
        )
    else:
        return
    raise table.refusal(table.header, cause)
