"""The CSV file that a person's answers go into, changed one row at a time."""

import csv
import io
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Generic, TypeVar, cast

from lease_envs.base.errors import LeaseError
from lease_envs.base.files import locked, write_atomically
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.csv_labels import Pair, Rating, Row, read_rows
from lease_envs.feedback.csv_table import COLUMNS, Kind, Table, read_table
from lease_envs.feedback.fingerprints import clip_fingerprint, to_text
from lease_envs.feedback.numbering import Clip, cells_of_clip

Answer = TypeVar("Answer", bound=Row | Rating)
_CONTENTS = {"preferred": "pairs", "rating": "ratings", "success": "success flags", "rank": "ranks"}


class _AnswerFile(Generic[Answer]):
    """A label file that several tabs or servers can share.

    Every change rereads the file under a lock and replaces it whole. So a crash never leaves half a
    row, and all other lines keep their bytes. Reading takes the lock too, since Windows cannot
    replace a file that is open.
    """

    kind: ClassVar[Kind]
    header: ClassVar[tuple[str, ...]]

    def __init__(self, path: Path, data: Transitions, whole_episodes: bool = False) -> None:
        self.path = path.expanduser().resolve()
        self._data = data
        self._turn = threading.Lock()  # Threads queue here, and so need not poll the file's lock.
        with locked(self.path):
            if not self.path.exists() or not self.path.stat().st_size:
                write_atomically(self.path, f"{','.join(self.header)}\n".encode())
            table = read_table(self.path)
        names_suffice = whole_episodes and len({*data.episode_names}) == len(data.episode_names)
        if table.kind != self.kind or not ("length" in table.names or names_suffice):
            whole = " of whole episodes" * (table.kind == self.kind)
            raise LeaseError(
                f"{path} holds {_CONTENTS[table.kind]}{whole}, so {_CONTENTS[self.kind]} of clips "
                "cannot be added to it. Pass another file with --labels; a build takes several."
            )
        read_rows(table, data).report(path)

    @contextmanager
    def _reading(self) -> Iterator[tuple[Table, dict[range, Answer]]]:
        if not self.path.exists():
            raise LeaseError(
                f"{self.path} has been moved or deleted. Put it back, or start `lease label` "
                "again with --labels and its new place."
            )
        with self._turn, locked(self.path):
            table = read_table(self.path)
            rows = read_rows(table, self._data)
            if not rows.found and rows.gone:  # Another server has begun it on other data.
                rows.report(self.path)
            yield table, cast(dict[range, Answer], rows.by_lines)

    def _save(self, table: Table) -> None:
        mode = stat.S_IMODE(self.path.stat().st_mode)
        write_atomically(self.path, table.encode())
        if mode != stat.S_IMODE(self.path.stat().st_mode):
            self.path.chmod(mode)

    def rows(self) -> list[Answer]:
        """List the rows, skips included, whose clips are still in the data."""
        with self._reading() as (_, rows):
            return [*rows.values()]

    def _subject(self, row: Answer) -> Pair | Clip:
        raise NotImplementedError

    def _cells(self, row: Answer) -> dict[str, object]:
        raise NotImplementedError

    def _answer(self, row: Answer, held: Answer) -> str:
        """Write `row`'s answer for the line of `held`, which has the same clips."""
        return str(self._cells(row)[self.kind])

    def _clip_cells(self, clip: Clip, side: str = "") -> dict[str, object]:
        episode, start = cells_of_clip(clip, self._data)
        return {
            f"{side}episode": episode,
            f"{side}start": start,
            f"{side}length": clip.length,
            f"{side}fingerprint": to_text(clip_fingerprint(self._data, clip.rows(self._data))),
        }

    def add(self, row: Answer) -> Answer:
        """Store `row` unless its clips have an answer. Returns the row that the file holds."""
        with self._reading() as (table, rows):
            for stored in rows.values():
                if _clips(self._subject(stored)) == _clips(self._subject(row)):
                    return stored
            cells = self._cells(row) | {"predicted": row.predicted}
            unended = not table.lines[-1].endswith(("\n", "\r"))
            table.lines.append(_ending(table) * unended)
            table.lines.append(_line(table, [cells.get(name, "") for name in table.names]))
            self._save(table)
        return row

    def change(self, row: Answer) -> None:
        """Store `row` in place of any answer on its clips. The rest of that answer's line stays."""
        with self._reading() as (table, rows):
            clips = _clips(self._subject(row))
            spans = [span for span, held in rows.items() if _clips(self._subject(held)) == clips]
            for span in reversed(spans):
                lines = table.lines[span.start : span.stop]
                (cells,) = csv.reader(lines, delimiter=table.delimiter, skipinitialspace=True)
                cells += [""] * (len(table.names) - len(cells))
                answer = self._answer(row, rows[span])
                cells[table.names.index(self.kind)] = answer
                table.lines[span.start : span.stop] = [_line(table, cells)]
            if spans:
                self._save(table)
        if not spans:
            self.add(row)

    def remove(self, subject: Pair | Clip) -> bool:
        """Take out the last row for this pair or clip. Returns whether there was one."""
        with self._reading() as (table, rows):
            spans = [span for span, row in rows.items() if self._subject(row) == subject]
            if spans:
                del table.lines[spans[-1].start : spans[-1].stop]
                self._save(table)
        return bool(spans)


def _ending(table: Table) -> str:
    return "\r\n" if table.lines[0].endswith("\r\n") else "\n"


def _line(table: Table, cells: Sequence[object]) -> str:
    line = io.StringIO()
    csv.writer(
        line,
        delimiter=table.delimiter,
        lineterminator=_ending(table),
        quoting=csv.QUOTE_ALL if table.delimiter == " " else csv.QUOTE_MINIMAL,
    ).writerow(cells)
    return line.getvalue()


def _clips(subject: Pair | Clip) -> set[Clip]:
    return subject.segments if isinstance(subject, Pair) else {subject}


class LabelFile(_AnswerFile[Row]):
    kind = "preferred"
    header = (*COLUMNS, "predicted", "first_fingerprint", "second_fingerprint")

    def _subject(self, row: Row) -> Pair:
        return row.pair

    def _cells(self, row: Row) -> dict[str, object]:
        first, second = row.pair.clips
        sides = self._clip_cells(first, "first_") | self._clip_cells(second, "second_")
        return sides | {"length": first.length, "preferred": row.preferred}

    def _answer(self, row: Row, held: Row) -> str:
        swapped = {"first": "second", "second": "first"} if row.pair != held.pair else {}
        return swapped.get(row.preferred, row.preferred)


class RatingFile(_AnswerFile[Rating]):
    kind: ClassVar[Kind] = "rating"
    header: ClassVar[tuple[str, ...]] = (
        "episode",
        "rating",
        "start",
        "length",
        "predicted",
        "fingerprint",
    )

    def _subject(self, row: Rating) -> Clip:
        return row.clip

    def _cells(self, row: Rating) -> dict[str, object]:
        rating = "skip" if row.rating is None else f"{row.rating:g}"
        return self._clip_cells(row.clip) | {self.kind: rating}


class FlagFile(RatingFile):
    kind = "success"
    header = ("episode", "success", "start", "length", "fingerprint")
