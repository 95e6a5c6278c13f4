"""The CSV file that a person's answers go into, changed one row at a time."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from lease_envs.base.files import locked, write_atomically
from lease_envs.data.transitions import Transitions
from lease_envs.feedback.csv_labels import COLUMNS, Pair, Row, Table, read_table


class LabelFile:
    """Every change rereads the file under a lock and replaces it whole. So several tabs or servers
    can share it, a kill never leaves half a row, and all other lines keep their bytes."""

    def __init__(self, path: Path, data: Transitions) -> None:
        self.path, self._data = path.expanduser().resolve(), data
        with locked(self.path):
            if not self.path.exists() or not self.path.stat().st_size:
                write_atomically(self.path, ",".join([*COLUMNS, "predicted\n"]).encode())

    def rows(self) -> list[Row]:
        return [*read_table(self.path, self._data).rows.values()]

    @contextmanager
    def _changing(self) -> Iterator[Table]:
        with locked(self.path):
            table = read_table(self.path, self._data)
            yield table
            write_atomically(self.path, table.encode())

    def add(self, row: Row) -> Row:
        """Store `row` unless its pair is there already. Returns the row that the file holds."""
        with self._changing() as table:
            for stored in table.rows.values():
                if stored.pair.segments == row.pair.segments:
                    return stored
            cells = asdict(row.pair) | {"preferred": row.preferred, "predicted": row.predicted}
            ending, line = "\r\n" if table.lines[0].endswith("\r\n") else "\n", io.StringIO()
            if not table.lines[-1].endswith(("\n", "\r")):
                line.write(ending)
            writer = csv.writer(line, delimiter=table.delimiter, lineterminator=ending)
            writer.writerow([cells.get(name, "") for name in table.names])
            table.lines.append(line.getvalue())
        return row

    def remove(self, pair: Pair) -> bool:
        """Take out the last row for `pair`. Returns whether there was one."""
        with self._changing() as table:
            spans = [span for span, row in table.rows.items() if row.pair == pair]
            if spans:
                del table.lines[spans[-1].start : spans[-1].stop]
        return bool(spans)
