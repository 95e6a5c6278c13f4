"""The time to load a table of a million rows, beside the time that its library needs to read it.

    python -m benchmarks.reading

The tables are random walks at one row a second, with a text stamp in each row of a CSV file.
A wide table is cut to a hundred million cells, so that it fits in a laptop's memory.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import tyro
from pyarrow import csv, parquet

import lease_envs
from benchmarks.records import RESULTS, Results, Row, read_entries

ROUNDS = 3
MOST_CELLS = 100_000_000
READERS: dict[str, dict[str, Callable[[Path], object]]] = {
    "csv": {"arrow": csv.read_csv, "pandas": pd.read_csv},
    "parquet": {"arrow": parquet.read_table, "pandas": pd.read_parquet},
}


def plant_table(layout: str, rows: int, tags: int) -> pa.Table:
    """Make a table whose first ten tags are actions."""
    steps = rows if layout == "wide" else rows // tags
    names = [f"{'FV' if tag < 10 else 'TI'}-{tag:03d}" for tag in range(tags)]
    moves = np.random.default_rng(0).standard_normal((tags, steps), np.float32)
    values = (50 + 0.05 * moves.cumsum(axis=1, dtype=float)).round(3)
    stamps = np.datetime64("2025-01-14T00:00:00") + np.arange(steps)
    if layout == "wide":
        return pa.table({"time": stamps, **dict(zip(names, values, strict=True))})
    tag_of_row = pa.array(names).take(np.tile(np.arange(tags), steps))
    return pa.table({"time": stamps.repeat(tags), "tag": tag_of_row, "value": values.T.ravel()})


def load(path: Path) -> object:
    return lease_envs.load_dataset(path, observations="TI-*", actions="FV-*")


def least_seconds(read: Callable[[Path], object], path: Path) -> float:
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        read(path)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def reading() -> Iterator[Row]:
    yield "Table", "Rows", "Tags", "`load_dataset` (s)", "Times Arrow's read", "Times pandas'"
    for key, found in read_entries("reading").items():
        layout, kind, tags = key.split("/")
        ratios = (f"{found['ours'] / found[library]:.1f}" for library in ("arrow", "pandas"))
        title = f"{layout.capitalize()} {'CSV' if kind == 'csv' else 'Parquet'}"
        yield title, f"{found['rows']:,}", tags, f"{found['ours']:.2f}", *ratios


def main(
    layouts: tuple[str, ...] = ("wide", "long"),
    tags: tuple[int, ...] = (50, 500),
    rows: int = 1_000_000,
    output: Path = RESULTS,
) -> None:
    results = Results("reading", output)
    for layout in layouts:
        for count in tags:
            length = min(rows, MOST_CELLS // count) if layout == "wide" else rows
            with tempfile.TemporaryDirectory() as folder:
                table = plant_table(layout, length, count)
                csv.write_csv(table, f"{folder}/plant.csv", csv.WriteOptions(quoting_style="none"))
                parquet.write_table(table, f"{folder}/plant.parquet")
                del table
                for kind, readers in READERS.items():
                    path = Path(folder, f"plant.{kind}")
                    timed = {"ours": load, **readers}
                    seconds = {name: least_seconds(read, path) for name, read in timed.items()}
                    results.add(f"{layout}/{kind}/{count}", rows=length, **seconds)


if __name__ == "__main__":
    tyro.cli(main)
